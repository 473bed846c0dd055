"""Connectome-based predictive modelling (CPM): network strengths from target-correlated edges."""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from scipy.special import betainccinv
from sklearn.utils import check_array, gen_batches

from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.targets import ORDERED_TARGETS, Target, encode_target
from fcbench_services.kernels.statistics import normalize_columns
from fcbench_services.stage import Phase, parameter, stage
from fcbench_services.steps.adjustment import ZERO_TOLERANCE, compute_column_norms
from fcbench_services.steps.base import Step
from fcbench_services.steps.selection import SELECTION_TRAITS

stats = LazyModule("scipy.stats")

NETWORK_SIGNS = {"both": (1, -1), "positive": (1,), "negative": (-1,)}
BLOCK_SIZE = 256
MAX_SPARSE_DENSITY = 0.05
"""Above this, edges are summed by a dense product. Permutations within sites can exceed it."""


@stage(
    "network-strengths",
    *SELECTION_TRAITS,
    citation="Shen X, Finn ES, Scheinost D, Rosenberg MD, Chun MM, Papademetris X, Constable RT "
    "(2017). Using connectome-based predictive modeling to predict individual behavior from brain "
    "connectivity. Nature Protocols 12, 506-518.",
    targets=ORDERED_TARGETS,
    prose="As in connectome-based predictive modelling, the edges whose correlation with the "
    "target had p < {p_value} were summed into the strengths of a positive and a negative "
    "network. {partial}That correlation controlled for any confounds.",
)
class NetworkStrengths(Step):
    """Sum the edges that rise with the target, and those that fall, as in CPM.

    A network without edges has strength 0 for all subjects, and is counted as an event.

    Attributes
    ----------
    signs_ : ndarray of shape (n_features,)
        1 for an edge of the positive network, −1 for one of the negative, and otherwise 0.
    """

    fits_with_confounds = True
    __metadata_request__fit: ClassVar = {"confounds": True}

    networks: str = parameter(
        "Networks whose strengths the predictor gets; `both` gives two features",
        default="both",
        choices=tuple(NETWORK_SIGNS),
        phase=Phase.TRANSFORM,
    )
    p_value: float = parameter("Two-sided threshold for an edge", default=0.01, above=0, at_most=1)
    correlation: str = parameter(
        "Correlation between each edge and the target",
        default="pearson",
        choices=("pearson", "spearman"),
    )
    partial: bool = parameter(
        "Whether that correlation controls for the dataset's confounds", default=True
    )

    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, *, confounds: ArrayLike | None = None
    ) -> Self:
        """Select the networks' edges from the training subjects.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features)
        y : array-like of shape (n_subjects,)
            A continuous target, or two classes of any type.
        confounds : array-like of shape (n_subjects,) or (n_subjects, n_confounds), optional
            Numbers, with categories as indicator columns and NaN for missing. In a `Pipeline`,
            they arrive by scikit-learn's metadata routing.

        Returns
        -------
        self
        """
        self.check_parameters()
        edges = self._validate_input(X, fitting=True)
        target = encode_target(y, len(edges), self.info.targets)
        [self.signs_] = self._select_edges(edges, target[None], confounds)
        return self

    def fit_permutations(self, X: ArrayLike, targets: Target, confounds: FloatArray) -> Self:
        """Fit to each row of `targets`, on the first rows of `X`, and sum for all rows."""
        edges = self._validate_input(X, fitting=True)
        signs = self._select_edges(edges[: targets.shape[1]], targets, confounds)
        self._strengths = {sign: _sum_edges(edges, signs == sign) for sign in NETWORK_SIGNS["both"]}
        return self

    def transform_permutations(self) -> FloatArray:
        """Return the strengths, of shape (n_permutations, n_subjects, n_networks)."""
        return np.stack([self._strengths[sign] for sign in NETWORK_SIGNS[self.networks]], axis=1).mT

    def kept(self) -> None:
        return None

    def summed(self) -> IntArray:
        """Return the indices of the edges that enter the strengths, in ascending order."""
        return np.flatnonzero(np.isin(self.signs_, NETWORK_SIGNS[self.networks]))

    def _transform(self, features: FloatArray) -> FloatArray:
        networks = [self.signs_ == sign for sign in NETWORK_SIGNS[self.networks]]
        count_event("empty_networks", sum(not members.any() for members in networks))
        return np.column_stack([features[:, members].sum(axis=1) for members in networks])

    def _select_edges(
        self, edges: FloatArray, targets: Target, confounds: ArrayLike | None
    ) -> NDArray[np.int8]:
        """Return each edge's network sign, of shape (n_permutations, n_edges)."""
        confound_table = _validate_confounds(confounds if self.partial else None, len(edges))
        unit_confounds = self._normalize_columns(confound_table)
        basis, singular_values, _ = np.linalg.svd(unit_confounds, full_matrices=False)
        basis = basis[:, singular_values > ZERO_TOLERANCE]
        signs = np.zeros((len(targets), edges.shape[1]), dtype=np.int8)
        if (dof := len(edges) - 2 - basis.shape[1]) <= 0:
            return signs
        # Under the null hypothesis, r² has a beta distribution.
        critical = float(np.sqrt(betainccinv(0.5, dof / 2, self.p_value)))
        unit_targets = self._normalize_columns(targets.T.astype(np.float64))
        unit_targets = _compute_unit_residuals(unit_targets, basis).T
        rounded = unit_targets.astype(np.float32)
        for block in gen_batches(edges.shape[1], BLOCK_SIZE):
            columns = _compute_unit_residuals(self._normalize_columns(edges[:, block]), basis)
            signs[:, block] = _threshold_correlations(critical, unit_targets, rounded, columns)
        return signs

    def _normalize_columns(self, columns: FloatArray) -> FloatArray:
        if self.correlation == "spearman":
            columns = stats.rankdata(columns, axis=0)
        return normalize_columns(columns)

    def estimate_cost(self, shape: Shape) -> Cost:
        """Estimate the cost of one additional permutation. All other work is shared."""
        return Cost(
            fit_seconds=shape.features * (shape.train * SECONDS_PER_FLOP + 3 * SECONDS_PER_VALUE),
            apply_seconds=self.p_value * shape.features * shape.people * SECONDS_PER_VALUE,
            memory_bytes=8 * shape.people * shape.features,
            features=len(NETWORK_SIGNS[self.networks]),
        )


