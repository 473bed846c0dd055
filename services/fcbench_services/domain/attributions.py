"""Attribution of features to edges or regions, and descriptive fits for figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from fcbench_services.domain.arrays import FloatArray, IntArray, fill_missing, find_unique_indices
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.targets import Target, TargetKind, compute_target_contrasts


class Level(StrEnum):
    EDGES = "edges"
    REGIONS = "regions"


@dataclass(frozen=True, eq=False)
class Attribution:
    """The edges or regions behind one split's selected features."""

    level: Level
    sources: IntArray
    """The distinct edges or regions that the selected features come from."""
    weights: FloatArray
    """Each edge's or region's contribution to those features' change with the target."""
    signed: bool = False
    """Whether a weight is negative where the edge's strength falls with the training target."""
    in_networks: bool = False
    """Whether the sources make up a positive and a negative network, which are listed in full."""
    layouts: tuple[ConnectivityLayout, ...] = ()
    """The matrices, one per band, whose concatenated edges are indexed. The harness sets it."""


def align_attributions(attributions: Sequence[Attribution]) -> Sequence[Attribution]:
    """Index all `attributions` by the union of their `layouts`, so that they can be summed."""
    layouts = tuple(dict.fromkeys(layout for part in attributions for layout in part.layouts))
    if all(part.layouts == layouts for part in attributions):
        return attributions
    bounds = list(accumulate((layout.edge_count for layout in layouts), initial=0))
    spans = dict(zip(layouts, starmap(np.arange, pairwise(bounds)), strict=True))

    def reindex_edges(part: Attribution) -> Attribution:
        indices = np.concatenate([spans[layout] for layout in part.layouts])
        weights = np.zeros(bounds[-1])
        weights[indices[: len(part.weights)]] = part.weights
        return replace(part, sources=indices[part.sources], weights=weights, layouts=layouts)

    return list(map(reindex_edges, attributions))


class SelectedColumns(NamedTuple):
    """The columns of a source that reached the predictor."""

    columns: IntArray
    signs: IntArray
    """The sign of each column's network, or empty without positive and negative networks."""


@dataclass(frozen=True, eq=False)
class FeatureSources:
    """The index of the one edge or region behind each feature, or -1 for none."""

    level: Level
    indices: IntArray

    def attribute_features(self, selected: IntArray, difference: FloatArray) -> Attribution:
        """Attribute the `selected` features, given a row of `compute_target_differences`."""
        sources = self.indices[selected]
        has_source = sources >= 0
        squares = np.bincount(sources[has_source], difference[has_source] ** 2)
        return Attribution(self.level, find_unique_indices(sources[has_source]), np.sqrt(squares))

    def apply_network_signs(
        self, attribution: Attribution, selected: SelectedColumns
    ) -> Attribution:
        """Give each source the sign of the network that contains most of its features."""
        sources = self.indices[selected.columns]
        votes = np.bincount(sources[sources >= 0], selected.signs[sources >= 0])
        weights = np.copysign(attribution.weights, votes)
        return replace(attribution, weights=weights, signed=True, in_networks=True)


def compute_target_differences(
    features: FloatArray, rows: IntArray, labels: Target, kind: TargetKind
) -> FloatArray:
    """Compute each feature's change with the target among `rows`, whose mean replaces any NaN."""
    weights = compute_target_contrasts(labels, kind)
    contrasts = np.zeros((len(weights), len(features)))
    contrasts[:, rows] = weights
    differences = contrasts @ features  # As a product, it copies no row.
    if not np.isnan(differences).any():
        return differences
    # Few subjects have missing features, so only their rows are copied.
    is_incomplete = np.isnan(features @ np.ones(features.shape[1]))[rows]
    differences, totals = np.zeros_like(differences), np.zeros(features.shape[1])
    for row, row_weights in zip(rows[~is_incomplete], weights.T[~is_incomplete], strict=True):
        totals += features[row]
        differences += row_weights[:, None] * features[row]
    incomplete = features[rows[is_incomplete]]
    counts = len(rows) - np.isnan(incomplete).sum(axis=0)
    means = (totals + np.nansum(incomplete, axis=0)) / np.maximum(counts, 1)
    return differences + weights[:, is_incomplete] @ fill_missing(incomplete, means)


def combine_attributions(
    attribute_features: Callable[[IntArray, FloatArray], Attribution | None],
    selected: IntArray,
    differences: FloatArray,
    strengths: FeatureSources | None = None,
) -> Attribution | None:
    """Attribute each contrast separately, and return the root mean square of the weights.

    `strengths` are the sources of features that are each one edge's strength. With a single
    contrast, their weights take its sign.
    """
    attributions = [
        result for row in differences if (result := attribute_features(selected, row[selected]))
    ]
    if not attributions:
        return None
    weights = np.sqrt(np.mean([result.weights**2 for result in attributions], axis=0))
    if strengths is None or len(differences) > 1:
        return replace(attributions[0], weights=weights)
    weights[strengths.indices[selected]] *= np.sign(differences[0, selected])
    return replace(attributions[0], weights=weights, signed=True)


class Description(NamedTuple):
    """A method fitted on all subjects, for figures and group statistics. It is never scored."""

    names: list[str]
    features: FloatArray
    """Subjects × `names`."""
    class_means: dict[tuple[str, int], FloatArray]
    """By the array's name and the class's label."""
