"""Logarithms of batches of positive-definite matrices.

A Chebyshev series of about ten matrix products gives five digits, and in single precision is faster
than an eigendecomposition. A GPU multiplies a whole batch at once, but decomposes matrices of this
size one by one, so there a longer series also gives full precision.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.chebyshev import chebfit, chebpts1

from fcbench_services.domain.arrays import BoolArray
from fcbench_services.kernels.backend import NUMPY, Array, Backend
from fcbench_services.kernels.linalg import logm

MAX_SINGLE_CONDITION = 1e4
"""Up to this condition number, single precision gives a logarithm's entries to about 1e-5."""
BABY_STEP_COUNT = 4


class _Precision(NamedTuple):
    tolerance: float
    """The factor by which the series' coefficients decay before it is truncated."""
    max_condition: float


_SINGLE = _Precision(1e-5, MAX_SINGLE_CONDITION)
_DOUBLE = _Precision(1e-13, 1e8)


def compute_logarithms(matrices: Array, backend: Backend) -> Array:
    """Compute the logarithm of each matrix of a stack, in double precision."""
    if backend is NUMPY:
        return logm(matrices)
    logarithms, has_failed = _sum_logarithm_series(matrices, _DOUBLE, backend)
    if has_failed.any():  # This also raises the error for a matrix that is not positive definite.
        mask = backend.to_device(has_failed)
        logarithms[mask] = backend.to_device(logm(backend.to_host(matrices[mask])))
    return logarithms


def compute_whitened_logarithms(
    matrices: Array, whitening: Array, backend: Backend, *, single: bool
) -> Array:
    """Compute log(`whitening` @ `matrices` @ `whitening`).

    With `single`, a matrix whose condition number is below `MAX_SINGLE_CONDITION` gets only five
    digits, and NumPy computes them in float32.
    """
    if not single:
        return compute_logarithms(whitening @ matrices @ whitening, backend)
    xp = backend.xp
    # PyTorch's float32 products have only three digits wherever TF32 is enabled.
    dtype = xp.float32 if backend is NUMPY else xp.float64
    rounded = xp.astype(whitening, dtype)
    whitened = rounded @ xp.astype(matrices, dtype, copy=False) @ rounded
    logarithms, has_failed = _sum_logarithm_series(whitened, _SINGLE, backend)
    if has_failed.any():
        mask = backend.to_device(has_failed)
        exact = compute_logarithms((whitening @ matrices @ whitening)[mask], backend)
        logarithms[mask] = xp.astype(exact, dtype)
    return logarithms


