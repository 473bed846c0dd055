"""The job that cross-validates a batch, by relaying tables from features to classification."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from fcbench.clients.registry import ServiceRegistry
from fcbench.clients.services import ClassificationCall, FeaturesCall, FeatureTables
from fcbench.cohorts.cohort import ScanSet
from fcbench.evaluation.evaluation import OuterSplit
from fcbench.evaluation.fold_results import Failure, FoldResult, Timings
from fcbench.evaluation.shards import InvariantTable
from fcbench.evaluation.tuning import (
    CandidateScores,
    InnerFolds,
    TunedModel,
    TuningError,
    tune_model,
)
from fcbench.evaluation.view_plans import Route, TableSource, group_by_call
from fcbench.formatting import parse_scans_key
from fcbench.study.model_spec import ModelSpec, ViewSpec
from fcbench.tasks.task import Task
from fcbench_services.domain.arrays import FloatArray, find_unique_indices
from fcbench_services.domain.attributions import (
    Attribution,
    FeatureSources,
    Level,
    align_attributions,
    combine_attributions,
    compute_target_differences,
)
from fcbench_services.domain.diagnostics import WorkOutcome
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.people import Kind
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Candidate, Chain, Trait, View


@dataclass(frozen=True, eq=False)
class BatchInputs:
    """The inputs of `score_splits` that all jobs of a batch share, except for the scans."""

    specs: Sequence[ModelSpec]
    routes: Mapping[ViewSpec, Route]
    invariant_tables: Mapping[TableSource, InvariantTable]
    covariates: Covariates
    with_attributions: bool
    layouts: Mapping[TableSource, ConnectivityLayout]
    """The layout of the connectivity of each source that reads scans."""

    @property
    def sources(self) -> list[TableSource]:
        """The distinct sources of all views."""
        return list(dict.fromkeys(route.source for route in self.routes.values()))

    @property
    def fitted_sources(self) -> list[TableSource]:
        """The sources whose tables are computed from the scans for each split."""
        return [s for s in self.sources if s.connectivity and not s.is_split_invariant]

    @property
    def atlases(self) -> list[str]:
        """The atlases whose scans a job needs."""
        return sorted({source.atlas for source in self.fitted_sources})


class SplitRequest(NamedTuple):
    """The rows of one outer split, with each target that is scored on them."""

    split_index: int
    targets: Sequence[tuple[OuterSplit, Task, Sequence[int]]]
    """Each target's split, its task, and its models, as indices into `BatchInputs.specs`."""


def score_splits(
    services: ServiceRegistry, requests: Iterable[SplitRequest], batch: BatchInputs, *scans: ScanSet
) -> Iterator[dict[int, FoldResult | Failure]]:
    """Yield the results of each request, by index in `batch.specs`.

    `scans` has one entry for each of `batch.atlases`. A failed model is not scored again.
    """
    failures: dict[int, Failure] = {}

    def tune_models(
        indices: Iterable[int], task: Task, inner_folds: InnerFolds
    ) -> dict[int, TunedModel]:
        models = {}
        for index in indices:
            try:
                models[index] = tune_model(batch.specs[index], task, inner_folds, scorer)
            except TuningError as error:
                failures[index] = Failure(str(error))
        return models

    with ExitStack() as calls:
        scorer = ServiceScorer(services, batch, dict(zip(batch.atlases, scans, strict=True)), calls)
        for request in requests:
            results: dict[int, FoldResult | Failure] = {}
            targets = []
            for outer, task, indices in request.targets:
                folds = [(fold.train, fold.test) for fold in outer.inner_folds]
                if specs := {i: batch.specs[i] for i in indices if i not in failures}:
                    inner_folds = InnerFolds(outer.split, folds, batch.covariates.sites)
                    targets.append((inner_folds, task, specs))
            scorer.prefetch_inner_scores({folds: specs.values() for folds, _, specs in targets})
            for inner_folds, task, specs in targets:
                scorer.prefetch_outer_scores(specs.values(), inner_folds)
                models = tune_models((i for i in specs if not specs[i].members), task, inner_folds)
                # The services attribute the split that they scored last, so stacks come afterwards.
                attributions = scorer.fetch_attributions(models, inner_folds.outer_split, task)
                models |= tune_models((i for i in specs if specs[i].members), task, inner_folds)
                for index, model in models.items():
                    results[index] = _build_fold_result(model, attributions.get(index, {}))
            yield {
                index: failures.get(index) or results[index]
                for _, _, indices in request.targets
                for index in indices
            }


