"""Tables of subjects or regions in CSV, TSV or xlsx files, and the parsing of their text cells."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fcbench.errors import InputError
from fcbench.formatting import suggest_closest_name
from fcbench.readers.files import MAX_TEXT_BYTES, guard_reading, read_text
from fcbench_services.domain.limits import MAX_SUBJECTS

type Grid = list[list[str]]
"""Rows of unparsed cells."""

MISSING_TOKENS = frozenset(
    {"", "n/a", "na", "nan", "#n/a", "<na>", "null", "nat", ".", "-", "?", "–", "—"}
)
MISSING_CODE = -9999

_DELIMITERS = "\t,;|"
_SPACED_DECIMAL_COMMAS = re.compile(r"\d,\d+(e[-+]?\d+)? +[-+]?\d", re.IGNORECASE)
_HEADER_SEARCH_ROW_COUNT = 30
_COMMON_COLUMNS = {"participant_id", "id", "subject", "diagnosis", "group", "label", "age", "sex"}

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\ufe63\uff0d", "-"))
_BOOLEAN_SYNONYMS = {"yes": "true", "no": "false"}
_FORMULA_ERROR = re.compile(r"#\S+[!?]|#{3,}|Err:\d+")
_THOUSANDS = r"\D?[1-9]\d{{0,2}}[{mark}]\d{{3}}"
_UNIT = r"(?:[^\W\d_]|[%°/.' ])+[23]?"
_NUMBER_WITH_UNIT = re.compile(rf"(.*?\d) ?({_UNIT})")
_QUANTITY = re.compile(rf"\W{{0,3}}\d[\d.,'’ ]*\+?(?:{_UNIT}(?:\d+{_UNIT})?)?")
_VALUE_RANGE = re.compile(r"\d ?(?:[-–]|to) ?\d")


def read_table(
    path: Path,
    expected_columns: Collection[str] = (),
    sheet: str | None = None,
    *,
    only_expected: bool = False,
) -> pd.DataFrame:
    """Read a table as cleaned text cells, indexed by location, such as `people.csv, row 7`.

    Parameters
    ----------
    path
        A delimited text file or a workbook.
    expected_columns
        Column names that identify the header row, the delimiter and the sheet.
    sheet
        The sheet to read. By default, the one with the best header.
    only_expected
        Skip all other columns, unless an expected one is missing and an error must list them.
    """
    grids = read_grids(path, sheet)
    expected = {_normalize_column_name(name) for name in expected_columns}
    recognized = expected | _COMMON_COLUMNS

    def score_header(row: list[str]) -> tuple[int, int, int]:
        texts = (cell for cell in row if cell.strip() and parse_number(cell) is None)
        names = set(map(_normalize_column_name, texts))
        return len(expected & names), len(recognized & names), len(names)

    candidates = [
        (score_header(row), grid, row_index)
        for grid in grids
        for row_index, row in enumerate(grid[:_HEADER_SEARCH_ROW_COUNT])
    ]
    if not candidates:
        raise InputError(f"{path}: the table is empty.")
    (match_count, _, _), grid, header_index = max(candidates, key=lambda candidate: candidate[0])
    selected_names = expected if only_expected and match_count == len(expected) else set()
    return _build_table(path, grid, header_index, selected_names)


def read_grids(path: Path, sheet: str | None = None) -> list[Grid]:
    """Read one grid per sheet of a workbook, or per candidate delimiter of a text file."""
    if is_workbook(path):
        return read_sheets(path, sheet)
    text = read_text(path)
    if text.count("\n") > 2 * MAX_SUBJECTS:
        raise InputError(f"{path}: more rows than the limit of {MAX_SUBJECTS:,} subjects.")
    try:
        return [
            [*csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)]
            for delimiter in detect_delimiters(text[:10_000]) or [" "]
        ]
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Check for an unclosed quotation mark.") from error


def detect_delimiters(sample: str, *, is_numeric: bool = False) -> list[str]:
    """Return the candidate delimiters of `sample`, or an empty list if only spaces delimit it.

    If `is_numeric`, commas are decimal marks wherever something else separates the numbers.
    """
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in sample]
    may_be_decimal = is_numeric and "," in delimiters
    if may_be_decimal and (len(delimiters) > 1 or _SPACED_DECIMAL_COMMAS.search(sample)):
        delimiters.remove(",")
    return delimiters


def is_workbook(path: Path) -> bool:
    return path.suffix.casefold() in (".xlsx", ".xlsm")


@contextmanager
def _open_workbook(path: Path) -> Iterator[pd.ExcelFile]:
    with (
        guard_reading(path, MAX_TEXT_BYTES, "cannot be read as a workbook"),
        pd.ExcelFile(path) as book,
    ):
        yield book


def read_sheet_names(path: Path) -> list[str]:
    """Return a workbook's sheet names, or an empty list for any other path."""
    if not (is_workbook(path) and path.is_file()):
        return []
    with _open_workbook(path) as book:
        return list(map(str, book.sheet_names))


