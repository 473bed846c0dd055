"""A model as plain data: its views and its predictor, with a value for every parameter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from fcbench.errors import InputError
from fcbench.formatting import format_scans_key, parse_scans_key, suggest_closest_name
from fcbench.study.labels import FRAMES
from fcbench.tasks.predictions import NATIVE, Threshold
from fcbench_services.domain.parameters import Value
from fcbench_services.domain.stages import Chain, StageSpec

COVARIATES = "covariates"
"""The stage whose table is `Cohort.nonimaging_features`."""


class ViewSpec(NamedTuple):
    """The stages that compute one feature table."""

    connectivity: StageSpec | None
    """None for a table that is not computed from scans, such as the confounds."""
    features: StageSpec
    steps: Chain = ()
    atlas: str = ""
    """The key in `Cohort.scans` that the view reads."""

    @property
    def stages(self) -> Chain:
        return (*filter(None, [self.connectivity]), self.features, *self.steps)

    @property
    def is_nonimaging(self) -> bool:
        return self.features.name == COVARIATES

    def map_stages(self, transform: Callable[[StageSpec], StageSpec]) -> ViewSpec:
        return self._replace(
            connectivity=self.connectivity and transform(self.connectivity),
            features=transform(self.features),
            steps=tuple(map(transform, self.steps)),
        )


class ParameterSlot(NamedTuple):
    """The address of one parameter of one stage. For the predictor, `view` is empty."""

    view: str
    stage: str
    parameter: str


class ModelSpec(NamedTuple):
    """A model's stages and parameter values. Equal specs produce equal results."""

    views: tuple[tuple[str, ViewSpec], ...]
    """Pairs of name and view."""
    predictor: StageSpec
    alternatives: tuple[ModelSpec, ...] = ()
    """The further tuning candidates."""
    members: tuple[ModelSpec, ...] = ()
    """The models whose scores a stack combines."""
    threshold: Threshold | None = None
    """By default balanced if the model has inner folds, and otherwise native."""

    @property
    def candidates(self) -> tuple[ModelSpec, ...]:
        """The tuning candidates. Each has only views and a predictor."""
        return ModelSpec(self.views, self.predictor), *self.alternatives

    @property
    def all_candidates(self) -> list[ModelSpec]:
        """Its own candidates, followed by those of its members."""
        return [candidate for model in (self, *self.members) for candidate in model.candidates]

    @property
    def has_inner_folds(self) -> bool:
        return bool(self.alternatives or self.members) or self.threshold not in (None, NATIVE)

    @property
    def effective_threshold(self) -> Threshold:
        return self.threshold or (Threshold() if self.has_inner_folds else NATIVE)

    @property
    def reads_scans(self) -> bool:
        """Whether any of `views` reads scans. Members are not considered."""
        return any(view.connectivity for _, view in self.views)

    def replicate_views(self, atlases: Sequence[str]) -> ModelSpec:
        """Repeat each view that reads scans once per atlas, under the same name."""
        views = tuple(
            (name, view._replace(atlas=format_scans_key(atlas, parse_scans_key(view.atlas)[1])))
            for name, view in self.views
            for atlas in (atlases if view.connectivity else [""])
        )
        predictor, first_view_count = self.predictor, sum(name == views[0][0] for name, _ in views)
        if first_view_count > 1 and predictor.get("first_views"):
            predictor = predictor.with_values(first_views=first_view_count)
        return self._replace(views=views, predictor=predictor)

    def list_distinct_views(self) -> tuple[ViewSpec, ...]:
        return tuple(dict.fromkeys(view for c in self.all_candidates for _, view in c.views))

    def list_atlases(self) -> list[str]:
        """Return the keys in `Cohort.scans` that any candidate or member reads."""
        return list(dict.fromkeys(v.atlas for v in self.list_distinct_views() if v.connectivity))

    def map_views(self, transform: Callable[[ViewSpec], ViewSpec]) -> ModelSpec:
        return self._replace(
            views=tuple((name, transform(view)) for name, view in self.views),
            alternatives=tuple(spec.map_views(transform) for spec in self.alternatives),
            members=tuple(spec.map_views(transform) for spec in self.members),
        )

    def iterate_stages(self) -> Iterator[tuple[str, StageSpec]]:
        """Yield `(view name, stage)` for each stage, with an empty name for the predictor."""
        yield from ((name, stage) for name, view in self.views for stage in view.stages)
        yield "", self.predictor

    def list_all_stages(self) -> list[StageSpec]:
        return [stage for model in self.all_candidates for _, stage in model.iterate_stages()]

    def list_slots(self, name: str | None = None) -> list[ParameterSlot]:
        """Return the slots that `name` matches, or all slots without it."""
        slots = (
            ParameterSlot(view, s.name, key)
            for view, s in self.iterate_stages()
            for key, _ in s.values
        )
        suffix = "" if name is None else f".{name}".casefold()
        return [slot for slot in slots if f".{'.'.join(slot)}".casefold().endswith(suffix)]

    def find_slots(self, name: str) -> list[ParameterSlot]:
        """Resolve `parameter`, `stage.parameter` or `view.stage.parameter` to its slots.

        A name without a view matches that stage in every view. `frames` matches every view's
        estimator, unless a later stage has a parameter of that name.
        """
        matches = self.list_slots(name)
        if not matches:
            raise make_unknown_parameter_error(name, [self])
        if name.casefold() == FRAMES:
            estimators = {(n, v.connectivity.name) for n, v in self.views if v.connectivity}
            if not (later_slots := [slot for slot in matches if slot[:2] not in estimators]):
                return matches
            matches = later_slots
        if len({slot.stage for slot in matches}) > 1:
            options = " or ".join(".".join(slot).lstrip(".") for slot in matches)
            raise InputError(f"{name!r} is a parameter of several stages. Write {options}.")
        return matches

    def with_values(self, values: Mapping[ParameterSlot, Value]) -> ModelSpec:
        """Return the spec with `values` assigned to their slots."""

        def update_stage(view: str, stage: StageSpec) -> StageSpec:
            updates = {s.parameter: v for s, v in values.items() if s[:2] == (view, stage.name)}
            return stage.with_values(**updates) if updates else stage

        views = tuple(
            (name, view.map_stages(partial(update_stage, name))) for name, view in self.views
        )
        return self._replace(views=views, predictor=update_stage("", self.predictor))


def make_unknown_parameter_error(name: str, specs: Sequence[ModelSpec]) -> InputError:
    slots = (slot for spec in specs for slot in spec.list_slots())
    valid_names = dict.fromkeys(".".join(slot[-1 - name.count(".") :]) for slot in slots)
    return InputError(f"unknown parameter {name!r}. {suggest_closest_name(name, valid_names)}")
