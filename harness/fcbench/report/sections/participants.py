"""Sections on the cohort: demographics and exclusions."""

import math
from collections.abc import Iterator

import pandas as pd

from fcbench.report.blocks import Block, TableBlock
from fcbench.report.columns import (
    COUNT,
    MISSING,
    Cell,
    Columns,
    CustomColumn,
    NumberColumn,
    TextColumn,
    choose_number_format,
    format_number,
    format_p_value,
)
from fcbench.report.dataset import DatasetReport
from fcbench.results.results import Row, filter_rows
from fcbench.statistics.descriptive import ALL_SUBGROUP, COUNT_VARIABLE

DEMOGRAPHIC_TESTS_TEXT = (
    "the p-values come from χ² tests for counts, and otherwise from Welch’s t-test or, among three "
    "groups or more, the Alexander-Govern test"
)
STATISTIC_NAMES = ("n", "mean", "sd", "minimum", "maximum")


def build_participants_section(report: DatasetReport) -> Iterator[Block]:
    for sample, rows in report["demographics"].groupby("sample", sort=False):
        frame = _pivot_subgroups(rows.astype({"level": "str"}).fillna({"level": ""}))
        sizes = filter_rows(rows, variable=COUNT_VARIABLE).groupby("subgroup")["n"].first()
        columns: Columns = [CustomColumn("Variable", _format_variable, is_numeric=False)]
        columns += [_make_subgroup_column(name, sizes[name]) for name in rows["subgroup"].unique()]
        caption = f"The subjects of {f'the {sample} set of ' if sample else ''}{report.title}"
        caption += ", as mean ± SD with the range, or as counts." if len(frame) > 1 else "."
        if frame["p_value"].notna().any():
            columns.append(CustomColumn("p", _format_optional_p_value))
            caption += f" Here, {DEMOGRAPHIC_TESTS_TEXT}."
        yield TableBlock(f"demographics-{sample}", caption, frame, columns)


def _pivot_subgroups(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a row per variable and level, with columns such as `mean_patients`."""
    records = []
    for (variable, level), subgroups in rows.groupby(["variable", "level"], sort=False):
        record = {"variable": variable, "level": level, "p_value": subgroups["p_value"].iloc[0]}
        for row in subgroups.to_dict("records"):
            record |= {f"{name}_{row['subgroup']}": row[name] for name in STATISTIC_NAMES}
        records.append(record)
    frame = pd.DataFrame(records)
    frame.loc[frame.duplicated("variable"), "p_value"] = math.nan
    return frame


def _format_variable(row: Row) -> Cell:
    variable = "subjects" if row["variable"] == COUNT_VARIABLE else row["variable"]
    return Cell(f"{variable}: {row['level']}" if row["level"] else variable)


def _format_optional_p_value(row: Row) -> Cell:
    return Cell("" if pd.isna(row["p_value"]) else format_p_value(row["p_value"]))


def _make_subgroup_column(subgroup: str, size: int) -> CustomColumn:
    def format_cell(row: Row) -> Cell:
        count, *values = (row[f"{name}_{subgroup}"] for name in STATISTIC_NAMES)
        if row["level"]:
            return Cell(f"{count:,.0f} ({count / size:.0%})")
        if row["variable"] == COUNT_VARIABLE:
            return Cell(f"{count:,.0f}")
        spec = choose_number_format(row[f"sd_{ALL_SUBGROUP}"], digits=2)
        mean, sd, minimum, maximum = (format_number(value, spec) for value in values)
        if mean == MISSING:
            return Cell(MISSING)
        missing = f"; {size - count:,.0f} missing" if count < size else ""
        return Cell(f"{mean} ± {sd}", f"{minimum} to {maximum}{missing}")

    return CustomColumn(subgroup[0].upper() + subgroup[1:], format_cell)


def build_exclusions_section(report: DatasetReport) -> Iterator[TableBlock]:
    if len(rows := report.exclusions):
        caption = (
            f"Of {report['subjects']['id'].nunique():,} subjects listed, {rows['people'].sum():,} "
            "were excluded. See subjects.csv."
        )
        columns = NumberColumn("Subjects", "people", COUNT), TextColumn("IDs", "ids")
        yield TableBlock("exclusions", caption, rows, ["reason", *columns])