def read_sheets(path: Path, sheet: str | None = None) -> list[Grid]:
    """Read `sheet`, or else all sheets."""
    max_rows = MAX_SUBJECTS + _HEADER_SEARCH_ROW_COUNT + 1
    with _open_workbook(path) as book:
        names = [sheet] if sheet else None
        frames = pd.read_excel(book, names, header=None, dtype=str, na_filter=False, nrows=max_rows)
    return [frame.fillna("").to_numpy().tolist() for frame in frames.values()]


def _build_table(
    path: Path, grid: Grid, header_index: int, selected_names: set[str]
) -> pd.DataFrame:
    """Build a table from the rows below the header. An empty `selected_names` selects all."""
    header = [" ".join(cell.lstrip("#").split()) for cell in grid[header_index]]
    rows = {
        f"{path}, row {row_number}": row
        for row_number, row in enumerate(grid[header_index + 1 :], header_index + 2)
        if any(map(str.strip, row)) and row != grid[header_index]
    }
    if len(rows) > MAX_SUBJECTS:
        raise InputError(f"{path}: more rows than the limit of {MAX_SUBJECTS:,} subjects.")
    widths = set(map(len, rows.values()))
    if widths == {len(header) + 1} and all(row[-1] for row in rows.values()):
        header.insert(0, "")  # R writes no header cell for its row names.
    for location, row in rows.items():
        if any(map(str.strip, row[len(header) :])):
            raise InputError(
                f"{location}: {len(row)} cells under a header of {len(header)}. "
                "Quote any value that contains the delimiter."
            )
        row[:] = [*row, *[""] * len(header)][: len(header)]
    indices = [
        index
        for index, name in enumerate(header)
        if name and (not selected_names or _normalize_column_name(name) in selected_names)
    ]
    columns = [[row[index] for row in rows.values()] for index in indices]
    cleaned = {cell: clean_cell(cell) for cell in set().union(*columns)}
    records = list(zip(*(map(cleaned.get, cells) for cells in columns), strict=True))
    return pd.DataFrame(records, list(rows), [header[index] for index in indices], dtype=object)


def convert_to_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert an in-memory data frame to the form that `read_table` returns."""
    frame = frame.reset_index(drop=frame.index.name in (None, *frame.columns))
    cells = frame.astype(object).map(lambda value: "" if value is None else clean_cell(str(value)))
    cells.index = [f"row {index + 1}" for index in range(len(cells))]
    return cells.rename(columns=str).astype(object)


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Return the column that equals `name`, or else differs from it only in case and spacing."""
    columns = list(columns)
    normalized = _normalize_column_name(name)
    matches = [column for column in columns if column == name] or [
        column for column in columns if _normalize_column_name(column) == normalized
    ]
    if len(matches) > 1:
        raise InputError(
            f"the table has {len(matches)} columns named {name!r}. Rename all but one."
        )
    return matches[0] if matches else None


def find_first_column(columns: Collection[str], names: Iterable[str]) -> str | None:
    """Return the column for the first of `names` that has one."""
    return next(filter(None, (find_column(columns, name) for name in names)), None)


def has_column(columns: Iterable[str], name: str) -> bool:
    """Check for one or more `columns` that differ from `name` at most in case and spacing."""
    return _normalize_column_name(name) in map(_normalize_column_name, columns)


def get_column(table: pd.DataFrame, name: str, key: str) -> pd.Series:
    """Return the column `name`, or raise an error that names the study `key`."""
    column = find_column(table.columns, name)
    if column is None:
        source = table.attrs.get("source", "the table")
        valid_names = [other for other in table.columns if not other.startswith("{")]
        raise InputError(
            f"`{key}`: {source} has no column {name!r}. {suggest_closest_name(name, valid_names)}"
        )
    for location, cell in table[column].items():
        if _FORMULA_ERROR.fullmatch(cell):
            raise InputError(
                f"{location}: {column} is {cell!r}, a spreadsheet's error. Correct the formula, "
                "and save the table again."
            )
    return table[column]


def _normalize_column_name(name: str) -> str:
    return "_".join(name.lstrip("#").casefold().split())


