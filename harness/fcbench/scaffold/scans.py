"""Selection of the files that contain the scans, and the dataset keys for reading them."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fcbench.cohorts.participants.locations import locate_in_stack
from fcbench.cohorts.scans.alignment import find_atlas_prefixes
from fcbench.cohorts.scans.atlas import read_atlas
from fcbench.cohorts.scans.layout import infer_layout_from_labels, infer_layout_from_lengths
from fcbench.cohorts.scans.runs import RAW_SCALE, infer_cohort_scale, is_asymmetric
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError
from fcbench.formatting import format_shape, format_truncated_list
from fcbench.readers.arrays import ARRAY_SUFFIXES, is_stack, read_variables
from fcbench.readers.bids import parse_entities
from fcbench.readers.confounds import ConfoundsTable
from fcbench.readers.files import DENSE_SUFFIX, IMAGE_SUFFIXES
from fcbench.readers.named_atlases import AAL116
from fcbench.readers.scan import Scan
from fcbench.scaffold.builder import FILL_IN, NONE_CHOICE, StudyBuilder
from fcbench.scaffold.columns import TargetOptions, add_missing_table
from fcbench.scaffold.file_groups import FileGroup, is_matrix, strip_extension
from fcbench.scaffold.participants import (
    TableCandidates,
    add_subjects_in_order,
    load_candidate_tables,
)

type Stacks = dict[str, tuple[Path, str, Any]]
"""The file, name and value of each variable that contains a cohort, keyed by its description."""

_MAX_UNNAMED_ATLAS_COUNT = 3
"""Up to this many distinct shapes may be those of different atlases instead of scan lengths."""
_REGION_TABLE = re.compile(r"(atlas|region|parcel|roi|node).*\.(csv|tsv|txt)$", re.IGNORECASE)
_CORRELATION_NAME = re.compile(r"pearson|desc-correlation", re.IGNORECASE)
_SCALE_DESCRIPTIONS = {
    "correlation": "",
    "fisher-z": "arctanh of r, not a z statistic",
    "covariance": "",
    RAW_SCALE: "any other scale, such as streamline counts, z statistics or differences",
}
_SQUARE_CHOICES = {"series": "frames and regions", "matrices": "directed connectivity"}
_LAYOUT_DESCRIPTIONS = {
    "time-by-region": "{0} frames of {1} regions",
    "region-by-time": "{1} frames of {0} regions",
}


def choose_scans(
    builder: StudyBuilder, groups: list[FileGroup], ambiguous: bool = False
) -> list[FileGroup]:
    """Choose the group of files that contains the scans, or one such group per atlas.

    Series are preferred, because they support every method and need no extraction. With
    `ambiguous`, only groups that are named like confounds qualify, and the user must confirm.
    """
    groups = [group for group in groups if group.is_ambiguous == ambiguous]
    for key in ("series", "images", "matrices"):
        if not (candidates := [group for group in groups if group.key == key]):
            continue
        max_size = len(candidates[0].files)
        candidates = [group for group in candidates if 2 * len(group.files) > max_size]
        candidates = [group for group in candidates if group.is_standard] or candidates
        by_pattern = {
            atlas_groups[0].patterns[0]: atlas_groups
            for atlas_groups in _group_across_atlases(_drop_duplicate_formats(candidates))
        }
        choices = {pattern: _describe_groups(by_pattern[pattern]) for pattern in sorted(by_pattern)}
        if not ambiguous:
            return by_pattern[builder.choose("Which files hold the scans?", choices)]
        message = "Only files that are named like confounds were found. Which hold the scans?"
        return by_pattern.get(builder.choose(message, choices | {NONE_CHOICE: ""}), [])
    return []


def find_stacks(directory: Path, groups: list[FileGroup]) -> Stacks:
    """Find the 3-D arrays and cell arrays in the first ten MATLAB and NumPy files."""
    files = [f for group in groups for f in group.files if f.suffix.casefold() in ARRAY_SUFFIXES]
    return {
        f"{name} in {file}": (directory / file, name, value)
        for file in files[:10]
        for name, value in read_variables(directory / file).items()
        if is_stack(value)
    }


def add_stack(
    builder: StudyBuilder, stacks: Stacks, tables: TableCandidates, options: TargetOptions
) -> tuple[str, list[Scan]]:
    """Add a file that contains a whole cohort, and its table. Return its key and its scans."""
    path, name, stack = stacks[builder.choose("Which holds the scans?", sorted(stacks))]
    sizes = [len(stack)] if isinstance(stack, list) else [stack.shape[0], stack.shape[2]]
    table = tables.choose_by_size(builder, sizes)
    table = table or load_candidate_tables([path]).choose_by_size(builder, sizes)
    axis = None
    if len(sizes) == 2 and (not table or sizes[0] == sizes[1]):
        message = f"The array is {format_shape(stack.shape)}. Which axis holds the subjects?"
        axis = builder.choose(message, ["first", "last"])
    spec = DatasetSpec.model_validate(
        {"name": name, "series": path, "variable": name, "people_axis": axis, "positive": "any"}
    )
    locations, _ = locate_in_stack(spec, "series", len(table.cells) if table else None)
    scans = [location.read() for location in locations]
    key = "matrices" if is_matrix(scans[0].values) else confirm_scan_key(builder, scans)
    builder.add(key, path)
    if path.suffix != ".npy":
        builder.add("variable", name)
    if axis:
        builder.add("people_axis", axis)
    order = f"the subjects in {path.name}"
    if not (table and add_subjects_in_order(builder, table, options, order, path)):
        builder.add("match", "order", "the table needs a row per subject, in the file's order")
        add_missing_table(builder, options)
    return key, scans


def confirm_scan_key(builder: StudyBuilder, sample: list[Scan]) -> str:
    """Return `series`, unless every scan is square and the user calls it a directed matrix."""
    if not all(is_asymmetric(scan.values) and not scan.layout for scan in sample):
        return "series"
    shape = format_shape(sample[0].values.shape)
    return builder.choose(f"Each scan is {shape}. What does it hold?", _SQUARE_CHOICES)


def add_format_keys(
    builder: StudyBuilder, key: str, sample: list[Scan], frame_counts: Collection[int]
) -> Scan:
    """Add `values` or `layout`, and return a scan of `sample` as frames × regions.

    `frame_counts` are the lengths of the same subjects' scans on other atlases.
    """
    example = sample[0]
    if key == "matrices" and any(is_asymmetric(scan.values) for scan in sample):
        builder.add("values", RAW_SCALE)
        builder.add("directed", True, "each edge runs from its row to its column")
        return example
    if key == "matrices":
        try:
            infer_cohort_scale(sample)
        except InputError as error:
            is_correlation = _CORRELATION_NAME.search(Path(example.source).name)
            choices = ["correlation"] if is_correlation else _SCALE_DESCRIPTIONS
            builder.add("values", builder.choose(f"{error}\nWhat do the matrices hold?", choices))
        return example
    shape = example.values.shape
    layout: str | None = infer_layout_from_labels(sample)
    if not layout and len({scan.values.shape for scan in sample}) > _MAX_UNNAMED_ATLAS_COUNT:
        layout = infer_layout_from_lengths(sample)
    if not layout and (shape[0] in frame_counts) != (shape[1] in frame_counts):
        layout = "time-by-region" if shape[0] in frame_counts else "region-by-time"
    if not layout:
        layouts = {name: text.format(*shape) for name, text in _LAYOUT_DESCRIPTIONS.items()}
        layout = builder.choose(f"A file is {format_shape(shape)}. What is its layout?", layouts)
    builder.add("layout", layout, "rows by columns")
    return example.transpose() if layout == "region-by-time" else example


def add_region_keys(
    builder: StudyBuilder, example: Scan, groups: list[FileGroup], with_suggestions: bool
) -> None:
    """Add `regions` or `atlas` if the header of `example` determines them."""
    names, aal = example.columns or (), read_atlas(AAL116)
    if len(prefixes := find_atlas_prefixes(names)) > 1:
        prefix = builder.choose("Which atlas?", prefixes)
        builder.add("regions", prefix, "names that start with this")
    elif tuple(name.lstrip("#") for name in names) in (aal.codes, aal.names):
        builder.add("atlas", AAL116)
    elif with_suggestions:
        width = example.values.shape[1]
        builder.suggest("regions", f"1-{width}", "select columns, if files have several atlases")
        atlas = _find_region_table(groups, width) or (AAL116 if width == 116 else "regions.csv")
        builder.suggest("atlas", atlas, "names and networks: an atlas's name, or a region table")


def add_extraction_keys(builder: StudyBuilder, scans: FileGroup, groups: list[FileGroup]) -> None:
    """Add the atlas images for extracting signals from `scans`, and suggest `denoise`."""
    is_surface = scans.files[0].name.casefold().endswith(DENSE_SUFFIX)
    key, example = ("atlas", "atlas.dlabel.nii") if is_surface else ("atlas_image", "atlas.nii.gz")
    images = {
        builder.format_path(group.directory / file): group.directory / file
        for group in groups
        if len(group.files) < 10 and group.key is None
        for file in group.files
        if file.name.endswith(IMAGE_SUFFIXES) and not file.name.startswith("sub-")
        if file.name.endswith(".dlabel.nii") == is_surface
    }
    paths = builder.choose_multiple("Which images are atlases?", sorted(images)) if images else []
    if not paths:
        builder.add(key, example, f"{FILL_IN}: region labels, in the images' space")
    elif len(paths) == 1:
        builder.add(key, images[paths[0]])
    else:
        stems = [strip_extension(images[path].name) for path in paths]
        names = [
            stem if stems.count(stem) == 1 else strip_extension(path)
            for stem, path in zip(stems, paths, strict=True)
        ]
        for section, path in zip(add_atlas_sections(builder, names), paths, strict=True):
            section.add(key, images[path])
    if not is_surface and len(paths) < 2:
        builder.suggest("atlas", AAL116, "or a table of the labels' names and networks")
    denoise = {"strategy": "simple", "high_pass": 0.01, "low_pass": 0.1, "fd_threshold": 0.5}
    builder.suggest("denoise", denoise, "by default, fMRIPrep's images get `simple` and no filter")


def add_denoising_keys(builder: StudyBuilder, scans: FileGroup, groups: list[FileGroup]) -> None:
    """Add the confounds tables of the series `scans`, if any, and denoise series that are raw."""
    candidates, subject_ids = {}, set().union(*scans.ids.values())
    for group in groups:
        is_named = "confounds" in str(group.files[0]).casefold() and len(group.files) > 1
        tasks = {parse_entities(g.files[0]).get("task") for g in (group, scans)} - {None}
        if is_named and group is not scans and len(tasks) < 2 and _has_same_subjects(scans, group):
            with suppress(InputError):
                table = ConfoundsTable.from_file(group.directory / group.files[0])
                candidates[group.find_best_pattern(subject_ids)] = group, table
    if not candidates:
        return
    choice = builder.choose("Which files hold the confounds?", list(candidates))
    group, table = candidates[choice]
    builder.add("confounds_files", group.resolve_pattern(choice), "for `denoise`, and head motion")
    # Denoising pipelines center their output.
    ratios = [abs(np.nanmean(s.values)) / np.nanstd(s.values) for s in scans.sample]
    if np.median(ratios) < 1:
        builder.suggest("denoise", {"strategy": "simple"}, "unless the series are already denoised")
        return
    comment = "the series are not centered, so they seem raw; remove this if they are denoised"
    builder.add("denoise", {"strategy": "simple"}, comment)
    if table.lacks_cosines and not (builder.has_key("tr") or scans.sample[0].stored_tr):
        builder.add("tr", 2.0, f"{FILL_IN}: seconds; `denoise` needs it for the drift terms")


def add_atlas_sections(builder: StudyBuilder, names: list[str]) -> list[StudyBuilder]:
    """Add `atlases`, and return a builder for each of its entries."""
    comment = "the same subjects on each; delete any that you do not need"
    atlases = builder.add_section("atlases", comment)
    keys = [re.sub(r"[^\w.+]+", "-", name.casefold()).strip("-.+") for name in names]
    return list(map(atlases.add_section, keys))


def _drop_duplicate_formats(groups: list[FileGroup]) -> list[FileGroup]:
    """Keep one format per pattern, because DPABI and XCP-D save the same signals in two."""
    by_pattern: dict[str, FileGroup] = {}
    for group in sorted(groups, key=lambda group: group.files[0].suffix not in (".mat", ".tsv")):
        by_pattern.setdefault(strip_extension(group.patterns[0]), group)
    return list(by_pattern.values())


def _group_across_atlases(groups: list[FileGroup]) -> list[list[FileGroup]]:
    """Combine the groups whose patterns differ only in the atlas.

    Non-BIDS groups of the same subjects are also combined if each has a different atlas.
    """
    by_pattern = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.atlas.casefold()):
        by_pattern[group.patterns[0].casefold().replace(group.atlas.casefold(), "")].append(group)
    combined = list(by_pattern.values())
    named = [group for members in combined for group in members if group.atlas]
    has_distinct_atlases = len({group.atlas.casefold() for group in named}) == len(named) > 1
    if has_distinct_atlases and all(
        not group.is_bids and _has_same_subjects(named[0], group) for group in named
    ):
        return [named, *(members for members in combined if not members[0].atlas)]
    return combined


def _has_same_subjects(first: FileGroup, second: FileGroup) -> bool:
    return any(
        2 * len(first_ids & second_ids) > min(len(first_ids), len(second_ids))
        for first_ids, second_ids in product(first.ids.values(), second.ids.values())
    )


def _describe_groups(groups: list[FileGroup]) -> str:
    other_atlases = format_truncated_list(group.atlas for group in groups[1:])
    suffix = f", and likewise on {other_atlases}" if groups[1:] else ""
    return f"{len(groups[0].files):,} files{suffix}"


def _find_region_table(groups: list[FileGroup], region_count: int) -> Path | None:
    paths = (g.directory / file for g in groups if len(g.files) < 10 for file in g.files)
    for path in (path for path in paths if _REGION_TABLE.search(path.name)):
        with suppress(InputError):
            if len(read_atlas(str(path)).names) == region_count:
                return path
    return None
