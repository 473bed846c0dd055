"""The dataset keys that name columns of the participants table: target, site, confounds and TR."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats

from fcbench.cohorts.abide import CMU_B_PREFIX, CMU_B_TR, MERGED_SITES, TR_BY_SITE
from fcbench.cohorts.participants.codes import decode_table, parse_numeric_column
from fcbench.cohorts.spec import ParticipantsSpec
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.readers.tables import (
    canonicalize_cell,
    find_column,
    get_column,
    is_numeric_column,
    list_distinct_values,
    parse_measurements,
    parse_number,
)
from fcbench.scaffold.builder import FILL_IN, NONE_CHOICE, StudyBuilder, unwrap_singleton
from fcbench_services.domain.limits import MAX_CLASSES

# Patterns of common column names, for `match_columns`.
ID = r".*(id|subject|participant|subj|sub|file|name|code)"
DIAGNOSIS = r"(dx|diag|dsm).*"
LABEL = r"dx|dx.?group|diagnosis|diag|group|research.group|label|class|condition|status|disease"
SITE = (
    r"((study|scan|mri|imaging|acq|recruit|assess|data|collect|research)[a-z]*[\W_]?)?"
    r"(site|cent(er|re))[\W_]?(id|name|code|label|no|num|number)?"
)
_POSSIBLE_SITE = r"(.*[\W_])?(site|cent(er|re)|hospital|institution|clinic)([\W_].*)?"
"""Also matches `lesion_site`, so it needs a confirmation."""
_FAMILY = r"fam(ily)?.?id|family"
_TR = r"tr|repetition.?time"
_AGE = r"(interview.)?age|age.?(at.?(scan|mri|visit)|(in.)?(years?|yrs|months)|\(.*)"
_SCORE = r"(f|fs|v|p)?iq|.*(score|total)|mmse|moca"
_SEX = r"(pt|biological.?)?(sex|gender)(.?\(.*)?"
_HANDEDNESS = r"hand(edness)?(.?(category|scores?))?"
_SCANNER = r"scanner.*|manufacturer|(head.?)?coil"
_EYES = r"eyes?(.?(status|open|closed).*)?"
_SMOKING = r"smok(er|ing)(.?status)?"
_ETHNICITY = r"race|ethnicity"
_MOTION = r"(func.)?mean.?(fd|framewise|rms).*|fd(.?(mean|power|jenk).*)?|(head.?)?motion"
_IQ = r"(f|fs|full.?(scale|\d)?.?|wa[si]{2}.?)?iq(.?(score|total))?"
_EDUCATION = r"(years.?(of.?)?|pt)?edu(c(at(ion)?)?)?[\W_]*(years?|yrs|level)?\)?"
_HEAD_SIZE = r"e?(icv|tiv)"
_CATEGORICAL = (_SEX, _HANDEDNESS, _SCANNER, _EYES, _SMOKING, _ETHNICITY)
"""Columns in which a few distinct numbers are category codes."""
CONFOUNDS = (_AGE, _SEX, _MOTION, _IQ, _EDUCATION, _HEAD_SIZE, "bmi", *_CATEGORICAL[1:])
DEMOGRAPHICS = "|".join([LABEL, SITE, _AGE, _SEX])
"""A table with such a column describes subjects, even if all its cells are numbers."""

_CONTROL_LABEL = re.compile(
    r"(healthy.?|normal.?)?controls?|healthy|hc|nc|cn|td|tdc|ctrl", re.IGNORECASE
)
_CUTOFF = re.compile(r"([<>]=?) *(-?\d+(?:\.\d+)?)")
_BOUND_KEYS = {">=": "min", ">": "above", "<=": "max", "<": "below"}
_ALL_CLASSES = "all"
_MAX_LEVEL_COUNT = 12
_MAX_SUGGESTED_COUNT = 40

type _ClassRule = list[str] | dict[str, float]
"""The value of `positive` or `negative`: labels, or a cutoff such as `{"min": 20}`."""


@dataclass(frozen=True)
class TargetOptions:
    """The options of `fcbench init` that specify the target, named as the dataset's keys."""

    label: str | None = None
    positive: str | None = None
    """Comma-separated labels, or a cutoff such as `>=20`."""
    classes: tuple[str, ...] = ()
    target: str | None = None
    negative: str | None = None

    @property
    def column(self) -> str | None:
        return self.target or self.label

    @property
    def labels(self) -> tuple[str, ...]:
        return (*self.classes, *_split_labels(self.positive), *_split_labels(self.negative))