def parse_number(cell: str) -> float | None:
    """Parse a finite number with a decimal point or comma. Return None for any other text."""
    cell = cell.strip().translate(_MINUS_SIGNS)
    if _NUMBER.fullmatch(cell) and math.isfinite(value := float(cell.replace(",", "."))):
        return value
    return None


def clean_cell(cell: str) -> str:
    """Normalize whitespace, and replace a missing-value token with the empty string."""
    cell = _normalize_spaces(cell)
    is_missing_code = "9999" in cell and parse_number(cell) == MISSING_CODE
    return "" if is_missing_code or cell.casefold() in MISSING_TOKENS else cell


def canonicalize_cell(cell: str) -> str:
    """Map variants to one key: `ADHD` and `adhd `, `1` and `1.0`, or `yes` and `true`."""
    text = _normalize_spaces(cell).casefold()
    value = parse_number(text)
    return _BOOLEAN_SYNONYMS.get(text, text) if value is None else repr(value)


def unify_variants(cells: Iterable[str]) -> list[str]:
    """Replace each cell with the first, in sort order, of those with the same canonical form."""
    cells = list(cells)
    groups = defaultdict(list)
    for cell in set(cells):
        groups[canonicalize_cell(cell)].append(cell)
    replacements = {cell: min(variants) for variants in groups.values() for cell in variants}
    return [replacements[cell] for cell in cells]


def list_distinct_values(cells: Iterable[str]) -> list[str]:
    """List the non-blank cells in sort order, with one variant of each."""
    return sorted(set(unify_variants(set(cells))) - {""})


def _normalize_spaces(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def is_numeric_column(cells: pd.Series) -> bool:
    """Check whether most distinct values are quantities, such as `1,450.5`, `7 y` or `>89`.

    Ranges such as `20-29` are categories, unless most rows have a different one, as with dates.
    """
    values = set(cells) - {""}
    has_ranges = any(map(_VALUE_RANGE.search, values))
    if has_ranges and all(parse_number(value) is None for value in values):
        return sum(value[0].isdigit() for value in values) > len(cells) / 2 > 5
    numeric_count = sum(
        parse_number(value) is not None or bool(_QUANTITY.fullmatch(value)) for value in values
    )
    return 2 * numeric_count >= len(values)


def parse_numbers(cells: pd.Series) -> pd.Series:
    """Parse a column of numbers, with NaN for empty cells."""
    values = cells.map(parse_number).astype(float)
    if len(invalid := cells[values.isna() & (cells != "")]):
        raise InputError(
            f"{invalid.index[0]}: {cells.name} is {invalid.iloc[0]!r}, which is not a number. "
            "Correct it, or leave it blank if it is missing."
        )
    _reject_thousands_separators(cells, values)
    return values


def parse_measurements(cells: pd.Series) -> pd.Series:
    """Parse a column of numbers, ignoring a unit that all cells share."""
    matches = {cell: _NUMBER_WITH_UNIT.fullmatch(cell) for cell in set(cells) - {""}}
    units = {
        match[2].casefold() if match and parse_number(cell) is None else ""
        for cell, match in matches.items()
    }
    if len(units) == 1 and all(units):
        cells = cells.replace({cell: match[1] for cell, match in matches.items() if match})
    return parse_numbers(cells)


def _reject_thousands_separators(cells: pd.Series, values: pd.Series) -> None:
    """Reject cells in which a comma or point could be a thousands separator.

    `1,020` is 1.02 only if another cell shows that the comma is a decimal mark. `1.020` is 1.02
    unless the cells without a mark are much larger, such as 980.
    """
    has_mark = {mark: cells.str.contains(mark, regex=False) for mark in ",."}
    unmarked_values = values[~has_mark[","] & ~has_mark["."] & (values != 0)].abs()
    for mark, other_mark in (",.", ".,"):
        is_ambiguous = cells.str.fullmatch(_THOUSANDS.format(mark=mark))
        if not is_ambiguous.any():
            continue
        is_always_ambiguous = is_ambiguous.equals(has_mark[mark])
        has_other_mark = has_mark[other_mark].any()
        if mark == ",":
            is_rejected = is_always_ambiguous or has_other_mark
        else:
            is_small = unmarked_values.min() > 20 * values[is_ambiguous].abs().min()
            is_rejected = is_always_ambiguous and (is_small or has_other_mark)
        if is_rejected:
            location, cell = next(iter(cells[is_ambiguous].items()))
            raise InputError(
                f"{location}: {cells.name} is {cell!r}, which could be {cell.replace(mark, '')} or "
                f"{parse_number(cell):g}. Write numbers without thousands separators, and decimals "
                "with a point."
            )
