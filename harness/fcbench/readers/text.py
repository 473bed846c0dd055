"""Numeric arrays in text files and workbooks, which may have titles, headers and index columns."""

import csv
import io
import re
from dataclasses import replace
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcbench.errors import InputError
from fcbench.formatting import format_shape, format_value
from fcbench.readers.files import decode_text, read_bytes, read_text
from fcbench.readers.scan import Names, Scan, check_shape
from fcbench.readers.tables import (
    MISSING_TOKENS,
    canonicalize_cell,
    detect_delimiters,
    find_first_column,
    is_workbook,
    parse_number,
    read_sheets,
    read_table,
)
from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.limits import MAX_FRAMES

_TIME = r"\d+([.,]\d+)?"
FRAME_NAME = re.compile(
    rf"(x|t|time)?[ _.=]*{_TIME}[ _]?(m?s|m?secs?|seconds?|min|trs?)"
    r"|(t ?=|t_?(?=\d+[.,])|tp|tr|time[ _]?(point|step)?|frame|vol(ume)?|scan|sample|image|img"
    rf"|dyn(amic)?|sec(ond)?)[ _.=#-]*{_TIME}(\.nii(\.gz)?)?"
    rf"|(\d+:)+{_TIME}",
    re.IGNORECASE,
)
"""The label of one frame, such as `2.5 s`, `00:02` or `vol_12`."""

_NUMBER_SUFFIX = r"([ _.]?(number|num|no|nr|index|idx|id))?"
_INDEX_NAME = re.compile(r"unnamed: \d+|index|idx|level_0|row" + _NUMBER_SUFFIX, re.IGNORECASE)
_RUN_NAME = re.compile(r"(run|ses|session)" + _NUMBER_SUFFIX, re.IGNORECASE)
_NON_SIGNAL_NAME = re.compile(
    rf"{_INDEX_NAME.pattern}|{_RUN_NAME.pattern}"
    r"|((frame|vol|volume|scan|sample|tr|time[ _]?point)s?|subj|subject|participant)"
    rf"{_NUMBER_SUFFIX}|id|sec(ond)?s?|t[ _]?\(s\)"
    r"|((frame|scan|acq|elapsed)[ _.]?)?(times?|timestamp|onset)"
    r"([ _.]*(in[ _])?(m?s|m?secs?|seconds|min|trs?|index)\.?| ?[(\[].*)?",
    re.IGNORECASE,
)

_BLANK_CHARACTERS = b' \t,;|"\r\n'
_NON_FINITE_TOKENS = MISSING_TOKENS | {"inf", "-inf", "+inf", "infinity", "-infinity"}
_COMMENT = re.compile(rb'[ "]*#(?!N/A|[A-Z/0]+[!?])')  # Excludes errors such as #DIV/0!
_DECIMAL_PREFIX = re.compile(r"\s*[-+(]?\d*[.,]\d")
_MAX_LABEL_COLUMN_COUNT = 2

_FLAGS = {"0.0": False, "false": False, "1.0": True, "true": True}
_XCPD_OUTLIER_COLUMNS = ("denoising", "framewise_displacement")
"""In order of preference. The first one present marks all frames that XCP-D censored."""


