"""Cross-dataset validation, on a training and a test cohort merged into one with a single split."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations, zip_longest

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from fcbench.cohorts.cohort import Cohort, Finding, Quality
from fcbench.cohorts.participants.codes import is_binary_code
from fcbench.cohorts.participants.ids import compute_group_codes
from fcbench.cohorts.screening.rescans import find_repeated_scans
from fcbench.errors import InputError, prefix_errors
from fcbench.formatting import (
    format_outcome_name,
    format_transfer_name,
    format_truncated_list,
    suggest_closest_name,
)
from fcbench.readers.tables import canonicalize_cell, find_column, unify_variants
from fcbench.splits.folds import CrossValidation, Fold
from fcbench_services.domain.arrays import IntArray

# Distinguishes the training cohort's IDs, which can also occur in the test cohort.
TRAINING_ID_PREFIX = "training:"


def build_transfer_cohorts(cohorts: Sequence[Cohort], cv: CrossValidation) -> list[Cohort]:
    """Return a merged cohort for each ordered pair that `cv.train` and `cv.test` select."""
    names = dict.fromkeys(cohort.dataset_name for cohort in cohorts)
    for key, name in {"train": cv.train, "test": cv.test}.items():
        if name and name not in names:
            raise InputError(
                f"cv.{key}: unknown dataset {name!r}. {suggest_closest_name(name, names)}"
            )
    if len(names) < 2:
        raise InputError("cv.scheme: cross-dataset needs two datasets; add one.")
    by_dataset = {name: [c for c in cohorts if c.dataset_name == name] for name in names}
    return [
        merged
        for train, test in permutations(names, 2)
        if cv.train in (None, train) and cv.test in (None, test)
        for merged in _merge_datasets(by_dataset[train], by_dataset[test], cv.shared_ids)
    ]


def _merge_datasets(
    train: Sequence[Cohort], test: Sequence[Cohort], shared_ids: bool
) -> list[Cohort]:
    """Merge two datasets' cohorts. With several outcomes, those of the same name are paired."""
    name = format_transfer_name(train[0].dataset_name, test[0].dataset_name)
    if len(train) == len(test) == 1:
        return [_merge_cohorts(name, train[0], test[0], shared_ids)]
    pairs = [
        (a, b) for b in test for a in train if find_column([a.task.target_name], b.task.target_name)
    ]
    if not pairs:
        targets = (format_truncated_list(c.task.target_name for c in d) for d in (train, test))
        raise InputError(
            f"{name}: both need an outcome of the same name in `target`; got "
            f"{', and '.join(targets)}. `rename` gives a column another name."
        )
    return [
        replace(
            _merge_cohorts(format_outcome_name(name, b.task.target_name), a, b, shared_ids),
            outcome_of=name,
        )
        for a, b in pairs
    ]


def build_transfer_fold(merged: Cohort) -> Fold:
    is_train = np.array([name.startswith(TRAINING_ID_PREFIX) for name in merged.ids])
    if merged.task.describe_missing_targets(merged.target[is_train]) or is_train.all():
        raise InputError(
            "too few subjects are left to train and test on. Use cohorts with different subjects."
        )
    return Fold(0, 0, np.flatnonzero(is_train), np.flatnonzero(~is_train))


def _drop_unshared_denoising(cohort: Cohort, other: Cohort) -> Cohort:
    keys = cohort.atlases.keys() | other.scans.keys()
    return replace(cohort, scans={k: scans for k, scans in cohort.scans.items() if k in keys})


