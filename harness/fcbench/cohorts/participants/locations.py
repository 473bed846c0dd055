"""Locating a dataset's scans and choosing their reader: one file per run, or one for all."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from fcbench.cohorts.participants.ids import compute_natural_sort_key
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError
from fcbench.formatting import format_shape
from fcbench.readers.arrays import (
    ARRAY_SUFFIXES,
    extract_conn_matrices,
    is_conn_result,
    is_numeric_matrix,
    is_stack,
    read_variables,
    select_variable,
)
from fcbench.readers.bids import (
    check_same_data_type,
    find_component_runs,
    find_outliers_file,
    has_other_run,
    needs_denoising,
    parse_entities,
    parse_session,
    require_standard_space,
)
from fcbench.readers.dispatch import read_scan
from fcbench.readers.edges import EDGE_ORDER_HINT, read_edge_table, unvectorize_edges
from fcbench.readers.files import (
    DENSE_SUFFIX,
    IMAGE_SUFFIXES,
    PathMatch,
    find_files,
    get_placeholders,
)
from fcbench.readers.named_atlases import ATLAS_NAMES, fetch_atlas
from fcbench.readers.scan import EdgeOrder, Names, Scan, to_numeric_array
from fcbench.readers.text import drop_index_columns, read_frame_flags
from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.people import Person


@dataclass(frozen=True)
class ScanLocation:
    """One file or array. Locations with equal IDs are runs of one subject."""

    id: str
    read: Callable[[], Scan]
    fields: Mapping[str, str] = field(default_factory=dict)
    session: str = ""
    """Empty if the path names none."""
    is_baseline: bool = False
    """Whether it is of the first session of the dataset's change."""


def locate_files(spec: DatasetSpec, key: str) -> list[ScanLocation]:
    """Return a location for each file that matches the dataset's pattern with `{id}`."""
    matches = find_files(spec.data, key)
    ids = _disambiguate_ids(matches)
    read, outliers = _build_scan_reader(spec, matches[0].path), _OutlierFiles(spec)
    confounds_files = _RunFiles(spec.confounds_files, "confounds_files")
    # Files that differ in a placeholder of `where` are filtered later, so check them separately.
    filtered_fields = [name.casefold() for name in spec.where]
    file_groups = defaultdict(list)
    for subject_id, file in zip(ids, matches, strict=True):
        file_groups[subject_id, tuple(map(file.fields.get, filtered_fields))].append(file)
    files_by_subject: dict[str, list[PathMatch]] = defaultdict(list)
    for (subject_id, _), files in file_groups.items():
        check_same_data_type(files, key)
        files_by_subject[subject_id] += [
            file for file in files if not _is_concatenation(file, files, read)
        ]

    def read_run(file: PathMatch) -> Scan:
        scan = read(file.path)
        return replace(
            scan,
            outlier_mask=outliers.read_mask(file),
            confounds=confounds_files.find_path(file),
            tr=_match_tr_pattern(spec, file) or scan.tr,
        )

    return [
        ScanLocation(subject_id, partial(read_run, file), file.fields, parse_session(file))
        for subject_id, files in files_by_subject.items()
        for file in _sort_runs(files)
    ]


def locate_in_stack(
    spec: DatasetSpec, key: str, row_count: int | None
) -> tuple[list[ScanLocation], bool]:
    """Return the locations in a multi-subject file or array, and whether they have IDs."""
    data = _read_all_subjects(spec, key)
    source = str(spec.data) if isinstance(spec.data, Path) else key
    if isinstance(data, np.ndarray) and data.ndim == 3:
        default = None if isinstance(spec.data, Path) else "first"
        axis = _find_subject_axis(source, data, spec.people_axis or default, row_count)
        data = np.moveaxis(data, axis, 0)
    if has_ids := isinstance(data, dict):
        runs = list(data.items())
    else:
        runs = [(str(n), run) for n, subject in enumerate(data, 1) for run in _split_runs(subject)]
    tables = _match_confounds_tables(spec, [name for name, _ in runs])
    prefix = f"{source}, " if has_ids else f"{source}, subject "
    return [
        ScanLocation(name, partial(_build_scan, f"{prefix}{name}", run, table))
        for (name, run), table in zip(runs, tables, strict=True)
    ], has_ids


def _match_confounds_tables(spec: DatasetSpec, run_ids: list[str]) -> list[Any]:
    """Return each run's entry of the in-memory `confounds_files`, by ID or in order."""
    tables = {} if spec.confounds_files is None else spec.confounds_files
    if isinstance(tables, dict):
        return list(map(tables.get, run_ids))
    tables = [t for entry in tables for t in (entry if isinstance(entry, list) else [entry])]
    if len(tables) != len(run_ids):
        raise InputError(f"`confounds_files` has {len(tables)} tables for {len(run_ids)} runs.")
    return list(tables)


def _build_scan(location: str, data: Any, confounds: Any) -> Scan:
    return drop_index_columns(Scan.from_array(location, data, confounds=confounds))


