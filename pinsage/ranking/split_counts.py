"""The item-item statistics that validation and the test are scored with, each counted only once."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from pinsage.data.histories import Histories, Log
from pinsage.data.popularity import DecayedPopularity
from pinsage.ranking.counts import Counts
from pinsage.system.background import defer
from pinsage.system.hardware import release_free_memory

CountsBefore = Callable[[str], Counts]  # the statistics of the events known at "val" or "test"
MAX_UNCOUNTED_SHARE = 0.01  # validation events, over training events


def shares_validation_tables(log: Log) -> bool:
    """Return whether the validation events are too few to count the tables again for the test.

    Under `--test-from` they are the log's most recent events, which matter however few they are.
    """
    is_few = log.num_val.sum() < MAX_UNCOUNTED_SHARE * log.train.lengths.sum()
    return bool(is_few) and log.question.split_timestamps is None


def prepare_counts(
    log: Log, count: Callable[[Histories], Counts], background_splits: Collection[str] = ()
) -> CountsBefore:
    """Return a function that gives the statistics of "val" or "test", and keeps them.

    Args:
        count: builds the statistics of some of the log's events.
        background_splits: these are counted from now on in another thread, and the others when
            they are first requested.
    """

    def count_known_events(split: str) -> Counts:
        release_free_memory()
        return count(log.get_history(split))

    get_val = defer(functools.partial(count_known_events, "val"), "val" in background_splits)

    def count_test() -> Counts:
        if "val" in background_splits:
            get_val()  # one at a time, so that their peaks of memory do not add up
        if not shares_validation_tables(log):
            return count_known_events("test")
        trend = DecayedPopularity.from_histories(log.get_history("test"), log.num_items)
        return replace(get_val(), trend=trend)

    getters = {"val": get_val, "test": defer(count_test, "test" in background_splits)}
    return lambda split: getters[split]()
