"""Evaluating the rules of `where`, `positive` and `negative` on a column."""

from collections.abc import Callable

import pandas as pd

from fcbench.cohorts.participants.ids import normalize_id
from fcbench.cohorts.spec import COMPARISONS, Condition, ParticipantsSpec, Rule
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.readers.tables import (
    canonicalize_cell,
    clean_cell,
    has_column,
    list_distinct_values,
    parse_measurements,
)

DEFAULT_ID_COLUMNS = ("participant_id", "id")

# Maps a value to the canonical forms of the cells that it matches.
Canonicalizer = Callable[[str], set[str]]


def match_rule(
    cells: pd.Series, rule: Rule, canonicalize: Canonicalizer | None = None
) -> pd.Series:
    """Return the mask of the `cells` that satisfy `rule`. A blank cell is outside any range."""
    canonicalize = canonicalize or (lambda value: {canonicalize_cell(value)})
    if not isinstance(rule, Condition):
        accepted = {name for value in rule for name in canonicalize(clean_cell(value))}
        return cells.isin({cell for cell in set(cells) if canonicalize(cell) <= accepted})
    is_match = ~match_rule(cells, rule.excluded, canonicalize)
    if rule.limits:
        values = parse_measurements(cells.where(is_match, ""))
        for key, limit in rule.limits.items():
            is_match &= COMPARISONS[key](values, limit)
    return is_match


def match_where(spec: ParticipantsSpec, name: str, cells: pd.Series) -> pd.Series:
    """Apply the `where` rule of column `name`, with normalized IDs and merged sites."""
    return match_rule(cells, spec.where[name], _select_canonicalizer(spec, name))


def require_excluded_values(spec: ParticipantsSpec, name: str, cells: pd.Series) -> None:
    """Reject a value under `not` that matches no cell, since it is probably misspelled."""
    rule, distinct = spec.where[name], cells.drop_duplicates()
    canonicalize = _select_canonicalizer(spec, name)
    for value in rule.excluded if isinstance(rule, Condition) else ():
        if clean_cell(value) and not match_rule(distinct, (value,), canonicalize).any():
            raise InputError(
                f"`where`: {name} is never {value!r}, so no subject is excluded. Correct or remove "
                f"it; {describe_values(distinct.rename(name))}."
            )


def describe_values(cells: pd.Series) -> str:
    examples = format_truncated_list(list_distinct_values(cells), 25)
    return f"{cells.name} contains {examples or 'nothing'}"


def _select_canonicalizer(spec: ParticipantsSpec, name: str) -> Canonicalizer | None:
    if has_column([spec.id or "id", *DEFAULT_ID_COLUMNS], name):
        return lambda subject_id: {normalize_id(subject_id)}
    if not has_column([spec.site or "site"], name):
        return None
    members = {canonicalize_cell(site): labels for site, labels in spec.merge_sites.items()}
    return lambda site: {*map(canonicalize_cell, (site, *members.get(canonicalize_cell(site), ())))}
