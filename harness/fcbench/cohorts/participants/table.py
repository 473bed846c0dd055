"""Reading the participants table from files, sheets or memory, and joining several tables."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial, reduce
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Finding
from fcbench.cohorts.participants.codes import decode_table
from fcbench.cohorts.participants.conditions import DEFAULT_ID_COLUMNS, match_where
from fcbench.cohorts.participants.ids import match_ids
from fcbench.cohorts.participants.sessions import match_session_rows
from fcbench.cohorts.spec import ParticipantsSpec
from fcbench.errors import ErrorCollector, InputError
from fcbench.formatting import format_truncated_list, join_words, suggest_closest_name
from fcbench.readers.arrays import ARRAY_SUFFIXES, read_variables
from fcbench.readers.files import PathMatch, find_files
from fcbench.readers.tables import (
    canonicalize_cell,
    convert_to_cells,
    find_column,
    find_first_column,
    get_column,
    has_column,
    read_sheet_names,
    read_table,
)

_LOCATION_COLUMN, _RIGHT_SUFFIX = "{location}", "{right}"


def read_participants(spec: ParticipantsSpec) -> tuple[pd.DataFrame | None, list[Finding]]:
    """Return the joined, renamed and recoded table, or None, and the findings about it."""
    lists = {key: getattr(spec, f"{key}s") for key in ("label", "target", "id", "site", "group")}
    columns = {name: cells for name, cells in lists.items() if cells is not None}
    if spec.table_paths:
        tables = _read_tables(spec)
    elif spec.participants is not None:
        table = convert_to_cells(pd.DataFrame(spec.participants))
        tables = {"the table": _rename_columns(spec, table)}
    elif columns:
        subject_count = len(next(iter(columns.values())))
        tables = {"the table": convert_to_cells(pd.DataFrame(index=range(subject_count)))}
    else:
        return None, []
    _require_renamed_columns(spec, tables)
    table, findings = _combine_tables(spec, tables)
    for name, cells in columns.items():
        if len(cells) != len(table):
            raise InputError(f"`{name}s` has {len(cells)} entries for {len(table)} subjects.")
    list_columns, list_findings = decode_table(spec, convert_to_cells(pd.DataFrame(columns)), "id")
    table = table.assign(**{name: list_columns[name].to_numpy() for name in columns})
    table.attrs["source"] = _describe_source(spec, tables)
    return table, findings + list_findings


def find_id_column(spec: ParticipantsSpec, table: pd.DataFrame) -> str | None:
    return find_first_column(table.columns, [spec.id] if spec.id else DEFAULT_ID_COLUMNS)


def _describe_source(spec: ParticipantsSpec, tables: Mapping[str, pd.DataFrame]) -> str:
    """Return the table's name for the error about a missing column."""
    if len(tables) > 1:
        return f"the join of {join_words(tables)}"
    (name,) = tables
    sheets = read_sheet_names(spec.table_paths[0]) if spec.table_paths and not spec.sheet else []
    hint = f"`sheet: [{format_truncated_list(sheets)}]` joins them"
    return f"one sheet of {name} was read ({hint}), and it" if len(sheets) > 1 else name


def _combine_tables(
    spec: ParticipantsSpec, tables: Mapping[str, pd.DataFrame]
) -> tuple[pd.DataFrame, list[Finding]]:
    ids = {name: find_id_column(spec, table) for name, table in tables.items()}
    id_column = next(filter(None, ids.values()), None)
    if len(tables) == 1 or id_column is None:
        parts = _unify_column_names(spec, list(tables.values()))
        return decode_table(spec, _concatenate_tables(parts), id_column)
    for name, table in tables.items():
        if ids[name] is None:
            raise InputError(
                f"`id`: {name} has no column {id_column!r}, only "
                f"{format_truncated_list(table.columns)}. Name the ID column, as in `rename: "
                f"{{{format_truncated_list(table.columns[:1])}: {id_column}}}`."
            )
        get_column(table, str(ids[name]), "id")  # Rejects spreadsheet errors.
    parts = [table.rename(columns={ids[name]: id_column}) for name, table in tables.items()]
    parts = _unify_column_names(spec, parts)
    # Missing-value codes are detected from a column's values in all tables.
    stacked, findings = decode_table(spec, _concatenate_tables(parts), id_column)
    ends = np.cumsum([len(part) for part in parts])
    decoded = {
        name: stacked.iloc[end - len(part) : end][part.columns]
        for name, part, end in zip(tables, parts, ends, strict=True)
    }
    table, join_findings = _join_tables(spec, decoded, id_column)
    return table, findings + join_findings


