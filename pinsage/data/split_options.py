"""The split flags of both preprocessing scripts, and the defaults that suit a log."""

import argparse
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pinsage.data import ordering
from pinsage.data.interactions import TableSource
from pinsage.data.protocol import SPLITS, LastEventSplit, LastSessionSplit, RandomSplit, SplitConfig
from pinsage.data.sessions import assign_session_ids, get_codes, order_events
from pinsage.io.dates import infer_time_unit
from pinsage.io.table import Table
from pinsage.system.console import InputError, logger

SESSION_GAP_SECONDS = 1800.0
MACHINE_GAP_SECONDS = 0.5  # no user chooses items faster than this
BURST_GAPS_SECONDS = (120.0, 10.0, MACHINE_GAP_SECONDS)  # between the lines of one order
MAX_BURST_SAMPLE_EVENTS = 200_000
MIN_RETURNING_FRACTION = 1 / 3  # of users, below which each "user" is a session or a basket
MIN_TRAINING_FRACTION = 0.1  # of the events before `--test-from`


@dataclass(frozen=True)
class SplitOptions:
    """The split flags. None selects the default for the log."""

    split: str | None = None
    test_from: object = None
    test: TableSource | None = None
    visit_gap: float | None = None
    keep_row_order: bool = False
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.split not in (None, *SPLITS):
            raise InputError(f"--split must be one of {', '.join(SPLITS)}, got {self.split!r}")
        if self.test_from is not None and self.test is not None:
            raise InputError("--test-from cannot be combined with --test")
        if self.test_from is not None and self.split and not SPLITS[self.split].is_ordered:
            raise InputError(f"--test-from cannot be combined with --split {self.split}")
        if self.visit_gap is not None and not self.visit_gap >= 0:
            raise InputError(f"--visit-gap must be 0 or more, got {self.visit_gap}")