def _merge_cohorts(name: str, train: Cohort, test: Cohort, shared_ids: bool) -> Cohort:
    if train.task.target_description.casefold() != test.task.target_description.casefold():
        raise InputError(
            f"{name}: both must have the same kind of target, but {train.name} has "
            f"{train.task.target_description}, and {test.name} has {test.task.target_description}. "
            "Give both `positive`, both `target`, or the same `classes` in the same order."
        )
    if bool(train.change) != bool(test.change):
        raise InputError(f"{name}: `session` must be a change in both datasets, or in neither.")
    with prefix_errors(name):
        train, test = _drop_unshared_denoising(train, test), _drop_unshared_denoising(test, train)
        train = _align_confounds(train, test)
        _require_same_regions(train, test)
        train, test = map(_prefix_findings, (train, test))
        train = _exclude_test_subjects(train, test, shared_ids)
        confounds = {key: _join_confound(key, train, test) for key in test.confounds}
        test = test.with_findings(*_find_range_mismatches(train, test))
    sites = [site or cohort.dataset_name for cohort in (train, test) for site in cohort.sites]
    motions = [np.full(len(c), np.nan) if c.motion is None else c.motion for c in (train, test)]
    summary = f"It trains on {len(train)} of {train.name}, and tests on {len(test)} of {test.name}."
    return replace(
        test,
        name=name,
        ids=(*(TRAINING_ID_PREFIX + subject_id for subject_id in train.ids), *test.ids),
        scans={
            atlas: replace(
                scans,
                subjects=(*train.scans[atlas].subjects, *scans.subjects),
                preparations=train.scans[atlas].preparations + scans.preparations,
            )
            for atlas, scans in test.scans.items()
        },
        target=np.concatenate([train.target, test.target]),
        motion=None if train.motion is None and test.motion is None else np.concatenate(motions),
        sites=tuple(sites),
        groups=np.concatenate([train.groups + test.groups.max() + 1, test.groups]),
        identities=(*train.identities, *test.identities),
        confounds=pd.DataFrame(confounds, index=range(len(sites))),
        quality=Quality(
            pd.concat([train.quality.measures, test.quality.measures], ignore_index=True)
        ),
        excluded=(
            *(replace(e, id=TRAINING_ID_PREFIX + e.id) for e in train.excluded),
            *test.excluded,
        ),
        notes=tuple(dict.fromkeys([summary, *train.notes, *test.notes])),
        findings=(*train.findings, *test.findings),
    )


def _align_confounds(train: Cohort, test: Cohort) -> Cohort:
    """Return `train` with its confounds in the order and letter case of `test`'s."""
    train_names, test_names = (
        {str(name).casefold(): name for name in c.confounds} for c in (train, test)
    )
    if train_names.keys() != test_names.keys():
        raise InputError(
            "both need the same `confounds`; got "
            f"{format_truncated_list(train.confounds) or 'none'}, and "
            f"{format_truncated_list(test.confounds) or 'none'}. `rename` gives a column another "
            "name."
        )
    columns = {name: train.confounds[train_names[folded]] for folded, name in test_names.items()}
    return replace(train, confounds=pd.DataFrame(columns, index=train.confounds.index))


def _require_same_regions(train: Cohort, test: Cohort) -> None:
    if train.scans.keys() != test.scans.keys():
        train_atlases, test_atlases = (
            format_truncated_list(filter(None, c.atlases)) or "none" for c in (train, test)
        )
        raise InputError(f"both need the same `atlases`; got {train_atlases}, and {test_atlases}.")
    for atlas in train.scans:
        scans = [cohort.scans[atlas] for cohort in (train, test)]
        shapes = [
            f"{'directed ' * s.subjects[0].directed}{s.kind} of {len(s.regions.names)} regions"
            for s in scans
        ]
        if shapes[0] != shapes[1]:
            raise InputError(
                "both need the same kind of data and number of regions; "
                f"got {shapes[0]}, and {shapes[1]}."
            )
        if scans[0].regions.names != scans[1].regions.names:
            raise InputError("their regions' names differ. Give both the same `atlas`.")


def _prefix_findings(cohort: Cohort) -> Cohort:
    """Prefix each finding's text with the dataset's name."""
    texts = {finding.text for finding in cohort.findings}
    notes = tuple(note for note in cohort.notes if note not in texts)
    return replace(cohort, notes=notes, findings=()).with_findings(
        *(f.model_copy(update={"text": f"In {cohort.name}: {f.text}"}) for f in cohort.findings)
    )


