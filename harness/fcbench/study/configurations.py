"""Expanding a study's methods into a configuration per swept cell and a candidate per tuned one."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple, Self, get_args

from fcbench.cohorts.spec import ALL_ATLASES
from fcbench.errors import InputError, convert_errors, prefix_errors
from fcbench.formatting import DENOISE, format_scans_key, join_words
from fcbench.study.labels import (
    CLASSIFIER,
    CONNECTIVITY,
    FRAMES,
    format_label,
    format_parameter_value,
    format_parameters,
    is_frames_parameter,
    is_stage_parameter,
)
from fcbench.study.methods import (
    Adjustment,
    Grid,
    MethodEntry,
    StageEntry,
    load_presets,
    parse_denoising,
    parse_threshold,
    split_stage_entry,
)
from fcbench.study.model_spec import (
    ModelSpec,
    ParameterSlot,
    ViewSpec,
    make_unknown_parameter_error,
)
from fcbench.study.pipeline import (
    MEMBER_SCORES,
    add_adjustment,
    add_frames,
    build_spec,
    expand_views,
    get_numerical_versions,
    resolve_preset,
    select_device,
    substitute_stages,
)
from fcbench.study.stage_choices import (
    StageChoice,
    parse_choices,
    replace_connectivity,
)
from fcbench.study.study import Study
from fcbench.tasks.task import Task
from fcbench_services.domain.limits import MAX_CANDIDATES, MAX_CONFIGURATIONS
from fcbench_services.domain.parameters import Value
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Stages, StageSpec, list_required_libraries

# The study-level keys that a method can also set or sweep.
STUDY_KEYS = ("adjust", "threshold")
# Can be set, swept and tuned like a parameter, but belongs to no stage.
ATLAS = "atlas"
ATLAS_WEIGHTS = "atlas_weights"


def _list_atlas_weights(atlas_count: int) -> list[list[int]]:
    """List equal weights, then each atlas with three times the others' weight, then each alone."""
    return [[1] * atlas_count] + [
        [weight if index == favored else other_weight for index in range(atlas_count)]
        for weight, other_weight in ((3, 1), (1, 0))
        for favored in range(atlas_count)
    ]


_RIDGE_GRID: Grid = {"C": [0.00003, 0.0001, 0.0003, 0.001, 0.01]}
# Unlike an AUC, R² depends on the scale of the predictions, so this grid must be wide.
_RIDGE_REGRESSION_GRID: Grid = {"C": [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1000.0]}
# `_adapt_atlas_weights` replaces the weights of two atlases by those of a dataset's.
_KERNEL_GRID: Grid = {"view_weight": [1, 0.75, 0.5], ATLAS_WEIGHTS: _list_atlas_weights(2)}
_SVM_GRID: Grid = {"C": [0.001, 0.01, 0.1, 1, 10]}
_MULTI_VIEW_SVM_GRID: Grid = {"C": [0.1, 1, 10], "view_weight": [0.25, 0.5, 0.75]}
_SPARSE_GRID: Grid = {"alpha": [0.3, 0.1, 0.03, 0.01]}
_MLP_GRID: Grid = {"alpha": [1, 10, 100]}
# The default tuning grids. A predictor has the same grid in any pipeline.
PREDICTOR_GRIDS: dict[str, Grid] = {
    "logistic": {"C": [0.001, 0.01, 0.1, 1]},
    "ridge": _RIDGE_GRID,
    "ridge-regression": _RIDGE_REGRESSION_GRID,
    "multi-kernel-ridge": _KERNEL_GRID | _RIDGE_GRID,
    "multi-kernel-ridge-regression": _KERNEL_GRID | _RIDGE_REGRESSION_GRID,
    **dict.fromkeys(["svm", "svr"], _SVM_GRID),
    **dict.fromkeys(["multi-view-svm", "multi-view-svr"], _MULTI_VIEW_SVM_GRID),
    **dict.fromkeys(["lasso", "lasso-regression"], _SPARSE_GRID),
    **dict.fromkeys(["elastic-net", "elastic-net-regression"], _SPARSE_GRID),
    **dict.fromkeys(["mlp", "mlp-regression"], _MLP_GRID),
}


