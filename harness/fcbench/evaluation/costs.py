"""Estimating the time and memory of a batch from the services' cost models."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fcbench.clients.registry import ServiceRegistry
from fcbench.cohorts.cohort import Cohort
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.features import build_source
from fcbench.evaluation.shards import ConnectivityKey
from fcbench.evaluation.view_plans import Route, plan_view
from fcbench.progress import Work
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import ViewSpec
from fcbench.study.study import Study
from fcbench_services.domain.costs import LARGE_ARRAY_BYTES, Shape
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import StageSpec, Trait
from fcbench_services.domain.windows import compute_window_mask

SECONDS_PER_BYTE = 2.5e-9
"""The time of both processes to transfer an array between the driver and a service."""
SECONDS_PER_SPLIT = 2e-3
SECONDS_PER_SUBJECT = 3e-4
REPORT_SECONDS = 1.7
SCREENING_SECONDS_PER_SCAN = 2e-3
TYPICAL_SECONDS_PER_SCAN_AND_SPLIT = 1e-3
IDLE_SERVER_BYTES = 250e6
DEVICE_BYTES = 1.5e9
"""The RAM that PyTorch and CUDA add to a server."""
NONIMAGING_FEATURE_COUNT = 10
"""The assumed width of a table that is computed from no scan."""


@dataclass(frozen=True)
class CostEstimate:
    invariant_seconds: float
    """For the tables that serve every split, which the workers compute in parallel."""
    connectivity_seconds: Mapping[ConnectivityKey, float]
    """For each static connectivity, which the workers compute in parallel before the tables."""
    prepare_seconds: float
    """For the Prepare phase, which each job repeats."""
    split_seconds: float
    worker_bytes: float
    driver_bytes: float

    def estimate_memory_bytes(self, worker_count: int) -> float:
        return worker_count * self.worker_bytes + self.driver_bytes


def guess_study_seconds(study: Study, worker_count: int, file_count: int) -> float:
    """Guess the nominal time that `study` needs after reading its files, from their number."""
    split_count = study.cv.folds * (study.cv.repeats if study.cv.scheme == "kfold" else 1)
    method_seconds = TYPICAL_SECONDS_PER_SCAN_AND_SPLIT * split_count * len(study.methods)
    return (
        file_count * (SCREENING_SECONDS_PER_SCAN + method_seconds / worker_count) + REPORT_SECONDS
    )


def estimate_cost(
    evaluation: Evaluation,
    configurations: Sequence[Configuration],
    routes: Mapping[ViewSpec, Route],
    services: ServiceRegistry,
    target_count: int,
) -> CostEstimate:
    """Estimate the cost of scoring `configurations` together, counting shared work once.

    `target_count` is the number of outcomes and permutations that are scored on each split.
    """
    split, inner_folds = evaluation.splits[0].split, evaluation.splits[0].inner_folds
    start_costs = partial(_CostAccumulator, evaluation.cohort, routes, services, target_count)
    outer = start_costs(len(split.train), len(split.rows))
    outer.add_configurations(configurations)
    split_seconds = sum(outer.per_split.values())
    if nested_configurations := [c for c in configurations if c.spec.has_inner_folds]:
        inner = start_costs(len(inner_folds[0].train), len(split.train), is_inner=True)
        inner.add_configurations(nested_configurations)
        split_seconds += len(inner_folds) * sum(inner.per_split.values())
    device_bytes = DEVICE_BYTES * any(c.device != "cpu" for c in configurations)
    return CostEstimate(
        invariant_seconds=sum(outer.invariant.values()),
        connectivity_seconds=outer.connectivity,
        prepare_seconds=sum(outer.per_call.values()),
        split_seconds=split_seconds,
        worker_bytes=IDLE_SERVER_BYTES + device_bytes + sum(outer.memory.values()),
        driver_bytes=sum(outer.tables.values()),
    )


def estimate_extraction_cost(
    cohort: Cohort, views: Sequence[ViewSpec], services: ServiceRegistry, scan_count: int
) -> tuple[list[Work], Work, float]:
    """Estimate the static connectivity, other work and bytes of `views`, for `scan_count` scans."""
    routes = {
        view._replace(steps=()): Route(build_source(view, services.stages), ()) for view in views
    }
    costs = _CostAccumulator(cohort, routes, services, 1, scan_count, scan_count)
    for view in routes:
        costs.add_view(view)
    connectivity = [
        build_connectivity_work(key.estimator, seconds / scan_count, scan_count)
        for key, seconds in costs.connectivity.items()
    ]
    seconds = sum(sum(part.values()) for part in (costs.invariant, costs.per_call, costs.per_split))
    names = {spec.name for view in routes for spec in view.stages}
    names -= {key.estimator.name for key in costs.connectivity}
    memory_bytes = IDLE_SERVER_BYTES + sum(costs.memory.values()) + sum(costs.tables.values())
    return connectivity, Work("extraction", frozenset(names), seconds), memory_bytes


def build_connectivity_work(estimator: StageSpec, scan_seconds: float, scan_count: int) -> Work:
    return Work("connectivity", frozenset([estimator.name]), scan_seconds, scan_count)


class _CostAccumulator:
    """The costs of an outer split or inner fold, keyed by work so that shared work counts once."""

    def __init__(
        self,
        cohort: Cohort,
        routes: Mapping[ViewSpec, Route],
        services: ServiceRegistry,
        permutation_count: int,
        train_count: int,
        subject_count: int,
        is_inner: bool = False,
    ) -> None:
        self._is_inner = is_inner
        self._cohort = cohort
        self._samples = {
            atlas: scans.subjects[:: max(1, len(cohort) // 50)]
            for atlas, scans in cohort.scans.items()
        }
        self._routes = routes
        self._services = services
        self._permutation_count = permutation_count
        self._shapes = {
            atlas: Shape(
                people=subject_count,
                train=train_count,
                regions=len(cohort.scans[atlas].regions.names),
                frames=round(np.mean([sum(len(run.valid) for run in s.runs) for s in sample])),
            )
            for atlas, sample in self._samples.items()
        }
        self._shapes.setdefault("", next(iter(self._shapes.values())))  # For views without scans.
        self._window_counts: dict[ConnectivityKey, int] = {}
        self.invariant: dict[Hashable, float] = {}
        self.connectivity: dict[ConnectivityKey, float] = {}
        self.per_call: dict[Hashable, float] = {}
        self.per_split: dict[Hashable, float] = {"messages": SECONDS_PER_SPLIT}
        self.memory: dict[Hashable, float] = {}
        self.tables: dict[Hashable, float] = {}

    def add_configurations(self, configurations: Sequence[Configuration]) -> None:
        views = dict.fromkeys(view for c in configurations for view in c.views)
        # The stages that cost nothing here, because the outer split runs them.
        shared_counts = {
            view: len(plan_view(view, self._services.stages).shared)
            for view in views
            if self._is_inner and view.connectivity
        }
        widths = {view: self.add_view(view, shared_counts.get(view, 0)) for view in views}
        fit_count = self._permutation_count * math.prod(self._cohort.task.target_type.score_shape)
        for candidate in (candidate for c in configurations for candidate in c.spec.all_candidates):
            inputs = tuple(view for _, view in candidate.views)
            shape = replace(self._shapes[inputs[0].atlas], features=sum(widths[v] for v in inputs))
            cost = self._services.estimate_cost(candidate.predictor, shape)
            # Inner folds take their Gram matrix from the outer split's.
            is_shared = all(shared_counts.get(view, 0) > len(view.steps) for view in inputs)
            self.per_split[inputs] = 0 if is_shared else cost.fit_seconds
            self.per_split[inputs, candidate.predictor] = fit_count * cost.apply_seconds
            self.memory[inputs] = cost.memory_bytes

    def add_view(self, view: ViewSpec, shared_count: int = 0) -> int:
        """Add the costs of `view`, and return its feature count."""
        source = self._routes[view].source
        if source.connectivity is None:
            return NONIMAGING_FEATURE_COUNT
        prepare_costs = self.invariant if source.is_split_invariant else self.per_call
        key = ConnectivityKey(view.atlas, source.connectivity)
        shape = self._add_connectivity(key, prepare_costs)
        repeat_count = 1
        for position, spec in enumerate(view.stages[1:], start=1):
            network = self._cohort.scans[view.atlas].regions.networks.get(str(spec.get("network")))
            cost = self._services.estimate_cost(
                spec, shape if network is None else replace(shape, regions=len(network))
            )
            shape = replace(shape, features=cost.features or shape.features or shape.edges)
            prefix = view.atlas, view.stages[:position]
            table_bytes = 8 * shape.people * shape.features
            if Trait.READS_LABELS in self._services.stages[spec.name].traits:
                repeat_count = self._permutation_count
            is_invariant = source.is_split_invariant and position <= len(source.chain)
            split_costs = self.invariant if is_invariant else self.per_split
            if position <= shared_count:
                split_costs = {}
            prepare_costs[prefix, cost.prepare_key, "prepare"] = cost.prepare_seconds
            split_costs[prefix, cost.fit_key, "fit"] = repeat_count * cost.fit_seconds
            split_costs[prefix, spec, "apply"] = repeat_count * cost.apply_seconds
            self.memory[prefix, cost.fit_key, "fit"] = 0 if is_invariant else cost.memory_bytes
            self.memory[prefix, spec, "table"] = table_bytes
            if position == len(source.chain):
                if is_invariant or self._is_inner:  # An outer split's table stays in its server.
                    split_costs[source] = 2 * repeat_count * table_bytes * SECONDS_PER_BYTE
                # The service copies a table's rows for each split, and retains only small copies.
                is_dropped = source.is_split_invariant and table_bytes >= LARGE_ARRAY_BYTES
                self.memory["rows" if is_dropped else source] = repeat_count * table_bytes
                self.tables[source] = repeat_count * table_bytes
        return shape.features

    def _add_connectivity(
        self, connectivity: ConnectivityKey, prepare_costs: dict[Hashable, float]
    ) -> Shape:
        """Add the costs of `connectivity`, and return the shape of its output."""
        estimator, shape = connectivity.estimator, self._shapes[connectivity.atlas]
        info = self._services.stages[estimator.name]
        layout = info.get_output_layout(self._samples[connectivity.atlas][0])
        shape = replace(shape, directed=layout.directed, bands=len(layout.bands))
        value_count = math.prod(layout.matrix_shape)
        if info.gives is Kind.SEQUENCE:
            shape = replace(shape, windows=self._count_windows(connectivity))
            value_count = shape.windows * shape.edges
        cost = self._services.estimate_cost(estimator, shape)
        transfer_bytes = 8 * shape.people * (shape.frames * shape.regions + value_count)
        transfer_seconds = transfer_bytes * SECONDS_PER_BYTE
        if info.gives in (Kind.SERIES, Kind.SEQUENCE):
            prepare_costs[connectivity] = cost.prepare_seconds + transfer_seconds
        else:
            self.connectivity[connectivity] = cost.prepare_seconds + transfer_seconds
        prepare_costs[connectivity, "sent"] = shape.people * (
            SECONDS_PER_SUBJECT + 8 * value_count * SECONDS_PER_BYTE
        )
        self.memory[connectivity] = cost.memory_bytes
        return shape

    def _count_windows(self, connectivity: ConnectivityKey) -> int:
        """Return the mean number of windows per subject, over all runs."""
        if connectivity not in self._window_counts:
            sample = self._samples[connectivity.atlas]
            runs = ((run, subject.tr) for subject in sample for run in subject.runs)
            total = sum(
                len(compute_window_mask(connectivity.estimator, run.valid, tr)) for run, tr in runs
            )
            self._window_counts[connectivity] = round(total / len(sample))
        return self._window_counts[connectivity]
