"""Loading an entry of a study's `datasets` as a validated cohort, on one or several atlases."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast, overload

import numpy as np
import pandas as pd
from pydantic import ValidationError

from fcbench.cohorts.cohort import (
    MOTION_MEASURE,
    Cohort,
    Exclusion,
    Finding,
    Quality,
    SessionReader,
)
from fcbench.cohorts.participants.ids import (
    build_identity,
    compute_group_codes,
    compute_natural_sort_key,
    match_ids,
    normalize_id,
)
from fcbench.cohorts.participants.selection import (
    TARGET_COLUMN,
    Participants,
    extract_attributes,
    extract_confounds,
    extract_motion,
    select_participants,
)
from fcbench.cohorts.participants.targets import MISSING_TARGET_MESSAGE
from fcbench.cohorts.scans.loading import LoadedScans, load_scans
from fcbench.cohorts.screening.checks import drop_counters, screen_cohort
from fcbench.cohorts.screening.quality import check_quality
from fcbench.cohorts.simulation import simulate_cohort
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError, prefix_errors
from fcbench.formatting import (
    describe_scans_key,
    format_truncated_list,
    join_words,
    parse_scans_key,
)
from fcbench.schema import format_validation_errors
from fcbench.tasks.regression import RegressionTask
from fcbench.tasks.task import Target, Task
from fcbench_services.domain.people import Person

SIMULATED_FINDING = Finding(
    kind="simulated",
    text="This cohort is simulated, so its results do not apply to real subjects.",
    in_verdict=True,
)


class DatasetParser:
    """Parses a dataset's confounds and scans, inferring their format from the whole cohort."""

    def parse_confounds(self, spec: DatasetSpec, participants: Participants) -> pd.DataFrame:
        return extract_confounds(spec, participants)

    def read_scans(
        self, spec: DatasetSpec, participants: Participants, trs: pd.Series
    ) -> LoadedScans:
        return load_scans(spec, participants, trs, drop_counters)


@overload
def load_cohort(spec: DatasetSpec, labelled: Literal[True] = True) -> Cohort: ...
@overload
def load_cohort(spec: DatasetSpec, labelled: Literal[False]) -> Cohort[None]: ...
def load_cohort(spec: DatasetSpec, labelled: bool = True) -> Cohort[Any]:
    """Read and check a dataset. Unless `labelled`, no target is read, nor excludes a subject.

    One `InputError` lists all invalid files.
    """
    if labelled and spec.outcomes:
        raise ValueError(f"dataset {spec.name} has several outcomes; call load_cohorts")
    with prefix_errors(f"dataset {spec.name}"):
        return load_atlases(spec.specs_by_atlas, labelled)


def load_cohorts(spec: DatasetSpec, denoising_labels: Sequence[str] = ()) -> list[Cohort]:
    """Return a cohort for each of `spec.cohort_names`. The files are screened once.

    Each also has the scans for those of the study's `denoising_labels` that can apply.
    """
    with prefix_errors(f"dataset {spec.name}"):
        by_atlas = _load_by_atlas(spec.build_scan_specs(denoising_labels), labelled=True)
        if not spec.outcomes:
            return [cast(Cohort, _check_atlases(by_atlas))]
        return [
            _check_atlases({a: _select_outcome(c, index, name) for a, c in by_atlas.items()})
            for index, name in enumerate(spec.cohort_names)
        ]


def _select_outcome(cohort: Cohort[Any], index: int, name: str) -> Cohort:
    """Return the cohort of the subjects who have a value of outcome `index`."""
    values = cohort.outcomes.iloc[:, index].loc[list(cohort.ids)]
    selected = replace(
        cohort,
        name=name,
        target=values.to_numpy(float),
        task=RegressionTask(name=str(values.name)),
        outcomes=pd.DataFrame(),
        outcome_of=cohort.name,
    ).exclude_subjects(dict.fromkeys(np.flatnonzero(values.isna()), f"no value of {values.name}"))
    _require_subjects(selected.task, selected.target, len(selected), selected.excluded)
    return replace(selected, excluded=_sort_exclusions(selected.excluded))


def load_atlases(
    datasets: Mapping[str, DatasetSpec],
    labelled: bool,
    parsers: Mapping[str, DatasetParser] | None = None,
) -> Cohort[Target | None]:
    """Load the subjects that are in all `datasets`, which are `DatasetSpec.specs_by_atlas`."""
    return _check_atlases(_load_by_atlas(datasets, labelled, parsers))