@dataclass(frozen=True, eq=False)
class Configuration:
    """One row of the results."""

    method: str
    params: str
    swept: tuple[str, ...]
    """The names in the sweep. `params` omits those that this cell's stages lack."""
    tuned: Mapping[str, list[Any]]
    spec: ModelSpec
    """Has one candidate per entry of `choices`."""
    members: tuple[Configuration, ...] = ()
    """The configurations of `spec.members`."""
    variants: tuple[Configuration, ...] = ()
    """If stages are tuned, the candidates of each pipeline. Its `params` names the stages."""
    tuned_by_slot: Mapping[ParameterSlot, list[Value]] = field(default_factory=dict)
    """The tuned values by slot, with stage names as substituted for the task."""
    tokens: frozenset[str] = frozenset()
    """The token of each `--recompute` that affects this configuration."""
    libraries: tuple[str, ...] = ()
    """The optional libraries that its stages need."""
    device: str = "cpu"
    """The study's device, unless no stage computes on it."""

    @property
    def label(self) -> str:
        """The method with its swept values."""
        values = json.loads(self.params)
        return format_label(self.method, {n: v for n, v in values.items() if n in self.swept})

    @cached_property
    def choices(self) -> list[dict[str, Any]]:
        by_variant = [json.loads(v.params) | choice for v in self.variants for choice in v.choices]
        return by_variant or _expand_grid(self.tuned)

    @cached_property
    def key(self) -> str:
        """A hash of every stage, value and version, and of the numerical libraries' versions."""
        spec = self.spec.map_views(lambda view: view.map_stages(_drop_unset_frames))
        parts = spec, get_numerical_versions(self.libraries, self.device), sorted(self.tokens)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @cached_property
    def views(self) -> tuple[ViewSpec, ...]:
        return self.spec.list_distinct_views()

    @cached_property
    def has_nonimaging_view(self) -> bool:
        return any(view.is_nonimaging for view in self.views)

    def map_views(self, transform: Callable[[ViewSpec], ViewSpec]) -> Self:
        members = tuple(member.map_views(transform) for member in self.members)
        variants = tuple(variant.map_views(transform) for variant in self.variants)
        spec = self.spec.map_views(transform)
        return replace(self, spec=spec, members=members, variants=variants)


def build_configurations(
    study: Study, stages: Stages, task: Task, atlases: Sequence[str] = ("",)
) -> list[Configuration]:
    """Return the study's configurations for a dataset with this `task` and these `atlases`."""
    cell_count = sum(
        _count_combinations(entry.sweep | _get_default_atlas_sweep(entry, atlases))
        for entry in study.methods
    )
    _check_size("methods", cell_count, MAX_CONFIGURATIONS)
    configurations: list[Configuration] = []
    for index, entry in enumerate(study.methods):
        with prefix_errors(f"methods[{index}] ({entry.label})"):
            configurations += _EntryExpander(entry, study, stages, task, atlases).expand()
    counts = Counter((c.method, c.params) for c in configurations)
    [((method, params), count)] = counts.most_common(1)
    if count > 1:
        raise InputError(
            f"methods: {method} with {params} appears {count} times. Remove the repeats, or give "
            "each entry a unique `name`."
        )
    return configurations


class _Pipeline(NamedTuple):
    """A method with one value of `connectivity`, `classifier` and `adjust`, before `set`."""

    spec: ModelSpec
    default_grid: Grid


