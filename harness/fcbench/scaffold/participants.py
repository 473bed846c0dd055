"""Discovery of participants tables, and the dataset keys that match their rows to the scans."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fcbench.cohorts.participants.ids import normalize_id
from fcbench.cohorts.participants.table import read_participants, read_vectors
from fcbench.cohorts.spec import ParticipantsSpec
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list, join_words, suggest_closest_name
from fcbench.readers.arrays import ARRAY_SUFFIXES
from fcbench.readers.tables import find_column, has_column, read_sheet_names
from fcbench.scaffold.builder import FILL_IN, StudyBuilder, unwrap_singleton
from fcbench.scaffold.columns import (
    CONFOUNDS,
    DIAGNOSIS,
    ID,
    LABEL,
    SITE,
    TargetOptions,
    add_columns,
    choose_target_column,
    find_continuous_columns,
    find_label_columns,
    match_columns,
)
from fcbench.scaffold.file_groups import TABLE_SUFFIXES, FileGroup

_MAX_TABLE_COUNT = 30
_ARRAY_TABLE_NAME = re.compile(r"demog|particip|pheno|clinic|behav", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ParticipantsTable:
    """One file or sheet, or several that are joined by ID."""

    paths: tuple[Path, ...]
    sheets: tuple[str, ...] = ()
    id: str | None = None
    rename: dict[str, str] = field(default_factory=dict)
    target: str | None = None
    """A column that selects the header row, or the length of a MATLAB file's vectors."""

    @cached_property
    def cells(self) -> pd.DataFrame:
        keys = {"participants": self.paths, "sheet": self.sheets, "rename": self.rename}
        spec = ParticipantsSpec.model_validate({**keys, "id": self.id, "label": self.target})
        table, _ = read_participants(spec)
        assert table is not None
        return table.loc[:, ~table.columns.duplicated()]

    @cached_property
    def ids(self) -> dict[str, set[str]]:
        """The values of each column, normalized as subject IDs."""
        return {name: set(map(normalize_id, set(self.cells[name]))) for name in self.cells.columns}

    def score_id_column(self, column: str, subject_ids: set[str]) -> tuple[int, bool]:
        """Return the number of `subject_ids` in `column`, and whether its name denotes an ID.

        Other columns get half the count, because row numbers or ages match small IDs by chance.
        """
        has_id_name = bool(match_columns(self.cells[[column]], ID))
        return len(subject_ids & self.ids[column]) // (1 if has_id_name else 2), has_id_name

    def describe(self, builder: StudyBuilder) -> str:
        sheets = f", sheet {join_words(self.sheets)}" if self.sheets else ""
        size = f", {len(self.cells):,} rows" if _is_array_file(self.paths[0]) else ""
        return join_words(map(builder.format_path, self.paths)) + sheets + size

    def add_keys(self, builder: StudyBuilder) -> None:
        is_joined = len(self.paths) > 1 or len(self.sheets) > 1
        builder.add("participants", unwrap_singleton(self.paths), "joined by ID" * is_joined)
        if self.sheets:
            builder.add("sheet", unwrap_singleton(self.sheets))
        if self.rename:
            builder.add("rename", self.rename, "one name for the ID column in all tables")


class TableMatch(NamedTuple):
    table: ParticipantsTable
    id_column: str
    subject_ids: set[str]
    """The IDs in the file names, under the path pattern that matches the table."""


@dataclass(frozen=True)
class TableCandidates:
    tables: list[ParticipantsTable]
    is_user_provided: bool = False
    """Whether `--participants` specified the files, so that all of them must be used."""

    def require_column(self, name: str) -> None:
        columns = [column for table in self.tables for column in table.cells.columns]
        columns += ["sheet" for table in self.tables if table.sheets]
        if columns and not has_column(columns, name):
            scope = "given" if self.is_user_provided else "in the directory or its parent"
            hint = suggest_closest_name(name, columns)
            raise InputError(f"no table {scope} has a column {name!r}. {hint}")

    def choose_by_size(
        self, builder: StudyBuilder, subject_counts: Collection[int]
    ) -> ParticipantsTable | None:
        """Choose a table that has one row per subject, for scans without IDs."""
        tables = {t.describe(builder): t for t in self.tables if len(t.cells) in subject_counts}
        has_several_files = len({table.paths for table in self.tables}) > 1
        if self.is_user_provided and (not tables or has_several_files):
            expected = join_words(map(str, sorted(set(subject_counts))), "or")
            actual = (f"{t.describe(builder)} has {len(t.cells):,}" for t in self.tables)
            raise InputError(
                "--participants: the scans have no IDs, so they need one table with a row for each "
                f"of their {expected} subjects; {format_truncated_list(actual)}."
            )
        if not tables:
            return None
        message = "Which table lists the subjects?"
        return tables[builder.choose(message, list(tables), "--participants")]


