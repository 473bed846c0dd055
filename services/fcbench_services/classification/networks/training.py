"""Training a network with skorch, and running a trained one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from skorch import NeuralNet
from skorch.dataset import Dataset
from torch import Tensor, nn
from torch.autograd import grad

from fcbench_services.classification.networks.early_stopping import EarlyStopping, Objective
from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.kernels.backend import get_backend
from fcbench_services.kernels.seeding import seed_global_generators

if TYPE_CHECKING:
    from fcbench_services.classification.networks.estimators import Network

Weights = Mapping[str, NDArray[np.float32]]
INFERENCE_BATCH_SIZE = 4


class EdgeInputNetwork(nn.Module):
    """Expands edge vectors to full matrices with a unit diagonal, and passes them to `layers`."""

    def __init__(self, layers: Callable[[int], nn.Module], n_edges: int) -> None:
        super().__init__()
        layout = ConnectivityLayout.from_edge_count(n_edges)
        self.layers = layers(layout.region_count)
        self._edge_indices = nn.Buffer(torch.tensor(layout.edge_indices), persistent=False)

    def forward(self, edges: Tensor) -> Tensor:
        entries = nn.functional.pad(edges, (0, 1), value=1)
        outputs: Tensor = self.layers(entries[:, self._edge_indices])
        return outputs


class _MixedPrecisionNet(NeuralNet):
    """Multiplies in bfloat16 where the hardware can, which is up to five times as fast."""

    def infer(self, x: Tensor, **fit_params: Any) -> Tensor:
        device_type = torch.device(self.device).type
        with torch.autocast(device_type, torch.bfloat16, enabled=_has_bfloat16(device_type)):
            outputs: Tensor = super().infer(x, **fit_params)
        return outputs.float()


def train_network(
    build_module: Callable[[], nn.Module],
    inputs: NDArray[np.floating],
    objective: Objective,
    is_validation: BoolArray,
    settings: "Network",
) -> tuple[nn.Module, EarlyStopping]:
    """Return the module in evaluation mode, with the weights of its best epoch, and the history."""
    inputs, target = inputs.astype(np.float32, copy=False), objective.target
    criterion: nn.Module = nn.MSELoss()
    if objective.class_weights is not None:
        criterion = nn.CrossEntropyLoss(torch.tensor(objective.class_weights, dtype=torch.float32))
    train_set = Dataset(inputs[~is_validation], target[~is_validation])
    validation_inputs = inputs[is_validation]
    with _make_reproducible(settings.seed):
        net = _MixedPrecisionNet(
            build_module(),
            criterion,
            optimizer=torch.optim.Adam,
            optimizer__weight_decay=settings.weight_decay,
            optimizer__fused=True,
            lr=settings.learning_rate,
            batch_size=settings.batch_size,
            iterator_train__shuffle=True,
            train_split=None,
            device=get_backend().device,
            verbose=0,
        ).initialize()
        stopping, best_weights = EarlyStopping(objective, is_validation, settings.patience), {}
        # skorch's `fit` would swallow a KeyboardInterrupt.
        while len(stopping.errors) < settings.max_epochs and not stopping.should_stop:
            loss = net.fit_loop(train_set, epochs=1).history[-1, "train_loss"]
            stopping.add_epoch(loss, net.forward(validation_inputs).double().numpy())
            if stopping.best_epoch == len(stopping.errors):
                best_weights = deepcopy(net.module_.state_dict())
        net.module_.load_state_dict(best_weights)
    return net.module_.eval(), stopping


def run_network(
    build_module: Callable[[], nn.Module], weights: Weights, inputs: NDArray[np.floating]
) -> FloatArray:
    """Compute outputs of shape (n_subjects, n_outputs), in float64 for batch invariance."""
    with _make_reproducible(), torch.no_grad():
        module = build_module()
        # By position, since a saved model does not record the names of the modules' attributes.
        tensors = map(torch.tensor, weights.values())
        module.load_state_dict(dict(zip(module.state_dict(), tensors, strict=True)))
        module.to(get_backend().device, torch.float64).eval()
        outputs = [module(batch.double()) for batch in _upload_batches(inputs)]
        return torch.cat(outputs).cpu().numpy()


def compute_saliency(module: nn.Module, edges: NDArray[np.floating]) -> FloatArray:
    """Compute, for each edge, the magnitude of the outputs' mean derivative over the rows."""
    derivatives = []
    with _make_reproducible():
        for batch in _upload_batches(edges.astype(np.float32)):
            outputs = module(batch.requires_grad_()).sum(dim=0)
            # A shift common to all classes' outputs changes no probability.
            contrasts = outputs - outputs.mean() if len(outputs) > 1 else outputs
            gradients = [grad(value, batch, retain_graph=True)[0] for value in contrasts]
            derivatives.append(torch.stack([gradient.sum(dim=0) for gradient in gradients]))
        mean = torch.stack(derivatives).sum(dim=0) / len(edges)
        return mean.square().mean(dim=0).sqrt().double().cpu().numpy()


def _upload_batches(inputs: NDArray[np.floating]) -> tuple[Tensor, ...]:
    return torch.split(torch.tensor(inputs, device=get_backend().device), INFERENCE_BATCH_SIZE)


@contextmanager
def _make_reproducible(seed: int = 0) -> Iterator[None]:
    """Seed PyTorch and limit it to one thread, since rounding depends on the order of summation."""
    with seed_global_generators(seed):
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)


def _has_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
