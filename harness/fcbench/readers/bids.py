"""BIDS file names: which files are runs of one subject, and which sidecars belong to a run."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fcbench.errors import InputError
from fcbench.formatting import join_words
from fcbench.readers.files import IMAGE_SUFFIXES, PathMatch
from fcbench.readers.scan import MAX_TR_SECONDS

_ENTITY = re.compile(r"(?:^|_)([a-z]+)-([a-zA-Z0-9+]+)")
_RUN_ENTITIES = ("run", "ses", "dir", "acq", "session", "visit", "scan")
"""The entities that distinguish runs of one data type. All others distinguish data types."""
_SESSION_FIELDS = ("session", "ses", "visit")
_SESSION_ENTITY = re.compile(r"(?<![^/_])ses-([a-z0-9+]+)", re.IGNORECASE)
_RUN_ENTITY_PATTERN = "|".join(_RUN_ENTITIES)
_RUN_WORD = re.compile(rf"({_RUN_ENTITY_PATTERN}|sess)?[a-z]?|lr|rl|ap|pa")
_EXTENSION = re.compile(r"(\.(dtseries|ptseries|dlabel))?\.\w+(\.gz)?$", re.IGNORECASE)
_PREPROCESSED_NAME = re.compile(r"_desc-preproc_bold\.nii(\.gz)?$|_den-\w+_bold\.dtseries\.nii$")
_CONN_CONDITION = re.compile(r"_Condition(\d+)\.mat$")
_NATIVE_SPACES = ("t1w", "t2w", "anat", "func", "boldref", "native", "orig", "individual")
_SCRUBBED_COUNT_KEY = "NumberOfVolumesDiscardedByMotionScrubbing"


class Timing(NamedTuple):
    tr: float | None = None
    deleted_frame_count: int = 0


def parse_entities(path: Path) -> dict[str, str]:
    return dict(_ENTITY.findall(path.name))


def parse_session(file: PathMatch) -> str:
    """Return the session that a placeholder names, or else the path's last `ses-` entity, or ""."""
    named = (file.fields[name] for name in _SESSION_FIELDS if name in file.fields)
    return next(named, None) or ["", *_SESSION_ENTITY.findall(file.path.as_posix())][-1]


def get_stem(path: Path) -> str:
    """Return the name without its extension, which may be `.nii.gz` or `.dtseries.nii`."""
    return _EXTENSION.sub("", path.name)


def needs_denoising(image: Path) -> bool:
    """Check for fMRIPrep's naming. C-PAC's is the same, plus `reg-` for the regressors removed."""
    return bool(_PREPROCESSED_NAME.search(image.name)) and "reg" not in parse_entities(image)


def require_standard_space(image: Path, atlas_name: str) -> None:
    """Reject an image whose name indicates a native or pediatric space."""
    entities = parse_entities(image)
    space = entities.get("space", "").casefold()
    # fMRIPrep omits `space` for the native space.
    if space in _NATIVE_SPACES or (entities.get("desc") == "preproc" and not space):
        raise InputError(
            f"{image}: this image is in native space, and {atlas_name} is in a standard space. "
            "Specify the files that have `space-MNI` in their names."
        )
    if "pediatric" in space or "infant" in space:
        raise InputError(
            f"{image}: this image is in the space {entities['space']}, and {atlas_name} is in an "
            "adult space. Specify the files that have `space-MNI152`, or an `atlas_image` in their "
            "space."
        )


def check_same_data_type(files: list[PathMatch], key: str) -> None:
    """Reject one subject's files if their paths differ in more than the run."""
    first, *others = files
    for other in others:
        if first.path.suffix.casefold() != other.path.suffix.casefold():
            raise InputError(
                f"`{key}` matches several formats of {first.path}. Specify one extension."
            )
        if difference := _describe_difference(first, other):
            raise InputError(
                f"`{key}` matches different kinds of file for one subject, {first.path} and "
                f"{other.path}: {difference}. Specify one of them in the path. If they are runs of "
                "one kind, write {run} for the part that differs."
            )


def _describe_difference(*pair: PathMatch) -> str:
    """Describe how two paths differ, apart from their runs. Return "" if they do not."""
    fields = [tuple(file.fields.get(name, "") for file in pair) for name in _RUN_ENTITIES]
    run_pairs = {(first.casefold(), second.casefold()) for first, second in fields}
    paths = [_strip_run_entities(file.path) for file in pair]
    entities_by_file = [parse_entities(Path(path)) for path in paths]
    for key in sorted({*entities_by_file[0], *entities_by_file[1]}):
        first, second = (entities.get(key, "none") for entities in entities_by_file)
        values = first.casefold(), second.casefold()
        if values[0] != values[1] and values not in run_pairs:
            return f"{key} is {join_words(sorted([first, second]), 'or')}"
    words = _extract_words(paths[0]) ^ _extract_words(paths[1])
    words -= _extract_words(" ".join(run for run_pair in run_pairs for run in run_pair))
    return f"they differ in {join_words(map(repr, sorted(words)))}" if words else ""


def _strip_run_entities(path: Path) -> str:
    text = _CONN_CONDITION.sub(r"_condition-\1", str(path))
    return re.sub(rf"(?<![a-z])({_RUN_ENTITY_PATTERN})-[a-z0-9+]+", "", text, flags=re.IGNORECASE)


