"""Symmetric eigensolvers that compute only the leading eigenvectors."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal, lapack, svdvals

from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, Cost, estimate_eigh_seconds
from fcbench_services.kernels.backend import NUMPY, Array, Backend

BACK_TRANSFORM_BLOCK_COUNT = 12
MIN_BACK_TRANSFORM_BLOCK_SIZE = 96

# Wider blocks multiply faster, but need a larger basis.
LANCZOS_BLOCK_SIZE = 32
MIN_LANCZOS_SIZE = 1200
MAX_BASIS_FRACTION = 0.6
# For ‖A v − λ v‖, relative to the largest eigenvalue. LAPACK's own residuals are about as large.
RESIDUAL_TOLERANCE = 1e-14
# The next block is accurate only if this fraction of a product lies outside the basis.
BREAKDOWN_TOLERANCE = 1e-6
# Eigenvalues that differ by a smaller fraction of the largest count as equal.
TIE_TOLERANCE = 1e-8


class Eigenpairs(NamedTuple):
    """Eigenvalues in descending order, with one eigenvector in each row of `vectors`."""

    values: FloatArray
    vectors: FloatArray


class Eigensystem:
    """All eigenvalues in descending order, with eigenvectors on demand. It overwrites `matrix`.

    LAPACK's `dsyevd` reduces a matrix to tridiagonal form, solves that, and back-transforms every
    eigenvector. The last step takes the longest, and PCA needs only about a quarter of it. Any
    other `backend` computes all eigenvectors at once, whose signs may differ.
    """

    values: FloatArray

    def __init__(self, matrix: Array, backend: Backend = NUMPY) -> None:
        if backend is not NUMPY:
            values, vectors = map(backend.to_host, backend.xp.linalg.eigh(matrix))
            self.values, self._vectors, self._finished = values[::-1], vectors[:, ::-1], len(values)
            return
        workspace = int(lapack.dsytrd_lwork(len(matrix), lower=True)[0])
        # The transpose is the same matrix in Fortran order, which avoids a copy.
        reduced, diagonal, off_diagonal, self._scales, _ = lapack.dsytrd(
            matrix.T, lower=True, lwork=workspace, overwrite_a=True
        )
        values, vectors = eigh_tridiagonal(diagonal, off_diagonal, lapack_driver="stevd")
        self.values = values[::-1]
        self._vectors = vectors[:, ::-1]
        self._reflectors = np.asfortranarray(reduced[1:, :-1])
        self._finished = 0 if len(matrix) > 1 else 1  # The number of back-transformed vectors.

    def compute_leading_vectors(self, count: int) -> FloatArray:
        """Return the first `count` eigenvectors as the rows of a new array."""
        # A fixed block size makes each vector's rounding independent of `count`.
        size = max(MIN_BACK_TRANSFORM_BLOCK_SIZE, len(self.values) // BACK_TRANSFORM_BLOCK_COUNT)
        while self._finished < count:
            block = self._vectors[1:, self._finished : self._finished + size]
            arguments = ("L", "N", self._reflectors, self._scales, block)
            workspace = int(lapack.dormqr(*arguments, lwork=-1)[1][0])
            block[:] = lapack.dormqr(*arguments, lwork=workspace)[0]
            self._finished += size
        return np.array(self._vectors[:, :count].T, order="C")


class _TridiagonalBlock(NamedTuple):
    """One block column of the matrix in the Lanczos basis, where it is block tridiagonal."""

    diagonal: FloatArray
    subdiagonal: FloatArray


class Lanczos:
    """Block Lanczos iteration for the leading eigenpairs of a large scatter matrix.

    It grows an orthonormal basis from repeated products with the matrix. Overlapping windows put
    most of the variance on few axes, and a basis two or three times their number then contains
    them to rounding error. A result does not depend on earlier calls. `scatter` is on the
    device of `backend`, and the results are NumPy arrays.
    """

    def __init__(self, scatter: Array, backend: Backend = NUMPY) -> None:
        self._scatter = scatter
        self._backend = backend
        self._basis = backend.xp.empty_like(scatter)  # In RAM, only the rows in use take up memory.
        self._blocks: list[_TridiagonalBlock] = []

    def compute_eigenpairs(self, variance_fraction: float) -> Eigenpairs | None:
        """Compute the fewest eigenpairs that explain `variance_fraction` of the trace.

        Return None if the matrix needs a full decomposition.
        """
        backend = self._backend
        variance = variance_fraction * float(backend.xp.linalg.trace(self._scatter))
        block_count = self._estimate_block_count(variance)
        while block_count and self._extend_basis(block_count):
            system = Eigensystem(backend.to_device(self._build_tridiagonal(block_count)), backend)
            values = system.values[: np.searchsorted(system.values.cumsum(), variance) + 1]
            vectors = system.compute_leading_vectors(len(values))
            subdiagonal = self._blocks[block_count - 1].subdiagonal
            residuals = vectors[:, -LANCZOS_BLOCK_SIZE:] @ subdiagonal.T
            if np.linalg.norm(residuals, axis=1).max() <= RESIDUAL_TOLERANCE * values[0]:
                basis = self._basis[: LANCZOS_BLOCK_SIZE * block_count]
                vectors = backend.to_host(backend.to_device(vectors) @ basis)
                return Eigenpairs(values, vectors) if _are_separated(values) else None
            block_count += 1 + block_count // 12
        return None

    def _estimate_block_count(self, variance: float) -> int | None:
        """Estimate the blocks needed to converge from the number whose trace reaches `variance`."""
        block_count, expected_count = 0, 1.0
        while True:
            basis_size = _estimate_basis_size(LANCZOS_BLOCK_SIZE * expected_count)
            if not _is_lanczos_faster(basis_size, len(self._scatter)):
                return None
            if variance <= 0:
                return math.ceil(basis_size / LANCZOS_BLOCK_SIZE)
            if not self._extend_basis(block_count + 1):
                return None
            gain = self._blocks[block_count].diagonal.trace()
            block_count, variance = block_count + 1, variance - gain
            # Later blocks gain less, so a flat spectrum is detected after very few.
            expected_count = block_count + max(variance / gain, 0)

    def _extend_basis(self, block_count: int) -> bool:
        """Extend the basis to `block_count` blocks. Return False if size or rank is too small."""
        width, backend = LANCZOS_BLOCK_SIZE, self._backend
        if width * (block_count + 1) > len(self._scatter):
            return False
        if not self._blocks:
            start = np.random.default_rng(0).standard_normal((width, len(self._scatter)))
            vectors, _ = backend.factor_qr((backend.to_device(start) @ self._scatter).T)
            self._basis[:width] = vectors.T
        while len(self._blocks) < block_count:
            end = width * (len(self._blocks) + 1)
            basis = self._basis[:end]
            product = basis[-width:] @ self._scatter
            norm, latest = float(backend.xp.linalg.matrix_norm(product)), basis[-2 * width :]
            overlaps = product @ latest.T
            product -= overlaps @ latest
            product -= product @ basis.T @ basis  # Full reorthogonalisation.
            vectors, subdiagonal = backend.factor_qr(product.T)
            diagonal, subdiagonal = map(backend.to_host, (overlaps[:, -width:], subdiagonal))
            if not svdvals(subdiagonal)[-1] > BREAKDOWN_TOLERANCE * norm:
                return False
            self._basis[end : end + width] = vectors.T
            self._blocks.append(_TridiagonalBlock(diagonal, subdiagonal))
        return True

    def _build_tridiagonal(self, block_count: int) -> FloatArray:
        matrix = np.zeros((block_count, LANCZOS_BLOCK_SIZE, block_count, LANCZOS_BLOCK_SIZE))
        for index, (diagonal, subdiagonal) in enumerate(self._blocks[:block_count]):
            matrix[index, :, index] = diagonal
            if index + 1 < block_count:
                matrix[index + 1, :, index] = subdiagonal
                matrix[index, :, index + 1] = subdiagonal.T
        return matrix.reshape(block_count * LANCZOS_BLOCK_SIZE, -1)


def estimate_eigenpairs_cost(size: int, count: int) -> Cost:
    """Estimate the cost of `count` eigenvectors by the faster solver, including the matrix."""
    basis_size = round(_estimate_basis_size(1.35 * count))
    if not _is_lanczos_faster(basis_size, size):
        return Cost(fit_seconds=estimate_eigh_seconds(size), memory_bytes=8 * 4 * size**2)
    # Products with narrow blocks run below the peak rate.
    product_seconds = 2.6 * size * basis_size * (size + basis_size) * SECONDS_PER_FLOP
    return Cost(
        fit_seconds=product_seconds + estimate_eigh_seconds(basis_size),
        memory_bytes=8 * size * (size + 3 * basis_size),
    )


def _estimate_basis_size(initial_size: float) -> float:
    """Estimate the size at which the basis converges from that at which it spans the variance.

    The constants were fitted to real scans. They affect time, never accuracy.
    """
    return 1.35 * initial_size + 9 * LANCZOS_BLOCK_SIZE


def _is_lanczos_faster(basis_size: float, matrix_size: int) -> bool:
    return matrix_size >= MIN_LANCZOS_SIZE and basis_size <= MAX_BASIS_FRACTION * matrix_size


def _are_separated(values: FloatArray) -> bool:
    """Check that no eigenvalue is 0 or fills a block, which could hide further copies of it."""
    gaps = values[: 1 - LANCZOS_BLOCK_SIZE] - values[LANCZOS_BLOCK_SIZE - 1 :]
    return bool(np.append(gaps, values[-1]).min() > TIE_TOLERANCE * values[0])
