"""The estimate of a study's time and memory, before it runs."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import StrEnum
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcbench.analyses import controls
from fcbench.analyses.associations import get_describable_views
from fcbench.analyses.criteria import QcFc, group_by_features, list_criteria
from fcbench.cohorts.array_store import MAX_MEMORY_BYTES
from fcbench.evaluation.batches import Batch
from fcbench.evaluation.costs import REPORT_SECONDS, estimate_extraction_cost
from fcbench.evaluation.evaluation import Evaluation, OuterSplit
from fcbench.evaluation.evaluator import list_queued_work
from fcbench.progress import Work, compute_makespan
from fcbench.session import Session
from fcbench.study.model_spec import ModelSpec

# All durations here are nominal: they hold where `measure_slowdown` returns 1.
CALIBRATION_SECONDS = 8e-4
SECONDS_PER_CONFIGURATION = 0.03
"""For its tables, its part of the report and its MLflow run, whatever the worker count."""
SECONDS_PER_EDGE_TEST_VALUE = 1e-10
"""For each subject, edge and permutation."""
IDLE_DRIVER_BYTES = 600e6
"""This includes the process that writes to MLflow."""


class Analysis(StrEnum):
    """The parts of a run that follow loading."""

    CROSS_VALIDATION = "cross-validation"
    DESCRIPTION = "group differences"
    LEARNING_CURVES = "learning curves"
    PERMUTATIONS = "permutations"
    SURROGATES = "surrogates"
    CRITERIA = "reliability and QC-FC"
    AUDIT = "auditing"
    REPORT = "report"


class AnalysisCost(NamedTuple):
    dataset: str
    analysis: str
    methods: list[str]
    configuration_count: int
    fit_count: int
    work: Sequence[Work]

    @property
    def seconds(self) -> float:
        """The CPU time on this machine."""
        return measure_slowdown() * compute_makespan(self.work, 1)


class CostEstimate(NamedTuple):
    analyses: list[AnalysisCost]
    work: dict[str, list[Work]]
    """By analysis, for all datasets."""
    worker_count: int
    memory_bytes: float

    @property
    def seconds(self) -> float:
        """The time from the end of loading to the end of the run, if this machine is idle."""
        makespans = (compute_makespan(work, self.worker_count) for work in self.work.values())
        return measure_slowdown() * sum(makespans)


@cache
def measure_slowdown() -> float:
    """Return the ratio of this machine's CPU time to the nominal time, from a benchmark of 10 ms.

    Its matrices are too small for BLAS to use several threads.
    """
    values = np.random.default_rng(0).normal(size=(64, 64))
    durations = []
    for _ in range(10):
        start_time = time.thread_time()
        np.linalg.eigh(values)
        for _ in range(20):
            np.cumsum(values @ values)
        durations.append(time.thread_time() - start_time)
    return min(durations) / CALIBRATION_SECONDS or 1  # The clock may be too coarse.


def estimate_cost(
    session: Session, store_file: Path | str = ":memory:", *, with_audit: bool = False
) -> CostEstimate:
    """Estimate the cost of the results that the store lacks.

    Raise `InputError` if the study would not fit in memory.
    """
    # A dataset's outcomes share their scans and their batches.
    by_dataset = defaultdict(list)
    for plan in session.plans:
        by_dataset[plan.evaluation.cohort.dataset_name].append(plan.evaluation)
    with session.open_evaluator(store_file) as evaluator:
        pending = [
            (analysis, missing, multiplier)
            for mains in by_dataset.values()
            for analysis, evaluations, multiplier in _list_analyses(session, mains, with_audit)
            if (missing := evaluator.plan_batches(evaluations))
        ]
        batches = [batch for _, missing, _ in pending for batch in missing]
        worker_count = (
            evaluator.compute_worker_limit(batches) or session.executor.planned_worker_count
        )
    visited: set[Hashable] = set()
    costs = [_estimate_analysis_cost(*analysis, worker_count, visited) for analysis in pending]
    work: dict[str, list[Work]] = defaultdict(list)
    for cost in costs:
        work[cost.analysis] += cost.work
    for cost in chain(*(_estimate_criteria(session, mains[0]) for mains in by_dataset.values())):
        costs.append(cost)
        work[Analysis.CRITERIA] += cost.work
    evaluations = [plan.evaluation for plan in session.plans]
    description_seconds = sum(_estimate_description_seconds(session, batch) for batch in batches)
    description_seconds += sum(_estimate_edge_test_seconds(session, e) for e in evaluations)
    configuration_count = sum(len(evaluation.configurations) for evaluation in evaluations)
    report_seconds = REPORT_SECONDS + SECONDS_PER_CONFIGURATION * configuration_count
    work[Analysis.DESCRIPTION] = [Work("description", frozenset(), description_seconds)]
    work[Analysis.REPORT] = [Work("report", frozenset(), report_seconds)]

    scan_sets = (scans for main, *_ in by_dataset.values() for scans in main.cohort.scans.values())
    data_bytes = sum(min(scans.nbytes, MAX_MEMORY_BYTES) for scans in scan_sets)
    max_batch_bytes = max(
        (batch.cost.estimate_memory_bytes(worker_count) for batch in batches), default=0
    )
    return CostEstimate(costs, work, worker_count, IDLE_DRIVER_BYTES + data_bytes + max_batch_bytes)


def _estimate_criteria(session: Session, main: Evaluation) -> Iterator[AnalysisCost]:
    """Estimate reliability and QC-FC for each configuration's first candidate, even if stored."""
    cohort = main.cohort
    for criterion in list_criteria(cohort, session.study.reliability):
        candidates = {configuration: configuration.spec for configuration in main.configurations}
        groups = [g for g in group_by_features(candidates, session.stages) if not g.reason]
        services = session.driver.get_services()
        scan_count = criterion.scans_per_subject * len(cohort)
        connectivity: set[Work] = set()
        extractions = []
        for group in groups:
            work, extraction, _ = estimate_extraction_cost(
                cohort, group.views, services, scan_count
            )
            if not isinstance(criterion, QcFc):  # It reuses the cached connectivity.
                connectivity.update(work)
            extractions.append(extraction)
        if methods := [c.method for group in groups for c in group.configurations]:
            names, work = list(dict.fromkeys(methods)), [*connectivity, *extractions]
            yield AnalysisCost(cohort.dataset_name, criterion.title, names, len(methods), 0, work)


