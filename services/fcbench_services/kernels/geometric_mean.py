"""The quasi-Newton iteration for the geometric mean M of positive-definite matrices Cᵢ.

At the mean, the gradient mean log(M^-½ Cᵢ M^-½) is 0.
"""

from collections import deque
from collections.abc import Iterable
from functools import cache
from itertools import chain, product

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy.linalg.blas import ssyrk

from fcbench_services.domain.arrays import FloatArray
from fcbench_services.kernels.backend import invert_cholesky_factor
from fcbench_services.kernels.linalg import expm

# These constants suit whitened connectomes. They affect time, never accuracy.
HISTORY_LENGTH = 8
INITIAL_STEP_LENGTH = 0.8


class MeanIteration:
    """Anderson acceleration of gradient descent, along geodesics.

    It keeps a factor F of M = F Fᵀ, and a step S replaces that by F exp(S / 2). This is parallel
    transport, so all earlier steps and gradients stay valid in the coordinates of F.
    """

    def __init__(self, mean: FloatArray) -> None:
        self._factor = np.linalg.cholesky(mean)
        self._steps: deque[FloatArray] = deque(maxlen=HISTORY_LENGTH)
        self._decreases: deque[FloatArray] = deque(maxlen=HISTORY_LENGTH)
        self._previous: tuple[FloatArray, FloatArray] | None = None

    def move_mean(self, gradient: FloatArray, whitening: FloatArray) -> FloatArray:
        """Return the next mean, from the gradient and M^-½ at the current one."""
        # The trace of the gradient is linear in log det M, so one step of length 1 removes it.
        identity, rotation = np.eye(size := gradient.shape[-1]), whitening @ self._factor
        isotropic = np.linalg.trace(gradient)[..., None, None] / size * identity
        descent = (rotation.mT @ (gradient + gradient.mT) @ rotation / 2 - isotropic).ravel()
        if self._previous:
            self._steps.append(self._previous[0])
            self._decreases.append(self._previous[1] - descent)
        step = self._compute_step(descent)
        self._previous = step, descent
        self._factor = self._factor @ expm((step.reshape(gradient.shape) + isotropic) / 2)
        return self._factor @ self._factor.mT

    def _compute_step(self, descent: FloatArray) -> FloatArray:
        if not self._steps:
            return INITIAL_STEP_LENGTH * descent
        steps, decreases = np.array(self._steps), np.array(self._decreases)
        weights = np.linalg.lstsq(decreases.T, descent)[0]
        # The Hessian's eigenvalues are at least 1, so no step should be longer than the gradient.
        length = _divide_up_to_one(*np.linalg.norm([steps[-1], decreases[-1]], axis=1))
        step: FloatArray = weights @ steps + length * (descent - weights @ decreases)
        return step * _divide_up_to_one(*np.linalg.norm([descent, step], axis=1))


def _divide_up_to_one(numerator: float, denominator: float) -> float:
    return numerator / denominator if numerator < denominator else 1.0


def approximate_gradient(
    batches: Iterable[FloatArray], mean: FloatArray, whitening: FloatArray, pole_count: int
) -> FloatArray:
    """Approximate the gradient by a rational function, from `batches` of subjects × runs.

    With log A ≈ c + Σ wₖ (A + sₖ)⁻¹, each subject costs only the inverses of Cᵢ + sₖ M, since the
    whitening can follow the sum. The result is NaN if single precision cannot invert one.
    """
    shifts, weights, constant = _fit_rational_logarithm(pole_count)
    size = mean.shape[-1]
    shifted_means = np.multiply.outer(shifts, mean.reshape(-1, size, size)).astype(np.float32)
    total, subject_count = np.zeros_like(shifted_means[0]), 0
    for runs in chain.from_iterable(batches):
        subject_count += 1
        for bands in runs.astype(np.float32).reshape(len(runs), *total.shape):
            for pole, band in product(range(pole_count), range(len(bands))):
                root = invert_cholesky_factor(bands[band] + shifted_means[pole, band])
                ssyrk(weights[pole] / len(runs), root, 1, total[band].T, trans=1, overwrite_c=1)
    weighted_sum = (total + np.tril(total, -1).mT).reshape(mean.shape) / subject_count
    mean_root = mean @ whitening
    gradient: FloatArray = constant * np.eye(size) + mean_root @ weighted_sum @ mean_root
    return gradient


@cache
def _fit_rational_logarithm(pole_count: int) -> tuple[FloatArray, FloatArray, float]:
    """Return the shifts sₖ, the weights wₖ and the constant c, fitted by least squares.

    The shifts are those of the Padé approximant, spread over the eigenvalues of whitened scans.
    """
    center, offsets = 0.5, np.linspace(-3.5, 3.5, 101)
    shifts = np.exp(center + 2.4 * np.arctanh(leggauss(pole_count)[0]))
    logs, importance = center + offsets, np.exp(-(offsets**2) / 4)
    basis = np.column_stack([1 / (np.exp(logs)[:, None] + shifts), np.ones_like(logs)])
    *weights, constant = np.linalg.lstsq(basis * importance[:, None], logs * importance)[0]
    return shifts, np.array(weights), constant
