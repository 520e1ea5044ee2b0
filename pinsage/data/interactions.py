"""Convert the rows of a log to a frame of events, in one process or on a Dask cluster."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from pinsage.data.columns import merge_label_variants
from pinsage.data.log_checks import reject_unshared_items, report_dominant_ids
from pinsage.data.schema import ColumnSchema
from pinsage.data.sessions import join_events
from pinsage.io.dates import TIME_UNIT_NAMES, ParsedTimes
from pinsage.io.files import list_parts
from pinsage.io.readers import read_table
from pinsage.io.table import Table, get_column_index
from pinsage.system.capacity import require_memory
from pinsage.system.console import InputError, logger

TableSource: TypeAlias = Path | str | pd.DataFrame
# For each item column, the distinct pairs of `item` and `value`, each with its `first` time.
ItemAttributes: TypeAlias = dict[str, pd.DataFrame]

_HEADER_CHECK_ROW_COUNT = 20


@dataclass(frozen=True)
class ParsedInteractions:
    """The rows of a log, in file order.

    Attributes:
        events: `user` and `item` as categories of external ids, and `timestamp`, `weight` and
            `event_type` if the schema has them.
        negative_events: the rows with a negative weight, with the same columns. The additional
            column `position` is the number of rows of `events` that precede the row.
        dropped_counts: the number of rows that are not in `events`, by cause.
        schema: the given schema, with the resolved `date_order` and `time_unit`.
        has_dates: whether the times were written as dates.
    """

    events: pd.DataFrame
    negative_events: pd.DataFrame
    item_attributes: ItemAttributes
    dropped_counts: Counter[str]
    schema: ColumnSchema
    has_dates: bool


def describe_source(source: TableSource, role: str = "") -> str:
    """Return the name of `source` for messages. `role`, such as "items", qualifies a DataFrame."""
    if isinstance(source, pd.DataFrame):
        return f"the {role} DataFrame" if role else "the DataFrame"
    return str(source)


def open_table(
    source: TableSource,
    columns: Sequence[str],
    schema: ColumnSchema,
    optional_columns: Sequence[str] = (),
    *,
    role: str = "",
    root: Path | None = None,
) -> Table:
    """Read `columns` of a file or a DataFrame, and those of `optional_columns` that it has.

    Args:
        role: "items" for the items table, "test" for the test pairs, and empty for the log.
        root: the directory of which `source` is a part.
    """
    source_name = describe_source(source, role)
    if isinstance(source, pd.DataFrame):
        for column in columns:
            get_column_index(source_name, [str(name) for name in source.columns], column)
        return Table.from_frame(source, source_name, [*columns, *optional_columns])

    names_flag = "--item-columns" if role == "items" else "--columns"
    table = read_table(
        Path(source),
        columns,
        all_columns=bool(optional_columns),
        names=schema.names,
        encoding=schema.encoding,
        names_flag=names_flag,
        list_column=None if role == "items" else schema.item,
        root=root,
    )
    if schema.names and _starts_with_header(table, columns):
        raise InputError(
            f"{source}, row {table.row_numbers[0]}: looks like a header; "
            f"{names_flag} is for a file without one"
        )
    return table


def _starts_with_header(table: Table, columns: Sequence[str]) -> bool:
    """Return whether the first row has no digit, while every cell of the next rows has one."""
    if len(table) < 3:
        return False
    sample = table.filter_rows(np.arange(len(table)) < _HEADER_CHECK_ROW_COUNT)
    has_digit = np.array([sample.get_text(name).str.contains(r"\d") for name in columns])
    return bool(not has_digit[:, 0].any() and has_digit[:, 1:].all())  # (columns, rows)


def parse_events(
    table: Table, schema: ColumnSchema, allow_digit_dates: bool = True
) -> tuple[ParsedInteractions, Table]:
    """Parse a log's rows. A list in the item column is one event for each entry.

    Args:
        allow_digit_dates: whether times such as 20240131 are dates, or plain numbers.

    Returns:
        The parsed rows, and the rows of `table` that correspond to their `events`.
    """
    event_columns = filter(None, [schema.time, schema.weight, schema.event_type])
    table = table.expand_lists(schema.item, event_columns)
    users = table.encode_ids(schema.user)
    items = table.encode_ids(schema.item)
    has_ids = (users != "") & (items != "")
    dropped_counts = Counter({"no user or item": int((~has_ids).sum())})
    events = _filter_events(pd.DataFrame({"user": users, "item": items}), has_ids)
    table = table.filter_rows(has_ids)

    is_negative = np.zeros(len(events), bool)
    if schema.weight:
        events["weight"] = table.get_numbers(schema.weight).astype(np.float64)
        is_negative = events["weight"].to_numpy() < 0
        dropped_counts["a negative weight"] = int(is_negative.sum())
    times = ParsedTimes(np.empty(0), date_order=schema.date_order)
    if schema.time:
        times = table.parse_times(schema.time, schema.date_order, allow_digit_dates)
        events["timestamp"] = times.values
    if schema.event_type:
        event_types = table.encode_ids(schema.event_type)
        cause = "is missing, and every row needs an event type"
        table.raise_for_invalid_rows(schema.event_type, event_types == "", cause)
        events["event_type"] = event_types

    negative_indices = np.flatnonzero(is_negative)
    negative_events = _filter_events(events, is_negative)
    negative_events["position"] = negative_indices - np.arange(len(negative_indices))
    events = _filter_events(events, ~is_negative)
    table = table.filter_rows(~is_negative)

    parsed = ParsedInteractions(
        events,
        negative_events,
        extract_item_attributes(table, schema, np.asarray(events.get("timestamp", 0))),
        dropped_counts,
        replace(schema, date_order=times.date_order, time_unit=times.unit),
        times.has_dates,
    )
    return parsed, table


def _filter_events(events: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    """Return the rows in `mask`, with a new index and only the categories that they use."""
    if mask.all():
        return events.copy(deep=False)
    events = events[mask].reset_index(drop=True)
    for name in events.columns.intersection(["user", "item", "event_type"]):
        # Unlike `remove_unused_categories`, this does not sort the rows.
        codes, used_codes = pd.factorize(events[name].array.codes)
        categories = events[name].cat.categories[used_codes]
        events[name] = pd.Categorical.from_codes(codes, categories, validate=False)
    return events


def extract_item_attributes(
    table: Table, schema: ColumnSchema, times: np.ndarray
) -> ItemAttributes:
    """Collect the distinct values of each item column. `times` orders the rows of `table`."""
    cells = {name: table.get_text(name).replace("", None) for name in schema.labels}
    for name in schema.numbers:
        cells[name] = pd.Series(table.get_numbers(name, required=False))
    if not cells:
        return {}
    item_ids = table.get_ids(schema.item)
    return {
        name: _deduplicate_values(pd.DataFrame({"item": item_ids, "value": values, "first": times}))
        for name, values in cells.items()
    }


def _deduplicate_values(attribute: pd.DataFrame) -> pd.DataFrame:
    return attribute.groupby(["item", "value"], sort=False, as_index=False).min()


def read_log(
    source: TableSource, schema: ColumnSchema, client: Any = None, is_test: bool = False
) -> ParsedInteractions:
    """Read a DataFrame, a file or a directory of files.

    Args:
        client: a Dask client, whose workers read one file each.
        is_test: whether `source` holds test pairs. They need only the id columns. `schema` must
            then be the one that the log resolved, since the times must have its `time_unit`.
    """
    source_name = describe_source(source, "test" if is_test else "")
    parts = _read_parts(source, schema, client, is_test)
    # Otherwise the text of the files may still occupy memory while the graph is built.
    pa.default_memory_pool().release_unused()

    parsed = _join_parts(parts)
    dropped_counts = sorted(parsed.dropped_counts.items())
    causes = ", ".join(f"{count:,} with {cause}" for cause, count in dropped_counts) or "none"
    if parsed.events.empty:
        raise InputError(
            f"{source_name}: no row is an event with a {schema.user!r} and a {schema.item!r}; "
            f"dropped {causes}"
        )
    row_count = len(parsed.events) + parsed.dropped_counts.total()
    logger.info(f"{row_count:,} {'test rows' if is_test else 'rows'}: dropped {causes}")

    if not is_test:
        reject_unshared_items(parsed.events, schema, source_name)
        report_dominant_ids(parsed.events, source_name)
    elif schema.time_unit:
        _check_time_unit(parts, schema.time_unit, "the log")
    elif parsed.has_dates:
        raise InputError(f"{source_name}: has dates, but the log's times are plain numbers")
    return parsed


def _read_parts(
    source: TableSource, schema: ColumnSchema, client: Any, is_test: bool
) -> dict[str, ParsedInteractions]:
    """Return the parsed parts of `source` by name."""
    if isinstance(source, pd.DataFrame):
        return {describe_source(source): _read_part(source, schema, is_test)}
    root = Path(source).resolve() if client else Path(source)
    paths = list_parts(root)
    if client:
        options = {"schema": schema, "is_test": is_test, "root": root}
        parts = client.gather(client.map(_read_part, paths, pure=False, **options))
    else:
        sizes = [path.stat().st_size for path in paths]
        hint = "split it into a directory of files and add --scheduler local"
        require_memory(max(sum(sizes) / 2, 3 * max(sizes)), f"reading {source}", hint)
        parts = [_read_part(path, schema, is_test, root) for path in paths]
    return dict(zip(map(str, paths), parts, strict=True))


def _read_part(
    source: TableSource, schema: ColumnSchema, is_test: bool, root: Path | None = None
) -> ParsedInteractions:
    id_columns = [schema.user, schema.item]
    event_columns = filter(None, [schema.time, schema.weight, schema.event_type])
    other_columns = [*event_columns, *schema.labels, *schema.numbers]
    if not is_test:
        table = open_table(source, [*id_columns, *other_columns], schema, root=root)
        return parse_events(table, schema)[0]

    table = open_table(source, id_columns, schema, other_columns, role="test", root=root)
    test_schema = replace(
        schema,
        time=table.find_column(schema.time),
        weight=table.find_column(schema.weight),
        event_type=table.find_column(schema.event_type),
        labels=tuple(filter(table.has_column, schema.labels)),
        numbers=tuple(filter(table.has_column, schema.numbers)),
    )
    # If the log's times are plain numbers, such as order numbers, so are those of the test pairs.
    return parse_events(table, test_schema, allow_digit_dates=schema.time_unit is not None)[0]


def _join_parts(named_parts: dict[str, ParsedInteractions]) -> ParsedInteractions:
    parts = list(named_parts.values())
    offsets = np.cumsum([0, *(len(part.events) for part in parts[:-1])])
    negative_frames = [
        part.negative_events.assign(position=part.negative_events["position"] + offset)
        for part, offset in zip(parts, offsets, strict=True)
    ]
    item_attributes = {
        name: _deduplicate_values(pd.concat(part.item_attributes.get(name) for part in parts))
        for name in parts[0].item_attributes
    }
    return ParsedInteractions(
        _concatenate_events([part.events for part in parts]),
        _concatenate_events(negative_frames),
        item_attributes,
        sum((part.dropped_counts for part in parts), Counter[str]()),
        _merge_schemas(named_parts),
        any(part.has_dates for part in parts),
    )


def _concatenate_events(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the events of several files, with integer timestamps where that is exact."""
    events = join_events(frames)
    times = events.get("timestamp")
    is_float = times is not None and times.dtype.kind == "f"
    if is_float and (times % 1 == 0).all() and not (times.abs() >= 2**63).any():
        events["timestamp"] = times.astype(np.int64)
    if "event_type" in events:
        events["event_type"] = merge_label_variants(events["event_type"].astype("category").array)
    return events


