"""The multi-layer perceptron."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fcbench_services.classification.base import (
    PREDICTOR_TRAITS,
    Classifier,
    Predictor,
    Regressor,
    compute_one_vs_rest_scores,
    decode_class_targets,
)
from fcbench_services.classification.views import Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, REGRESSION_TARGETS, Target
from fcbench_services.stage import parameter, stage

neural_network = LazyModule("sklearn.neural_network")


@stage(
    prose="It had {hidden_units} rectified linear hidden units, and was fitted by L-BFGS with an "
    "L2 penalty of {alpha}."
)
class Perceptron(Predictor):
    """Rectified linear units, fitted by L-BFGS with an L2 penalty.

    That penalty keeps the first layer's weights within the span of the training rows. So with more
    features than subjects, it is fitted on the coordinates in that span, which are far fewer.

    Attributes
    ----------
    coefs_, intercepts_ : list of ndarray
        Each layer's weights and biases, as in scikit-learn.
    """

    hidden_units: int | tuple[int, ...] = parameter(
        "Size of each hidden layer", default=32, at_least=1, at_most=10_000
    )
    alpha: float = parameter("Strength of the penalty, as in scikit-learn", default=10.0, above=0)
    max_iterations: int = parameter(
        "Maximum number of L-BFGS iterations", default=500, at_least=1, at_most=100_000
    )
    seed: int = parameter("Seed of the initial weights", default=0, at_least=0, at_most=2**32 - 1)

    def _fit_model(self, model: Any, train: Views, target: Target, weights: FloatArray) -> None:
        model.set_params(
            hidden_layer_sizes=self.hidden_units,
            alpha=self.alpha,
            solver="lbfgs",
            max_iter=self.max_iterations,
            random_state=self.seed,
        )
        is_wide = train.n_features > train.n_subjects
        inputs = (
            _compute_span_coordinates(train.compute_gram(train))
            if is_wide
            else train.concatenate_features()
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(inputs, target, weights)
        count_event("unconverged_classifiers", model.n_iter_ >= self.max_iterations)
        self.coefs_, self.intercepts_ = model.coefs_, model.intercepts_
        if is_wide:
            dual_weights = inputs / (inputs**2).sum(axis=0) @ self.coefs_[0]
            self.coefs_[0] = train.concatenate_features().T @ dual_weights

    def _score(self, views: Views) -> FloatArray:
        values = views.concatenate_features() @ self.coefs_[0] + self.intercepts_[0]
        for weights, biases in zip(self.coefs_[1:], self.intercepts_[1:], strict=True):
            values = values.clip(0) @ weights + biases
        outputs: FloatArray = values.T
        return outputs

    def estimate_cost(self, shape: Shape) -> Cost:
        weights = min(shape.train, shape.features) * int(np.sum(self.hidden_units))
        iteration = 3e-4 + weights * (6 * shape.train * SECONDS_PER_FLOP + 100 * SECONDS_PER_VALUE)
        return Cost(
            fit_seconds=shape.people * shape.train * shape.features * SECONDS_PER_FLOP,
            apply_seconds=min(self.max_iterations, 200) * iteration,
            memory_bytes=24 * shape.train * min(shape.people, shape.features),
        )


@stage(
    "mlp",
    *PREDICTOR_TRAITS,
    Trait.USES_DEVICE,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was a multi-layer perceptron.",
)
class MLP(Perceptron, Classifier):
    """scikit-learn's multi-layer perceptron; the score is the log of the odds."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        self._fit_model(
            neural_network.MLPClassifier(), train, *decode_class_targets(targets, weights)
        )

    def _score(self, views: Views) -> FloatArray:
        return compute_one_vs_rest_scores(super()._score(views))


@stage(
    "mlp-regression",
    *PREDICTOR_TRAITS,
    Trait.USES_DEVICE,
    targets=REGRESSION_TARGETS,
    prose="The predictor was a multi-layer perceptron on the standardised target.",
)
class MLPRegression(Perceptron, Regressor):
    """scikit-learn's multi-layer perceptron, on the target's z-scores."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        mean, std = targets.mean(), targets.std()
        self._fit_model(
            neural_network.MLPRegressor(), train, (targets[0] - mean) / (std or 1), weights[0]
        )
        self.coefs_[-1] *= std
        self.intercepts_[-1] = mean + std * self.intercepts_[-1]


def _compute_span_coordinates(gram: FloatArray) -> FloatArray:
    """Compute the subjects' coordinates on orthogonal axes of their span, with canonical signs."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > 1e-10 * eigenvalues[-1]
    if not is_nonzero.any():
        raise ValueError("expected a feature that is not 0 for all training rows; got none")
    signs = np.sign(eigenvectors[np.abs(eigenvectors).argmax(axis=0), np.arange(len(gram))])
    norms = np.sqrt(eigenvalues[is_nonzero])
    coordinates: FloatArray = (signs * eigenvectors)[:, is_nonzero] * norms
    return coordinates
