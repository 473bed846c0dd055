"""Applying a dataset's `session` to its files and to the rows of its table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.participants.ids import compute_natural_sort_key
from fcbench.cohorts.participants.locations import ScanLocation
from fcbench.cohorts.spec import DatasetSpec, ParticipantsSpec
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.readers.tables import canonicalize_cell, find_first_column

Locations = Mapping[str, Sequence[ScanLocation]]
"""Each subject's runs, by ID."""

SESSION_COLUMNS = ("session", "session_id")
_PREFIX = re.compile(r"ses(?:sion)?[-_ ]|ses(?:sion)?(?=\d)", re.IGNORECASE)


def canonicalize_session(name: str) -> str:
    """Map `ses-01`, `01` and `1` to one key."""
    prefix = _PREFIX.match(name)
    return canonicalize_cell(name[prefix.end() :] if prefix else name)


def group_by_session(locations: Locations) -> dict[str, dict[str, list[ScanLocation]]]:
    """Return the runs by session, in natural order, and then by subject ID."""
    runs = [(key, run) for key, runs in locations.items() for run in runs if run.session]
    # Of the variants of one session, the first in sort order names it.
    names = {canonicalize_session(n): n for n in sorted({r.session for _, r in runs}, reverse=True)}
    groups: dict[str, dict[str, list[ScanLocation]]] = {
        name: {} for name in sorted(names.values(), key=compute_natural_sort_key)
    }
    for subject_id, run in runs:
        groups[names[canonicalize_session(run.session)]].setdefault(subject_id, []).append(run)
    return groups


def select_session_runs(
    spec: DatasetSpec, locations: Locations
) -> tuple[dict[str, list[ScanLocation]], dict[str, str]]:
    """Return the runs that `spec.session` selects, and the session that an ID lacks, if any.

    The runs of a change's baseline come first.
    """
    if not spec.session_names:
        return {subject_id: list(runs) for subject_id, runs in locations.items()}, {}
    if not (groups := group_by_session(locations)):
        raise InputError(
            "`session`: the files name no session. Write {session} at its position in the path, as "
            "in data/sub-{id}_ses-{session}.csv."
        )
    by_key = {canonicalize_session(name): runs_by_id for name, runs_by_id in groups.items()}
    selected: dict[str, list[ScanLocation]] = {subject_id: [] for subject_id in locations}
    missing_sessions: dict[str, str] = {}
    for index, name in enumerate(spec.session_names):
        if (runs_by_id := by_key.get(canonicalize_session(name))) is None:
            files = "files that `where` selects" if spec.where else "files"
            raise InputError(
                f"`session`: no file is of session {name!r}. The {files} have "
                f"{format_truncated_list(groups)}."
            )
        is_baseline = bool(spec.change) and index == 0
        for subject_id, runs in runs_by_id.items():
            selected[subject_id] += [replace(run, is_baseline=is_baseline) for run in runs]
        missing_sessions |= dict.fromkeys(locations.keys() - runs_by_id.keys(), name)
    if spec.change and len(set(map(canonicalize_session, spec.change))) == 1:
        raise InputError(f"`session`: `change` needs two sessions; got {spec.change[0]} twice.")
    return selected, missing_sessions


def describe_sessions(cohort: Cohort) -> list[str]:
    """Describe how the cohort's sessions are used, if it has several."""
    names = format_truncated_list(cohort.session_names, 5)
    if cohort.change:
        baseline, follow_up = cohort.change
        return [
            f"Each feature is that of session {follow_up} minus that of session {baseline}, so a "
            "stronger connection is one that increased more."
        ]
    if len(cohort.session_names) < 2:
        return []
    if cohort.session:
        return [f"Of the sessions {names}, prediction uses {cohort.session[0]}."]
    return [f"The sessions {names} are pooled as runs. `session` selects one, or a change."]


def match_session_rows(spec: ParticipantsSpec, table: pd.DataFrame, ids: pd.Series) -> pd.Series:
    """Return the mask of the rows that are of a selected session, or of none in particular.

    A table with one row per subject describes all sessions, whichever one it names.
    """
    column = find_first_column(table.columns, SESSION_COLUMNS)
    if column is None or not spec.session_names or ids[ids != ""].is_unique:
        return pd.Series(True, table.index)
    keys = ["", *map(canonicalize_session, spec.session_names)]
    return table[column].map(canonicalize_session).isin(keys)
