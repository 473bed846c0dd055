"""`compare`: the change in each configuration between two runs, as a regression gate."""

import json
import math
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fcbench.errors import InputError
from fcbench.results.comparison_text import format_markdown, format_verdict
from fcbench.results.directory import is_unfinished, read_results
from fcbench.results.files import FileSet, Notify, read_checksums, to_csv
from fcbench.results.manifest import ConfigurationRecord
from fcbench.results.results import Results, Row
from fcbench.statistics.comparisons import DIFFERENCE_COLUMNS
from fcbench.statistics.influences import build_influence_table, estimate_differences
from fcbench.statistics.ranking import Ranking
from fcbench.statistics.samples import KEY_COLUMNS, ConfigurationKey, Sample, read_samples
from fcbench.tasks.task import Pairing

DEFAULT_MARGIN = 0.02
MIN_COMMON_FRACTION = 0.5
"""Of the baseline's subjects. With fewer in common, the two runs are of different cohorts."""
CSV_FILE, MARKDOWN_FILE = "comparison.csv", "comparison.md"
CHECKSUMS_FILE = ".comparison-files.json"
COLUMNS = [
    *(*KEY_COLUMNS, "configuration", "outcome", "regression", "metric", "n"),
    *("baseline", "candidate", *DIFFERENCE_COLUMNS),
    *("baseline_seconds", "candidate_seconds", "seconds_ratio"),
    *("same_data", "same_folds", "baseline_params", "reason"),
]
_PAIRING_BY_SCHEME: dict[str, Pairing] = {"leave-site-out": "site", "leave-one-out": "pooled"}

RowsByKey = Mapping[ConfigurationKey, Row]


class Change(StrEnum):
    """The outcome for one configuration, in the order of the table. The first five fail."""

    WORSE = "worse"
    FAILED = "failed"
    SKIPPED = "became skipped"
    VANISHED = "vanished"
    INCOMPARABLE = "incomparable"
    BETTER = "better"
    WITHIN_MARGIN = "within margin"
    ADDED = "added"
    UNCHANGED = "unchanged"
    UNSCORED = "not scored"


