"""The sequence of a study's analyses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from statistics import mode

import pandas as pd

from fcbench.analyses import controls
from fcbench.analyses.added_value import ConfoundModel
from fcbench.analyses.associations import (
    EdgeCache,
    build_edge_test_table,
    build_group_tables,
    get_describable_views,
    store_descriptions,
)
from fcbench.analyses.collection import collect_results, concat_tables
from fcbench.analyses.cost import Analysis
from fcbench.analyses.criteria import CriteriaRunner, group_by_features
from fcbench.analyses.performance import (
    ResultTables,
    build_performance_tables,
    build_status_tables,
    compute_mean_metrics,
    get_row_key,
    make_table,
)
from fcbench.analyses.records import (
    build_demographics_table,
    build_manifest,
    build_region_table,
    build_subject_table,
)
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.evaluator import Evaluator
from fcbench.evaluation.fold_results import Failure, FoldResult
from fcbench.results.results import Results
from fcbench.session import Session
from fcbench.statistics.samples import ConfigurationKey
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import ModelSpec


class AnalysisRunner:
    """Runs the analyses. A configuration that fails in one keeps its tables, marked as failed."""

    def __init__(self, session: Session, evaluator: Evaluator) -> None:
        self._session = session
        self._evaluator = evaluator
        self._progress = session.progress
        self.manifest = build_manifest(session)
        self._mains = [plan.evaluation for plan in session.plans]
        self._tables: dict[ConfigurationKey, ResultTables] = {}
        self._cohort_tables: list[ResultTables] = [
            {"demographics": build_demographics_table(main)} for main in self._mains
        ]
        self._observed: dict[ConfigurationKey, controls.MetricValues] = {}
        self._modal_indices: dict[ConfigurationKey, int] = {}
        self._leaky_rows: list[pd.DataFrame] | None = None

    def cross_validate(self, on_finished: Callable[[Results], None]) -> None:
        """Run the main evaluations, and pass each finished configuration to `on_finished`."""
        for plan in self._session.plans:
            for configuration, reason in plan.skipped.items():
                tables = build_status_tables(plan.evaluation, configuration, "skipped", reason)
                self._tables[get_row_key(plan.evaluation, configuration)] = tables
        protocol, stages = self.manifest.protocol, self._session.stages
        records = {record.row_key: record for record in self.manifest.configurations}
        confound_models = {main: ConfoundModel(main, protocol) for main in self._mains}
        self._progress.start_analysis(Analysis.CROSS_VALIDATION)
        for main, configuration, outcome in self._evaluator.evaluate(self._mains):
            key = get_row_key(main, configuration)
            if isinstance(outcome, Failure):
                self._tables[key] = build_status_tables(main, configuration, "failed", *outcome)
                continue
            tables = build_performance_tables(main, configuration, outcome, protocol, stages)
            added_value = confound_models[main].build_tables(configuration, outcome)
            self._tables[key] = tables | added_value
            self._observed[key] = _compute_metrics(main, outcome, max_repeats=1)
            self._modal_indices[key] = mode(result.chosen_index for result in outcome)
            manifest = self.manifest.model_copy(update={"configurations": [records[key]]})
            on_finished(Results(manifest, dict(tables)))

    def run_controls(self) -> None:
        """Run the descriptive tests, learning curves, permutations, surrogates and criteria."""
        self._progress.start_analysis(Analysis.DESCRIPTION)
        self._describe_groups()
        self._run_edge_tests()
        self._compute_learning_curves()
        self._run_null_tests()
        self._compute_criteria()

    def run_audit(self) -> None:
        """Evaluate the leaky protocols, which `build_results` compares with the valid one."""
        protocols: dict[Evaluation, str] = {}
        for main in self._evaluations:
            protocols |= controls.build_leaky_evaluations(main)
        self._leaky_rows = [
            make_table(key, {"protocol": protocols[leaky], **_compute_metrics(leaky, fold_results)})
            for leaky, key, fold_results in self._evaluate_rounds(Analysis.AUDIT, [list(protocols)])
        ]

    def build_results(self) -> Results:
        self._progress.start_analysis(Analysis.REPORT)
        self.manifest.gpus = self._session.list_gpu_names()  # A cluster's workers have joined.
        subjects = concat_tables(build_subject_table(main.cohort) for main in self._mains)
        regions = concat_tables(build_region_table(main.cohort) for main in self._mains)
        parts = [self._tables[record.row_key] for record in self.manifest.configurations]
        parts += self._cohort_tables
        results = collect_results(self.manifest, parts, subjects, regions, self._mains)
        if self._leaky_rows is None:
            return results
        audit = controls.build_audit_table(results, self._leaky_rows)
        return Results(results.manifest, {**results.tables, "audit": audit})

    @property
    def _evaluations(self) -> list[Evaluation]:
        """The main evaluations, without the configurations that failed."""
        evaluations = []
        for main in self._mains:
            successful = [c for c in main.configurations if get_row_key(main, c) in self._observed]
            if successful:
                evaluations.append(replace(main, configurations=successful))
        return evaluations

    def _get_modal_candidates(self, main: Evaluation) -> dict[Configuration, ModelSpec]:
        """Return the candidate that the most outer folds selected, for each configuration."""
        return {
            c: c.spec.candidates[self._modal_indices[get_row_key(main, c)]]
            for c in main.configurations
        }

    def _compute_criteria(self) -> None:
        self._progress.start_analysis(Analysis.CRITERIA)
        get_candidates, stages = self._get_modal_candidates, self._session.stages
        for _, mains in groupby(self._evaluations, lambda main: main.cohort.dataset_name):
            groups = {main: group_by_features(get_candidates(main), stages) for main in mains}
            runner = CriteriaRunner(self._session, self._evaluator)
            for key, tables in runner.build_tables(groups):
                self._tables[key] |= tables

    def _describe_groups(self) -> None:
        """Compare the classes on the named features of each modal candidate."""
        for main in (e for e in self._evaluations if "groups" in e.cohort.task.figures):
            views_by_configuration = {}
            for configuration, candidate in self._get_modal_candidates(main).items():
                if views := get_describable_views(candidate, self._session.stages):
                    views_by_configuration[configuration] = views
            store_descriptions(self._evaluator, main, chain(*views_by_configuration.values()))
            for configuration, views in views_by_configuration.items():
                key = get_row_key(main, configuration)
                # Retry separately what failed above, to attribute the error to a configuration.
                if error := store_descriptions(self._evaluator, main, views):
                    self._mark_failed(key, f"describing the groups: {error}")
                else:
                    store = self._evaluator.store
                    self._tables[key] |= build_group_tables(store, main, configuration, views)

    def _run_edge_tests(self) -> None:
        study, store = self._session.study, self._evaluator.store
        settings, seed = study.edge_test, study.cv.seed
        cohorts = [main.cohort for main in self._mains if settings.permutations]
        for _, (first, *others) in groupby(cohorts, lambda cohort: cohort.dataset_name):
            cache = EdgeCache(first.first_scans.cache_directory)
            tables = (
                build_edge_test_table(cohort, atlas, settings, seed, store, cache)
                for cohort in (first, *others)
                for atlas in cohort.atlases
            )
            self._cohort_tables += [{"edge_tests": table} for table in tables if len(table)]

    def _compute_learning_curves(self) -> None:
        fractions: dict[Evaluation, float] = {}
        for main in self._evaluations:
            fractions |= controls.build_learning_evaluations(main)
        protocol, curves = self.manifest.protocol, defaultdict(list)
        outcomes = self._evaluate_rounds(Analysis.LEARNING_CURVES, [list(fractions)])
        for evaluation, key, fold_results in outcomes:
            row = controls.build_learning_curve_row(evaluation, key, fold_results, protocol)
            curves[key].append(row | {"fraction": fractions[evaluation]})
        for key, rows in curves.items():
            self._tables[key]["learning_curves"] = pd.DataFrame(rows).sort_values("fraction")

    def _run_null_tests(self) -> None:
        study, stages, mains = self._session.study, self._session.stages, self._evaluations
        # Rounds give every configuration the permutations in the same order.
        by_dataset = (controls.build_permutation_evaluations(e, study.permutations) for e in mains)
        permuted = list(zip(*by_dataset, strict=True)) or [()]
        self._run_null_test(Analysis.PERMUTATIONS, permuted, len(permuted))
        surrogates = (
            [surrogate]
            for main in mains
            for surrogate in controls.generate_surrogate_evaluations(main, study.surrogates, stages)
        )
        self._run_null_test(Analysis.SURROGATES, surrogates, study.surrogates * len(mains))

    def _evaluate_rounds(
        self, name: Analysis, rounds: Iterable[Sequence[Evaluation]], round_count: int = 1
    ) -> Iterator[tuple[Evaluation, ConfigurationKey, list[FoldResult]]]:
        self._progress.start_analysis(name, round_count)
        for evaluations in rounds:
            for evaluation, configuration, outcome in self._evaluator.evaluate(evaluations):
                key = get_row_key(evaluation, configuration)
                if isinstance(outcome, Failure):
                    self._mark_failed(key, f"{name}: {outcome.reason}")
                else:
                    yield evaluation, key, outcome
            self._progress.start_round()

    def _run_null_test(
        self, name: Analysis, rounds: Iterable[Sequence[Evaluation]], round_count: int
    ) -> None:
        draws = defaultdict(list)
        for evaluation, key, fold_results in self._evaluate_rounds(name, rounds, round_count):
            draws[key].append(_compute_metrics(evaluation, fold_results))
        for key, metrics in draws.items():
            table = controls.build_null_table(key, self._observed[key], metrics, name.value)
            self._tables[key][name.value] = table

    def _mark_failed(self, key: ConfigurationKey, reason: str) -> None:
        tables = self._tables[key]
        tables["summary"] = tables["summary"].assign(status="failed", reason=reason)


def _compute_metrics(
    evaluation: Evaluation, fold_results: Sequence[FoldResult], max_repeats: int | None = None
) -> controls.MetricValues:
    return compute_mean_metrics(evaluation, [r.predictions for r in fold_results], max_repeats)
