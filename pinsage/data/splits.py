"""Turn the rows of a log into ordered events, and assign each to training, validation or test."""

import numpy as np
import pandas as pd

from pinsage.data.overlap import remove_test_events
from pinsage.data.protocol import SplitConfig
from pinsage.data.sessions import (
    assign_session_ids,
    count_later_timesteps,
    deduplicate_interactions,
    get_codes,
    get_target_mask,
    hash_ids,
    join_events,
    order_events,
)
from pinsage.data.split_options import SplitOptions, configure_timed_split, configure_untimed_split
from pinsage.system.capacity import PREPROCESSING_BYTES_PER_EVENT, require_memory
from pinsage.system.console import logger

SplitIndices = tuple[np.ndarray, np.ndarray, np.ndarray]  # training, validation and test rows
TRAIN, VAL, TEST = range(3)
USER_FOLD_COUNT = 5  # used where histories are short
TEST_FILE_SESSION = -1


def preprocess_interactions(
    events: pd.DataFrame,
    test_events: pd.DataFrame | None,
    options: SplitOptions,
    has_dates: bool = False,
) -> tuple[pd.DataFrame, SplitConfig]:
    """Choose the split, order `events`, and keep one for each session, item and event type.

    Args:
        events: A frame as described in `pinsage.data.sessions`. `timestamp` is optional.
        test_events: The rows of `--test`. They come last in the result.
        has_dates: Whether the times were parsed from dates, and so are in seconds.
    """
    has_times = "timestamp" in events
    if has_times:
        events, config = configure_timed_split(events, options, has_dates)
    else:
        events, config = configure_untimed_split(events, options)
    if has_times and config.strategy.is_ordered:
        unit = "seconds" if has_dates else "time units"
        logger.info(f"a session ends at a gap of more than {config.visit_gap:,.15g} {unit}")
    if test_events is not None:
        events = remove_test_events(events, test_events, config, has_times)

    row_count = len(events)
    session_ids = assign_session_ids(events, config.session_gap, config.split_timestamps)
    num_held_out = config.strategy.count_held_out_events(events, config)
    events = deduplicate_interactions(events, session_ids, num_held_out)
    logger.info(f"merged {row_count - len(events):,} repeats")
    if test_events is not None:
        events = _append_test_events(events, test_events, options.keep_row_order)
    required_bytes = len(events) * PREPROCESSING_BYTES_PER_EVENT
    require_memory(required_bytes, f"a graph of {len(events):,} events", "use fewer")
    return events, config


def _append_test_events(
    events: pd.DataFrame, test_events: pd.DataFrame, keep_row_order: bool
) -> pd.DataFrame:
    defaults = {"timestamp": events["timestamp"].max(), "weight": 1.0}
    for name, value in defaults.items():
        if name in events and name not in test_events:
            test_events = test_events.assign(**{name: value})
    test_events = order_events(test_events, keep_row_order)
    test_events = deduplicate_interactions(test_events, assign_session_ids(test_events, np.inf))
    return join_events([events, test_events.assign(session=TEST_FILE_SESSION)])


def split_interactions(
    events: pd.DataFrame, config: SplitConfig, leave_one_out_indices: SplitIndices
) -> SplitIndices:
    """Return the rows of the training, validation and test events, and log a summary.

    Args:
        events: The result of `preprocess_interactions`.
        leave_one_out_indices: The result of `data_utils.train_test_split_by_time`. It is the split
            under `--split last-event`, unless histories are too short or have event types.
    """
    if config.split_timestamps:
        parts = np.searchsorted(config.split_timestamps, events["timestamp"], side="right")
    else:
        log_event_count = np.sum(events["session"].to_numpy() != TEST_FILE_SESSION)
        parts = np.full(len(events), TEST, np.int8)
        parts[:log_event_count] = _assign_parts(
            events[:log_event_count], config, leave_one_out_indices
        )
    _log_summary(events, config, parts)
    return (
        np.flatnonzero(parts == TRAIN),
        np.flatnonzero(parts == VAL),
        np.flatnonzero(parts == TEST),
    )


