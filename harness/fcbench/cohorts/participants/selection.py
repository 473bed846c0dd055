"""Selecting a dataset's subjects, and extracting their targets and covariates."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Exclusion, Finding
from fcbench.cohorts.participants.codes import (
    decode_table,
    recode_column,
    reject_codes_in_covariates,
)
from fcbench.cohorts.participants.conditions import (
    describe_values,
    match_where,
    require_excluded_values,
)
from fcbench.cohorts.participants.ids import (
    are_consecutive,
    compute_natural_sort_key,
    match_ids,
    parse_numeric_id,
)
from fcbench.cohorts.participants.locations import ScanLocation, locate_files, locate_in_stack
from fcbench.cohorts.participants.sessions import (
    group_by_session,
    match_session_rows,
    select_session_runs,
)
from fcbench.cohorts.participants.table import find_id_column, read_participants
from fcbench.cohorts.participants.targets import read_outcomes, read_targets
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError, prefix_errors
from fcbench.formatting import format_truncated_list
from fcbench.readers.files import get_placeholders, is_id_pattern
from fcbench.readers.scan import MAX_TR_SECONDS
from fcbench.readers.tables import (
    canonicalize_cell,
    find_column,
    get_column,
    has_column,
    is_numeric_column,
    parse_measurements,
    parse_numbers,
    unify_variants,
)
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.regression import RegressionTask
from fcbench.tasks.task import Task
from fcbench_services.domain.limits import MAX_SUBJECTS

# The braces prevent a collision with the table's columns.
ID_COLUMN = "{id}"
TARGET_COLUMN = "{target}"
_MATCH_ORDER_HINT = (
    "If the files are numbered in the order of the table's rows, add `match: order`."
)

UNKNOWN_SITE = "unknown"


@dataclass(frozen=True)
class Participants:
    """The selected subjects, before their scans are read."""

    rows: pd.DataFrame
    """The selected rows of the table, with the path placeholders. A subject can have several."""
    locations: dict[str, list[ScanLocation]]
    """Each subject's runs, sorted by ID."""
    sessions: dict[str, dict[str, list[ScanLocation]]]
    """The same subjects' runs by session, including those that `session` does not select."""
    excluded: list[Exclusion]
    task: Task
    outcomes: pd.DataFrame
    """See `Cohort.outcomes`."""
    is_numbered: bool
    """Whether the dataset has no IDs, so that subjects were numbered sequentially."""
    findings: list[Finding]


def select_participants(spec: DatasetSpec, labelled: bool) -> Participants:
    """Match the table to the scans, apply `where`, and read the targets if `labelled`."""
    participants_table, findings = read_participants(spec)
    table, locations, unmatched_ids, has_ids = _match_rows_to_scans(spec, participants_table)
    path_columns, path_findings = decode_table(spec, _extract_path_columns(table, locations), "id")
    table = table.assign(**{name: path_columns[name].to_numpy() for name in path_columns.columns})
    for name in spec.recode if labelled else ():
        get_column(table, name, "recode")
    if len(locations) > MAX_SUBJECTS:
        raise InputError(f"{len(locations):,} subjects exceed the limit of {MAX_SUBJECTS:,}.")
    reasons = pd.Series("", index=table.index, dtype=object)
    details = reasons.copy()

    def exclude_rows(
        rows: pd.Series, reason: pd.Series | str, detail: pd.Series | str = ""
    ) -> None:
        details.mask(rows & (reasons == ""), detail, inplace=True)
        reasons.mask(rows & (reasons == ""), reason, inplace=True)

    ids = table[ID_COLUMN]
    exclude_rows(ids == "", "no ID", " in " + table.index.to_series())
    has_files = ids.isin(locations)
    path_fields = get_placeholders(spec.data) if isinstance(spec.data, Path) else set()
    for name in spec.where:
        filters_runs = name.casefold() in path_fields and not has_column(table.columns, name)
        if filters_runs:
            cells = _extract_path_field(spec, name, list(chain(*locations.values())))
        else:
            cells = get_column(table, name, "where")
        if labelled:  # An unlabelled cohort need not contain the excluded values.
            require_excluded_values(spec, name, cells)
        if filters_runs:
            continue
        detail = " is " + cells.replace("", "missing")
        exclude_rows(~match_where(spec, name, cells), f"outside `where`: {name}", detail)
        if (reasons != "").all():
            raise InputError(f"`where` selects no subject. {describe_values(cells.rename(name))}.")
    all_runs = {subject_id: _filter_runs(spec, runs) for subject_id, runs in locations.items()}
    locations, missing_sessions = select_session_runs(spec, all_runs)
    missing = ids.map(lambda subject_id: missing_sessions.get(subject_id, ""))
    exclude_rows(missing != "", "no scan of session " + missing)
    exclude_rows(~match_session_rows(spec, table, ids), "a row of another session")
    task: Task = BinaryTask()
    targets, outcomes = pd.Series(0, table.index), pd.DataFrame()
    if labelled:
        columns = [get_column(table, name, spec.target_key) for name in spec.target_columns]
        target_cells = pd.concat(columns, axis=1)
        cells, is_blank = columns[0], (target_cells == "").all(axis=1)
        is_numeric = spec.target_key == "target" or spec.has_cutoff
        exclude_rows(~has_files & (is_blank | is_numeric), "no file")
        subject = "any outcome" if spec.outcomes else cells.name
        exclude_rows(is_blank, f"no value of {subject}" if is_numeric else "no label")
        task, targets, outcomes = _read_target_columns(spec, target_cells[reasons == ""], ids)
        other_label = "not among `classes`" if spec.classes else "neither positive nor negative"
        exclude_rows(targets.isna(), other_label, ": " + cells)
        # Not for new subjects: a saved model checks those against its training set.
        reject_codes_in_covariates(spec, table[has_files & (reasons == "")])
    exclude_rows(~has_files, "no file")
    exclude_rows(~ids.map(locations.get).astype(bool), "outside `where`: no such run")

    rows = table.assign(**{TARGET_COLUMN: targets})[reasons == ""]
    included = set(rows[ID_COLUMN])
    exclusions = [
        Exclusion(subject_id or location.rpartition(", ")[2], *reason)
        for location, subject_id, *reason in zip(ids.index, ids, reasons, details, strict=True)
        if subject_id not in included
    ]
    exclusions += [Exclusion(name, "not in the participants table") for name in unmatched_ids]
    subjects = sorted(included, key=compute_natural_sort_key)
    return Participants(
        rows=rows,
        locations={subject: locations[subject] for subject in subjects},
        sessions=group_by_session({subject: all_runs[subject] for subject in subjects}),
        excluded=exclusions,
        task=task,
        outcomes=outcomes,
        is_numbered=not has_ids,
        findings=findings + path_findings + _report_conflicting_rows(spec, rows),
    )


