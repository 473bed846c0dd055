"""Running the cohort-level checks, and those on columns and positive definiteness."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fcbench.cohorts.cohort import Cohort, Finding, ScanSet
from fcbench.cohorts.participants.ids import compute_group_codes
from fcbench.cohorts.scans.loading import RunKey, StoredScan
from fcbench.cohorts.screening.rescans import ScanPair, compute_directions, find_repeated_scans
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.readers.scan import Scan
from fcbench.tasks.task import Target
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.people import Kind, Person
from fcbench_services.domain.stages import StageSpec

MAX_NAMED_PAIRS = 3
UNDETECTED_RESCANS = Finding(
    kind="undetected-rescans",
    text="Many scans seem to be rescans of one subject, and the data identify only some of them. "
    "The others inflate every score, unless `group` names each scan's subject.",
    in_verdict=True,
)

_DEFAULT_SHRINKAGE = 0.1
# An eigenvalue below this fraction of the trace is rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-12
_SHRINKAGE_ESTIMATORS = ("ledoit-wolf", "partial", "smoothed-covariance")

# A counter decreases only when it restarts. A signal falls about as often as it rises.
_RISES_PER_FALL = 19
# More monotonic columns than this are data, such as regions sorted by their mean.
_MAX_COUNTER_COUNT = 5

_RAW_HINT = " If the values are not correlations, add `values: raw`."
_SUBJECTS_PER_STRATUM = 16
_MIN_FRAME_COUNT = 60
# Two columns with a higher correlation are duplicates.
_DUPLICATE_CORRELATION = 0.99


def screen_cohort[T: Target | None](cohort: Cohort[T]) -> Cohort[T]:
    """Return the cohort with its scans' findings, and with each subject's scans in one group."""
    if (target := cohort.target) is None:  # An unlabelled cohort is never split.
        _reject_duplicate_columns(cohort.first_scans, np.zeros(len(cohort), np.int64))
        return _check_definiteness(cohort)
    _reject_duplicate_columns(cohort.first_scans, cohort.task.compute_strata(target))
    return _check_definiteness(_group_repeated_scans(cohort, target))


def _group_repeated_scans[T: Target | None](cohort: Cohort[T], target: Target) -> Cohort[T]:
    pairs = find_repeated_scans(cohort.subjects, cohort.sites, cohort.groups)
    if not pairs:
        return cohort
    groups = compute_group_codes([[code] for code in cohort.groups], [pair[:2] for pair in pairs])
    text = _describe_pairs(pairs, cohort.ids, target, cohort.task.target_column)
    findings = [Finding(kind="copies", text=text)]
    if any(pair.evidence == "weak" for pair in pairs):
        findings.append(UNDETECTED_RESCANS)
    return replace(cohort, groups=groups).with_findings(*findings)


def _describe_pairs(
    pairs: Sequence[ScanPair], ids: Sequence[str], target: Target, target_name: str
) -> str:
    def has_conflict(pair: ScanPair) -> bool:
        return bool(target[pair.first] != target[pair.second])

    conflict = f"different {target_name}s"
    pairs = sorted(
        pairs, key=lambda pair: (pair.evidence == "identical", has_conflict(pair)), reverse=True
    )
    sentences = [
        f"{ids[pair.first]} and {ids[pair.second]} have "
        f"{'identical' if pair.evidence == 'identical' else 'unusually similar'} scans"
        f"{f' but {conflict}' * has_conflict(pair)}; they share every fold."
        for pair in pairs[:MAX_NAMED_PAIRS]
    ]
    if remaining := pairs[MAX_NAMED_PAIRS:]:
        sentences.append(
            f"Further such pairs: {len(remaining):,}, of which "
            f"{sum(map(has_conflict, remaining)):,} have {conflict}. `group` in subjects.csv shows "
            "them all."
        )
    if not all(pair.evidence == "identical" for pair in pairs):
        sentences.append("Similar scans may be duplicates, rescans of one subject, or relatives.")
    return " ".join(sentences)


def _check_definiteness[T: Target | None](cohort: Cohort[T]) -> Cohort[T]:
    """Report precomputed matrices that are indefinite, such as thresholded or binary ones.

    Rounded or rank-deficient matrices pass, since shrinkage makes them positive definite.
    """
    if cohort.kind is not Kind.MATRIX:
        return cohort
    if not (rows := list(find_indefinite_rows(cohort.first_scans, _DEFAULT_SHRINKAGE))):
        return cohort
    text = (
        f"The matrices of {len(rows):,} of {len(cohort):,} subjects are not positive definite: "
        f"{format_truncated_list((cohort.ids[row] for row in rows), 20)}. Thresholds, partial "
        "correlations or a wrong `edge_order` cause that. Methods such as `tangent` will be "
        "skipped, unless their `shrinkage` is large enough." + _RAW_HINT
    )
    return cohort.with_findings(Finding(kind="not-positive-definite", text=text))


def get_indefiniteness_reason(scans: ScanSet, estimator: StageSpec) -> str | None:
    """Return why `estimator`'s shrinkage leaves precomputed matrices indefinite, or None."""
    if scans.kind is not Kind.MATRIX or estimator.name not in _SHRINKAGE_ESTIMATORS:
        return None
    requested = estimator.get("shrinkage")
    shrinkage = requested if isinstance(requested, float | int) else _DEFAULT_SHRINKAGE
    if next(find_indefinite_rows(scans, shrinkage), None) is None:
        return None
    return f"some matrices are not positive definite, even at a `shrinkage` of {shrinkage:g}"