def _unify_column_names(spec: ParticipantsSpec, tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Rename each column to its variant in the first table that has it."""
    if len(tables) == 1:
        return tables
    canonical_names: dict[str, str] = {}
    for name in dict.fromkeys(name for table in tables for name in table.columns):
        canonical_names[name] = find_column(set(canonical_names.values()), name) or name
    renamed = [table.rename(columns=canonical_names) for table in tables]
    for table in (table for table in renamed if table.columns.has_duplicates):
        for name in spec.used_columns:
            find_column(table.columns, name)  # Only a column that is used must be unambiguous.
    return [table.loc[:, ~table.columns.duplicated()] for table in renamed]


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables).fillna("").astype(object) if tables[1:] else tables[0]


def _read_tables(spec: ParticipantsSpec) -> dict[str, pd.DataFrame]:
    """Return the tables by display name. Files with one pattern and header are concatenated."""
    files = [
        (pattern, file)
        for pattern in dict.fromkeys(spec.table_paths)
        for file in find_files(pattern, "participants")
    ]
    sheets = _select_sheets(spec, [file.path for _, file in files])
    sources = [(pattern, file, sheet) for pattern, file in files for sheet in sheets[file.path]]
    errors = ErrorCollector()
    parts = errors.map(
        lambda source: _read_source(spec, *source[1:]), dict(enumerate(sources)), thread_count=1
    )
    errors.raise_if_any()
    parts_by_header = defaultdict(list)
    for (pattern, file, sheet), part in zip(sources, parts.values(), strict=True):
        header = frozenset(map(str.casefold, part.columns))
        parts_by_header[pattern, sheet, header].append((file, part))
    tables = {}
    for (_, sheet, _), members in parts_by_header.items():
        paths = format_truncated_list((file.path for file, _ in members), 1)
        name = f"{paths}, sheet {sheet}" if sheet else paths
        tables[name] = _concatenate_tables(_unify_column_names(spec, [part for _, part in members]))
    if all(table.empty for table in tables.values()):
        raise InputError(f"{join_words(tables)}: the table has no rows under its header.")
    return tables


def _select_sheets(spec: ParticipantsSpec, paths: list[Path]) -> dict[Path, list[str | None]]:
    """Return each path's sheets. None selects a text file, or the best-matching sheet."""
    sheets_by_path = {path: read_sheet_names(path) if spec.sheet else [] for path in paths}
    available_sheets = [name for names in sheets_by_path.values() for name in names]
    for sheet in spec.sheet if available_sheets else ():
        if not has_column(available_sheets, sheet):
            workbooks = format_truncated_list(path for path in paths if sheets_by_path[path])
            raise InputError(
                f"`sheet`: {workbooks} has no sheet {sheet!r}. "
                f"{suggest_closest_name(sheet, available_sheets)}"
            )
    return {
        path: [*dict.fromkeys(filter(None, (find_column(names, s) for s in spec.sheet)))] or [None]
        for path, names in sheets_by_path.items()
    }


def _read_source(spec: ParticipantsSpec, file: PathMatch, sheet: str | None) -> pd.DataFrame:
    target = spec.target_columns[0] if spec.target or spec.label else None
    if file.path.suffix.casefold() in ARRAY_SUFFIXES:
        return _rename_columns(spec, _read_variables_as_table(file.path, target))
    expected_columns = [*spec.used_columns, *spec.rename, *spec.recode]
    # Without `id` or a target, or with `session`, columns that no key names are used too.
    only_expected = bool(spec.id and target and not spec.session)
    table = read_table(file.path, expected_columns, sheet, only_expected=only_expected)
    table = _rename_columns(spec, table)
    fields = dict(file.fields)
    if sheet and len(spec.sheet) > 1:
        fields["sheet"] = sheet
        table = table.rename(
            index=lambda location: f", sheet {sheet}, ".join(location.rsplit(", ", 1))
        )
    return table.assign(**{k: v for k, v in fields.items() if not find_column(table.columns, k)})


def _rename_columns(spec: ParticipantsSpec, table: pd.DataFrame) -> pd.DataFrame:
    if not spec.rename:
        return table
    names = {find_column(table.columns, old): new for old, new in spec.rename.items()}
    renamed = table.rename(columns=names)
    for old, new in names.items():
        if old and sum(has_column([name], new) for name in renamed.columns) > 1:
            raise InputError(
                f"`rename`: {old} would become a second column named {new}, as in "
                f"{format_truncated_list(table.index[:1])}. Give the other one a new name as well."
            )
    return renamed


def _require_renamed_columns(spec: ParticipantsSpec, tables: Mapping[str, pd.DataFrame]) -> None:
    """Reject a `rename` of a used column that exists under neither name.

    A table for `fcbench predict` can already have the new name, and needs no target.
    """
    available_columns = [name for table in tables.values() for name in table.columns]
    required_columns = set(spec.used_columns) - set(spec.target_columns)
    for old, new in spec.rename.items():
        if has_column(required_columns, new) and not has_column(available_columns, new):
            raise InputError(
                f"`rename`: there is no column {old!r} in {join_words(tables, 'or')}. The table's "
                "name comes first, as in {AGE_AT_SCAN: age}. "
                f"{suggest_closest_name(old, available_columns)}"
            )


def read_vectors(path: Path) -> dict[str, list[object]]:
    """Read the variables of a MATLAB or NumPy file that could be columns of a table."""
    vectors = {}
    for name, value in read_variables(path).items():
        cells = np.squeeze(value) if isinstance(value, np.ndarray) else value
        if np.iterable(cells) and not isinstance(cells, str) and all(map(np.isscalar, cells)):
            vectors[name] = list(cells)
    return vectors


def _read_variables_as_table(path: Path, target: str | None) -> pd.DataFrame:
    """Read the vectors of a MATLAB or NumPy file that have the target's length, or the longest."""
    vectors = read_vectors(path)
    name = target and find_column(vectors, target)
    length = len(vectors[name] if name else max(vectors.values(), key=len, default=[]))
    return convert_to_cells(pd.DataFrame({k: v for k, v in vectors.items() if len(v) == length}))


def _join_tables(
    spec: ParticipantsSpec, tables: Mapping[str, pd.DataFrame], id_column: str
) -> tuple[pd.DataFrame, list[Finding]]:
    """Outer-join `tables` on `id_column`, with subjects in order of first appearance.

    The keys are display names. The tables' column names must already be unified.
    """
    tables = {
        name: table[match_session_rows(spec, table, table[id_column])]
        for name, table in _unify_ids(tables, id_column).items()
    }
    used = {name: _find_used_columns(spec, table, id_column) for name, table in tables.items()}
    findings = _check_coverage(tables, used, id_column)
    is_excluded = {
        name: _find_excluded_rows(spec, table, id_column) for name, table in tables.items()
    }
    excluded_ids: set[str] = set()
    for name, table in tables.items():
        excluded_ids |= set(table[id_column]) - set(table[id_column][~is_excluded[name]])
    parts = []
    for name, table in tables.items():
        ids = table[id_column]
        # Keep one row per excluded subject, to report the reason.
        is_retained = (~is_excluded[name]).mask(ids.isin(excluded_ids), ~ids.duplicated())
        rows = table[is_retained | (ids == "")]
        parts.append(rows[~rows.duplicated([id_column, *used[name]]) | (rows[id_column] == "")])
    return reduce(partial(_merge_tables, spec, id_column, excluded_ids), parts), findings


def _find_used_columns(spec: ParticipantsSpec, table: pd.DataFrame, id_column: str) -> list[str]:
    matches = (find_column(table.columns, name) for name in spec.used_columns)
    return [name for name in dict.fromkeys(matches) if name and name != id_column]


def _unify_ids(tables: Mapping[str, pd.DataFrame], id_column: str) -> dict[str, pd.DataFrame]:
    """Replace each ID by its variant in the first table that has it."""
    previous_ids: set[str] = set()
    unified: dict[str, pd.DataFrame] = {}
    for name, table in tables.items():
        table_ids = set(table[id_column]) - {""}
        pairs = match_ids(previous_ids, table_ids, (join_words(unified), name))
        replacements = {new: old for old, new in pairs.items()}
        ids = [replacements.get(subject_id, subject_id) for subject_id in table[id_column]]
        unified[name] = table.assign(**{id_column: pd.Series(ids, table.index, object)})
        previous_ids |= set(ids) - {""}
    return unified


def _check_coverage(
    tables: Mapping[str, pd.DataFrame], used: Mapping[str, list[str]], id_column: str
) -> list[Finding]:
    """Report the subjects that lack a column after the join, and reject a disjoint table."""
    ids = {name: set(table[id_column]) - {""} for name, table in tables.items()}
    all_ids = set().union(*ids.values())
    for name in tables:
        others = [other for other in tables if other != name]
        other_ids = set().union(*(ids[other] for other in others))
        other_columns = {column for other in others for column in used[other]}
        has_distinct_columns = set(used[name]) - other_columns and other_columns - set(used[name])
        if has_distinct_columns and ids[name].isdisjoint(other_ids):
            raise InputError(
                f"`participants`: no ID in {name} ({format_truncated_list(sorted(ids[name]), 3)}) "
                f"is among those of {join_words(others)} "
                f"({format_truncated_list(sorted(other_ids), 3)}). Write the IDs identically."
            )
    columns_by_tables: dict[tuple[str, ...], list[str]] = {}
    for column in dict.fromkeys(chain(*used.values())):
        names = tuple(name for name in tables if column in used[name])
        columns_by_tables.setdefault(names, []).append(column)
    texts = [
        f"{count:,} of the {len(all_ids):,} subjects in the tables "
        f"{'have' if count > 1 else 'has'} no row in {join_words(names, 'or')}, and so no "
        f"{join_words(columns, 'or')}."
        for names, columns in columns_by_tables.items()
        if (count := len(all_ids.difference(*(ids[name] for name in names))))
    ]
    return [Finding(kind="missing-rows", text=text) for text in texts]


def _find_excluded_rows(spec: ParticipantsSpec, table: pd.DataFrame, id_column: str) -> pd.Series:
    """Return the mask of the rows that fail `where`.

    A blank cell in a subject's only row passes, since another table can fill it.
    """
    is_excluded = pd.Series(False, table.index)
    is_repeated = table[id_column].duplicated(keep=False)
    for name in spec.where:
        if match := find_column(table.columns, name):
            cells = table[match]
            is_excluded |= ~match_where(spec, name, cells) & ((cells != "") | is_repeated)
    return is_excluded


def _merge_tables(
    spec: ParticipantsSpec,
    id_column: str,
    excluded_ids: Collection[str],
    left: pd.DataFrame,
    right: pd.DataFrame,
) -> pd.DataFrame:
    is_matched = right[id_column].isin(set(left[id_column]) - {""})
    matched = right[is_matched]
    _reject_many_to_many(left[id_column], matched[id_column])
    left_rows, right_rows = (rows.reset_index(names=_LOCATION_COLUMN) for rows in (left, matched))
    merged = left_rows.merge(right_rows, "left", id_column, suffixes=("", _RIGHT_SUFFIX))
    merged = merged.fillna("").astype(object)
    left_locations = merged.pop(_LOCATION_COLUMN)
    right_locations = merged.pop(_LOCATION_COLUMN + _RIGHT_SUFFIX)
    used = _find_used_columns(spec, left, id_column)
    for name in left.columns.intersection(right.columns).drop(id_column):
        left_cells, right_cells = merged[name], merged.pop(name + _RIGHT_SUFFIX)
        merged[name] = left_cells.mask(left_cells == "", right_cells)
        if name not in used:
            continue
        differs = (right_cells != "") & (
            merged[name].map(canonicalize_cell) != right_cells.map(canonicalize_cell)
        )
        if (is_conflict := differs & ~merged[id_column].isin(excluded_ids)).any():
            row = is_conflict.idxmax()
            raise InputError(
                f"the tables disagree on {name} for "
                f"{format_truncated_list(merged[id_column][is_conflict].unique(), 4)}: it is "
                f"{left_cells[row]!r} in {left_locations[row]}, but {right_cells[row]!r} in "
                f"{right_locations[row]}. Correct one, or give one of the columns another name. "
                "Different subjects need different IDs."
            )
        for rule in (rule for rule in spec.where if has_column([name], rule)):
            fails_where = differs & ~match_where(spec, rule, right_cells)
            merged[name] = merged[name].mask(fails_where, right_cells)
    merged.index = pd.Index(
        left_locations.mask(right_locations != "", left_locations + " and " + right_locations)
    )
    return pd.concat([merged, right[~is_matched]]).fillna("").astype(object)


def _reject_many_to_many(left_ids: pd.Series, right_ids: pd.Series) -> None:
    """Reject subjects with several rows in both tables, since their visits cannot be paired."""
    is_ambiguous = left_ids.duplicated() & left_ids.isin(right_ids[right_ids.duplicated()])
    if len(ambiguous_ids := left_ids[is_ambiguous].unique()):
        locations = [ids.index[ids == ambiguous_ids[0]][0] for ids in (left_ids, right_ids)]
        raise InputError(
            "`participants`: two tables each have several rows for "
            f"{format_truncated_list(ambiguous_ids, 4)} (see {'; '.join(locations)}). Pick one "
            "visit with `where`, as in `where: {visit: 1}`."
        )
