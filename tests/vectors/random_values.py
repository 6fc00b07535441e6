"""Random tensor data for the recorders. The order of the `rng` calls determines a seed's cases.

Keep this module compatible with Python 3.6, which the Caffe build requires.
"""

import numpy as np


def sample_distribution(rng, shape, distribution, dtype="float32"):
    """Return an array whose elements are drawn from the named `distribution`."""
    sample = {
        "eighths": lambda: rng.randint(-40, 40) / 8,
        "negative": lambda: rng.randint(-40, -1) / 8,
        "ties": lambda: rng.randint(-1, 1) / 2,
        "inexact": lambda: rng.gauss(0, 1),
        "nonfinite": lambda: rng.choice([np.nan, np.inf, -np.inf, -np.inf, -1, 0.5, 1, 2]),
    }[distribution]
    return np.array([sample() for _ in range(int(np.prod(shape)))], dtype).reshape(shape)


def sample_fractions(rng, count):
    """Return multiples of 1/8 (mixed, all negative or tied) or, one time in ten, of 1/7."""
    if rng.random() < 0.1:
        return [rng.randint(-40, 40) / 7 for _ in range(count)]
    low, high = rng.choice([(-32, 32), (-32, 32), (-32, -1), (-1, 1)])
    return [rng.randint(low, high) / 8 for _ in range(count)]


def sample_boundary_integers(rng, count, dtype, extra_values=()):
    """Return integers drawn from the limits of `dtype`, `extra_values` and its whole range."""
    limits = np.iinfo(dtype)
    candidates = [limits.min, limits.min, limits.max, *extra_values]
    return [rng.choice([*candidates, rng.randint(limits.min, limits.max)]) for _ in range(count)]


def sample_integer_population(rng, count, dtype, small_values):
    """Return integers that are uniform, near the limits of `dtype`, or from `small_values`."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    uniform = [rng.randint(low, high) for _ in range(count)]
    extremes = [low, low + 1, high - 1, high]
    populations = [uniform, uniform, range(low, low + 6), extremes, small_values]
    return rng.choices(rng.choice(populations), k=count)


def sample_float_population(rng, count, tied_values, nan_values, weights):
    """Return floats from one of five populations, selected by `weights`.

    They are: multiples of 1/8, negative ones, `tied_values`, inexact values and non-finite values.
    `nan_values` is one of the non-finite sets.
    """
    eighths = [numerator / 8 for numerator in range(-64, 65)]
    inexact = [rng.uniform(-40, 40) for _ in range(24)]
    nonfinite = rng.choice(
        [[np.nan, 1, -2], [-np.inf] * 5 + [-1], nan_values, [np.inf, -np.inf, 1, 2]]
    )
    populations = [eighths, eighths[:64], tied_values, inexact, nonfinite]
    return rng.choices(rng.choices(populations, weights)[0], k=count)


def insert_nonfinite_values(rng, flat_view):
    """Overwrite random elements of the one-dimensional `flat_view` with NaN or infinities."""
    nonfinite = rng.choice([[np.nan], [-np.inf], [np.nan, np.inf, -np.inf]])
    for _ in range(rng.choice([2, len(flat_view)])):
        flat_view[rng.randrange(len(flat_view))] = rng.choice(nonfinite)
