"""The blocks that make up a section."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from fcbench.report.columns import Cell, Column, resolve_column

# Messages put a study's keys in backticks.
CODE_PATTERN = re.compile(r"`([^`]+)`")


class Selectors(NamedTuple):
    """Drop-down lists that limit a table of pairs to the rows with all of the selected options."""

    labels: Sequence[str]
    key_columns: Sequence[str]
    """The two columns of the frame that hold keys of `options`."""
    options: Mapping[Any, str]
    empty_text: str = ""
    """Displayed if no row has the selected options."""
    is_symmetric: bool = False
    """Whether a lookup may swap its first two cells, so that the selected option is first."""


class TableBlock:
    """A table. `frame` has the unrounded values, for the CSV file."""

    def __init__(
        self,
        name: str,
        caption: str,
        frame: pd.DataFrame,
        columns: Iterable[Column | str],
        selectors: Selectors | None = None,
    ) -> None:
        self.name, self.caption, self.frame, self.selectors = name, caption, frame, selectors
        self.columns = list(map(resolve_column, columns))

    @cached_property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.format_cells(self.frame) for column in self.columns), strict=True))


class LookupBlock(TableBlock):
    """A table too large to display whole. It shows only the selected rows, and has no files."""


@dataclass
class FigureBlock:
    name: str
    caption: str
    figure: Figure


class NoteBlock(NamedTuple):
    caption: str
    name: str = ""


class DownloadBlock(NamedTuple):
    """A table that is too large to display, and is only written to a CSV file."""

    name: str
    caption: str
    frame: pd.DataFrame


Block = TableBlock | FigureBlock | NoteBlock | DownloadBlock