def _find_subject_axis(
    source: str, stack: Any, requested_axis: str | None, row_count: int | None
) -> int:
    matching_axes = [axis for axis in (0, 2) if stack.shape[axis] == row_count]
    if requested_axis is None and len(matching_axes) != 1:
        raise InputError(
            f"{source}: cannot determine which axis of {format_shape(stack.shape)} indexes the "
            f"table's {row_count} subjects. Give the table one row per subject, and set "
            "`people_axis` to first or last."
        )
    return matching_axes[0] if requested_axis is None else {"first": 0, "last": 2}[requested_axis]


def _split_runs(subject: Any) -> list[Any]:
    if isinstance(subject, Person):
        return [np.where(run.valid[:, None], run.values, np.nan) for run in subject.runs]
    has_runs = isinstance(subject, list | tuple) and is_stack(list(subject))
    return list(subject) if has_runs else [subject]


def _disambiguate_ids(matches: list[PathMatch]) -> list[str]:
    """Return the files' IDs, prefixed with the site or label if IDs repeat between those."""
    ids = [file.fields["id"] for file in matches]
    for key in ("site", "label"):
        values = [file.fields.get(key, "") for file in matches]
        if len(set(zip(ids, values, strict=True))) > len(set(ids)):
            ids = [f"{value}/{subject_id}" for value, subject_id in zip(values, ids, strict=True)]
    return ids


def _is_concatenation(
    candidate: PathMatch, files: list[PathMatch], read: Callable[[Path], Scan]
) -> bool:
    """Return whether `candidate` concatenates the numbered runs in `files`, as in XCP-D.

    It can also be a separate run. If the names are ambiguous, the frames are compared.
    """
    if not (parts := find_component_runs(candidate, files)):
        return False
    numbers = {parse_entities(part.path).get("run", "1").lstrip("0") for part in parts}
    if len(parts) > 1 and "1" in numbers:
        return True
    with suppress(InputError):  # It is reported later, with the other invalid files.
        frames, candidate_frames = (
            np.nan_to_num(read(file.path).values) for file in (parts[0], candidate)
        )
        frame = frames[frames.std(axis=1).argmax()]
        if len(frame) == candidate_frames.shape[1]:
            return bool(np.isclose(candidate_frames, frame).all(axis=1).any())
    return False


def _sort_runs(files: list[PathMatch]) -> list[PathMatch]:
    """Sort runs in acquisition order, with an unnumbered run first."""

    def compute_sort_key(file: PathMatch) -> Any:
        directory, name = map(compute_natural_sort_key, (str(file.path.parent), file.path.name))
        return directory, "run" in parse_entities(file.path), name

    return sorted(files, key=compute_sort_key) if files[1:] else files


def _match_tr_pattern(spec: DatasetSpec, file: PathMatch) -> float | None:
    names = file.path.name.casefold(), file.fields["id"].casefold()
    for pattern, seconds in spec.tr_by_pattern.items():
        if any(fnmatchcase(name, pattern.casefold()) for name in names):
            return seconds
    return None


def _build_scan_reader(spec: DatasetSpec, example: Path) -> Callable[[Path], Scan]:
    """Build the function that reads each file of a dataset. `example` is one of its files."""
    is_dense = example.name.casefold().endswith(DENSE_SUFFIX)
    if spec.series and is_dense and needs_denoising(example):
        raise InputError(
            f"{example}: fMRIPrep has not denoised this file. Specify it under `images`."
        )
    if spec.images or (spec.series and is_dense):
        from fcbench.readers.extraction import SignalExtractor

        return SignalExtractor(_resolve_atlas_image(spec, example), spec.cache_directory).read
    if spec.edge_order:
        return partial(_read_edge_vector, spec)
    return partial(read_scan, variable=spec.variable, condition=spec.condition)


def _read_edge_vector(spec: DatasetSpec, path: Path) -> Scan:
    values, _ = read_edge_table(path, spec.variable)
    if min(values.shape) > 1:
        shape = format_shape(values.shape)
        raise InputError(f"{path}: expected a vector of edges; got {shape}. Remove `edge_order`.")
    [matrix] = _unvectorize_subjects(spec, str(path), values.reshape(1, -1))
    return Scan.from_array(str(path), matrix)


def _resolve_atlas_image(spec: DatasetSpec, example: Path) -> Path:
    if spec.atlas_image:
        return spec.atlas_image
    if spec.atlas in ATLAS_NAMES:
        require_standard_space(example, spec.atlas)
        return fetch_atlas(spec.atlas, spec.cache_directory)[0]
    if spec.atlas and spec.atlas.casefold().endswith(IMAGE_SUFFIXES):
        return Path(spec.atlas)
    raise InputError(
        "images need an `atlas`: a name such as schaefer400, or a label image. If `atlas` is a "
        "table of regions, specify the label image as `atlas_image`."
    )


