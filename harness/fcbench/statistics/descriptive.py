"""Descriptive tests on a full cohort: demographics, class differences and edgewise models."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import betaincinv, chdtrc, fdtrc, ndtr, stdtr

from fcbench.cohorts.array_store import ArrayReader
from fcbench.cohorts.cohort import Cohort
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.layout import ConnectivityLayout

# It takes longer to import than a small study to run, so the common tests are written out here.
stats = LazyModule("scipy.stats")

MAX_EXACT_RANK_TEST_SIZE = 8

# Values of the demographics table's `subgroup` and `variable` columns.
ALL_SUBGROUP = "all"
COUNT_VARIABLE = "people"
MAX_BLOCK_SIZE = 5_000_000
"""The element limit for an array with two of the axes subjects, edges and permutations."""
TOLERANCE = 1e-8


def summarise_demographics(cohort: Cohort, rows: IntArray) -> pd.DataFrame:
    """Tabulate the count, continuous target, confounds and sites of `rows`, by subgroup."""
    task, target = cohort.task, cohort.target[rows]
    subgroups = {name: mask for name, mask in task.get_subgroup_masks(target).items() if mask.any()}
    masks = {ALL_SUBGROUP: np.ones(len(rows), bool)} | subgroups
    records: list[dict[str, object]] = [
        {"variable": COUNT_VARIABLE, "subgroup": name, "n": mask.sum()}
        for name, mask in masks.items()
    ]
    for name, values in task.get_continuous_variables(target).items():
        records += _summarise_continuous(name, pd.Series(values), masks)
    columns = [(str(name), column.iloc[rows]) for name, column in cohort.confounds.items()]
    if (sites := pd.Series(cohort.sites).iloc[rows]).nunique() > 1:
        columns.append(("site", sites))
    for name, column in columns:
        describe = _summarise_continuous if is_continuous(column) else _summarise_categorical
        p_value = compute_subgroup_p_value(column, list(subgroups.values()), cohort.groups[rows])
        records += [row | {"p_value": p_value} for row in describe(name, column, masks)]
    return pd.DataFrame(records)


def is_continuous(column: pd.Series) -> bool:
    """Return whether `column` is numeric with over two values; 1 and 2 for sex are categories."""
    return bool(pd.api.types.is_numeric_dtype(column) and column.nunique() > 2)


def compute_subgroup_p_value(
    column: pd.Series, masks: Sequence[BoolArray], groups: IntArray
) -> float:
    """Test whether `column` differs between subgroups.

    Categories get a chi-squared test, and a continuous variable a test for unequal variances.
    """
    observed = (mask & column.notna().to_numpy() for mask in masks)
    samples = [column.iloc[rows] for rows in select_independent_rows(observed, groups)]
    if len(samples) < 2 or min(map(len, samples)) < 2:
        return np.nan
    with warnings.catch_warnings(action="ignore"):
        if not is_continuous(column):
            counts = pd.DataFrame([sample.value_counts() for sample in samples]).fillna(0)
            return _compute_chi_squared_p_value(counts.to_numpy(float))
        if len(samples) > 2:
            return float(stats.alexandergovern(*samples).pvalue)
        return float(_compute_welch_p_values(*(sample.to_numpy(float) for sample in samples)))


def compute_rank_p_value(samples: Sequence[pd.Series]) -> float:
    """Compare two `samples` by the Mann-Whitney test, or more by the Kruskal-Wallis test."""
    if len(samples) > 2 or min(map(len, samples)) <= MAX_EXACT_RANK_TEST_SIZE:
        return float((stats.mannwhitneyu if len(samples) == 2 else stats.kruskal)(*samples).pvalue)
    # The normal approximation, with a continuity correction. The ranks' variance allows for ties.
    ranks, (first_size, second_size) = pd.concat(samples).rank().to_numpy(), map(len, samples)
    deviation = abs(ranks[:first_size].sum() - first_size * ranks.mean()) - 0.5
    sd = np.sqrt(first_size * second_size / len(ranks) * ranks.var(ddof=1))
    return float(2 * ndtr(-deviation / sd)) if deviation > 0 else 1.0


def _compute_chi_squared_p_value(counts: FloatArray) -> float:
    """Test a table for independence, with Yates's correction if it is 2 × 2."""
    if not (df := (counts.shape[0] - 1) * (counts.shape[1] - 1)):
        return 1.0
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    deviations = np.maximum(np.abs(counts - expected) - 0.5 * (df == 1), 0)
    return float(chdtrc(df, (deviations**2 / expected).sum()))


def _compute_welch_p_values(*samples: FloatArray) -> FloatArray:
    """Compare two `samples` along their first axis by Welch's two-sided t-test."""
    variances = [sample.var(axis=0, ddof=1) / len(sample) for sample in samples]
    total = variances[0] + variances[1]
    df = 1 / sum((v / total) ** 2 / (len(s) - 1) for v, s in zip(variances, samples, strict=True))
    statistic = (samples[0].mean(axis=0) - samples[1].mean(axis=0)) / np.sqrt(total)
    # Without any variance, the statistic is infinite or NaN, whatever the degrees of freedom.
    return np.asarray(2 * stdtr(np.where(total > 0, df, 1), -np.abs(statistic)))