def _check_atlases[T: Target | None](cohorts: Mapping[str, Cohort[T]]) -> Cohort[T]:
    return join_atlases({key: check_quality(cohort) for key, cohort in cohorts.items()})


def _is_variant(key: str, keys: Collection[str]) -> bool:
    """Check whether `key` only denoises another of `keys` differently."""
    atlas, denoising = parse_scans_key(key)
    return bool(denoising) and atlas in keys


def _load_by_atlas(
    datasets: Mapping[str, DatasetSpec],
    labelled: bool,
    parsers: Mapping[str, DatasetParser] | None = None,
) -> dict[str, Cohort[Target | None]]:
    """Return a screened cohort for each key of `Cohort.scans`. All have the same subjects."""
    cohorts = {}
    for key, dataset in datasets.items():
        parser = parsers[key] if parsers else DatasetParser()
        with _prefix_scans_key(key):
            cohorts[key] = _load_single_atlas(dataset, labelled, parser)
    if len(cohorts) > 1:
        cohorts = _select_common_subjects(cohorts)
    for key, cohort in cohorts.items():
        if _is_variant(key, cohorts):
            cohorts[key] = replace(cohort, groups=cohorts[parse_scans_key(key)[0]].groups)
        else:
            with _prefix_scans_key(key):
                cohorts[key] = screen_cohort(cohort)
    return cohorts


def _prefix_scans_key(key: str) -> AbstractContextManager[None]:
    location = describe_scans_key(key).removeprefix(" on").lstrip()
    return prefix_errors(location) if location else nullcontext()


def _load_single_atlas(
    spec: DatasetSpec, labelled: bool, parser: DatasetParser
) -> Cohort[Target | None]:
    if spec.abide is not None:
        from fcbench.cohorts.abide import TERMS_OF_USE, download_abide

        cohort = _build_cohort(download_abide(spec, spec.abide), labelled, parser)
        return replace(cohort, notes=(TERMS_OF_USE, *cohort.notes))
    if spec.simulate is not None:
        cohort = _build_cohort(_simulate_dataset(spec), labelled, parser)
        return cohort.with_findings(SIMULATED_FINDING)
    has_target_keys = spec.positive or spec.classes or spec.labels or spec.target_key == "target"
    if labelled and isinstance(spec.data, Path) and not has_target_keys:
        raise InputError(f"{MISSING_TARGET_MESSAGE}.")
    return _build_cohort(spec, labelled, parser)


def _build_cohort(
    spec: DatasetSpec, labelled: bool, parser: DatasetParser
) -> Cohort[Target | None]:
    participants = select_participants(spec, labelled)

    def encode_targets(targets: pd.Series, excluded: Sequence[Exclusion]) -> Target | None:
        target = participants.task.encode(targets) if labelled else None
        _require_subjects(participants.task, target, len(targets), excluded)
        return target

    encode_targets(participants.rows[TARGET_COLUMN], participants.excluded)  # Fail before reading.
    attributes = extract_attributes(spec, participants)
    confounds = parser.parse_confounds(spec, participants)
    motion = extract_motion(spec, participants, is_required=labelled)
    loaded = parser.read_scans(spec, participants, attributes["tr"])
    motion = loaded.motion if motion is None else motion
    ids, excluded = list(loaded.ids), [*participants.excluded, *loaded.excluded]
    attributes = attributes.loc[ids]
    target = encode_targets(attributes["target"], excluded)
    if "/" in ids[0] and spec.participants is None and spec.group is None:
        loaded.notes.append(
            "IDs repeat between classes or sites, and were treated as different subjects. If they "
            "are the same subjects, add `group: id`."
        )
    identities = tuple(
        build_identity("" if participants.is_numbered else subject_id, group)
        for subject_id, group in zip(ids, attributes["group"], strict=True)
    )
    sessions = {
        name: _build_session_reader(spec, participants, name, parser, attributes["tr"], loaded)
        for name in participants.sessions
    }
    cohort = Cohort(
        name=spec.name,
        ids=loaded.ids,
        scans={"": replace(loaded.scans, sessions=sessions)},
        target=target,
        sites=tuple(attributes["site"]),
        groups=compute_group_codes(identities),
        identities=identities,
        confounds=confounds.loc[ids].reset_index(drop=True),
        motion=None if motion is None else motion.reindex(ids).to_numpy(float),
        task=participants.task,
        session=spec.session_names,
        outcomes=participants.outcomes,
        excluded=_sort_exclusions(excluded),
        notes=tuple(loaded.notes),
    )
    return cohort.with_findings(*participants.findings, *loaded.findings)