def _read_target_columns(
    spec: DatasetSpec, cells: pd.DataFrame, ids: pd.Series
) -> tuple[Task, pd.Series, pd.DataFrame]:
    """Return the task, the target of each row of `ids`, and `Cohort.outcomes`."""
    if spec.outcomes:
        outcomes = read_outcomes(spec, cells, ids)
        return RegressionTask(), ids.map(outcomes.bfill(axis=1).iloc[:, 0]), outcomes
    task, targets = read_targets(spec, cells.iloc[:, 0])
    return task, targets.reindex(ids.index), pd.DataFrame()


def _report_conflicting_rows(spec: DatasetSpec, rows: pd.DataFrame) -> list[Finding]:
    """Report confounds that differ between one ID's rows, which can indicate a mistyped ID."""
    repeated_rows = rows[rows[ID_COLUMN].duplicated(keep=False)]
    findings = []
    for name in spec.confounds if len(repeated_rows) else ():
        cells = get_column(repeated_rows, name, "confounds")
        values = cells.map(canonicalize_cell).where(cells != "")
        counts = values.groupby(repeated_rows[ID_COLUMN]).nunique()
        if len(conflicting_ids := counts.index[counts > 1]):
            text = (
                f"Several rows for one ID differ in {name} "
                f"({format_truncated_list(conflicting_ids, 3)}). Numbers are averaged, and of "
                "categories the alphabetically first is used."
            )
            findings.append(Finding(kind="several-rows", text=text))
    return findings


def _match_rows_to_scans(
    spec: DatasetSpec, table: pd.DataFrame | None
) -> tuple[pd.DataFrame, dict[str, list[ScanLocation]], list[str], bool]:
    """Return the table, the locations by ID, the unmatched file IDs, and whether IDs exist."""
    key = next(key for key in ("series", "matrices", "images") if getattr(spec, key) is not None)
    if is_id_pattern(spec.data):
        all_locations, has_ids = locate_files(spec, key), True
    else:
        all_locations, has_ids = locate_in_stack(spec, key, None if table is None else len(table))
    files = defaultdict(list)
    for location in all_locations:
        files[location.id].append(location)
    if table is None:
        table = pd.DataFrame({ID_COLUMN: list(files)}, index=list(files), dtype=object)
        table.attrs["source"] = "without `participants`, the path"
        matches = {file_id: file_id for file_id in files}
    elif has_ids and spec.match == "id":
        id_column = find_id_column(spec, table) or spec.id or "participant_id"
        ids = table[ID_COLUMN] = get_column(table, id_column, "id")
        if not (matches := match_ids(ids, files)):
            hint = f" {_MATCH_ORDER_HINT}" if are_consecutive(files) else ""
            raise InputError(
                f"`id`: no ID in the table ({format_truncated_list(ids, 3)}) is among the files' "
                f"({format_truncated_list(files, 3)}). Check the column, and the position of "
                f"{{id}} in `{key}`.{hint}"
            )
        _reject_off_by_one_ids(spec, set(ids), set(files), matches)
    else:
        matches = _match_by_order(spec, table, list(files), has_ids)
        has_ids = bool(find_id_column(spec, table))
    locations = {subject_id: files.pop(file_id) for subject_id, file_id in matches.items()}
    return table, locations, list(files), has_ids


