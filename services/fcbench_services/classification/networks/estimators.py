"""The networks as stages. PyTorch takes seconds to import, so it is imported on first use."""

from dataclasses import field, fields
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fcbench_services.classification.base import (
    PREDICTOR_TRAITS,
    Classifier,
    Predictor,
    Regressor,
    compute_one_vs_rest_scores,
    decode_class_targets,
)
from fcbench_services.classification.networks.early_stopping import (
    Objective,
    select_validation_rows,
)
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.layout import ConnectivityLayout, extract_upper_triangle, is_directed
from fcbench_services.domain.people import Kind, Person, pack_series, unpack_series
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, REGRESSION_TARGETS
from fcbench_services.kernels.statistics import standardize_columns
from fcbench_services.stage import parameter, stage

if TYPE_CHECKING:
    from torch import nn

    from fcbench_services.classification.networks import layers, training
else:
    layers = LazyModule(f"{__package__}.layers")
    training = LazyModule(f"{__package__}.training")

KAWAHARA = (
    "Kawahara J, Brown CJ, Miller SP, Booth BG, Chau V, Grunau RE, Zwicker JG, Hamarneh G (2017). "
    "BrainNetCNN: convolutional neural networks for brain networks; towards predicting "
    "neurodevelopment. NeuroImage 146, 1038-1049."
)
KAN = (
    "Kan X, Dai W, Cui H, Zhang Z, Guo Y, Yang C (2022). Brain Network Transformer. Advances in "
    "Neural Information Processing Systems 35."
)
POPOV = (
    "Popov P, Mahmood U, Fu Z, Yang C, Calhoun V, Plis S (2024). A simple but tough-to-beat "
    "baseline for fMRI time-series classification. NeuroImage 303, 120909. "
    "doi:10.1016/j.neuroimage.2024.120909"
)
NETWORK_TRAITS = (*PREDICTOR_TRAITS, Trait.TRACES, Trait.USES_DEVICE)
LIBRARIES = ("torch", "skorch")
PYTORCH_BYTES = 500e6


@stage(
    prose="It was trained by Adam in batches of {batch_size}, with a learning rate of "
    "{learning_rate} and a weight decay of {weight_decay}. Training stopped after "
    "{max_epochs} epochs, or after {patience} without improvement on a held-out share of "
    "{validation_share} of the training set. The best epoch was kept."
)
class Network(Predictor):
    """Base class of networks, which are trained by Adam and stop early.

    Attributes
    ----------
    weights_ : dict of str to ndarray
        The parameters of the best epoch.
    best_epoch_, n_epochs_ : int
        The epoch that did best on the validation rows, from 1, and the number that were run.
    """

    learning_rate: float = parameter("Adam's step size", default=1e-4, above=0)
    weight_decay: float = parameter("Strength of the L2 penalty", default=1e-4, at_least=0)
    batch_size: int = parameter("Subjects per step", default=16, at_least=1)
    max_epochs: int = parameter(
        "Maximum passes over the training rows", default=200, at_least=1, at_most=100_000
    )
    patience: int = parameter(
        "Stop after this many epochs without a better validation score", default=10, at_least=1
    )
    validation_share: float = parameter(
        "Fraction of the training rows held out for early stopping",
        default=0.1,
        above=0,
        at_most=0.5,
    )
    seed: int = parameter(
        "Seed of the validation rows, the initial weights, the batches and dropout",
        default=0,
        at_least=0,
        at_most=2**32 - 1,
    )

    def _get_inputs(self, views: Views, *, fitting: bool) -> NDArray[np.floating]:
        """Return the module's input, with one entry for each subject."""
        raise NotImplementedError

    def _build_module(self, input_width: int) -> "nn.Module":
        raise NotImplementedError

    def _fit_network(self, train: Views, objective: Objective) -> None:
        target, class_weights = objective
        self._n_outputs = 1 if class_weights is None else len(class_weights)
        inputs = self._get_inputs(train, fitting=True)
        is_validation = select_validation_rows(
            target.ravel(), train.groups, self.validation_share, self.seed
        )
        build_module = partial(self._build_module, inputs.shape[-1])
        module, stopping = training.train_network(
            build_module, inputs, objective, is_validation, self
        )
        self.weights_ = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
        self.best_epoch_, self.n_epochs_ = stopping.best_epoch, len(stopping.errors)
        if Trait.TRACES in self.info.traits:
            self.feature_importances_ = training.compute_saliency(module, inputs[is_validation])
        count_event("training_epochs", self.n_epochs_)
        count_event("unconverged_classifiers", not stopping.should_stop)

    def _compute_outputs(self, views: Views) -> FloatArray:
        """Return the last layer's values, of shape (n_outputs, n_subjects)."""
        inputs = self._get_inputs(views, fitting=False)
        build_module = partial(self._build_module, inputs.shape[-1])
        return training.run_network(build_module, self.weights_, inputs).T