def _build_session_reader(
    spec: DatasetSpec,
    participants: Participants,
    name: str,
    parser: DatasetParser,
    trs: pd.Series,
    loaded: LoadedScans,
) -> SessionReader:
    """Defer reading session `name`, so that it costs nothing and cannot fail unless it is used."""
    # One session's files alone could suggest another layout or scale than those in `loaded`.
    formats = {"session": None, "layout": loaded.scans.layout, "values": loaded.scans.scale}
    locations = {i: runs for i, runs in participants.sessions[name].items() if i in trs.index}
    region_names = loaded.scans.regions.names

    @cache
    def read_subjects() -> dict[str, Person]:
        if not locations:
            return {}
        selected = replace(participants, locations=locations)
        with prefix_errors(f"dataset {spec.name}: session {name}"):
            session = parser.read_scans(spec.model_copy(update=formats), selected, trs)
            if session.scans.regions.names != region_names:
                raise InputError("its files have other regions than the selected files.")
        return dict(zip(session.ids, session.scans.subjects, strict=True))

    return lambda ids: {a: read_subjects()[b] for a, b in match_ids(ids, read_subjects()).items()}


def _sort_exclusions(excluded: Iterable[Exclusion]) -> tuple[Exclusion, ...]:
    return tuple(sorted(excluded, key=lambda e: (compute_natural_sort_key(e.id), e.reason)))


def _require_subjects(
    task: Task, target: Target | None, subject_count: int, excluded: Sequence[Exclusion]
) -> None:
    """Reject a cohort that lacks a class or, if it has no `target`, that is empty."""
    if target is None:
        missing_targets = "" if subject_count else "subjects"
    else:
        missing_targets = task.describe_missing_targets(target)
    if missing_targets:
        reasons = Counter(exclusion.reason for exclusion in excluded).most_common()
        raise InputError(
            f"no {missing_targets} are left. Excluded: "
            f"{format_truncated_list((f'{count} for {reason!r}' for reason, count in reasons), 5)}."
        )


def _simulate_dataset(spec: DatasetSpec) -> DatasetSpec:
    try:
        cohort = simulate_cohort(**spec.simulate or {})
    except ValidationError as error:
        messages = format_validation_errors(error, spec.simulate or {})
        raise InputError(f"`simulate`: {'; '.join(messages)}.") from error
    return spec.model_copy(
        update={
            "series": cohort.series,
            **cohort.task.to_dataset_keys(cohort.target),
            "sites": tuple(cohort.sites) if len(set(cohort.sites)) > 1 else None,
            "tr": spec.tr or cohort.tr,
            "layout": "time-by-region",
        }
    )


def _select_common_subjects[T: Target | None](
    cohorts: Mapping[str, Cohort[T]],
) -> dict[str, Cohort[T]]:
    """Restrict each atlas's cohort to the subjects on all atlases, with one list of exclusions."""
    counts = (Counter(map(normalize_id, cohort.ids)) for cohort in cohorts.values())
    ambiguous_ids = {key for count in counts for key in count if count[key] > 1}

    def normalize(subject_id: str) -> str:
        """Match IDs across atlases, but keep one atlas's IDs distinct."""
        return subject_id if (key := normalize_id(subject_id)) in ambiguous_ids else key

    common_ids = set.intersection(*({*map(normalize, cohort.ids)} for cohort in cohorts.values()))
    if not common_ids:
        examples = (f"{name} has {format_truncated_list(c.ids, 2)}" for name, c in cohorts.items())
        raise InputError(
            f"`atlases`: no subject is on all of them. {join_words(examples)}. Check the IDs."
        )
    excluded = _sort_exclusions(_merge_exclusions(cohorts, normalize))
    selected = {}
    for name, cohort in cohorts.items():
        rows = [row for row, key in enumerate(map(normalize, cohort.ids)) if key not in common_ids]
        remaining = cohort.exclude_subjects(dict.fromkeys(rows, ""))
        selected[name] = replace(remaining, excluded=excluded)
    (first_name, first), *others = selected.items()
    for name, other in others:  # Targets from directory names can differ.
        if ids := [first.ids[row] for row in np.flatnonzero(first.target != other.target)]:
            raise InputError(
                f"`atlases`: the {first.task.target_column} of {format_truncated_list(ids)} is not "
                f"the same on {first_name} as on {name}. Check where their files are."
            )
    _require_subjects(first.task, first.target, len(first), excluded)
    return selected


