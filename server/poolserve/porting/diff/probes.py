"""The inputs on which two blocks are run, and the comparison of their outputs."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from poolserve_client import LimitExceededError
from poolserve_client.core.dtypes import Array, Shape

MAX_PROBE_ELEMENTS = 2**24
_RANDOM_INPUT_DIVISORS = (8, 8, 2**7, 2**14)  # Small inputs do not saturate a clamp such as ReLU6.
_TOLERANCE = 1e-5  # Relative. An input has one sign, so no sum cancels.

Function = Callable[[Array], Array]


def check_probe_size(sizes: Shape) -> None:
    """Raise LimitExceededError if a plane of `sizes` is too large to run."""
    if math.prod(sizes) > MAX_PROBE_ELEMENTS:
        message = f"a plane of {sizes} exceeds the limit of {MAX_PROBE_ELEMENTS} elements"
        raise LimitExceededError(message, "shape")


def find_mismatching_input(
    lhs: Function, rhs: Function, sizes: Shape, *, is_non_negative: bool = False
) -> Array | None:
    """Return a plane of `sizes` on which `lhs` and `rhs` differ by more than rounding, or None."""
    check_probe_size(sizes)
    for magnitudes in _generate_magnitudes(sizes):
        for sign in (1,) if is_non_negative else (1, -1):
            x = (sign * magnitudes).astype(np.float32)
            expected, actual = lhs(x), rhs(x)
            is_same_shape = expected.shape == actual.shape
            if not (is_same_shape and np.allclose(actual, expected, _TOLERANCE, 0, equal_nan=True)):
                return x
    return None


def _generate_magnitudes(sizes: Shape) -> Iterator[Array]:
    """Yield the most readable first. The ramps expose the first and last tap of any window."""
    yield np.arange(math.prod(sizes)).reshape(sizes) + 1
    ramp = np.indices(sizes).sum(axis=0) + 1
    yield from (ramp, np.flip(ramp))
    generator = np.random.default_rng(0)
    for divisor in _RANDOM_INPUT_DIVISORS:
        yield generator.integers(1, 100, sizes) / divisor
