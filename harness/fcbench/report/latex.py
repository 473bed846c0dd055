"""Tables as LaTeX. A wide table is split by columns, so that it prints at a legible size."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fcbench.report.blocks import CODE_PATTERN, TableBlock
from fcbench.report.columns import Cell, Column

# In points: the text width of the class `article`, and the space around a column.
LINE_WIDTH, COLUMN_PADDING = 345, 6
# The mean width of a character in \footnotesize, and in a \scriptsize CI.
CHARACTER_WIDTH, DETAIL_CHARACTER_WIDTH = 4.3, 3.5
# The limits for a column of wrapped text. A narrower one is not wrapped.
MIN_WRAPPED_WIDTH, MAX_WRAPPED_WIDTH = 60, 170
MAX_HEADER_LENGTH = 12
# A longer table may not fit a page, and is split.
LINES_PER_PAGE = 40
HEADER_LINE_COUNT = 4
# A word that may be wider than its column gets break points, of which TeX uses the fewest.
LONG_WORD_PATTERN = re.compile(r"[^\s`-]{12,}")
SOFT_BREAK = "\u200b"
# pdfLaTeX has no Greek in text mode. Omicron has no command, and Unicode spells lambda `lamda`.
GREEK_LETTERS = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
LATEX_ESCAPES = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "#$%&_{}"},
        # At the start of a row, these would be read as options of the line break before it.
        **{symbol: f"{{{symbol}}}" for symbol in "[*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
        "×": r"$\times$",
        "–": "--",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        **{letter: f"$\\{name}$" for letter, name in GREEK_LETTERS.items()},
        "→": r"$\rightarrow$",
        "`": r"\textasciigrave{}",
        SOFT_BREAK: r"\penalty900{}",
    }
)


class _Part(NamedTuple):
    """Some columns and rows of a table, which form one `tabular`."""

    widths: dict[int, float]
    """By column index, in points."""
    rows: list[Sequence[Cell]]

    def count_lines(self, cells: Sequence[Cell]) -> int:
        return max(
            sum(math.ceil(len(text) * size / width) for text, size in _zip_sizes(cells[index]))
            for index, width in self.widths.items()
        )


def to_latex(table: TableBlock) -> str:
    """Format `table` as a float, or as a longtable if it is long."""
    parts = [page for widths in _split_columns(table) for page in _split_rows(widths, table.rows)]
    tabulars = [_format_tabular(table, part) for part in parts]
    caption = rf"\caption{{{_escape_latex(table.caption)}}}"
    compact = r"\footnotesize\setlength{\tabcolsep}{3pt}"
    line_count = sum(HEADER_LINE_COUNT + sum(map(part.count_lines, part.rows)) for part in parts)
    if line_count > LINES_PER_PAGE:
        lines = [r"\begingroup" + compact + r"\setlength{\LTcapwidth}{\linewidth}"]
        lines += [r"\begin{longtable}{@{}c@{}}", caption + r" \\*"]
        lines += [*(tabular + r" \\[6pt]" for tabular in tabulars), r"\end{longtable}\endgroup"]
    else:
        lines = [r"\begin{table*}\centering" + compact, caption + r"\smallskip"]
        lines += ["\\par\\medskip\n".join(tabulars), r"\end{table*}"]
    return "\n".join([r"% Needs \usepackage{array,booktabs,graphicx,longtable}", *lines, ""])


def _zip_sizes(cell: Cell) -> list[tuple[str, float]]:
    return [(cell.text, CHARACTER_WIDTH), (cell.detail, DETAIL_CHARACTER_WIDTH)]


def _split_columns(table: TableBlock) -> Iterator[dict[int, float]]:
    """Yield the column widths of each part. All repeat the leading columns, which name the rows."""
    full_widths: list[float] = []
    min_widths: list[float] = []
    for index, column in enumerate(table.columns):
        header_width = CHARACTER_WIDTH * max(map(len, _split_header(column.header)))
        sizes = (len(text) * size for row in table.rows for text, size in _zip_sizes(row[index]))
        width = max(sizes, default=0)
        if not column.is_numeric and any(row[index].detail for row in table.rows):
            width = max(width, MIN_WRAPPED_WIDTH)
        for widths, limit in ((full_widths, MAX_WRAPPED_WIDTH), (min_widths, MIN_WRAPPED_WIDTH)):
            limited_width = width if column.is_numeric else min(width, limit)
            widths.append(max(header_width, limited_width, CHARACTER_WIDTH))

    def compute_slack(indices: Iterable[int]) -> float:
        return LINE_WIDTH - sum(min_widths[index] + COLUMN_PADDING for index in indices)

    kinds = "".join("n" if column.is_numeric else "t" for column in table.columns)
    key_count = match.end() if (match := re.match("n?t{1,3}", kinds)) else 1
    keys, others = list(range(key_count)), range(key_count, len(kinds))
    # Use the fewest parts that fit, with about equal numbers of columns.
    for size in (math.ceil(len(others) / count) for count in range(1, len(kinds) + 1)):
        groups = [[*keys, *others[i : i + size]] for i in range(0, len(others), size or 1)]
        if all(compute_slack(group) >= 0 for group in groups):
            break
    for group in groups or [keys]:
        demands = {index: full_widths[index] - min_widths[index] for index in group}
        fraction = min(1, max(0, compute_slack(group)) / (sum(demands.values()) or 1))
        yield {index: min_widths[index] + fraction * demands[index] for index in group}


def _split_rows(widths: dict[int, float], rows: Sequence[Sequence[Cell]]) -> list[_Part]:
    pages, remaining_lines = [_Part(widths, [])], LINES_PER_PAGE - HEADER_LINE_COUNT
    for cells in rows:
        line_count = pages[-1].count_lines(cells)
        if line_count > remaining_lines and pages[-1].rows:
            pages.append(_Part(widths, []))
            remaining_lines = LINES_PER_PAGE - HEADER_LINE_COUNT
        pages[-1].rows.append(cells)
        remaining_lines -= max(line_count, 1)
    return pages


def _format_tabular(table: TableBlock, part: _Part) -> str:
    columns = {index: table.columns[index] for index in part.widths}
    has_details = any(cells[index].detail for cells in part.rows for index in columns)
    layout = "".join(map(_format_column_spec, columns.values(), part.widths.values(), strict=True))
    rows = (
        _format_row(_format_cell(cells[i], column.is_numeric) for i, column in columns.items())
        for cells in part.rows
    )
    return "\n".join(
        [
            # The widths are estimates, and a journal's page may be narrower.
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{layout}}}\toprule",
            _format_row(_format_header(c.header, c.is_numeric) for c in columns.values())
            + r"\midrule",
            *(row + r"\addlinespace[3pt]" * has_details for row in rows),
            r"\bottomrule\end{tabular}}",
        ]
    )


def _format_column_spec(column: Column, width: float) -> str:
    if column.is_numeric or width < MIN_WRAPPED_WIDTH:
        return "r" if column.is_numeric else "l"
    return rf">{{\raggedright\arraybackslash}}p{{{width:.0f}pt}}"


def _format_cell(cell: Cell, is_numeric: bool) -> str:
    text, detail = (_escape_latex(text, is_breakable=not is_numeric) for text in cell[:2])
    if cell.is_bold:
        text = rf"\textbf{{{text}}}"
    if not detail:
        return text
    if is_numeric:
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\\scriptsize {detail}\end{{tabular}}"
    return rf"{text}\newline{{\scriptsize {detail}}}"


def _split_header(header: str) -> list[str]:
    return textwrap.wrap(header, MAX_HEADER_LENGTH, break_long_words=False) or [""]


def _format_header(header: str, is_numeric: bool) -> str:
    lines = r"\\".join(map(_escape_latex, _split_header(header)))
    return rf"\shortstack[{'r' if is_numeric else 'l'}]{{{lines}}}"


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape_latex(text: str, *, is_breakable: bool = False) -> str:
    text = " ".join(text.split())
    if is_breakable:
        text = LONG_WORD_PATTERN.sub(lambda match: SOFT_BREAK.join(match[0]), text)
    parts = [part.translate(LATEX_ESCAPES) for part in CODE_PATTERN.split(text)]
    parts[1::2] = [rf"\texttt{{{part}}}" for part in parts[1::2]]
    return "".join(parts)