class _EntryExpander:
    """Expands one entry of `methods`.

    The values of `connectivity`, `classifier` and `denoise` in `_fixed`, `_sweep` and
    `_tuned_stages` are of the type `StageChoice`. Each combination of them is built as if it were
    an entry by itself.
    """

    def __init__(
        self, entry: MethodEntry, study: Study, stages: Stages, task: Task, atlases: Sequence[str]
    ) -> None:
        self._entry, self._study, self._stages = entry, study, stages
        self._task, self._atlases = task, atlases
        custom = MethodEntry(method="custom").model_copy(update={"views": entry.views})
        self._preset = custom if entry.views else resolve_preset(str(entry.method), stages)
        self._views = expand_views(self._preset.views or {}, stages)
        self._pipelines: dict[str, _Pipeline] = {}
        _check_size("tune", _count_combinations(entry.tune or {}), MAX_CANDIDATES)
        keys = {key: value for key in (*STUDY_KEYS, CONNECTIVITY) if (value := getattr(entry, key))}
        fixed = self._parse_stages({name: [value] for name, value in (keys | entry.set).items()})
        self._fixed = {name: value for name, [value] in fixed.items()}
        self._sweep = self._parse_stages(entry.sweep)
        tune = self._parse_stages(entry.tune or {}, task.stage_substitutions)
        self._tuned_stages = {n: v for n, v in tune.items() if isinstance(v[0], StageChoice)}
        self._tune = {n: v for n, v in tune.items() if n not in self._tuned_stages}
        self._check_conflicts()

    def _parse_stages(self, grid: Grid, aliases: Mapping[str, str] | None = None) -> Grid:
        parsed = {}
        for name, values in grid.items():
            key = name.casefold()
            if not ((is_stage_parameter(key) or key == DENOISE) and self._selects_stages(key)):
                parsed[name] = values
            elif key == DENOISE:
                parsed[key] = [StageChoice([], parse_denoising(value)) for value in values]
            else:
                parsed[key] = parse_choices(key, values, self._stages, aliases or {})
        return parsed

    def _selects_stages(self, name: str) -> bool:
        """Return false if `name` is a plug-in's own parameter, or names no view."""
        with suppress(InputError):  # The default predictor may not fit the views.
            if self._get_pipeline({"adjust": "none"}).spec.list_slots(name):
                return False
        return name.rpartition(".")[0] in ("", *map(str.casefold, self._views))

    def _check_conflicts(self) -> None:
        if conflicts := self._fixed.keys() & self._sweep.keys():
            raise InputError(f"{conflicts.pop()!r} is both set and swept; keep one.")
        requested = self._fixed | {name: values[0] for name, values in self._sweep.items()}
        if conflicts := requested.keys() & self._tuned_stages.keys():
            raise InputError(f"{conflicts.pop()!r} is tuned, and also set or swept; keep one.")
        chosen = {*_select_choices(requested), *self._tuned_stages}
        for key, others in {CLASSIFIER: chosen, CONNECTIVITY: set(self._entry.set)}.items():
            if getattr(self._entry, key) and key in others:
                raise InputError(f"{key!r} is a key, and also set, swept or tuned; keep one.")

    def _get_pipeline(self, requested: Mapping[str, Any]) -> _Pipeline:
        choices, adjustment = _select_choices(requested), self._get_adjustment(requested)
        if (key := repr((choices, adjustment))) not in self._pipelines:
            with _prefix_choices(choices):
                self._pipelines[key] = self._build_pipeline(choices, adjustment)
        return self._pipelines[key]

    def _get_adjustment(self, requested: Mapping[str, Any]) -> str:
        adjustment: str = requested.get("adjust", self._study.adjust)
        if adjustment not in get_args(Adjustment):
            raise InputError(f"adjust must be none, regress or combat; got {adjustment!r}")
        return adjustment

    def _build_pipeline(self, choices: Mapping[str, StageChoice], adjustment: str) -> _Pipeline:
        views, classifier, stages = self._views, self._entry.classifier, self._stages
        for key in sorted(choices, key=len):  # `VIEW.connectivity` overrides `connectivity`.
            if key == CLASSIFIER:
                [classifier] = choices[key].entries
            elif key != DENOISE:
                views = replace_connectivity(views, key, choices[key], stages)
        default_predictor = "multi-view-svm" if len(self._preset.views or {}) > 1 else "logistic"
        spec = build_spec(views, classifier or self._preset.classifier or default_predictor, stages)
        if DENOISE in choices:
            key = format_scans_key("", str(choices[DENOISE].value))
            spec = spec.map_views(lambda v: v._replace(atlas=key) if v.connectivity else v)
        if (weight := self._study.class_weight) and "class_weight" in dict(spec.predictor.values):
            spec = spec._replace(predictor=spec.predictor.with_values(class_weight=weight))
        return _Pipeline(
            spec.map_views(partial(add_adjustment, adjustment=adjustment, stages=stages)),
            get_default_grid(self._preset, classifier, spec, self._task),
        )

    def _list_specs(self, requested: dict[str, Any]) -> list[ModelSpec]:
        """Return the spec of each pipeline that a cell tunes among."""
        return [self._get_pipeline(requested | c).spec for c in _expand_grid(self._tuned_stages)]

    def expand(self) -> Iterator[Configuration]:
        """Yield a configuration per cell of the sweep."""
        requests = [self._fixed | cell for cell in _expand_grid(self._sweep)]
        specs = list(dict.fromkeys(spec for cell in requests for spec in self._list_specs(cell)))
        for name in _select_parameters(requests[0] | self._tune):
            if not _has_parameter(specs, name):
                raise make_unknown_parameter_error(name, specs)
        atlas_sweep = _get_default_atlas_sweep(self._entry, self._atlases)
        sweep = (atlas_sweep if specs[0].reads_scans else {}) | self._sweep
        fixed_params = self._entry.plugin_classifier_params | self._describe(self._fixed, specs)
        visited = set()
        for full_cell in _expand_grid(sweep):
            cell_specs = self._list_specs(self._fixed | full_cell)
            cell = _drop_absent(full_cell, cell_specs)
            values = fixed_params | self._describe(cell, cell_specs)
            params = json.dumps(values, sort_keys=True, ensure_ascii=False)
            # The cells that differ only in a parameter that their stages lack are one cell.
            if len(cell) == len(full_cell) or params not in visited:
                visited.add(params)
                yield replace(self._build_cell(self._fixed | cell), params=params, swept=(*sweep,))

    def _describe(self, requested: Mapping[str, Any], specs: Sequence[ModelSpec]) -> dict[str, Any]:
        """Return the canonical form of the `requested` values, for `params`."""
        values = {**requested, **{k: c.value for k, c in _select_choices(requested).items()}}
        for name in _select_parameters(requested):
            spec = next(spec for spec in specs if _has_parameter([spec], name))
            values[name] = self._validate_value(spec, name, requested[name])
        return values

    def _validate_value(self, spec: ModelSpec, name: str, value: Any) -> Value:
        if name == ATLAS:
            return str(value).casefold()
        _, stage, parameter = spec.find_slots(name)[0]
        with convert_errors():
            return self._stages[stage].validate_values({parameter: value})[parameter]

    def _build_cell(self, requested: dict[str, Any]) -> Configuration:
        by_spec: dict[ModelSpec, Configuration] = {}
        for choices in _expand_grid(self._tuned_stages):
            variant = self._build_variant(requested | choices, choices)
            by_spec.setdefault(variant.spec, variant)  # Two classifiers may have one regressor.
        variants = tuple(by_spec.values())
        first, *alternatives = (c for variant in variants for c in variant.spec.candidates)
        _check_size("tune", 1 + len(alternatives), MAX_CANDIDATES)
        members = self._expand_members(first, requested)
        with convert_errors("threshold: {}"):
            threshold = parse_threshold(requested.get("threshold", self._study.threshold))
        spec = first._replace(
            alternatives=tuple(alternatives),
            members=tuple(member.spec for member in members),
            threshold=self._task.resolve_threshold(threshold),
        )
        libraries = list_required_libraries(spec.list_all_stages(), self._stages)
        device = select_device(spec.list_all_stages(), self._stages, self._study.device)
        cell = replace(variants[0], spec=spec, members=members, libraries=libraries, device=device)
        if not self._tuned_stages:
            return cell
        return replace(cell, variants=variants, tuned=_merge_grids(variants), tuned_by_slot={})

    def _build_variant(
        self, requested: Mapping[str, Any], tuned_choices: Mapping[str, StageChoice]
    ) -> Configuration:
        """Build the candidates of one pipeline, with the parameters that it has."""
        spec, default_grid = self._get_pipeline(requested)
        requested, grid = _drop_absent(requested, [spec]), _drop_absent(self._tune, [spec])
        choices, names = _select_choices(requested), _select_parameters(requested)
        with _prefix_choices(choices):
            _check_overrides(choices.values(), spec, [*names, *grid])
            values = {name: self._validate_value(spec, name, requested[name]) for name in names}
            # The more specific of two names for one slot wins.
            names.sort(key=lambda name: name.count("."))
            assigned = {slot: values[name] for slot, name in _index_by_slot(spec, names).items()}
            spec = spec.with_values(assigned)
            if not spec.reads_scans and (DENOISE in tuned_choices or ATLAS in grid):
                raise _make_no_scans_error(DENOISE if DENOISE in tuned_choices else ATLAS)
            if ATLAS in grid and ATLAS in values:
                raise InputError("'atlas' is tuned, and also set or swept; keep one.")
            # Tuning only the atlas, the stages or other cells' parameters keeps the default grid.
            if self._entry.tune != {} and grid.keys() <= {ATLAS}:
                atlas_values = grid.get(ATLAS, [values.get(ATLAS)])
                atlases = max(map(self._resolve_atlases, atlas_values), key=len)
                grid |= {
                    name: options
                    for name, options in _adapt_atlas_weights(default_grid, spec, atlases).items()
                    if assigned.keys().isdisjoint(spec.find_slots(name))
                }
            _check_grid(grid, spec, assigned)
            tuned = {n: [self._validate_value(spec, n, value) for value in grid[n]] for n in grid}
            slots = _index_by_slot(spec, tuned)
            first, *alternatives = (
                self._build_candidate(
                    spec.with_values({slot: cell[name] for slot, name in slots.items()}),
                    cell.get(ATLAS, values.get(ATLAS)),
                )
                for cell in _expand_grid(tuned)
            )
        substitutions = self._task.stage_substitutions
        return Configuration(
            method=self._entry.name or self._preset.name or self._entry.label,
            params=json.dumps(self._describe(tuned_choices, []), ensure_ascii=False),
            swept=(),
            tuned=tuned,
            spec=first._replace(alternatives=tuple(alternatives)),
            tuned_by_slot={
                slot._replace(stage=substitutions.get(slot.stage, slot.stage)): tuned[name]
                for slot, name in slots.items()
            },
        )

    def _build_candidate(self, spec: ModelSpec, atlas: Value) -> ModelSpec:
        """Adapt `spec` to the task, and repeat its views for each atlas that `atlas` selects."""
        atlases = self._resolve_atlases(atlas)
        spec = substitute_stages(spec, self._task, self._stages)
        spec = _validate_atlas_weights(spec, atlases).replicate_views(atlases)
        info = self._stages[spec.predictor.name]
        if info.takes is not Kind.FEATURES and len(spec.views) > 1:
            raise InputError(
                f"{info.name} takes one {info.takes} per subject, so `atlas: {ALL_ATLASES}` cannot "
                "join atlases for it. Name one atlas, or combine them with a `stack`."
            )
        return spec

    def _resolve_atlases(self, value: Value) -> Sequence[str]:
        is_all = value is None or str(value).casefold() == ALL_ATLASES
        return self._atlases if is_all else [str(value)]

    def _expand_members(
        self, spec: ModelSpec, requested: Mapping[str, Any]
    ) -> tuple[Configuration, ...]:
        inherited: dict[str, Any] = {}
        if ATLAS in requested:
            inherited[ATLAS] = str(requested[ATLAS]).casefold()
        inherited |= {k: c.value for k, c in _select_choices(requested).items() if k == DENOISE}
        entries = [_inherit_keys(m, inherited) for m in self._entry.members or self._preset.members]
        if bool(entries) != any(view.features.name == MEMBER_SCORES for _, view in spec.views):
            raise InputError(
                "`stack` and `members`, the list of methods that it combines, go together."
            )
        _check_size("members", sum(_count_combinations(e.sweep) for e in entries), MAX_CANDIDATES)
        # A stack reads its members' raw scores, regardless of its threshold.
        study = self._study.override(adjust=self._get_adjustment(requested), threshold="native")
        context = study, self._stages, self._task, self._atlases
        with prefix_errors("members"):
            members = tuple(m for e in entries for m in _EntryExpander(e, *context).expand())
        if any(member.members for member in members):
            raise InputError("a member cannot be a stack itself; list its members here instead.")
        if members and any(map(is_frames_parameter, self._tune)):
            raise _make_no_scans_error(FRAMES)
        frames = next((v.features.get(FRAMES) for _, v in spec.views if not v.connectivity), None)
        return tuple(member.map_views(partial(add_frames, frames=frames)) for member in members)