def _reject_off_by_one_ids(
    spec: DatasetSpec, row_ids: set[str], file_ids: set[str], matches: dict[str, str]
) -> None:
    """Reject zero-based IDs matched to one-based IDs, which would shift every label."""
    matched_numbers = {n for n in map(parse_numeric_id, matches.values()) if n is not None}
    rows = {parse_numeric_id(name): name for name in row_ids - matches.keys()}
    files = {parse_numeric_id(name): name for name in file_ids - set(matches.values())}
    next_number = max(matched_numbers, default=-1) + 1
    for file, row in ((0, next_number), (next_number, 0)) if matched_numbers else ():
        if file in files and row in rows:
            raise InputError(
                f"{spec.data}: file {files[file]} has no row in the table, and the row of "
                f"{rows[row]} has no file. One side seems to count from 0 and the other from 1, "
                f"which would shift every label by one subject. {_MATCH_ORDER_HINT} If the IDs are "
                f"right, delete the row of {rows[row]}."
            )


def _match_by_order(
    spec: DatasetSpec, table: pd.DataFrame, file_ids: list[str], has_ids: bool
) -> dict[str, str]:
    if has_ids:
        file_ids = sorted(file_ids, key=compute_natural_sort_key)
        if not are_consecutive(file_ids):
            raise InputError(
                "`match: order` needs data without IDs, or files numbered from 0 or 1 without a "
                f"gap; these are {format_truncated_list(file_ids)}. Remove it, and name `id`."
            )
    if isinstance(spec.data, Path) and spec.match != "order" and not (spec.labels or spec.targets):
        raise InputError(
            f"{spec.data} contains no IDs. If the table's rows are in the same order as its "
            "subjects, add `match: order`."
        )
    if len(table) != len(file_ids):
        rows = f"{len(table)} {spec.target_key}s"
        raise InputError(f"the data contain {len(file_ids)} subjects, but there are {rows}.")
    name = spec.id or find_id_column(spec, table)
    table[ID_COLUMN] = get_column(table, name, "id") if name else file_ids
    if len(repeated := table[ID_COLUMN][table[ID_COLUMN].duplicated()]):
        raise InputError(
            f"the IDs {format_truncated_list(repeated.unique())} repeat. Give each entry a unique "
            "ID, and keep one subject's entries together with `group`."
        )
    return dict(zip(table[ID_COLUMN], file_ids, strict=True))


def _extract_path_columns(
    table: pd.DataFrame, locations: dict[str, list[ScanLocation]]
) -> pd.DataFrame:
    """Return a column for each placeholder that is constant within every subject's files."""
    fields = {}
    for name in next(iter(locations.values()))[0].fields if locations else ():
        values = {key: {run.fields[name] for run in runs} for key, runs in locations.items()}
        if not has_column(table.columns, name) and all(len(v) == 1 for v in values.values()):
            fields[name] = [min(values.get(subject_id, [""])) for subject_id in table[ID_COLUMN]]
    return pd.DataFrame(fields, table.index, dtype=object)


def _extract_path_field(spec: DatasetSpec, name: str, runs: list[ScanLocation]) -> pd.Series:
    cells = [run.fields[name.casefold()] for run in runs]
    return recode_column(spec, pd.Series(cells, [run.id for run in runs], object, name))


def _filter_runs(spec: DatasetSpec, runs: list[ScanLocation]) -> list[ScanLocation]:
    for name in spec.where:
        if runs and name.casefold() in runs[0].fields.keys() - {"id"}:
            is_match = match_where(spec, name, _extract_path_field(spec, name, runs))
            runs = list(compress(runs, is_match))
    return runs