def load_provided_tables(paths: Sequence[Path], target: str | None) -> TableCandidates:
    tables = []
    for path in paths:
        file_tables = list(_list_tables(path.absolute(), target))
        tables += list(filter(_is_participants_table, file_tables)) or file_tables[:1]
        tables[-1].cells  # noqa: B018  Raises if no sheet can be read.
    return TableCandidates(tables, is_user_provided=True)


def load_candidate_tables(paths: Iterable[Path]) -> TableCandidates:
    """Load the readable tables that have an ID column or a possible target."""
    tables: list[ParticipantsTable] = []
    for path in paths:
        with suppress(InputError):
            tables += filter(_is_participants_table, _list_tables(path))
    return TableCandidates(tables)


def discover_tables(directory: Path, groups: list[FileGroup]) -> TableCandidates:
    """Find the tables under `directory`, including per-subject ones, and those in its parent."""
    paths: list[Path] = []
    for group in (group for group in groups if group.key is None):
        files = [directory / file for file in group.files]
        if files[0].suffix.casefold() not in TABLE_SUFFIXES:
            paths += filter(_is_table_file, files)
        elif len(files) > 3 and len({file.name for file in files}) == 1:
            paths.append(group.resolve_pattern(group.patterns[0]))
        elif _is_partitioned_table(files):
            paths.append(group.glob)
        elif len(files) <= _MAX_TABLE_COUNT:
            paths += files
    paths.sort(key=lambda path: len(path.parts))
    parent_paths = sorted(filter(_is_table_file, directory.parent.glob("*")))
    return load_candidate_tables([*paths[:_MAX_TABLE_COUNT], *parent_paths[:_MAX_TABLE_COUNT]])


def match_by_id(
    builder: StudyBuilder,
    candidates: TableCandidates,
    id_sets: Sequence[set[str]],
    options: TargetOptions,
) -> TableMatch | None:
    """Find the table that best matches one of `id_sets`, joined with those that complement it."""
    matches = [
        TableMatch(table, column, subject_ids)
        for table in candidates.tables
        for subject_ids in id_sets
        for column in table.cells.columns
        if 8 * table.score_id_column(column, subject_ids)[0] >= len(subject_ids)
    ]
    if not matches:
        return None

    def score_match(match: TableMatch) -> tuple[object, ...]:
        cells = match.table.cells
        return (
            bool(options.column and find_column(cells.columns, options.column)),
            match.table.score_id_column(match.id_column, match.subject_ids),
            bool(match_columns(cells, DIAGNOSIS)),
            bool(find_label_columns(cells)),
        )

    best = max(matches, key=score_match)
    id_columns = {best.table: best.id_column} | _find_joinable_tables(candidates, best)
    if candidates.is_user_provided:
        for table in candidates.tables:
            if not any(table.paths == joined.paths for joined in id_columns):
                raise build_unmatched_error(builder, table, best.subject_ids)
    else:
        tables = {table.describe(builder): table for table in id_columns}
        choices = {name: format_truncated_list(t.cells.columns, 6) for name, t in tables.items()}
        message = "Which tables describe these subjects? Several are joined by ID."
        names = builder.choose_multiple(message, choices, "--participants")
        id_columns = {tables[name]: id_columns[tables[name]] for name in names}
    return TableMatch(_join_by_id(id_columns), next(iter(id_columns.values())), best.subject_ids)


def build_unmatched_error(
    builder: StudyBuilder, table: ParticipantsTable, subject_ids: set[str]
) -> InputError:
    return InputError(
        f"--participants: no column of {table.describe(builder)} contains the files' IDs, such as "
        f"{format_truncated_list(sorted(subject_ids), 3)}. Its columns are "
        f"{format_truncated_list(table.cells.columns)}."
    )


