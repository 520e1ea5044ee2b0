"""Convert any log of user-item interactions to a dataset directory.

    python process_interactions.py events.csv ./out --user customer --item product --time date

The log is a CSV, TSV, JSON Lines or Parquet file, compressed or not, or a directory of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from builder import PandasGraphBuilder
from data_utils import build_train_graph, build_val_test_matrix, train_test_split_by_time
from pinsage.data.dataset import NodeTable, attach_features, build_metadata, write_dataset
from pinsage.data.event_types import EventTypes
from pinsage.data.interactions import TableSource, describe_source, read_log
from pinsage.data.items import (
    add_vectors,
    build_items,
    get_vector_feature_names,
    list_vector_sources,
    merge_item_attributes,
    read_items,
    report_missing_items,
)
from pinsage.data.negative_events import encode_negative_events
from pinsage.data.protocol import SplitConfig
from pinsage.data.schema import ColumnSchema, parse_column_names
from pinsage.data.sessions import get_target_mask
from pinsage.data.split_options import SplitOptions, add_split_flags
from pinsage.data.splits import preprocess_interactions, split_interactions
from pinsage.io.files import add_encoding_flag
from pinsage.io.parsing import DATE_ORDERS
from pinsage.system.cluster import add_scheduler_flag, connect_to_cluster
from pinsage.system.console import Arguments, InputError, Parser, handle_cli_errors
from pinsage.system.dgl_import import dgl


def prepare(
    events: TableSource,
    out: Path | str,
    *,
    user: str,
    item: str,
    time: str | None = None,
    date_order: str | None = None,
    weight: str | None = None,
    event_type: str | None = None,
    target_events: str | Sequence[str] = (),
    event_weights: str | Mapping[str, float] = "",
    items: TableSource | None = None,
    item_key: str | None = None,
    text: str | Sequence[str] = (),
    category: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    vectors: TableSource | Sequence[TableSource] | None = None,
    label_separator: str = "|",
    columns: str | Sequence[str] = (),
    item_columns: str | Sequence[str] = (),
    encoding: str = "",
    scheduler: str | None = None,
    **split_flags: Any,
) -> None:
    """Read the log `events`, and write `train_g.bin` and `data.pkl` to the directory `out`.

    The keywords are the script's flags, which docs/data.md describes. `events`, `items`, `vectors`
    and `test` may each be a path or a DataFrame. `split_flags` are the fields of `SplitOptions`.
    """
    options = SplitOptions(date_order=date_order, **split_flags)
    text, category, numeric = (_to_tuple(names) for names in (text, category, numeric))
    vector_sources = list_vector_sources(vectors)
    schema = ColumnSchema(
        user,
        item,
        time,
        weight,
        date_order,
        labels=(*text, *category),
        numbers=numeric,
        names=parse_column_names(columns),
        encoding=encoding,
        event_type=event_type,
        item_key=item_key,
        item_names=parse_column_names(item_columns),
    )
    _check_column_names(schema, len(vector_sources))
    if not label_separator:
        raise InputError("--label-separator must not be empty")
    if item_columns and items is None:
        raise InputError("--item-columns requires --items")
    if (target_events or event_weights) and not event_type:
        flag = "--target-events" if target_events else "--event-weights"
        raise InputError(f"{flag} requires --event-type")

    # Read the tables. The item features are in `items`, or else in the log.
    if items is not None:
        item_schema = replace(schema, item=item_key or item, names=schema.item_names)
        listed_ids, item_attributes = read_items(items, item_schema, category, label_separator)
        schema = replace(schema, labels=(), numbers=())
    with connect_to_cluster(scheduler) as client:
        log = read_log(events, schema, client)
    event_types = EventTypes.from_flags(log.events, target_events, event_weights)
    log = event_types.encode(log, describe_source(events))
    logged_attributes = [log.item_attributes]
    test_events = None
    if options.test is not None:
        test = read_log(options.test, log.schema, is_test=True)
        test_events = event_types.encode(test, describe_source(options.test, "test")).events
        logged_attributes.append(test.item_attributes)

    # Put the events in order, and number the users and the items.
    interactions, split_config = preprocess_interactions(
        log.events, test_events, options, log.has_dates
    )
    user_ids = interactions["user"].cat.categories
    item_ids = interactions["item"].cat.categories
    if items is None:
        item_attributes = merge_item_attributes(logged_attributes, split_config.row_order)
    else:
        report_missing_items(item_ids, listed_ids, items)
        unlisted_ids = item_ids[listed_ids.get_indexer(item_ids) < 0]
        item_ids = listed_ids[item_ids.get_indexer(listed_ids) >= 0].append(unlisted_ids)
    negative_events, user_ids = encode_negative_events(log.negative_events, user_ids, item_ids)
    log_metadata = event_types.to_state() | {
        "negative-events": negative_events,
        "end-time": float(log.events["timestamp"].max()) if time else None,
    }
    schema = log.schema
    del log  # the graph needs the memory

    item_nodes = build_items(item_ids, item_attributes, text, numeric, label_separator)
    item_nodes = add_vectors(item_nodes, vector_sources, item_key or item, encoding)
    user_nodes = NodeTable("user", user_ids)
    train_g, dataset = build_dataset(interactions, user_nodes, item_nodes, split_config, schema)
    write_dataset(Path(out), train_g, dataset | log_metadata)


def build_dataset(
    events: pd.DataFrame,
    users: NodeTable,
    items: NodeTable,
    split_config: SplitConfig,
    schema: ColumnSchema,
) -> tuple[dgl.DGLGraph, dict[str, Any]]:
    """Split the preprocessed `events`, and return the training graph and the `data.pkl` dict."""
    # Build the graph, with an edge in each direction for every event.
    builder = PandasGraphBuilder()
    builder.add_entities(pd.DataFrame({"user": users.ids}), "user", "user")
    builder.add_entities(pd.DataFrame({"item": items.ids}), "item", "item")
    builder.add_binary_relations(events, "user", "item", "met")
    builder.add_binary_relations(events, "item", "user", "met-by")
    g = builder.build()
    attach_features(g, users, items, events)

    # Held-out events of any type leave the graph, and only target events enter the matrices.
    leave_one_out = train_test_split_by_time(events, "timestamp", "user")
    train_indices, val_indices, test_indices = split_interactions(
        events, split_config, leave_one_out
    )
    train_g = build_train_graph(g, train_indices, "user", "item", "met", "met-by")
    is_target = get_target_mask(events)
    val_targets = val_indices[is_target[val_indices]]
    test_targets = test_indices[is_target[test_indices]]
    val_matrix, test_matrix = build_val_test_matrix(
        g, val_targets, test_targets, "user", "item", "met"
    )

    dataset = {
        "val-matrix": val_matrix,
        "test-matrix": test_matrix,
        "item-texts": items.get_texts(),
        "item-images": None,
        "user-type": "user",
        "item-type": "item",
        "user-to-item-type": "met",
        "item-to-user-type": "met-by",
        "timestamp-edge-column": "timestamp",
    }
    metadata = build_metadata(g, val_indices, test_indices, users, items, split_config, schema)
    return train_g, dataset | metadata


def _to_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _check_column_names(schema: ColumnSchema, vector_count: int) -> None:
    vector_names = get_vector_feature_names(vector_count)
    # DGL stores node ids under "_ID".
    feature_names = pd.Index([*schema.labels, *schema.numbers, *vector_names, "_ID"])
    if feature_names.has_duplicates:
        duplicate = feature_names[feature_names.duplicated()][0]
        raise InputError(f"the feature name {duplicate!r} is used twice; rename the column")
    if schema.user.casefold() == schema.item.casefold():
        raise InputError(f"--user and --item name the same column, {schema.user!r}")


def build_parser() -> Parser:
    """Build the parser, whose destinations are the parameters of `prepare`."""
    parser = Parser(__doc__)
    parser.add_argument("events", type=Path, help="the log")
    parser.add_argument(
        "out", metavar="out_directory", type=Path, help="where to write train_g.bin and data.pkl"
    )

    add = parser.add_argument_group("the log").add_argument
    add("--user", metavar="COL", required=True, help="user ids")
    add("--item", metavar="COL", required=True, help="item ids")
    add("--time", metavar="COL", help="numbers or dates; without it, the first row is the oldest")
    add("--date-order", choices=DATE_ORDERS, help="for dates such as 01/02/2024")
    add("--weight", metavar="COL", help="edge weights; a negative one marks the item as seen")
    add("--columns", metavar="A,B,C", default=(), help="column names for a log without a header")
    add("--event-type", metavar="COL", help="labels such as view, cart and buy")
    add(
        "--target-events",
        metavar="TYPE",
        nargs="+",
        action="extend",
        default=[],
        help="the event types to predict, which also count as seen",
    )
    add("--event-weights", metavar="TYPE=N,...", default="", help="such as view=1,cart=3,buy=5")

    add = parser.add_argument_group("item features").add_argument
    add("--items", type=Path, metavar="FILE", help="a table with the item columns, if not the log")
    add("--item-key", metavar="COL", help="the id column of --items and --vectors, if not --item")
    add("--item-columns", metavar="A,B,C", default=(), help="names for --items without a header")
    feature_flags = {
        "--text": "columns of text; the first is the title",
        "--category": "columns of labels",
        "--numeric": "columns of numbers",
    }
    for flag, description in feature_flags.items():
        add(flag, metavar="COL", nargs="+", action="extend", default=[], help=description)
    add(
        "--vectors",
        type=Path,
        metavar="FILE",
        action="append",
        help="precomputed item embeddings with their ids; repeat it for several features",
    )
    add("--label-separator", metavar="TEXT", default="|", help="between the labels of one cell")

    add_split_flags(parser)
    add_encoding_flag(parser)
    add_scheduler_flag(parser)
    return parser


@handle_cli_errors
def main(argv: Arguments) -> None:
    prepare(**vars(build_parser().parse_args(argv)))


if __name__ == "__main__":
    main()
