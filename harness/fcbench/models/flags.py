"""Flagging the subjects who differ from a model's training set."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fcbench.cohorts.cohort import MOTION_MEASURE, Cohort
from fcbench.formatting import format_truncated_list
from fcbench.models.schema import FLAGGED_DISTANCE, Schema, count_valid_frames, get_motion
from fcbench.study.model_spec import ViewSpec
from fcbench_services.domain.people import Kind, find_constant_regions
from fcbench_services.domain.stages import Stages

FLAGS_COLUMN = "flags"
FLAG_TOLERANCE = 0.1
"""The fraction by which a scan's length or TR may be outside the training range."""


class Flag(NamedTuple):
    name: str
    rows: ArrayLike
    """A mask of the subjects who have the flag."""
    explanation: str


def find_flags(
    schema: Schema, cohort: Cohort[Any], views: Sequence[ViewSpec], stages: Stages
) -> list[Flag]:
    """Find the flags of any subject in `cohort`, all of whom must be scorable."""
    flags = [*_check_sites(schema, cohort), *_check_confounds(schema, cohort)]
    for name in dict.fromkeys(view.atlas for view in views if view.connectivity):
        estimators = (view.connectivity for view in views if view.atlas == name)
        is_truncated = all(estimator.get("frames") for estimator in estimators if estimator)
        flags += _check_scans(schema, cohort, name, is_truncated)
    if schema.repetition_times and any(
        stages[view.connectivity.name].plugin_file for view in views if view.connectivity
    ):
        lacks_tr = [subject.tr is None for subject in cohort.subjects]
        explanation = "The connectivity plug-in gets tr=None, but got a TR in training."
        flags.append(Flag("missing TR", lacks_tr, explanation))
    return [flag for flag in flags if np.any(flag.rows)]


def describe_flags(flags: Sequence[Flag]) -> list[str]:
    notes = (f"Flagged `{f.name}`: {np.count_nonzero(f.rows)}. {f.explanation}" for f in flags)
    return list(dict.fromkeys(notes))


def format_flags(flags: Sequence[Flag], subject_count: int) -> list[str]:
    """Join the names of each subject's flags."""
    masks = [(flag.name, np.asarray(flag.rows)) for flag in flags]
    names = ((name for name, mask in masks if mask[row]) for row in range(subject_count))
    return ["; ".join(dict.fromkeys(row_names)) for row_names in names]


def _check_sites(schema: Schema, cohort: Cohort[Any]) -> Iterator[Flag]:
    is_unseen = np.array([*schema.sites.values(), 0])[schema.encode_sites(cohort)] < 2
    counts = Counter(np.array(cohort.sites)[is_unseen])
    sites = format_truncated_list(
        f"{site or 'no site given'} ({count})" for site, count in counts.items()
    )
    treatment = "This model makes no adjustment for site."
    if schema.reads_covariates:
        treatment = "Such a site is treated as the average site."
    yield Flag(
        "unseen site",
        is_unseen,
        f"Sites that the model has not seen: {sites}. {treatment} Expect lower accuracy there, and "
        "possibly a miscalibrated threshold.",
    )


def _check_confounds(schema: Schema, cohort: Cohort[Any]) -> Iterator[Flag]:
    if MOTION_MEASURE in schema.quality_measures:
        explanation = "They get the training median, unless `motion` or `confounds_files` gives it."
        yield Flag(f"missing {MOTION_MEASURE}", np.isnan(get_motion(cohort)), explanation)
    table = schema.parse_confounds(cohort)
    for confound in schema.confounds:
        values = table[confound.name]
        yield Flag(f"missing {confound.name}", values.isna(), "They get the training median.")
        if confound.range:
            yield Flag(
                f"unusual {confound.name}",
                confound.compute_distance(values) > FLAGGED_DISTANCE,
                "The training range was {:g} to {:g}; check the unit.".format(*confound.range),
            )


def _check_scans(
    schema: Schema, cohort: Cohort[Any], atlas_name: str, is_truncated: bool
) -> Iterator[Flag]:
    """Check the scans on one atlas. With `is_truncated`, every estimator limits their length."""
    atlas = schema.atlases[atlas_name]
    subjects = atlas.select_regions(cohort.scans[atlas_name])
    yield Flag(
        "constant region",
        [any(find_constant_regions(run, schema.kind) for run in s.runs) for s in subjects],
        "The method imputes or zeroes that region's connectivity, which can shift the score.",
    )
    if schema.kind is not Kind.SERIES:
        return
    frame_counts = np.array(list(map(count_valid_frames, subjects)))
    yield Flag(
        "short scan",
        frame_counts < (1 - FLAG_TOLERANCE) * atlas.shortest_scan,
        f"The shortest training scan had {atlas.shortest_scan} valid frames, so scores may be "
        "noisier or shifted.",
    )
    # Format 1 records only the shortest scan.
    longest = atlas.longest_scan or atlas.shortest_scan
    max_frames = (1 + FLAG_TOLERANCE if atlas.longest_scan else 2) * longest
    yield Flag(
        "long scan",
        (frame_counts > max_frames) & (not is_truncated),
        f"The {'longest' if atlas.longest_scan else 'shortest'} training scan had {longest} valid "
        "frames, so scores may be shifted.",
    )
    if training_trs := schema.repetition_times:
        trs = np.array([subject.tr or np.nan for subject in subjects])
        low = (1 - FLAG_TOLERANCE) * min(training_trs)
        high = (1 + FLAG_TOLERANCE) * max(training_trs)
        yield Flag(
            "other TR",
            (trs < low) | (trs > high),
            f"The TR was {format_truncated_list(training_trs)} s in training, so the same number "
            "of frames covers a different duration.",
        )