class MatrixNetwork(Network):
    """Takes matrices, or one view of all their edges.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_edges,)
        The magnitude of the output's mean derivative by each edge, over the validation rows.
    """

    takes = Kind.MATRIX

    def _build_layers(self, n_regions: int) -> "nn.Module":
        raise NotImplementedError

    def _count_flops(self, n_regions: int) -> float:
        """Count the floating-point operations of one subject's forward pass."""
        raise NotImplementedError

    def _get_inputs(self, views: Views, *, fitting: bool) -> FloatArray:
        return views.get_edge_table()

    def _build_module(self, input_width: int) -> "nn.Module":
        return training.EdgeInputNetwork(self._build_layers, input_width)

    def _validate_input(self, X: Views | ArrayLike, *, fitting: bool) -> Views:
        if not isinstance(X, Views) and np.ndim(X) == 3:
            self.info.check_layout(is_directed(matrices := np.asarray(X, np.float64)), ())
            X = extract_upper_triangle(matrices)
        return super()._validate_input(X, fitting=fitting)

    def estimate_cost(self, shape: Shape) -> Cost:
        """Estimate the cost roughly, since the number of epochs depends on the data."""
        n_regions = ConnectivityLayout.from_edge_count(shape.features).region_count
        epochs = min(self.max_epochs, 2 * self.patience)
        # A step is three forward passes in float32. A processor with bfloat16 is faster.
        step = 1.5 * self._count_flops(n_regions) * SECONDS_PER_FLOP
        step += 300 * n_regions**2 * SECONDS_PER_VALUE
        activations = 400 * min(self.batch_size, shape.train) * n_regions**2
        return Cost(
            apply_seconds=epochs * shape.train * (2e-4 + step),
            memory_bytes=PYTORCH_BYTES + activations + 8 * shape.people * shape.features,
        )


class NetworkClassifier(Network, Classifier):
    """Minimizes the cross-entropy, with one output for each class."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        codes, sample_weights = decode_class_targets(targets, weights)
        self._fit_network(
            train, Objective(codes, np.bincount(codes, sample_weights) / np.bincount(codes))
        )

    def _score(self, views: Views) -> FloatArray:
        return compute_one_vs_rest_scores(self._compute_outputs(views))


class NetworkRegressor(Network, Regressor):
    """Minimizes the squared error of the standardized target."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        self._mean, self._spread = float(targets.mean()), float(targets.std())
        z_scores = (targets.T - self._mean) / (self._spread or 1)
        self._fit_network(train, Objective(z_scores.astype(np.float32)))

    def _score(self, views: Views) -> FloatArray:
        return self._mean + self._spread * self._compute_outputs(views)


@stage(prose="The number of edge-to-edge layers was {edge_layers}, and dropout was {dropout}.")
class Convolutional(MatrixNetwork):
    edge_layers: int = parameter("Number of edge-to-edge layers", default=1, at_least=0, at_most=4)
    dropout: float = parameter(
        "Dropout rate in the fully connected layers", default=0.5, at_least=0, at_most=1
    )

    def _build_layers(self, n_regions: int) -> "nn.Module":
        return layers.build_brainnet_cnn(n_regions, self._n_outputs, self.edge_layers, self.dropout)

    def _count_flops(self, n_regions: int) -> float:
        return (128 + 4096 * self.edge_layers) * n_regions**2


@stage(
    prose="It had {layers} attention layers of {heads} heads and {feed_forward} hidden units, "
    "dropout of {dropout}, and up to {clusters} readout clusters. Unlike its authors’ code, it "
    "had no further encoder before the regions’ assignment to clusters, did not square the "
    "projections on the cluster centres, kept the learning rate constant and used no mixup."
)
class Attentional(MatrixNetwork):
    layers: int = parameter("Number of attention layers", default=2, at_least=1, at_most=24)
    heads: int = parameter("Attention heads in a layer", default=4, at_least=1, at_most=64)
    feed_forward: int = parameter(
        "Hidden units after attention", default=1024, at_least=1, at_most=16_384
    )
    clusters: int = parameter("Readout clusters; at most one per region", default=100, at_least=1)
    dropout: float = parameter(
        "Dropout rate in the attention layers", default=0.1, at_least=0, at_most=1
    )

    def _build_layers(self, n_regions: int) -> "nn.Module":
        sizes = (self._n_outputs, self.layers, self.heads, self.feed_forward, self.clusters)
        return layers.build_brain_network_transformer(n_regions, *sizes, self.dropout)

    def _count_flops(self, n_regions: int) -> float:
        return self.layers * (12 * n_regions + 4 * self.feed_forward) * n_regions**2


def _override_default(name: str, default: float) -> Any:
    """Declare a parameter of `Network` again in a subclass, with another default."""
    [declared] = (entry for entry in fields(Network) if entry.name == name)
    return field(default=default, metadata=declared.metadata)


