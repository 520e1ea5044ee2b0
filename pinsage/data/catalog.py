"""Compare a catalog with a run's items, and encode the items that are new or have changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from pinsage.data.columns import Column, normalize_text, split_labels
from pinsage.data.features import Feature
from pinsage.data.histories import Log
from pinsage.data.interactions import TableSource
from pinsage.data.item_decoding import get_frame_name, get_title_column
from pinsage.data.items import extract_catalog, list_vector_sources
from pinsage.data.movielens import split_titles
from pinsage.data.serving_files import (
    find_id_column,
    get_catalog_id_names,
    get_encoding,
    has_movielens_features,
)
from pinsage.io.parsing import find_ids
from pinsage.io.table import Table
from pinsage.io.vectors import read_vectors
from pinsage.system.console import InputError, format_preview, logger

VectorSources: TypeAlias = TableSource | Sequence[TableSource] | None
FEATURE_TOLERANCE = 1e-5  # a smaller change in a standardized number is a rounding error


@dataclass(frozen=True)
class Catalog:
    """A table of items, each of which is either one of a run's or new."""

    source: str
    columns: list[Column]  # the run's
    cells: pd.DataFrame  # indexed by id, with a column for each feature but the vectors
    titles: pd.Series | None  # in the order of `cells`
    vectors: dict[str, pd.DataFrame]  # by feature name; empty if none are given
    indices: np.ndarray  # (rows,) item indices; those of new items follow the run's
    num_known_items: int

    @classmethod
    def from_table(
        cls,
        table: Table,
        vectors: VectorSources,
        log: Log,
        columns: list[Column],
        known_ids: pd.Index,
    ) -> "Catalog":
        """Read the run's feature `columns` from `table`, which may have several rows per item."""
        id_names = get_catalog_id_names(log, columns)
        if len(table):  # an empty table need not have any column
            key = find_id_column(table, id_names)
            has_id = (table.get_ids(key) != "").to_numpy(bool)
            if not has_id.all():
                logger.warning(f"{table.source}: skipped {(~has_id).sum():,} rows with no {key!r}")
            table = table.filter_rows(has_id)
        if not len(table):
            return cls(
                table.source, columns, pd.DataFrame(), None, {}, np.arange(0), len(known_ids)
            )

        if has_movielens_features(columns):
            cells, titles = extract_movies(table, key)
        else:
            cells = extract_catalog(table, key, columns)
            title_column = get_title_column(columns)
            titles = cells[title_column.name] if title_column else None

        indices = find_ids(known_ids, cells.index)
        is_new = indices < 0
        indices[is_new] = len(known_ids) + np.arange(is_new.sum())
        is_repeat = pd.Index(indices).duplicated()
        if is_repeat.any():
            raise InputError(
                f"{table.source}: {format_preview(cells.index[is_repeat])} and another id match "
                "the same item; write each id in one format"
            )
        vector_frames = read_vector_features(vectors, columns, id_names, get_encoding(log, ""))
        return cls(table.source, columns, cells, titles, vector_frames, indices, len(known_ids))

    @property
    def is_new(self) -> np.ndarray:
        return self.indices >= self.num_known_items

    def update_item_frame(self, items: pd.DataFrame) -> pd.DataFrame:
        """Return the run's `items` with this catalog's cells, and with the new items appended."""
        if not len(self.indices):
            return items
        rows = pd.DataFrame({"item_id": self.cells.index}, self.indices)
        rows.loc[~self.is_new, "item_id"] = items["item_id"].array.take(self.indices[~self.is_new])
        for column in self.columns:
            if column.kind != "vectors":
                cells = format_cells(column, self.cells[column.name])
                rows[get_frame_name(column, self.columns)] = cells.array
        if self.titles is not None:
            rows["title"] = self.titles.array
        unlisted_items = items.drop(index=self.indices[~self.is_new])
        return pd.concat([unlisted_items, rows]).sort_index().reset_index(drop=True)

    def update_inputs(
        self, features: list[Feature], inputs: list[Tensor], log: Log
    ) -> tuple[list[Tensor], Tensor]:
        """Return the encoded features of all items, and the indices of the new and changed ones.

        Args:
            log: includes the new items and any events of theirs.
        """
        if not len(self.indices):
            return inputs, torch.arange(0)
        indices = torch.from_numpy(self.indices)
        is_changed = torch.from_numpy(self.is_new)
        updated_inputs = []
        for column, feature, old_values in zip(self.columns, features, inputs, strict=False):
            rows, raw_values = self._get_raw_values(column, feature)
            values = pad_rows(old_values, log.num_items)
            if len(rows):
                values, row_values = pad_to_same_width(values, feature.encode(raw_values))
                differences = (values[indices[rows]] - row_values).abs().view(len(rows), -1)
                is_changed[rows] |= differences.amax(1) > FEATURE_TOLERANCE
                is_written = is_changed[rows]
                values[indices[rows][is_written]] = row_values[is_written]
            updated_inputs.append(values)
        if len(features) > len(self.columns):  # the last is that of --degree-feature
            log_degrees = np.log1p(log.count_degrees())
            new_values = features[-1].encode(log_degrees)[self.num_known_items :]
            updated_inputs.append(torch.cat([inputs[-1], new_values]))

        new_count = int(self.is_new.sum())
        changed_count = int(is_changed.sum()) - new_count
        unchanged_count = len(indices) - new_count - changed_count
        logger.info(
            f"{self.source}: adds {new_count:,} items; {changed_count:,} known items have changed "
            f"features, and {unchanged_count:,} are unchanged"
        )
        return updated_inputs, indices[is_changed].sort().values

    def _get_raw_values(self, column: Column, feature: Feature) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that have a value of `column`, and those values before encoding.

        A row without a vector is omitted, so a known item keeps its own, and a new one has zeros,
        which is the encoding of a missing vector.
        """
        if column.kind != "vectors":
            return np.arange(len(self.cells)), column.to_array(self.cells[column.name])
        vectors = self.vectors.get(column.name)
        if vectors is None and not self.is_new.any():
            return np.arange(0), np.zeros((0, feature.size))
        if vectors is None or vectors.shape[1] != feature.size:
            actual = "none" if vectors is None else f"{vectors.shape[1]} numbers"
            raise InputError(
                f"the run's feature {column.name!r} requires vectors of {feature.size} numbers "
                f"(vectors=, --new-vectors), got {actual}"
            )
        vector_rows = find_ids(self.cells.index, vectors.index)
        rows = vector_rows[vector_rows >= 0]
        if not len(rows):
            raise InputError(
                f"{self.source}: none of its items ({format_preview(self.cells.index, 3)}) is among "
                f"the ids of the vectors ({format_preview(vectors.index, 3)})"
            )
        if missing_count := self.is_new.sum() - self.is_new[rows].sum():
            logger.warning(f"{self.source}: {missing_count:,} new items have no {column.name}")
        return rows, vectors.to_numpy()[vector_rows >= 0]


def extract_movies(table: Table, key: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return the cells and the full titles of movies. A year is a column, or ends the title."""
    genre_name = table.find_column("genre", "genres") or "genre"
    table_columns = [Column("title", "text"), Column(genre_name, "tags")]
    if table.has_column("year"):
        table_columns.append(Column("year", "category"))
    cells = extract_catalog(table, key, table_columns)
    short_titles, years = split_titles(cells["title"])
    if "year" in cells:
        years = cells["year"].where(cells["year"] != "", years)
    lacks_year = (short_titles == cells["title"]) & (short_titles != "") & (years != "")
    full_titles = cells["title"].mask(lacks_year, short_titles + " (" + years + ")")
    genres = cells[genre_name].replace("(no genres listed)", "")
    return pd.DataFrame({"year": years, "genre": genres, "title": short_titles}), full_titles


