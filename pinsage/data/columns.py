"""Convert the columns of an item or user table to the arrays that a graph's nodes store."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Literal

import numpy as np
import pandas as pd

from pinsage.io.cells import parse_list

ColumnKind = Literal["category", "tags", "number", "text", "vectors"]
MAX_TAGS = 256  # each tag takes one float for each item, so only the most frequent are kept


@dataclass(frozen=True)
class Column:
    """The description of a feature column, with which cells are converted to an array and back."""

    name: str
    kind: ColumnKind
    vocabulary: list[str] = field(default_factory=list)  # of a category, or of tags
    separator: str = "|"  # between the labels of one cell

    @classmethod
    def from_labels(cls, name: str, cells: pd.Series, separator: str = "|") -> "Column":
        """Describe `cells` as a category, or as tags if any cell has several labels."""
        label_lists = [split_labels(cell, separator) for cell in cells.tolist()]
        if any(len(labels) > 1 for labels in label_lists):
            return cls.from_tags(name, cells, separator)
        return cls(name, "category", _build_vocabulary(chain.from_iterable(label_lists)), separator)

    @classmethod
    def from_tags(cls, name: str, cells: pd.Series, separator: str = "|") -> "Column":
        tags = (tag for cell in cells.tolist() for tag in split_labels(cell, separator))
        return cls(name, "tags", _build_vocabulary(tags, MAX_TAGS), separator)

    def to_array(self, cells: pd.Series) -> np.ndarray:
        """Convert `cells`, ignoring the labels that are not in the vocabulary.

        A category becomes `(num_rows,)` vocabulary indices, with -1 for no label. Tags become a
        `(num_rows, len(vocabulary))` multi-hot matrix.
        """
        if self.kind == "text":
            return np.array(cells, object)
        if self.kind not in ("category", "tags"):
            return np.array(cells, np.float64)

        codes, distinct_cells = pd.factorize(cells)
        index_lists = self._find_labels(distinct_cells.tolist())
        if self.kind == "category":
            first_indices = [indices[0] if indices else -1 for indices in index_lists]
            return np.array(first_indices, np.int64)[codes]
        multi_hot = np.zeros((len(distinct_cells), len(self.vocabulary)), np.float32)
        for row, indices in zip(multi_hot, index_lists, strict=True):
            row[indices] = 1
        return multi_hot[codes]

    def to_cells(self, values: np.ndarray) -> pd.Series:
        """Invert `to_array`. Tags are joined by `|`, and a row without a label is missing."""
        if self.kind == "number":
            return pd.Series(values.ravel(), dtype=np.float64)
        if self.kind == "category":
            return pd.Series(np.array([*self.vocabulary, None], object)[values], dtype="str")
        if self.kind == "tags":
            cells = ["|".join(compress(self.vocabulary, row.tolist())) or None for row in values]
            return pd.Series(cells, dtype="str")
        return pd.Series(values, dtype="str")

    def _find_labels(self, cells: list[str]) -> list[list[int]]:
        """Return the vocabulary indices of each cell's labels."""
        indices = {normalize_text(label): index for index, label in enumerate(self.vocabulary)}
        index_lists = []
        for cell in cells:
            is_one_label = normalize_text(cell) in indices
            labels = [cell] if is_one_label else split_labels(cell, self.separator)
            index_lists.append(
                [indices[key] for key in map(normalize_text, labels) if key in indices]
            )
        return index_lists


def normalize_text(text: str) -> str:
    """Remove differences of letter case and of Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()


def split_labels(cell: str, separator: str = "|") -> list[str]:
    """Split `Comedy|Drama`, or a list such as `['Comedy', 'Drama']`. `|` always separates."""
    labels = parse_list(cell)
    if labels is None:
        labels = cell.replace(separator, "|").split("|")
    return [label.strip() for label in labels if label.strip()]


def merge_label_variants(labels: pd.Categorical) -> pd.Categorical:
    """Replace `BUY` and `buy` by the more frequent of them, and sort the categories."""
    counts = labels.value_counts().sort_values(kind="stable")
    forms = {normalize_text(label): label for label in counts.index}
    categories = pd.Index(sorted(forms.values()), dtype="str")
    codes = categories.get_indexer([forms[normalize_text(label)] for label in labels.categories])
    return pd.Categorical.from_codes(np.append(codes, -1)[labels.codes], categories)


def _build_vocabulary(labels: Iterable[str], max_size: int | None = None) -> list[str]:
    """Return the most frequent labels in alphabetical order, each in its most frequent form."""
    counts = Counter(labels)
    forms = {normalize_text(label): label for label, _ in reversed(counts.most_common())}
    by_frequency = sorted(forms.values(), key=lambda label: (-counts[label], label))
    return sorted(by_frequency[:max_size], key=normalize_text)
