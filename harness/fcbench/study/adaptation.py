"""Adapting configurations to a cohort's scans: their kind, timing and constant regions."""

from collections.abc import Sequence
from functools import cache
from itertools import takewhile

from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.scans.runs import DELETED_FRAMES_REASON
from fcbench.cohorts.screening.checks import find_indefinite_rows
from fcbench.errors import convert_errors
from fcbench.formatting import format_truncated_list
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import ModelSpec, ViewSpec
from fcbench.study.scan_lengths import cut_runs
from fcbench_services.domain.frequencies import get_sampling_mismatch_reason, validate_bands
from fcbench_services.domain.parameters import Value
from fcbench_services.domain.people import Kind, Person, find_constant_regions
from fcbench_services.domain.stages import Role, Stages, StageSpec, Trait

IMPUTATION_STEP = "fill-mean"
PRECOMPUTED = "precomputed"


def get_scan_mismatch_reason(cohort: Cohort, spec: ModelSpec, stages: Stages) -> str | None:
    """Return why a candidate or member of `spec` cannot take the cohort's kind of scans."""
    inputs = dict.fromkeys(
        (view, candidate.predictor.name)
        for candidate in spec.all_candidates
        for _, view in candidate.views
        if view.connectivity
    )
    checks = _get_change_mismatch_reason, _get_view_mismatch_reason
    reasons = (check(cohort, *pair, stages) for pair in inputs for check in checks)
    return next(filter(None, reasons), None)


def _get_view_mismatch_reason(
    cohort: Cohort, view: ViewSpec, predictor: str, stages: Stages
) -> str | None:
    scans, estimator = cohort.scans[view.atlas], stages[view.stages[0].name]
    if scans.kind is Kind.SERIES:
        if estimator.takes is Kind.SERIES:
            return _get_cohort_timing_reason(scans.subjects, view, stages)
        return f"{estimator.name} needs `matrices`, and the dataset holds time series"
    if estimator.takes is Kind.SERIES:
        if Trait.TAKES_MATRICES not in estimator.traits:
            return f"{estimator.name} needs time series, and the dataset holds matrices"
        if scans.kind is Kind.MATRIX:
            reason = "`frames` needs time series, and the dataset holds matrices"
            return None if view.stages[0].get("frames") is None else reason
        swapped = view._replace(connectivity=StageSpec(PRECOMPUTED))
        can_swap = PRECOMPUTED in stages and not _get_view_mismatch_reason(
            cohort, swapped, predictor, stages
        )
        hint = f", or give this method `set: {{connectivity: {PRECOMPUTED}}}`" * can_swap
        return (
            f"{estimator.name} needs time series or correlations, and the dataset's matrices are "
            f"raw. To take them as they are, list the method `{PRECOMPUTED}`{hint}"
        )
    consumers = [stages[view.features.name], stages[predictor]]
    for info in consumers:
        if unsupported := info.find_unsupported_layout(scans.subjects[0].directed, ()):
            reason = f"{info.name} does not take {unsupported} matrices"
            hint = "; if it reads both triangles, declare `takes_directed = True`"
            return reason + hint if info.plugin_file else reason
    for info in consumers:
        if info.takes is Kind.COVARIANCE and (rows := list(find_indefinite_rows(scans))):
            return (
                f"{info.name} needs positive definite matrices, and those of {len(rows):,} of "
                f"{len(cohort):,} subjects are not: "
                f"{format_truncated_list((cohort.ids[row] for row in rows), 3)}"
            )
    return None


def _get_change_mismatch_reason(
    cohort: Cohort, view: ViewSpec, predictor: str, stages: Stages
) -> str | None:
    """Return why the view's features cannot be subtracted between the cohort's two sessions."""
    if not cohort.change:
        return None
    if (kind := stages[predictor].takes) in (Kind.SERIES, Kind.COVARIANCE):
        return f"{predictor} takes a {kind}, which the difference of two sessions is not"
    for spec in view.stages[:2]:
        if Trait.TAKES_CHANGES not in stages[spec.name].traits:
            return f"{spec.name} does not take the change between two sessions"
    return None


def get_timing_mismatch_reason(subject: Person, view: ViewSpec, stages: Stages) -> str | None:
    """Return why `view` cannot take the deleted frames or the TR of `subject`."""
    for spec in view.stages:
        info, values = stages[spec.name], dict(spec.values)
        reads_order = info.gives is Kind.SEQUENCE or Trait.READS_FRAME_ORDER in info.traits
        if reads_order and subject.has_deleted_frames:
            return DELETED_FRAMES_REASON
        if Trait.READS_FREQUENCIES in info.traits:
            if reason := get_sampling_mismatch_reason(values, subject.tr):
                return f"{info.name} {reason}"
            with convert_errors("{}."):
                validate_bands(info.name, values, subject.tr)
    return None


def _get_cohort_timing_reason(
    subjects: Sequence[Person], view: ViewSpec, stages: Stages
) -> str | None:
    by_timing = {(subject.tr, subject.has_deleted_frames): subject for subject in subjects}
    reasons = {key: get_timing_mismatch_reason(s, view, stages) for key, s in by_timing.items()}
    if (reason := next(filter(None, reasons.values()), None)) is None:
        return None
    count = sum(reasons[subject.tr, subject.has_deleted_frames] == reason for subject in subjects)
    return reason + f" ({count:,} of {len(subjects):,} subjects)" * (count < len(subjects))


def add_imputation(view: ViewSpec, stages: Stages) -> ViewSpec:
    """Insert `fill-mean` after a feature method that masks, and after the adjustment.

    Adjusting an imputed value would subtract a site effect that the value does not contain.
    """
    if Trait.MASKS_CONSTANT_REGIONS not in stages[view.features.name].traits:
        return view
    adjustments = tuple(
        takewhile(lambda step: Trait.READS_COVARIATES in stages[step.name].traits, view.steps)
    )
    remaining = (step for step in view.steps[len(adjustments) :] if step.name != IMPUTATION_STEP)
    return view._replace(steps=(*adjustments, stages[IMPUTATION_STEP].build_spec({}), *remaining))


def plan_imputation(
    cohort: Cohort, configurations: Sequence[Configuration], stages: Stages
) -> list[Configuration]:
    """Apply `add_imputation` to the views of each atlas in which a run has a constant region."""

    @cache
    def has_constant_regions(atlas: str, frames: Value) -> bool:
        scans, cut = cohort.scans[atlas], StageSpec("").with_values(frames=frames)
        runs = (run for subject in scans.subjects for run in cut_runs(subject, cut))
        return any(find_constant_regions(run, scans.kind) for run in runs)

    def update_view(view: ViewSpec) -> ViewSpec:
        estimator = view.connectivity
        is_affected = estimator and has_constant_regions(view.atlas, estimator.get("frames"))
        return add_imputation(view, stages) if is_affected else view

    return [configuration.map_views(update_view) for configuration in configurations]


def masks_constant_regions(spec: ModelSpec, stages: Stages) -> bool:
    """Return whether no candidate or member of `spec` can learn which regions are constant."""
    # Steps only adjust, select and scale, which is linear.
    return all(
        Trait.MASKS_CONSTANT_REGIONS in stages[stage.name].traits
        and stage.get("kernel") in (None, "linear")
        for candidate in spec.all_candidates
        for _, view in candidate.views
        if view.connectivity
        for stage in (*view.stages, candidate.predictor)
        if stages[stage.name].role is not Role.STEP
    )