def read_text_scan(path: Path) -> Scan:
    """Read the numbers in a file, with their row and column labels."""
    all_lines = _read_lines(path)
    lines = {number: line for number, line in all_lines.items() if line.lstrip(_BLANK_CHARACTERS)}
    blank_lines = {number: line for number, line in all_lines.items() if number not in lines}
    if not lines:
        raise InputError(f"{path}: the file is empty.")

    # Infer the format from two lines that are far from the header and the footer.
    texts = list(lines.values())
    sample_lines = [texts[len(texts) * quartile // 4].decode() for quartile in (2, 3)]
    delimiter = next(iter(detect_delimiters(sample_lines[0].strip(), is_numeric=True)), None)
    cells, other_cells = (_split_line(line, delimiter) for line in sample_lines)
    check_shape(str(path), len(texts) - 1 or 1, len(cells) - 1 or 1)
    label_count = min(map(_count_label_columns, (cells, other_cells)))

    start = next((n for n, line in lines.items() if _is_data_row(line, delimiter, label_count)), 0)
    if not start:
        raise InputError(f"{path}: found no rows of numbers without units or thousands separators.")
    preamble = [line.decode() for number, line in lines.items() if number < start]
    data_lines = {
        number: line
        for number, line in lines.items()
        if number >= start and not (line[0] in b"#" and _COMMENT.match(line))
    }
    values, rows = _parse_values(path, data_lines, delimiter, label_count)
    headers = [
        _parse_header(path, line, delimiter, label_count, values)
        for line in reversed(preamble[-3:])
    ]
    header = max(headers, key=lambda names: len(set(names or ())), default=None)
    scan = _strip_headers(Scan(str(path), values, header, rows), cells[label_count:])
    empty_line_numbers = [
        number
        for number, line in blank_lines.items()
        if len(line.decode().split(delimiter or " ")) == len(cells)
    ]
    return drop_index_columns(_insert_empty_frames(scan, list(data_lines), empty_line_numbers))


def read_netcc(path: Path) -> Scan:
    """Read the correlation block of a `.netcc` file of AFNI's 3dNetCorr."""
    lines = list(filter(None, map(str.strip, read_text(path).splitlines())))
    start = next((index for index, line in enumerate(lines) if re.fullmatch(r"#\s*CC", line)), None)
    if start is None:
        raise InputError(f"{path}: has no line `# CC`. Use the file as 3dNetCorr wrote it.")
    try:
        values = np.loadtxt(takewhile(lambda line: line[0] != "#", lines[start + 1 :]), ndmin=2)
    except ValueError as error:
        raise InputError(f"{path}: its CC matrix cannot be read ({error}).") from error
    # The block follows a line of region codes, which may follow a line of region names.
    for header in (line for line in lines[:start][-2:] if line[0] != "#"):
        names = tuple(map(str.strip, header.split("\t" if "\t" in header else None)))
        if values.shape == (len(names), len(names)):
            return Scan.from_array(str(path), values, columns=names, scale="correlation")
    raise InputError(
        f"{path}: its CC matrix is {format_shape(values.shape)}, which does not match the "
        "regions that are listed above it. The file may be truncated."
    )


def read_frame_flags(path: Path) -> BoolArray:
    """Read an outliers file: one 0 or 1 per frame, under an optional header."""
    cells = re.findall(r'[^\s,;"]+', read_text(path).casefold())
    word_count = sum(_parse_flag(cell) is None for cell in cells)
    if word_count > 1 and any(name in cells for name in _XCPD_OUTLIER_COLUMNS):
        table = read_table(path, _XCPD_OUTLIER_COLUMNS)
        if column := find_first_column(table.columns, _XCPD_OUTLIER_COLUMNS):
            cells = [column, *table[column]]
    if cells and cells[0][0].isalpha() and _parse_flag(cells[0]) is None:
        del cells[0]
    if invalid_cells := [cell for cell in cells or [""] if _parse_flag(cell) is None]:
        raise InputError(
            f"{path}: expected one column with a 0 or a 1 for each frame, under a header of at "
            f"most one word; got {format_value(invalid_cells[0])}."
        )
    return np.array(list(map(_parse_flag, cells)))


@lru_cache(maxsize=64)
def _parse_flag(cell: str) -> bool | None:
    return _FLAGS.get(canonicalize_cell(cell))


def drop_index_columns(scan: Scan) -> Scan:
    """Drop each column and row whose name denotes an index, a time or a run number."""
    return _drop_named_columns(_drop_named_columns(scan).transpose()).transpose()


def _read_lines(path: Path) -> dict[int, bytes]:
    """Read the non-empty lines as UTF-8, keyed by line number from 1."""
    if is_workbook(path):
        content = "\n".join("\t".join(row) for row in read_sheets(path)[0]).encode()
    elif not (content := read_bytes(path)).isascii() or b"\0" in content[:100]:
        content = decode_text(content, path).replace("−", "-").replace("\xa0", " ").encode()
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    stream = io.BytesIO(content if content.endswith(b"\n") else content + b"\n")
    numbered_lines = enumerate(islice(stream, 4 * MAX_FRAMES), 1)
    lines = {number: line[:-1] for number, line in numbered_lines if len(line) > 1}
    if stream.read(1):
        raise InputError(f"{path}: more lines than the limit of {MAX_FRAMES:,} frames.")
    return lines


def _split_line(line: str, delimiter: str | None) -> list[str]:
    """Split a line into cells. A `delimiter` of None matches any run of whitespace."""
    if '"' not in line:
        return line.split(delimiter)
    line = line if delimiter else line.strip()
    try:
        return next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))
    except csv.Error:
        return [line]


