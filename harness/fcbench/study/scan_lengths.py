"""The run lengths that estimators need, and adapting a cohort and its configurations to them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.scans.runs import MIN_FRAME_COUNT
from fcbench.errors import InputError, convert_errors
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import ViewSpec
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Stages, StageSpec, Trait
from fcbench_services.domain.windows import (
    MIN_VALID_FRAMES,
    compute_window_mask,
    get_length_in_frames,
)

_DURATIONS = ("window", "step", "frames")

type Unit = Literal["frames", "valid frames", "usable windows"]


class LengthViolation(NamedTuple):
    """A run has `actual` of `unit`, and an estimator needs `required`."""

    unit: Unit
    actual: int
    required: int


def find_length_violation(
    run: Run, tr: float | None, estimator: StageSpec, stages: Stages
) -> LengthViolation | None:
    """Return the first requirement of `estimator` that a run of series does not meet."""
    frame_count = get_length_in_frames(estimator, "frames", tr)
    if frame_count and len(run.valid) < frame_count:
        return LengthViolation("frames", len(run.valid), frame_count)
    if stages[estimator.name].gives is Kind.SEQUENCE:
        has_window = compute_window_mask(estimator, run.valid, tr).any()
        return None if has_window else LengthViolation("usable windows", 0, 1)
    if (valid_count := int(run.valid[:frame_count].sum())) < MIN_FRAME_COUNT:
        return LengthViolation("valid frames", valid_count, MIN_FRAME_COUNT)
    return None


def needs_equal_lengths(view: ViewSpec, stages: Stages) -> bool:
    return any(Trait.EQUAL_LENGTH in stages[stage.name].traits for stage in view.stages)


def count_windows(subjects: Iterable[Person], estimator: StageSpec) -> set[int]:
    """Return the distinct numbers of windows in the runs of `subjects`."""
    return {len(compute_window_mask(estimator, r.valid, s.tr)) for s in subjects for r in s.runs}


def adapt_to_scan_lengths(
    cohort: Cohort, configurations: Sequence[Configuration], stages: Stages
) -> tuple[Cohort, list[Configuration]]:
    """Apply the `frames` rule, and exclude the subjects for whom any method has no window.

    Exclusions apply to all methods, so that all are evaluated on the same subjects.
    """
    # Excluding subjects on one atlas can only lengthen the shortest scan on another.
    for atlas in cohort.scans:
        adapted, configurations = _adapt_atlas(
            cohort.select_atlas(atlas), atlas, configurations, stages
        )
        cohort = cohort.merge_atlas(adapted)
    return replace(cohort, notes=tuple(dict.fromkeys(cohort.notes))), list(configurations)


def _adapt_atlas(
    cohort: Cohort, atlas: str, configurations: Sequence[Configuration], stages: Stages
) -> tuple[Cohort, list[Configuration]]:
    def get_requirement(view: ViewSpec) -> tuple[StageSpec, bool]:
        return view.stages[0], needs_equal_lengths(view, stages)

    def adapt_view(view: ViewSpec) -> ViewSpec:
        estimator = adapted.get(get_requirement(view)) if view.atlas == atlas else None
        return view._replace(connectivity=estimator or view.connectivity)

    views = [v for configuration in configurations for v in configuration.views if v.atlas == atlas]
    for estimator in list_static_cuts(views, stages):
        _check_static_cut(cohort, estimator)
        cohort = _drop_runs(cohort, estimator, "frames", stages)
        cohort = _drop_runs(cohort, estimator, "valid frames", stages)
    requirements = dict.fromkeys(
        get_requirement(v) for v in views if stages[v.stages[0].name].gives is Kind.SEQUENCE
    )
    for estimator, _ in requirements:
        _check_durations(cohort, estimator)
        cohort = _drop_runs(cohort, estimator, "frames", stages)
    truncated = {
        (e, needs_equal_length): _truncate_to_shortest(cohort, e) if needs_equal_length else e
        for e, needs_equal_length in requirements
    }
    for estimator in dict.fromkeys(truncated.values()):
        cohort = _drop_runs(cohort, estimator, "usable windows", stages)
    notes = [
        f"Scans{f' on {atlas}' * bool(atlas)} differ in length, so methods that need equal lengths "
        f"use the first {estimator.get('frames')} frames of each, the shortest scan's length."
        for (original, _), estimator in truncated.items()
        if estimator != original
    ]
    adapted = {
        key: equalize_window_counts(cohort.subjects, e) if key[1] else e
        for key, e in truncated.items()
    }
    cohort = replace(cohort, notes=(*cohort.notes, *notes))
    return cohort, [configuration.map_views(adapt_view) for configuration in configurations]


def list_static_cuts(views: Iterable[ViewSpec], stages: Stages) -> list[StageSpec]:
    """List the estimators that set `frames` and have no windows, without their other parameters.

    A plug-in's `window` or `step` may have any meaning.
    """
    estimators = (view.connectivity for view in views if view.connectivity)
    static = (e for e in estimators if stages[e.name].gives is not Kind.SEQUENCE)
    cuts = (StageSpec(e.name).with_values(frames=e.get("frames")) for e in static)
    return [cut for cut in dict.fromkeys(cuts) if cut.get("frames")]


def cut_runs(subject: Person, estimator: StageSpec) -> list[Run]:
    """Return the part of each run that the estimator's `frames` keeps."""
    frame_count = get_length_in_frames(estimator, "frames", subject.tr)
    return [run.truncate(frame_count) if frame_count else run for run in subject.runs]


