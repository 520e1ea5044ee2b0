"""Convert ranked lists of internal indices to DataFrames of external ids."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from pinsage.data.id_map import IdMap
from pinsage.ranking.explanations import WORDS
from pinsage.ranking.serving import TopKResult


def build_list_frame(result: TopKResult, item_map: IdMap) -> pd.DataFrame:
    """Return `rank, item_id, score`, any `because` and any `title` for a single list."""
    length = int(np.count_nonzero(np.isfinite(result.scores[0])))
    items = result.items[0, :length]
    columns = {
        "rank": np.arange(1, length + 1),
        "item_id": item_map.get_ids(items),
        "score": result.scores[0, :length],
    }
    if result.reasons is not None:
        columns["because"] = format_reasons(result.reasons[0, :length], item_map)
    if item_map.titles is not None:
        columns["title"] = item_map.get_titles(items)
    return assemble_frame(columns, length)


def build_batch_frame(
    result: TopKResult, item_map: IdMap, query_ids: pd.Index, query_column: str, item_column: str
) -> pd.DataFrame:
    """Return the columns `query_column, rank, item_column, score` and any `because` for many lists.

    Args:
        query_ids: the external id of each list's user or item.
    """
    is_filled = np.isfinite(result.scores)
    rows, rank_indices = np.nonzero(is_filled)
    columns = {
        query_column: query_ids.array.take(rows),
        "rank": rank_indices + 1,
        item_column: item_map.get_ids(result.items[is_filled]),
        "score": result.scores[is_filled],
    }
    if result.reasons is not None:
        columns["because"] = format_reasons(result.reasons[is_filled], item_map)
    return assemble_frame(columns, len(rows))


def format_reasons(reasons: np.ndarray, item_map: IdMap) -> Any:
    """Map item indices to ids, and the negative codes to their entries in `WORDS`."""
    texts = item_map.get_ids(reasons.clip(0))
    for code, word in enumerate(WORDS, -len(WORDS)):
        texts[reasons == code] = word
    return texts


def assemble_frame(columns: dict[str, Any], row_count: int) -> pd.DataFrame:
    """Equal to `pd.DataFrame(columns)`, and 6 times as fast for ten rows: it infers no dtypes."""
    blocks = []
    for position, values in enumerate(columns.values()):
        block = values[None] if isinstance(values, np.ndarray) else values
        blocks.append((block, np.array([position])))
    column_index = get_column_index(tuple(columns)).view()
    return create_dataframe_from_blocks(blocks, pd.RangeIndex(row_count), column_index)


@functools.cache
def get_column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)
