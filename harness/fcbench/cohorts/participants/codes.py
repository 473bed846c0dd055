"""Detecting missing-value codes in the participants table, and applying `recode`."""

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Finding
from fcbench.cohorts.spec import Condition, ParticipantsSpec, get_limits
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list, join_words
from fcbench.readers.tables import (
    canonicalize_cell,
    clean_cell,
    find_column,
    has_column,
    is_numeric_column,
    list_distinct_values,
    parse_measurements,
    parse_number,
)

# Runs of nines, and related survey codes such as 777 and 998.
_NINES_CODE = re.compile(r"-?(9+\.(0|9+)|(7{3,}|8{3,}|9{2,}[5-8])\.0)")
_COMMON_CODE = re.compile(r"0|-?(77+|88+|9+[5-9]|555+|666+)")
# Surveys use the codes -1 to -5 with scales that start at 0.
_MAX_ADJACENT_CODE_COUNT = 5


def decode_table(
    spec: ParticipantsSpec, table: pd.DataFrame, id_column: str | None
) -> tuple[pd.DataFrame, list[Finding]]:
    """Blank the missing-value codes and apply `recode`. Return the table and the findings."""
    table, findings = _blank_missing_codes(spec, table, id_column)
    for name in filter(None, (find_column(table.columns, name) for name in spec.recode)):
        new_values = _get_recoding(spec, name)
        unchanged = {cell for cell in set(table[name]) if canonicalize_cell(cell) not in new_values}
        table[name] = recode_column(spec, table[name])
        if name != id_column and (examples := list_distinct_values(unchanged)):
            text = f"`recode` leaves {format_truncated_list(examples)} in {name} unchanged."
            findings.append(Finding(kind="not-recoded", text=text))
    return table, findings


def recode_column(spec: ParticipantsSpec, cells: pd.Series) -> pd.Series:
    if not (new_values := _get_recoding(spec, str(cells.name))):
        return cells
    return cells.map(lambda cell: new_values.get(canonicalize_cell(cell), cell)).astype(object)


def is_binary_code(values: pd.Series) -> bool:
    """Return whether `values` are two distinct integers, such as 1 and 2 for sex."""
    return bool(values.nunique() == 2 and not (values.dropna() % 1).any())


def parse_numeric_column(cells: pd.Series) -> pd.Series:
    """Parse the non-blank cells as numbers. Return an empty series for a column of text."""
    with suppress(InputError):
        if is_numeric_column(cells):
            return parse_measurements(cells).dropna()
    return pd.Series(name=cells.name, dtype=float)


def find_negative_codes(values: Collection[float]) -> set[float]:
    """Find the negative integers that do not continue the scale of the non-negative `values`."""
    distinct = np.unique(np.fromiter(values, float))
    negative, others = distinct[distinct < 0], distinct[distinct >= 0]
    if not len(negative) or len(others) < 2 or (negative % 1).any():
        return set()
    if np.array_equal(distinct, -distinct[::-1]):  # A bipolar scale, such as -2, -1, 1, 2.
        return set()
    are_few = len(negative) <= _MAX_ADJACENT_CODE_COUNT and len(others) > 2 * len(negative)
    are_separate = negative[-1] >= -10 and others[0] - negative[-1] >= 2 * np.diff(others).max()
    return set(negative.tolist()) if are_few or are_separate else set()


def reject_codes_in_covariates(spec: ParticipantsSpec, rows: pd.DataFrame) -> None:
    """Apply `reject_unlisted_codes` to each numeric column of `rows` that `spec` uses.

    A column whose values `spec` lists one by one is skipped.
    """
    rules = {**dict.fromkeys(spec.target_columns, spec.positive), **spec.where}
    names = [name for name, rule in rules.items() if isinstance(rule, Condition)]
    for name in (*names, *spec.confounds, spec.site, spec.group, spec.tr, spec.motion):
        if isinstance(name, str) and (column := find_column(rows.columns, name)):
            reject_unlisted_codes(spec, parse_numeric_column(rows[column]))