def _estimate_edge_test_seconds(session: Session, main: Evaluation) -> float:
    edge_count = sum(len(scans.regions.names) ** 2 / 2 for scans in main.cohort.atlases.values())
    value_count = len(main.cohort) * edge_count * session.study.edge_test.permutations
    return SECONDS_PER_EDGE_TEST_VALUE * value_count


def _estimate_description_seconds(session: Session, batch: Batch) -> float:
    """Estimate the time to describe named features, as one more fit on one worker."""
    is_described = any(
        e.with_attributions and "groups" in e.cohort.task.figures for e in batch.evaluations
    )
    views = (get_describable_views(c.spec, session.stages) for c in batch.configurations)
    seconds = batch.cost.prepare_seconds + batch.cost.split_seconds
    return seconds if is_described and any(views) else 0


def _list_analyses(
    session: Session, mains: list[Evaluation], with_audit: bool
) -> Iterator[tuple[Analysis, list[Evaluation], int]]:
    """Yield each analysis, its evaluations, and the factor on their cost."""
    study, stages = session.study, session.stages
    yield Analysis.CROSS_VALIDATION, mains, 1
    curves = map(controls.build_learning_evaluations, mains)
    yield Analysis.LEARNING_CURVES, list(chain(*curves)), 1
    permuted = (controls.build_permutation_evaluations(m, study.permutations) for m in mains)
    yield Analysis.PERMUTATIONS, list(chain(*permuted)), 1
    first_surrogates = (
        controls.generate_surrogate_evaluations(main, min(study.surrogates, 1), stages)
        for main in mains
    )
    yield Analysis.SURROGATES, list(chain(*first_surrogates)), study.surrogates
    if with_audit:
        yield Analysis.AUDIT, list(chain(*map(controls.build_leaky_evaluations, mains))), 1


def _estimate_analysis_cost(
    analysis: Analysis,
    batches: Sequence[Batch],
    multiplier: int,
    worker_count: int,
    visited: set[Hashable],
) -> AnalysisCost:
    experiments = [experiment for batch in batches for experiment in batch.experiments]
    configurations = {(e.cohort.name, c.method, c.params): c for e, c in experiments}.values()
    fit_count = sum(
        len(evaluation.targets) * _count_fits(configuration.spec, evaluation.splits[index])
        for batch in batches
        for (evaluation, configuration), indices in batch.pending_splits.items()
        for index in indices
    )
    work = [
        item._replace(quantity=multiplier * item.quantity)
        for item in list_queued_work(batches, worker_count, visited)
    ]
    methods = list(dict.fromkeys(configuration.method for configuration in configurations))
    dataset = batches[0].evaluations[0].cohort.dataset_name
    return AnalysisCost(
        dataset, analysis, methods, len(configurations), multiplier * fit_count, work
    )


def _count_fits(spec: ModelSpec, outer: OuterSplit) -> int:
    nested_fit_count = 1 + len(outer.inner_folds)
    fits_per_candidate = nested_fit_count if spec.has_inner_folds else 1
    member_count = sum(len(member.candidates) for member in spec.members)
    return len(spec.candidates) * fits_per_candidate + member_count * nested_fit_count