def _build_fold_result(model: TunedModel, attributions: Mapping[str, Attribution]) -> FoldResult:
    scores, rule, inner_scores = model.scores, model.fit_rule(), None
    if scores.out_of_fold is not None:
        inner_predictions = rule.apply(model.select_chosen(scores.out_of_fold))
        inner_scores = inner_predictions.score[0].astype(np.float32)
    timings = {timing for part in (model, *model.members) for timing in part.scores.timings}
    return FoldResult(
        predictions=rule.apply(model.select_chosen(scores.test)),
        chosen_index=int(model.chosen_indices[0]),
        tuning_scores=model.tuning_scores[:, 0].copy(),
        candidate_predictions=model.fit_rule(0, all_candidates=True).apply(scores.test[:, 0]),
        preparation_timings=Timings.from_parts(timing for timing in timings if timing.once),
        split_timings=Timings.from_parts(timing for timing in timings if not timing.once),
        attributions=attributions,
        inner_scores=inner_scores,
    )


class _CandidateResult(NamedTuple):
    scores: FloatArray
    """Permutations × (classes ×) test subjects."""
    outcome: WorkOutcome


type _SplitResults = dict[int, _CandidateResult]
"""By candidate index."""


@dataclass
class _RetainedTables:
    """The tables of one split's rows that the classification service retains between targets."""

    source_indices: set[int] = field(default_factory=set)
    outcomes: ChainMap[int, WorkOutcome] = field(default_factory=ChainMap)
    """The outcomes of each request's sources, the latest first."""