def _drop_unset_frames(stage: StageSpec) -> StageSpec:
    """Omit `frames: null` from a stage without windows, as the keys of stored results do."""
    if "n_windows" in dict(stage.values):
        return stage
    return stage._replace(values=tuple(item for item in stage.values if item != (FRAMES, None)))


def _select_choices(requested: Mapping[str, Any]) -> dict[str, StageChoice]:
    return {name: value for name, value in requested.items() if isinstance(value, StageChoice)}


def _select_parameters(requested: Mapping[str, Any]) -> list[str]:
    """Return the names in `requested` that are `atlas` or a parameter of a stage."""
    choices = _select_choices(requested)
    return [name for name in requested if name not in STUDY_KEYS and name not in choices]


def _has_parameter(specs: Iterable[ModelSpec], name: str) -> bool:
    return name == ATLAS or any(spec.list_slots(name) for spec in specs)


def _drop_absent(requested: Mapping[str, Any], specs: Sequence[ModelSpec]) -> dict[str, Any]:
    """Drop the parameters that none of `specs` has."""
    absent = {name for name in _select_parameters(requested) if not _has_parameter(specs, name)}
    return {name: value for name, value in requested.items() if name not in absent}


def _prefix_choices(choices: Mapping[str, StageChoice]) -> AbstractContextManager[None]:
    """Prefix errors with the cell's stages, if it selects any."""
    return prefix_errors(format_parameters({key: c.value for key, c in choices.items()}))