def _read_all_subjects(spec: DatasetSpec, key: str) -> Any:
    """Read the subjects in one file or in memory, as a sequence, a 3-D array or a dict by ID."""
    data = spec.data
    if not isinstance(data, Path):
        if spec.edge_order and isinstance(data, dict):
            return _read_edge_rows(spec, key, list(data.values()), tuple(data))
        return _read_edge_rows(spec, key, data, None) if spec.edge_order else data
    files = [] if data.is_dir() else find_files(data, key)
    if len(files) == 1 and spec.edge_order:
        return _read_edge_rows(spec, str(data), *read_edge_table(files[0].path, spec.variable))
    if len(files) != 1 or files[0].path.suffix.casefold() not in ARRAY_SUFFIXES or spec.images:
        hint = f" {EDGE_ORDER_HINT}" if key == "matrices" and len(files) == 1 else ""
        raise InputError(
            f"`{key}`: {data} needs `{{id}}` at the position of the subject ID, as in "
            f"data/{{id}}.csv.{hint}"
        )
    return _read_stack(spec, files[0].path)


def _read_stack(spec: DatasetSpec, path: Path) -> Any:
    variables = read_variables(path, allow_wide=spec.matrices is not None)
    if is_conn_result(variables) and spec.variable in (None, "Z"):
        return extract_conn_matrices(path, variables)
    stack_names = [name for name, value in variables.items() if is_stack(value)]
    matrices = {name: value for name, value in variables.items() if is_numeric_matrix(value)}
    if not stack_names and len(matrices) > 1 and spec.variable is None:
        return matrices
    name = select_variable(path, variables, spec.variable, stack_names or list(matrices))
    if name not in stack_names:
        hint = "" if spec.matrices is None else f" {EDGE_ORDER_HINT}"
        raise InputError(f"{path}: {name} is neither a cell array nor a 3-D array.{hint}")
    return variables[name]


def _read_edge_rows(spec: DatasetSpec, source: str, vectors: Any, ids: Names | None) -> Any:
    table = to_numeric_array(vectors)
    if table is None or table.ndim != 2:
        raise InputError(f"{source}: `edge_order` needs a table of numbers, subjects × edges.")
    if spec.people_axis == "last":
        table, ids = table.T, None
    matrices = _unvectorize_subjects(spec, source, table)
    if ids is None or spec.match == "order":
        return matrices
    if len(set(ids)) < len(ids):
        raise InputError(f"{source}: several rows have the same ID. Keep one row per subject.")
    return dict(zip(ids, matrices, strict=True))


def _unvectorize_subjects(spec: DatasetSpec, source: str, table: FloatArray) -> list[FloatArray]:
    order, has_diagonal = cast(EdgeOrder, spec.edge_order), spec.edge_diagonal
    return [unvectorize_edges(source, edges, order, has_diagonal, spec.is_raw) for edges in table]


class _RunFiles:
    """The files that the pattern of a dataset's `key` matches, one for each run."""

    def __init__(self, pattern: Path | None, key: str) -> None:
        self._key = key
        self._placeholders = get_placeholders(pattern) if pattern else set()
        self.files = find_files(pattern, key) if pattern else []
        self._paths_by_fields = defaultdict(list)
        for file in self.files:
            self._paths_by_fields[frozenset(file.fields.items())].append(file.path)

    def find_path(self, run: PathMatch, *, is_required: bool = False) -> Path | None:
        """Find the file with the placeholder values of `run`, and no conflicting BIDS entity."""
        fields = frozenset(item for item in run.fields.items() if item[0] in self._placeholders)
        paths = self._paths_by_fields.get(fields, [])
        paths = [path for path in paths if not has_other_run(path, run.path)]
        if not is_required <= len(paths) <= 1:
            raise InputError(
                f"{run.path}: `{self._key}` matches {len(paths)} files for it, not one. "
                "Use the same placeholders, such as {id} and {run}, in both paths."
            )
        return paths[0] if paths else None


class _OutlierFiles:
    """The files of censored frames: those that `outliers` matches, or else XCP-D's."""

    def __init__(self, spec: DatasetSpec) -> None:
        self._spec, self._read_flags = spec, cache(read_frame_flags)
        self._run_files = _RunFiles(spec.outliers, "outliers")
        if spec.one_means is None:
            self._reject_mostly_ones(self._run_files.files)

    def read_mask(self, run: PathMatch) -> BoolArray | None:
        """Read the mask of the censored frames of `run`, or return None if it has no file."""
        if path := self._run_files.find_path(run, is_required=bool(self._spec.outliers)):
            flags = self._read_flags(path)
            return ~flags if self._spec.one_means == "keep" else flags
        path = find_outliers_file(run.path) if self._spec.matrices is None else None
        return read_frame_flags(path) if path else None

    def _reject_mostly_ones(self, files: list[PathMatch]) -> None:
        """Require `one_means` if most flags are 1, because tools disagree on what 1 means.

        The mean is over all files, since a single subject may have mostly censored frames.
        """
        fractions = {}
        for file in files:
            with suppress(InputError):  # Reported when its run is read.
                fractions[file.path] = self._read_flags(file.path).mean()
        if fractions and (fraction := np.mean(list(fractions.values()))) >= 0.5:
            raise InputError(
                f"`outliers`: {fraction:.0%} of the frames are marked 1, which would censor them "
                f"(see {max(fractions, key=fractions.__getitem__)}). If 1 marks a valid frame, as "
                "in AFNI's censor files, add `one_means: keep`; otherwise `one_means: censor`."
            )
