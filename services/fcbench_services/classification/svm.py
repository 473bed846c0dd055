"""Support vector machines, on one kernel or on a weighted sum of the views' kernels."""

import warnings
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning

from fcbench_services.classification.base import GRAM_TRAITS, Classifier
from fcbench_services.classification.linear import WeightedRegressor, WeightedSum, WeightedViews
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import LARGE_ARRAY_BYTES, SECONDS_PER_FLOP, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, REGRESSION_TARGETS
from fcbench_services.stage import parameter, stage

svm = LazyModule("sklearn.svm")

LIBSVM = (
    "Chang CC, Lin CJ (2011). LIBSVM: a library for support vector machines. ACM Transactions on "
    "Intelligent Systems and Technology 2, 27."
)
BLOCK_ROWS = 256
MAX_ITERATIONS = 10_000_000
"""LIBSVM's own limit. scikit-learn has none, and a huge C can then take forever."""

# SVC draws a seed that only its probabilities would use. Seeding is slower than a solve.
_UNUSED_RANDOM_STATE = np.random.RandomState(0)


@stage(prose="It used the {kernel} kernel, and C was {C}. The kernel’s γ was {gamma}.")
class KernelMachine(WeightedSum):
    """Computes one kernel on the concatenated views."""

    C: float = parameter("Inverse strength of the regularisation", default=1.0, above=0)
    kernel: str = parameter("`rbf` is Gaussian", default="linear", choices=("linear", "rbf"))
    gamma: float | None = parameter(
        "Coefficient of the Gaussian kernel; by default 1 / (features × variance)",
        default=None,
        above=0,
    )

    def _is_linear(self) -> bool:
        return self.kernel == "linear"

    def _fit_machine(self, kernel: FloatArray, target: FloatArray, weights: FloatArray) -> Any:
        raise NotImplementedError

    def _solve(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        self._train = train
        kernel, duals, intercepts = self._compute_kernel(train), np.zeros(targets.shape), []
        # scikit-learn's checks take longer than the solve, and `fit` has made them already.
        with (
            config_context(assume_finite=True, skip_parameter_validation=True),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):
            for dual, *problem in zip(duals, targets, weights, strict=True):
                machine = self._fit_machine(kernel, *problem)
                count_event("unconverged_classifiers", machine.fit_status_)
                dual[machine.support_] = machine.dual_coef_[0]
                intercepts.append(machine.intercept_[0])
        self._set_solution(duals, intercepts, train)

    def _compute_kernel(self, views: Views) -> FloatArray:
        """Compute the kernel with the training rows; if large, in blocks, to avoid a temporary."""
        shape = views.n_subjects, self._train.n_subjects
        if 8 * shape[0] * shape[1] < LARGE_ARRAY_BYTES or shape[0] < 2 * views.n_features:
            return self._compute_kernel_rows(views)
        kernel = np.empty(shape)
        for start in range(0, len(kernel), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            kernel[rows] = self._compute_kernel_rows(
                Views(FeatureBlock(view.features[rows]) for view in views)
            )
        return kernel

    def _compute_kernel_rows(self, views: Views) -> FloatArray:
        return self._evaluate_kernel(views, self._train)

    def _evaluate_kernel(self, views: Views, train: Views) -> FloatArray:
        products = views.compute_gram(train)
        if self.kernel == "linear":
            return products
        total_variance = sum(view.shape[1] * view.variance for view in train)
        gamma = self.gamma or 1 / (total_variance or 1)
        rows, columns = (
            np.sum([view.squared_norms for view in blocks], axis=0) for blocks in (views, train)
        )
        kernel: FloatArray = np.exp(-gamma * (rows[:, None] + columns - 2 * products))
        return kernel

    def estimate_cost(self, shape: Shape) -> Cost:
        return Cost(
            fit_seconds=shape.train * shape.people * shape.features * SECONDS_PER_FLOP,
            apply_seconds=5e-4 + 3e-8 * shape.train**2,
            memory_bytes=16 * shape.train * shape.people,
        )


@stage(
    prose="{first_views}The views’ kernels were scaled to a mean diagonal of 1 and summed. The "
    "first view’s weight was {view_weight}."
)
class MultiViewMachine(WeightedViews, KernelMachine):
    """Each view has a kernel of its own."""

    def _compute_kernel_rows(self, views: Views) -> FloatArray:
        kernel = np.zeros((views.n_subjects, self._train.n_subjects))
        scales = self._compute_view_scales()
        for scale, view, train_view in zip(scales, views, self._train, strict=True):
            kernel += scale * self._evaluate_kernel(Views([view]), Views([train_view]))
        return kernel

    def _compute_view_scales(self) -> list[float]:
        diagonals = (view.squared_norms.mean() if self._is_linear() else 1 for view in self._train)
        weights = self._compute_view_weights(len(self._train))
        return [weight / (mean or 1) for weight, mean in zip(weights, diagonals, strict=True)]


@stage(
    "svm",
    *GRAM_TRAITS,
    citation=LIBSVM,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was a support vector machine.",
)
class SVM(KernelMachine, Classifier):
    """scikit-learn's SVC. Several views are concatenated."""

    def _fit_machine(self, kernel: FloatArray, target: FloatArray, weights: FloatArray) -> Any:
        machine = svm.SVC(
            C=self.C,
            kernel="precomputed",
            max_iter=MAX_ITERATIONS,
            random_state=_UNUSED_RANDOM_STATE,
        )
        return machine.fit(kernel, target.astype(int), weights if self.class_weight else None)


@stage(
    "multi-view-svm",
    *GRAM_TRAITS,
    citation=LIBSVM,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was a multi-view support vector machine.",
)
class MultiViewSVM(MultiViewMachine, SVM):
    """An SVM on a weighted sum of the views' kernels, each with a mean training diagonal of 1."""


@stage(
    "svr",
    *GRAM_TRAITS,
    citation=LIBSVM,
    targets=REGRESSION_TARGETS,
    prose="The predictor was support vector regression on the standardised target, with ε = "
    "{epsilon}.",
)
class SVR(KernelMachine, WeightedRegressor):
    """scikit-learn's SVR on the target's z-scores. Several views are concatenated."""

    epsilon: float = parameter(
        "Errors up to this cost nothing; in standard deviations of the training target",
        default=0.1,
        at_least=0,
    )

    def _fit_machine(self, kernel: FloatArray, target: FloatArray, weights: FloatArray) -> Any:
        machine = svm.SVR(
            C=self.C, kernel="precomputed", epsilon=self.epsilon, max_iter=MAX_ITERATIONS
        )
        return machine.fit(kernel, target)


@stage(
    "multi-view-svr",
    *GRAM_TRAITS,
    citation=LIBSVM,
    targets=REGRESSION_TARGETS,
    prose="The predictor was multi-view support vector regression on the standardised target, "
    "with ε = {epsilon}.",
)
class MultiViewSVR(MultiViewMachine, SVR):
    """An SVR on a weighted sum of the views' kernels, each with a mean training diagonal of 1."""