def _validate_confounds(confounds: ArrayLike | None, n_subjects: int) -> FloatArray:
    """Convert to shape (n_subjects, n_confounds), and impute missing values by the median."""
    table = np.empty((n_subjects, 0))
    table = table if confounds is None else np.column_stack([table, confounds])
    table = check_array(table, ensure_all_finite="allow-nan", ensure_min_features=0)
    observed = table[:, ~np.isnan(table).all(axis=0)]
    return np.where(np.isnan(observed), np.nanmedian(observed, axis=0), observed)


def _compute_unit_residuals(normalized: FloatArray, basis: FloatArray) -> FloatArray:
    """Project out `basis` in place, and rescale columns to unit norm. Negligible ones become 0."""
    if not basis.size:
        return normalized
    normalized -= basis @ (basis.T @ normalized)
    norms = compute_column_norms(normalized)
    normalized /= np.where(norms > ZERO_TOLERANCE, norms, np.inf)
    return normalized


def _threshold_correlations(
    critical: float, targets: FloatArray, rounded: NDArray[np.float32], normalized: FloatArray
) -> NDArray[np.int8]:
    """Return the signs of `targets @ normalized` where it exceeds `critical` in size, else 0.

    The product is estimated from `rounded`, the targets in float32, which is twice as fast. Entries
    within the rounding error of the threshold are recomputed in float64.
    """
    error = (len(normalized) + 4) * float(np.finfo(np.float32).eps) / 2
    estimates = rounded @ normalized.astype(np.float32)
    indices = np.flatnonzero(np.abs(estimates) > critical - error)
    correlations = estimates.take(indices).astype(np.float64)
    is_ambiguous = np.abs(correlations) <= critical + error
    rows, columns = np.divmod(indices[is_ambiguous], normalized.shape[1])
    correlations[is_ambiguous] = np.einsum("ip,pi->i", targets[rows], normalized[:, columns])
    signs = np.zeros(estimates.shape, dtype=np.int8)
    signs.put(indices, np.sign(correlations) * (np.abs(correlations) > critical))
    return signs


def _sum_edges(edges: FloatArray, members: BoolArray) -> FloatArray:
    """Sum `edges` over each row of the mask `members`, giving shape (n_networks, n_subjects)."""
    if np.count_nonzero(members) > MAX_SPARSE_DENSITY * members.size:
        blocks = gen_batches(len(members), BLOCK_SIZE)
        return np.vstack([members[rows] @ edges.T for rows in blocks])
    networks, columns = np.divmod(np.flatnonzero(members), members.shape[1])
    sums = csr_array((np.ones(len(columns)), (networks, columns)), shape=members.shape)
    # The edges of 32 subjects fit in the CPU cache.
    return np.hstack([sums @ edges[subjects].T for subjects in gen_batches(len(edges), 32)])
