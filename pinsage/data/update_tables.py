"""Read a table of events for a trained run, in the way that the run's own log was read."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pinsage.data.event_types import EventTypes
from pinsage.data.histories import Log
from pinsage.data.interactions import ParsedInteractions, parse_events
from pinsage.data.schema import ColumnSchema
from pinsage.data.sessions import get_codes
from pinsage.io.dates import infer_time_unit
from pinsage.io.parsing import find_ids
from pinsage.io.readers import read_table
from pinsage.io.table import Table, get_column_index
from pinsage.system.console import InputError, format_preview, logger

STANDARD_COLUMNS = {
    "user": "user_id",
    "item": "item_id",
    "time": "time",
    "weight": "weight",
    "event_type": "event_type",
}
DAY_SECONDS = 86_400
YEAR_SECONDS = 365 * DAY_SECONDS
SERIAL_DAY_RANGE = (20_000, 80_000)  # 1954 to 2119, as a spreadsheet counts days
UNIX_EPOCH_SERIAL_DAY = 25_569


def get_column_names(log: Log, role: str) -> tuple[str, ...]:
    """Return the accepted names of a column: its name in training, and then the standard one.

    Args:
        role: A key of `STANDARD_COLUMNS`.
    """
    standard_name = STANDARD_COLUMNS[role]
    training_names = {other: getattr(log.schema, other, None) for other in STANDARD_COLUMNS}
    own_name = training_names.pop(role)
    names = [own_name] if own_name else []
    if standard_name not in {own_name, *training_names.values()}:
        names.append(standard_name)
    return tuple(names)


def read_events_file(path: Path, log: Log, encoding: str = "") -> Table:
    """Read a file of events. It may lack a header if the run's log did.

    Args:
        encoding: Of a file that is not Unicode. The default is that of the run's log.
    """
    schema = log.schema or ColumnSchema("", "")
    encoding = encoding or schema.encoding
    id_columns = [get_column_names(log, "user"), get_column_names(log, "item")]
    try:
        return read_table(path, id_columns, all_columns=True, encoding=encoding)
    except InputError:
        if not schema.names:
            raise
    return read_table(path, id_columns, True, schema.names, encoding, list_column=schema.item)


def resolve_columns(table: Table, log: Log, date_order: str | None = None) -> ColumnSchema:
    """Find the columns of `table` by their names in training or by their standard names."""
    columns = {role: table.find_column(*get_column_names(log, role)) for role in STANDARD_COLUMNS}
    user, item = (
        table.column_names[get_column_index(table.source, table.column_names, names)]
        for names in (get_column_names(log, "user"), get_column_names(log, "item"))
    )
    return ColumnSchema(
        user,
        item,
        time=columns["time"],
        weight=columns["weight"],
        date_order=date_order or getattr(log.schema, "date_order", None),
        event_type=columns["event_type"] if log.event_types else None,
    )


def has_times(log: Log) -> bool:
    """Return whether the times of `log` came from a column, and are not row numbers or zeros."""
    if log.schema:
        return log.schema.time is not None
    times = log.histories.times
    may_count_rows = log.question.row_order and not log.question.visit_gap
    return bool(np.nanmax(times) > (2 * len(times) if may_count_rows else 0))


def parse_update(
    table: Table, log: Log, item_ids: pd.Index, date_order: str | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Parse `table`, and return its events and its negative events, both of known items only.

    `item` has the categories `item_ids`, and `timestamp` is in the unit of `log`. `weight` is NaN
    where it is unknown. If `log` has no times, those of `table` only order its rows.
    """
    schema = resolve_columns(table, log, date_order)
    is_timed = has_times(log)
    if len(table):
        _report_missing_columns(table.source, schema, log, is_timed)
    time_unit = log.schema.time_unit if log.schema else infer_time_unit(log.histories.times)
    parsed, event_rows = parse_events(table, schema, time_unit is not None or not is_timed)
    if schema.time and is_timed:
        parsed = _convert_times(parsed, time_unit)
        _check_time_range(parsed.events["timestamp"], event_rows, schema.time, log, time_unit)

    # A model that was trained without weights cannot use them.
    has_weights = log.schema.weight if log.schema else not np.isnan(log.histories.ratings).all()
    if not has_weights:
        parsed = replace(parsed, events=parsed.events.drop(columns="weight", errors="ignore"))
    event_types = EventTypes(log.event_types, log.target_events, log.event_weights)
    parsed = event_types.encode(parsed, table.source)

    events = parsed.events
    negative_events = parsed.negative_events
    if "weight" not in events:
        events = events.assign(weight=np.nan)
    if schema.time and not is_timed:
        events = events.sort_values("timestamp", kind="stable").drop(columns="timestamp")
        negative_events = negative_events.drop(columns="timestamp")
    return _filter_known_items([events, negative_events], item_ids, parsed, table.source)


