"""`load_scans`, which reads all scans of a dataset and builds subjects with the same regions.

Each file is read once, into an `ArrayStore`, so later changes to it cannot affect a result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from fcbench.cohorts.array_store import ArrayReader, ArrayStore, LazyRun
from fcbench.cohorts.cohort import Exclusion, Finding, Preparation, ScanSet
from fcbench.cohorts.participants.selection import Participants
from fcbench.cohorts.scans.alignment import Alignment
from fcbench.cohorts.scans.atlas import Atlas, load_atlas
from fcbench.cohorts.scans.denoising import denoise_scan, reject_shared_confounds
from fcbench.cohorts.scans.layout import infer_layout
from fcbench.cohorts.scans.runs import (
    MIN_FRAME_COUNT,
    RAW_SCALE,
    CheckedRun,
    build_matrix_run,
    build_raw_run,
    infer_cohort_scale,
    is_symmetric,
    is_triangular,
    split_into_runs,
)
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import ErrorCollector, InputError
from fcbench.formatting import format_truncated_list
from fcbench.progress import track_files
from fcbench.readers.edges import reject_ambiguous_diagonal
from fcbench.readers.scan import Layout, Scan
from fcbench_services.domain.arrays import IntArray
from fcbench_services.domain.people import Kind, Person, Run


@dataclass(frozen=True, eq=False)
class StoredScan:
    """A scan whose values are in an `ArrayStore`."""

    metadata: Scan
    """The scan with placeholder values of the same shape."""
    read: ArrayReader

    @classmethod
    def from_scan(cls, scan: Scan, store: ArrayStore) -> Self:
        return cls(_strip_values(scan, scan.values.shape), store.put(scan.values))

    def load(self) -> Scan:
        return replace(self.metadata, values=self.read())

    def transpose(self) -> Self:
        return type(self)(self.metadata.transpose(), lambda: self.read().T)

    def take_columns(self, indices: IntArray) -> Self:
        scan = self.metadata
        names = scan.columns and tuple(scan.columns[index] for index in indices)
        metadata = _strip_values(replace(scan, columns=names), (len(scan.values), len(indices)))
        return type(self)(metadata, lambda: self.read().take(indices, axis=1))


RunKey = tuple[str, int]
"""A subject ID, and the index of one of that subject's files."""
ColumnFilter = Callable[[dict[RunKey, StoredScan], int | None], list[Finding]]
"""Removes non-signal columns from the scans in place, given the atlas's region count."""


class LoadedScans(NamedTuple):
    ids: tuple[str, ...]
    """The subjects in `scans`."""
    scans: ScanSet
    motion: pd.Series | None
    """The mean framewise displacement of the usable runs by ID, if any confounds table has it."""
    excluded: list[Exclusion]
    notes: list[str]
    findings: list[Finding]


def load_scans(
    spec: DatasetSpec, participants: Participants, trs: pd.Series, filter_columns: ColumnFilter
) -> LoadedScans:
    """Read, orient, denoise and align the participants' scans.

    `trs` has the study's TR by subject ID. One `InputError` lists all invalid files.
    """
    errors, store = ErrorCollector(), ArrayStore(spec.cache_directory)
    locations = participants.locations
    keys = [(subject, index) for subject, runs in locations.items() for index in range(len(runs))]
    atlas, study_trs = load_atlas(spec), trs.dropna().to_dict()
    reads_confounds = spec.is_denoised or spec.has_confounds_files
    advance_progress = track_files(len(keys), pass_count=2 if reads_confounds else 1)

    def read_file(key: RunKey) -> StoredScan:
        scan = _apply_study_tr(locations[key[0]][key[1]].read(), study_trs.get(key[0]))
        advance_progress()
        return StoredScan.from_scan(scan, store)

    def denoise_file(key: RunKey) -> StoredScan:
        advance_progress()
        return StoredScan.from_scan(denoise_scan(scans.pop(key).load(), spec), store)

    scans = errors.map(read_file, {key: key for key in keys})
    if not scans:
        errors.raise_if_any()
    notes: list[str] = []
    tr_by_subject = _find_subject_trs(scans, errors)
    try:
        layout, findings = _orient_scans(spec, scans, atlas, filter_columns, notes)
        if reads_confounds:
            reject_shared_confounds(scan.metadata for scan in scans.values())
            scans = errors.map(denoise_file, {key: key for key in scans}, thread_count=1)
        scale = None if spec.matrices is None else _resolve_scale(spec, scans.values(), notes)
        if metadata := [scan.metadata for scan in scans.values()]:
            alignment = Alignment(metadata, spec.regions, atlas, spec.match_regions == "name")
            runs_by_file = _build_runs(spec, scans, scale, alignment, store, errors)
    except InputError as error:
        errors.messages.append(str(error))
    errors.raise_if_any()

    notes = [*_summarize_notes(metadata), *notes, *alignment.notes]
    all_runs: dict[str, list[CheckedRun]] = defaultdict(list)
    for (subject, index), runs in runs_by_file.items():
        is_baseline = locations[subject][index].is_baseline
        all_runs[subject] += [run._replace(is_baseline=is_baseline) for run in runs]
    usable_runs, excluded = _select_usable_runs(spec, all_runs, notes)
    subjects = tuple(
        Person(
            tuple(checked.run for checked in runs),
            {None: Kind.SERIES, RAW_SCALE: Kind.RAW_MATRIX}.get(scale, Kind.MATRIX),
            tr_by_subject.get(subject),
            networks=alignment.regions.networks,
            has_deleted_frames=any(run.has_deleted_frames for run in runs),
            directed=spec.directed,
            baseline_run_count=sum(run.is_baseline for run in runs),
        )
        for subject, runs in usable_runs.items()
    )
    preparation = Preparation(
        strategies=sorted({scan.strategy for scan in metadata if scan.strategy}),
        lacks_csf=any(scan.lacks_csf for scan in metadata),
        non_regions=alignment.non_regions,
    )
    scan_set = ScanSet(
        subjects, alignment.regions, spec.cache_directory, layout, scale, {}, (preparation,)
    )
    findings += _report_blank_frames(usable_runs.values())
    motion = _average_displacements(usable_runs)
    return LoadedScans(tuple(usable_runs), scan_set, motion, excluded, notes, findings)


