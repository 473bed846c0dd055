"""The parameters `connectivity` and `classifier`, whose values are stages."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fcbench.errors import InputError
from fcbench.formatting import format_value, join_words, suggest_closest_name
from fcbench.study.generated_plugins import is_generated_plugin
from fcbench.study.labels import CLASSIFIER, CONNECTIVITY, format_parameter_value
from fcbench.study.methods import (
    StageEntry,
    is_plugin_file,
    number_duplicates,
    split_stage_entry,
)
from fcbench.study.pipeline import (
    DEFAULT_INPUT_STAGES,
    HARNESS_STAGES,
    Views,
    find_predictor,
    find_stage,
    is_named_by_file,
)
from fcbench_services.domain.stages import Role, StageInfo, Stages, Trait


class StageChoice(NamedTuple):
    """One value of `connectivity` or `classifier`, or of `denoise`, which has no `entries`."""

    entries: list[StageEntry]
    """One stage, or an estimator and a feature method, by their names in the catalogue."""
    value: StageEntry
    """The value in `params`. It has no path or version, so it is the same after an edit."""


def parse_choices(
    key: str, values: Sequence[Any], stages: Stages, aliases: Mapping[str, str]
) -> list[StageChoice]:
    """Resolve the `values` of `key`. In their labels, `aliases` replace the stages' names."""
    chains = [_split_value(key, value) for value in values]
    infos = {name: _find_stage(key, name, stages) for chain in chains for name, _ in chain}
    labels = _build_labels(infos, aliases)
    choices = []
    for chain in chains:
        if len(chain) > 1 and not _maps_edges(infos[chain[1][0]]):
            raise InputError(
                f"{key}: one value lists two estimators. To compare them, put them under `sweep`, "
                f"as in {{{key}: [pearson, partial]}}."
            )
        parts: list[StageEntry] = [{labels[n]: v} if v else labels[n] for n, v in chain]
        value = "+".join(map(format_parameter_value, parts)) if len(parts) > 1 else parts[0]
        choices.append(StageChoice([{infos[name].name: v} for name, v in chain], value))
    return choices


def _split_value(key: str, value: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the parameter values of each stage in `value`."""

    def is_stage_entry(entry: Any) -> bool:
        if not (isinstance(entry, dict) and len(entry) == 1):
            return isinstance(entry, str)
        return all(isinstance(k, str) and isinstance(v, dict | None) for k, v in entry.items())

    is_pair = key != CLASSIFIER and isinstance(value, list) and len(value) in (1, 2)
    entries = value if is_pair else [value]
    if not all(map(is_stage_entry, entries)):
        raise InputError(
            f"{key}: expected a stage's name, {{name: {{parameter: value}}}} or a Python file; got "
            f"{format_value(value)}"
        )
    return list(map(split_stage_entry, entries))


def _find_stage(key: str, name: str, stages: Stages) -> StageInfo:
    if key == CLASSIFIER:
        return find_predictor(name, stages)
    if stage := find_stage(name, [Role.CONNECTIVITY, Role.FEATURES], stages):
        name = stage.name
    options = [
        option
        for option, info in stages.items()
        if info.role is Role.CONNECTIVITY or (_maps_edges(info) and option != "edges")
    ]
    if name not in options:
        hint = suggest_closest_name(name, options)
        raise InputError(f"{key}: {name!r} is not a connectivity estimator. {hint}")
    return stages[name]


def _build_labels(infos: Mapping[str, StageInfo], aliases: Mapping[str, str]) -> dict[str, str]:
    """Label each name or file distinctly. No label has a digest, so an edit does not change it."""
    files = {name: Path(name) for name in infos if is_plugin_file(name)}
    stem_counts = Counter(path.stem for path in files.values())

    def get_label(name: str) -> str:
        info, path = infos[name], files[name]
        if not is_named_by_file(info):
            return info.name
        has_unique_stem = stem_counts[path.stem] == 1 or is_generated_plugin(path)
        return path.stem if has_unique_stem else f"{path.stem}-{path.parent.name}"

    names = [name for name in infos if name not in files]
    labels = list(number_duplicates([*names, *map(get_label, files)]))[len(names) :]
    return {name: aliases.get(name, name) for name in names} | dict(zip(files, labels, strict=True))


def _maps_edges(info: StageInfo | None) -> bool:
    """Return whether `info` is a feature method that gives one strength per edge."""
    return info is not None and info.role is Role.FEATURES and Trait.EDGE_STRENGTHS in info.traits


def replace_connectivity(views: Views, key: str, choice: StageChoice, stages: Stages) -> Views:
    """Put `choice` at the start of the views that `key`, or `VIEW.key`, addresses."""
    view_name = key.rpartition(".")[0]
    estimators = {
        name: split_stage_entry(view[0])[0]
        for name, view in views.items()
        if view and view_name in ("", name.casefold())
        if split_stage_entry(view[0])[0] not in HARNESS_STAGES
    }
    if not estimators:
        raise InputError(
            f"it reads no scan itself, so it has no `{key}`. A stack's members have one."
        )
    if len(set(estimators.values())) > 1:
        options = join_words((f"{name}.{CONNECTIVITY}" for name in estimators), "or")
        raise InputError(f"its views have different estimators. Write {options}.")
    return views | {name: _replace_stages(views[name], choice, stages) for name in estimators}


def _replace_stages(
    view: list[StageEntry], choice: StageChoice, stages: Stages
) -> list[StageEntry]:
    """Replace the first stages of `view`, keeping the values that their replacements accept."""
    entries = choice.entries
    if _maps_edges(first := stages[split_stage_entry(entries[0])[0]]):
        entries = [*DEFAULT_INPUT_STAGES[first.takes], *entries]
    replaced = list(map(split_stage_entry, view[: len(entries)]))
    if len(replaced) > 1 and not _maps_edges(stages.get(replaced[1][0])):
        raise InputError(
            f"{split_stage_entry(entries[1])[0]} cannot replace the feature method "
            f"{replaced[1][0]}. Name a method that uses `edges`, such as pearson."
        )
    head: list[StageEntry] = []
    for index, (name, values) in enumerate(map(split_stage_entry, entries)):
        inherited = replaced[index][1] if index < len(replaced) else {}
        accepted = {parameter.name for parameter in stages[name].parameters}
        head.append({name: {k: v for k, v in inherited.items() if k in accepted} | values})
    return [*head, *view[len(entries) :]]