def _summarise_continuous(
    name: str, column: pd.Series, subgroups: Mapping[str, BoolArray]
) -> Iterator[dict[str, object]]:
    for subgroup, mask in subgroups.items():
        values = column[mask].dropna()
        row = {"variable": name, "subgroup": subgroup, "n": len(values), "mean": values.mean()}
        yield row | {"sd": values.std(), "minimum": values.min(), "maximum": values.max()}


def _summarise_categorical(
    name: str, column: pd.Series, subgroups: Mapping[str, BoolArray]
) -> Iterator[dict[str, object]]:
    codes, levels = pd.factorize(column, sort=True)
    for code, level in enumerate(levels):
        title = f"{level:g}" if isinstance(level, float) else str(level)
        for subgroup, mask in subgroups.items():
            count = np.count_nonzero(codes[mask] == code)
            yield {"variable": name, "level": title, "subgroup": subgroup, "n": count}


def select_independent_rows(masks: Iterable[BoolArray], groups: IntArray) -> list[IntArray]:
    """Return the row indices of each of the `masks`, keeping only the first row of each group."""
    rows = map(np.flatnonzero, masks)
    return [indices[np.unique(groups[indices], return_index=True)[1]] for indices in rows]


def compare_class_means(
    features: FloatArray, labels: IntArray, groups: IntArray, names: Sequence[str]
) -> pd.DataFrame:
    """Tabulate the class means of each column of `features`, with Welch's two-sided t-test."""
    table: dict[str, ArrayLike] = {"feature": list(names)}
    # Subtracting the first subject makes a constant feature exactly 0, free of rounding noise.
    shifted, masks = features - features[0], {"positive": labels == 1, "negative": labels == 0}
    for side, mask in masks.items():
        table[f"mean_{side}"] = features[mask].mean(axis=0)
        table[f"sd_{side}"] = shifted[mask].std(axis=0, ddof=1)
    with warnings.catch_warnings(action="ignore"):
        samples = select_independent_rows(masks.values(), groups)
        table["p_value"] = _compute_welch_p_values(*(shifted[rows] for rows in samples))
    return pd.DataFrame(table)


