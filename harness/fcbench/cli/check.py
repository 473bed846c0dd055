"""`fcbench check`: an overview of each cohort, and the study's estimated cost."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import starmap
from pathlib import Path

import numpy as np
import pandas as pd
from rich.console import Group, RenderableType
from rich.table import Table

from fcbench.analyses.cost import estimate_cost
from fcbench.cli import START_TIME
from fcbench.cohorts.cohort import Cohort, ScanSet
from fcbench.cohorts.participants.sessions import describe_sessions
from fcbench.cohorts.screening.quality import compute_constant_region_mask
from fcbench.console import PlainConsole, build_table, sanitize_text
from fcbench.errors import prefix_errors
from fcbench.evaluation.plan import DatasetPlan
from fcbench.formatting import format_truncated_list, join_words
from fcbench.session import open_session
from fcbench.statistics.descriptive import (
    compute_rank_p_value,
    compute_subgroup_p_value,
    is_continuous,
    select_independent_rows,
)
from fcbench.study.study import load_study
from fcbench_services.domain.people import Kind

_MAX_LISTED_SITES = 30


def check_study(file: Path, workers: int | None) -> None:
    study, console = load_study(file).override(workers=workers), PlainConsole()
    with open_session(study) as session, prefix_errors(study.origin):
        for plan in session.plans:
            console.print(render_overview(plan.evaluation.cohort), "")
            for line in _describe_skipped(plan):
                console.print(line, style="yellow")
        estimate = estimate_cost(session)
    # A run repeats this command's imports, loading and planning.
    seconds = estimate.seconds + time.monotonic() - START_TIME
    header = ["dataset", "analysis", "methods", "configurations", "fits", "CPU time"]
    rows = [
        (
            *cost[:2],
            ", ".join(cost.methods),
            cost.configuration_count,
            f"{cost.fit_count:,}",
            _format_duration(cost.seconds),
        )
        for cost in estimate.analyses
    ]
    console.print(build_table("Work", header, rows))
    fit_count = sum(cost.fit_count for cost in estimate.analyses)
    console.print(
        f"The study is valid. Its {fit_count:,} fits should take about "
        f"{_format_duration(seconds)} and {estimate.memory_bytes / 1e9:.1f} GB, with "
        f"{estimate.worker_count} worker{'s' * (estimate.worker_count > 1)}."
    )
    stage_names = {name for cost in estimate.analyses for w in cost.work for name in w.stage_names}
    if plugin_names := sorted(stage_names & session.progress.model.plugin_names):
        note = f"That omits the cost of {join_words(plugin_names)}, which only a run measures."
        console.print(note)


def _describe_skipped(plan: DatasetPlan) -> Iterator[str]:
    """Name each skipped method, or its skipped cells if others run."""
    running = {configuration.method for configuration in plan.evaluation.configurations}
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    for configuration, reason in plan.skipped.items():
        labels[configuration.method, reason].append(configuration.label)
    for (method, reason), cells in labels.items():
        names = format_truncated_list(cells, 3) if method in running else method
        yield f"{names} will be skipped: {reason}."


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def render_overview(cohort: Cohort) -> RenderableType:
    atlases = {f" on {name}" if name else "": scans for name, scans in cohort.atlases.items()}
    sizes = (f"{len(scans.regions.names)} regions{suffix}" for suffix, scans in atlases.items())
    headline = f"{cohort.name}: {cohort.task.describe_cohort(cohort.target)}; {join_words(sizes)}"
    warnings = {finding.text for finding in cohort.findings if finding.in_verdict}
    notes = [
        *starmap(_describe_constant_regions, atlases.items()),
        *_describe_groups(cohort),
        *describe_sessions(cohort),
        *cohort.notes,
    ]
    builders = _build_site_table, _build_confound_table, _build_exclusion_table
    return Group(
        sanitize_text(headline, "bold"),
        *map(sanitize_text, starmap(_describe_regions, atlases.items())),
        *(table for build in builders if (table := build(cohort)).row_count),
        *(sanitize_text(note, "yellow" if note in warnings else "") for note in notes),
    )


def _describe_regions(atlas_suffix: str, scans: ScanSet) -> str:
    """List the first and last names, where an extra column or an off-by-one error is visible."""
    names = scans.regions.names
    displayed_names = names if len(names) <= 6 else [*names[:3], "…", *names[-3:]]
    return f"Regions{atlas_suffix}: {', '.join(displayed_names)}."


def _build_site_table(cohort: Cohort) -> Table:
    subgroups, sites, rows = cohort.task.get_subgroup_masks(cohort.target), set(cohort.sites), []
    for site in sorted(sites)[:_MAX_LISTED_SITES]:
        indices = np.flatnonzero(np.array(cohort.sites) == site)
        subjects = [cohort.subjects[index] for index in indices.tolist()]
        frames = [len(run.valid) for subject in subjects for run in subject.runs]
        ranges: tuple[Sequence[float], ...] = (
            frames if cohort.kind is Kind.SERIES else [],
            [len(subject.runs) for subject in subjects],
            [subject.tr for subject in subjects if subject.tr],
        )
        sizes = (mask[indices].sum() for mask in subgroups.values())
        warning = cohort.task.describe_site_warning(cohort.target[indices])
        rows.append([site or "all", *sizes, *map(_format_range, ranges), warning])
    if len(sites) > _MAX_LISTED_SITES:
        rows.append([f"and {len(sites) - _MAX_LISTED_SITES} more"])
    return build_table("", ["site", *subgroups, "frames", "runs", "TR (s)", ""], rows)


def _format_range(values: Sequence[float]) -> str:
    return "–".join(f"{end:g}" for end in sorted({min(values), max(values)})) if values else "–"


def _build_confound_table(cohort: Cohort) -> Table:
    """Compare the subgroups on the confounds, the site and the quality measures."""
    subgroups = cohort.task.get_subgroup_masks(cohort.target)
    masks, groups = list(subgroups.values()), cohort.groups
    columns = [(str(name), column) for name, column in cohort.confounds.items()]
    if len(set(cohort.sites)) > 1:
        columns.append(("site", pd.Series(cohort.sites)))
    measures = [(name, cohort.quality.measures[name]) for name in cohort.quality.varying_measures]
    rows = []
    for index, (name, column) in enumerate([*columns, *measures]):
        is_measure, samples = index >= len(columns), [column[mask].dropna() for mask in masks]
        cells, p_value = ["–"] * len(masks), np.nan
        if is_measure and all(map(len, samples)):
            observed = (mask & column.notna().to_numpy() for mask in masks)
            independent = [column.iloc[i] for i in select_independent_rows(observed, groups)]
            cells = list(map(_format_mean_and_sd, samples))
            p_value = compute_rank_p_value(independent)
        elif min(map(len, samples)) > 1:
            cells = [_format_sample(sample, column) for sample in samples]
            p_value = compute_subgroup_p_value(column, masks, groups)
        p_text = "–" if np.isnan(p_value) else f"{p_value:.2g}"
        rows.append([name, *cells, p_text, column.isna().sum()])
    return build_table("", ["confound", *subgroups, "p", "missing"], rows)


def _format_mean_and_sd(values: pd.Series) -> str:
    digits = 4 if values.mean() >= 100 else 3
    return f"{values.mean():.{digits}g} ± {values.std():.{digits - 1}g}"


def _format_sample(sample: pd.Series, column: pd.Series) -> str:
    """Format the mean of a `sample` from `column`, or its count of each of a few levels."""
    if is_continuous(column):
        return _format_mean_and_sd(sample)
    if len(levels := sorted(column.dropna().unique())) > 4:
        return f"{sample.nunique()} values"
    names = {level: f"{level:g}" if isinstance(level, float) else level for level in levels}
    return ", ".join(f"{name}: {(sample == level).sum()}" for level, name in names.items())


def _build_exclusion_table(cohort: Cohort) -> Table:
    """Count the excluded subjects by the kind of reason."""
    by_kind = defaultdict(list)
    for exclusion in cohort.excluded:
        by_kind[exclusion.kind].append(exclusion.id)
    rows = [
        [kind, len(ids), format_truncated_list(dict.fromkeys(ids), 3)]
        for kind, ids in by_kind.items()
    ]
    return build_table("", ["excluded", "subjects", "IDs"], sorted(rows, key=str))


def _describe_constant_regions(atlas_suffix: str, scans: ScanSet) -> str:
    is_constant = np.array([compute_constant_region_mask(subject) for subject in scans.subjects])
    if not is_constant.any():
        return f"No constant regions{atlas_suffix}."
    counts = is_constant.sum(axis=0)
    regions = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    region_list = format_truncated_list(
        (f"{scans.regions.names[region]} ({counts[region]})" for region in regions), 5
    )
    return (
        f"Subjects with constant regions{atlas_suffix}, whose edges count as "
        f"missing: {is_constant.any(axis=1).sum()}. In {region_list}."
    )


def _describe_groups(cohort: Cohort) -> list[str]:
    sizes = np.bincount(cohort.groups)
    if sizes.max() == 1:
        is_reported = any(finding.kind in ("copies", "overlap") for finding in cohort.findings)
        return [] if is_reported else ["A search for duplicates and rescans found none."]
    return [
        "Families, sessions or duplicates, each kept in one fold: "
        f"{np.count_nonzero(sizes > 1)}, with {sizes[sizes > 1].sum()} subjects."
    ]