def add_split_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `SplitOptions`, except `--date-order`."""
    group = parser.add_argument_group("the split")
    group.add_argument(
        "--split",
        choices=list(SPLITS),
        help="hold out each user's last event, last session or a random item",
    )
    group.add_argument(
        "--test-from",
        metavar="TIME",
        help="test on all events from this time on, and validate on an equal period before it",
    )
    group.add_argument(
        "--test", metavar="FILE", help="test on this file's pairs; validation comes from the log"
    )
    group.add_argument(
        "--visit-gap",
        type=float,
        metavar="N",
        help="a longer gap ends a session; in the unit of the times, or in seconds for dates",
    )
    group.add_argument(
        "--keep-row-order",
        action="store_true",
        help="trust the order of the rows: among equal times, the later row is the later event",
    )


def configure_untimed_split(
    events: pd.DataFrame, options: SplitOptions
) -> tuple[pd.DataFrame, SplitConfig]:
    """Choose the split of a log without times, and return `events` ordered accordingly."""
    flags_that_need_time = {
        f"--split {options.split}": options.split and SPLITS[options.split].predicts_next_session,
        "--test-from": options.test_from is not None,
        "--visit-gap": options.visit_gap is not None,
    }
    for flag, is_given in flags_that_need_time.items():
        if is_given:
            raise InputError(f"{flag} requires --time")

    events = order_events(events.assign(timestamp=np.arange(len(events))))
    split = options.split or LastEventSplit.name
    if not options.split and not options.keep_row_order:
        items = events["item"]
        users = get_codes(events["user"])
        if not ordering.is_real_sequence(users, get_codes(items), items.cat.categories):
            logger.info(
                "each user's rows are in catalog order or in random order; "
                "if they are real sequences, pass --split last-event"
            )
            split = RandomSplit.name
    if SPLITS[split].is_ordered:
        logger.info("no --time, so the first row is taken as the oldest")
    else:
        logger.info("no --time, and the order of the rows is ignored")
        events = order_events(events.assign(timestamp=0))
    row_order = options.keep_row_order or SPLITS[split].is_ordered
    return events, SplitConfig(split, row_order=row_order, test_file=options.test is not None)


def configure_timed_split(
    events: pd.DataFrame, options: SplitOptions, has_dates: bool
) -> tuple[pd.DataFrame, SplitConfig]:
    """Choose the split of a log with times, and return `events` ordered accordingly.

    Args:
        has_dates: Whether the times were parsed from dates, and so are in seconds.
    """
    events = order_events(events, options.keep_row_order)
    times = events["timestamp"].to_numpy()
    time_unit = 1.0 if has_dates else infer_time_unit(times)
    units_per_second = round(1 / time_unit) if time_unit else 0
    visit_gap = SESSION_GAP_SECONDS * units_per_second
    if options.visit_gap is not None:
        visit_gap = float(options.visit_gap)
    config = SplitConfig(
        visit_gap=visit_gap, row_order=options.keep_row_order, test_file=options.test is not None
    )

    if options.test_from is not None:
        split_timestamps = _get_split_timestamps(times, options, units_per_second)
        split = options.split or _select_split(events[times < split_timestamps[1]], visit_gap)
        return events, replace(config, split=split, split_timestamps=split_timestamps)

    config = replace(config, split=options.split or _select_split(events, visit_gap))
    if options.keep_row_order:
        return events, config
    burst_gap = _find_sorted_burst_gap(events, config.max_time_gap, units_per_second)
    if burst_gap is None:
        return events, config
    logger.info(
        f"events at most {burst_gap:,.15g} apart are in catalog order, so they count as "
        "simultaneous; if they are real sequences, pass --keep-row-order"
    )
    events = _merge_burst_times(events, burst_gap)
    if options.visit_gap is None:
        visit_gap = max(visit_gap, burst_gap)
    split = options.split or _select_split(events, visit_gap)
    return events, replace(config, split=split, visit_gap=visit_gap)


def _select_split(events: pd.DataFrame, visit_gap: float) -> str:
    """Predict the next session if enough users have a second one, and otherwise the next event."""
    is_session_start = np.diff(assign_session_ids(events, visit_gap), prepend=-1) > 0
    session_counts = np.bincount(get_codes(events["user"])[is_session_start])
    returning_fraction = np.sum(session_counts > 1) / np.sum(session_counts > 0)
    if returning_fraction >= MIN_RETURNING_FRACTION:
        return LastSessionSplit.name
    return LastEventSplit.name


def _find_sorted_burst_gap(
    events: pd.DataFrame, max_time_gap: float, units_per_second: int
) -> float | None:
    """Return the longest gap within which ordered `events` follow a catalog order, if any.

    Args:
        max_time_gap: The split already ignores the order within gaps up to this length.
        units_per_second: 0 if the times are plain numbers.
    """
    events = events[:MAX_BURST_SAMPLE_EVENTS]
    is_same_user = np.diff(get_codes(events["user"]), prepend=-1) == 0
    times = events["timestamp"].to_numpy()
    gaps = np.diff(times, prepend=times[0])
    is_tied = is_same_user & (gaps == 0)  # ties are already in hash order, and would be noise
    gaps = gaps[is_same_user & ~is_tied]
    if not len(gaps):
        return None
    if units_per_second:
        burst_gaps = [seconds * units_per_second for seconds in BURST_GAPS_SECONDS]
    else:
        burst_gaps = [4 * float(np.median(gaps))]

    items = get_codes(events["item"])[~is_tied]
    item_ids = events["item"].cat.categories
    for burst_gap in burst_gaps:
        if burst_gap <= max_time_gap:
            break
        burst_ids = assign_session_ids(events, burst_gap)[~is_tied]
        is_human_pace = burst_gap > MACHINE_GAP_SECONDS * units_per_second
        if is_human_pace and ordering.has_local_transitions(burst_ids, items):
            continue
        if ordering.has_fixed_order(burst_ids, items):
            return burst_gap
        # Only the longest bursts are likely to hold several orders.
        if burst_gap == burst_gaps[0] and ordering.has_sorted_runs(burst_ids, items, item_ids):
            return burst_gap
    return None


def _merge_burst_times(events: pd.DataFrame, burst_gap: float) -> pd.DataFrame:
    """Give each ordered event the time of the first in its burst, and order the ties by hash."""
    burst_ids = assign_session_ids(events, burst_gap)
    is_burst_start = np.diff(burst_ids, prepend=-1) > 0
    start_times = events["timestamp"].to_numpy()[is_burst_start]
    return order_events(events.assign(timestamp=start_times[burst_ids]))


def _get_split_timestamps(
    times: np.ndarray, options: SplitOptions, units_per_second: int
) -> tuple[float, float]:
    """Return the starts of the validation period and of the test period."""
    table = Table.from_frame(pd.DataFrame({"time": [options.test_from]}), "--test-from")
    parsed = table.parse_times("time", options.date_order, allow_digit_dates=units_per_second > 0)
    test_start = float(parsed.values[0])
    if parsed.has_dates or (parsed.unit and units_per_second):
        test_start *= units_per_second / round(1 / (parsed.unit or 1))

    earlier_times = times[times < test_start]
    if len(earlier_times) in (0, len(times)):
        bounds = [times.min(), times.max()]
        if units_per_second:
            bounds = [pd.Timestamp(time // units_per_second, unit="s") for time in bounds]
        raise InputError(
            f"--test-from {options.test_from} does not divide the log, "
            f"which runs from {bounds[0]} to {bounds[1]}"
        )
    # A test period with one distinct time has length 0, so validation includes the time before it.
    val_start = min(2 * test_start - times.max(), earlier_times.max())
    if np.mean(earlier_times < val_start) < MIN_TRAINING_FRACTION:
        later_half = earlier_times[earlier_times > np.median(earlier_times)]
        val_start = np.append(later_half, test_start).min()
    return float(val_start), test_start
