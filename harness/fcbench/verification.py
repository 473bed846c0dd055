"""Checks of methods for leaks, determinism and edge cases, run through the real services."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fcbench.cohorts.cohort import Cohort
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.fold_results import Failure
from fcbench.session import Session, open_session
from fcbench.splits.folds import Fold
from fcbench.study.adaptation import plan_imputation
from fcbench.study.configurations import Configuration
from fcbench.study.study import load_study
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.people import Person, Run
from fcbench_services.domain.stages import Role
from fcbench_services.domain.targets import TargetKind

# Comparable to a real cohort, since a method's defaults may assume that.
COHORT_SIZE = {"n_people": 120, "n_regions": 116, "n_frames": 150}
TOLERANCE = 1e-7
# For a plug-in, whose rounding may depend on the batch size.
FLOAT32_TOLERANCE = 1e-4

type Scores = dict[Configuration, FloatArray | Failure]
type Problems = dict[Configuration, str | None]


class CheckResult(NamedTuple):
    method: str
    name: str
    problem: str | None
    target: str


def verify_methods(
    methods: Sequence[Any],
    cohort_size: Mapping[str, int] = COHORT_SIZE,
    targets: Iterable[str] = TargetKind,
    batch_tolerance: float = TOLERANCE,
    **study_keys: Any,
) -> list[CheckResult]:
    """Run every check on each method, for each of the `targets` that it supports.

    Parameters
    ----------
    methods : sequence
        Entries of a study's `methods`.
    cohort_size : mapping
        The size of the simulated cohort.
    targets : iterable of str
    batch_tolerance : float
        The largest relative change of a subject's score when it is the only test subject.
    **study_keys
        Further keys of the study, such as `plugins`.
    """
    simulated = {**cohort_size, "n_sites": 2, "static_effect": 0.3}
    datasets = [{"name": kind, "simulate": simulated | {"target": kind}} for kind in targets]
    cv = {"folds": 3, "repeats": 1, "inner_folds": 2}
    study = load_study(
        {"datasets": datasets, "methods": methods, "cv": cv, "workers": 1} | study_keys
    )
    results: list[CheckResult] = []
    with open_session(study) as session:
        for plan in session.plans:
            checked = {result.method for result in results}
            # Connectivity does not depend on the target, so one target suffices for it.
            pending = [
                c
                for c in plan.evaluation.configurations
                if c.method not in checked or _list_plugin_roles(c, session) != {Role.CONNECTIVITY}
            ]
            if not pending:
                continue
            evaluation = replace(plan.evaluation, configurations=pending)
            target = evaluation.cohort.task.description
            for name, problems in _run_checks(session, evaluation, batch_tolerance):
                results += [CheckResult(c.method, name, problems[c], target) for c in problems]
    return results


def _list_plugin_roles(configuration: Configuration, session: Session) -> set[Role]:
    infos = (session.stages[spec.name] for spec in configuration.spec.list_all_stages())
    return {info.role for info in infos if info.plugin_file}


def _run_checks(
    session: Session, all_folds: Evaluation, batch_tolerance: float
) -> Iterator[tuple[str, Problems]]:
    """Yield each check's name and outcome. Most change the input, and compare the last fold."""
    fold, all_rows = all_folds.folds[-1], np.arange(len(all_folds.cohort))
    baseline = _compute_scores(session, replace(all_folds, folds=[fold]))
    yield "runs, with valid shapes", _get_failure_reasons(baseline)

    working = [c for c, scores in baseline.items() if not isinstance(scores, Failure)]
    all_folds = replace(all_folds, configurations=working)
    last_fold = replace(all_folds, folds=[fold])

    def compare(
        changed: Evaluation,
        message: str,
        expected: Scores = baseline,
        subject_count: int | None = None,
        tolerance: float = TOLERANCE,
        runner: Session = session,
    ) -> Problems:
        return {
            c: _describe_difference(expected[c], scores, message, subject_count, tolerance)
            for c, scores in _compute_scores(runner, changed).items()
        }

    yield "deterministic", compare(last_fold, "two runs differ; seed its randomness")

    changed = _replace_subjects(last_fold, fold.test[1:])
    message = (
        "leak: a subject's score changed with the other test subjects' data; learn only in `fit`"
    )
    yield "no leak from other test subjects", compare(changed, message, subject_count=1)

    changed = replace(last_fold, cohort=_flip_labels(last_fold.cohort, fold.test))
    yield "no leak from test labels", compare(changed, "leak: scores changed with the test labels")

    message = "leak: scores changed when other splits ran first; keep no state between fits"
    yield "independent of other splits", compare(all_folds, message)

    changed = replace(last_fold, folds=[Fold(fold.repeat, fold.fold, fold.train, fold.test[:1])])
    message = "leak: a subject's score changed when it was the only test subject"
    problems = compare(changed, message, subject_count=1, tolerance=batch_tolerance)
    yield "scores a single test subject", problems

    zeros, spikes = (
        _modify_subjects(last_fold, all_rows, partial(_censor_frames, fill_value=value))
        for value in (0, 1e3)
    )
    message = "scores changed with the values of censored frames; use only the valid ones"
    yield "ignores censored frames", compare(spikes, message, _compute_scores(session, zeros))

    if estimated := [c for c in working if Role.CONNECTIVITY in _list_plugin_roles(c, session)]:
        evaluation = replace(last_fold, configurations=estimated)
        message = (
            "leak: scores changed when other scans came first; keep no state in a class or module"
        )
        # A new process also reveals a class or module that keeps only the first scan that it sees.
        with open_session(session.study) as new_session:
            _compute_scores(new_session, _replace_subjects(evaluation, all_rows))
            yield "independent of other scans", compare(evaluation, message, runner=new_session)

    edge_cases = {"a constant region": _zero_one_region, "several runs": _append_reversed_run}
    for name, modify in edge_cases.items():
        changed = _modify_subjects(last_fold, all_rows[::2], modify)
        configurations = plan_imputation(changed.cohort, working, session.stages)
        scores = _compute_scores(session, replace(changed, configurations=configurations))
        yield f"handles {name}", _get_failure_reasons(scores)