REGRESSIONS = tuple(Change)[:5]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The return value of `compare`.

    Attributes
    ----------
    table : DataFrame
        The rows of `comparison.csv`, one per configuration, with the regressions first.
    notes : dict
        By dataset, whether its data and folds are the same in both runs, in words.
    margin : float
        The largest decrease in the ranking metric that passes.
    """

    table: pd.DataFrame
    notes: Mapping[str, str]
    margin: float

    @property
    def passed(self) -> bool:
        """Whether at least one configuration was compared, and none is a regression."""
        return bool(self.table["difference"].notna().any() and not self.table["regression"].any())

    @property
    def verdict(self) -> str:
        """The result in words, with the count of each outcome."""
        return format_verdict(self.table, self.margin, self.passed)

    def to_markdown(self) -> str:
        """Return the text of `comparison.md`, which is short enough for a pull request."""
        return format_markdown(self.table, self.notes, self.verdict)

    def save(self, out: str | os.PathLike[str], notify: Notify = warnings.warn) -> None:
        """Write `comparison.csv` and `comparison.md` in the directory `out`."""
        checksums_path = Path(out, CHECKSUMS_FILE)
        try:
            with FileSet(checksums_path, read_checksums(checksums_path), notify) as files:
                files.add(CSV_FILE, to_csv(self.table))
                files.add(MARKDOWN_FILE, self.to_markdown().encode())
                files.commit()
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{out}: {error.strerror}. Choose another `--out`.") from None

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}>"

    def __bool__(self) -> bool:
        return self.passed  # So that `assert fcbench.compare(...)` can fail.


def compare(
    baseline: Results | str | os.PathLike[str],
    candidate: Results | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    margin: float = DEFAULT_MARGIN,
) -> Comparison:
    """Compare each configuration of two runs on its ranking metric. Neither run is changed.

    Parameters
    ----------
    baseline, candidate : path or Results
        The result directories before and after a change, from this release or an earlier one.
    out : path, optional
        The directory to write `comparison.csv` and `comparison.md` in.
    margin : float
        The largest decrease in the AUC, or in r, that is not a regression.

    Returns
    -------
    Comparison
        Check its `passed`, since a regression raises no error.

    Raises
    ------
    InputError
        If a directory has no results, or the candidate's last run did not finish.
    """
    if not 0 <= margin < 1:
        raise InputError(f"`margin` must be at least 0 and below 1, such as 0.02; got {margin:g}.")
    if not isinstance(candidate, Results) and is_unfinished(Path(candidate)):
        raise InputError(
            f"{candidate}: its last run has not finished, so any results in it are from an earlier "
            "one. Wait for the run, or resume it with `fcbench run`."
        )
    before, after = _Run(baseline), _Run(candidate)
    rows: list[Row] = []
    notes = {}
    for dataset in after.manifest.tasks | before.manifest.tasks:
        alignment = _align_dataset(before, after, dataset)
        notes[dataset] = alignment.note
        rows += _compare_dataset(before, after, dataset, alignment, margin)
    order = {change.value: index for index, change in enumerate(Change)}
    table = pd.DataFrame(rows, columns=COLUMNS).astype(
        {"n": "Int64", "same_data": "boolean", "same_folds": "boolean", "difference": float}
    )
    table = table.iloc[np.lexsort((table["difference"], table["outcome"].map(order)))]
    comparison = Comparison(table.reset_index(drop=True), notes, margin)
    if out is not None:
        comparison.save(out)
    return comparison


class _Run:
    """One side of a comparison. Its predictions are read only if no stored terms can be paired."""

    def __init__(self, source: Results | str | os.PathLike[str]) -> None:
        self._source = source
        results = self._read_tables("summary", "influences")
        self.manifest = results.manifest
        columns = [*KEY_COLUMNS, "status", "reason", "seconds", *self.manifest.ranking_metrics]
        self.summary = _index_rows(results.summary[columns])
        self.records: dict[str, list[ConfigurationRecord]] = defaultdict(list)
        for record in self.manifest.configurations:
            self.records[record.dataset].append(record)
        self._influences = _index_rows(results["influences"])

    def _read_tables(self, *names: str) -> Results:
        source = self._source
        return source if isinstance(source, Results) else read_results(Path(source), names)

    def get_summary_row(self, record: ConfigurationRecord) -> Row:
        """Return the row of `record`, with its ranking metric as `value`."""
        row = self.summary.get(record.row_key)
        if row is None:
            return {"status": "failed", "reason": "it has no result", "value": math.nan}
        return row | {"value": row[self.manifest.tasks[record.dataset].ranking_metric]}

    def get_stored_influences(self, dataset: str) -> RowsByKey:
        """Return the stored terms if every scored configuration has them, and otherwise none."""
        records = self.records[dataset]
        keys = [r.row_key for r in records if pd.notna(self.get_summary_row(r)["value"])]
        is_complete = all(key in self._influences for key in keys)
        return {key: self._influences[key] for key in keys if is_complete}

    @cached_property
    def samples(self) -> Mapping[str, list[Sample]]:
        """By dataset."""
        results, samples = self._read_tables("predictions", "subjects"), defaultdict(list)
        for sample in read_samples(results.predictions, results["subjects"], self.manifest.tasks):
            samples[sample.key.dataset].append(sample)
        return samples

    def get_pairing(self, dataset: str) -> Pairing:
        """Return the recorded pairing; for formats 1 and 2, the one that this release would use."""
        default = _PAIRING_BY_SCHEME.get(self.manifest.protocol.scheme, "fold")
        return self.manifest.tasks[dataset].pairing or default

    def compute_influences(self, dataset: str, subjects: pd.DataFrame) -> RowsByKey:
        """Compute the terms on only these `subjects`, and with their groups."""
        task = replace(self.manifest.tasks[dataset], pairing=self.get_pairing(dataset))
        is_common = self.samples[dataset][0].subjects.index.isin(subjects.index)
        samples = [
            replace(sample.select_subjects(is_common), task=task, subjects=subjects)
            for sample in self.samples[dataset]
        ]
        ranking = Ranking.from_samples(samples, self.manifest.protocol)
        return _index_rows(build_influence_table(ranking, samples[0])) if ranking else {}


def _index_rows(table: pd.DataFrame) -> RowsByKey:
    # `to_dict` is several times slower on Arrow's strings.
    columns = {name: column.tolist() for name, column in table.items()}
    keys = map(ConfigurationKey, *(columns[name] for name in KEY_COLUMNS), strict=True)
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return dict(zip(keys, rows, strict=True))


@dataclass(frozen=True)
class _Alignment:
    """Both runs' influence terms on a dataset's common subjects. `note` says why if it has none."""

    note: str
    before: RowsByKey = field(default_factory=dict)
    after: RowsByKey = field(default_factory=dict)
    same_data: bool | None = None
    same_folds: bool | None = None


def _align_dataset(before: _Run, after: _Run, dataset: str) -> _Alignment:
    runs = before, after
    for name, run in (("candidate", before), ("baseline", after)):
        if dataset not in run.manifest.tasks:
            return _Alignment(f"Only the {name} has this dataset.")
    old_task, new_task = (run.manifest.tasks[dataset] for run in runs)
    if old_task.target_type != new_task.target_type:
        return _Alignment(
            f"The target is {old_task.target_description} in the baseline, and "
            f"{new_task.target_description} in the candidate.",
            same_data=False,
        )
    same_data: bool | None = len({run.manifest.get_dataset(dataset).digest for run in runs}) == 1
    if (before.manifest.format == 1) != (after.manifest.format == 1):
        same_data = same_data or None  # Format 1 hashes the data differently.
    if (before.get_pairing(dataset) == "site") != (after.get_pairing(dataset) == "site"):
        note = "Only one run holds out sites, so their metrics measure different things."
        return _Alignment(note, same_data=same_data, same_folds=False)

    old, new = (run.get_stored_influences(dataset) for run in runs)
    subject_note, same_subjects = "", True
    if not (old and new and _have_equal_digests(old, new, "subject_digest")):
        if not (before.samples[dataset] and after.samples[dataset]):
            return _Alignment("One run has no scores on this dataset.", same_data=same_data)
        first, second = (run.samples[dataset][0] for run in runs)
        try:
            subjects = _find_common_subjects(first, second)
        except InputError as error:
            return _Alignment(str(error), same_data=same_data)
        old, new = (run.compute_influences(dataset, subjects) for run in runs)
        same_subjects = len(first.subjects) == len(second.subjects) == len(subjects)
        subject_note = (
            f" The baseline has {len(first.subjects):,} subjects and the candidate "
            f"{len(second.subjects):,}; both are scored on the {len(subjects):,} in common."
        ) * (not same_subjects)
        if not (old and new):
            return _Alignment("The metric is undefined in one run.", same_data=same_data)
    same_folds = same_subjects and _have_equal_digests(old, new, "fold_digest")
    same_data = same_subjects and same_data
    words = {True: "the same", False: "different", None: "not known to be the same"}
    note = f"The data are {words[same_data]}, and the folds are {words[same_folds]}.{subject_note}"
    return _Alignment(note, old, new, same_data, same_folds)


def _have_equal_digests(first: RowsByKey, second: RowsByKey, column: str) -> bool:
    return len({row[column] for rows in (first, second) for row in rows.values()}) == 1


def _find_common_subjects(before: Sample, after: Sample) -> pd.DataFrame:
    """Return the common subjects, in the coarser grouping. Raise `InputError` if none can pair."""
    first = before.select_subjects(before.subjects.index.isin(after.subjects.index))
    second = after.select_subjects(after.subjects.index.isin(before.subjects.index))
    count = len(first.subjects)
    if count < MIN_COMMON_FRACTION * len(before.subjects):
        raise InputError(
            f"The candidate has only {count:,} of the baseline's {len(before.subjects):,} "
            "subjects, matched by ID."
        )
    if changed_count := np.count_nonzero(~np.isclose(first.target[0], second.target[0], atol=0)):
        raise InputError(
            f"The {before.task.target_column} differs for {changed_count:,} of {count:,} subjects."
        )
    return min(first.subjects, second.subjects, key=lambda subjects: subjects["group"].nunique())


def _pair_records(
    before: Sequence[ConfigurationRecord], after: Sequence[ConfigurationRecord]
) -> Iterator[tuple[ConfigurationRecord | None, ConfigurationRecord | None]]:
    """Pair by method and `params`, or else by method and swept values, which `set` leaves equal."""

    def get_name(record: ConfigurationRecord) -> str:
        values = json.loads(record.params)
        return repr((record.method, [(k, v) for k, v in values.items() if k in record.swept]))

    unmatched = {record.row_key: record for record in before}
    matches = [unmatched.pop(record.row_key, None) for record in after]
    counts = Counter(map(get_name, before)) | Counter(map(get_name, after)) if unmatched else {}
    keys_by_name = {name: key for key, r in unmatched.items() if counts[name := get_name(r)] == 1}
    for match, record in zip(matches, after, strict=True):
        if match is None and (key := keys_by_name.get(get_name(record))):
            match = unmatched.pop(key)
        yield match, record
    yield from ((record, None) for record in unmatched.values())


def _compare_dataset(
    before: _Run, after: _Run, dataset: str, alignment: _Alignment, margin: float
) -> list[Row]:
    task = (before.manifest.tasks | after.manifest.tasks)[dataset]
    rows, compared = [], []
    for old_record, new_record in _pair_records(before.records[dataset], after.records[dataset]):
        record = new_record or old_record
        assert record
        old = before.get_summary_row(old_record) if old_record else {}
        new = after.get_summary_row(new_record) if new_record else {}
        old_seconds, new_seconds = old.get("seconds", math.nan), new.get("seconds", math.nan)
        row = {
            **record.row_key._asdict(),
            "configuration": record.label,
            "outcome": _classify_statuses(old, new),
            "metric": task.ranking_metric,
            "baseline": old.get("value", math.nan),
            "candidate": new.get("value", math.nan),
            "baseline_seconds": old_seconds,
            "candidate_seconds": new_seconds,
            "seconds_ratio": new_seconds / old_seconds if old_seconds else math.nan,
            "same_data": alignment.same_data,
            "same_folds": alignment.same_folds,
            "baseline_params": old_record and old_record.params,
            "reason": new.get("reason", ""),
            "has_same_key": old_record and new_record and old_record.key == new_record.key,
        }
        old_terms = old_record and alignment.before.get(old_record.row_key)
        new_terms = new_record and alignment.after.get(new_record.row_key)
        if old_terms and new_terms and pd.notna(row["baseline"]):
            compared.append((row, (new_terms, old_terms)))
        elif row["outcome"] is Change.INCOMPARABLE:
            row["reason"] = "The metric is undefined." if alignment.after else alignment.note
        rows.append(row)

    intervals = estimate_differences((pair for _, pair in compared), task.chance).tolist()
    for (row, (new, old)), interval in zip(compared, intervals, strict=True):
        row |= {"n": new["n"], "baseline": old["value"], "candidate": new["value"]}
        if row["outcome"] is Change.INCOMPARABLE:  # A failure in a later analysis stays one.
            row["outcome"] = _classify_difference(old, new, margin)
        # Equal results of the same computation have no sampling error in their difference.
        is_exact = row["outcome"] is Change.UNCHANGED and row["has_same_key"]
        row |= zip(DIFFERENCE_COLUMNS, [0.0] * 3 if is_exact else interval, strict=True)
    return [
        row | {"outcome": row["outcome"].value, "regression": row["outcome"] in REGRESSIONS}
        for row in rows
    ]


def _classify_statuses(old: Row, new: Row) -> Change:
    """Classify two summary rows. Two runs' scores are incomparable until their terms are paired."""
    if not new:
        return Change.VANISHED
    if new["status"] == "failed":
        return Change.FAILED
    if new["status"] == "skipped":
        return Change.UNSCORED if old.get("status", "skipped") == "skipped" else Change.SKIPPED
    if pd.notna(old.get("value")):
        return Change.INCOMPARABLE
    return Change.ADDED if pd.notna(new["value"]) else Change.UNSCORED


def _classify_difference(old: Row, new: Row, margin: float) -> Change:
    # Rounding makes a decrease of exactly the margin pass.
    difference = round(new["value"] - old["value"], 12)
    if abs(difference) > margin:
        return Change.BETTER if difference > 0 else Change.WORSE
    if difference == 0 and np.abs(old["subject_terms"] - new["subject_terms"]).max() < 1e-9:
        return Change.UNCHANGED
    return Change.WITHIN_MARGIN