def adjust_fdr(p_values: ArrayLike) -> FloatArray:
    """Compute Benjamini and Hochberg's adjusted p-values. NaN stays NaN, and counts as no test."""
    adjusted = np.array(p_values, dtype=float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    scaled = adjusted[order] * (len(order) / np.arange(1, len(order) + 1))
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


class EdgewiseModel:
    """A linear model of each edge, and the network-based statistic of Zalesky et al. (2010).

    Subjects and permutations are processed in blocks, so memory does not grow with subjects ×
    edges.

    Parameters
    ----------
    edges
        For each subject, a function that returns the edge vector.
    regressors
        Subjects × contrasts of the target.
    nuisance
        Subjects × covariates, which span the intercept.
    """

    def __init__(
        self, edges: Sequence[ArrayReader], regressors: FloatArray, nuisance: FloatArray
    ) -> None:
        edge_count = len(edges[0]())
        self._edges = edges
        self._regressors = regressors
        self._blocks = _split_range(len(edges), MAX_BLOCK_SIZE // edge_count)
        self._nuisance = _drop_zero_columns(_compute_basis(_normalise_columns(nuisance)))
        adjusted_regressors = self._remove_nuisance(_normalise_columns(regressors))
        self._target = _drop_zero_columns(_compute_basis(adjusted_regressors))
        self._design = np.hstack([self._nuisance, self._target])
        self._model_df = self._target.shape[1]
        self._residual_df = len(edges) - self._design.shape[1]

        self._coefficients = np.zeros((self._design.shape[1], edge_count))
        squares = np.zeros(edge_count)
        for rows in self._blocks:
            values = np.array([read() for read in edges[rows]], float)
            self._coefficients += self._design[rows].T @ values
            squares += np.einsum("pe,pe->e", values, values)
        nuisance_count = self._nuisance.shape[1]
        self._target_coefficients = self._coefficients[nuisance_count:]
        self._explained = (self._target_coefficients**2).sum(axis=0)
        # Each edge's residual sum of squares after the nuisance; NaN for a constant edge.
        residual_squares = squares - (self._coefficients[:nuisance_count] ** 2).sum(axis=0)
        self._variation = np.where(residual_squares > 1e-12 * squares, residual_squares, np.nan)

    @property
    def is_testable(self) -> bool:
        """Whether both the target and the residuals have degrees of freedom after the nuisance."""
        return bool(self._model_df > 0 and self._residual_df > 0)

    def compute_statistics(self, groups: IntArray) -> dict[str, FloatArray]:
        """Return each edge's effect, statistic and two-sided p-value.

        The statistic is t for one contrast. For several it is F, and the effect is NaN.
        """
        errors = np.maximum(self._variation - self._explained, 1e-12 * self._variation)
        f_values = self._explained / self._model_df / (errors / self._residual_df)
        f_values /= self._compute_design_effect(groups, errors)
        effective_df = max(1, self._residual_df - (len(groups) - len(np.unique(groups))))
        p_values = fdtrc(self._model_df, effective_df, f_values)
        effect, statistic = np.full_like(f_values, np.nan), f_values
        if self._regressors.shape[1] == 1:
            effect = self._target_coefficients[0] / (self._target[:, 0] @ self._regressors[:, 0])
            statistic = np.copysign(np.sqrt(f_values), effect)
        return {"effect": effect, "statistic": statistic, "p_value": p_values}

    def find_components(self, threshold: float, layout: ConnectivityLayout) -> IntArray:
        """Label the connected components of the edges with p < `threshold`.

        Directions are ignored. The largest has the label 1, and all other edges have 0.
        """
        is_significant = self._explained > self._compute_critical_squares(threshold)
        _, labels = _find_edge_components(is_significant[None], layout)
        _, inverse, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        components = np.zeros(len(is_significant), np.int64)
        components[is_significant] = np.argsort(np.argsort(-sizes, kind="stable"))[inverse] + 1
        return components

    def compute_max_component_sizes(
        self, permutations: IntArray, threshold: float, layout: ConnectivityLayout
    ) -> IntArray:
        """Return the largest component's edge count under each of the subjects' `permutations`.

        The target is permuted after regressing out the nuisance (Smith's procedure in Winkler et
        al. 2014).
        """
        critical_squares = self._compute_critical_squares(threshold)
        rank = self._model_df
        batch_size = MAX_BLOCK_SIZE // (rank * max(len(critical_squares), permutations.shape[1]))
        max_sizes = np.zeros(len(permutations), np.int64)
        for batch in _split_range(len(permutations), batch_size):
            bases = _compute_basis(self._remove_nuisance(self._target[permutations[batch]]))
            columns = bases.mT.reshape(-1, permutations.shape[1]).astype(np.float32)
            products = np.zeros((len(columns), len(critical_squares)), np.float32)
            for rows in self._blocks:
                values = np.array([read() for read in self._edges[rows]], np.float32)
                products += columns[:, rows] @ values
            explained = np.square(products).reshape(len(bases), rank, -1).sum(axis=1)
            graphs, labels = _find_edge_components(explained > critical_squares, layout)
            np.maximum.at(max_sizes[batch], graphs, np.bincount(labels)[labels])
        return max_sizes

    def _remove_nuisance(self, columns: FloatArray) -> FloatArray:
        return columns - self._nuisance @ (self._nuisance.T @ columns)

    def _compute_critical_squares(self, threshold: float) -> FloatArray:
        """Return each edge's explained sum of squares at which p equals `threshold`."""
        unexplained_fraction = betaincinv(self._residual_df / 2, self._model_df / 2, threshold)
        return np.asarray(self._variation * (1 - unexplained_fraction))

    def _compute_design_effect(self, groups: IntArray, errors: FloatArray) -> FloatArray:
        """Compute the variance inflation of a coefficient from residual correlation in `groups`."""
        covariation, design_similarity, pair_count = np.zeros_like(errors), 0.0, 0
        for group in np.flatnonzero(np.bincount(groups) > 1):
            members, total = np.flatnonzero(groups == group), np.zeros_like(errors)
            for row in members.tolist():
                residuals = self._edges[row]() - self._design[row] @ self._coefficients
                covariation += 2 * residuals * total
                total += residuals
            contrasts = self._target[members]
            cross_products = (contrasts.sum(axis=0) ** 2).sum() - (contrasts**2).sum()
            design_similarity += cross_products / self._model_df
            pair_count += len(members) * (len(members) - 1)
        correlation = (covariation / max(pair_count, 1)) / (errors / len(groups))
        return np.asarray(np.maximum(1 + design_similarity * correlation.clip(0, 1), TOLERANCE))


def _split_range(length: int, max_size: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*range(0, length, max(max_size, 1)), length])]


def _normalise_columns(columns: FloatArray) -> FloatArray:
    lengths = np.linalg.norm(columns, axis=0)
    return np.asarray(columns / np.where(lengths > 0, lengths, 1))


def _compute_basis(columns: FloatArray) -> FloatArray:
    """Return orthonormal columns with the same span, padded with zeros. Leading axes broadcast."""
    vectors, lengths, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(vectors * (lengths[..., None, :] > TOLERANCE))


def _drop_zero_columns(columns: FloatArray) -> FloatArray:
    return columns[:, columns.any(axis=0)]


def _find_edge_components(
    graphs: BoolArray, layout: ConnectivityLayout
) -> tuple[IntArray, IntArray]:
    """Return the graph index and component label of each true entry of graphs × edges."""
    graph_indices, edges = np.nonzero(graphs)
    region_count, edge_regions = layout.region_count, layout.edge_regions
    first, second = (graph_indices * region_count + regions[edges] for regions in edge_regions)
    node_count = len(graphs) * region_count
    adjacency = coo_array((np.ones(len(edges), bool), (first, second)), (node_count, node_count))
    return graph_indices, connected_components(adjacency, directed=False)[1][first]
