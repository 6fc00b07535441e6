"""The supported element types. Other modules identify a dtype by its name."""

from typing import Any

import numpy as np
import numpy.typing as npt

from .errors import make_invalid_argument_error
from .validation import format_suggestions

Array = npt.NDArray[Any]
Shape = tuple[int, ...]

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_DTYPES = ("int8", "uint8", "int16", "int32", "int64")


class _LazyDtypeTable(dict[str, np.dtype[Any]]):
    def __missing__(self, name: str) -> np.dtype[Any]:
        if name == "bfloat16":
            import ml_dtypes  # Imported lazily: it would double the import time.

            DTYPE_NAMES[np.dtype(ml_dtypes.bfloat16)] = name
        self[name] = np.dtype(name)
        return self[name]


DTYPES = _LazyDtypeTable()
DTYPE_NAMES = {np.dtype(name): name for name in FLOAT_DTYPES + INTEGER_DTYPES if name != "bfloat16"}
INTEGER_RANGES = {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGER_DTYPES
}
FLOAT32_LOWEST = float(np.finfo(np.float32).min)


def get_dtype_name(dtype: npt.DTypeLike) -> str:
    """Return the name of `dtype`, in any byte order. Raise InvalidArgumentError if unsupported."""
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = str(dtype).lower()
    if name not in FLOAT_DTYPES + INTEGER_DTYPES:
        raise make_invalid_argument_error(
            "dtype", name, format_suggestions(name, FLOAT_DTYPES + INTEGER_DTYPES)
        )
    return name


def get_lowest_finite(dtype: str) -> float:
    """Return the most negative finite value of `dtype`."""
    if dtype in INTEGER_DTYPES:
        return INTEGER_RANGES[dtype][0]
    return -(2 - 2**-7) * 2.0**127 if dtype == "bfloat16" else float(np.finfo(dtype).min)
