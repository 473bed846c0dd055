"""The columns of the report's tables, and the formats of their cells."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from fcbench.results.results import Row
from fcbench.statistics.samples import get_interval_columns
from fcbench.tasks.task import Task

MISSING = "–"
COUNT = ",.0f"


class Cell(NamedTuple):
    text: str
    detail: str = ""
    """A second line in small type: a CI, or a configuration's parameters."""
    is_bold: bool = False


@dataclass
class TextColumn:
    header: str
    name: str
    convert: Callable[[Any], str] = str
    is_numeric = False

    def format_cells(self, frame: pd.DataFrame) -> list[Cell]:
        return [Cell("" if pd.isna(v) else self.convert(v)) for v in frame[self.name].tolist()]


class ConfigurationColumn(TextColumn):
    def format_cells(self, frame: pd.DataFrame) -> list[Cell]:
        parts = (label.partition(" (") for label in frame[self.name].tolist())
        return [Cell(method, bracket.strip() + parameters) for method, bracket, parameters in parts]


@dataclass
class NumberColumn:
    """The values in `name`, with their CIs if the frame has `name_low` and `name_high`."""

    header: str
    name: str
    spec: str = ".3f"
    is_numeric = True

    def format_cells(self, frame: pd.DataFrame) -> list[Cell]:
        names = [name for name in get_interval_columns(self.name) if name in frame]
        columns = (frame[name].tolist() for name in names)
        return [self.format_cell(*values) for values in zip(*columns, strict=True)]

    def format_cell(self, value: float, *bounds: float) -> Cell:
        interval = format_interval(*bounds, spec=self.spec) if bounds else ""
        return Cell(format_number(value, self.spec), interval)


class PValueColumn(NumberColumn):
    def format_cell(self, value: float, *bounds: float) -> Cell:
        return Cell(format_p_value(value))


@dataclass
class CustomColumn:
    header: str
    format_row: Callable[[Row], Cell]
    is_numeric: bool = True

    def format_cells(self, frame: pd.DataFrame) -> list[Cell]:
        return list(map(self.format_row, frame.to_dict("records")))


Column = TextColumn | NumberColumn | CustomColumn
Columns = list[Column | str]
"""A name stands for one of `STANDARD_COLUMNS`, or else for a text column with that header."""

STANDARD_COLUMNS: dict[str, Column] = {
    "configuration": ConfigurationColumn("Configuration", "configuration"),
    "a": ConfigurationColumn("A", "a"),
    "b": ConfigurationColumn("B", "b"),
    "rank": NumberColumn("#", "rank", COUNT),
    "n": NumberColumn("Subjects", "n", COUNT),
    "p_value": PValueColumn("p", "p_value"),
    "p_adjusted": PValueColumn("p (adjusted)", "p_adjusted"),
    "p_fdr": PValueColumn("p (FDR)", "p_fdr"),
    "p_nbs": PValueColumn("p (NBS)", "p_nbs"),
}


def resolve_column(column: Column | str) -> Column:
    if not isinstance(column, str):
        return column
    return STANDARD_COLUMNS.get(column) or TextColumn(column.capitalize(), column)


def format_number(value: Any, spec: str = ".3f") -> str:
    return MISSING if pd.isna(value) else format(value, spec).replace("-", "−")


def format_interval(*bounds: float, spec: str = ".3f") -> str:
    texts = [format_number(bound, spec) for bound in bounds]
    return "" if MISSING in texts else f"[{', '.join(texts)}]"


def format_p_value(value: Any) -> str:
    return "<0.001" if pd.notna(value) and value < 0.001 else format_number(value)


def format_boolean(value: bool) -> str:
    return "yes" if value else "no"


def choose_number_format(sd: float, digits: int = 3) -> str:
    """Return the fixed-point format that shows `sd` with this many significant `digits`."""
    return f".{max(0, digits - 1 - math.floor(math.log10(sd))) if 1e-6 < sd < math.inf else 3}f"


def make_metric_column(tasks: Iterable[Task]) -> TextColumn:
    titles = {name: metric.title for task in tasks for name, metric in task.metrics.items()}
    return TextColumn("Metric", "metric", titles.__getitem__)


def make_score_columns(task: Task, metric_names: Iterable[str]) -> list[NumberColumn]:
    return [NumberColumn(task.metrics[name].title, name) for name in metric_names]