def match_columns(table: pd.DataFrame, pattern: str) -> list[str]:
    return [name for name in table.columns if re.fullmatch(pattern, name, re.IGNORECASE)]


def find_label_columns(table: pd.DataFrame) -> list[str]:
    id_columns = [name for name in match_columns(table, ID) if table[name].is_unique]
    names = (name for name in table.columns if name not in id_columns)
    return [n for n in names if 2 <= len(list_distinct_values(table[n])) <= _MAX_LEVEL_COUNT]


def find_continuous_columns(table: pd.DataFrame) -> list[str]:
    """Find the numeric columns with too many values to be classes, ages and scores first."""
    preferred, id_columns = match_columns(table, f"{_AGE}|{_SCORE}"), match_columns(table, ID)
    names = []
    for name in table.columns:
        values = parse_numeric_column(table[name])
        is_integer = not (values % 1).any()  # Distinguishes `amyloid` from an ID, and codes.
        min_count = _MAX_LEVEL_COUNT if is_integer and name not in preferred else 2
        if values.nunique() > min_count and not (is_integer and name in id_columns):
            names.append(name)
    return sorted(names, key=lambda name: name not in preferred)


def choose_target_column(
    builder: StudyBuilder, table: pd.DataFrame, options: TargetOptions
) -> TargetOptions | None:
    """Return `options` with the column to predict, or None if `table` has none.

    The prompt is skipped only if `options` or a column name such as `diagnosis` identifies it.
    """
    if options.column:
        if not (name := find_column(table.columns, options.column)):
            return None
        return replace(options, target=name) if options.target else replace(options, label=name)
    label_columns = find_label_columns(table)
    continuous_columns = [] if options.labels else find_continuous_columns(table)
    requested = set(map(canonicalize_cell, options.labels))
    label_columns = [
        name for name in label_columns if requested <= set(map(canonicalize_cell, set(table[name])))
    ] or label_columns
    likely_columns = [name for name in label_columns if name in match_columns(table, LABEL)]
    names = likely_columns or [*label_columns, *continuous_columns, NONE_CHOICE]
    choices = {name: _preview_values(table.get(name, ())) for name in names}
    name = builder.choose("Which column is to be predicted?", choices, "--label or --target")
    if name in continuous_columns and name not in likely_columns:
        return replace(options, target=name)
    return replace(options, label=name) if name in label_columns else None


def add_columns(
    builder: StudyBuilder,
    table: pd.DataFrame,
    has_scans: pd.Series,
    options: TargetOptions,
    file_id_column: str | None,
) -> None:
    """Add the target, and the site, group, confounds and TR if `table` has them.

    `has_scans` marks the rows of subjects who have scans. `file_id_column` is the column that
    matches `{id}` in the path of the series, if each subject has separate files.
    """
    is_abide = {"DX_GROUP", "SITE_ID"} <= set(table.columns)
    if is_abide and options.label == "DX_GROUP" and not options.labels:
        options = replace(options, positive="1")
    covariates = table.drop(columns=options.column)
    if options.target:
        builder.add("target", options.target, "the continuous target")
    else:
        builder.add("label", options.label)
        add_classes(builder, table[options.label], options, table[options.label][has_scans])
        for name in find_continuous_columns(covariates)[:1]:
            comment = "or regression: remove the keys of classes, and this column from `confounds`"
            builder.suggest("target", name, comment)
    _add_covariates(builder, table[has_scans], str(options.column))
    if is_abide and {re.sub(r"_[12]$", "", site) for site in table["SITE_ID"]} <= set(TR_BY_SITE):
        builder.abide_sites = set(table["SITE_ID"][has_scans])
        builder.add("merge_sites", MERGED_SITES)
        trs = TR_BY_SITE | _build_cmu_b_trs(table, file_id_column)
        builder.add("tr", trs, "ABIDE I's, in seconds")
    elif tr_columns := match_columns(covariates, _TR):
        builder.add("tr", tr_columns[0], "the column of repetition times, in seconds")


