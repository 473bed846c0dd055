"""Metrics that are a ratio of two sums over subjects.

The same terms give a metric's overall value, its value in a fold, and each subject's influence.
Subjects are on the last axis, and leading axes broadcast.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray


class Ratio(NamedTuple):
    """Each subject's contribution to a metric's numerator and denominator."""

    numerators: FloatArray
    denominators: FloatArray


def evaluate(ratio: Ratio, folds: IntArray | None = None) -> FloatArray:
    """Compute `ratio` over all subjects, or within each of the `folds`. 0/0 is NaN."""
    if folds is None:
        numerator, denominator = (terms.sum(axis=-1) for terms in ratio)
    else:
        _, codes = np.unique(folds, return_inverse=True)
        numerator, denominator = (_sum_by_cell(codes, terms) for terms in ratio)
    # Rounding removes the effect of summation order: equal AUCs tie, and a perfect one is 1.
    return divide(numerator, denominator).round(13)


def build_mean(values: FloatArray) -> Ratio:
    return Ratio(values, np.ones_like(values))


def build_auc(
    is_positive: BoolArray, scores: FloatArray, blocks: IntArray, is_size_weighted: bool
) -> Ratio:
    """Return the AUC's terms: the weighted mean over `blocks` of the AUC within each, ties as half.

    A block's weight is 1, or n₁n₀ / (n₁ + n₀) if `is_size_weighted`; with one class, it is 0.

    The terms are DeLong's placement values, scaled so that each class sums to its block's weight.
    A subject's placement is the fraction of the other class in the same block that is correctly
    ranked against that subject.
    """
    is_positive, scores, blocks = np.broadcast_arrays(is_positive, scores, blocks)
    blocks = _encode_cells(blocks)
    subject_count = scores.shape[-1]
    within_row = np.lexsort((scores, blocks)).reshape(-1, subject_count)
    order = (within_row + subject_count * np.arange(len(within_row))[:, None]).ravel()
    is_patient, score, block = (array.ravel()[order] for array in (is_positive, scores, blocks))
    tie_codes = np.cumsum(np.r_[False, (score[1:] != score[:-1]) | (block[1:] != block[:-1])])

    def count_below(mask: BoolArray) -> tuple[FloatArray, FloatArray]:
        tie_sizes, block_sizes = _sum_by_cell(tie_codes, mask), _sum_by_cell(block, mask)
        mid_ranks = tie_sizes.cumsum() - tie_sizes / 2
        block_starts = block_sizes.cumsum() - block_sizes
        return mid_ranks[tie_codes] - block_starts[block], block_sizes[block]

    patients_below, patient_counts = count_below(is_patient)
    controls_below, control_counts = count_below(~is_patient)
    concordant_counts = np.where(is_patient, controls_below, patient_counts - patients_below)
    pair_counts = patient_counts * control_counts
    weights = (
        pair_counts / (patient_counts + control_counts) if is_size_weighted else pair_counts > 0
    )
    numerators, denominators = np.empty(scores.size), np.empty(scores.size)
    numerators[order] = np.where(
        np.isnan(score), np.nan, weights * concordant_counts / pair_counts.clip(1)
    )
    denominators[order] = weights / np.where(is_patient, patient_counts, control_counts)
    return Ratio(numerators.reshape(scores.shape), denominators.reshape(scores.shape))


def compute_mean(values: FloatArray, mask: BoolArray | bool = True) -> FloatArray:
    """Average over the subjects in `mask`, keeping the last axis."""
    return np.asarray(values.mean(axis=-1, keepdims=True, where=mask))


def sum_within(values: FloatArray | BoolArray, blocks: IntArray) -> FloatArray:
    """Return, for each subject, the sum of `values` over the subject's block."""
    values, blocks = np.broadcast_arrays(values, blocks)
    cells = _encode_cells(blocks)
    return _sum_by_cell(cells, values)[cells]


def centre_within(values: FloatArray, blocks: IntArray) -> FloatArray:
    """Subtract each block's mean from `values`."""
    return values - sum_within(values, blocks) / sum_within(np.ones(values.shape[-1]), blocks)


def is_varying_within(values: FloatArray, blocks: IntArray) -> BoolArray:
    """Return, for each subject, whether `values` differ in the block by more than rounding."""
    tolerance = 1e-12 * np.abs(values).max(axis=-1, keepdims=True)
    return sum_within(np.abs(centre_within(values, blocks)) > tolerance, blocks) > 0


def divide(numerator: ArrayLike, denominator: ArrayLike) -> FloatArray:
    """Divide elementwise, with no warning for a `denominator` of 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient: FloatArray = np.divide(numerator, denominator)
    return quotient


def _encode_cells(blocks: IntArray) -> IntArray:
    """Encode `blocks` as integers from 0, with separate codes for each leading index."""
    names, codes = np.unique(blocks, return_inverse=True)
    row_indices = np.arange(blocks[..., 0].size).reshape(*blocks.shape[:-1], 1)
    return np.asarray(codes + len(names) * row_indices)


def _sum_by_cell(cells: IntArray, terms: FloatArray | BoolArray) -> FloatArray:
    return np.asarray(np.bincount(cells.ravel(), terms.ravel()), dtype=float)