def _merge_schemas(parts: dict[str, ParsedInteractions]) -> ColumnSchema:
    """Combine what the files of one log resolved. They must agree on date order and time unit."""
    schemas = {name: part.schema for name, part in parts.items()}
    sources_by_order = {schema.date_order: name for name, schema in schemas.items()}
    sources_by_order.pop(None, None)
    if len(sources_by_order) > 1:
        orders = " and ".join(f"{order} in {name}" for order, name in sources_by_order.items())
        raise InputError(f"the date order is {orders}; write all dates in one order")

    reference = max(schemas, key=lambda name: schemas[name].time_unit is not None)
    if time_unit := schemas[reference].time_unit:
        _check_time_unit(parts, time_unit, reference)
    return replace(schemas[reference], date_order=next(iter(sources_by_order), None))


def _check_time_unit(parts: dict[str, ParsedInteractions], unit: float, reference: str) -> None:
    """Reject a part whose times are not in `unit`, which is the unit of the source `reference`."""
    for name, part in parts.items():
        if part.schema.time_unit == unit or not part.schema.time or part.events.empty:
            continue
        # A unit is only inferred from 1985 to 2033, and one part may lie outside those years.
        median = part.events["timestamp"].median()
        if part.has_dates or not 1e8 < median * unit < 1e10:
            actual = TIME_UNIT_NAMES.get(part.schema.time_unit or 0, "another unit")
            raise InputError(
                f"{name}: times such as {median:.0f} are in {actual}, but those of {reference} are "
                f"in {TIME_UNIT_NAMES[unit]}; convert all times to one unit"
            )