def _extract_words(text: str) -> set[str]:
    """Extract the words of `text`, except numbers, single letters and words that denote a run."""
    words = re.findall(r"[^\W\d_]+", text.casefold())
    return {word for word in words if not _RUN_WORD.fullmatch(word)}


def find_component_runs(combined_file: PathMatch, files: list[PathMatch]) -> list[PathMatch]:
    """Find the `files` that `combined_file` may concatenate: they add only `run` or `dir` to it."""
    combined_entities = parse_entities(combined_file.path)
    return [
        file
        for file in files
        if combined_entities.items() < (entities := parse_entities(file.path)).items()
        and entities.keys() - combined_entities.keys() <= {"run", "dir"}
    ]


def has_other_run(first: Path, second: Path) -> bool:
    """Check whether both names give a task, session or run, and disagree on it."""
    pair = parse_entities(first), parse_entities(second)
    keys = pair[0].keys() & pair[1].keys() & {"task", *_RUN_ENTITIES}
    return any(len({e[key].casefold().lstrip("0") for e in pair}) > 1 for key in keys)


def find_outliers_file(series: Path) -> Path | None:
    """Find XCP-D's file of censored frames for a run. Its name omits the space and the atlas."""
    return next(iter(_find_run_files(series, "*outliers.tsv")), None)


def find_brain_mask(image: Path) -> Path | None:
    """Find fMRIPrep's mask of the voxels that a run covers."""
    stem, is_preproc, _ = image.name.partition("desc-preproc_bold")
    masks = (image.with_name(f"{stem}desc-brain_mask{suffix}") for suffix in IMAGE_SUFFIXES)
    return next(filter(Path.is_file, masks), None) if is_preproc else None


def _find_run_files(scan: Path, pattern: str) -> list[Path]:
    """Find the files in the scan's directory that describe its run, the most similar name first."""
    scan_entities = parse_entities(scan)
    if "sub" not in scan_entities:
        return []

    def is_same_run(path: Path) -> bool:
        entities = parse_entities(path)
        keys = (*(entities.keys() & scan_entities.keys()) - {"desc"}, "task", *_RUN_ENTITIES)
        return all(entities.get(key) == scan_entities.get(key) for key in keys)

    candidates = sorted(scan.parent.glob(f"{scan.name.partition('_')[0]}_{pattern}"))
    return sorted(
        filter(is_same_run, candidates),
        key=lambda path: -len(parse_entities(path).items() & scan_entities.items()),
    )


def resolve_tr(image: Path, header_tr: float) -> tuple[float | None, str]:
    """Return the TR and a note on its source.

    The sidecar overrides `header_tr`, which preprocessing tools often reset to 1.
    """
    if tr := read_timing(image).tr:
        note = f"TR is {header_tr:g} s in the header, but {tr:g} s in the sidecar, which is used"
        return tr, "" if math.isclose(tr, header_tr, rel_tol=0.01) else note
    if not 0 < header_tr < MAX_TR_SECONDS:
        return None, ""
    return header_tr, f"No sidecar gives the TR; the image header has {header_tr:g} s"


def read_timing(scan: Path) -> Timing:
    """Read the TR and the count of scrubbed frames from the JSON files that describe a scan."""
    # HALFpipe, whose names have `feature-`, writes seconds under SamplingFrequency.
    has_hertz = "feature" not in parse_entities(scan)
    tr, deleted_count = 0.0, 0
    for sidecar in _find_sidecars(scan):
        try:
            metadata = json.loads(sidecar.read_bytes())
            frequency = metadata.get("SamplingFrequency") if has_hertz else None
            interval = round(1 / frequency, 6) if frequency and frequency != "TR" else 0
            tr = float(metadata.get("RepetitionTime") or interval)
            deleted_count = deleted_count or int(metadata.get(_SCRUBBED_COUNT_KEY) or 0)
        except (OSError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise InputError(f"{sidecar}: cannot read the scan's timing ({error}).") from error
        if not 0 <= tr < MAX_TR_SECONDS:
            raise InputError(
                f"{sidecar}: RepetitionTime must be in seconds, and SamplingFrequency in hertz; "
                f"got a TR of {tr:g} s."
            )
        if tr:
            break
    return Timing(tr or None, deleted_count)


def _find_sidecars(scan: Path) -> Iterator[Path]:
    """Yield the JSON files that describe a scan, the most specific first."""
    if (sidecar := scan.with_name(f"{get_stem(scan)}.json")).is_file():
        yield sidecar
    scan_entities = parse_entities(scan)

    def is_inherited(path: Path) -> bool:
        return parse_entities(path).items() < scan_entities.items()

    if get_stem(scan).endswith("_timeseries"):
        # giga_connectome's sidecar omits the atlas. XCP-D's belongs to the denoised image.
        for path in _find_run_files(scan, "*.json"):
            if path.stem.endswith("_bold") or (is_inherited(path) and "_timeseries" in path.stem):
                yield path
    if "sub" in scan_entities and ".nii" in scan.suffixes:
        for directory in scan.parents[:4]:
            sidecars = sorted(directory.glob("*bold.json"), key=lambda path: -len(path.name))
            yield from filter(is_inherited, sidecars)
