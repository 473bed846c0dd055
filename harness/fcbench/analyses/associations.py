"""Descriptive associations with the target, of named features and of Pearson or raw edges.

They are computed on all subjects, and no score depends on them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fcbench.analyses.performance import ResultTables, build_region_columns, get_row_key, make_table
from fcbench.clients.registry import ServiceRegistry
from fcbench.clients.services import fetch_descriptions
from fcbench.cohorts.array_store import ArrayReader, ArrayStore
from fcbench.cohorts.cohort import Cohort, ScanSet
from fcbench.evaluation.evaluation import Evaluation, compute_key
from fcbench.evaluation.evaluator import Evaluator
from fcbench.evaluation.fold_results import FoldStore
from fcbench.executors.executor import Job, run_jobs
from fcbench.splits.nulls import permute_targets
from fcbench.statistics.descriptive import EdgewiseModel, adjust_fdr, compare_class_means
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import ModelSpec, ViewSpec
from fcbench.study.pipeline import get_numerical_versions
from fcbench.study.settings import EdgeTestSettings
from fcbench_services.domain.arrays import FloatArray, IntArray, compute_observed_mean, fill_missing
from fcbench_services.domain.attributions import Description, Level
from fcbench_services.domain.people import Kind, Person, Run, find_constant_regions
from fcbench_services.domain.splits import Covariates
from fcbench_services.domain.stages import Stages, Trait
from fcbench_services.domain.targets import compute_target_contrasts

MAX_CORRELATION = 1 - 1e-7


class EdgeTest(NamedTuple):
    """The settings as part of a stored key. Its `repr` is hashed, so its names must not change."""

    permutations: int
    threshold: float


def get_describable_views(spec: ModelSpec, stages: Stages) -> list[ViewSpec]:
    """Return each atlas's first view that has named features, without its steps."""
    by_atlas: dict[str, ViewSpec] = {}
    for _, view in spec.views:
        if Trait.DESCRIBES in stages[view.features.name].traits:
            by_atlas.setdefault(view.atlas, view._replace(steps=()))
    return list(by_atlas.values())


def _compute_description_key(evaluation: Evaluation, view: ViewSpec) -> str:
    """Compute the store key, with the tokens of every configuration that shares `view`."""
    configurations = (c for c in evaluation.configurations if view[:2] in (v[:2] for v in c.views))
    tokens = sorted({token for configuration in configurations for token in configuration.tokens})
    return compute_key(evaluation.cohort.imaging_digest, view, get_numerical_versions(), tokens)


def store_descriptions(
    evaluator: Evaluator, evaluation: Evaluation, views: Iterable[ViewSpec]
) -> str:
    """Compute and store the missing descriptions of `views`. Return the first error, or ""."""
    cohort, by_call = evaluation.cohort, defaultdict(list)
    for view in dict.fromkeys(views):
        if _compute_description_key(evaluation, view) not in evaluator.store:
            by_call[view.atlas, view.connectivity].append(view)

    def create_job(call_views: list[ViewSpec]) -> Job:
        atlas, estimator = call_views[0].atlas, call_views[0].stages[0]
        scans = evaluator.connectivity.attach_matrices(cohort.scans[atlas], [estimator])
        return Job(_describe_views, [(call_views, cohort.covariates, cohort.target)], [scans])

    jobs, error = ((call_views, create_job(call_views)) for call_views in by_call.values()), ""
    # One at a time, since each holds a cohort's connectivity in memory.
    for call_views, _, result in run_jobs(evaluator.executor, jobs, 1):
        error = error or result.error
        for view, description in zip(call_views, chain(*result.outputs), strict=False):
            evaluator.store.put_description(_compute_description_key(evaluation, view), description)
    return error


def build_group_tables(
    store: FoldStore, main: Evaluation, configuration: Configuration, views: Iterable[ViewSpec]
) -> ResultTables:
    """Build the tables of class differences. With several atlases, a name ends in its atlas."""
    cohort, differences, arrays = main.cohort, [], []
    for view in views:
        names, features, class_means = store.get_description(_compute_description_key(main, view))
        suffix = f" on {view.atlas}" if len(configuration.spec.list_atlases()) > 1 else ""
        names = [name + suffix for name in names]
        differences.append(compare_class_means(features, cohort.target, cohort.groups, names))
        arrays += [
            (name + suffix, label, list(mean.shape), mean.ravel())
            for (name, label), mean in class_means.items()
        ]
    tables = {
        "groups": pd.concat(differences, ignore_index=True),
        "descriptives": pd.DataFrame(arrays, columns=["name", "label", "shape", "values"]),
    }
    key = get_row_key(main, configuration)
    return {name: make_table(key, table) for name, table in tables.items() if len(table)}


def _describe_views(
    services: ServiceRegistry,
    calls: Iterable[tuple[list[ViewSpec], Covariates, IntArray]],
    scans: ScanSet,
) -> Iterator[list[Description]]:
    """Describe each call's views, which share one connectivity estimate."""
    for views, covariates, labels in calls:
        estimator, methods = views[0].stages[0], [view.features for view in views]
        yield fetch_descriptions(services, scans, covariates, estimator, methods, labels)


