"""Region tables: with a header, or in the headerless and XML formats of viewers and toolboxes."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from statistics import median_low
from xml.etree import ElementTree

import pandas as pd

from fcbench.errors import InputError
from fcbench.readers.bids import get_stem, parse_entities
from fcbench.readers.files import read_text
from fcbench.readers.tables import (
    clean_cell,
    detect_delimiters,
    is_workbook,
    parse_number,
    read_grids,
    read_table,
)

type _Rows = dict[str, list[str]]
"""Non-empty cells by location, such as `atlas.txt, row 7`."""

_REGION = "(roi|label|region|parcel|node|component|structure)"
_COLUMN_PATTERNS = {
    "name": (
        *("name", "roiname", "labelname", "regionname", "label", "region", "roi"),
        rf"({_REGION}|difumo|long|full|short)+(name|label)?s?|names|abbr(ev(iation)?)?",
    ),
    "code": ("code", "index", "id", "roilabel"),
    "number": (f"{_REGION}?(id|index|idx|no|nr|num|number|code|key)|{_REGION}|labelvalue",),
    "index": ("index",),
    "network": ("network", "networklabel"),
    "hemisphere": ("hemisphere|hemi?|side|lr",),
    "x": ("x", "r", "xmni|mnix|xmm"),
    "y": ("y", "a", "ymni|mniy|ymm"),
    "z": ("z", "s", "zmni|mniz|zmm"),
}
"""Patterns of column names, in lower case and without punctuation, in order of preference."""
_NON_REGION_NAMES = ("background", "???")
_BACKGROUND_NAME = re.compile(
    r"|empty|none|clear label|un(known|labell?ed|defined|classified)", re.IGNORECASE
)
_TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".nii.txt", ".xml", ".niml.lt", "_label.txt")
_AFNI_VALUE_LABEL = re.compile(r'^\s*"(?P<code>\d+)"\s+"(?P<name>[^"]*)"', re.MULTILINE)
_AFNI_ATLAS_POINT = re.compile(r'STRUCT="(?P<name>[^"]*)"\s+VAL="(?P<code>\d+)"')
_WORKBENCH_KEY_AND_COLOR = re.compile(r"\d+(\s+[\d.]+){4}")
_NON_NAME_CELL = re.compile(r"[\W\d_]*|#[\da-f]{6,8}", re.IGNORECASE)


def read_region_table(path: Path) -> pd.DataFrame:
    """Read cells under `name` and, where the file has them, `code`, `index`, `network`, `x y z`."""
    table = _parse_table(path)
    if table is None or table.empty:
        raise InputError(
            f"`atlas`: {path} needs a column `name`, with a row per region, and may have `code`, "
            "`x`, `y`, `z` and `network`."
        )
    table = table[~table["name"].str.casefold().isin(_NON_REGION_NAMES)]
    if "code" in table:
        for location, cell in table["code"].items():
            if (parse_number(cell) or 0) % 1:
                raise InputError(
                    f"{location}: the region's code is {cell!r}. Write codes as integers, without "
                    "thousands separators."
                )
        table = table.assign(code=table["code"].map(_normalize_code))
        table = table[(table["code"] != "0") | ~table["name"].str.fullmatch(_BACKGROUND_NAME)]
    if len(unnamed := table.index[table["name"] == ""]):
        raise InputError(f"{unnamed[0]}: the region has no name. Fill it in, or delete the row.")
    return table


def find_label_table(image: Path) -> Path | None:
    """Find the table with the image's name. A BIDS name may omit the space and the resolution."""
    stem = get_stem(image)
    names = [stem + suffix for suffix in _TABLE_SUFFIXES]
    inherited = [
        table
        for table in sorted(image.parent.glob("*_dseg.tsv"), key=lambda path: -len(path.name))
        if stem.endswith("_dseg") and parse_entities(table).items() <= parse_entities(image).items()
    ]
    return next(filter(Path.is_file, [*map(image.with_name, names), *inherited]), None)


def _parse_table(path: Path) -> pd.DataFrame | None:
    text = "" if is_workbook(path) else read_text(path).rstrip()
    if text.lstrip().startswith("<"):
        return _parse_markup(path, text.lstrip())
    grids = [
        {
            f"{path}, row {row_number}": cells
            for row_number, row in enumerate(grid, 1)
            if (cells := list(filter(None, map(clean_cell, row))))
        }
        for grid in read_grids(path)
    ]
    is_delimited = not text or bool(detect_delimiters(text))
    for grid in grids:
        if column_names := _find_header(grid, is_delimited):
            return _select_columns(read_table(path, column_names))
    return _parse_label_list(path, grids if is_delimited else [], text.splitlines())


def _match_column_names(names: list[str], key: str) -> list[int]:
    """Return the indices of the column `names` that denote `key`, in order of preference."""
    normalized_names = [re.sub(r"[\W_]", "", name.casefold()) for name in names]
    return [
        index
        for pattern in _COLUMN_PATTERNS[key]
        for index, name in enumerate(normalized_names)
        if re.fullmatch(pattern, name)
    ]