def extract_attributes(spec: DatasetSpec, participants: Participants) -> pd.DataFrame:
    """Return the target, site, group and TR by ID. A subject's rows must agree on them."""
    rows = participants.rows
    sites = _extract_category(spec, rows, "site", spec.site, spec.sites is not None)
    merges = spec.merge_sites.items()
    new_names = {canonicalize_cell(old): new for new, old_names in merges for old in old_names}
    merged_sites = sites.map(lambda site: new_names.get(canonicalize_cell(site), site))
    if (sites != "").any():
        merged_sites = merged_sites.replace("", UNKNOWN_SITE)
    attributes = pd.DataFrame(
        {
            ID_COLUMN: rows[ID_COLUMN],
            "target": rows[TARGET_COLUMN],
            "site": merged_sites,
            "group": _extract_category(spec, rows, "group", spec.group, spec.groups is not None),
            "tr": _extract_repetition_times(spec, rows, sites, merged_sites),
        }
    ).drop_duplicates()
    if len(conflicts := attributes[ID_COLUMN][attributes[ID_COLUMN].duplicated(keep=False)]):
        raise InputError(
            f"the rows of {format_truncated_list(conflicts.unique())} disagree on "
            f"{spec.target_key}, site, group or TR (see "
            f"{format_truncated_list(conflicts.index, 2)}). Correct them, or pick one row each "
            "with `where`. For repeated visits, give each a unique ID, and name the subject's "
            "column as `group`."
        )
    return attributes.set_index(ID_COLUMN).loc[list(participants.locations)]


def extract_confounds(spec: DatasetSpec, participants: Participants) -> pd.DataFrame:
    """Return the confounds by ID. Numeric values are averaged over a subject's rows."""
    confounds = {}
    for name in spec.confounds:
        cells = get_column(participants.rows, name, "confounds")
        if cells.name in (find_column(participants.rows.columns, t) for t in spec.target_columns):
            role = "an outcome in `target`" if spec.outcomes else f"the {spec.target_key} itself"
            raise InputError(f"`confounds`: {name} is {role}. Remove it.")
        if not has_column(spec.categories, name) and is_numeric_column(cells):
            confounds[name] = parse_measurements(cells).groupby(participants.rows[ID_COLUMN]).mean()
        else:
            texts = pd.Series(unify_variants(cells), cells.index, dtype="str").replace("", np.nan)
            confounds[name] = texts.groupby(participants.rows[ID_COLUMN]).min()
    return pd.DataFrame(confounds, index=list(participants.locations))


def extract_motion(
    spec: DatasetSpec, participants: Participants, *, is_required: bool
) -> pd.Series | None:
    """Return the column `spec.motion` by ID, averaged over a subject's rows.

    Unless it `is_required`, an absent or invalid column gives None, since few models read it.
    """
    if spec.motion is None:
        return None
    try:
        cells = get_column(participants.rows, spec.motion, "motion")
        with prefix_errors("`motion`"):
            values = parse_measurements(cells)
        if values.isna().all():
            raise InputError(f"`motion`: {cells.name} has no value for any selected subject.")
    except InputError:
        if is_required:
            raise
        return None
    return values.groupby(participants.rows[ID_COLUMN]).mean()


def _extract_category(
    spec: DatasetSpec, rows: pd.DataFrame, key: str, name: str | None, is_listed: bool
) -> pd.Series:
    """Return column `name`, or else the list or path placeholder named after `key`."""
    in_path = isinstance(spec.data, Path) and key in get_placeholders(spec.data)
    if name is None and not (is_listed or in_path):
        return pd.Series("", rows.index, dtype=object)
    return pd.Series(unify_variants(get_column(rows, name or key, key)), rows.index, dtype=object)


def _extract_repetition_times(
    spec: DatasetSpec, rows: pd.DataFrame, sites: pd.Series, merged_sites: pd.Series
) -> pd.Series:
    if isinstance(spec.tr, str):
        seconds = parse_numbers(get_column(rows, spec.tr, "tr"))
        if len(invalid := seconds[(seconds <= 0) | (seconds >= MAX_TR_SECONDS)]):
            location, value = next(invalid.items())
            raise InputError(f"{location}: `tr` must be in seconds; got {value:g}.")
        return seconds
    if not isinstance(spec.tr, dict):
        return pd.Series(spec.tr, rows.index, dtype=float)
    if (sites == "").all():
        raise InputError("`tr` is given by site, so `site` must name the column of sites.")
    by_site = {canonicalize_cell(site): seconds for site, seconds in spec.tr.items()}
    seconds = sites.map(canonicalize_cell).map(by_site)
    seconds = seconds.fillna(merged_sites.map(canonicalize_cell).map(by_site))
    if missing_sites := sorted(set(merged_sites[seconds.isna()])):
        raise InputError(f"`tr` lacks the sites {format_truncated_list(missing_sites)}.")
    return seconds
