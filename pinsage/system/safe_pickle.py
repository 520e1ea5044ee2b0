"""Load a pickle of arrays without running code from it."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from pinsage.system.storage import wrap_content_errors


class _StringArray(np.ndarray):
    """Replaces a pandas 3 string array, of either storage, with a NumPy array of objects."""

    def __new__(cls, *_: object) -> "_StringArray":
        return super().__new__(cls, 0, object)

    def __setstate__(self, state: Any) -> None:
        values = state["_pa_array"] if isinstance(state, dict) else state[1]
        strings = [value if isinstance(value, str) else "" for value in values]
        # NumPy's state is (version, shape, dtype, is_fortran, data).
        super().__setstate__((1, (len(strings),), np.dtype(object), False, strings))  # type: ignore[arg-type]


def _restore_arrow_strings(state: tuple) -> list[str | None]:
    _, length, _, offset, buffers, *_ = state
    strings = pa.Array.from_buffers(pa.large_string(), length, buffers, offset=offset)
    strings.validate(full=True)  # invalid offsets would cause an out-of-bounds read
    return strings.to_pylist()


# By (top-level package, name). None is for a class that only appears as an argument.
_ALLOWED_GLOBALS = {
    ("numpy", "_reconstruct"): lambda *_: np.empty(0),  # the pickle then sets the array's state
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): np.dtype,
    ("scipy", "coo_matrix"): scipy.sparse.coo_matrix,
    ("scipy", "csr_matrix"): scipy.sparse.csr_matrix,
    ("collections", "defaultdict"): collections.defaultdict,
    ("__builtin__", "list"): list,
    ("pandas", "ArrowStringArray"): _StringArray,
    ("pandas", "__pyx_unpickle_NDArrayBacked"): _StringArray,
    ("pandas", "StringArray"): None,
    ("pandas", "StringDtype"): lambda *_: None,
    ("pyarrow", "type_for_alias"): lambda _: None,
    ("pyarrow", "_restore_array"): _restore_arrow_strings,
    ("pyarrow", "py_buffer"): pa.py_buffer,
    ("builtins", "bytearray"): memoryview,
}


class _ArrayUnpickler(pickle.Unpickler):
    """Resolves only the names in `_ALLOWED_GLOBALS`."""

    def find_class(self, module: str, name: str) -> Any:
        key = (module.partition(".")[0], name)
        if key not in _ALLOWED_GLOBALS:
            raise ValueError(f"it refers to {module}.{name}, and only arrays are allowed")
        return _ALLOWED_GLOBALS[key]


def load_pickle(path: Path) -> Any:
    """Load the pickle `path`, which may hold arrays, sparse matrices and plain containers."""
    with wrap_content_errors(path), path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()  # latin1 reads Python 2's arrays
