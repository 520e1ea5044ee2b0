"""Map external ids, titles and parts of titles to internal indices."""

import difflib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.arrays import ArrowStringArray

from pinsage.data.columns import normalize_text
from pinsage.io.parsing import find_ids
from pinsage.system.console import InputError, format_preview, logger

Id = str | int | np.integer
MAX_COMPARED_NAMES = 50_000  # bounds the time that difflib spends on a suggestion
TEXT_DTYPE = pd.StringDtype("pyarrow", na_value=np.nan)


@dataclass(frozen=True)
class IdMap:
    """The external ids of the users or of the items, in index order."""

    entity_name: str  # "user" or "item", for error messages
    ids: pd.Index
    titles: pd.Series | None = None

    def find_index(self, name: Id) -> int:
        """Return the index with the id `name`, or else with that title or unique part of a title.

        Raises `InputError` if there is no match, or more than one.
        """
        text = str(name).strip()
        if text in self.ids:  # a hash lookup, without the array set-up of `find_ids`
            return self.ids.get_loc(text)
        index = int(find_ids(self.ids, [text])[0])
        if index >= 0:
            return index
        if self.titles is None or not text:
            suggestion = format_suggestion(text, self.ids, self.ids)
            raise InputError(f"no {self.entity_name} has the id {text!r}{suggestion}")
        return self._find_title(text, self.titles)

    def find_indices(self, names: pd.Series, source: str) -> np.ndarray:
        """Return the index of each id in `names`, or -1. Unknown ids are logged under `source`."""
        codes, distinct_names = pd.factorize(names)
        indices = find_ids(self.ids, distinct_names)
        unknown_names = distinct_names[indices < 0]
        if len(unknown_names):
            logger.warning(
                f"{source}: {len(unknown_names):,} {self.entity_name} ids are unknown "
                f"({format_preview(unknown_names, 3)})"
            )
        return indices[codes]

    def get_ids(self, indices: np.ndarray) -> ArrowStringArray:
        """Return `ids[indices]`. For ten indices it takes half the time of pandas' `take`."""
        return ArrowStringArray(self._id_array.take(indices), dtype=TEXT_DTYPE)

    def get_titles(self, indices: np.ndarray) -> ArrowStringArray:
        """Return `titles[indices]`."""
        return ArrowStringArray(self._title_array.take(indices), dtype=TEXT_DTYPE)

    @cached_property
    def _id_array(self) -> pa.Array:
        return to_contiguous_array(self.ids)

    @cached_property
    def _title_array(self) -> pa.Array:
        return to_contiguous_array(self.titles)

    def _find_title(self, text: str, titles: pd.Series) -> int:
        query = normalize_titles(pd.Series([text]))[0]
        full_titles, short_titles = self._normalized_titles
        match_masks = [full_titles == query, short_titles == query]
        if not text.isdecimal():  # a mistyped id must not match the year in a title
            match_masks.append(full_titles.str.contains(query, regex=False))
        for is_match in filter(np.any, match_masks):
            matches = titles[is_match] + " [id " + self.ids[is_match] + "]"
            if len(matches) > 1:
                preview = format_preview(matches, 8)
                raise InputError(f"{text!r} matches {len(matches)} items: {preview}; give the id")
            logger.info(f"{text!r} is {format_preview(matches)}")
            return int(is_match.argmax())

        compared_titles = full_titles if "(" in text else short_titles
        suggestion = format_suggestion(query, compared_titles, titles)
        suggestion = suggestion or format_suggestion(text, self.ids, self.ids)
        raise InputError(f"no item has the id {text!r}, or such a title{suggestion}")

    @cached_property
    def _normalized_titles(self) -> tuple[pd.Series, pd.Series]:
        """The normalized titles, with and without their text in parentheses."""
        assert self.titles is not None
        short_titles = self.titles.str.replace(r"\s*\([^)]*\)", "", regex=True)
        return normalize_titles(self.titles), normalize_titles(short_titles)


def to_contiguous_array(texts: pd.Index | pd.Series) -> pa.Array:
    """Return `texts` in one chunk, since Arrow copies all chunks for each `take` from several."""
    return pa.chunked_array(pa.array(texts, pa.large_string())).combine_chunks()


def normalize_titles(titles: pd.Series) -> pd.Series:
    """Fold the case, and move a trailing article to the front: "Matrix, The" is "the matrix"."""
    trailing_article = r"^([^(]*), (the|an?)( \(|$)"
    return titles.map(normalize_text).str.replace(trailing_article, r"\2 \1\3", regex=True)


def format_suggestion(
    text: str, compared_names: pd.Index | pd.Series, displayed_names: pd.Index | pd.Series
) -> str:
    """Return a suffix for an error message with the names most similar to `text`, or "".

    `displayed_names[i]` is printed where `compared_names[i]` is similar.
    """
    text = text.lower()
    names = pd.Series(displayed_names.array, pd.Index(compared_names).str.lower())
    if len(names) > MAX_COMPARED_NAMES:
        prefix = text[: max(1, len(text) // 2)]
        names = names[names.index.str.startswith(prefix)][:MAX_COMPARED_NAMES]
    matches = difflib.get_close_matches(text, names.index.unique().tolist(), n=5, cutoff=0.8)
    if not matches:
        return ""
    return f"; the nearest are {format_preview(names.loc[matches])}"
