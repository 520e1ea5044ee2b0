"""Every item's features, encoded as the model takes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pinsage.data.features import Feature, fit_feature


class ItemInputs(NamedTuple):
    num_items: int
    features: list[Feature]  # how each feature is encoded
    values: list[Tensor]  # for each feature, (items, ...)

    @classmethod
    def from_arrays(cls, num_items: int, arrays: Mapping[str, np.ndarray]) -> "ItemInputs":
        """Fit and apply an encoding for each of the named `(items, ...)` arrays."""
        fitted = [fit_feature(name, array) for name, array in arrays.items()]
        return cls(num_items, [feature for feature, _ in fitted], [values for _, values in fitted])

    @classmethod
    def from_graph(cls, g: Any, ntype: str, textsets: Mapping[str, Any] | None) -> "ItemInputs":
        """Encode the data of the DGL graph's `ntype` nodes, and the texts in `textsets`."""
        num_items = g.num_nodes(ntype)
        arrays = {name: values.cpu().numpy() for name, values in g.nodes[ntype].data.items()}
        # The model has ID embeddings of its own, so node numbers are not a feature.
        arrays.pop("_ID", None)
        if "id" in arrays and np.array_equal(arrays["id"], np.arange(num_items)):
            del arrays["id"]
        texts = {name: np.asarray(cells, object) for name, cells in (textsets or {}).items()}
        return cls.from_arrays(num_items, arrays | texts)

    def with_feature(self, name: str, array: np.ndarray) -> "ItemInputs":
        """Return a copy with one more feature, after the others."""
        feature, values = fit_feature(name, array)
        return ItemInputs(self.num_items, [*self.features, feature], [*self.values, values])
