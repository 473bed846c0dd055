"""Unsupervised fuzzy feature mapping (UFFM), for the fuzzy multi-view method.

UFFM is a Takagi-Sugeno-Kang (TSK) fuzzy system whose outputs keep neighbouring subjects close.
Equation numbers are those of docs/methods/fuzzy-multiview.md.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.citations import WANG_2019
from fcbench_services.domain.costs import (
    SECONDS_PER_FLOP,
    SECONDS_PER_VALUE,
    Cost,
    Shape,
    estimate_eigh_seconds,
)
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.stages import Role, Trait
from fcbench_services.domain.targets import Target
from fcbench_services.kernels.linalg import compute_gram
from fcbench_services.kernels.statistics import invert_scales
from fcbench_services.stage import Phase, parameter, stage
from fcbench_services.steps.base import Step

distance = LazyModule("scipy.spatial.distance")

MAX_C_MEANS_ITERATIONS = 1000
C_MEANS_TOLERANCE = 1e-6
# Two rules have collapsed into one if all their memberships differ by less than this.
COLLAPSE_TOLERANCE = 0.05
# Prevents a division by zero for an empty cluster.
MIN_MEMBERSHIP = 1e-30
# Relative to the feature's variance. A rule with a single subject would otherwise have no width.
MIN_RULE_VARIANCE = 1e-8
RANK_TOLERANCE = 1e-10
BLOCK_ROW_COUNT = 512


@stage(
    "uffm",
    Trait.LEARNS,
    Trait.USES_DEVICE,
    families=("fuzzy",),
    citation=WANG_2019,
    prose="The features were then embedded in {n_components} dimensions by unsupervised fuzzy "
    "feature mapping. It had {n_rules} rules, from fuzzy c-means with a fuzzifier of "
    "{fuzzifier} and a width of {width}, and a manifold term of weight {regularisation} "
    "over {n_neighbours} neighbours.",
)
class FuzzyEmbedding(Step):
    """Unsupervised fuzzy feature mapping: a manifold-regularised embedding through fuzzy rules.

    Equation numbers are those of docs/methods/fuzzy-multiview.md. The training rows' embedding has
    orthonormal columns, and a smaller `n_components` gives the first of them.

    Attributes
    ----------
    rules_ : Rules
        Each rule's `centres` and `precisions`, of shape (n_rules, n_features).
    memberships_ : ndarray of shape (n_rules, n_train)
        The training subjects' memberships of the clusters.
    train_ : ndarray of shape (n_train, n_features)
        The training subjects' features, which a saved embedding keeps.
    firing_ : ndarray of shape (n_train, n_rules)
        The rules' firing strengths for the training subjects.
    eigenvectors_ : ndarray of shape (n_train, n_available_components)
        The solutions of equation 15.
    """

    role = Role.FEATURES

    n_rules: int = parameter("Number of fuzzy rules", default=3, at_least=1)
    fuzzifier: float = parameter(
        "Softness of c-means; near 2, the rules collapse into one", default=1.1, above=1, at_most=5
    )
    width: float = parameter("Scale of the membership functions' variances", default=10.0, above=0)
    regularisation: float = parameter("Weight of the manifold term", default=0.1, at_least=0)
    n_neighbours: int = parameter("Neighbours of a subject in the graph", default=10, at_least=1)
    seed: int = parameter("Seed of the initial memberships", default=0, at_least=0)
    n_components: int = parameter(
        "Dimensions of the embedding; at most the training rows' rank minus 1",
        default=10,
        at_least=1,
        phase=Phase.TRANSFORM,
    )

    @property
    def keeps_training_people(self) -> bool:
        return True

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        if self.n_rules > len(features):
            raise ValueError(
                f"n_rules must be at most the {len(features)} training subjects; got {self.n_rules}"
            )
        self.memberships_ = _fit_fuzzy_c_means(features, self.n_rules, self.fuzzifier, self.seed)
        self.rules_ = Rules.from_memberships(features, self.memberships_, self.width)
        self.train_ = features.copy()
        self.firing_ = self.rules_.compute_firing_strengths(features)
        spectrum, basis = _decompose_kernel(features, self.firing_)
        adjacency = build_neighbour_graph(features, self.n_neighbours)
        penalty = self.regularisation * _project_laplacian(adjacency, basis)
        self.eigenvectors_ = _solve_eigenproblem(spectrum, basis, penalty)

    def _transform(self, features: FloatArray) -> FloatArray:
        vectors = self.eigenvectors_[:, : self.n_components]
        count_event("capped_components", int(vectors.shape[1] < self.n_components))
        # Equation 16 gives each rule a linear model, and equation 13 averages their outputs.
        weights = (self.firing_[:, :, None] * vectors[:, None, :]).reshape(len(vectors), -1)
        outputs = features @ (self.train_.T @ weights) + weights.sum(axis=0)
        firing = self.rules_.compute_firing_strengths(features)
        embedding: FloatArray = np.einsum("pr,prc->pc", firing, outputs.reshape(*firing.shape, -1))
        return embedding

    def kept(self) -> None:
        return None

    def estimate_cost(self, shape: Shape) -> Cost:
        rank = min(shape.train, self.n_rules * (shape.features + 1))
        pair_count, value_count = shape.train**2, shape.people * shape.features
        flops = 2 * pair_count * shape.features + 12 * shape.train * rank**2
        component_count = min(self.n_components, shape.train - 1)
        value_seconds = SECONDS_PER_VALUE + 4 * component_count * SECONDS_PER_FLOP
        return Cost(
            fit_seconds=4e-4 * self.n_rules
            + 2 * estimate_eigh_seconds(rank)
            + 6 * pair_count * SECONDS_PER_VALUE
            + flops * SECONDS_PER_FLOP,
            apply_seconds=3e-5 + self.n_rules * value_count * value_seconds,
            memory_bytes=2 * pair_count + 8 * (5 * shape.train * rank + 3 * value_count),
            features=component_count,
        )


@dataclass(frozen=True, eq=False)
class Rules:
    """A Gaussian membership function for each rule and feature."""

    centres: FloatArray
    precisions: FloatArray
    """1 / δ of equation 5, and 0 for a constant feature."""

    @classmethod
    def from_memberships(cls, features: FloatArray, memberships: FloatArray, width: float) -> Self:
        """Compute each rule's weighted means and variances (equations 4 and 5)."""
        weights = memberships / memberships.sum(axis=1, keepdims=True)
        shifted = features - features[0]
        centres = weights @ shifted
        variances = weights @ shifted**2 - centres**2
        variances = np.maximum(variances, MIN_RULE_VARIANCE * shifted.var(axis=0))
        return cls(centres + features[0], invert_scales(width * variances))

    def compute_firing_strengths(self, features: FloatArray) -> FloatArray:
        """Compute subjects × rules (equations 1 to 3), in log space to avoid underflow."""
        rules = zip(self.centres, self.precisions, strict=True)
        logs = np.column_stack([(features - c) ** 2 @ precision for c, precision in rules]) / -2
        strengths: FloatArray = np.exp(logs - logs.max(axis=1, keepdims=True))
        strengths /= strengths.sum(axis=1, keepdims=True)
        return strengths