def find_indefinite_rows(scans: ScanSet, shrinkage: float = 0) -> Iterator[int]:
    """Yield the subjects with a matrix that is indefinite or singular after `shrinkage`."""
    identity = np.eye(len(scans.regions.names))
    for row, subject in enumerate(scans.subjects):
        try:
            for values in (run.values for run in subject.runs):
                offset = shrinkage - _MIN_RELATIVE_EIGENVALUE * abs(values.trace())
                np.linalg.cholesky((1 - shrinkage) * values + offset * identity)
        except np.linalg.LinAlgError:
            yield row


def drop_counters(scans: dict[RunKey, StoredScan], region_count: int | None) -> list[Finding]:
    """Remove frame counters, timestamps and run numbers from `scans`, in place.

    An increasing column is detected in a single scan. A run number can be constant, so it must
    occur in every scan, and only if there are more columns than the atlas's `region_count`.
    """
    rising, non_decreasing = {}, []
    non_zero: set[str] = set()
    for key, stored in scans.items():
        scan = stored.load()
        rising[key], never_falls = _find_monotonic_columns(scan.values)
        has_extra_columns = scan.values.shape[1] - rising[key].sum() != region_count
        non_decreasing.append(set(_index_columns_by_name(scan, never_falls & has_extra_columns)))
        candidates = _index_columns_by_name(scan, never_falls)
        non_zero.update(name for name, index in candidates.items() if scan.values[:, index].any())
    is_long = sum(len(scan.metadata.values) for scan in scans.values()) > _RISES_PER_FALL
    run_number_columns = non_zero.intersection(*non_decreasing) if is_long else set()
    dropped: Counter[str] = Counter()
    for key, stored in scans.items():
        scan, counters = stored.metadata, rising[key]
        if run_number_columns:
            indices = _index_columns_by_name(scan, np.ones_like(counters))
            counters[[indices[name] for name in run_number_columns]] = True
        if 0 < counters.sum() <= min(_MAX_COUNTER_COUNT, len(counters) - 2):
            dropped.update(list(_index_columns_by_name(scan, counters)))
            scans[key] = stored.take_columns(np.flatnonzero(~counters))
    if not dropped:
        return []
    examples = format_truncated_list(
        f"{name} (in {n} of {len(scans)} scans)" for name, n in sorted(dropped.items())
    )
    text = f"Dropped as a frame counter, timestamp or run number: {examples}."
    return [Finding(kind="counters", text=text)]


def _find_monotonic_columns(values: FloatArray) -> tuple[BoolArray, BoolArray]:
    """Return the masks of almost always increasing, and of non-decreasing non-negative columns."""
    if not (np.einsum("ij,ij->i", values, values) > 0).all():  # A frame is 0 or has a NaN.
        values = values[np.nan_to_num(values).any(axis=1)]
    # The first frames rule out nearly every signal.
    max_falls = len(values) // _RISES_PER_FALL
    head = values[: 4 * max_falls + 20]
    if ((head[1:] < head[:-1]).sum(axis=0) > max_falls).all():
        return np.zeros(values.shape[1], bool), np.zeros(values.shape[1], bool)
    rises, falls = (
        compare(values[1:], values[:-1]).view(np.uint8).sum(axis=0, dtype=np.int32)
        for compare in (np.greater, np.less)
    )
    never_falls = falls == 0
    never_falls[never_falls] = (values[:, never_falls] >= 0).all(axis=0)
    return rises >= _RISES_PER_FALL * np.maximum(falls, 1), never_falls


def _index_columns_by_name(scan: Scan, mask: BoolArray) -> dict[str, int]:
    return {
        f"column {repr(scan.columns[index]) if scan.columns else index + 1}": index
        for index in np.flatnonzero(mask).tolist()
    }


def _reject_duplicate_columns(scans: ScanSet, strata: IntArray) -> None:
    """Reject columns that are duplicates in 90% of a stratified sample of subjects."""
    if scans.kind is Kind.RAW_MATRIX:  # Its edges do not measure the similarity of two signals.
        return
    rows: list[int] = []
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        rows.extend(members[:: math.ceil(len(members) / _SUBJECTS_PER_STRATUM)])
    subjects = [scans.subjects[row] for row in rows]
    frame_count = sum(subject.runs[0].valid.sum() for subject in subjects)
    if scans.kind is Kind.SERIES and frame_count < _MIN_FRAME_COUNT:
        return
    duplicate_counts = np.sum([_find_duplicate_columns(subject) for subject in subjects], axis=0)
    if len(pairs := np.argwhere(np.triu(duplicate_counts >= 0.9 * len(subjects), 1))):
        names = scans.regions.names
        examples = format_truncated_list((f"{names[i]} and {names[j]}" for i, j in pairs), 3)
        raise InputError(
            f"these columns are duplicates in nearly all subjects: {examples}. Do the files have "
            "two statistics per region, such as Mean and NZMean? Select one of each with "
            "`regions`." + _RAW_HINT * (scans.kind is Kind.MATRIX)
        )


def _find_duplicate_columns(subject: Person) -> BoolArray:
    if subject.kind is not Kind.SERIES:
        return subject.runs[0].values > _DUPLICATE_CORRELATION
    # Compare directions, since a shared drift or spike makes distinct signals correlate as highly.
    steps = compute_directions(subject.runs[0]).astype(np.float32)
    surplus, compared = steps.T @ steps, np.abs(steps).T @ np.abs(steps)
    return np.asarray(surplus > 2 / np.pi * np.arcsin(_DUPLICATE_CORRELATION) * compared)