class EdgeCache:
    """Computes each subject's edges once, for all outcomes of a dataset."""

    def __init__(self, directory: Path | None) -> None:
        self.array_store = ArrayStore(directory)
        self._readers: dict[Person, ArrayReader] = {}

    def get_reader(self, subject: Person) -> ArrayReader:
        if subject not in self._readers:
            self._readers[subject] = self.array_store.put(_compute_edges(subject))
        return self._readers[subject]


def build_edge_test_table(
    cohort: Cohort,
    atlas: str,
    settings: EdgeTestSettings,
    seed: int,
    store: FoldStore,
    cache: EdgeCache,
) -> pd.DataFrame:
    """Build a row per edge, or no rows if the confounds and sites determine the target."""
    settings_key = EdgeTest(**settings.model_dump())
    key = compute_key(cohort.imaging_digest, cohort.groups.tolist(), atlas, settings_key, seed)
    if key not in store:
        store.put_arrays(key, _run_edge_tests(cohort.select_atlas(atlas), settings, seed, cache))
    if not (arrays := store.get_arrays(key)):
        return pd.DataFrame()
    scans = cohort.scans[atlas]
    region_columns = build_region_columns(
        np.arange(len(arrays["n"])), Level.EDGES, scans.regions.names, [scans.subjects[0].layout]
    )
    table = pd.DataFrame({"dataset": cohort.name, "atlas": atlas, **region_columns, **arrays})
    return table.assign(component=table["component"].astype("Int64").replace(0, None))


def _run_edge_tests(
    cohort: Cohort, settings: EdgeTestSettings, seed: int, cache: EdgeCache
) -> dict[str, np.ndarray]:
    incomplete_rows = np.flatnonzero(np.isnan(cohort.covariates.confounds).any(axis=1))
    cohort = cohort.exclude_subjects(
        dict.fromkeys(incomplete_rows.tolist(), "a confound is missing")
    )
    if cohort.task.describe_missing_targets(cohort.target):
        return {}
    contrasts = compute_target_contrasts(cohort.target, cohort.task.target_type.kind)
    # At this scale, a regressor's coefficient is its contrast, with the nuisance held constant.
    regressors = contrasts.T / (contrasts**2).sum(axis=1)
    confounds, sites = cohort.covariates.confounds, cohort.covariates.sites
    nuisance = np.hstack([sites[:, None] == np.arange(sites.max() + 1), confounds - confounds[0]])
    model = EdgewiseModel(_store_edges(cohort, cache), regressors, nuisance)
    if not model.is_testable:
        return {}
    statistics, layout = model.compute_statistics(cohort.groups), cohort.subjects[0].layout
    components = model.find_components(settings.threshold, layout)
    p_values = np.full(components.max() + 1, np.nan)
    if components.any():
        index_cohort = replace(cohort, target=np.arange(len(cohort), dtype=np.int32))
        permutations = permute_targets(index_cohort, [], settings.permutations, seed)
        max_sizes = model.compute_max_component_sizes(permutations, settings.threshold, layout)
        exceedance_counts = (max_sizes[:, None] >= np.bincount(components)[1:]).sum(axis=0)
        p_values[1:] = (1 + exceedance_counts) / (1 + len(max_sizes))
    return statistics | {
        "n": np.full(len(components), len(cohort)),
        "p_fdr": adjust_fdr(statistics["p_value"]),
        "component": components,
        "p_nbs": p_values[components],
    }


def _store_edges(cohort: Cohort, cache: EdgeCache) -> list[ArrayReader]:
    """Store each subject's edges. Those of a constant region take the site's mean."""
    readers, sites = list(map(cache.get_reader, cohort.subjects)), cohort.covariates.sites
    incomplete_rows = [row for row, read in enumerate(readers) if np.isnan(read()).any()]
    # An edge that a whole site lacks is constant there, which the site's regressor absorbs.
    site_means = {
        site: compute_observed_mean(
            (readers[r]() for r in np.flatnonzero(sites == site)), default=0
        )
        for site in set(sites[incomplete_rows])
    }
    for row in incomplete_rows:
        readers[row] = cache.array_store.put(fill_missing(readers[row](), site_means[sites[row]]))
    return readers


def _compute_edges(subject: Person) -> FloatArray:
    """Average Fisher's z, or raw edges, over runs. An edge that no run measures is NaN.

    For a change, subtract the baseline's average from the follow-up's.
    """

    def transform_run(run: Run) -> FloatArray:
        with np.errstate(invalid="ignore"):
            is_series = subject.kind is Kind.SERIES
            matrix = np.corrcoef(run.values[run.valid].T) if is_series else run.values
        edges = subject.layout.extract_edges(np.asarray(matrix))
        if subject.kind is not Kind.RAW_MATRIX:
            edges = np.arctanh(edges.clip(-MAX_CORRELATION, MAX_CORRELATION))
        return subject.layout.mask_edges(edges, find_constant_regions(run, subject.kind))

    *baseline, edges = (
        compute_observed_mean(map(transform_run, session.runs))
        for session in subject.split_sessions()
    )
    return np.asarray(edges - sum(baseline), np.float32)