def add_subjects_in_order(
    builder: StudyBuilder,
    table: ParticipantsTable,
    options: TargetOptions,
    order_description: str,
    scans_path: Path | None = None,
) -> bool:
    """Add a table whose rows follow the scans' order. Return False if it has no target column."""
    cells = table.cells
    if not (resolved_options := choose_target_column(builder, cells, options)):
        return False
    table.add_keys(builder)
    if id_columns := [name for name in match_columns(cells, ID) if cells[name].is_unique]:
        builder.add("id", id_columns[0])
    order = f"in the order of {order_description}"
    message = f"Are the rows of {table.paths[0].name} {order}?"
    if table.paths == (scans_path,) or builder.choose(message, ["yes", "no"]) == "yes":
        builder.add("match", "order", f"the table's rows are {order}")
    else:
        builder.suggest("match", "order", f"{FILL_IN}: once the rows are {order}")
    add_columns(builder, cells, pd.Series(True, cells.index), resolved_options, None)
    return True


def _find_joinable_tables(
    candidates: TableCandidates, best: TableMatch
) -> dict[ParticipantsTable, str]:
    """Return the ID column of each other table that may be joined with the `best` one."""
    id_columns, subject_ids = {}, best.subject_ids
    for table in (table for table in candidates.tables if table is not best.table):
        column = max(table.ids, key=lambda name: table.score_id_column(name, subject_ids))
        match_count, has_id_name = table.score_id_column(column, subject_ids)
        # Another cohort's table may share a few IDs by chance.
        is_same_cohort = has_id_name and (
            8 * match_count >= len(subject_ids) or 2 * match_count >= len(table.ids[column])
        )
        if match_count and (
            candidates.is_user_provided
            or (is_same_cohort and _has_additional_data(table, column, best))
        ):
            id_columns[table] = column
    return id_columns


def _has_additional_data(table: ParticipantsTable, id_column: str, best: TableMatch) -> bool:
    """Check whether `table` has relevant columns, or subjects with scans, that `best` lacks."""
    best_cells = best.table.cells
    pattern = "|".join([LABEL, SITE, *CONFOUNDS]) if match_columns(best_cells, LABEL) else ".*"
    columns = [name for name in match_columns(table.cells, pattern) if name != id_column]
    has_new_column = any(not find_column(best_cells.columns, name) for name in columns)
    new_ids = table.ids[id_column] - best.table.ids[best.id_column]
    return has_new_column or bool(best.subject_ids & new_ids)


def _join_by_id(id_columns: dict[ParticipantsTable, str]) -> ParticipantsTable:
    (first_table, id_column), *others = id_columns.items()
    if not others:
        return first_table
    return ParticipantsTable(
        paths=tuple(dict.fromkeys(path for table in id_columns for path in table.paths)),
        sheets=tuple(dict.fromkeys(sheet for table in id_columns for sheet in table.sheets)),
        id=id_column,
        rename={column: id_column for _, column in others if not has_column([column], id_column)},
        target=next((table.target for table in id_columns if _is_array_file(table.paths[0])), None),
    )


def _is_array_file(path: Path) -> bool:
    return path.suffix.casefold() in ARRAY_SUFFIXES


def _is_table_file(path: Path) -> bool:
    if _is_array_file(path):
        return bool(_ARRAY_TABLE_NAME.search(path.name))
    return path.suffix.casefold() in TABLE_SUFFIXES


def _is_partitioned_table(files: list[Path]) -> bool:
    """Check for one file per directory, such as a site's, with equal columns and distinct IDs."""
    if not 1 < len({file.parent for file in files}) == len(files) <= 10 * _MAX_TABLE_COUNT:
        return False
    parts = [table.cells for table in load_candidate_tables(files).tables]
    if len(parts) != len(files) or len({frozenset(part.columns) for part in parts}) > 1:
        return False
    return any(
        pd.concat(part[name].drop_duplicates() for part in parts).is_unique
        for name in match_columns(parts[0], ID)
    )


def _list_tables(path: Path, target: str | None = None) -> Iterator[ParticipantsTable]:
    """Yield a table for each sheet of a workbook, or for each length of an array file's vectors."""
    if _is_array_file(path) and path.is_file():
        vectors = read_vectors(path)
        column = find_column(vectors, target) if target else None
        names_by_length = {len(cells): name for name, cells in vectors.items()}
        for name in [column] if column or not vectors else names_by_length.values():
            yield ParticipantsTable((path,), target=name)
    elif len(sheets := read_sheet_names(path)) < 2:
        yield ParticipantsTable((path,), target=target)
    else:
        yield from (ParticipantsTable((path,), (sheet,)) for sheet in sheets[:_MAX_TABLE_COUNT])


def _is_participants_table(table: ParticipantsTable) -> bool:
    try:
        cells = table.cells
    except InputError:
        return False
    return bool(
        find_label_columns(cells) or find_continuous_columns(cells) or match_columns(cells, ID)
    )
