"""Tree ensembles: random forests and gradient boosting."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from fcbench_services.classification.base import (
    PREDICTOR_TRAITS,
    Classifier,
    Predictor,
    Regressor,
    compute_one_vs_rest_scores,
    decode_class_targets,
)
from fcbench_services.classification.views import Views
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.costs import Cost, Shape
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, REGRESSION_TARGETS, Target
from fcbench_services.stage import parameter, stage

ensemble = LazyModule("sklearn.ensemble")

BREIMAN = "Breiman L (2001). Random forests. Machine Learning 45, 5-32."
FRIEDMAN = (
    "Friedman JH (2002). Stochastic gradient boosting. Computational Statistics & Data Analysis "
    "38, 367-378."
)
BOOSTING_TRAITS = (*PREDICTOR_TRAITS, Trait.TRACES)


class Trees(NamedTuple):
    """A forest's nodes as plain arrays, since scikit-learn's trees are unsafe to load."""

    roots: IntArray
    children: IntArray
    """Nodes × 2. Both children of a leaf are the leaf itself."""
    features: IntArray
    thresholds: FloatArray
    votes: FloatArray
    """The proportion of the second class, the mean target, or a boosted tree's step."""
    depth: int

    @classmethod
    def from_estimators(cls, estimators: Iterable[Any]) -> Self:
        trees = [estimator.tree_ for estimator in estimators]
        sizes = np.array([tree.node_count for tree in trees])
        roots = sizes.cumsum() - sizes
        local_children = np.hstack([(tree.children_left, tree.children_right) for tree in trees])
        children = local_children + roots.repeat(sizes)
        return cls(
            roots,
            np.where(local_children < 0, np.arange(sizes.sum()), children).T,
            np.concatenate([tree.feature for tree in trees]).clip(0),
            np.concatenate([tree.threshold for tree in trees]),
            np.concatenate([tree.value[:, 0, -1] for tree in trees]),
            max(tree.max_depth for tree in trees),
        )

    def compute_mean_vote(self, table: FloatArray) -> FloatArray:
        values = table.astype(np.float32)  # As scikit-learn compares them.
        rows, nodes = np.arange(len(table)), self.roots[:, None].repeat(len(table), axis=1)
        for _ in range(self.depth):
            goes_right = values[rows, self.features[nodes]] > self.thresholds[nodes]
            nodes = self.children[nodes, goes_right.astype(np.int64)]
        mean: FloatArray = self.votes[nodes].mean(axis=0)
        return mean


@stage(prose="It had {n_trees} trees. Their depth was at most {max_depth}.")
class Forest(Predictor):
    """Each split chooses among √features.

    Attributes
    ----------
    trees_ : list of Trees
        The nodes of one forest, or of one for each of three classes or more.
    """

    n_trees: int = parameter("Number of trees", default=200, at_least=1, at_most=100_000)
    max_depth: int | None = parameter(
        "Depth of a tree; unlimited by default", default=None, above=0
    )
    seed: int = parameter(
        "Seed of the bootstrap and the choice of features", default=0, at_least=0, at_most=2**32 - 1
    )

    def _create_forest(self) -> Any:
        raise NotImplementedError

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        table, forest = train.concatenate_features(), self._create_forest()
        forest.set_params(
            n_estimators=self.n_trees,
            max_depth=self.max_depth,
            max_features="sqrt",
            random_state=self.seed,
        )
        self.trees_ = [
            Trees.from_estimators(forest.fit(table, target).estimators_) for target in targets
        ]

    def _score(self, views: Views) -> FloatArray:
        table = views.concatenate_features()
        return np.array([trees.compute_mean_vote(table) for trees in self.trees_])

    @property
    def keeps_training_people(self) -> bool:
        """True, since a leaf may hold one subject's target, and thresholds lie between values."""
        return True

    def estimate_cost(self, shape: Shape) -> Cost:
        splits = shape.train * np.log2(shape.train) ** 2 * np.sqrt(shape.features)
        return Cost(
            apply_seconds=self.n_trees * (7e-4 + 3e-9 * splits),
            memory_bytes=4 * shape.train * shape.features,
        )


@stage(
    "random-forest",
    *PREDICTOR_TRAITS,
    citation=BREIMAN,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was a random forest.",
)
class RandomForest(Forest, Classifier):
    """scikit-learn's random forest; the score is its probability less ½."""

    def _create_forest(self) -> Any:
        return ensemble.RandomForestClassifier(class_weight=self.class_weight)

    def _score(self, views: Views) -> FloatArray:
        return super()._score(views) - 0.5

    def _convert_to_probabilities(self, scores: FloatArray) -> FloatArray:
        return scores + 0.5