def _fit_fuzzy_c_means(
    features: FloatArray, rule_count: int, fuzzifier: float, seed: int
) -> FloatArray:
    """Return memberships of shape (n_rules, n_subjects), from the Gram matrix if that is faster."""
    gram = compute_gram(features) if len(features) < 2 * features.shape[1] else None
    memberships = np.random.default_rng(seed).dirichlet(np.ones(rule_count), len(features)).T
    norms = np.vecdot(features, features)
    for _ in range(MAX_C_MEANS_ITERATIONS):
        weights = memberships**fuzzifier
        weights /= weights.sum(axis=1, keepdims=True)
        products = weights @ features @ features.T if gram is None else weights @ gram
        distances = norms - 2 * products + np.vecdot(weights, products)[:, None]
        np.maximum(distances, np.finfo(np.float64).tiny, out=distances)
        similarities = (distances.min(axis=0) / distances) ** (1 / (fuzzifier - 1))
        previous = memberships
        memberships = np.maximum(similarities / similarities.sum(axis=0), MIN_MEMBERSHIP)
        if np.abs(memberships - previous).max() < C_MEANS_TOLERANCE:
            break
    else:
        count_event("unconverged_c_means")
    has_collapsed = (distance.pdist(memberships, "chebyshev") < COLLAPSE_TOLERANCE).any()
    count_event("collapsed_rules", int(has_collapsed))
    return memberships


def build_neighbour_graph(features: FloatArray, neighbour_count: int) -> BoolArray:
    """Build W, which links two subjects if either is among the other's nearest, ties included."""
    norms, last = np.vecdot(features, features), min(neighbour_count, len(features) - 1) - 1
    is_nearest = np.empty((len(features), len(features)), dtype=bool)
    for start in range(0, len(features), BLOCK_ROW_COUNT):
        block = slice(start, start + BLOCK_ROW_COUNT)
        # A row's norm is constant along that row, so it cannot change the order.
        distances = norms - 2 * (features[block] @ features.T)
        np.fill_diagonal(distances[:, start:], np.inf)
        is_nearest[block] = distances <= np.partition(distances, last, axis=1)[:, last, None]
    return is_nearest | is_nearest.T


def _project_laplacian(adjacency: BoolArray, basis: FloatArray) -> FloatArray:
    """Compute Qᵀ L Q, where Q is `basis` and L = D − W is the graph's Laplacian."""
    degrees = adjacency.sum(axis=1)[:, None]
    projected: FloatArray = basis.T @ (degrees * basis - csr_array(adjacency) @ basis)
    return projected


def _decompose_kernel(features: FloatArray, firing: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the non-zero eigenvalues of G = Xg Xgᵀ and their vectors, from the smaller matrix."""
    extended = np.column_stack([np.ones(len(features)), features])
    if firing.shape[1] * extended.shape[1] < len(features):
        mapped = (firing[:, :, None] * extended[:, None, :]).reshape(len(features), -1)
        basis, singular_values, _ = np.linalg.svd(mapped, full_matrices=False)
        spectrum = singular_values**2
    else:
        spectrum, basis = np.linalg.eigh(compute_gram(firing) * compute_gram(extended))
    is_nonzero = spectrum > RANK_TOLERANCE * spectrum.max()
    return spectrum[is_nonzero], basis[:, is_nonzero]


def _solve_eigenproblem(spectrum: FloatArray, basis: FloatArray, penalty: FloatArray) -> FloatArray:
    """Solve (I + λ L G) u = γ G u (equation 15) in the range of G, and drop the first u."""
    if len(spectrum) == 1:
        return np.zeros((len(basis), 1))  # All subjects are identical.
    rotation = np.linalg.eigh(np.diag(1 / spectrum) + penalty)[1][:, 1:]
    embedding = basis @ rotation
    signs = np.sign(embedding[np.abs(embedding).argmax(axis=0), np.arange(embedding.shape[1])])
    vectors: FloatArray = (basis / spectrum) @ (rotation * signs)
    return vectors
