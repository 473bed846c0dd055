"""Ridge regression on a weighted sum of linear kernels, one for each view of each atlas."""

from itertools import compress, cycle

import numpy as np

from fcbench_services.classification.linear import (
    L2LeastSquares,
    Ridge,
    RidgeRegression,
    WeightedViews,
)
from fcbench_services.classification.newton import MAX_FACTORED_ROWS
from fcbench_services.classification.views import ScaledViews, Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, REGRESSION_TARGETS, Target
from fcbench_services.stage import parameter, stage


@stage(
    prose="{first_views}Each view of each atlas gave one linear kernel, which was divided by its "
    "number of features, and the kernels were summed with weights. The first view’s weight was "
    "{view_weight}. The atlases’ relative weights were {atlas_weights}."
)
class MultiKernel(WeightedViews, L2LeastSquares):
    """A kernel's weight is its view's weight times its atlas's.

    Each kernel is first divided by its number of features. The sum is multiplied by the first
    view's number over all atlases, so `C` means what it does in ridge regression on that view.
    """

    atlas_weights: int | tuple[int, ...] | None = parameter(
        "Relative weight of each atlas, in the dataset's order. By default all are equal",
        default=None,
        at_least=0,
    )

    def _compute_kernel_scales(self, views: Views) -> list[float]:
        atlas_weights = np.ravel(1 if self.atlas_weights is None else self.atlas_weights).tolist()
        if not any(atlas_weights) or len(views) % len(atlas_weights):
            raise ValueError(
                "atlas_weights must have one weight per atlas, and one above 0; got "
                f"{atlas_weights} for {len(views)} tables"
            )
        feature_count = sum(view.shape[1] for view in views[: self.first_views])
        factor = feature_count * len(atlas_weights) / sum(atlas_weights)
        # The tables are ordered by view, and within a view by atlas.
        return [
            factor * view_weight * atlas_weight / view.shape[1]
            for view, view_weight, atlas_weight in zip(
                views, self._compute_view_weights(len(views)), cycle(atlas_weights)
            )
        ]

    def _scale_views(self, views: Views) -> ScaledViews:
        return views.scale_kernels(self._compute_kernel_scales(views))

    def _compute_view_scales(self) -> list[float]:
        return self._compute_kernel_scales(self._train)

    def _compute_kernel(self, views: Views) -> FloatArray:
        return self._scale_views(views).compute_gram(self._train)

    def _solve_on_paths(
        self, scaled: ScaledViews, targets: FloatArray, weights: FloatArray
    ) -> list[tuple[FloatArray, float]]:
        """Return the solutions that converge, or none where a factorization is the better way."""
        if scaled.n_subjects <= MAX_FACTORED_ROWS or not self._should_use_gram(scaled):
            return []
        if scaled.n_subjects > sum(view.shape[1] for view in compress(scaled, scaled.scales)):
            return []  # The Gram matrix is singular.
        paths = scaled.get_ridge_paths(targets, weights)
        return [solution for path in paths if (solution := path.solve(self.C))]

    def _solve(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        scaled = self._scale_views(train)
        if len(solutions := self._solve_on_paths(scaled, targets, weights)) == len(targets):
            coefficients, intercepts = zip(*solutions, strict=True)
            self._set_solution(coefficients, intercepts, train)
            return
        super()._solve(scaled, targets, weights)
        if self._train:
            self._train = train
        else:  # Primal weights must apply to the unscaled features.
            self._weights *= scaled.compute_feature_scales()


@stage(
    "multi-kernel-ridge",
    *Ridge.info.traits,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was multiple-kernel ridge regression on labels of ±1.",
)
class MultiKernelRidge(MultiKernel, Ridge):
    """Ridge regression on labels of ±1, with a weighted sum of the views' linear kernels."""


@stage(
    "multi-kernel-ridge-regression",
    *RidgeRegression.info.traits,
    targets=REGRESSION_TARGETS,
    prose="The predictor was multiple-kernel ridge regression.",
)
class MultiKernelRidgeRegression(MultiKernel, RidgeRegression):
    """Ridge regression with a weighted sum of the views' linear kernels."""

    def can_score_permutations(self, train: Views) -> bool:
        return super().can_score_permutations(self._scale_views(train))

    def score_permutations(self, train: Views, permuted_targets: Target, test: Views) -> FloatArray:
        return super().score_permutations(
            self._scale_views(train), permuted_targets, self._scale_views(test)
        )
