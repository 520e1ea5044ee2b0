"""Recover readable feature columns from a run's encoded inputs.

This serves the runs whose items.parquet holds only ids and titles.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from pinsage.data.columns import Column
from pinsage.data.features import Feature

CLIP_LIMIT = 5  # `Feature.encode` clips a standardized number to this magnitude
SIGNIFICANT_DIGITS = 6  # of a float32 input, relative to the feature's scale


def add_decoded_features(
    items: pd.DataFrame, columns: list[Column], features: list[Feature], inputs: list[Tensor]
) -> pd.DataFrame:
    """Return `items` with a decoded column for each feature that it lacks, except vectors."""
    decoded_columns = {}
    title_column = get_title_column(columns)
    for column, feature, values in zip(columns, features, inputs, strict=False):  # less the degree
        name = get_frame_name(column, columns)
        if name in items or column.kind == "vectors":
            continue
        if column is title_column:
            decoded_columns[name] = items["title"]
        else:
            decoded_columns[name] = decode_feature(column, feature, values.cpu().numpy())
    return items.assign(**decoded_columns)


def get_title_column(columns: list[Column]) -> Column | None:
    """Return the column that an item's title comes from, which is the first text column."""
    return next((column for column in columns if column.kind == "text"), None)


def get_frame_name(column: Column, columns: list[Column]) -> str:
    """Return the name of `column` in the item table, where `item_id` and `title` are reserved."""
    is_title = column.name == "title" and column is get_title_column(columns)
    if column.name in ("item_id", "title") and not is_title:
        return f"{column.name}_feature"
    return column.name


def decode_feature(column: Column, feature: Feature, values: np.ndarray) -> pd.Series:
    """Invert `feature.encode(column.to_array(cells))` as far as possible.

    Text becomes its lower-case words. A number is missing where it was missing or clipped.
    """
    if feature.kind == "text":
        return join_names(feature.vocabulary, values, " ")
    if feature.kind == "category":
        names = [str(value) for value in feature.vocabulary]
        if column.kind == "category":  # the values index the column's vocabulary; -1 is missing
            names = [[*column.vocabulary, ""][value] for value in feature.vocabulary]
        return pd.Series(["", *names]).replace("", None).take(values).reset_index(drop=True)

    raw_values = values * np.float64(feature.scale) + np.array(feature.mean)
    if column.kind == "tags":
        codes = (raw_values > 0.5) * np.arange(1, feature.size + 1, dtype=np.int16)
        return join_names(column.vocabulary, codes, "|").replace("", None)
    decimals = SIGNIFICANT_DIGITS - 1 - int(np.ceil(np.log10(feature.scale)))
    is_exact = (values[:, 0] != 0) & (np.abs(values[:, 0]) < CLIP_LIMIT)
    return pd.Series(raw_values[:, 0].round(decimals)).where(is_exact)


def join_names(names: list[str], codes: np.ndarray, separator: str) -> pd.Series:
    """Join `names[code - 1]` over the nonzero codes of each row of `codes`."""
    rows, positions = codes.nonzero()
    offsets = np.searchsorted(rows, np.arange(len(codes) + 1))
    values = pa.array(names, pa.string()).take(codes[rows, positions] - 1)
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, values), separator).to_pandas()