def _compute_scores(session: Session, evaluation: Evaluation) -> Scores:
    """Return each configuration's scores in the last fold, or its failure."""
    with session.open_evaluator(":memory:") as evaluator:
        return {
            configuration: folds if isinstance(folds, Failure) else folds[-1].predictions.score[0]
            for _, configuration, folds in evaluator.evaluate([evaluation])
        }


def _get_failure_reasons(scores: Scores) -> Problems:
    return {c: value.reason if isinstance(value, Failure) else None for c, value in scores.items()}


def _describe_difference(
    expected: FloatArray | Failure,
    actual: FloatArray | Failure,
    message: str,
    subject_count: int | None,
    tolerance: float,
) -> str | None:
    """Return `message` if the scores of the first `subject_count` subjects differ."""
    if isinstance(expected, Failure):
        return expected.reason
    if isinstance(actual, Failure):
        return actual.reason
    difference = np.abs(expected[..., :subject_count] - actual[..., :subject_count]).max()
    is_different = difference > tolerance * np.abs(expected).max(initial=1e-3)
    return f"{message} (by {difference:.2g})" if is_different else None


def _modify_subjects(
    evaluation: Evaluation, rows: IntArray, modify: Callable[[Person], Person]
) -> Evaluation:
    cohort = evaluation.cohort.map_subjects(lambda row, s: modify(s) if row in rows else s)
    return replace(evaluation, cohort=cohort)


def _replace_subjects(evaluation: Evaluation, rows: IntArray) -> Evaluation:
    """Give the subjects in `rows` random scans and a new site."""
    generator = np.random.default_rng(0)

    def replace_scan(subject: Person) -> Person:
        shape = subject.runs[0].values.shape
        series = generator.normal(size=(shape[0], 1)) + generator.normal(size=shape)
        return replace(subject, runs=(Run.from_array(series),))

    cohort = _modify_subjects(evaluation, rows, replace_scan).cohort
    sites = tuple("elsewhere" if row in rows else site for row, site in enumerate(cohort.sites))
    return replace(evaluation, cohort=replace(cohort, sites=sites))


def _flip_labels(cohort: Cohort, rows: IntArray) -> Cohort:
    labels = cohort.target.copy()
    labels[rows] = labels.min() + labels.max() - labels[rows]
    return replace(cohort, target=labels)


def _censor_frames(subject: Person, fill_value: float) -> Person:
    values = subject.runs[0].values
    valid = np.arange(len(values)) % 11 != 5
    return replace(subject, runs=(Run(np.where(valid[:, None], values, fill_value), valid),))


def _zero_one_region(subject: Person) -> Person:
    values = subject.runs[0].values.copy()
    values[:, 1] = 0
    return replace(subject, runs=(Run.from_array(values),))


def _append_reversed_run(subject: Person) -> Person:
    run = subject.runs[0]
    return replace(subject, runs=(run, Run.from_array(run.values[::-1])))