def _check_overrides(choices: Iterable[StageChoice], spec: ModelSpec, names: Iterable[str]) -> None:
    """Reject a parameter that would override a value that the cell's label shows."""
    entries = (split_stage_entry(entry) for choice in choices for entry in choice.entries)
    explicit = {(stage, parameter) for stage, values in entries for parameter in values}
    for name in names:
        if any(slot[1:] in explicit for slot in spec.list_slots(name)):
            raise InputError(
                f"{name!r} has a value here, and is also set, swept or tuned. Keep one, or narrow "
                f"it to another stage, as in `STAGE.{name.rpartition('.')[2]}`."
            )


def _merge_grids(variants: Iterable[Configuration]) -> dict[str, list[Any]]:
    """Return the distinct values of each name that any of `variants` tunes or selects."""
    merged: dict[str, dict[str, Any]] = defaultdict(dict)
    for variant in variants:
        selected = {name: [value] for name, value in json.loads(variant.params).items()}
        for name, values in {**selected, **variant.tuned}.items():
            merged[name] |= {repr(value): value for value in values}
    return {name: list(values.values()) for name, values in merged.items()}


def _make_no_scans_error(key: str) -> InputError:
    return InputError(f"it reads no scan itself, so it cannot tune `{key}`. A stack's members can.")


