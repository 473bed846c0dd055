"""Linear predictors: ordinary least squares, and L2- and L1-penalized models.

Most cohorts have far fewer subjects than edges, so L2-penalized models are solved from the
subjects × subjects Gram matrix, which a whole grid and its inner folds share. Other cohorts, and
the other models, are solved from the features.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fcbench_services.classification.base import (
    GRAM_TRAITS,
    LINEAR_TRAITS,
    Classifier,
    Predictor,
    Regressor,
)
from fcbench_services.classification.newton import (
    MAX_FACTORED_ROWS,
    DualSpace,
    LinearSolution,
    PrimalSpace,
    SolutionSpace,
    fit_least_squares,
    fit_logistic,
)
from fcbench_services.classification.views import MAX_AXES, FeatureBlock, Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, REGRESSION_TARGETS, Target
from fcbench_services.kernels.backend import get_backend
from fcbench_services.stage import parameter, stage

linear_model = LazyModule("sklearn.linear_model")

MAX_GRAM_ROWS = 4_000
MAX_CONDITION = 1e9
"""Above this, a solve with a singular Gram matrix loses the digits that the scores need."""
MAX_LASSO_SWEEPS = 5_000


class WeightedSum(Predictor):
    """Scores by a weighted sum of features (primal) or of kernel values (dual).

    Dual weights score directly from the Gram matrices that a whole grid shares. They are converted
    to primal weights only when `coef_` is read, or when a linear model is saved.

    Attributes
    ----------
    coef_ : ndarray of shape (n_scores, n_features), or (n_features,) for a regressor
        The features' weights, with the views concatenated. A Gaussian kernel has none.
    intercept_ : ndarray of shape (n_scores,)
        Each score's intercept. There is one score, or one for each of three classes or more.
    """

    def _solve(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        """Fit the model, and store the result with `_set_solution`."""
        raise NotImplementedError

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        self._solve(train, targets, weights)

    def _is_linear(self) -> bool:
        return True

    def _compute_kernel(self, views: Views) -> FloatArray:
        return views.compute_gram(self._train)

    def _compute_view_scales(self) -> list[float]:
        """Return the factor of each view's kernel in the joint kernel."""
        return [1.0] * len(self._train)

    def _set_solution(
        self, weights: ArrayLike, intercepts: ArrayLike, train: Views | None = None
    ) -> None:
        """Store each problem's weights: dual if `train` is given, and otherwise primal."""
        rows = np.asarray(weights)
        self._weights: FloatArray = rows[0] if len(rows) == 1 else rows
        self._train: Views = train or Views()
        self.intercept_: FloatArray = np.asarray(intercepts)

    def _score(self, views: Views) -> FloatArray:
        apply_weights: Callable[[FloatArray], FloatArray]
        if self._train:
            apply_weights = self._compute_kernel(views).dot
        else:
            apply_weights = views.concatenate_blocks().combine_features
        scores: FloatArray = np.array([apply_weights(row) for row in np.atleast_2d(self._weights)])
        return scores + self.intercept_[:, None]

    @property
    def keeps_training_people(self) -> bool:
        return not self._is_linear()

    @property
    def coef_(self) -> FloatArray:
        return self._compute_feature_weights()

    def _compute_feature_weights(self) -> FloatArray:
        if not self._is_linear():
            raise AttributeError("only a linear kernel has `coef_`")
        weights = np.atleast_2d(self._weights)
        if not self._train:
            return weights
        pairs = list(zip(self._compute_view_scales(), self._train, strict=True))
        blocks = [[view.combine_subjects(scale * row) for scale, view in pairs] for row in weights]
        return np.block(blocks)

    def _detach_training_data(self) -> None:
        if self._is_linear():
            self._set_solution(self._compute_feature_weights(), self.intercept_)
        else:
            self._train = Views(FeatureBlock(view.features.copy()) for view in self._train)

    def __getstate__(self) -> dict[str, Any]:
        saved = copy(self)
        if hasattr(self, "intercept_"):
            saved._detach_training_data()
        return dict(vars(saved))


class WeightedRegressor(WeightedSum, Regressor):
    """Fits the standardized training target, so that no parameter depends on its units."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        if not np.ptp(targets):
            self._set_solution(np.zeros_like(targets), targets[:, 0], train)
            return
        mean, std = targets.mean(), targets.std()
        self._solve(train, (targets - mean) / std, weights)
        self._weights, self.intercept_ = std * self._weights, std * self.intercept_ + mean

    @property
    def coef_(self) -> FloatArray:
        return self._compute_feature_weights().ravel()


@stage()
class WeightedViews(WeightedSum):
    """Gives each view's kernel a weight. The weights sum to 1."""

    view_weight: float | None = parameter(
        "Weight of the first view; the others divide the remainder. By default all are equal",
        default=None,
        at_least=0,
        at_most=1,
    )
    first_views: int = parameter(
        "How many views count as the first; `atlas: all` sets it", default=1, at_least=1
    )

    def _compute_view_weights(self, n_views: int) -> list[float]:
        n_first, n_remaining = self.first_views, n_views - self.first_views
        if self.view_weight is None or n_remaining < 1:
            return [1 / n_views] * n_views
        remaining_weight = (1 - self.view_weight) / n_remaining
        return [self.view_weight / n_first] * n_first + [remaining_weight] * n_remaining


