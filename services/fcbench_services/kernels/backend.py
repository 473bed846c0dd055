"""The array library of the current device. Kernels use its array-API namespace, `xp`.

Stages take and return NumPy arrays, and save only those, so a fitted stage runs on any device.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import qr
from scipy.linalg.blas import strsm
from scipy.linalg.lapack import dpotrf, dpotrs, spotrf

from fcbench_services.domain.devices import DEVICE_LIBRARIES, Device, Gpu, current_device

Array = Any
"""An array of a backend's library, on its device."""


class Backend:
    """NumPy. A subclass moves arrays to its device, and supplies what the array API lacks."""

    xp: Any = np
    device = "cpu"
    batch_bytes = 2**20
    """The size of a batch. This one amortizes Python's overhead, and stays in the CPU cache."""
    min_flop_count = 0.0
    """Less work than this is faster on the CPU."""

    def activate(self) -> None:
        """Make the device the library's default in this thread."""

    def to_device(self, array: NDArray[Any]) -> Array:
        return array

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def split_batches[T](self, items: Sequence[T], item_bytes: int) -> Iterator[Sequence[T]]:
        size = max(1, self.batch_bytes // item_bytes)
        return (items[start : start + size] for start in range(0, len(items), size))

    def factor_qr(self, matrix: Array) -> tuple[Array, Array]:
        """Return the reduced Q and R. SciPy is faster than NumPy here."""
        orthogonal, triangular = qr(matrix, mode="economic")
        return orthogonal, triangular

    def factor_cholesky(self, matrix: NDArray[Any], diagonal: NDArray[Any]) -> Array | None:
        """Factor `matrix` + diag(`diagonal`), or return None if it is not positive definite."""
        system = matrix.copy()
        system.flat[:: len(system) + 1] += diagonal
        # SciPy's own wrappers take as long as a small cohort's solve.
        factor, lapack_status = dpotrf(system.T, lower=True, clean=False, overwrite_a=True)
        return None if lapack_status else factor

    def solve_cholesky(self, factor: Array, right_sides: NDArray[Any]) -> NDArray[Any]:
        """Solve the system of `factor` for each column of `right_sides`."""
        solution: NDArray[Any] = dpotrs(factor, right_sides, lower=True)[0]
        return solution

    def invert_positive_definite(self, matrices: Array) -> Array:
        """Invert a stack, or give NaN where it is not positive definite. NumPy uses float32."""
        inverses = np.empty(matrices.shape, np.float32)
        for matrix, inverse in zip(matrices, inverses, strict=True):
            root = invert_cholesky_factor(matrix.astype(np.float32))
            np.matmul(root.T, root, out=inverse)
        return inverses

    def list_gpus(self) -> list[Gpu]:
        return []


NUMPY = Backend()


def invert_cholesky_factor(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return L⁻¹, where `matrix` = L Lᵀ, or NaN if there is no L. This overwrites `matrix`."""
    factor, lapack_status = spotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
    identity = np.eye(len(matrix), dtype=np.float32, order="F")
    # This takes a third of the time of LAPACK's triangular inverse.
    root: NDArray[np.float32] = strsm(
        math.nan if lapack_status else 1, factor, identity, side=1, lower=True, overwrite_b=True
    )
    return root


def get_backend(flop_count: float = math.inf) -> Backend:
    """Return the current device's backend, or NumPy if `flop_count` is too little work for it.

    Raise a `ValueError` if this machine lacks the device.
    """
    device = current_device.get()
    if device.kind == "cpu":
        return NUMPY
    backend = _load_backend(device)
    backend.activate()
    return backend if flop_count >= backend.min_flop_count else NUMPY


@cache
def _load_backend(device: Device) -> Backend:
    if missing := [name for name in DEVICE_LIBRARIES if not find_spec(name)]:
        raise ValueError(
            f"{missing[0]} is not installed. In fcbench's source directory, run "
            '`pip install ".[deep]"`'
        )
    from fcbench_services.kernels.torch_backend import TorchBackend

    return TorchBackend(device)