def _strip_values(scan: Scan, shape: tuple[int, ...]) -> Scan:
    return replace(scan, values=np.broadcast_to(np.nan, shape))


def _apply_study_tr(scan: Scan, subject_tr: float | None) -> Scan:
    """Set the scan's TR. One in the study overrides the one in the file."""
    tr, note = scan.tr or subject_tr, scan.tr_note
    if tr and scan.stored_tr and not np.isclose(tr, scan.stored_tr, rtol=0.01):
        note = f"The study's TR of {tr:g} s overrides the files' {scan.stored_tr:g} s"
    return replace(scan, tr=tr or scan.stored_tr).add_note(note)


def _find_subject_trs(scans: dict[RunKey, StoredScan], errors: ErrorCollector) -> dict[str, float]:
    trs_by_subject = defaultdict(set)
    for (subject, _), scan in scans.items():
        if scan.metadata.tr:
            trs_by_subject[subject].add(scan.metadata.tr)
    errors.messages += [
        f"the runs of {subject} have TRs of {format_truncated_list(sorted(trs))} s. Narrow the "
        "path to one."
        for subject, trs in trs_by_subject.items()
        if len(trs) > 1
    ]
    return {subject: min(trs) for subject, trs in trs_by_subject.items()}


def _average_displacements(runs_by_subject: Mapping[str, list[CheckedRun]]) -> pd.Series | None:
    ids = [subject for subject, runs in runs_by_subject.items() for _ in runs]
    values = [run.mean_displacement for runs in runs_by_subject.values() for run in runs]
    by_run = pd.Series(values, ids, float)
    return by_run.groupby(level=0).mean() if by_run.notna().any() else None


def _summarize_notes(scans: Collection[Scan]) -> list[str]:
    counts = Counter(note for scan in scans for note in scan.notes)
    return [f"{note} ({count} file{'s' * (count > 1)})." for note, count in sorted(counts.items())]


def _orient_scans(
    spec: DatasetSpec,
    scans: dict[RunKey, StoredScan],
    atlas: Atlas | None,
    filter_columns: ColumnFilter,
    notes: list[str],
) -> tuple[Layout | None, list[Finding]]:
    """Transpose `scans` in place to frames × regions, and return their original layout."""
    if spec.matrices is not None:
        return None, []
    region_count = len(atlas.names) if atlas else None
    # Remove index columns first, because they would mislead the layout inference.
    findings = [] if spec.images else filter_columns(scans, region_count)
    layout, note = infer_layout([scan.metadata for scan in scans.values()], spec, atlas)
    if note:
        notes.append(note)
    if layout == "region-by-time":
        scans.update({key: scan.transpose() for key, scan in scans.items()})
        findings += filter_columns(scans, region_count)
    if findings and any(selector[:1].isdigit() for selector in spec.regions):
        notes.append("Positions in `regions` do not count the columns that were left out.")
    return layout, findings


def _resolve_scale(spec: DatasetSpec, scans: Collection[StoredScan], notes: list[str]) -> str:
    if spec.edge_order and spec.edge_diagonal is None:
        reject_ambiguous_diagonal((scan.load() for scan in scans), spec.edge_order)
    if spec.is_raw:
        notes += _describe_raw_matrices(spec, scans)
        return RAW_SCALE
    scale = spec.values or infer_cohort_scale(scan.load() for scan in scans)
    if scale != "correlation":
        notes.append(f"The matrices were read as {scale} and converted to correlations.")
    return scale


