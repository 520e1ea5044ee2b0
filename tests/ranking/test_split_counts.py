"""Which events the statistics of validation and of the test count."""

from dataclasses import replace

import numpy as np
import pytest

from pinsage.data.histories import Histories, Log
from pinsage.data.protocol import SplitConfig
from pinsage.ranking.counts import Counts
from pinsage.ranking.split_counts import prepare_counts

NUM_USERS = 4
NUM_ITEMS = 50


def generate_log(history_length):
    """Every user's last event is for the test, and the one before it for validation."""
    users = np.arange(NUM_USERS).repeat(history_length)
    items = np.random.default_rng(0).integers(NUM_ITEMS, size=len(users))
    times = np.tile(np.arange(history_length), NUM_USERS)
    ones = np.ones(NUM_USERS, np.int64)
    return Log(Histories.from_events(NUM_USERS, users, items, times), ones, ones, NUM_ITEMS, False)


def record_counting(log, background_splits=()):
    """Return the test's statistics, and the number of events in each counting."""
    event_counts = []

    def count(histories):
        event_counts.append(histories.lengths.sum())
        return Counts.of(histories, NUM_ITEMS, log.question)

    get_counts = prepare_counts(log, count, background_splits)
    results = [get_counts(split) for split in ("val", "test", "val", "test")]
    return results[-1], event_counts


@pytest.mark.parametrize("background_splits", [(), ("val", "test")])
@pytest.mark.parametrize(("history_length", "expected"), [(20, [72, 76]), (200, [792])])
def test_tables_are_counted_again_only_for_many_validation_events(
    history_length, expected, background_splits
):
    assert record_counting(generate_log(history_length), background_splits)[1] == expected


def test_shared_tables_come_with_the_popularity_of_the_test():
    log = generate_log(200)
    expected = Counts.of(log.get_history("test"), NUM_ITEMS, log.question).trend
    actual = record_counting(log)[0].trend
    np.testing.assert_array_equal(actual.log_popularity, expected.log_popularity)


def test_split_by_date_always_counts_its_validation_events():
    log = replace(generate_log(200), question=SplitConfig(split_timestamps=(198.0, 199.0)))
    assert record_counting(log)[1] == [792, 796]
