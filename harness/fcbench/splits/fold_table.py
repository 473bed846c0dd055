"""Reading user-supplied folds from a table of `id`, `fold` and optionally `repeat`."""

from pathlib import Path

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.participants.ids import compute_natural_sort_key, match_ids
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.readers.tables import find_column, get_column, parse_number, read_table, unify_variants
from fcbench_services.domain.arrays import IntArray


def read_folds(path: Path, cohort: Cohort) -> list[IntArray]:
    """Return each subject's test fold, per repeat. IDs outside `cohort` are ignored."""
    table = read_table(path, ["id", "fold", "repeat"])
    ids = get_column(table, "id", "cv.file")
    cohort_ids = match_ids(ids, cohort.ids)
    table = table[ids.isin(cohort_ids)]
    if table.empty:
        raise InputError(
            f"{path}: no ID is in dataset {cohort.name!r}, whose IDs are "
            f"{format_truncated_list(cohort.ids)}."
        )
    folds = get_column(table, "fold", "cv.file")
    if folds.str.casefold().isin(["train", "training"]).any():
        raise InputError(
            f"{path}: `fold` names the fold in which a subject is tested, so it cannot be 'train'. "
            "For one training set and one test set, use `scheme: cross-dataset`."
        )
    repeats = np.zeros(len(table), int)
    if find_column(table.columns, "repeat"):
        repeats = _encode_labels(get_column(table, "repeat", "cv.file"))
    for _, cells in folds.groupby(repeats):
        _validate_fold_labels(cells[cells != ""])
    ids = get_column(table, "id", "cv.file").map(cohort_ids)
    assignments = pd.DataFrame({"id": ids, "fold": _encode_labels(folds), "repeat": repeats})
    by_repeat = assignments.drop_duplicates().groupby("repeat")
    return [_align_folds_with_cohort(rows, path, cohort) for _, rows in by_repeat]


def _validate_fold_labels(cells: pd.Series) -> None:
    """Require that one repeat's folds are all non-negative integers, or all names."""
    values = cells.map(parse_number).astype(float)
    is_numbered = values.notna().mean() >= 0.5
    is_fold = (values >= 0) & (values % 1 == 0) if is_numbered else values.isna()
    if len(invalid := cells[~is_fold]):
        raise InputError(
            f"{invalid.index[0]}: {cells.name} is {invalid.iloc[0]!r}, which is not a valid fold. "
            "Use non-negative integers for all folds, or names for all. To exclude a subject, use "
            "the dataset's `where`."
        )


def _encode_labels(cells: pd.Series) -> IntArray:
    if len(blank := cells[cells == ""]):
        raise InputError(f"{blank.index[0]}: {cells.name} is missing. Fill it in.")
    names = unify_variants(cells)
    levels = pd.Index(sorted(set(names), key=compute_natural_sort_key))
    return np.asarray(levels.get_indexer(names))


def _align_folds_with_cohort(rows: pd.DataFrame, path: Path, cohort: Cohort) -> IntArray:
    if len(repeated := rows[rows["id"].duplicated()]):
        raise InputError(
            f"{repeated.index[0]}: {repeated['id'].iloc[0]!r} is in a second fold. Give each "
            "subject one fold, and distinguish repeats with a `repeat` column."
        )
    folds = rows.set_index("id")["fold"].reindex(cohort.ids)
    if folds.isna().any():
        raise InputError(
            f"{path}: no fold for {format_truncated_list(list(folds.index[folds.isna()]))}. List "
            "all subjects in every repeat, or exclude these from the dataset."
        )
    if len(separated := folds[folds.groupby(cohort.groups).transform("nunique") > 1]):
        raise InputError(
            f"{path}: {format_truncated_list(list(separated.index))} have relatives or duplicate "
            "scans in another fold. Put each group in one fold."
        )
    assigned: IntArray = folds.to_numpy(int)
    return assigned
