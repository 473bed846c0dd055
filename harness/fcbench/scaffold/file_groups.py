"""Grouping of a directory's files by name, and inference of each group's path pattern."""

import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from fcbench.cohorts.participants.ids import normalize_id
from fcbench.cohorts.scans.runs import MIN_FRAME_COUNT, is_square, is_symmetric, is_triangular
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list, join_words
from fcbench.readers.arrays import ARRAY_SUFFIXES, get_conn_conditions, read_variables
from fcbench.readers.bids import parse_entities
from fcbench.readers.dispatch import read_scan
from fcbench.readers.files import DENSE_SUFFIX, IMAGE_SUFFIXES, PARCELLATED_SUFFIXES, match_files
from fcbench.readers.scan import Scan
from fcbench.readers.tables import list_distinct_values
from fcbench.scaffold.builder import NONE_CHOICE, StudyBuilder
from fcbench.scaffold.columns import DEMOGRAPHICS
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.limits import MAX_SUBJECTS

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".txt")

_SUFFIXES = (*TABLE_SUFFIXES, *ARRAY_SUFFIXES, *IMAGE_SUFFIXES, ".1d", ".dat", ".netts", ".netcc")
_EXTENSION = re.compile(r"(_\d{3}\.net(cc|ts)|(\.[a-z]+)?\.nii(\.gz)?|\.[^.]*)$", re.IGNORECASE)
_IGNORED_DIRECTORY = re.compile(r"[._]|(sourcedata|freesurfer|figures|anat|RealignParameter)$")
_NON_SIGNAL_NAME = re.compile(
    r"^rp_|^fd_|desc-confounds|_(motion|outliers|design|events)\.tsv|coverage|mixing|orderkey"
    r"|_(scans|sessions|qc|reho|alff|regressors)\b|centerofmass|desc-(covariance|partial)"
    r"|desc-(movement|framewise|dvars|maxdisp|relsdisp|motion)|\.[dp](scalar|label)\.nii"
    r"|^roi_subject\d+_(condition(?!000)|session)\d+\.mat",
    re.IGNORECASE,
)
"""The auxiliary outputs of preprocessing tools."""
_AMBIGUOUS_NAME = re.compile(r"confounds|motion|outliers|design|events", re.IGNORECASE)
"""Usually auxiliary outputs too, but series may be named after what was removed from them."""
_ATLAS = re.compile(
    r"(?<![a-z])(aal(?:\d|[-_]?(?:90|116|166))?|(?:cc|craddock[-_]?)[24]00|dosenbach(?:160)?"
    r"|schaefer(?:2018)?(?:[-_]?\d{1,2}00(?:parcels)?)?(?:[-_]?1?7net(?:works)?)?|power(?:264)?"
    r"|harvard[-_]?oxford|gordon(?:333)?|glasser(?:360)?|brainnetome|bna?246|shen268|msdl"
    r"|yeo(?:[-_]?1?7)?|(?:difumo|basc|mist)[-_]?\d*|destrieux|desikan)(?![a-z\d])",
    re.IGNORECASE,
)
_TOOL_PREFIX = re.compile(r"ROI(Signals_|Correlation_(FisherZ_)?|_Subject)")
_RUN_OR_SESSION = re.compile(
    r"(?<![a-z])((?:run|ses|session|scan|visit|rest)[-_]?)\d{1,2}(?!\d)", re.IGNORECASE
)
_RUN_TOKEN = re.compile(r"(?<![a-z])((run|scan|rest)[-_]?\d{1,2}(?!\d)|dir-[a-z]+)", re.IGNORECASE)
_SESSION_TOKEN = re.compile(r"ses-[a-z0-9]+", re.IGNORECASE)
_PATH_TOKEN = re.compile(r"(?:ses|session|visit|acq)[-_][^\W_]+|[^\W_]+", re.IGNORECASE)
_SUFFIX_AFTER_ID = re.compile(
    r"_Condition\d+$|(?<=\d)[-_.](?!.*sub(ject|j)?[-_]?\d)[a-z]{2,}[\w.-]*$", re.IGNORECASE
)
_LABELED_ID_TEMPLATES = {
    r"(?P<label>[A-Za-z]+)(?P<separator>[-_]?)\d+": "{{label}}{}{{id}}",
    r"\d+(?P<separator>[-_])(?P<label>[A-Za-z]+)": "{{id}}{}{{label}}",
}
_SAMPLE_SIZE = 24
_MAX_CLASS_COUNT = 4
_MAX_VARIANT_COUNT = 20