def _is_value(cell: str) -> bool:
    """Check for a number, including a malformed one, which must not be parsed as a label."""
    is_number = _DECIMAL_PREFIX.match(cell) or parse_number(cell) is not None
    return bool(is_number) or cell.strip().casefold() in _NON_FINITE_TOKENS


def _count_label_columns(cells: list[str]) -> int:
    candidates = enumerate(cells[:_MAX_LABEL_COLUMN_COUNT])
    return next((index for index, cell in candidates if _is_value(cell)), _MAX_LABEL_COLUMN_COUNT)


def _is_data_row(line: bytes, delimiter: str | None, label_count: int) -> bool:
    """Check for mostly numeric cells. A name followed by integers, `frame,1,2,3`, is a header."""
    if _COMMENT.match(line):
        return False
    cells = list(filter(str.strip, _split_line(line.decode(), delimiter)[label_count:][:8]))
    if 2 * sum(map(_is_value, cells)) <= len(cells) or all(map(FRAME_NAME.fullmatch, cells)):
        return False
    return _is_value(cells[0]) or any((parse_number(cell) or 0) % 1 for cell in cells)


def _parse_values(
    path: Path, data_lines: dict[int, bytes], delimiter: str | None, label_count: int
) -> tuple[FloatArray, Names | None]:
    """Parse the numbers and the row labels with Arrow, which releases the GIL."""
    line_numbers, lines = list(data_lines), list(data_lines.values())
    if b'"' in b"".join(lines):
        rows = pa.array([_split_line(line.decode(), delimiter) for line in lines])
    elif delimiter:
        rows = pc.split_pattern(pa.array(lines, pa.binary()).view(pa.string()), delimiter)
    else:
        rows = pc.ascii_split_whitespace(pa.array([line.strip() for line in lines], pa.string()))
    widths = np.diff(rows.offsets.to_numpy())
    width = np.bincount(widths).argmax()
    if (ragged_rows := np.flatnonzero(widths != width)).size:
        raise InputError(
            f"{path}, line {line_numbers[ragged_rows[0]]}: {widths[ragged_rows[0]]} values, where "
            f"other lines have {width}. The file may be truncated."
        )
    labels = None
    if label_count:
        labels = tuple(cell.strip() for cell in pc.list_element(rows, label_count - 1).to_pylist())
        rows = pc.list_slice(rows, label_count)
    cells = rows.flatten()
    _reject_grouped_digits(path, cells, int(width))
    try:
        # Arrow formats an error for every invalid cell, which is slow, so cast two rows first.
        cells[: 2 * width].cast(pa.float64())
        values = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        values = _parse_formatted_numbers(path, cells, line_numbers, label_count)
    return values.to_numpy().reshape(len(lines), -1), labels