@stage(
    prose="Each frame of the z-scored series passed through a linear layer of {hidden_units} "
    "units, layer normalisation, a ReLU, dropout of {dropout} and a linear layer. The outputs were "
    "averaged over each run’s frames, and then over runs."
)
class Framewise(Network):
    """Takes series, or the output of `WholeSeries`.

    Attributes
    ----------
    n_regions_ : int
        Number of regions seen in `fit`.
    """

    takes = Kind.SERIES

    # The defaults are those of the authors' package, ml4fmri.
    learning_rate: float = _override_default("learning_rate", 0.005)
    weight_decay: float = _override_default("weight_decay", 0.0)
    batch_size: int = _override_default("batch_size", 64)
    patience: int = _override_default("patience", 30)
    hidden_units: int = parameter(
        "Width of the hidden layer", default=160, at_least=2, at_most=16_384
    )
    dropout: float = parameter(
        "Dropout rate in the hidden layer", default=0.49, at_least=0, at_most=0.99
    )

    def _get_inputs(self, views: Views, *, fitting: bool) -> NDArray[np.float32]:
        subjects = list(map(unpack_series, views.get_single_view()))
        if fitting:
            self.n_regions_: int = subjects[0][0].shape[1]
        if others := {runs[0].shape[1] for runs in subjects} - {self.n_regions_}:
            raise ValueError(f"expected series of {self.n_regions_} regions; got {min(others)}")
        frame_count = max(sum(map(len, runs)) for runs in subjects)
        inputs = np.zeros((len(subjects), frame_count, self.n_regions_ + 1), np.float32)
        for frames, runs in zip(inputs, subjects, strict=True):
            blocks = np.split(frames, np.cumsum([len(run) for run in runs]))
            for block, run in zip(blocks, runs, strict=False):
                block[:, :-1] = standardize_columns(run)
                block[:, -1] = 1 / (len(runs) * len(run))
        return inputs

    def _build_module(self, input_width: int) -> "nn.Module":
        return layers.FrameAveraging(
            self.n_regions_, self._n_outputs, self.hidden_units, self.dropout
        )

    def _validate_input(self, X: Any, *, fitting: bool) -> Views:
        if not isinstance(X, Views):
            # A table is the output of `WholeSeries`, whose width depends on the longest scan.
            if not (isinstance(X, np.ndarray) and X.ndim == 2):
                X = pack_series([[r.values[r.valid] for r in Person.of(x).runs] for x in X])
            X = Views([FeatureBlock(X)])
        return super()._validate_input(X, fitting=fitting)

    def estimate_cost(self, shape: Shape) -> Cost:
        """Estimate the cost roughly, since the number of epochs depends on the data."""
        epochs = min(self.max_epochs, 2 * self.patience)
        unit_seconds = 2 * shape.regions * SECONDS_PER_FLOP + 7 * SECONDS_PER_VALUE
        activations = 12 * min(self.batch_size, shape.train) * shape.frames * self.hidden_units
        return Cost(
            apply_seconds=epochs * shape.train * shape.frames * self.hidden_units * unit_seconds,
            memory_bytes=PYTORCH_BYTES + activations + 16 * shape.people * shape.features,
        )


@stage(
    "brainnet-cnn",
    *NETWORK_TRAITS,
    citation=KAWAHARA,
    targets=CLASSIFICATION_TARGETS,
    libraries=LIBRARIES,
    prose="The classifier was BrainNetCNN.",
)
class BrainNetCNN(Convolutional, NetworkClassifier):
    """A network of edge-to-edge, edge-to-node and node-to-graph filters."""


@stage(
    "brainnet-cnn-regression",
    *NETWORK_TRAITS,
    citation=KAWAHARA,
    targets=REGRESSION_TARGETS,
    libraries=LIBRARIES,
    prose="The predictor was BrainNetCNN.",
)
class BrainNetCNNRegression(Convolutional, NetworkRegressor):
    """BrainNetCNN for regression."""


@stage(
    "brain-network-transformer",
    *NETWORK_TRAITS,
    citation=KAN,
    targets=CLASSIFICATION_TARGETS,
    libraries=LIBRARIES,
    prose="The classifier was the Brain Network Transformer.",
)
class BrainNetworkTransformer(Attentional, NetworkClassifier):
    """Attention among regions' connection profiles, read out by orthonormal clustering."""


@stage(
    "brain-network-transformer-regression",
    *NETWORK_TRAITS,
    citation=KAN,
    targets=REGRESSION_TARGETS,
    libraries=LIBRARIES,
    prose="The predictor was the Brain Network Transformer.",
)
class BrainNetworkTransformerRegression(Attentional, NetworkRegressor):
    """The Brain Network Transformer for regression."""


@stage(
    "mean-mlp",
    *PREDICTOR_TRAITS,
    Trait.USES_DEVICE,
    citation=POPOV,
    targets=CLASSIFICATION_TARGETS,
    libraries=LIBRARIES,
    prose="The classifier was meanMLP.",
)
class MeanMLP(Framewise, NetworkClassifier):
    """A perceptron on single frames, whose logits are averaged over the scan."""


@stage(
    "mean-mlp-regression",
    *PREDICTOR_TRAITS,
    Trait.USES_DEVICE,
    citation=POPOV,
    targets=REGRESSION_TARGETS,
    libraries=LIBRARIES,
    prose="The predictor was meanMLP.",
)
class MeanMLPRegression(Framewise, NetworkRegressor):
    """MeanMLP for regression."""