def _find_header(grid: _Rows, is_delimited: bool) -> list[str]:
    """Return the recognized column names of the header row, or [] if there is none."""
    rows = list(grid.values())
    for row in rows[:30]:
        matches = {key: _match_column_names(row, key) for key in _COLUMN_PATTERNS}
        has_coordinates = all(matches[axis] for axis in "xyz")
        if not (has_coordinates or matches["name"] or matches["code"] or matches["number"]):
            continue
        column_names = [row[index] for index in sorted(set().union(*matches.values()))]
        is_comment, has_row_width = row[0].startswith("#"), len(row) == len(rows[-1])
        is_mostly_recognized = 2 * len(column_names) > len(row)
        # A comment, or a name that spaces split, may contain a column name by chance.
        if is_comment:
            is_header = has_row_width and is_mostly_recognized and len(row) > 1
        else:
            is_above_numbers = has_row_width and any(map(_is_number, rows[-1]))
            is_header = is_delimited or is_mostly_recognized or is_above_numbers
        if is_header and not _is_number(row[0]):
            return column_names
    return []


def _select_columns(table: pd.DataFrame) -> pd.DataFrame | None:
    cells = {
        key: [table.iloc[:, index].tolist() for index in _match_column_names([*table.columns], key)]
        for key in _COLUMN_PATTERNS
    }
    # `label` and `ROI` contain codes in some tables, and names or networks in others.
    unique_columns = (column for column in cells["number"] if len(set(column)) == len(column))
    cells["code"] += [column for column in unique_columns if all(map(_is_number, column))]
    if table.size and _has_ascending_codes(first_column := table.iloc[:, 0].tolist()):
        cells["code"].append(first_column)
    keys = ["code", "index", "network", *("xyz" if all(cells[axis] for axis in "xyz") else "")]
    columns = {key: cells[key][0] for key in keys if cells[key]}
    lateralized = [
        [f"{name} {side}" for name, side in zip(names, sides, strict=True)]
        for names in filter(_is_name_column, cells["name"])
        for sides in cells["hemisphere"]
    ]
    numbers = [str(index + 1) for index in range(len(table))] if "x" in columns else None
    names = _select_names([*cells["name"], *lateralized]) or next(iter(cells["name"]), None)
    if names is None:  # The name column may have an unrecognized header.
        other_names = _select_names([column.tolist() for _, column in table.items()])
        is_unique = other_names and len(set(other_names)) == len(table)
        codes = list(map(_normalize_code, columns.get("code", ())))
        names = other_names if is_unique else codes or numbers
    return pd.DataFrame({"name": names, **columns}, table.index, dtype=object) if names else None


def _normalize_code(cell: str) -> str:
    """Format `7.0` and `007` as `7`."""
    return cell if (value := parse_number(cell)) is None else f"{value:.12g}"


def _parse_markup(path: Path, text: str) -> pd.DataFrame:
    """Parse XML, or AFNI's NIML, which only resembles it."""
    matches = [*_AFNI_VALUE_LABEL.finditer(text), *_AFNI_ATLAS_POINT.finditer(text)]
    try:
        labels = [(int(m["code"]), m["name"]) for m in matches] or parse_xml_labels(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"`atlas`: {path} cannot be read as XML labels ({error}).") from error
    locations = [f"{path}, label {code}" for code, _ in labels]
    rows = [(str(code), name) for code, name in labels]
    return pd.DataFrame(rows, locations, ["code", "name"], dtype=object)


def parse_xml_labels(content: str | bytes) -> list[tuple[int, str]]:
    """Parse the codes and names in the XML of FSL, SPM or Connectome Workbench."""
    root = ElementTree.fromstring(content)
    # FSL indexes a probabilistic atlas's volumes from 0, and labels its summary image from 1.
    offset = int(root.findtext("header/type", "").strip().casefold().startswith("probabili"))
    labels = []
    for element in (*root.iter("label"), *root.iter("Label")):
        fields = {child.tag: child.text or "" for child in element} | element.attrib
        fields = {key.casefold(): value for key, value in fields.items()}
        code = next((fields[key] for key in ("key", "index", "number") if key in fields), "")
        labels.append((int(code) + offset, fields.get("name", element.text or "").strip()))
    return labels


