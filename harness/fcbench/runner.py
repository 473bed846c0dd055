"""Running a study into a result directory."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from fcbench.analyses.cost import estimate_cost, measure_slowdown
from fcbench.analyses.runner import AnalysisRunner
from fcbench.completion import CompletionRecord
from fcbench.console import PlainConsole
from fcbench.errors import prefix_errors
from fcbench.progress import Progress
from fcbench.results.directory import (
    FOLD_STORE_PATH,
    check_output_directory,
    has_audit,
    load,
    lock_directory,
    mark_unfinished,
    save_results,
)
from fcbench.results.recompute import apply_tokens, create_tokens, read_tokens, write_tokens
from fcbench.results.results import Results
from fcbench.session import Session, open_session
from fcbench.study.study import Study, StudySource, load_study
from fcbench.tracking.links import TrackingLinks
from fcbench.tracking.messages import TrackingStatus
from fcbench.tracking.tracker import Tracker


class RunOutcome(NamedTuple):
    results: Results
    tracking: TrackingStatus
    computed_count: int
    """The number of fold results that were not already stored."""


def run(
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    quiet: bool = False,
    recompute: str | Iterable[str] = (),
) -> Results:
    """Run a study, or resume it.

    Parameters
    ----------
    study : path, mapping or Study
        A study file, or a mapping with the same keys, whose datasets may hold arrays.
    out : path
        The result directory. Fold results that it already contains are reused.
    quiet : bool
        Print no progress and no notes.
    recompute : str or iterable of str
        Methods whose stored results are discarded, with all that depends on them. Use it after
        a change that fcbench cannot detect, such as to a data file that a plug-in reads.

    Returns
    -------
    Results
        A configuration that fails is marked in `summary`, and does not stop the others.

    Raises
    ------
    InputError
        If the study or its data are invalid. It is raised before any work starts.
    """
    return execute_study(load_study(study), Path(out), recompute, quiet=quiet).results


def audit(
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    quiet: bool = False,
    recompute: str | Iterable[str] = (),
) -> Results:
    """Run a study, and also score each method under leaky protocols.

    Parameters
    ----------
    study, out, quiet, recompute
        As for `run`.

    Returns
    -------
    Results
        With the table `results["audit"]`.
    """
    outcome = execute_study(load_study(study), Path(out), recompute, with_audit=True, quiet=quiet)
    return outcome.results


def execute_study(
    study: Study,
    output_directory: Path,
    recompute: str | Iterable[str] = (),
    *,
    with_audit: bool = False,
    quiet: bool = False,
    start_time: float | None = None,
) -> RunOutcome:
    """Cross-validate `study`, run its controls, and write its results, report and MLflow runs.

    `start_time` is that of the command, by `time.monotonic`, for the progress bar.
    """
    check_output_directory(output_directory, study.name)
    console = PlainConsole(stderr=True, quiet=quiet)
    with (
        Progress(console, measure_slowdown(), start_time) as progress,
        mark_unfinished(output_directory),
        open_session(study, progress) as session,
    ):
        with prefix_errors(study.origin):
            methods = [recompute] if isinstance(recompute, str) else recompute
            new_tokens = create_tokens(methods, session.plans, session.stages)
        tokens = {**read_tokens(output_directory), **new_tokens}
        plans = [apply_tokens(plan, tokens, session.stages) for plan in session.plans]
        session = replace(session, plans=plans)
        with_audit = with_audit or has_audit(output_directory)
        record = CompletionRecord.from_session(session, output_directory, with_audit=with_audit)
        if not (was_current := record.is_current()):
            _plan_work(session, output_directory, with_audit)
        for cohort in (plan.evaluation.cohort for plan in plans):
            exclusions = f" ({len(cohort.excluded)} excluded)" if cohort.excluded else ""
            console.print(f"{cohort.name}: {len(cohort)} subjects{exclusions}.", *cohort.notes)
        with lock_directory(output_directory, study.name):
            # Another run may have ended before the lock was acquired.
            if was_current and record.is_current():
                links = TrackingLinks.load(output_directory)
                tracking = TrackingStatus(links.format_urls() if links else {})
                return RunOutcome(load(output_directory), tracking, 0)
            if new_tokens:
                write_tokens(output_directory, new_tokens)
            outcome = _compute_results(session, output_directory, console, with_audit)
            if not outcome.tracking.error_message:
                record.save(outcome.results)
    return outcome


def _compute_results(
    session: Session, output_directory: Path, console: PlainConsole, with_audit: bool
) -> RunOutcome:
    notify = partial(console.print, style="yellow", soft_wrap=True)
    with (
        ThreadPoolExecutor(1) as background,
        Tracker(output_directory, session.study.name, session.study.tracking) as tracker,
        session.open_evaluator(output_directory / FOLD_STORE_PATH) as evaluator,
    ):
        report = background.submit(_import_report_module, session)
        analyses = AnalysisRunner(session, evaluator)
        tracker.start_study(analyses.manifest)
        analyses.cross_validate(on_finished=tracker.add_results)
        analyses.run_controls()
        if with_audit:
            analyses.run_audit()
        session.executor.close()
        results = analyses.build_results()
        save_results(results, output_directory, notify)
        tracking = tracker.finish_study(
            results, lambda: report.result().write_report(results, output_directory, notify=notify)
        )
    for message in filter(None, [tracking.migration_message, tracking.error_message]):
        notify(message)
    return RunOutcome(results, tracking, evaluator.computed_count)


def _plan_work(session: Session, output_directory: Path, with_audit: bool) -> None:
    """Give the progress bar the pending work, or raise `InputError` if it exceeds the memory.

    This creates no directory.
    """
    is_resumed = (output_directory / FOLD_STORE_PATH).exists()
    with (
        lock_directory(output_directory) if is_resumed else nullcontext(),
        prefix_errors(session.study.origin),
    ):
        store_file = output_directory / FOLD_STORE_PATH if is_resumed else ":memory:"
        estimate = estimate_cost(session, store_file, with_audit=with_audit)
    session.progress.set_plan(estimate.work, estimate.worker_count)


def _import_report_module(session: Session) -> ModuleType:
    """Import the report's modules, which is slow, while the services work."""
    from fcbench.report import page

    regions = (s.regions for plan in session.plans for s in plan.evaluation.cohort.scans.values())
    page.preload(brain=any(atlas.coordinates is not None for atlas in regions))
    return page
