"""`generate_dataset_yaml`, which describes a directory of data as an entry of `datasets`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fcbench.cohorts.participants.ids import are_consecutive, normalize_id
from fcbench.errors import InputError
from fcbench.readers.files import match_files
from fcbench.scaffold.builder import Prompt, StudyBuilder
from fcbench.scaffold.columns import (
    TargetOptions,
    add_classes,
    add_columns,
    add_missing_table,
    choose_target_column,
)
from fcbench.scaffold.file_groups import (
    FileGroup,
    add_label_placeholder,
    choose_variant,
    scan_directory,
)
from fcbench.scaffold.participants import (
    TableCandidates,
    add_subjects_in_order,
    build_unmatched_error,
    discover_tables,
    load_provided_tables,
    match_by_id,
)
from fcbench.scaffold.scans import (
    add_atlas_sections,
    add_denoising_keys,
    add_extraction_keys,
    add_format_keys,
    add_region_keys,
    add_stack,
    choose_scans,
    confirm_scan_key,
    find_stacks,
)
from fcbench.scaffold.templates import TemplateDatasets, add_template_stack, select_abide_cohorts

_DUAL_REGRESSION_PREFIX = "dr_stage1_subject"


def generate_dataset_yaml(
    directory: Path,
    *,
    relative_to: Path,
    prompt: Prompt,
    target_options: TargetOptions | None = None,
    participants: Sequence[Path] = (),
    template_datasets: TemplateDatasets = (),
) -> str:
    """Generate a commented `datasets` section. Values that the user must supply say `FILL IN`.

    Parameters
    ----------
    directory
        The directory that contains the scans.
    relative_to
        The directory of the study file.
    prompt
        Called as `prompt(message, choices)` for each choice that the files do not determine.
    target_options
        The target options from the command line.
    participants
        The participants tables. By default, `directory` and its parent are searched.
    template_datasets
        The cohorts of a paper's template. Those that `directory` contains are selected.
    """
    directory = directory.resolve()
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    groups, options = scan_directory(directory), target_options or TargetOptions()
    if participants:
        tables = load_provided_tables(participants, options.column)
    else:
        tables = discover_tables(directory, groups)
    if options.column:
        tables.require_column(options.column)
    builder = StudyBuilder(relative_to, prompt)
    has_labels = tables.tables or options.column or options.labels
    if has_labels or not add_template_stack(builder, directory, groups, template_datasets):
        _add_dataset(builder, directory, groups, tables, options)
    entries = select_abide_cohorts(builder, template_datasets) or [builder]
    return "datasets:\n" + "".join(entry.to_yaml() for entry in entries)


def _add_dataset(
    builder: StudyBuilder,
    directory: Path,
    groups: list[FileGroup],
    tables: TableCandidates,
    options: TargetOptions,
) -> None:
    builder.add("name", directory.name)
    scan_groups = choose_scans(builder, groups)
    if not scan_groups and (stacks := find_stacks(directory, groups)):
        key, scans = add_stack(builder, stacks, tables, options)
        example = add_format_keys(builder, key, scans, ())
        add_region_keys(builder, example, groups, with_suggestions=True)
    elif scan_groups := scan_groups or choose_scans(builder, groups, ambiguous=True):
        key = _add_files(builder, scan_groups, groups, tables, options)
        if key == "images":
            add_extraction_keys(builder, scan_groups[0], groups)
        elif key == "series":
            add_denoising_keys(builder, scan_groups[0], groups)
    else:
        raise InputError(
            f"found no scans in {directory}: no series, matrices or images of several subjects, in "
            "files with similar names, and no file with a cell array or 3-D array of subjects. "
            "Specify the directory of a whole cohort, or write the study as docs/data.md describes."
        )
    other_names = [group.files[0].name for group in groups if group not in scan_groups]
    has_confounds = any("confounds" in name for name in other_names)
    if key == "series" and has_confounds and not builder.has_key("confounds_files"):
        builder.add_comment(
            "Series are analysed as they are: the confounds files in this directory are not "
            "regressed out. If the series need that, add `confounds_files` and `denoise`."
        )
    if key == "series" and not builder.has_key("tr"):
        builder.suggest("tr", 2.0, "seconds; needed for windows that are given in seconds")
    if key != "matrices":
        builder.suggest("drop_frames", 5, "drop the first frames of each run")


def _add_files(
    builder: StudyBuilder,
    scan_groups: list[FileGroup],
    all_groups: list[FileGroup],
    tables: TableCandidates,
    options: TargetOptions,
) -> str:
    """Add scans that have files per subject, with one group per atlas. Return their key."""
    key, match = str(scan_groups[0].key), None
    if key == "series":
        key = confirm_scan_key(builder, scan_groups[0].sample)
    if _has_ids(scan_groups[0]):
        match = match_by_id(builder, tables, _find_shared_ids(scan_groups), options)
    patterns = [
        group.find_best_pattern(match.subject_ids) if match else group.patterns[0]
        for group in scan_groups
    ]
    scan_groups = [
        choose_variant(builder, group, pattern, has_table=bool(match))
        for group, pattern in zip(scan_groups, patterns, strict=True)
    ]
    names = [group.atlas for group in scan_groups]
    builders = add_atlas_sections(builder, names) if len(names) > 1 else [builder]
    sections = dict(zip(scan_groups, builders, strict=True))

    if match and (resolved_options := choose_target_column(builder, match.table.cells, options)):
        subject_ids = match.subject_ids
        for group, section in sections.items():
            section.add(key, group.resolve_pattern(group.find_best_pattern(subject_ids)))
        match.table.add_keys(builder)
        builder.add("id", match.id_column, "matched with {id} in the path")
        ids = match.table.cells[match.id_column].map(normalize_id)
        has_scans = ids.isin(scan_groups[0].find_common_ids(subject_ids))
        file_id_column = match.id_column if key == "series" else None
        add_columns(builder, match.table.cells, has_scans, resolved_options, file_id_column)
    else:
        unmatched_tables = TableCandidates([]) if match else tables
        _add_unmatched_files(builder, key, sections, unmatched_tables, options)

    frame_counts: set[int] = set()
    for group, section in sections.items():
        if len(conditions := group.conditions) > 1:
            section.add("condition", builder.choose("Which of CONN's conditions?", conditions))
        if group.key != "images":
            example = add_format_keys(section, key, group.sample, frame_counts)
            add_region_keys(section, example, all_groups, with_suggestions=len(sections) == 1)
            frame_counts.add(len(example.values))
    return key


def _add_unmatched_files(
    builder: StudyBuilder,
    key: str,
    sections: Mapping[FileGroup, StudyBuilder],
    tables: TableCandidates,
    options: TargetOptions,
) -> None:
    """Add files whose IDs match no table. Labels come from the paths, or from rows in order."""
    first_group = next(iter(sections))
    for group, section in sections.items():
        path = add_label_placeholder(builder, group.directory / group.patterns[0])
        section.add(key, path)
    subjects = dict.fromkeys((f.fields.get("label"), f.fields.get("id")) for f in match_files(path))
    labels = [label for label, _ in subjects if label]
    if not labels and are_consecutive(ids := next(iter(first_group.ids.values()))):
        table = tables.choose_by_size(builder, [len(ids)])
        if table and add_subjects_in_order(builder, table, options, "the files' numbers"):
            return
    if tables.is_user_provided:
        raise build_unmatched_error(builder, tables.tables[0], _find_shared_ids(list(sections))[0])
    if labels and not options.target:
        add_classes(builder, labels, options, labels)
        return
    if not _has_ids(first_group):
        builder.add("match", "order", "the table needs a row per subject, in the files' order")
    add_missing_table(builder, options)


def _has_ids(group: FileGroup) -> bool:
    # FSL numbers its files from 0, so each number would match another subject's ID.
    return not group.files[0].name.startswith(_DUAL_REGRESSION_PREFIX)


def _find_shared_ids(groups: list[FileGroup]) -> list[set[str]]:
    """Find the IDs that all `groups` have, for each candidate pattern of the first group."""
    id_sets = list(groups[0].ids.values())
    shared = (ids.intersection(*(g.find_common_ids(ids) for g in groups[1:])) for ids in id_sets)
    return list(filter(None, shared)) or id_sets