class ServiceScorer:
    """A `Scorer` that holds one job's streaming calls, which `calls` closes.

    Equal sources and equal candidates get the same index, so each is computed and sent once.
    Several targets are scored in turn on the same rows, and share all work that reads no target.
    """

    def __init__(
        self,
        services: ServiceRegistry,
        batch: BatchInputs,
        scans: Mapping[str, ScanSet],
        calls: ExitStack,
    ) -> None:
        self._catalogue = services.stages
        self._batch = batch
        self._sources = batch.sources
        source_indices = {source: index for index, source in enumerate(self._sources)}
        views = {
            view: View(source_indices[source], steps, layout.directed, layout.bands)
            if (layout := batch.layouts.get(source))
            else View(source_indices[source], steps)
            for view, (source, steps) in batch.routes.items()
        }
        indices: dict[Candidate, int] = {}
        self._candidate_indices: dict[ModelSpec, list[int]] = {}
        for model in dict.fromkeys(part for s in batch.specs for part in (s, *s.members)):
            candidates = (
                Candidate(tuple(views[view] for _, view in spec.views), spec.predictor)
                for spec in model.candidates
            )
            self._candidate_indices[model] = [
                indices.setdefault(c, len(indices)) for c in candidates
            ]
        self._candidates = list(indices)

        self._feature_calls: dict[int, FeaturesCall] = {}
        groups = group_by_call(batch.fitted_sources, services)
        for (server, atlas, estimator), sources in groups.items():
            chains = [source.chain for source in sources]
            call = FeaturesCall(services, server, scans[atlas], batch.covariates, estimator, chains)
            self._feature_calls |= {source_indices[source]: call for source in sources}
            calls.enter_context(call)

        stages = {s for c in self._candidates for v in c.views for s in (*v.steps, c.classifier)}
        server = services.select_server(stages)
        self._classifier = ClassificationCall(server, batch.covariates, self._candidates)
        calls.enter_context(self._classifier)
        self._invariant_tables = {source_indices[s]: t for s, t in batch.invariant_tables.items()}
        for index, table in self._invariant_tables.items():
            if not table.outcome.error:
                self._classifier.send_tables([(index, {None: table.values})], persistent=True)
        self._target_independent_sources = {
            index
            for index, source in enumerate(self._sources)
            if index in self._feature_calls
            if all(Trait.READS_LABELS not in services.stages[s.name].traits for s in source.chain)
        }
        # The sources whose table for the current outer split and its inner folds has been sent.
        self._shared_outcomes: dict[int, WorkOutcome] = {}
        self._inner_tables, self._outer_tables = _RetainedTables(), _RetainedTables()
        self._inner_results: dict[InnerFolds, list[_SplitResults]] = {}
        self._outer_results: _SplitResults = {}

    def prefetch_inner_scores(self, specs: Mapping[InnerFolds, Collection[ModelSpec]]) -> None:
        """Score the inner folds of all targets of one outer split, except for stacks.

        `prefetch_outer_scores` must follow for each target, in the order of `specs`.
        """
        work = []
        for folds, target_specs in specs.items():
            models = (spec for spec in target_specs if spec.has_inner_folds or spec.members)
            if nested := list(_expand_stacks(models)):
                work.append([(folds, split, nested) for split in folds.splits])
        # A service retains one fold at a time, so the targets of each fold are consecutive.
        ordered = list(filter(None, chain.from_iterable(zip_longest(*work))))
        all_results = self._score_splits([(split, models) for _, split, models in ordered])
        self._inner_results = {folds: [] for folds in specs}
        for (folds, _, _), results in zip(ordered, all_results, strict=True):
            self._inner_results[folds].append(results)

    def prefetch_outer_scores(self, specs: Collection[ModelSpec], inner_folds: InnerFolds) -> None:
        """Score all candidates except those of stacks together, so that they share their work."""
        self._outer_results = self._score_outer_split(list(_expand_stacks(specs)), inner_folds)

    def score_candidates(
        self,
        specs: Sequence[ModelSpec],
        inner_folds: InnerFolds,
        *,
        nested: bool,
        member_scores: FloatArray | None = None,
    ) -> list[CandidateScores]:
        """Score the candidates of a stack, or return those that were prefetched."""
        inner_results, outer_results = self._inner_results[inner_folds], self._outer_results
        if member_scores is not None:
            work = [(split, specs) for split in inner_folds.splits]
            inner_results = self._score_splits(work, member_scores)
            outer_results = self._score_outer_split(specs, inner_folds, member_scores)
        split_results = [*(inner_results if nested else ()), outer_results]
        return [_collect_scores(self._candidate_indices[spec], split_results) for spec in specs]

    def _score_outer_split(
        self,
        specs: Sequence[ModelSpec],
        inner_folds: InnerFolds,
        member_scores: FloatArray | None = None,
    ) -> _SplitResults:
        is_last_target = inner_folds is next(reversed(self._inner_results))
        work = [(inner_folds.outer_split, specs)]
        return self._score_splits(work, member_scores, retain_last=not is_last_target)[0]

    def _score_splits(
        self,
        work: Sequence[tuple[Split, Sequence[ModelSpec]]],
        member_scores: FloatArray | None = None,
        *,
        retain_last: bool = False,
    ) -> list[_SplitResults]:
        """Score each split's models. An outer split must follow its inner folds."""
        pending = []
        # All requests precede the first response, since a round trip costs as much as a small fit.
        for (split, specs), following in zip_longest(work, work[1:]):
            indices = list(dict.fromkeys(i for s in specs for i in self._candidate_indices[s]))
            sources = dict.fromkeys(v.source for i in indices for v in self._candidates[i].views)
            if split.outer:
                self._send_shared_tables(split.outer, sources)
            pending.append((indices, self._send_split_tables(split, sources, member_scores)))
            retain = split.has_same_rows(following[0]) if following else retain_last
            self._classifier.request_scores(split, indices, retain_tables=retain)
            if not retain:
                self._inner_tables = _RetainedTables()
                if not split.outer:
                    self._shared_outcomes, self._outer_tables = {}, _RetainedTables()
        return [self._receive_results(*request) for request in pending]

    def _send_shared_tables(self, outer_split: Split, source_indices: Iterable[int]) -> None:
        pending = [
            index
            for index in source_indices
            if self._sources[index].is_shared and index not in self._shared_outcomes
        ]
        for call, chains in self._group_chains(pending).items():
            call.request_tables(outer_split, list(chains.values()), self._classifier.server)
            for table in _relay_tables(call, chains, self._shared_outcomes):
                self._classifier.send_tables([table], outer=True)

    def _send_split_tables(
        self, split: Split, source_indices: Iterable[int], member_scores: FloatArray | None
    ) -> Mapping[int, WorkOutcome]:
        """Return each source's outcome. A fitted source's is added when its table is relayed."""
        outcomes, pending = {}, []
        retained = self._inner_tables if split.outer else self._outer_tables
        for index in source_indices:
            if index in self._invariant_tables:
                outcomes[index] = self._invariant_tables[index].outcome
            elif index in self._shared_outcomes:
                outcomes[index] = self._shared_outcomes[index]
            elif index in self._feature_calls:
                pending += [] if index in retained.source_indices else [index]
            elif member_scores is not None:
                tables: FeatureTables = dict(enumerate(member_scores[:, split.rows]))
                self._classifier.send_tables([(index, tables)])
                outcomes[index] = WorkOutcome()
        # All inner folds are requested at once, and only the flow control of a transfer keeps their
        # tables from being in memory together.
        destination = None if split.outer else self._classifier.server
        for call, chains in self._group_chains(pending).items():
            call.request_tables(split, list(chains.values()), destination)
            self._classifier.send_tables(_relay_tables(call, chains, outcomes))
        retained.source_indices.update(self._target_independent_sources.intersection(pending))
        retained.outcomes = retained.outcomes.new_child(outcomes)
        return retained.outcomes

    def _group_chains(self, source_indices: Iterable[int]) -> dict[FeaturesCall, dict[int, Chain]]:
        chains: dict[FeaturesCall, dict[int, Chain]] = defaultdict(dict)
        for index in source_indices:
            chains[self._feature_calls[index]][index] = self._sources[index].chain
        return chains

    def _receive_results(
        self, indices: Sequence[int], source_outcomes: Mapping[int, WorkOutcome]
    ) -> _SplitResults:
        all_scores, outcomes = self._classifier.receive_scores()
        results = {}
        for index, scores, outcome in zip(indices, all_scores, outcomes, strict=True):
            parts = [source_outcomes[view.source] for view in self._candidates[index].views]
            results[index] = _CandidateResult(scores, WorkOutcome.merge([*parts, outcome]))
        return results

    def fetch_attributions(
        self, models: Mapping[int, TunedModel], split: Split, task: Task
    ) -> dict[int, dict[str, Attribution]]:
        """Return the attributions of each model's chosen candidate, by atlas.

        `split` must be the split that was scored last.
        """
        if not (models and self._batch.with_attributions):
            return {}
        for call in self._feature_calls.values():
            call.select_split(split)
        chosen = {
            key: self._candidate_indices[model.spec][model.chosen_indices[0]]
            for key, model in models.items()
        }
        by_predictor = {index: self._attribute_predictor(index) for index in chosen.values()}
        views = {i: self._candidates[i].views for i in by_predictor if by_predictor[i] is None}
        distinct_views = dict.fromkeys(chain.from_iterable(views.values()))
        attributable_views = list(filter(self._is_attributable, distinct_views))
        by_view = self._attribute_views(split, task, attributable_views)
        combined = {
            group: self._combine_by_atlas(group, map(by_view.get, group))
            for group in set(views.values())
        }
        return {
            key: combined[views[index]] if (result := by_predictor[index]) is None else result
            for key, index in chosen.items()
        }

    def _attribute_predictor(self, candidate_index: int) -> dict[str, Attribution] | None:
        """Map the predictor's importances to edges or regions, or return None if it cannot be."""
        views, predictor = self._candidates[candidate_index]
        info = self._catalogue[predictor.name]
        if Trait.TRACES not in info.traits:
            return None
        if (weights := self._classifier.fetch_importances(candidate_index)) is None:
            return None
        if info.takes is Kind.SERIES:
            attribution = Attribution(Level.EDGES, np.flatnonzero(weights), weights)
            return self._combine_by_atlas(views, [attribution])
        selections = self._classifier.fetch_selections(views)
        widths = [len(selection.columns) for selection in selections]
        if sum(widths) != len(weights):
            return None
        attributions = []
        view_weights = np.split(weights, np.cumsum(widths)[:-1])
        for view, selection, part in zip(views, selections, view_weights, strict=True):
            column_sources = self._fetch_column_sources(view)
            columns = selection.columns[part > 0]
            attributions.append(
                column_sources.attribute_features(columns, part[part > 0])
                if column_sources
                else None
            )
        return self._combine_by_atlas(views, attributions) or None

    def _combine_by_atlas(
        self, views: Sequence[View], attributions: Iterable[Attribution | None]
    ) -> dict[str, Attribution]:
        """Give each view's attribution its layout, and combine those of each atlas."""
        by_atlas = defaultdict(list)
        for view, attribution in zip(views, attributions, strict=True):
            if attribution:
                source = self._sources[view.source]
                has_edges = attribution.level is Level.EDGES
                layouts = self._batch.layouts[source].split_bands() if has_edges else ()
                by_atlas[parse_scans_key(source.atlas)[0]].append(
                    replace(attribution, layouts=layouts)
                )
        return {atlas: _sum_attributions(parts) for atlas, parts in by_atlas.items()}

    def _attribute_views(
        self, split: Split, task: Task, views: Sequence[View]
    ) -> dict[View, Attribution | None]:
        """Map each view's selected features to edges or regions."""
        selections = dict(zip(views, self._classifier.fetch_selections(views), strict=True))
        attributions: dict[View, Attribution | None] = {}
        for call in dict.fromkeys(self._feature_calls.values()):
            call_views = [view for view in views if self._feature_calls.get(view.source) is call]
            requests = [(self._sources[v.source].chain, selections[v].columns) for v in call_views]
            for view, result in zip(call_views, call.fetch_attributions(requests), strict=True):
                attributions[view] = result and replace(result, signed=self._is_signed(view, task))
        for view in (view for view in views if view.source in self._invariant_tables):
            values, _, column_sources = self._invariant_tables[view.source]
            if column_sources:
                target, selection = split.train_labels[0], selections[view]
                differences = compute_target_differences(
                    values, split.train, target, split.target_type.kind
                )
                strengths = column_sources if self._is_signed(view, task) else None
                result = combine_attributions(
                    column_sources.attribute_features, selection.columns, differences, strengths
                )
                if result and strengths and len(selection.signs):
                    result = column_sources.apply_network_signs(result, selection)
                attributions[view] = result
        return attributions

    def _fetch_column_sources(self, view: View) -> FeatureSources | None:
        if not self._is_attributable(view):
            return None
        if view.source in self._invariant_tables:
            return self._invariant_tables[view.source].column_sources
        call, stages = self._feature_calls[view.source], self._sources[view.source].chain
        return None if stages[1:] else call.fetch_feature_sources(stages)

    def _is_attributable(self, view: View) -> bool:
        source = self._sources[view.source]
        method = self._catalogue[source.chain[0].name] if source.connectivity else None
        return method is not None and Trait.TRACES in method.traits

    def _is_signed(self, view: View, task: Task) -> bool:
        method = self._catalogue[self._sources[view.source].chain[0].name]
        return Trait.EDGE_STRENGTHS in method.traits and bool(task.directions)