@stage(
    "random-forest-regression",
    *PREDICTOR_TRAITS,
    citation=BREIMAN,
    targets=REGRESSION_TARGETS,
    prose="The predictor was a random forest.",
)
class RandomForestRegression(Forest, Regressor):
    """scikit-learn's regression forest, with each split chosen among √features."""

    def _create_forest(self) -> Any:
        return ensemble.RandomForestRegressor()


@stage(
    prose="It had {n_trees} trees of depth {max_depth} and a learning rate of {learning_rate}, "
    "and each tree saw a share of {subsample} of the training set."
)
class Boosting(Predictor):
    """Each split chooses among √features, which keeps tens of thousands of edges affordable.

    Attributes
    ----------
    trees_ : list of Trees
        The nodes of one sequence of trees, or of one for each of three classes or more.
    intercept_ : ndarray of shape (n_scores,)
        The initial score of each sequence.
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's fraction of the total decrease in impurity.
    """

    n_trees: int = parameter("Number of trees", default=500, at_least=1, at_most=100_000)
    learning_rate: float = parameter("Weight of each tree", default=0.05, above=0, at_most=1)
    max_depth: int = parameter("Depth of a tree", default=3, at_least=1, at_most=100)
    subsample: float = parameter(
        "Fraction of the training rows that each tree sees", default=0.5, above=0, at_most=1
    )
    seed: int = parameter(
        "Seed of the choice of rows and features", default=0, at_least=0, at_most=2**32 - 1
    )

    def _fit_ensemble(self, model: Any, train: Views, target: Target, weights: FloatArray) -> None:
        table = train.concatenate_features()
        model.set_params(
            n_estimators=self.n_trees,
            learning_rate=self.learning_rate,
            max_depth=self.max_depth,
            subsample=self.subsample if len(table) > 1 else 1.0,
            max_features="sqrt",
            random_state=self.seed,
        ).fit(table, target, weights)
        self.trees_ = [Trees.from_estimators(sequence) for sequence in model.estimators_.T]
        self.feature_importances_ = np.nan_to_num(model.feature_importances_)
        first_score = getattr(model, "decision_function", model.predict)(table[:1])
        self.intercept_: FloatArray = first_score.ravel() - self._sum_trees(table[:1])[:, 0]

    def _sum_trees(self, table: FloatArray) -> FloatArray:
        means = np.array([trees.compute_mean_vote(table) for trees in self.trees_])
        return self.learning_rate * self.n_trees * means

    def _score(self, views: Views) -> FloatArray:
        return self.intercept_[:, None] + self._sum_trees(views.concatenate_features())

    @property
    def keeps_training_people(self) -> bool:
        """True, since a leaf may represent one subject, and thresholds lie between values."""
        return True

    def estimate_cost(self, shape: Shape) -> Cost:
        rows = self.subsample * shape.train
        splits = self.max_depth * rows * np.log2(rows + 1) * np.sqrt(shape.features)
        return Cost(
            apply_seconds=self.n_trees * (7e-4 + 1e-8 * splits),
            memory_bytes=4 * shape.train * shape.features,
        )


@stage(
    "gradient-boosting",
    *BOOSTING_TRAITS,
    citation=FRIEDMAN,
    targets=CLASSIFICATION_TARGETS,
    prose="The classifier was gradient boosting.",
)
class GradientBoosting(Boosting, Classifier):
    """scikit-learn's gradient boosting; the score is the log of the odds."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        model = ensemble.GradientBoostingClassifier()
        self._fit_ensemble(model, train, *decode_class_targets(targets, weights))

    def _score(self, views: Views) -> FloatArray:
        return compute_one_vs_rest_scores(super()._score(views))


@stage(
    "gradient-boosting-regression",
    *BOOSTING_TRAITS,
    citation=FRIEDMAN,
    targets=REGRESSION_TARGETS,
    prose="The predictor was gradient boosting of the squared error.",
)
class GradientBoostingRegression(Boosting, Regressor):
    """scikit-learn's gradient boosting of the squared error."""

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        self._fit_ensemble(ensemble.GradientBoostingRegressor(), train, targets[0], weights[0])
