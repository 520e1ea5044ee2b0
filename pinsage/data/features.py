"""Encode item features as model inputs: category codes, standardized numbers and token ids.

An array's dtype determines its kind, as in the DGL example: integers are categories, and floats
are numbers.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pinsage.data.columns import normalize_text

DEGREE = "log degree"  # the name of the feature that `--degree-feature` appends
MAX_TOKENS = 64  # for each item and text column
MAX_VOCABULARY_SIZE = 30_000
MAX_STANDARD_SCORE = 5  # larger values are clipped, so that an outlier cannot dominate

# Chinese and Japanese are written without spaces, so each character is a token.
_IDEOGRAPH_PATTERN = re.compile("([\u3040-\u30ff\u3400-\u9fff])")
_PUNCTUATION_PATTERN = re.compile(r"[^\w\s']+")


@dataclass(frozen=True)
class Feature:
    """The fitted encoding of one column, with which new items are encoded like the known ones."""

    name: str
    kind: Literal["category", "number", "text"]
    # Entry i has the code i + 1. Code 0 is an unknown value, or padding.
    vocabulary: list[Any] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    scale: float = 1.0

    @property
    def size(self) -> int:
        """The dimension of a numeric feature, or else the number of codes."""
        return len(self.mean) if self.kind == "number" else len(self.vocabulary) + 1

    def encode(self, values: np.ndarray) -> Tensor:
        """Encode one value for each item.

        Returns `(num_items, max_length)` token ids, `(num_items,)` category codes, or
        `(num_items, size)` standardized numbers in which a missing value is the mean.
        """
        if self.kind == "text":
            return _encode_tokens(tokenize_texts(values), self.vocabulary)
        if self.kind == "category":
            categories = pd.Index(self.vocabulary, dtype=np.int64)
            return torch.from_numpy(categories.get_indexer(values.ravel().astype(np.int64)) + 1)
        centered = values.reshape(len(values), self.size) - np.array(self.mean, values.dtype)
        standardized = np.nan_to_num(centered / self.scale)
        clipped = standardized.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return torch.from_numpy(clipped.astype(np.float32))


def fit_feature(name: str, values: np.ndarray) -> tuple[Feature, Tensor]:
    """Fit the encoding of a column, and return it together with the encoded `values`."""
    if values.dtype.kind in "OUT":
        token_lists = tokenize_texts(values)
        vocabulary = _build_token_vocabulary(token_lists)
        return Feature(name, "text", vocabulary), _encode_tokens(token_lists, vocabulary)
    if values.dtype.kind != "f" and values.size == len(values):
        feature = Feature(name, "category", np.unique(values).astype(np.int64).tolist())
        return feature, feature.encode(values)

    matrix = values.reshape(len(values), -1).astype(np.result_type(values, np.float32), copy=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns about a column that has no value
        mean = np.nanmean(matrix, axis=0)
        variance = np.nanvar(matrix, axis=0)
    # One scale for all dimensions preserves a vector's geometry, and gives a typical row norm 1.
    scale = float(np.nansum(variance) ** 0.5) or 1
    feature = Feature(name, "number", mean=np.nan_to_num(mean).tolist(), scale=scale)
    return feature, feature.encode(matrix)


def tokenize_texts(texts: Iterable[object]) -> list[list[str]]:
    """Return the first `MAX_TOKENS` lowercase tokens of each text. A missing text has none."""
    import torchtext

    tokenizer = torchtext.data.get_tokenizer("basic_english")

    def tokenize_text(text: str) -> list[str]:
        text = _PUNCTUATION_PATTERN.sub(" ", normalize_text(text))
        text = _IDEOGRAPH_PATTERN.sub(r" \1 ", text)
        return [token for token in tokenizer(text) if token != "'"][:MAX_TOKENS]

    return [tokenize_text(text) if isinstance(text, str) else [] for text in texts]


def _build_token_vocabulary(token_lists: list[list[str]]) -> list[str]:
    import torchtext

    counts = Counter(token for tokens in token_lists for token in tokens)
    return list(torchtext.vocab.Vocab(counts, max_size=MAX_VOCABULARY_SIZE, specials=[]).itos)


def _encode_tokens(token_lists: list[list[str]], vocabulary: list[str]) -> Tensor:
    """Return `(num_items, max_length)` token ids, padded with 0. Unknown tokens are omitted."""
    codes = {token: index + 1 for index, token in enumerate(vocabulary)}
    rows = [[codes[token] for token in tokens if token in codes] for tokens in token_lists]
    lengths = np.array([len(row) for row in rows], np.int64)
    token_ids = np.zeros((len(rows), lengths.max(initial=1)), np.int32)
    is_token = np.arange(token_ids.shape[1]) < lengths[:, None]
    token_ids[is_token] = [code for row in rows for code in row]
    return torch.from_numpy(token_ids)
