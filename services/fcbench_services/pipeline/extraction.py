"""The state of one call to the features service: a prepared cohort, and chains to run on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.attributions import (
    Attribution,
    Description,
    FeatureSources,
    combine_attributions,
    compute_target_differences,
)
from fcbench_services.domain.diagnostics import STAGE_ERRORS, StageTiming, WorkOutcome
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.people import Person
from fcbench_services.domain.splits import Split
from fcbench_services.domain.stages import Chain, StageSpec, Trait
from fcbench_services.features.method import FeatureMethod, Prepared
from fcbench_services.features.prepared import PreparedChanges
from fcbench_services.pipeline.runner import CohortProcessor, FeatureTable, SplitRunner, get_element
from fcbench_services.stage import Phase
from fcbench_services.steps.base import Step


@dataclass
class _Preparation:
    """The Prepare phase of one feature method, which runs on each subject as it arrives."""

    method: FeatureMethod[Any]
    timing: StageTiming
    _subjects: list[Any] = field(default_factory=list)
    _error: BaseException | None = None
    _cohort: Prepared[Any] | None = None

    def add_subject(self, subject: Person) -> None:
        if self._error:
            return
        try:
            if not subject.kind.is_usable_as(self.method.takes):
                name = self.method.info.name
                raise ValueError(f"{name} takes a {self.method.takes}; got a {subject.kind}")
            with self.timing.measure():
                self._subjects.append(self.method.prepare_subject(subject))
        except STAGE_ERRORS as error:  # Only the chains that use this preparation fail.
            self._error, self._subjects = error, []

    def get_cohort(self) -> Prepared[Any]:
        """Return the prepared subjects, or raise the error that preparing one of them raised."""
        if self._error:
            raise self._error
        if self._cohort is None:
            self._cohort = Prepared.from_subjects(self._subjects)
        return self._cohort


@dataclass(eq=False)
class FeatureExtractor(CohortProcessor):
    """Runs chains, each a feature method followed by steps, on the splits of one cohort.

    Add all chains first, then all subjects, and then extract any number of splits.
    """

    def __post_init__(self) -> None:
        self._chains: list[Chain] = []
        self._preparations: dict[StageSpec, _Preparation] = {}
        self._layouts: list[ConnectivityLayout] = []

    def add_chain(self, chain: Chain) -> None:
        if self._layouts or not chain:
            raise ValueError("expected chains of at least one stage, before any subject")
        method = self.registry.validate_spec(chain[0], FeatureMethod)
        steps = (self.registry.validate_spec(step, Step) for step in chain[1:])
        self._chains.append((method, *steps))
        spec = self.registry.restrict_to_phase(Phase.PREPARE, method)
        preparation = _Preparation(self.registry.build(spec), StageTiming(spec.name, once=True))
        self._preparations.setdefault(spec, preparation)

    def add_subject(self, subject: Person) -> None:
        self._layouts.append(layout := subject.layout)
        if len(self._layouts) > self.n_subjects:
            raise ValueError(f"expected {self.n_subjects} subjects; got more")
        if layout != self._layouts[0]:
            raise ValueError(f"expected {self._layouts[0]} for all subjects; got {layout}")
        for preparation in self._preparations.values():
            self.check_cancelled()
            preparation.add_subject(subject)

    def extract_split(
        self, split: Split, chain_indices: Sequence[int], outcomes: dict[int, WorkOutcome]
    ) -> Iterator[tuple[int, int | None, FloatArray]]:
        """Yield (chain index, permutation index, features), and fill in `outcomes` by chain index.

        A chain that does not read the target yields one table, with a permutation index of None.
        """
        runner = self._start_split(split)
        pending = {index: get_element(self._chains, index, "chains") for index in chain_indices}
        for chain in pending.values():
            self._check_target_supported(chain, split)
        for permutation_index in range(len(split.train_labels)):
            runner.select_permutation(permutation_index)
            for index, chain in list(pending.items()):
                try:
                    table = self._apply_chain(runner, chain)
                except STAGE_ERRORS as error:
                    # A preparation stores its error, whose traceback would keep this call alive.
                    outcomes[index] = WorkOutcome.from_error(error.with_traceback(None))
                    del pending[index]
                    continue
                outcomes[index] = WorkOutcome(table.key.timings)
                if table.key.depends_on_target:
                    yield index, permutation_index, table.values
                else:
                    yield index, None, table.values
                    del pending[index]

    def get_feature_sources(self, chain_index: int) -> FeatureSources | None:
        """Return the edge or region behind each feature of a chain's method, on the last split."""
        runner, chain = self._get_last_runner(), get_element(self._chains, chain_index, "chains")
        method: FeatureMethod[Any] = self._apply_method(runner, chain).stages[0]
        return method.get_feature_sources(self._get_preparation(chain).get_cohort().sessions)

    def attribute_features(self, chain_index: int, columns: IntArray) -> Attribution | None:
        """Attribute `columns` of a chain's output on the last split to edges or regions."""
        runner, chain = self._get_last_runner(), get_element(self._chains, chain_index, "chains")
        extracted, table = self._apply_method(runner, chain), self._apply_chain(runner, chain)
        if not ((columns >= 0) & (columns < table.values.shape[1])).all():
            raise ValueError(f"expected columns from 0 to {table.values.shape[1] - 1}; got others")
        split, target = runner.split, runner.train_target
        rows, kind = np.arange(len(split.train)), split.target_type.kind
        differences = compute_target_differences(extracted.values, rows, target, kind)
        method: FeatureMethod[Any] = extracted.stages[0]
        train = self._get_preparation(chain).get_cohort().take(split.train).sessions
        has_strengths = Trait.EDGE_STRENGTHS in method.info.traits
        return combine_attributions(
            partial(method.attribute_features, train),
            table.get_source_columns(columns),
            differences,
            method.get_feature_sources(train) if has_strengths else None,
        )

    def describe_methods(self, labels: IntArray) -> Iterator[Description]:
        """Fit each chain's method on all subjects, and yield its features and class means."""
        runner = self._start_split(Split(np.arange(len(labels)), np.arange(0), labels[None]))
        for chain in self._chains:
            table = self._apply_method(runner, chain)
            method: FeatureMethod[Any] = table.stages[0]
            cohort = self._get_preparation(chain).get_cohort()
            # The means describe scans, so a cohort of changes has none.
            class_labels = () if isinstance(cohort, PreparedChanges) else (0, 1)
            classes = (cohort.take(np.flatnonzero(labels == label)) for label in class_labels)
            with StageTiming("describe").measure():
                means = {
                    (name, label): mean
                    for label, subjects in enumerate(classes)
                    for name, mean in method.describe(subjects).items()
                }
            yield Description(list(method.feature_names()), table.values, means)

    def _get_preparation(self, chain: Chain) -> _Preparation:
        return self._preparations[self.registry.restrict_to_phase(Phase.PREPARE, chain[0])]

    def _start_split(self, split: Split) -> SplitRunner:
        if len(self._layouts) != self.n_subjects:
            raise ValueError(f"expected {self.n_subjects} subjects; got {len(self._layouts)}")
        return super()._start_split(split)

    def _get_last_runner(self) -> SplitRunner:
        if (runner := self._last_runner) is None:
            raise ValueError("expected `work` before `origins` or `trace`; got no work")
        runner.select_permutation(0)
        return runner

    def _apply_method(self, runner: SplitRunner, chain: Chain) -> FeatureTable:
        preparation = self._get_preparation(chain)
        cohort = preparation.get_cohort()
        return runner.apply_feature_method(chain[0], cohort, (preparation.timing,))

    def _apply_chain(self, runner: SplitRunner, chain: Chain) -> FeatureTable:
        """Return the chain's output, whose `stages` are the steps only."""
        shared, remaining = runner.partition_chain(chain)
        infos = map(self.registry.get_info, shared)
        if runner.outer and any(Trait.LEARNS in info.traits for info in infos):
            table = runner.reuse_outer_table(shared, lambda outer: self._apply_chain(outer, shared))
            return runner.apply_steps(remaining, table)
        extracted = self._apply_method(runner, chain)
        return runner.apply_steps(chain[1:], FeatureTable(extracted.values, extracted.key))