class OrdinaryLeastSquares(WeightedSum):
    """Takes the minimum-norm solution, so that constant features predict the mean."""

    def _solve(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        self._set_solution(*_solve_least_squares(train.concatenate_features(), targets, weights))

    def score_permutation_tables(
        self, train: FloatArray, permuted_targets: Target, test: FloatArray
    ) -> FloatArray:
        """Score each permutation from its own tables, giving shape (n_permutations, n_test)."""
        problems = map(self._encode_targets, permuted_targets)
        targets, weights = map(np.array, zip(*problems, strict=True))
        slopes, intercepts = _solve_least_squares(train, targets[:, 0], weights[:, 0])
        scores: FloatArray = np.matvec(test, slopes) + intercepts[:, None]
        return scores

    def estimate_cost(self, shape: Shape) -> Cost:
        per_value = 6 * min(shape.train, shape.features) * SECONDS_PER_FLOP + 20 * SECONDS_PER_VALUE
        return Cost(apply_seconds=3e-5 + shape.train * shape.features * per_value)


@stage(
    "linear-classifier",
    *LINEAR_TRAITS,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was least squares on labels of ±1.",
)
class LinearClassifier(OrdinaryLeastSquares, Classifier):
    """Least squares on labels of ±1, without a penalty."""


@stage(
    "linear-regression",
    *LINEAR_TRAITS,
    targets=REGRESSION_TARGETS,
    prose="The predictor was ordinary least squares.",
)
class LinearRegression(OrdinaryLeastSquares, WeightedRegressor):
    """Least squares, without a penalty."""


def _solve_least_squares(
    features: FloatArray, targets: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return slopes and intercepts, for `features` of shape (..., n_subjects, n_features)."""
    normalized_weights = weights / weights.sum(axis=-1, keepdims=True)
    # Subtracting a sample first makes a constant exactly zero.
    origin = features[..., :1, :]
    center = origin + normalized_weights[..., None, :] @ (features - origin)
    mean = np.vecdot(normalized_weights, targets)
    sqrt_weights = np.sqrt(normalized_weights)
    inverse = np.linalg.pinv(sqrt_weights[..., None] * (features - center), rtol=1e-10)
    slopes = np.matvec(inverse, sqrt_weights * (targets - mean[..., None]))
    return slopes, mean - np.vecdot(slopes, center[..., 0, :])


@stage(prose="The inverse strength of the penalty, C, was {C}.")
class L2Penalized(WeightedSum):
    """Minimizes ½‖w‖² + C × loss, with an unpenalized intercept."""

    C: float = parameter("Inverse strength of the regularisation", default=1.0, above=0)

    def _minimize_objective(
        self, space: SolutionSpace, targets: FloatArray, loss_weights: FloatArray
    ) -> LinearSolution:
        raise NotImplementedError

    def _solve(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        use_gram = self._should_use_gram(train)
        space = (
            DualSpace(train.compute_gram(train), train.cholesky_factors)
            if use_gram
            else PrimalSpace(train.concatenate_blocks())
        )
        problems = zip(targets, self.C * weights, strict=True)
        coefficients, intercepts, _ = zip(
            *(self._minimize_objective(space, *problem) for problem in problems), strict=True
        )
        self._set_solution(coefficients, intercepts, train if use_gram else None)

    def _should_use_gram(self, train: Views) -> bool:
        return _is_gram_efficient(train.n_subjects, train.n_features) and (
            train.n_features >= train.n_subjects
            or self.C * train.compute_gram(train).trace() < MAX_CONDITION
        )

    def _estimate_solver_cost(self, shape: Shape, gram_seconds: float, n_products: int) -> Cost:
        """Estimate a dual solve of `gram_seconds`, or a primal one of `n_products` products."""
        values = shape.train * shape.features
        if not _is_gram_efficient(shape.train, shape.features):
            return Cost(
                fit_seconds=8 * min(MAX_AXES, shape.features) * values * SECONDS_PER_FLOP,
                apply_seconds=n_products
                * (2e-5 + shape.people * shape.features * SECONDS_PER_VALUE / 3),
            )
        return Cost(
            fit_seconds=shape.people * values * SECONDS_PER_FLOP,
            apply_seconds=gram_seconds,
            memory_bytes=24 * shape.train * shape.people,
        )


@stage(
    "logistic",
    *GRAM_TRAITS,
    version=2,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was logistic regression with an L2 penalty.",
)
class Logistic(L2Penalized, Classifier):
    """L2 logistic regression."""

    def _minimize_objective(
        self, space: SolutionSpace, targets: FloatArray, loss_weights: FloatArray
    ) -> LinearSolution:
        return fit_logistic(space, targets, loss_weights)

    def estimate_cost(self, shape: Shape) -> Cost:
        gram_seconds = 1e-3 + 15 * shape.train**2 * SECONDS_PER_VALUE
        return self._estimate_solver_cost(shape, gram_seconds, n_products=200)


class L2LeastSquares(L2Penalized):
    def _minimize_objective(
        self, space: SolutionSpace, targets: FloatArray, loss_weights: FloatArray
    ) -> LinearSolution:
        return fit_least_squares(space, targets, loss_weights)

    def estimate_cost(self, shape: Shape) -> Cost:
        per_entry = shape.train * SECONDS_PER_FLOP / 3 + 2 * SECONDS_PER_VALUE
        return self._estimate_solver_cost(shape, 1e-4 + shape.train**2 * per_entry, n_products=50)


@stage(
    "ridge",
    *GRAM_TRAITS,
    version=2,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was ridge regression on labels of ±1.",
)
class Ridge(L2LeastSquares, Classifier):
    """Ridge regression on labels of ±1; `C` is the inverse of scikit-learn's `alpha`."""


@stage(
    "ridge-regression",
    *GRAM_TRAITS,
    targets=REGRESSION_TARGETS,
    prose="The predictor was ridge regression.",
)
class RidgeRegression(L2LeastSquares, WeightedRegressor):
    """Ridge regression; `C` is the inverse of scikit-learn's `alpha`."""

    def can_score_permutations(self, train: Views) -> bool:
        return self._should_use_gram(train)

    def score_permutations(self, train: Views, permuted_targets: Target, test: Views) -> FloatArray:
        """Score all permutations in one solve, giving shape (n_permutations, n_test).

        This is possible because the predictions are linear in the target.
        """
        system = train.compute_gram(train) + np.eye(train.n_subjects) / self.C
        right_sides = np.vstack([np.ones(train.n_subjects), test.compute_gram(train)])
        backend = get_backend(len(system) ** 3)
        arrays = map(backend.to_device, (system, right_sides.T))
        solution = backend.to_host(backend.xp.linalg.solve(*arrays))
        intercept_weights, test_weights = solution[:, 0] / solution[:, 0].sum(), solution[:, 1:]
        hat_matrix = test_weights + np.outer(intercept_weights, 1 - test_weights.sum(axis=0))
        predictions: FloatArray = permuted_targets @ hat_matrix
        return predictions


def _is_gram_efficient(n_subjects: int, n_features: int) -> bool:
    return n_subjects <= min(MAX_GRAM_ROWS, max(MAX_FACTORED_ROWS, 2 * n_features))


@stage(prose="The strength of the penalty was {alpha}.")
class L1Penalized(WeightedSum):
    alpha: float = parameter("Strength of the penalty, as in scikit-learn", default=0.1, above=0)

    def _solve(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        features, l1_ratio = train.concatenate_features(), getattr(self, "l1_ratio", 1.0)
        net = linear_model.ElasticNet(self.alpha, l1_ratio=l1_ratio, max_iter=MAX_LASSO_SWEEPS)
        models = [copy(net).fit(features, *pair) for pair in zip(targets, weights, strict=True)]
        count_event(
            "unconverged_classifiers", any(model.n_iter_ >= MAX_LASSO_SWEEPS for model in models)
        )
        self._set_solution([fit.coef_ for fit in models], [fit.intercept_ for fit in models])

    def estimate_cost(self, shape: Shape) -> Cost:
        values = shape.train * shape.features
        return Cost(apply_seconds=60 * values * SECONDS_PER_VALUE, memory_bytes=16 * values)


@stage(prose="Its L1 share was {l1_ratio}.")
class L1L2Penalized(L1Penalized):
    l1_ratio: float = parameter("The L1 fraction of the penalty", default=0.5, above=0, at_most=1)


@stage(
    "lasso",
    *LINEAR_TRAITS,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was the lasso on labels of ±1.",
)
class Lasso(L1Penalized, Classifier):
    """The lasso on labels of ±1."""


@stage(
    "elastic-net",
    *LINEAR_TRAITS,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was the elastic net on labels of ±1.",
)
class ElasticNet(L1L2Penalized, Classifier):
    """The elastic net on labels of ±1."""


@stage(
    "lasso-regression",
    *LINEAR_TRAITS,
    targets=REGRESSION_TARGETS,
    prose="The predictor was the lasso on the standardised target.",
)
class LassoRegression(L1Penalized, WeightedRegressor):
    """The lasso on the target's z-scores; it predicts in the target's units."""


@stage(
    "elastic-net-regression",
    *LINEAR_TRAITS,
    targets=REGRESSION_TARGETS,
    prose="The predictor was the elastic net on the standardised target.",
)
class ElasticNetRegression(L1L2Penalized, WeightedRegressor):
    """The elastic net on the target's z-scores; it predicts in the target's units."""