def _add_covariates(builder: StudyBuilder, table: pd.DataFrame, target: str) -> None:
    """Add the site, group, confounds and motion of the subjects in `table`, and suggest `where`."""
    covariates = table.drop(columns=target)
    site_columns = _choose_site_column(builder, covariates)
    if site_columns:
        builder.add("site", site_columns[0])
    if family_columns := match_columns(covariates, _FAMILY):
        builder.add("group", family_columns[0], "relatives share a fold")
    used_columns = [*site_columns, *family_columns, *match_columns(covariates, _TR)]
    _add_confounds(builder, table.drop(columns=used_columns), target)
    for name in match_columns(covariates, _MOTION):
        if parse_numeric_column(table[name]).nunique() > 2:
            builder.add("motion", name, "reports how each method's edges depend on head motion")
            break
    conditions: dict[str, object] = {n: list_distinct_values(table[n])[:1] for n in site_columns}
    for name in match_columns(covariates, _AGE)[:1]:
        if len(ages := parse_numeric_column(table[name])):
            conditions[name] = {"max": math.ceil(ages.median())}
    if conditions:
        builder.suggest("where", conditions, "keep only some subjects")


def add_classes(
    builder: StudyBuilder,
    labels: Iterable[str],
    options: TargetOptions,
    scanned_labels: Iterable[str],
) -> None:
    """Add `classes`, or `positive` and `negative`.

    `labels` has the label of every subject, and `scanned_labels` of those who have scans.
    """
    counts = Counter(map(canonicalize_cell, scanned_labels))
    scan_counts = {name: counts[canonicalize_cell(name)] for name in list_distinct_values(labels)}
    descriptions = {label: f"{count:,} with scans" for label, count in scan_counts.items()}
    choices = {label: text for label, text in descriptions.items() if scan_counts[label]}
    choices = choices if len(choices) > 1 else descriptions
    classes = _find_labels(descriptions, options.classes)
    positive = _parse_class_rule(descriptions, options.positive)
    negative = _parse_class_rule(descriptions, options.negative)
    if not (classes or positive):
        candidates = {label: text for label, text in choices.items() if label not in negative}
        positive = _choose_positive_labels(builder, candidates, allow_multiclass=not negative)
        classes = [] if positive else list(choices)
    if classes:
        builder.add("classes", classes, "other labels are excluded")
        return
    builder.add("positive", unwrap_singleton(positive), "the patients")
    remaining = {label: text for label, text in descriptions.items() if label not in positive}
    if not remaining or set(positive) & set(negative) & set(descriptions):
        raise InputError(
            "`positive` and `negative` need different labels, out of "
            f"{format_truncated_list(descriptions)}."
        )
    if not negative and isinstance(positive, list) and len(remaining) > 1:
        remaining = {label: choices[label] for label in remaining if label in choices} or remaining
        controls = list(filter(_CONTROL_LABEL.fullmatch, remaining))
        negative = builder.choose_multiple(
            "Which labels mean control?",
            controls if len(controls) == 1 else remaining,
            "--negative",
        )
    if negative:
        comment = "the controls; other labels are excluded"
        builder.add("negative", unwrap_singleton(negative), comment)
    if 2 < len(choices) <= _MAX_LEVEL_COUNT:
        comment = "or multiclass classification, without `positive` and `negative`"
        builder.suggest("classes", list(choices), comment)