@np.errstate(all="ignore")
def _sum_logarithm_series(
    matrices: Array, precision: _Precision, backend: Backend
) -> tuple[Array, BoolArray]:
    """Return the logarithms, and a mask of the matrices that are too ill-conditioned for them.

    log A = (A − A⁻¹) g(Z), where Z = A + A⁻¹ − 2 and g(2 cosh t − 2) = t / (2 sinh t). The degree
    of g's series grows with the fourth root of the condition number, and that of log's own with the
    square root. It is chosen for each matrix, so no result depends on the others in its batch.
    """
    xp, shape = backend.xp, matrices.shape

    def compute_norms(stack: Array) -> Array:
        entries = stack.reshape(len(stack), -1)
        return xp.sqrt(xp.linalg.vecdot(entries, entries))[:, None, None]

    stack = matrices.reshape(-1, *shape[-2:])
    inverses = backend.invert_positive_definite(stack)
    # The norms bound the largest eigenvalue, and the inverse of the smallest.
    centers = xp.sqrt(compute_norms(stack) / compute_norms(inverses))
    scaled = stack / centers
    inverses *= centers
    powers = xp.empty((BABY_STEP_COUNT + 1, *stack.shape), dtype=stack.dtype, device=backend.device)
    powers[0] = 0
    xp.add(scaled, inverses, out=powers[1])
    _get_diagonals(powers[0])[:] = 1
    _get_diagonals(powers[1])[:] -= 2
    for exponent in range(2, BABY_STEP_COUNT + 1):  # NumPy computes one triangle of X Xᵀ.
        xp.matmul(powers[exponent // 2], powers[(exponent + 1) // 2].mT, out=powers[exponent])
    bounds = backend.to_host(compute_norms(powers[-1])).ravel() ** (1 / BABY_STEP_COUNT)
    row_counts = np.array([_count_rows(bound, precision) for bound in bounds.tolist()])
    scaled -= inverses
    logarithms = xp.empty(stack.shape, dtype=stack.dtype, device=backend.device)
    for row_count in set(row_counts.tolist()) - {0}:
        coefficients = _fit_series(row_count, precision, backend, stack.dtype)
        # Each row takes the memory of one matrix, so long series need smaller batches.
        item_bytes = stack[0].nbytes * math.ceil(row_count / 10)
        indices = np.flatnonzero(row_counts == row_count).tolist()
        for group in backend.split_batches(indices, item_bytes):
            members = slice(None) if len(group) == len(stack) else group
            logarithms[members] = scaled[members] @ _sum_series(coefficients, powers[:, members])
    _get_diagonals(logarithms)[:] += xp.log(centers[:, 0])
    return logarithms.reshape(shape), (row_counts == 0).reshape(shape[:-2])


def _get_diagonals(stack: Array) -> Array:
    """Return a writable view of the diagonals of a contiguous stack."""
    return stack.reshape(len(stack), -1)[:, :: stack.shape[-1] + 1]


def _sum_series(coefficients: Array, powers: Array) -> Array:
    """Compute Σ Pⱼ Tⱼ(G), where `coefficients` combine the `powers` into 2G, P₀, P₁, and so on.

    These baby and giant steps take one matrix product for each Pⱼ, and not one for each term.
    """
    combinations = coefficients @ powers.reshape(*powers.shape[:2], -1).swapaxes(0, 1)
    doubled_step, *rows = combinations.swapaxes(0, 1).reshape(-1, *powers.shape[1:])
    for index in range(len(rows) - 1, 0, -1):  # Clenshaw's recurrence, in place.
        if index > 1:
            rows[index - 2] -= rows[index]
        product = doubled_step @ rows[index]
        rows[index - 1] += product if index > 1 else product / 2
    return rows[0]


def _count_rows(bound: float, precision: _Precision) -> int:
    """Count the polynomials Pⱼ for eigenvalues of Z up to `bound`, or return 0 if it is too large.

    The singularity of g at −4 sets the rate at which its coefficients decay.
    """
    if not bound < math.sqrt(precision.max_condition):
        return 0
    term_count = -math.log(precision.tolerance) / math.acosh(1 + 8 / max(bound, 1))
    return math.ceil((term_count - 1) / BABY_STEP_COUNT)


@cache
def _fit_series(row_count: int, precision: _Precision, backend: Backend, dtype: Any) -> Array:
    """Fit g on the widest interval that `row_count` allows, in the form for `_sum_series`."""
    degree = row_count * BABY_STEP_COUNT
    bound = 8 / (math.cosh(-math.log(precision.tolerance) / (degree + 1)) - 1)
    nodes = chebpts1(2 * degree)
    logs = 2 * np.arcsinh(np.sqrt(bound * (nodes + 1) / 8))
    # The weights minimize the error of the logarithm, and not that of g.
    series = chebfit(nodes, logs / (2 * np.sinh(logs)), degree, w=np.sinh(logs))
    # T[jm + i] = 2 T[i] T[jm] − T[jm − i]. Only the last row needs i = m.
    rows = np.zeros((row_count + 1, BABY_STEP_COUNT + 1))
    rows[0, -1] = 2
    rows[1:, :-1], rows[-1, -1] = series[:-1].reshape(row_count, -1), series[-1]
    for row in range(row_count, 1, -1):
        rows[row - 1, -2::-1] -= rows[row, 1:]
        rows[row, 1:] *= 2
    to_powers = np.zeros((BABY_STEP_COUNT + 1,) * 2)
    for order in range(BABY_STEP_COUNT + 1):
        polynomial = Chebyshev.basis(order, (0, bound)).convert(kind=Polynomial)
        to_powers[order, : order + 1] = polynomial.coef
    return backend.xp.astype(backend.to_device(rows @ to_powers), dtype)
