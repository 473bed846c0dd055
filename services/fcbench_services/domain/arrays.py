"""Array type aliases, and NaN-aware helpers for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


def find_unique_indices(indices: IntArray) -> IntArray:
    """Return `np.unique(indices)` for non-negative integers, by counting instead of hashing."""
    return np.flatnonzero(np.bincount(indices))


def compute_observed_mean(arrays: Iterable[NDArray[Any]], default: float = np.nan) -> FloatArray:
    """Average `arrays` entry by entry, omitting NaN. An entry that all omit is `default`."""
    total: Any = np.float64(0)
    missing_counts: Any = np.int64(0)
    array_count = 0
    for array in arrays:
        array_count += 1
        if (is_missing := np.isnan(array)).any():
            missing_counts += is_missing
            total += np.where(is_missing, 0, array)
        else:
            total += array
    counts = array_count - missing_counts
    means = total / np.maximum(counts, 1)
    return np.asarray(means if counts.all() else np.where(counts > 0, means, default))


def fill_missing(values: FloatArray, fill_values: FloatArray | float) -> FloatArray:
    """Replace NaN by `fill_values`. Without NaN, return `values` itself."""
    is_missing = np.isnan(values)
    return np.where(is_missing, fill_values, values) if is_missing.any() else values