def _parse_label_list(path: Path, grids: Iterable[_Rows], lines: list[str]) -> pd.DataFrame | None:
    """Parse rows of a code and a name, with any colors and coordinates; or names alone.

    `grids` has the file split by each candidate delimiter. `lines` is empty for a workbook.
    """
    grids = [{key: row for key, row in grid.items() if row[0][0] != "#"} for grid in grids]
    data_lines = {
        f"{path}, row {line_number}": line
        for line_number, line in enumerate(map(str.strip, lines), 1)
        if line.strip(",;") and line[0] != "#"
    }
    locations, texts = list(data_lines), list(data_lines.values())
    is_key_line = [bool(_WORKBENCH_KEY_AND_COLOR.fullmatch(text)) for text in texts]
    if texts and is_key_line == [False, True] * (len(texts) // 2):
        codes = [text.split()[0] for text in texts[1::2]]
        return pd.DataFrame({"code": codes, "name": texts[::2]}, locations[::2], dtype=object)
    words = {key: _split_words(line) for key, line in data_lines.items()}
    for grid, is_delimited in (*((grid, True) for grid in grids), (words, False)):
        if (table := _parse_records(grid, is_delimited)) is not None:
            return table
    if grids and all({len(row) for row in grid.values()} == {1} for grid in grids):
        return pd.DataFrame(list(grids[0].values()), list(grids[0]), ["name"], dtype=object)
    # CONN lists only names, in which a comma is followed by a space.
    has_delimiter = any(re.search(r"[\t;|]|,\S", text) for text in texts)
    numbered_count = sum(_is_number(row[0].rstrip(",")) for row in words.values())
    if has_delimiter or 2 * numbered_count >= len(texts):
        return None
    return pd.DataFrame({"name": list(map(clean_cell, texts))}, locations, dtype=object)


def _select_names(candidates: Sequence[Sequence[str]]) -> list[str] | None:
    """Choose the first column of text that has no duplicates, or else the first column of text."""
    columns = [list(cells) for cells in candidates if _is_name_column(cells)]
    unique = (cells for cells in columns if len(set(cells)) == len(cells))
    return next(unique, columns[0] if columns else None)


def _is_name_column(cells: Sequence[str]) -> bool:
    return 2 * sum(not (_is_number(c) or _NON_NAME_CELL.fullmatch(c)) for c in cells) > len(cells)


def _has_ascending_codes(cells: Sequence[str]) -> bool:
    return all(map(str.isdecimal, cells)) and [*map(int, cells)] == sorted({*map(int, cells)})


def _parse_records(grid: _Rows, is_delimited: bool) -> pd.DataFrame | None:
    """Parse rows that have a number at one end. Rows above them are a title or a header."""
    code_index = 0
    rows = dict(dropwhile(lambda item: not _is_number(item[1][0]), grid.items()))
    if is_delimited and not rows and _has_ascending_codes([row[-1] for row in grid.values()]):
        code_index, rows = -1, grid  # SPM's AAL: abbreviation, name, code
    records = list(rows.values())
    if len(rows) <= len(grid) / 2 or not all(_is_number(row[code_index]) for row in records):
        return None
    is_rectangular = len(set(map(len, records))) == 1
    columns = list(zip(*records, strict=False))
    table = _find_coordinates(columns) if is_rectangular else {}
    codes = [row[code_index] for row in records]
    if table.get("x") is not columns[code_index]:
        has_header = any(len(row) == len(records[0]) for row in list(grid.values())[: -len(rows)])
        if has_header and not _has_ascending_codes(codes):
            return None  # An unrecognized column may contain sizes instead of codes.
        table["code"] = codes
    has_columns = is_rectangular or is_delimited
    names = _select_names([*(columns[:: code_index or 1] * has_columns), *_join_names(records)])
    if names is None and is_rectangular and len(columns) == 2:
        names = list(columns[1])  # Brodmann's areas are named by numbers.
    if names is None and "x" not in table:
        return None
    names = names or list(table.get("code") or map(str, range(1, len(rows) + 1)))
    return pd.DataFrame({**table, "name": names}, list(rows), dtype=object)


def _find_coordinates(columns: list[tuple[str, ...]]) -> dict[str, Sequence[str]]:
    """Find three numeric columns of which the first is signed, as colors and codes never are."""
    for index in range(len(columns) - 2):
        axes = columns[index : index + 3]
        is_numeric = all(_is_number(cell) for cells in axes for cell in cells)
        if is_numeric and any((parse_number(cell) or 0) < 0 for cell in axes[0]):
            return dict(zip("xyz", axes, strict=True))
    return {}


def _join_names(records: list[list[str]]) -> Iterable[list[str]]:
    """Join the words between the numeric columns. A name such as `Area 4` may end in a number."""
    start = min(len([*takewhile(_is_number, row)]) for row in records)
    counts = [len([*takewhile(_is_number, reversed(row))]) for row in records]
    trailing_count = median_low(counts)
    for limit in range(trailing_count, max(trailing_count - 2, -1), -1):
        yield [
            " ".join(row[start : len(row) - min(count, limit)])
            for row, count in zip(records, counts, strict=True)
        ]


def _split_words(line: str) -> list[str]:
    line = " ".join(line.split())
    return next(csv.reader([line], delimiter=" "))


def _is_number(cell: str) -> bool:
    return parse_number(cell) is not None