def _describe_raw_matrices(spec: DatasetSpec, scans: Collection[StoredScan]) -> Iterator[str]:
    """Yield a note for each reading of the matrices that the user should confirm."""
    if spec.directed:
        yield "The matrices were taken as they are, with each edge from its row to its column."
        if all(is_symmetric(scan.read()) for scan in scans):
            yield "Every matrix is symmetric, so `directed: true` counts each edge twice."
        return
    yield "The matrices were taken as they are."
    if count := sum(is_triangular(scan.read()) for scan in scans):
        yield (
            f"Matrices with one empty triangle were read as undirected: {count:,} of "
            f"{len(scans):,}. If its zeros are measurements, add `directed: true`."
        )
    if spec.edge_diagonal is None and (spec.edge_order or "").startswith(("upper", "lower")):
        example = next(iter(scans)).read()
        if np.isnan(example.diagonal()).all():
            yield (
                f"The vectors were read as {len(example)} regions without a diagonal. For "
                f"{len(example) - 1} regions with one, add `edge_diagonal: true`."
            )


def _build_runs(
    spec: DatasetSpec,
    scans: dict[RunKey, StoredScan],
    scale: str | None,
    alignment: Alignment,
    store: ArrayStore,
    errors: ErrorCollector,
) -> dict[RunKey, list[CheckedRun]]:
    """Build each file's runs. This empties `scans`, so that no array is stored twice."""
    names = alignment.regions.names

    def build_file_runs(key: RunKey) -> list[CheckedRun]:
        stored_scan = scans.pop(key)
        scan = stored_scan.load()
        columns = alignment.find_columns(scan)
        if spec.is_raw:
            runs = [build_raw_run(scan, columns, names, spec.directed)]
        elif scale:
            runs = [build_matrix_run(scan, columns, names, scale)]
        else:
            runs = split_into_runs(scan, columns, names, spec.drop_frames, spec.frames)

        def store_run(run: Run) -> Run:
            is_same_shape = run.values.shape == scan.values.shape
            is_unchanged = is_same_shape and np.may_share_memory(run.values, scan.values)
            read = stored_scan.read if is_unchanged else store.put(run.values)
            return LazyRun(read, run.valid, run.constant_regions)

        motion = scan.mean_displacement
        return [run._replace(run=store_run(run.run), mean_displacement=motion) for run in runs]

    return errors.map(build_file_runs, {key: key for key in scans}, thread_count=1)


def _select_usable_runs(
    spec: DatasetSpec, runs_by_subject: Mapping[str, list[CheckedRun]], notes: list[str]
) -> tuple[dict[str, list[CheckedRun]], list[Exclusion]]:
    """Return each subject's usable runs, and exclude the subjects who have none."""
    usable_runs, excluded = {}, []
    for subject, runs in runs_by_subject.items():
        if exclusion := _find_exclusion(spec, subject, runs):
            excluded.append(exclusion)
        else:
            usable_runs[subject] = [run for run in runs if not _get_exclusion_reason(spec, run)]
    if count := sum(len(runs_by_subject[key]) - len(runs) for key, runs in usable_runs.items()):
        notes.append(
            "Runs excluded for too few frames or too many constant regions, of subjects who have "
            f"another run: {count}."
        )
    return usable_runs, excluded


def _report_blank_frames(runs_by_subject: Collection[list[CheckedRun]]) -> list[Finding]:
    counts = [sum(run.blank_frame_count for run in runs) for runs in runs_by_subject]
    text = (
        f"Frames that are 0 or empty in every region were censored: {sum(counts):,}, in "
        f"{np.count_nonzero(counts):,} of {len(counts):,} subjects."
    )
    return [Finding(kind="blank-frames", text=text)] if any(counts) else []


def _find_exclusion(spec: DatasetSpec, subject: str, runs: list[CheckedRun]) -> Exclusion | None:
    """Return an exclusion if no run is usable, in either session of a change."""
    for is_baseline, session_runs in groupby(runs, key=lambda run: run.is_baseline):
        reasons = [_get_exclusion_reason(spec, run) for run in session_runs]
        if all(reasons):
            kind, detail = reasons[0]
            suffix = f" in session {spec.change[not is_baseline]}" if spec.change else ""
            return Exclusion(subject, kind + suffix, detail)
    return None


def _get_exclusion_reason(spec: DatasetSpec, checked: CheckedRun) -> tuple[str, ...]:
    """Return the kind and detail of a run's `Exclusion`, or an empty tuple if it is usable."""
    valid, is_constant = checked.run.valid, checked.constant_regions
    if spec.frames and len(valid) < spec.frames:
        return "scan too short", f": {len(valid)} frames, and `frames` is {spec.frames}"
    if spec.matrices is None and valid.sum() < MIN_FRAME_COUNT:
        return "too few valid frames", f": {valid.sum()}, and {MIN_FRAME_COUNT} are needed"
    if is_constant.mean() > spec.max_dead_regions:
        detail = f": {is_constant.sum()} of {len(is_constant)}, over {spec.max_dead_regions:.0%}"
        return "too many dead regions", detail
    return ()