def find_indices(known_ids: pd.Index, ids: pd.Series) -> np.ndarray:
    """Return the index in `known_ids` of each of the categorical `ids`, or -1."""
    return find_ids(known_ids, ids.cat.categories)[get_codes(ids)]


def _report_missing_columns(source: str, schema: ColumnSchema, log: Log, is_timed: bool) -> None:
    consequences = {}
    if is_timed and not schema.time:
        consequences["time"] = "its rows are taken as the latest events, oldest first"
    if log.weighted and log.schema and log.schema.weight and not schema.weight:
        consequences["weight"] = "its rows get a default weight"
    if log.event_types and not schema.event_type:
        consequences["event_type"] = f"its rows are taken as {log.target_events[0]!r} events"
    for role, consequence in consequences.items():
        names = " or ".join(map(repr, get_column_names(log, role)))
        logger.warning(
            f"{source}: has no {role.replace('_', ' ')} column ({names}), although the run was "
            f"trained with one; {consequence}"
        )


def _convert_times(parsed: ParsedInteractions, time_unit: float | None) -> ParsedInteractions:
    """Convert dates, Unix times and a spreadsheet's serial days to `time_unit`, if it is known."""
    if time_unit is None:
        return parsed

    def convert(events: pd.DataFrame) -> pd.DataFrame:
        times = events["timestamp"].astype(np.float64)
        if parsed.schema.time_unit:
            times = times * round(1 / time_unit) / round(1 / parsed.schema.time_unit)
        elif times.between(*SERIAL_DAY_RANGE).all():
            times = ((times - UNIX_EPOCH_SERIAL_DAY) * DAY_SECONDS).round() * round(1 / time_unit)
        return events.assign(timestamp=times)

    if parsed.schema.time_unit == time_unit:
        return parsed
    return replace(
        parsed, events=convert(parsed.events), negative_events=convert(parsed.negative_events)
    )


def _check_time_range(
    times: pd.Series, table: Table, column: str, log: Log, time_unit: float | None
) -> None:
    """Reject a time so far from the run's that it is probably in another unit, or a placeholder."""
    start = np.nanmin(log.histories.times)
    end = np.nanmax(log.histories.times)
    if time_unit is None:
        margin = max(10 * (end - start), 10_000)
        is_valid = times.between(start - margin, end + margin)
        expected = f"{start:.15g} to {end:.15g}; give times in the same unit"
    else:
        start *= time_unit
        end *= time_unit
        latest = max(end, pd.Timestamp.now().timestamp()) + YEAR_SECONDS
        is_valid = (times * time_unit).between(start - 20 * YEAR_SECONDS, latest)
        first_day, last_day = (
            np.datetime64(int(time // DAY_SECONDS), "D") for time in (start, end)
        )
        expected = f"{first_day} to {last_day}; give dates or Unix times"
    cause = f"is far outside the run's times, which are from {expected}"
    table.raise_for_invalid_rows(column, ~is_valid, cause)


def _filter_known_items(
    frames: list[pd.DataFrame], item_ids: pd.Index, parsed: ParsedInteractions, source: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Drop the rows of unknown items from the two `frames`, and report all skipped rows."""
    skipped_counts = Counter(parsed.dropped_counts)
    del skipped_counts["a negative weight"]  # these rows are in the second frame
    unknown_ids: list[str] = []
    known_frames = []
    for events in frames:
        items = find_indices(item_ids, events["item"])
        unknown_ids += events["item"][items < 0].tolist()
        events = events.assign(item=pd.Categorical.from_codes(items, item_ids))
        known_frames.append(events[items >= 0])
    examples = format_preview(dict.fromkeys(unknown_ids), 3)
    skipped_counts[f"an unknown item ({examples})"] = len(unknown_ids)
    causes = [f"{count:,} rows with {cause}" for cause, count in skipped_counts.items() if count]
    if causes:
        logger.warning(f"{source}: skipped {', '.join(causes)}")
    return known_frames[0], known_frames[1]
