"""A restricted unpickler that loads NumPy arrays without executing arbitrary code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from foresight_train.utils.errors import InputError

MAX_PICKLE_BYTES = 256 << 20


class _SafeDtype:
    """Replaces np.dtype, whose pickled state can make NumPy interpret data as pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufOSU":
            raise pickle.UnpicklingError(f"it contains an array of dtype {code}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray:
    """Replaces np.ndarray, and rebuilds the array with NumPy's validating constructors."""

    values: np.ndarray

    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, safe_dtype, is_fortran, data = state[-4:]
        if isinstance(data, list):
            self.values = np.array(list(map(_unwrap_array, data)), dtype=object).reshape(shape)
        else:
            self.values = _from_buffer(data, safe_dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes, dtype: _SafeDtype, shape: Any = (), order: Any = "C") -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _unwrap_array(value: Any) -> Any:
    return value.values if isinstance(value, _SafeArray) else value


_ALLOWED_GLOBALS = {
    "numpy.dtype": _SafeDtype,
    "numpy.ndarray": _SafeArray,
    "numpy.core.multiarray._reconstruct": _SafeArray,
    "numpy.core.multiarray.scalar": lambda safe_dtype, data: _from_buffer(data, safe_dtype).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    # Protocol 2 serializes bytes as a call to this function.
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        replacement = _ALLOWED_GLOBALS.get(f"{module.replace('._core.', '.core.')}.{name}")
        if replacement is None:
            raise pickle.UnpicklingError(f"it contains code ({module}.{name}), which was not run")
        return replacement


def read_arrays(path: Path) -> dict[str, Any]:
    """Load a pickled dict of arrays and built-in values. Anything else raises `InputError`."""
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise InputError(f"{path} is over 256 MiB, the limit for a pickle.")
    with path.open("rb") as file:
        try:
            arrays = _ArrayUnpickler(file).load()
            return {key: _unwrap_array(value) for key, value in arrays.items()}
        except Exception as error:  # A corrupt pickle can raise almost any exception type.
            raise InputError(f"{path} is not a dictionary of arrays: {error}") from None