def _index_by_slot(spec: ModelSpec, names: Iterable[str]) -> dict[ParameterSlot, str]:
    """Map each slot to the last of `names` that addresses it. `atlas` addresses none."""
    return {slot: name for name in names if name != ATLAS for slot in spec.find_slots(name)}


def _get_default_atlas_sweep(entry: MethodEntry, atlases: Sequence[str]) -> dict[str, list[str]]:
    """Return a sweep over all `atlases` unless `entry` names one, or its preset joins them."""
    preset = load_presets().get(str(entry.method).casefold(), entry)
    is_chosen = ATLAS in entry.values_by_name or preset.set.get(ATLAS) == ALL_ATLASES
    return {} if is_chosen or len(atlases) == 1 else {ATLAS: list(atlases)}


def _inherit_keys(member: MethodEntry, values: Mapping[str, Any]) -> MethodEntry:
    """Set the stack's `atlas` and `denoise` on a `member` that lacks them."""
    inherited = {key: value for key, value in values.items() if key not in member.values_by_name}
    return member.model_copy(update={"set": member.set | inherited})


def _adapt_atlas_weights(grid: Grid, spec: ModelSpec, atlases: Sequence[str]) -> Grid:
    """Give a default `grid` the weights of `atlases`, or none if there is nothing to weight."""
    if ATLAS_WEIGHTS in grid and len(atlases) > 1 and all(v.connectivity for _, v in spec.views):
        return grid | {ATLAS_WEIGHTS: _list_atlas_weights(len(atlases))}
    return {name: values for name, values in grid.items() if name != ATLAS_WEIGHTS}