def add_missing_table(builder: StudyBuilder, options: TargetOptions) -> None:
    """Add placeholder keys for a participants table that the user must provide."""
    builder.add("participants", "participants.csv", f"{FILL_IN}: no table of subjects was found")
    builder.add("id", "participant_id", f"{FILL_IN}: its column of IDs")
    if options.target:
        builder.add("target", options.target, "the continuous target")
        return
    builder.add("label", options.label or "diagnosis", f"{FILL_IN}: its column of labels")
    if options.classes:
        builder.add("classes", options.classes)
        return
    positive = unwrap_singleton(_parse_class_rule(None, options.positive) or ["patient"])
    builder.add("positive", positive, f"{FILL_IN}: the label of the patients")
    if negative := _parse_class_rule(None, options.negative):
        builder.add("negative", unwrap_singleton(negative), "the controls")


def _preview_values(cells: Iterable[str]) -> str:
    return format_truncated_list(list_distinct_values(cells), 4)


def _choose_positive_labels(
    builder: StudyBuilder, choices: Mapping[str, str], allow_multiclass: bool
) -> list[str]:
    """Prompt for the patients' labels. An empty list selects multiclass classification."""
    if len(choices) > _MAX_LEVEL_COUNT and None not in map(parse_number, choices):
        raise InputError(
            "the label column contains scores. Give a cutoff, as in `--positive '>=20'`, or use "
            "`--target` for regression."
        )
    if len(choices) <= 2:
        return [builder.choose("Which label means patient?", choices, "--positive")]
    # ALL is also a diagnosis.
    all_choice = "all classes" if _ALL_CLASSES in map(canonicalize_cell, choices) else _ALL_CLASSES
    if allow_multiclass and len(choices) <= MAX_CLASSES:
        choices = {**choices, all_choice: "multiclass classification"}
    option = "--positive or --classes"
    labels = builder.choose_multiple("Which labels mean patient?", choices, option)
    return [] if all_choice in labels else labels


def _split_labels(text: str | None) -> list[str]:
    return [label.strip() for label in (text or "").split(",") if label.strip()]


def _parse_class_rule(valid_labels: Iterable[str] | None, text: str | None) -> _ClassRule:
    """Parse labels or a cutoff. A valid label may itself contain a comma or start with `>`."""
    if text and canonicalize_cell(text) in map(canonicalize_cell, valid_labels or ()):
        return _find_labels(valid_labels or (), [text])
    if cutoff := _CUTOFF.fullmatch((text or "").strip()):
        return {_BOUND_KEYS[cutoff[1]]: float(cutoff[2])}
    labels = _split_labels(text)
    return labels if valid_labels is None else _find_labels(valid_labels, labels)


def _find_labels(valid_labels: Iterable[str], requested_labels: Iterable[str]) -> list[str]:
    """Return the distinct `valid_labels` that have the canonical forms of `requested_labels`."""
    labels_by_key = {canonicalize_cell(label): label for label in valid_labels}
    labels = []
    for label in requested_labels:
        if (key := canonicalize_cell(label)) not in labels_by_key:
            available = format_truncated_list(labels_by_key.values(), 25)
            raise InputError(f"no subject has the label {label!r}. The labels are {available}.")
        labels.append(labels_by_key[key])
    return list(dict.fromkeys(labels))


def _choose_site_column(builder: StudyBuilder, table: pd.DataFrame) -> list[str]:
    """Return a list of at most one column. Prompt unless the column names are unambiguous."""
    names = match_columns(table, SITE)
    # `site_id` and `site_name` usually partition the subjects in the same way.
    if len({tuple(pd.factorize(table[name])[0]) for name in names}) == 1:
        return names[:1]
    possible_names = match_columns(table, _POSSIBLE_SITE)
    names = names or [name for name in possible_names if len(list_distinct_values(table[name])) > 1]
    choices = {name: _preview_values(table[name]) for name in names} | {NONE_CHOICE: ""}
    name = builder.choose("Which column is the site of the scan?", choices)
    return [name] if name in names else []