def _reject_grouped_digits(path: Path, cells: pa.Array, width: int) -> None:
    """Reject counts such as 17, 250 and 2,942, whose separator would be read as a decimal mark."""
    pattern = r"^\s*(-?\d{0,3}|-?[1-9]\d{0,2}[.,]\d{3})\s*$"
    # The first rows rule out nearly every file.
    if not all(
        pc.all(pc.match_substring_regex(c, pattern)).as_py() for c in (cells[: 2 * width], cells)
    ):
        return
    distinct = [cell.strip() for cell in cells.unique().to_pylist()]
    grouped = [cell for cell in distinct if len(cell.lstrip("-")) > 3]
    if grouped and sum(cell.lstrip("-").isdigit() for cell in distinct) > max(len(grouped) / 20, 3):
        raise InputError(
            f"{path}: {grouped[0]!r} seems to have a thousands separator, since the smaller values "
            "are integers. Save the numbers without it."
        )


def _parse_formatted_numbers(
    path: Path, cells: pa.Array, line_numbers: list[int], label_count: int
) -> pa.Array:
    """Parse numbers with padding, decimal commas or missing-value tokens."""
    cells = pc.ascii_trim_whitespace(cells)
    normalized = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_TOKENS)), "nan", cells)
    if not pc.any(pc.match_substring(normalized, ".")).as_py():
        normalized = pc.replace_substring(normalized, ",", ".")
    try:
        return normalized.cast(pa.float64())
    except pa.ArrowInvalid:
        pattern = r"^[-+]?(nan|inf|infinity|(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)$"
        is_valid = pc.match_substring_regex(normalized, pattern, ignore_case=True)
        index = pc.index(is_valid, False).as_py()
        row, column = divmod(index, len(cells) // len(line_numbers))
        raise InputError(
            f"{path}, line {line_numbers[row]}, column {label_count + column + 1}: cannot read "
            f"{cells[index].as_py()[:40]!r}. Write numbers with one kind of decimal mark, and no "
            "units or thousands separators."
        ) from None


def _parse_header(
    path: Path, line: str, delimiter: str | None, label_count: int, values: FloatArray
) -> Names | None:
    """Parse a line above the data as column names, or return None if it is a title."""
    line = re.sub(r"^\s*# +", "", line)
    width, has_trailing_delimiter = values.shape[1], np.isnan(values[:, -1]).all()
    for header_delimiter in (delimiter, None, ","):
        names = list(map(str.strip, _split_line(line, header_delimiter)))
        if sum(map(bool, names)) < width / 2:
            continue
        has_extra_cell = len(names) == width + 1 and not names[-1]
        if has_extra_cell and not (label_count and has_trailing_delimiter):
            names.pop()
        if len(names) == width - 1 and has_trailing_delimiter:
            names.append("")
        elif len(names) == width - 1 and (np.diff(values[:, 0]) > 0).all():
            names.insert(0, "")  # R writes no header cell for its row numbers.
        if width <= len(names) <= width + label_count:
            return tuple(names[-width:])
    names = _split_line(line, delimiter)
    if delimiter and all(names) and len(names) > max(12, width / 2):
        raise InputError(f"{path}: the header has {len(names)} names for {width} columns.")
    return None


def _insert_empty_frames(
    scan: Scan, data_line_numbers: list[int], empty_line_numbers: list[int]
) -> Scan:
    """Insert a NaN frame for each line of empty cells between frames, as pandas writes NaN.

    In a file with row labels, a censored frame has its label, so empty lines are ignored.
    """
    data_line_numbers = data_line_numbers[-len(scan.values) :]
    gaps = [n for n in empty_line_numbers if data_line_numbers[0] < n < data_line_numbers[-1]]
    if scan.rows or not gaps:
        return scan
    values = np.insert(scan.values, np.searchsorted(data_line_numbers, gaps), np.nan, axis=0)
    check_shape(scan.source, *values.shape)
    return replace(scan, values=values)


def _strip_headers(scan: Scan, sample_cells: list[str]) -> Scan:
    """Remove empty outer columns, and turn a numeric header row and index columns into labels.

    Unnamed labels are detected by their values. This must precede transposition, after which they
    may be a frame, which no check on regions inspects.
    """
    values, columns, rows = scan.values, scan.columns, scan.rows
    start, stop = 0, values.shape[1]

    def is_padding(index: int) -> bool:
        has_name = columns and columns[index].strip("# ")  # 3dROIstats names an empty column `#`.
        is_blank = not has_name and not "".join(sample_cells[index : index + 1]).strip()
        return is_blank and bool(np.isnan(values[:, index]).all())

    while stop > 1 and is_padding(stop - 1):
        stop -= 1
    while start < stop - 1 and is_padding(start):
        start += 1
    if columns is None and _has_numeric_header(values[:, start:stop]):
        columns, values, rows = _format_labels(values[0]), values[1:], rows and rows[1:]
    notes: tuple[str, ...] = ()
    while start < stop - 1:
        if not (columns and (not columns[start] or _INDEX_NAME.fullmatch(columns[start]))):
            if not _is_label_vector(values[:, start], values[:, start + 1 : stop]):
                break
            if not (columns and _NON_SIGNAL_NAME.fullmatch(columns[start])):
                notes = ("The first column contains indices or codes, so it was read as labels",)
        rows, start = rows or _format_labels(values[:, start]), start + 1
    columns = columns and columns[start:stop]
    return Scan(scan.source, values[:, start:stop], columns, rows, notes=notes)


def _has_numeric_header(values: FloatArray) -> bool:
    """Check whether the first row contains labels, ignoring the cell above an index column."""
    row, column = values[0, 1:], values[1:, 0]
    # In a matrix of counts, integer codes stand out only by the empty corner of its diagonal.
    if np.isnan(values[0, 0]) and np.array_equal(row, column) and _are_codes(row):
        return not np.isnan(values.diagonal()[1:]).all() or _is_label_vector(row, values[1:, 1:])
    start = int(np.isnan(values[0, 0]) or _is_label_vector(values[1:, 0], values[1:, 1:]))
    return _is_label_vector(values[0, start:], values[1:, start:])


def _is_label_vector(vector: FloatArray, other_values: FloatArray) -> bool:
    """Check whether a row or column contains indices or codes instead of a signal."""
    if len(vector) < 3 or not other_values.size or not vector.min() >= 0 or vector.max() == np.inf:
        return False
    steps = np.diff(vector)
    if len(vector) > 4 and steps[0] > 0 and np.ptp(steps) <= 0.02 * steps[0]:
        return True
    if not _are_codes(vector):
        return False
    is_long_and_increasing = len(vector) > 12 and (steps > 0).all()
    return bool(is_long_and_increasing or (other_values[np.isfinite(other_values)] % 1).any())


def _are_codes(vector: FloatArray) -> bool:
    """Check for at least three distinct integers."""
    return bool(np.isfinite(vector).all() and not (vector % 1).any()) and (
        len(set(vector.tolist())) == len(vector) > 2
    )


def _format_labels(vector: FloatArray) -> Names:
    return tuple("" if np.isnan(value) else f"{value:.12g}" for value in vector)


def _drop_named_columns(scan: Scan) -> Scan:
    """Drop the non-signal columns, and add a run boundary wherever a run number changes."""
    names = scan.columns or ()
    signal_columns = _find_signal_columns(names)
    if len(signal_columns) in (0, len(names)):
        return scan
    run_starts = set(scan.run_starts)
    for name, column in zip(names, scan.values.T, strict=True):
        if _RUN_NAME.fullmatch(name):
            frames = np.flatnonzero(~np.isnan(column))
            run_starts.update(frames[1:][np.diff(column[frames]) != 0].tolist())
    return replace(
        scan,
        values=scan.values[:, signal_columns],
        columns=tuple(names[index] for index in signal_columns),
        run_starts=tuple(sorted(run_starts)),
    )


@lru_cache(maxsize=64)
def _find_signal_columns(names: Names) -> list[int]:
    stripped_names = enumerate(name.strip("# ") for name in names)
    return [index for index, name in stripped_names if not _NON_SIGNAL_NAME.fullmatch(name)]