def _validate_atlas_weights(spec: ModelSpec, atlases: Sequence[str]) -> ModelSpec:
    """Check the predictor's weights against `atlases`. With a single atlas, they are dropped."""
    if (weights := spec.predictor.get(ATLAS_WEIGHTS)) is None:
        return spec
    if len(atlases) == 1:
        return spec._replace(predictor=spec.predictor.with_values(atlas_weights=None))
    if not (isinstance(weights, tuple) and len(weights) == len(atlases) and any(weights)):
        raise InputError(
            f"{ATLAS_WEIGHTS} must list a weight for each of {join_words(atlases)}, with one above "
            f"0, such as {[1] * len(atlases)}; got {format_parameter_value(weights)}"
        )
    if name := next((name for name, view in spec.views if not view.connectivity), None):
        raise InputError(f"{ATLAS_WEIGHTS}: the view {name!r} reads no atlas. Remove either one.")
    return spec


def _check_grid(grid: Grid, spec: ModelSpec, assigned_slots: Iterable[ParameterSlot]) -> None:
    _check_size("tune", _count_combinations(grid), MAX_CANDIDATES)
    used_slots = set(assigned_slots)
    for name in grid:
        if not used_slots.isdisjoint(slots := _index_by_slot(spec, [name])):
            raise InputError(f"{name!r} is tuned, and also set, swept or tuned again; keep one.")
        used_slots.update(slots)


def _expand_grid(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _count_combinations(grid: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, grid.values()))


def _check_size(key: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{key}: {size:,} combinations exceed the limit of {limit:,}. List fewer.")


def get_default_grid(
    preset: MethodEntry, classifier: StageEntry | None, spec: ModelSpec, task: Task
) -> Grid:
    """Return the grid of `spec`, which is `preset` with `classifier`, if given, swapped in.

    A preset that defines `tune` has published settings, which apply to its own predictor only.
    """
    if preset.tune is not None and classifier is None:
        return preset.tune
    view_parameters = {
        name for view, stage in spec.iterate_stages() if view for name, _ in stage.values
    }
    grid = {name: values for name, values in (preset.tune or {}).items() if name in view_parameters}
    predictor = spec.predictor.name
    _, fixed_values = split_stage_entry(classifier or preset.classifier or predictor)
    excluded = {*fixed_values, *(["view_weight"] if len(spec.views) == 1 else [])}
    predictor_grid = PREDICTOR_GRIDS.get(task.stage_substitutions.get(predictor, predictor), {})
    return grid | {
        f"{predictor}.{name}" if name in view_parameters else name: values
        for name, values in predictor_grid.items()
        if name not in excluded
    }
