"""Kernel ridge regression for a whole grid of C, from one Krylov basis."""

import math

import numpy as np
from scipy.linalg.blas import dsymv
from scipy.linalg.lapack import dptsv

from fcbench_services.domain.arrays import FloatArray

RESIDUAL_TOLERANCE = 1e-11
MAX_BASIS_FRACTION = 0.25
"""A basis of this fraction of the subjects takes as long as a few Cholesky factorizations."""


class RidgePath:
    """Solves (K + (C W)⁻¹) α + b = y with Σα = 0, for a Gram matrix K and sample weights W.

    With α = W^½ z, and P the projection off W^½ 1, this is (P W^½ K W^½ + 1 / C) z = P W^½ y. Since
    C only shifts that matrix, every C has the same Lanczos basis. Each uses just the part that it
    needs, so no result depends on earlier calls.
    """

    def __init__(self, gram: FloatArray, targets: FloatArray, weights: FloatArray) -> None:
        self._gram, self._targets, self._weights = gram, targets, weights
        self._roots = np.sqrt(weights)
        # Row 0 is W^½ 1, so that reorthogonalization also applies P.
        self._basis = np.empty((int(MAX_BASIS_FRACTION * len(gram)) + 2, len(gram)))
        self._basis[0] = self._roots / np.linalg.norm(self._roots)
        self._diagonal: list[float] = []
        self._norms: list[float] = []
        self._append_vector(self._roots * targets)

    def solve(self, C: float) -> tuple[FloatArray, float] | None:
        """Return α and b, or None if the basis does not converge."""
        # The pivots of the tridiagonal matrix give the relative residual, without a solve.
        residual, pivot = 1.0, math.inf
        for size in range(1, len(self._basis) - 1):
            if len(self._diagonal) < size:
                self._extend_basis()
            pivot = self._diagonal[size - 1] + 1 / C - self._norms[size - 1] ** 2 / pivot
            if not pivot > 0:
                return None
            residual *= self._norms[size] / pivot
            if residual < RESIDUAL_TOLERANCE and size > 1:
                return self._solve_tridiagonal(C, size)
        return None

    def _solve_tridiagonal(self, C: float, size: int) -> tuple[FloatArray, float]:
        diagonal = np.add(self._diagonal[:size], 1 / C)
        right_side = self._norms[0] * np.eye(size, 1)
        _, _, coordinates, _ = dptsv(diagonal, self._norms[1:size], right_side)
        coefficients = self._roots * (coordinates[:, 0] @ self._basis[1 : size + 1])
        errors = self._targets - dsymv(1.0, self._gram.T, coefficients)
        return coefficients, float(self._weights @ errors / self._weights.sum())

    def _extend_basis(self) -> None:
        latest = self._basis[len(self._norms)]
        product = self._roots * dsymv(1.0, self._gram.T, self._roots * latest)
        self._diagonal.append(float(product @ latest))
        self._append_vector(product)

    def _append_vector(self, vector: FloatArray) -> None:
        basis = self._basis[: len(self._norms) + 1]
        for _ in range(2):  # The second pass removes the rounding error of the first.
            vector -= basis @ vector @ basis
        self._norms.append(math.sqrt(vector @ vector))
        self._basis[len(basis)] = vector / (self._norms[-1] or 1)
