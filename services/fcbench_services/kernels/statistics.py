"""Correlations, moments and rankings of an array's columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray

BLOCK_VALUES = 2**17
MIN_BLOCK_ROWS = 8


def normalize_columns(series: FloatArray, weights: FloatArray | None = None) -> FloatArray:
    """Center each column of `series` (..., n_frames, n_regions) and scale it to unit norm.

    A constant column becomes 0. With `weights`, one per frame, the columns' inner products are
    weighted correlations.
    """
    # Subtracting a sample first makes a constant exactly zero, whatever its offset.
    if weights is None:
        centered = series - series[..., :1, :]
        centered -= centered.mean(axis=-2, keepdims=True)
    else:
        max_weight_index = weights.argmax(axis=-1)[..., None, None]
        centered = series - np.take_along_axis(series, max_weight_index, axis=-2)
        centered -= (weights / weights.sum(axis=-1, keepdims=True))[..., None, :] @ centered
        centered *= np.sqrt(weights)[..., None]
    norms = np.sqrt(np.einsum("...tr,...tr->...r", centered, centered))
    centered *= invert_scales(norms)[..., None, :]
    return centered


def standardize_columns(series: FloatArray) -> FloatArray:
    """Convert each column of `series` to z-scores. A constant column becomes 0."""
    z_scores: FloatArray = normalize_columns(series) * np.sqrt(len(series))
    return z_scores


def normalize_valid_frames(series: FloatArray, valid: BoolArray) -> FloatArray:
    """Apply `normalize_columns` to the `valid` rows, and set the other rows to 0."""
    if valid.all():
        return normalize_columns(series)
    normalized = np.zeros_like(series)
    normalized[valid] = normalize_columns(series[valid])
    return normalized


def compute_correlation(series: FloatArray) -> FloatArray:
    """Compute Pearson's correlation between columns. A constant column has 0 with all others."""
    normalized = normalize_columns(series)
    matrix = normalized.T @ normalized
    np.fill_diagonal(matrix, 1)
    return matrix


def invert_scales(scales: FloatArray) -> FloatArray:
    """Return `1 / scales`, with 0 where the scale is 0."""
    return 1 / np.where(scales > 0, scales, np.inf)


def compute_moments(
    center: FloatArray, features: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `weights @ D` and the column sums of `D**2`, where `D = features - center`.

    Rows are processed in blocks that fit in the CPU cache.
    """
    sums, squares = np.zeros((len(weights), len(center))), np.zeros(len(center))
    block_size = max(MIN_BLOCK_ROWS, BLOCK_VALUES // max(features.shape[1], 1))
    for start in range(0, len(features), block_size):
        rows = slice(start, start + block_size)
        deviations = features[rows] - center
        sums += weights[:, rows] @ deviations
        squares += np.einsum("pf,pf->f", deviations, deviations)
    return sums, squares


def compute_absolute_correlations(features: FloatArray, targets: NDArray[Any]) -> FloatArray:
    """Correlate `features` with each row of `targets`, giving shape (n_targets, n_features).

    The result is 0 for a constant feature or target.
    """
    n_subjects = len(features)
    is_varying = (targets != targets[:, :1]).any(axis=1, keepdims=True)
    contrasts = (targets - targets.mean(axis=1, keepdims=True)) * is_varying
    weights = np.vstack([np.ones(n_subjects), contrasts])
    # Shifting by one sample keeps the one-pass variance accurate, and makes a constant exactly 0.
    sums, squares = compute_moments(features[0], features, weights)
    squares -= sums[0] ** 2 / n_subjects
    scale = np.sqrt(
        np.outer([contrast @ contrast for contrast in contrasts], np.maximum(squares, 0))
    )
    correlations: FloatArray = np.abs(sums[1:]) / np.where(scale > 0, scale, np.inf)
    return correlations


def select_largest(values: FloatArray, count: int) -> IntArray:
    """Return the indices of the `count` largest values, ascending. Ties go to the lower index."""
    count = min(count, len(values))
    threshold = np.partition(values, -count)[-count]
    is_selected = values > threshold
    is_selected[np.flatnonzero(values == threshold)[: count - np.count_nonzero(is_selected)]] = True
    return np.flatnonzero(is_selected)