def _check_static_cut(cohort: Cohort, estimator: StageSpec) -> None:
    _check_durations(cohort, estimator)
    trs, frames = {subject.tr for subject in cohort.subjects}, estimator.get("frames")
    count = min(get_length_in_frames(estimator, "frames", tr) or 0 for tr in trs)
    if count < MIN_FRAME_COUNT:
        raise InputError(
            f"frames: {frames} keeps only {count} frames of a run. Use at least {MIN_FRAME_COUNT}."
        )


def _check_durations(cohort: Cohort, estimator: StageSpec) -> None:
    for tr in {subject.tr for subject in cohort.subjects}:
        with convert_errors("{}. Give the dataset a `tr`."):
            window, *_ = (get_length_in_frames(estimator, name, tr) for name in _DURATIONS)
        if isinstance(estimator.get("window"), str) and (window or 0) < MIN_VALID_FRAMES:
            raise InputError(
                f"window: {estimator.get('window')} is only {window} frames at a TR of {tr} s. "
                f"Use at least {MIN_VALID_FRAMES} frames."
            )


def _truncate_to_shortest(cohort: Cohort, estimator: StageSpec) -> StageSpec:
    lengths = [len(run.valid) for subject in cohort.subjects for run in subject.runs]
    shortest, median = min(lengths), int(np.median(lengths))
    if estimator.get("frames") is not None or shortest == max(lengths):
        return estimator
    hint = (
        "Set `frames` for the dataset or the method, such as `frames: "
        f"{int(np.quantile(lengths, 0.1, method='higher'))}`; subjects with shorter scans are then "
        "excluded."
    )
    if shortest < median / 2:
        raise InputError(
            f"a method needs scans of equal length, but cutting all to the shortest ({shortest} "
            f"frames) would discard over half of the median scan ({median} frames). {hint}"
        )
    window = max(get_length_in_frames(estimator, "window", s.tr) or 1 for s in cohort.subjects)
    if shortest < window <= max(lengths):
        raise InputError(
            f"window: {window} frames is more than the shortest scan's {shortest}. {hint}"
        )
    return estimator.with_values(frames=shortest)


def equalize_window_counts(subjects: Iterable[Person], estimator: StageSpec) -> StageSpec:
    """Set `n_windows` if the count varies, as with durations in seconds and differing TRs."""
    counts = count_windows(subjects, estimator)
    return estimator if len(counts) < 2 else estimator.with_values(n_windows=min(counts))


def _drop_runs(cohort: Cohort, estimator: StageSpec, unit: Unit, stages: Stages) -> Cohort:
    """Drop a single atlas's runs with too few of `unit`, and exclude subjects with none left."""

    def is_usable(subject: Person, run: Run) -> bool:
        violation = find_length_violation(run, subject.tr, estimator, stages)
        return not violation or violation.unit != unit

    frames, window = estimator.get("frames"), estimator.get("window") or 1
    reason = {
        "frames": f"shorter than `frames` ({frames})",
        "valid frames": f"too heavily censored within `frames` ({frames})",
        "usable windows": f"too short, or too heavily censored, for one `window` of {window}",
    }[unit]
    filtered = [subject.filter_runs(partial(is_usable, subject)) for subject in cohort.subjects]
    usable_runs = [subject.runs for subject in filtered]
    pairs = list(zip(cohort.subjects, usable_runs, strict=True))
    if all(len(runs) == len(subject.runs) for subject, runs in pairs):
        return cohort
    if not any(usable_runs):
        longest = max(len(run.valid) for subject in cohort.subjects for run in subject.runs)
        raise InputError(f"every scan is {reason}; the longest has {longest} frames. Lower it.")
    if dropped_count := sum(len(subject.runs) - len(runs) for subject, runs in pairs if runs):
        note = f"{dropped_count} runs of subjects who have other runs were dropped as {reason}."
        cohort = replace(cohort, notes=(*cohort.notes, note))
    cohort = cohort.map_subjects(lambda row, _: filtered[row])
    rows = [row for row, runs in enumerate(usable_runs) if not runs]
    return cohort.exclude_subjects(dict.fromkeys(rows, f"the scan is {reason}"))
