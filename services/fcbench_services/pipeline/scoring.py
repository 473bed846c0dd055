"""The state of one call to the classification service: candidates, and their input tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fcbench_services.classification.base import Predictor
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.attributions import SelectedColumns
from fcbench_services.domain.costs import LARGE_ARRAY_BYTES
from fcbench_services.domain.diagnostics import STAGE_ERRORS, WorkOutcome
from fcbench_services.domain.limits import check_array_size
from fcbench_services.domain.splits import Split
from fcbench_services.domain.stages import Candidate, StageSpec, View
from fcbench_services.pipeline.cache import CacheKey
from fcbench_services.pipeline.runner import CohortProcessor, FeatureTable, SplitRunner, get_element
from fcbench_services.steps.base import Step

SourceTables = dict[tuple[int, int | None], FloatArray]
"""By source and permutation index. The index is None for a table that serves all permutations."""


class _ViewInput(NamedTuple):
    """One view of a predictor's input, after its steps."""

    train: FeatureBlock
    test: FeatureBlock
    key: CacheKey
    selected: SelectedColumns
    is_mixed: bool = False
    """Whether a step has combined the selected columns into new features."""


class _PredictorInput(NamedTuple):
    """Shared by all candidates with equal views, so that they share what the `Views` cache."""

    train: Views
    test: Views
    key: CacheKey


