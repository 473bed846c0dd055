"""The PyTorch backend. PyTorch takes seconds to import, so this is imported on first use."""

from typing import Any, override

import array_api_compat.torch
import numpy as np
import torch
from numpy.typing import NDArray

from fcbench_services.domain.devices import Device, Gpu
from fcbench_services.kernels.backend import Array, Backend

# About 2 ms on one core, which covers the transfers and the latency of a GPU that workers share.
MIN_GPU_FLOP_COUNT = 1e8


class TorchBackend(Backend):
    xp = array_api_compat.torch
    # The matrix logarithm holds about 24 arrays of this size.
    batch_bytes = 2**26

    def __init__(self, device: Device) -> None:
        if device.kind != "cuda":
            return
        if not (gpu_count := torch.cuda.device_count()) or not torch.cuda.is_available():
            raise ValueError(
                f"PyTorch {torch.__version__} finds no CUDA GPU. Check `nvidia-smi` and "
                "CUDA_VISIBLE_DEVICES"
            )
        self.device = f"cuda:{device.number % gpu_count}"
        self.min_flop_count = MIN_GPU_FLOP_COUNT

    @override
    def activate(self) -> None:
        if self.device != "cpu":  # Otherwise each worker may also take memory on the first GPU.
            torch.cuda.set_device(self.device)

    @override
    def to_device(self, array: NDArray[Any]) -> Array:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    @override
    def to_host(self, array: Array) -> NDArray[Any]:
        # NumPy allocates huge pages, which fault in several times as fast as PyTorch's memory.
        result = np.empty(array.shape, str(array.dtype).removeprefix("torch."))
        torch.from_numpy(result).copy_(array)
        return result

    @override
    def factor_qr(self, matrix: Array) -> tuple[Array, Array]:
        orthogonal, triangular = torch.linalg.qr(matrix)
        return orthogonal, triangular

    @override
    def factor_cholesky(self, matrix: NDArray[Any], diagonal: NDArray[Any]) -> Array | None:
        system = self.to_device(matrix)
        system.diagonal().add_(self.to_device(diagonal))
        factor, status = torch.linalg.cholesky_ex(system)
        return None if status else factor

    @override
    def solve_cholesky(self, factor: Array, right_sides: NDArray[Any]) -> NDArray[Any]:
        return self.to_host(torch.cholesky_solve(self.to_device(right_sides), factor))

    @override
    def invert_positive_definite(self, matrices: Array) -> Array:
        factors, statuses = torch.linalg.cholesky_ex(matrices)
        identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=self.device)
        roots = torch.linalg.solve_triangular(factors, identity, upper=False)
        return torch.where(statuses[..., None, None] == 0, roots.mT @ roots, torch.nan)

    @override
    def list_gpus(self) -> list[Gpu]:
        gpu_count = 0 if self.device == "cpu" else torch.cuda.device_count()
        cards = map(torch.cuda.get_device_properties, range(gpu_count))
        return [Gpu(card.name, card.total_memory) for card in cards]