def _merge_exclusions(
    cohorts: Mapping[str, Cohort[Any]], normalize: Callable[[str], str]
) -> Iterator[Exclusion]:
    """Yield one exclusion per subject. Its reason names the atlas, unless it applies to all."""
    recorded = {atlas: {normalize(e.id): e for e in c.excluded} for atlas, c in cohorts.items()}
    included = {atlas: set(map(normalize, cohort.ids)) for atlas, cohort in cohorts.items()}
    all_ids = (i for c in cohorts.values() for i in (*c.ids, *(e.id for e in c.excluded)))
    for key, subject_id in {normalize(raw_id): raw_id for raw_id in all_ids}.items():
        if atlases := [atlas for atlas in cohorts if key not in included[atlas]]:
            exclusions = [recorded[a].get(key, Exclusion(subject_id, "no file")) for a in atlases]
            first = exclusions[0]
            is_everywhere = [e.kind for e in exclusions] == [first.kind] * len(cohorts)
            suffix = "" if is_everywhere else describe_scans_key(atlases[0])
            yield replace(first, kind=first.kind + suffix)


def join_atlases[T: Target | None](cohorts: Mapping[str, Cohort[T]]) -> Cohort[T]:
    """Combine a cohort for each key of `Cohort.scans`. All have the same subjects, in order."""
    atlases = {key: cohort for key, cohort in cohorts.items() if not _is_variant(key, cohorts)}
    joined = next(iter(atlases.values()))
    if "" not in atlases:
        codes = zip(*(cohort.groups for cohort in atlases.values()), strict=True)
        joined = replace(
            joined,
            groups=compute_group_codes([list(enumerate(subject_codes)) for subject_codes in codes]),
            motion=next((c.motion for c in atlases.values() if c.motion is not None), None),
            quality=_join_quality(atlases),
        )
    notes = list(_scope_notes(cohorts, atlases))
    findings = {finding.text: finding for c in cohorts.values() for finding in c.findings}
    return replace(
        joined,
        scans={key: cohort.first_scans for key, cohort in cohorts.items()},
        notes=tuple(scope + text for scope, text in notes),
        findings=tuple(
            findings[text].model_copy(update={"text": scope + text})
            for scope, text in notes
            if text in findings
        ),
    )


def _scope_notes(
    cohorts: Mapping[str, Cohort[Any]], atlases: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield a prefix and each distinct note. The prefix names its scans, unless all have it."""
    for note, names in locate_in_atlases({atlas: cohorts[atlas].notes for atlas in atlases}):
        yield f"On {join_words(names)}: " if names else "", note
    variant_notes = {
        key: [note for note in cohort.notes if note not in cohorts[parse_scans_key(key)[0]].notes]
        for key, cohort in cohorts.items()
        if key not in atlases
    }
    for note, keys in locate_in_atlases(variant_notes):
        parts = zip(*map(parse_scans_key, keys or variant_notes), strict=True)
        names, labels = (list(dict.fromkeys(values)) for values in parts)
        suffix = f" on {join_words(names)}" if len(names) < len(atlases) else ""
        yield f"With denoise {join_words(labels, 'or')}{suffix}: ", note


def locate_in_atlases[Item: Hashable](
    items: Mapping[str, Sequence[Item]],
) -> Iterator[tuple[Item, list[str]]]:
    """Yield each distinct item with the atlases that have it, or with `[]` if all do."""
    for item in dict.fromkeys(item for atlas_items in items.values() for item in atlas_items):
        atlases = [name for name, atlas_items in items.items() if item in atlas_items]
        yield item, atlases if len(atlases) < len(items) else []


def _join_quality(cohorts: Mapping[str, Cohort[Any]]) -> Quality:
    """Concatenate the measures. All but head motion name their atlas: `dead regions on cc200`."""
    columns: dict[Hashable, pd.Series] = {}
    for atlas, cohort in cohorts.items():
        for name, values in cohort.quality.measures.items():
            columns.setdefault(name if name == MOTION_MEASURE else f"{name} on {atlas}", values)
    return Quality(pd.DataFrame(columns))