def reject_unlisted_codes(
    spec: ParticipantsSpec, values: pd.Series, *, is_target: bool = False
) -> None:
    """Raise `InputError` if some of `values` look like missing-value codes.

    Values are accepted as measurements if `spec.signed` lists the column, if `spec.recode` produces
    them, or if a range in `spec.where` bounds their side. Only a target has non-negative codes.
    """
    name, distinct = str(values.name), set(values.tolist())
    codes = find_negative_codes(distinct)
    codes |= {code for code in _find_outlying_codes(distinct - codes) if is_target or code < 0}
    if has_column(spec.signed, name):
        codes = {code for code in codes if code >= 0}
    codes -= {parse_number(value) for value in _get_recoding(spec, name).values()}
    rule = next((rule for key, rule in spec.where.items() if has_column([name], key)), ())
    limits = set(get_limits(rule))
    median = values.drop_duplicates().median()
    has_min, has_max = limits & {"min", "above"}, limits & {"max", "below"}
    if not (codes := {code for code in codes if not (has_min if code < median else has_max)}):
        return
    is_code = values.isin(codes)
    texts, others = [f"{code:g}" for code in sorted(codes)], values[~is_code]
    measurement_hint = (
        f"add `signed: [{name}]`"
        if max(codes) < 0
        else "give the range of true values: "
        f"`where: {{{name}: {{min: {values.min():g}, max: {values.max():g}}}}}`"
    )
    raise InputError(
        f"{values.index[is_code][0]}: {name} contains {join_words(texts)}, separate from its other "
        f"values ({others.min():g} to {others.max():g}). If that means missing, add `missing: "
        f"[{', '.join(texts)}]`. If it was measured, {measurement_hint}."
    )


def _find_outlying_codes(values: set[float]) -> set[float]:
    """Find common codes, such as 0 or 88, that lie far outside the range of the other `values`."""
    candidates = {value for value in values if _COMMON_CODE.fullmatch(f"{value:.15g}")}
    if len(others := values - candidates) < 3:
        return set()
    if len(others) < 8:  # A short scale can have a gap above 0.
        candidates.discard(0)
    low, high = min(others), max(others)
    return {value for value in candidates if max(low - value, value - high) > (high - low) / 2}


def _get_recoding(spec: ParticipantsSpec, column: str) -> dict[str, str]:
    recoding = next((rule for name, rule in spec.recode.items() if has_column([column], name)), {})
    return {canonicalize_cell(clean_cell(old)): clean_cell(new) for old, new in recoding.items()}


def _blank_missing_codes(
    spec: ParticipantsSpec, table: pd.DataFrame, id_column: str | None
) -> tuple[pd.DataFrame, list[Finding]]:
    """Blank the missing-value codes in the columns that `spec` uses, and report their counts."""

    def find_columns(*names: object) -> set[str]:
        matches = (find_column(table.columns, name) for name in names if isinstance(name, str))
        return {name for name in matches if name and name != id_column}

    ranges = [name for name, rule in spec.where.items() if get_limits(rule)]
    numeric_columns = find_columns(*spec.confounds, *ranges, spec.tr, spec.motion)
    if spec.target_key == "target" or spec.has_cutoff:
        numeric_columns |= find_columns(*spec.target_columns)
    listed_codes = {canonicalize_cell(code) for code in spec.missing}
    table, counts = table.copy(), []
    other_columns = find_columns(*spec.target_columns, spec.site, spec.group, *spec.where)
    for name in sorted(numeric_columns | other_columns):
        values = set(table[name]) - {""}
        codes = {value for value in values if canonicalize_cell(value) in listed_codes}
        if name in numeric_columns:
            codes |= find_nines_codes(values - codes)
        recoding = _get_recoding(spec, name)
        if codes := {code for code in codes if canonicalize_cell(code) not in recoding}:
            is_code = table[name].isin(codes)
            table[name] = table[name].mask(is_code, "")
            row_text = f"{is_code.sum():,} row{'s' * int(is_code.sum() > 1)}"
            counts.append(f"{join_words(sorted(codes), 'or')} in {name} ({row_text})")
    text = f"Read as missing: {'; '.join(counts)}."
    return table, [Finding(kind="missing-codes", text=text)] if counts else []


def find_nines_codes(cells: Collection[str]) -> set[str]:
    """Find the cells, such as 999, that are missing codes in the context of the others."""
    values = {cell: value for cell in cells if (value := parse_number(cell)) is not None}
    nines = {cell: value for cell, value in values.items() if _NINES_CODE.fullmatch(repr(value))}
    others = [value for cell, value in values.items() if cell not in nines]
    if others:
        return {cell for cell, code in nines.items() if _is_far_outside(code, others)}
    # The column has no other numbers.
    has_text = len(values) < len(cells)
    return {cell for cell, code in nines.items() if has_text or code <= -99}


def _is_far_outside(code: float, others: Collection[float]) -> bool:
    """Return whether `code` is an outlier, as 99 is for ages 18 to 65 but not IQs 104 to 118."""
    low, high = min(others), max(others)
    is_short = abs(code) < 10
    if len(others) < 2 and abs(code) < 999:
        return code <= -99 and low >= 0
    gap = max(low - code, code - high)
    if code < 0 <= low and (not is_short or len(others) >= 10):
        return True
    differs_in_size = abs(code) > 1.5 * max(-low, high) or 5 * abs(code) < low
    return differs_in_size and gap > (high - low) * (1 if is_short else 0.5)