@dataclass(eq=False)
class CandidateScorer(CohortProcessor):
    """Fits candidates on the splits of one cohort, and scores the test rows."""

    def __post_init__(self) -> None:
        self._candidates: list[Candidate] = []
        self._persistent_tables: SourceTables = {}
        self._pending_outer_tables: SourceTables = {}
        self._pending_tables: SourceTables = {}
        # Only these outlive an outer split. They describe permutation 0 of the last split.
        self._selections: dict[View, SelectedColumns] = {}
        self._importances: dict[Candidate, FloatArray] = {}

    def add_candidate(self, candidate: Candidate) -> None:
        if not candidate.views:
            raise ValueError("expected a candidate to have a view; got none")
        predictor = self.registry.validate_spec(candidate.classifier, Predictor)
        views = tuple(map(self._validate_view, candidate.views))
        self._candidates.append(Candidate(views, predictor))

    def add_table(
        self,
        source: int,
        permutation_index: int | None,
        values: FloatArray,
        *,
        persistent: bool,
        outer: bool = False,
    ) -> None:
        """Store a source's features. By default they are the next split's training and test rows.

        A `persistent` table has a row for each subject, and serves all splits. An `outer` table has
        the rows of the next outer split, and serves its inner folds too.
        """
        if values.ndim != 2 or not values.size or (persistent and len(values) != self.n_subjects):
            raise ValueError(f"expected a table of subjects × features; got shape {values.shape}")
        if outer and permutation_index is not None:
            raise ValueError(f"expected an outer table without labelling; got {permutation_index}")
        if persistent:
            tables = self._persistent_tables
        else:
            tables = self._pending_outer_tables if outer else self._pending_tables
        tables[source, permutation_index] = values

    def score_split(
        self, split: Split, candidate_indices: Sequence[int], *, retain_tables: bool = False
    ) -> tuple[FloatArray, list[WorkOutcome]]:
        """Fit the candidates to each permutation of the training target, and score the test rows.

        With `retain_tables`, the split's tables and all results that read no target also serve the
        next call, if it has the same rows.

        Returns
        -------
        scores : ndarray of shape (n_candidates, n_permutations, [n_classes,] n_test)
        outcomes : list of WorkOutcome
            Each candidate's timings, or its error.
        """
        candidates = (get_element(self._candidates, i, "candidates") for i in candidate_indices)
        pending = dict(enumerate(candidates))
        for views, predictor in pending.values():
            steps = (step for view in views for step in view.steps)
            self._check_target_supported([predictor, *steps], split)
        target_type, n_permutations = split.target_type, len(split.train_labels)
        shape = (len(pending), n_permutations, *target_type.score_shape, len(split.test))
        check_array_size(shape)
        runner = self._start_split(split)
        if not retain_tables:
            self._last_runner = runner.outer
        runner.serves_several_targets |= retain_tables
        scores, outcomes = np.full(shape, np.nan), [WorkOutcome()] * len(pending)
        for permutation_index in range(n_permutations):
            runner.select_permutation(permutation_index)
            for index, candidate in list(pending.items()):
                try:
                    # Permutation 0 is fitted separately, for its selections and importances.
                    if permutation_index == 1 and (batch := self._score_batch(runner, candidate)):
                        scores[index], outcomes[index] = batch
                        del pending[index]
                    else:
                        result = self._score_candidate(runner, candidate)
                        scores[index, permutation_index], outcomes[index] = result
                except STAGE_ERRORS as error:  # One candidate's failure must not stop the others.
                    outcomes[index] = WorkOutcome.from_error(error)
                    del pending[index]
        return scores, outcomes

    def get_selected_columns(self, view: View) -> SelectedColumns:
        """Return the source's columns that reached the predictor on the last split."""
        selected = self._selections.get(self._validate_view(view))
        if selected is None:
            raise ValueError("expected a view that the last work scored; got another")
        return selected

    def get_importances(self, candidate_index: int) -> FloatArray | None:
        """Return a candidate's feature importances, if it has any and the last split was outer."""
        return self._importances.get(get_element(self._candidates, candidate_index, "candidates"))

    def _validate_view(self, view: View) -> View:
        steps = (self.registry.validate_spec(step, Step) for step in view.steps)
        return view._replace(steps=tuple(steps))

    def _start_split(self, split: Split) -> SplitRunner:
        runner = super()._start_split(split)
        (runner.outer or runner).input_tables.update(self._pending_outer_tables)
        runner.input_tables.update(self._pending_tables)
        self._pending_outer_tables, self._pending_tables = {}, {}
        self._selections, self._importances = {}, {}
        return runner

    def _score_candidate(
        self, runner: SplitRunner, candidate: Candidate
    ) -> tuple[FloatArray, WorkOutcome]:
        runner.split.target_type.check_all_classes_present(runner.train_target)
        train, test, key = self._get_predictor_input(runner, candidate)

        def fit_and_score(predictor: Predictor) -> FloatArray:
            scores = predictor.fit(train, runner.train_target).compute_scores(test)
            if not (runner.outer or runner.permutation_index):
                self._store_importances(runner, candidate, predictor)
            return scores

        return self._run_predictor(runner, candidate.classifier, key, fit_and_score)

    def _score_batch(
        self, runner: SplitRunner, candidate: Candidate
    ) -> tuple[FloatArray, WorkOutcome] | None:
        """Score all permutations in one fit, or return None if each needs its own.

        A predictor supports this with `score_permutation_tables`, for the output of a batched step,
        or with `score_permutations`, for features that do not depend on the target.
        """
        spec, targets = candidate.classifier, runner.split.train_labels
        predictor = self.registry.build(spec)
        if hasattr(predictor, "score_permutation_tables") and (
            batch := self._get_batched_table(runner, candidate)
        ):
            train_tables, test_tables = np.split(batch.values, [len(runner.split.train)], axis=1)
            return self._run_predictor(
                runner,
                spec,
                batch.key,
                lambda model: model.score_permutation_tables(train_tables, targets, test_tables),
            )
        if hasattr(predictor, "score_permutations"):
            train, test, key = self._get_predictor_input(runner, candidate)
            if not key.depends_on_target and predictor.can_score_permutations(train):
                return self._run_predictor(
                    runner, spec, key, lambda model: model.score_permutations(train, targets, test)
                )
        return None

    def _run_predictor(
        self,
        runner: SplitRunner,
        spec: StageSpec,
        input_key: CacheKey,
        fit_and_score: Callable[[Any], FloatArray],
    ) -> tuple[FloatArray, WorkOutcome]:
        key = runner.cache.derive_key(input_key, spec.name, spec, reads_target=True)
        scores = runner.cache.get_or_compute(key, lambda: fit_and_score(self.registry.build(spec)))
        if not np.isfinite(scores).all():
            raise ValueError(f"expected finite scores from {spec.name}; got NaN or infinity")
        return scores, WorkOutcome(key.timings)

    def _store_importances(
        self, runner: SplitRunner, candidate: Candidate, predictor: Predictor
    ) -> None:
        is_mixed = any(self._get_view_input(runner, view).is_mixed for view in candidate.views)
        if not is_mixed and (importances := predictor.get_importances()) is not None:
            if not np.isfinite(importances).all():
                name = candidate.classifier.name
                raise ValueError(f"expected finite weights from {name}; got NaN or infinity")
            self._importances[candidate] = importances

    def _get_predictor_input(self, runner: SplitRunner, candidate: Candidate) -> _PredictorInput:
        views = candidate.views
        if not runner.permutation_index:
            self._selections |= {v: self._get_view_input(runner, v).selected for v in views}
        return runner.cache.memoize(views, lambda: self._join_views(runner, views))

    def _join_views(self, runner: SplitRunner, views: Sequence[View]) -> _PredictorInput:
        inputs = [self._get_view_input(runner, view) for view in views]
        train, test = Views(part.train for part in inputs), Views(part.test for part in inputs)
        train.groups = runner.train_groups
        train.directed, train.bands = views[0].directed, views[0].bands
        key = CacheKey(
            tuple(part.key.identity for part in inputs),
            tuple(timing for part in inputs for timing in part.key.timings),
            any(part.key.depends_on_target for part in inputs),
        )
        if runner.serves_several_targets and not key.depends_on_target:
            train.cholesky_factors = {}
        return _PredictorInput(train, test, key)

    def _get_view_input(self, runner: SplitRunner, view: View) -> _ViewInput:
        return runner.cache.memoize(view, lambda: self._build_view_input(runner, view))

    def _build_view_input(self, runner: SplitRunner, view: View) -> _ViewInput:
        split, outer = runner.split, self._find_outer_runner(runner, view.source)
        _, remaining_steps = runner.partition_chain(view.steps)
        if outer and not remaining_steps:
            # Row subsets of the outer training block share its Gram matrix.
            outer_input = self._get_view_input(outer, view)
            train = outer_input.train.take_rows(outer.split.locate_rows(split.train))
            test = outer_input.train.take_rows(outer.split.locate_rows(split.test))
            return _ViewInput(train, test, CacheKey(outer_input.key.identity), outer_input.selected)
        table = self._get_table(runner, view)
        train, test = runner.cache.get_or_compute(
            runner.cache.derive_key(table.key, "views", "blocks"),
            lambda: [FeatureBlock(rows) for rows in np.split(table.values, [len(split.train)])],
        )
        selected = SelectedColumns(table.get_source_columns(), table.get_source_signs())
        is_mixed = any(step.kept() is None for step in table.stages)
        return _ViewInput(train, test, table.key, selected, is_mixed)

    def _get_batched_table(self, runner: SplitRunner, candidate: Candidate) -> FeatureTable | None:
        (source, steps, *_), *other_views = candidate.views
        if other_views or not steps:
            return None
        table = self._get_table(runner, View(source, steps[:-1]))
        return runner.apply_batched_step(steps[-1], table)

    def _get_table(self, runner: SplitRunner, view: View) -> FeatureTable:
        shared, remaining = runner.partition_chain(view.steps)
        is_persistent = (view.source, None) in self._persistent_tables
        if self._find_outer_runner(runner, view.source) and (shared or not is_persistent):
            prefix = View(view.source, shared)
            table = runner.reuse_outer_table(prefix, lambda outer: self._get_table(outer, prefix))
            return runner.apply_steps(remaining, table)
        return runner.apply_steps(view.steps, self._get_source_table(runner, view.source))

    def _find_outer_runner(self, runner: SplitRunner, source: int) -> SplitRunner | None:
        """Return an inner fold's outer runner, if one table of `source` serves both."""
        outer, table_id = runner.outer, (source, None)
        if not outer or table_id in runner.input_tables:
            return None
        is_shared = table_id in self._persistent_tables or table_id in outer.input_tables
        return outer if is_shared else None

    def _get_source_table(self, runner: SplitRunner, source: int) -> FeatureTable:
        rows = runner.split.rows
        for table_id in ((source, runner.permutation_index), (source, None)):
            key = CacheKey(source, depends_on_target=table_id[1] is not None)
            if (values := runner.input_tables.get(table_id)) is not None:
                if len(values) != len(rows):
                    raise ValueError(f"expected {len(rows)} rows; got {len(values)}")
                return FeatureTable(values, key)
            if (values := self._persistent_tables.get(table_id)) is not None:
                return _take_split_rows(runner, FeatureTable(values, key))
        raise ValueError(f"expected a table from source {source}; got none")


def _take_split_rows(runner: SplitRunner, table: FeatureTable) -> FeatureTable:
    """Copy the split's rows from a persistent table. A large copy is not cached, to save memory."""
    rows = runner.split.rows

    def copy_rows() -> FeatureTable:
        return FeatureTable(table.values[rows], table.key)

    is_large = len(rows) * table.values[0].nbytes >= LARGE_ARRAY_BYTES
    return copy_rows() if is_large else runner.cache.memoize(table.key, copy_rows)