def _expand_stacks(specs: Iterable[ModelSpec]) -> Iterator[ModelSpec]:
    """Replace each stack by its members."""
    return (model for spec in specs for model in spec.members or [spec])


def _relay_tables(
    call: FeaturesCall, chains: Mapping[int, Chain], outcomes: dict[int, WorkOutcome]
) -> Iterator[tuple[int, FeatureTables]]:
    """Yield each source's tables as they arrive, and record its outcome in `outcomes`."""
    responses = call.receive_tables(list(chains.values()))
    for source_index, (tables, outcome) in zip(chains, responses, strict=True):
        outcomes[source_index] = outcome
        yield source_index, tables


def _collect_scores(
    candidate_indices: Sequence[int], split_results: Sequence[_SplitResults]
) -> CandidateScores:
    """Gather one model's scores from the results of any inner folds and then the outer split."""
    by_split = [[results[index] for index in candidate_indices] for results in split_results]
    *inner_scores, test_scores = (np.stack([r.scores for r in results]) for results in by_split)
    outcomes = [result.outcome for results in by_split for result in results]
    # Every split's outcome repeats the timings of the preparation, so only the last one's count.
    timings = {timing for outcome in outcomes for timing in outcome.timings if not timing.once}
    timings |= {timing for result in by_split[-1] for timing in result.outcome.timings}
    out_of_fold = np.concatenate(inner_scores, axis=-1) if inner_scores else None
    error = next((outcome.error for outcome in outcomes if outcome.error), "")
    return CandidateScores(test_scores, out_of_fold, timings, error)


def _sum_attributions(attributions: Sequence[Attribution]) -> Attribution:
    """Sum the normalized magnitudes of the attributions that have the first one's level."""
    level = attributions[0].level
    parts = align_attributions([part for part in attributions if part.level is level])
    first, *others = parts
    # Views that only scale one table differently have one attribution, which keeps its signs.
    if all(
        np.array_equal(part.weights, first.weights) and np.array_equal(part.sources, first.sources)
        for part in others
    ):
        return first
    # Weights may end at their last non-zero entry.
    weights = np.zeros(max(len(part.weights) for part in parts))
    for magnitudes in (np.abs(part.weights) for part in parts):
        weights[: len(magnitudes)] += magnitudes / (magnitudes.max(initial=0) or 1)
    sources = find_unique_indices(np.concatenate([part.sources for part in parts]))
    return Attribution(level, sources, weights, layouts=first.layouts)