def _build_cmu_b_trs(table: pd.DataFrame, file_id_column: str | None) -> dict[str, float]:
    """Build the `tr` patterns for CMU_b: one for FILE_ID, or one per subject for another column."""
    if file_id_column is None or "FILE_ID" not in table.columns:
        return {}
    if file_id_column == "FILE_ID":
        return {f"{CMU_B_PREFIX}*": CMU_B_TR}
    subject_ids = table[file_id_column][table["FILE_ID"].str.startswith(CMU_B_PREFIX)]
    return {f"*{subject_id}": CMU_B_TR for subject_id in subject_ids}


def _add_confounds(builder: StudyBuilder, table: pd.DataFrame, target: str) -> None:
    """Add the confounds that have standard names, and suggest the other columns in comments.

    Columns that are mostly missing in one class, such as symptom scores, would leak the class.
    """
    table, _ = decode_table(ParticipantsSpec(confounds=tuple(table.columns)), table, None)
    table = table[table[target] != ""]
    strata = _compute_strata(table[target])
    ineligible = {target, *match_columns(table, f"{ID}|{DIAGNOSIS}|unnamed.*")}
    coverage = {name: (table[name] != "").groupby(strata).mean().min() for name in table.columns}
    candidates = {
        name: values
        for name in table.columns
        if name not in ineligible and coverage[name] >= 0.5
        if (values := _parse_confound_values(table, name)) is not None
    }
    confounds, well_covered = [], {name for name in candidates if coverage[name] >= 0.75}
    for pattern in CONFOUNDS:
        if target not in (names := match_columns(table, pattern)):
            confounds += [name for name in names if name in well_covered][:1]
    if confounds:
        builder.add("confounds", confounds, "`fcbench check` shows how they differ")
    if categories := [
        name
        for name in match_columns(table, "|".join(_CATEGORICAL))
        if name in confounds and is_numeric_column(table[name])
        if 2 < candidates[name].nunique() <= 8
    ]:
        builder.add("categories", categories, "their numbers are category codes")

    p_values = {
        name: _compute_p_value(values, strata)
        for name, values in candidates.items()
        if name not in confounds
    }
    associated = sorted((n for n in p_values if p_values[n] < 0.05), key=p_values.__getitem__)
    others = [name for name in p_values if name not in associated]
    for text, names in (
        (f"These columns differ with {target}, and may be confounds too", associated),
        ("Other columns that you could list as confounds", others),
    ):
        if names:
            builder.add_comment(f"{text}: {format_truncated_list(names, _MAX_SUGGESTED_COUNT)}.")


def _compute_strata(target: pd.Series) -> np.ndarray:
    """Return each subject's class, or tertile of a continuous target."""
    if target.nunique() > _MAX_LEVEL_COUNT and is_numeric_column(target):
        ranks = pd.to_numeric(target.map(canonicalize_cell), errors="coerce").rank(pct=True)
        return np.asarray(np.ceil(3 * ranks.fillna(0)))
    return np.asarray(pd.factorize(target.map(canonicalize_cell))[0])


def _parse_confound_values(table: pd.DataFrame, name: str) -> pd.Series | None:
    """Parse numbers or a few levels. Return None for a constant, an index or other text."""
    try:
        cells = get_column(table, name, "confounds")
        if is_numeric_column(cells):
            values = parse_measurements(cells)
        else:
            values = cells.map(canonicalize_cell).where(cells != "")
    except InputError:
        return None
    if values.nunique() <= _MAX_LEVEL_COUNT:
        return values if values.nunique() > 1 else None
    is_measurement = pd.api.types.is_numeric_dtype(values) and values.diff().eq(1).mean() < 0.5
    return values if is_measurement else None


def _compute_p_value(values: pd.Series, strata: np.ndarray) -> float:
    """Test for an association: Kruskal-Wallis for numbers, chi-square for categories."""
    values, strata = values.dropna(), strata[values.notna()]
    if len(set(strata)) < 2:
        return 1.0
    with warnings.catch_warnings(action="ignore"):
        if pd.api.types.is_numeric_dtype(values):
            return float(stats.kruskal(*(group for _, group in values.groupby(strata))).pvalue)
        return float(stats.chi2_contingency(pd.crosstab(strata, values.to_numpy())).pvalue)