def read_vector_features(
    sources: VectorSources, columns: list[Column], id_names: tuple[str, ...], encoding: str
) -> dict[str, pd.DataFrame]:
    """Return each source's vectors under the name of the run's feature at the same position."""
    source_list = list_vector_sources(sources)
    names = [column.name for column in columns if column.kind == "vectors"]
    if source_list and len(source_list) != len(names):
        raise InputError(
            f"the run has {len(names)} vector features, but vectors= (--new-vectors) has "
            f"{len(source_list)}; give one for each --vectors of preprocessing, in the same order"
        )
    frames = {}
    for name, source in zip(names, source_list, strict=False):
        source_columns = source.columns if isinstance(source, pd.DataFrame) else ()
        key = next((name for name in id_names if name in source_columns), id_names[0])
        frames[name] = read_vectors(source, key, encoding)
    return frames


def format_cells(column: Column, cells: pd.Series) -> pd.Series:
    """Return `cells` as the item table shows them: labels are sorted and joined by `|`."""
    if column.kind not in ("category", "tags"):
        return cells
    formatted = {
        cell: "|".join(sorted(set(split_labels(cell, column.separator)), key=normalize_text))
        for cell in cells.unique()
    }
    return cells.map(formatted).replace("", None)


def pad_rows(values: Tensor, row_count: int) -> Tensor:
    """Return a copy of `values`, with rows of zeros appended up to `row_count`."""
    return torch.cat([values, values.new_zeros(row_count - len(values), *values.shape[1:])])


def pad_to_same_width(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Pad two matrices of token ids with zeros. Other features have equal widths already."""
    if first.shape[1:] == second.shape[1:]:
        return first, second
    width = max(first.shape[1], second.shape[1])
    return F.pad(first, (0, width - first.shape[1])), F.pad(second, (0, width - second.shape[1]))