def _exclude_test_subjects(train: Cohort, test: Cohort, shared_ids: bool) -> Cohort:
    """Exclude from `train` every subject that would share a group with a subject of `test`."""
    keys = [
        [(side, code), *(identity if shared_ids else ())]
        for side, cohort in enumerate((train, test))
        for code, identity in zip_longest(cohort.groups, cohort.identities, fillvalue=())
    ]
    batches = [(side, site) for side, cohort in enumerate((train, test)) for site in cohort.sites]
    groups = compute_group_codes([key[:1] for key in keys])
    pairs = [
        (pair.first, pair.second)
        for atlas, scans in train.atlases.items()
        for pair in find_repeated_scans(
            (*scans.subjects, *test.scans[atlas].subjects), batches, groups
        )
    ]

    def find_linked_rows(codes: IntArray) -> list[int]:
        return list(np.flatnonzero(np.isin(codes[: len(train)], codes[len(train) :])))

    rows = find_linked_rows(compute_group_codes(keys, pairs))
    if not rows:
        return train
    matched_by_id_count = len(find_linked_rows(compute_group_codes(keys)))
    link_counts = {
        "by ID or group": matched_by_id_count,
        "by a duplicate or a rescan": len(rows) - matched_by_id_count,
    }
    overlap = (
        f"{len(rows)} of the {len(train)} subjects of {train.name} are also in {test.name} "
        f"({', '.join(f'{count} {link}' for link, count in link_counts.items() if count)})"
    )
    hint = " If they only share an ID or a group's name, add `shared_ids: false` under `cv`."
    train = train.exclude_subjects(dict.fromkeys(rows, f"is also in {test.name}"))
    if train.task.describe_missing_targets(train.target):
        raise InputError(
            f"{overlap}, which leaves too few to train on. Use cohorts with different subjects."
            + hint * bool(matched_by_id_count)
        )
    text = f"{overlap}, and were excluded from training.{hint * bool(matched_by_id_count)}"
    return train.with_findings(Finding(kind="overlap", text=text))


def _find_range_mismatches(train: Cohort, test: Cohort) -> Iterator[Finding]:
    """Report each measure whose median in one dataset is outside its range in the other."""
    columns = (
        [*c.confounds.items(), *c.task.get_continuous_variables(c.target).items()]
        for c in (train, test)
    )
    for (name, train_values), (_, test_values) in zip(*columns, strict=True):
        first, second = pd.Series(train_values).dropna(), pd.Series(test_values).dropna()
        is_measure = all(is_numeric_dtype(v) and v.nunique() > 2 for v in (first, second))
        if is_measure and any(
            not a.min() <= b.median() <= a.max() for a, b in permutations((first, second))
        ):
            text = (
                f"{name} ranges from {first.min():g} to {first.max():g} in {train.name}, but from "
                f"{second.min():g} to {second.max():g} in {test.name}. If the units differ, "
                "convert them. Otherwise the model extrapolates."
            )
            yield Finding(kind="range-mismatch", text=text, in_verdict=True)


def _join_confound(name: Hashable, train: Cohort, test: Cohort) -> pd.Series:
    """Concatenate confound `name` of both datasets, which must code it identically."""
    columns = [cohort.confounds[name] for cohort in (train, test)]
    observed = [column.dropna() for column in columns]
    numeric_flags = {is_numeric_dtype(column) for column in observed if len(column)}
    levels = [{canonicalize_cell(str(value)) for value in column.unique()} for column in observed]
    if False not in numeric_flags:
        # Continuous variables need not share any value.
        differs = all(map(is_binary_code, observed)) and levels[0] != levels[1]
    else:
        differs = len(numeric_flags) > 1 or (all(levels) and levels[0].isdisjoint(levels[1]))
    if differs:
        train_levels, test_levels = (
            format_truncated_list(
                (f"{v:g}" if isinstance(v, float) else v for v in sorted(column.unique())), 4
            )
            for column in observed
        )
        raise InputError(
            f"`confounds`: {name} contains {train_levels} in {train.name}, but {test_levels} in "
            f"{test.name}. Code it the same way in both, with `recode` and `categories`, or remove "
            "it from `confounds`."
        )
    joined = pd.concat(columns, ignore_index=True)
    if False not in numeric_flags:
        return joined
    return pd.Series(unify_variants(joined.fillna("")), dtype="str").replace("", np.nan)