@dataclass(frozen=True, eq=False)
class FileGroup:
    """Files whose paths differ only in the subject, the run or an enclosing directory."""

    directory: Path
    files: list[Path]
    """Paths relative to `directory`."""
    variant: tuple[str, ...] = ()
    """Parts of the paths, such as `ses-1`, that the patterns must keep."""

    @cached_property
    def conditions(self) -> list[str]:
        """The conditions in CONN's files."""
        if self.files[0].name.startswith("ROI_Subject"):
            with suppress(InputError):
                return list(get_conn_conditions(read_variables(self.directory / self.files[0])))
        return []

    @cached_property
    def sample(self) -> list[Scan]:
        """The plausible scans in an evenly spaced sample of the files."""
        scans, condition = [], next(iter(self.conditions), None)
        for file in self.files[:: max(1, len(self.files) // _SAMPLE_SIZE)]:
            try:
                scans.append(read_scan(self.directory / file, condition=condition))
            except InputError:
                continue
            if scans[-1].values.size > 100_000 and len(scans) > 3:
                break
        return list(filter(_is_plausible_scan, scans))

    @cached_property
    def key(self) -> str | None:
        """The dataset key for these files, or None if they are not a cohort's scans."""
        name = self.files[0].name.casefold()
        is_phenotype = self.files[0].parent.name == "phenotype"  # BIDS's tables of subjects.
        if len(self.files) < 2 or is_phenotype or _NON_SIGNAL_NAME.search(name):
            return None
        if name.endswith(DENSE_SUFFIX):
            return "images"
        if name.endswith(IMAGE_SUFFIXES) and not name.endswith(PARCELLATED_SUFFIXES):
            return "images" if _is_functional_image(self.directory / self.files[0]) else None
        if not self.sample:
            return None
        return "matrices" if is_matrix(self.sample[0].values) else "series"

    @property
    def atlas(self) -> str:
        """The atlas name in the paths, or the empty string."""
        return _parse_atlas_name(self.files[0])

    @property
    def is_bids(self) -> bool:
        return _is_bids(self.files[0])

    @property
    def is_ambiguous(self) -> bool:
        return bool(_AMBIGUOUS_NAME.search(self.files[0].name))

    @property
    def is_standard(self) -> bool:
        """Whether the files are the main output of a known tool."""
        return bool(_TOOL_PREFIX.match(name := self.files[0].name) or "space-MNI" in name)

    @cached_property
    def patterns(self) -> list[str]:
        """Candidate path patterns, the most likely first.

        `{directory}` is a varying directory above the level of `{id}`.
        """
        if self.is_bids:
            return [self._build_bids_pattern()]

        def replace_number(match: re.Match[str]) -> str:
            return match[0] if match[0] in self.variant else f"{match[1]}*"

        paths = [Path(_RUN_OR_SESSION.sub(replace_number, str(file))) for file in self.files]
        if len(set(paths)) < 2:  # Names such as `scan_01` number the subjects.
            paths = self.files
        levels = _list_names_by_level(paths)
        # The IDs are at the outermost of the levels that have the most distinct names.
        id_level = max(range(len(levels)), key=lambda level: len(levels[level]))
        parents = [_build_directory_pattern(names) for names in levels[:id_level]]
        children = [_build_wildcard_pattern(names) for names in levels[id_level + 1 :]]
        id_patterns = _build_id_patterns(levels[id_level])
        return ["/".join([*parents, pattern, *children]) for pattern in id_patterns]

    @property
    def glob(self) -> Path:
        """A pattern without placeholders."""
        levels = _list_names_by_level(self.files)
        return self.directory.joinpath(*map(_build_wildcard_pattern, levels))

    @cached_property
    def ids(self) -> dict[str, set[str]]:
        """The normalized subject IDs that each of `patterns` yields."""
        files = {pattern: match_files(self.resolve_pattern(pattern)) for pattern in self.patterns}
        return {p: {normalize_id(file.fields.get("id", "")) for file in files[p]} for p in files}

    def resolve_pattern(self, pattern: str) -> Path:
        """Make one of `patterns` absolute, with a wildcard for each `{directory}`."""
        return self.directory / pattern.replace("{directory}", "*")

    def find_best_pattern(self, subject_ids: set[str]) -> str:
        """Return the pattern that yields the most of `subject_ids`."""
        return max(self.patterns, key=lambda pattern: len(self.ids[pattern] & subject_ids))

    def find_common_ids(self, subject_ids: set[str]) -> set[str]:
        """Return those of `subject_ids` that the best pattern yields."""
        return subject_ids & self.ids[self.find_best_pattern(subject_ids)]

    def _build_bids_pattern(self) -> str:
        file = self.files[0]
        roots = list(map(_get_bids_root, self.files))
        parts = list(map(_build_directory_pattern, _list_names_by_level(roots)))
        if roots[0] != file.parent:
            variant_directories = [n for n in file.parts[len(parts) : -1] if n in self.variant]
            parts += ["sub-{id}", *variant_directories, "**"]
        return "/".join([*parts, _build_bids_name_pattern(file, self.variant)])


def scan_directory(directory: Path) -> list[FileGroup]:
    """Group the data files under `directory`, the largest group first."""
    files = _list_data_files(directory)
    name_counts = Counter(file.name for file in files)
    directory_sizes = Counter(file.parent for file in files)
    groups = defaultdict(list)
    for file in files:
        # A name that occurs in many small directories identifies the content, not the subject.
        min_count = directory_sizes[file.parent] if re.search(r"\d", file.stem) else 1
        groups[_compute_group_key(file, name_counts[file.name] > min_count)].append(file)
    return [FileGroup(directory, group) for group in sorted(groups.values(), key=len, reverse=True)]


def is_matrix(values: FloatArray) -> bool:
    """Check whether an array is symmetric or triangular, or has a constant diagonal."""
    has_constant_diagonal = is_square(values) and len(np.unique(values.diagonal())) == 1
    return has_constant_diagonal or is_symmetric(values) or is_triangular(values)


def strip_extension(name: str) -> str:
    return _EXTENSION.sub("", name)


def choose_variant(
    builder: StudyBuilder, group: FileGroup, pattern: str, has_table: bool
) -> FileGroup:
    """Prompt for the files to read, if those of one subject differ in more than their run number.

    They may be sessions, pipelines or atlases. Without a table, IDs may repeat between classes, so
    a `{directory}` of `pattern` is part of the ID.
    """
    path_pattern = group.resolve_pattern(pattern)
    if not has_table:
        path_pattern = group.directory / _number_directory_placeholders(pattern)
    tokens_by_subject: dict[tuple[str, ...], dict[Path, Counter[str]]] = defaultdict(dict)
    for file in match_files(path_pattern):
        path = file.path.relative_to(group.directory)
        tokens = Counter(_PATH_TOKEN.findall(_RUN_TOKEN.sub("", str(path))))
        tokens_by_subject[tuple(map(normalize_id, file.fields.values()))][path] = tokens
    variants: dict[Path, tuple[str, ...]] = {}
    for tokens_by_path in tokens_by_subject.values():
        shared = reduce(operator.and_, tokens_by_path.values())
        variants |= {path: tuple(tokens - shared) for path, tokens in tokens_by_path.items()}
    counts = Counter(filter(None, variants.values()))
    subgroups = {}
    for variant in sorted(variant for variant, _ in counts.most_common(_MAX_VARIANT_COUNT)):
        files = [
            path
            for tokens_by_path in tokens_by_subject.values()
            for path, tokens in tokens_by_path.items()
            if variants[path] == variant or (not variants[path] and tokens >= Counter(variant))
        ]
        subgroups[" ".join(variant)] = FileGroup(group.directory, files, variant)
    choices = {name: f"{len(subgroup.files):,} files" for name, subgroup in subgroups.items()}
    message = "Subjects have files of several sessions or versions. Which are to be read?"
    pooled = {"all": "pool them as runs"}
    are_sessions = len(choices) > 1 and all(map(_SESSION_TOKEN.fullmatch, choices))
    if not (are_sessions and (has_table or "{directory}" not in pattern)):
        return subgroups.get(builder.choose(message, choices | pooled), group)
    # The pattern matches every session, so that reliability can use those that are not selected.
    choice = builder.choose(message, choices | pooled | {"change": "subtract one from another"})
    if choice != "all" and not builder.has_key("session"):
        _add_session(builder, choice, list(choices))
    return group


def _add_session(builder: StudyBuilder, choice: str, tokens: list[str]) -> None:
    """Add `session` for `choice`, which is `change` or one of `tokens`, such as `ses-1`."""
    names = {token: token.partition("-")[2] for token in tokens}
    if choice in names:
        builder.add("session", names[choice], "or {change: [BASELINE, FOLLOW_UP]}")
        return
    baseline = names.pop(builder.choose("Which session is the baseline?", tokens))
    follow_up = names[builder.choose("Which session is the follow-up?", list(names))]
    builder.add("session", {"change": [baseline, follow_up]}, "the second minus the first")


def add_label_placeholder(builder: StudyBuilder, pattern: Path) -> Path:
    """Put `{label}` in place of a directory, a word of its name, or a part of the ID."""
    text = _number_directory_placeholders(str(pattern))
    files = match_files(Path(text))
    ids = [file.fields.get("id", "") for file in files]
    candidates = {}
    for placeholder, field in re.findall(r"(\{(directory\d+)\})", text):
        names = list_distinct_values(file.fields[field] for file in files)
        for labels, replacement in _find_directory_labels(names):
            candidates[format_truncated_list(labels, 25)] = text.replace(placeholder, replacement)
    for labels, replacement in _find_id_labels(ids):
        candidates.setdefault(format_truncated_list(labels, 25), text.replace("{id}", replacement))
    if not candidates:
        return _choose_label_in_id(builder, pattern, ids)
    message = "Which of these names in the paths are the classes?"
    text = candidates[builder.choose(message, candidates)]
    # The first other varying part that does not contain the label is the site.
    for field in re.findall(r"\{(directory\d+|word\d+)\}", text):
        pairs = {(file.fields["label"], file.fields[field]) for file in match_files(Path(text))}
        repeats_label = all(label.casefold() in value.casefold() for label, value in pairs)
        text = text.replace(f"{{{field}}}", "*" if repeats_label or "{site}" in text else "{site}")
    return Path(text)


def _list_data_files(directory: Path) -> list[Path]:
    files, visited = [], set()
    for parent, children, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(name for name in children if not _IGNORED_DIRECTORY.match(name))
        files += [
            Path(parent).relative_to(directory) / name
            for name in sorted(names)
            if name.casefold().endswith(_SUFFIXES) and name[0] not in ".~"
        ]
        if len(files) + len(visited) > 20 * MAX_SUBJECTS:
            raise InputError(
                f"{directory} contains too many files. Specify the directory of one cohort."
            )
    return files


def _compute_group_key(file: Path, has_shared_name: bool) -> tuple[object, ...]:
    """Compute a key that is equal for the corresponding files of all subjects and runs."""
    atlas = _parse_atlas_name(file)
    if _is_bids(file):
        return len(_get_bids_root(file).parts), _build_bids_name_pattern(file), atlas
    tool = _TOOL_PREFIX.match(file.name)
    stem, prefix = strip_extension(file.name), ""
    extension = file.name.removeprefix(stem)
    for name in file.parts[:-1]:
        # A subject's directory name may contain the class, as `patient01` does.
        if re.search(r"\d{2}", name) and name in stem and not _parse_atlas_name(Path(name)):
            stem = stem.replace(name, "00")
            prefix = re.split(r"\d", stem)[0]
    stem_without_run = _RUN_OR_SESSION.sub("", stem)
    if match := _SUFFIX_AFTER_ID.search(stem_without_run):
        suffix = match[0]
    else:
        suffix = stem_without_run if has_shared_name else ""
    is_numbered = bool(re.search(r"\d{2}|\d$|\d[-_.]", stem)) or has_shared_name
    is_auxiliary = bool(_NON_SIGNAL_NAME.search(file.name) or _AMBIGUOUS_NAME.search(file.name))
    content_key = extension, tool and tool[0], atlas, is_numbered, is_auxiliary
    return len(file.parts), prefix, suffix, *content_key


def _parse_atlas_name(file: Path) -> str:
    entities = parse_entities(file)
    if atlas := entities.get("atlas") or entities.get("seg"):
        return atlas
    match = re.search(r"_rois_([a-z]+\d*)$", file.stem) or _ATLAS.search(file.name)
    match = match or _ATLAS.search(str(file.parent))
    return match[1] if match else ""


def _is_plausible_scan(scan: Scan) -> bool:
    if any(re.fullmatch(DEMOGRAPHICS, name, re.IGNORECASE) for name in scan.columns or ()):
        return False
    return bool(min(scan.values.shape) > 2 and max(scan.values.shape) >= MIN_FRAME_COUNT)


def _is_functional_image(path: Path) -> bool:
    from fcbench.readers.nifti import open_image  # Slow to import.

    with suppress(InputError), open_image(path) as image:
        return bool(image.ndim == 4 and image.shape[3] >= MIN_FRAME_COUNT)
    return False


def _is_bids(file: Path) -> bool:
    return file.name.startswith("sub-") and len(parse_entities(file)) > 1


def _get_bids_root(file: Path) -> Path:
    """Return the parent of the `sub-*` directory or, without one, of the file."""
    return Path(*takewhile(lambda name: not name.startswith("sub-"), file.parent.parts))


def _build_bids_name_pattern(file: Path, variant: tuple[str, ...] = ()) -> str:
    """Build a name pattern with a wildcard wherever session and run entities may occur."""
    suffix = re.sub(
        r"((?:ses|run|dir|acq)-[a-zA-Z0-9]+)_",
        lambda entity: f"{entity[0]}*" if entity[1] in variant else "",
        file.name.partition("_")[2],
    )
    suffix = re.sub(
        r"(?<![^_*])(ses|run)-[a-zA-Z0-9]+(?=\.)",
        lambda entity: entity[0] if entity[0] in variant else f"{entity[1]}-*",
        suffix,
    )
    return "sub-{id}_*" + re.sub(r"(?<![^*])(task-[a-zA-Z0-9]+_)", r"\1*", suffix)


def _list_names_by_level(paths: list[Path]) -> list[list[str]]:
    """List the distinct names at each level of `paths`, which have the same depth."""
    return [sorted(set(names)) for names in zip(*(path.parts for path in paths), strict=True)]


def _build_directory_pattern(names: list[str]) -> str:
    return names[0] if len(names) == 1 else "{directory}"


def _build_wildcard_pattern(names: list[str]) -> str:
    return names[0] if len(names) == 1 else "*".join(_find_common_affixes(names))


def _build_id_patterns(names: list[str]) -> list[str]:
    """Build the candidate patterns for the level that contains the IDs.

    The ID is the varying part with or without the prefix, its last number, or all but that number.
    """
    prefix, suffix = _find_common_affixes(names)
    tool = _TOOL_PREFIX.match(prefix)
    patterns = [f"{start}{{id}}{suffix}" for start in (tool[0] if tool else prefix, prefix, "")]
    varying_parts = [name[len(prefix) : len(name) - len(suffix)] for name in names]
    separators = [set(re.findall(r"([-_])\d+$", part)) for part in varying_parts]
    for separator in set.intersection(*separators):
        patterns += [f"{prefix}*{separator}{{id}}{suffix}", f"{prefix}{{id}}{separator}*{suffix}"]
    return list(dict.fromkeys(patterns))


def _find_common_affixes(names: list[str]) -> tuple[str, str]:
    """Find the common prefix and suffix of `names`, without splitting a word or a number."""
    prefix = _find_common_prefix(names)
    if not all(name[len(prefix) :][:1].isdigit() for name in names):
        prefix = re.sub(r"[a-zA-Z0-9]+$", "", prefix)
    prefix = prefix.rstrip("0123456789")
    suffix = _find_common_prefix([name[len(prefix) :][::-1] for name in names])[::-1]
    return prefix, re.sub(r"^[a-zA-Z0-9]+", "", suffix)


def _find_common_prefix(names: list[str]) -> str:
    first, last = min(names), max(names)
    return next(first[:end] for end in range(len(first), -1, -1) if last.startswith(first[:end]))


def _number_directory_placeholders(pattern: str) -> str:
    """Replace each `{directory}` with `{directory0}`, `{directory1}` and so on."""
    indices = count()
    return re.sub(r"\{directory\}", lambda _: f"{{directory{next(indices)}}}", pattern)


def _find_directory_labels(names: list[str]) -> Iterator[tuple[list[str], str]]:
    """Yield (labels, pattern) for each varying word, as in `AD_Beijing`, and the full names."""
    tokenized = [re.split(r"([-_ ])", name) for name in names]  # Odd indices are separators.
    words = [list_distinct_values(tokens) for tokens in zip(*tokenized, strict=False)]
    varying_indices = [index for index, values in enumerate(words) if len(values) > 1]
    is_regular = len(set(map(len, tokenized))) == 1 and not any(i % 2 for i in varying_indices)
    label_indices = [i for i in varying_indices if is_regular and len(words[i]) <= _MAX_CLASS_COUNT]
    for label_index in label_indices:
        parts = [
            f"{{word{index}}}" if index in varying_indices else token
            for index, token in enumerate(tokenized[0])
        ]
        parts[label_index] = "{label}"
        yield words[label_index], "".join(parts)
    if all(len(words[index]) < len(names) for index in label_indices):
        yield names, "{label}"


def _find_id_labels(ids: list[str]) -> Iterator[tuple[list[str], str]]:
    """Yield (labels, pattern) for IDs such as `patient01` or `01_patient`."""
    for regex, template in _LABELED_ID_TEMPLATES.items():
        matches = [match for subject_id in ids if (match := re.fullmatch(regex, subject_id))]
        labels = list_distinct_values(match["label"] for match in matches)
        separators = {match["separator"] for match in matches}
        is_uniform = len(matches) == len(ids) and len(separators) == 1
        if is_uniform and 2 <= len(labels) <= _MAX_CLASS_COUNT:
            yield labels, template.format(separators.pop())


def _choose_label_in_id(builder: StudyBuilder, pattern: Path, ids: list[str]) -> Path:
    """Prompt for the part of IDs such as `S1-2-0001` that is the class, if any."""
    regex = re.compile(r"([^-_]+)([-_])(?:([^-_]+)\2)?[^-_]+")
    parts = [match.groups("") for match in map(regex.fullmatch, ids) if match]
    if len(parts) < len(ids) or len({separator for _, separator, _ in parts}) != 1:
        return pattern
    first_parts, (separator, *_), second_parts = zip(*parts, strict=True)
    choices = {
        position: join_words(labels, "or")
        for position, cells in (("first", first_parts), ("second", second_parts))
        if 2 <= len(labels := list_distinct_values(cells)) <= _MAX_CLASS_COUNT
    }
    message = f"Which part of an ID such as {ids[0]} is the diagnosis?"
    position = builder.choose(message, choices | {NONE_CHOICE: ""})
    if position == NONE_CHOICE:
        return pattern
    fields = ["{label}", "{id}"] if position == "first" else ["{site}", "{label}", "{id}"]
    return Path(str(pattern).replace("{id}", separator.join(fields)))