def _assign_parts(
    events: pd.DataFrame, config: SplitConfig, leave_one_out_indices: SplitIndices
) -> np.ndarray:
    """Return `TRAIN`, `VAL` or `TEST` for each event, under a per-user split.

    A timestep can be held out if it has a target event and is not its user's first. The timesteps
    without a target event that follow it are held out with it.
    """
    timestep_ids = config.strategy.assign_timestep_ids(events, config)
    users = np.empty(timestep_ids.max() + 1, np.int32)  # of each timestep
    users[timestep_ids] = get_codes(events["user"])
    is_eligible = np.zeros(len(users), bool)
    is_eligible[timestep_ids[get_target_mask(events)]] = True
    is_eligible &= np.diff(users, prepend=-1) == 0

    user_ids = events["user"].cat.categories
    eligible_counts = np.bincount(users[is_eligible], minlength=len(user_ids))
    later_counts = count_later_timesteps(users, is_eligible.cumsum())
    last_part = VAL if config.test_file else TEST
    parts = np.maximum(last_part - later_counts, TRAIN).astype(np.int8)
    parts[later_counts == eligible_counts[users]] = TRAIN

    eligible_users = np.flatnonzero(eligible_counts)
    min_user_count = len(eligible_users) / USER_FOLD_COUNT
    training_counts = np.bincount(users[parts == TRAIN], minlength=len(user_ids))
    lacks_training_pairs = bool(np.sum(training_counts[eligible_users] >= 2) < min_user_count)
    lacks_validation = np.sum(eligible_counts >= last_part) < min_user_count
    if (lacks_training_pairs or lacks_validation) and min_user_count >= 1:
        logger.info("histories are short, so validation and the test use different users")
        user_parts = np.full(len(user_ids), TRAIN)
        user_parts[eligible_users] = _assign_user_folds(
            user_ids[eligible_users], lacks_training_pairs, config.test_file
        )
        is_held_out = later_counts == 0
        return np.where(is_held_out, user_parts[users], TRAIN)[timestep_ids]

    if config.strategy.predicts_next_event and not config.test_file and "is_target" not in events:
        for part, rows in enumerate(leave_one_out_indices):
            parts[rows] = part
    return parts[timestep_ids]


def _assign_user_folds(user_ids: pd.Index, keep_for_training: bool, test_file: bool) -> np.ndarray:
    """Return the part of each user's last timestep. A hash of the id chooses the user's fold.

    The first fold validates and the second is tested. The others are tested too, unless
    `keep_for_training` is set.
    """
    ranks = hash_ids(pd.DataFrame({"user": user_ids})).argsort().argsort()
    fold_parts = np.full(USER_FOLD_COUNT, TRAIN if keep_for_training else TEST)
    fold_parts[0] = VAL
    fold_parts[1] = TRAIN if test_file else TEST
    return fold_parts[ranks % USER_FOLD_COUNT]


def _log_summary(events: pd.DataFrame, config: SplitConfig, parts: np.ndarray) -> None:
    if config.split_timestamps:
        logger.info("--test-from: predict the future; all events from that time on are held out")
    elif config.test_file:
        logger.info(
            f"--test: predict the test file's pairs; validation is by --split {config.split}"
        )
    else:
        logger.info(f"--split {config.split}: {config.strategy.description}")

    users = get_codes(events["user"])
    items = get_codes(events["item"])
    is_target = get_target_mask(events)
    is_test_target = (parts == TEST) & is_target
    test_users = users[is_test_target]
    has_known_user = np.isin(test_users, users[parts != TEST], kind="table")
    has_known_item = np.isin(items[is_test_target], items[parts != TEST], kind="table")
    is_scored = has_known_user & has_known_item if config.split_timestamps else has_known_user
    val_count = np.sum((parts == VAL) & is_target)
    logger.info(
        f"{np.sum(parts == TRAIN):,} training, {val_count:,} validation and "
        f"{len(test_users):,} test events; {len(pd.unique(test_users[is_scored])):,} test users"
    )
    if not is_target.all():
        hidden_count = np.sum((parts != TRAIN) & ~is_target)
        logger.info(f"{hidden_count:,} events of other types are held out too, but are not scored")
    if not is_scored.all():
        causes = f"{1 - has_known_user.mean():.1%} have an unknown user"
        if config.split_timestamps:
            causes += f" and {1 - has_known_item.mean():.1%} an unknown item"
        logger.info(f"test events that are not scored: {causes}")
