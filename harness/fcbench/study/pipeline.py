"""Building a `ModelSpec` from a method's views and predictor, validated against the catalogue."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import metadata
from itertools import pairwise
from pathlib import Path

from fcbench.errors import InputError, convert_errors
from fcbench.formatting import join_words, suggest_closest_name
from fcbench.study.generated_plugins import is_generated_plugin
from fcbench.study.labels import FRAMES
from fcbench.study.methods import (
    MethodEntry,
    StageEntry,
    is_plugin_file,
    load_presets,
    split_stage_entry,
)
from fcbench.study.model_spec import COVARIATES, ModelSpec, ViewSpec
from fcbench.tasks.task import Task
from fcbench_services.domain.parameters import Parameter, Value, ValueType
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Role, StageInfo, Stages, StageSpec, Trait

type Views = dict[str, list[StageEntry]]
"""The stages of each view, by name."""

MEMBER_SCORES = "member-scores"
_MEMBER_FRAMES = Parameter(
    name=FRAMES,
    type=ValueType.DURATION,
    default=None,
    help="The `frames` of every member that sets none",
    at_least=2,
)
# The stages whose tables the harness computes, without scans.
HARNESS_STAGES = {
    name: StageInfo(
        name=name,
        role=Role.FEATURES,
        takes=Kind.SERIES,
        gives=Kind.FEATURES,
        summary=summary,
        prose=(prose,),
        parameters=(_MEMBER_FRAMES,) if name == MEMBER_SCORES else (),
    )
    for name, (summary, prose) in {
        COVARIATES: (
            "The dataset's confounds, and its sites as indicators.",
            "No connectivity was used. The features were the confounds, the site and any measure "
            "of data quality that varied between subjects, as far as the dataset had them.",
        ),
        MEMBER_SCORES: (
            "The inner out-of-fold scores of a stack's members.",
            "The members’ out-of-fold scores from the inner folds were the features of a final "
            "model.",
        ),
    }.items()
}

# The stages that precede a feature method that is named as a method, by its input kind.
DEFAULT_INPUT_STAGES = {
    Kind.SERIES: ["series"],
    Kind.MATRIX: ["pearson"],
    Kind.COVARIANCE: ["ledoit-wolf"],
    Kind.SEQUENCE: ["sliding-window"],
    Kind.FEATURES: ["pearson", "edges", "z-score"],
}
# The view of a predictor that is named as a method, by its input kind.
_DEFAULT_VIEWS = {
    Kind.SERIES: ["series", "whole-series"],
    Kind.MATRIX: ["pearson", "edges"],
    Kind.COVARIANCE: ["ledoit-wolf", "edges"],
    Kind.FEATURES: DEFAULT_INPUT_STAGES[Kind.FEATURES],
}
# After these stages, a table still has one column per edge.
_EDGE_PRESERVING_STAGES = {"edges", "tangent", "log-euclidean", "z-score", "regress", "combat"}
_PLUGIN_USAGES = {
    Role.CONNECTIVITY: "a connectivity estimator, so name it as the `method` or `connectivity`",
    Role.FEATURES: "a feature method, so name it as the `method`",
    Role.STEP: "a step, so put it after the feature method of a view",
    Role.CLASSIFIER: "a predictor, so name it as the `method` or `classifier`",
}
_NUMERICAL_LIBRARIES = ("igraph", "numba", "numpy", "scikit-learn", "scipy")


def get_numerical_versions(libraries: Iterable[str] = (), device: str = "cpu") -> list[str]:
    """Return the versions of the numerical libraries and `libraries`, then any other `device`."""
    versions = list(map(_get_version, (*_NUMERICAL_LIBRARIES, *libraries)))
    return versions if device == "cpu" else [*versions, device, _get_version("torch")]


def select_device(specs: Iterable[StageSpec], stages: Stages, device: str) -> str:
    """Return `device` if it can change the output of `specs`, and otherwise "cpu".

    A plug-in declares no such trait, but can reach the device through `Prepared`.
    """
    infos = (stages[spec.name] for spec in specs)
    return device if any(Trait.USES_DEVICE in i.traits or i.plugin_files for i in infos) else "cpu"


@cache
def _get_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # A network may run in a remote service.
        return ""


def resolve_preset(method: str, stages: Stages) -> MethodEntry:
    """Return the preset `method`, or the default pipeline around a feature method or predictor."""
    if method.casefold() in load_presets():
        return load_presets()[method.casefold()]
    roles = (Role.FEATURES, Role.CONNECTIVITY, Role.CLASSIFIER)
    stage_names = [
        name
        for name, info in stages.items()
        if info.role in roles and info.gives not in (Kind.SERIES, Kind.SEQUENCE)
    ]
    info = find_stage(method, roles, stages)
    if not (info and (is_plugin_file(method) or method in stage_names)):
        hint = suggest_closest_name(method, [*load_presets(), *stage_names])
        raise InputError(f"unknown method {method!r}. {hint}")
    name = Path(method).stem if is_plugin_file(method) and is_named_by_file(info) else info.name
    update: dict[str, object] = {"name": name, "about": info.summary}
    if info.role is Role.CLASSIFIER:
        update |= {"views": {"main": _DEFAULT_VIEWS[info.takes]}, "classifier": info.name}
    elif info.role is Role.CONNECTIVITY:
        update |= {"views": {"main": [info.name, "edges", "z-score"]}}
    else:
        update |= {"views": {"main": [*DEFAULT_INPUT_STAGES[info.takes], info.name, "z-score"]}}
    return load_presets()["pearson"].model_copy(update=update)


def is_named_by_file(info: StageInfo) -> bool:
    """Return whether results name the plug-in after its file, and not after its stage.

    The stage name of an object, or of one of two versions, changes with every edit. Identical
    files share one.
    """
    return info.version[:6] in info.name or len(info.plugin_files) > 1


def find_stage(name: str, roles: Sequence[Role], stages: Stages) -> StageInfo | None:
    """Return the stage `name`, if any. If that is a file, `roles` selects among its stages."""
    if is_plugin_file(name):
        return _find_plugin_stage(Path(name), roles, stages)
    if name in stages:
        return stages[name]
    versions = (info for info in stages.values() if info.name == f"{name}-{info.version[:6]}")
    if len(files := [str(info.plugin_file) for info in versions if info.plugin_file]) > 1:
        raise InputError(f"{join_words(files)} each define {name}. Name one of the files instead.")
    return None


def _find_plugin_stage(file: Path, roles: Sequence[Role], stages: Stages) -> StageInfo:
    """Return the only stage in `file` of the first of `roles` that it provides."""
    path = file.resolve()
    defined = [info for info in stages.values() if path in info.plugin_files]
    for role in roles:
        matches = [info for info in defined if info.role is role]
        if len(matches) > 1:
            raise InputError(
                f"{file} defines {' and '.join(info.name for info in matches)}. List it as a "
                "plug-in, and name the one that you mean; or start the others' names with `_`."
            )
        if matches:
            return matches[0]
    source = file.stem if is_generated_plugin(file) else file
    actual_role = defined[0].role if defined else Role.FEATURES
    hint = (
        " For a predictor, let the file define one object with `fit` and `predict`, such as a "
        "Pipeline."
    )
    raise InputError(
        f"{source} defines {_PLUGIN_USAGES[actual_role]}.{hint if Role.CLASSIFIER in roles else ''}"
    )


def build_spec(
    views: Mapping[str, str | list[StageEntry]], classifier: StageEntry, stages: Stages
) -> ModelSpec:
    predictor_name, values = split_stage_entry(classifier)
    info = find_predictor(predictor_name, stages)
    predictor = _build_stage_spec({info.name: values}, stages)
    expanded = expand_views(views, stages)
    named_views = [(name, _build_view(name, view, stages)) for name, view in expanded.items()]
    for name, view in named_views:
        if message := _find_layout_error(stages[view.stages[0].name], info):
            raise InputError(f"views.{name}: {message}")
    has_too_many_views = info.takes is not Kind.FEATURES and len(named_views) > 1
    can_feed = all(_can_feed(view, info.takes, stages) for _, view in named_views)
    if has_too_many_views or not can_feed:
        description = " and ".join(
            ", ".join(stage.name for stage in view.stages) for _, view in named_views
        )
        raise InputError(
            f"{info.name} takes {info.takes}, which it cannot get from {description}. Name it as "
            "the `method` itself, or give it one view such as "
            f"[{', '.join(_DEFAULT_VIEWS[info.takes])}]."
        )
    return ModelSpec(tuple(named_views), predictor)


def find_predictor(name: str, stages: Stages) -> StageInfo:
    if (info := find_stage(name, [Role.CLASSIFIER], stages)) and info.role is Role.CLASSIFIER:
        return info
    from fcbench.estimators import BUILTIN_CATALOGUE  # Slow to import, and needed only here.

    if name in BUILTIN_CATALOGUE and (libraries := BUILTIN_CATALOGUE[name].libraries):
        raise InputError(
            f"{name} needs {join_words(libraries)}. In fcbench's source directory, run "
            '`pip install ".[deep]"`; or for containers, `make up DEEP=1`.'
        )
    options = ", ".join(name for name, info in stages.items() if info.role is Role.CLASSIFIER)
    raise InputError(
        f"classifier: {name!r} is not a predictor. Choose from: {options}; or name a Python file."
    )


def _can_feed(view: ViewSpec, input_kind: Kind, stages: Stages) -> bool:
    if input_kind in (Kind.FEATURES, Kind.SERIES):
        return stages[view.stages[-1].name].gives is input_kind
    start, *remaining = (spec.name for spec in view.stages)
    if input_kind is Kind.COVARIANCE:
        return stages[start].gives is input_kind and remaining == ["edges"]
    return view.connectivity is not None and _EDGE_PRESERVING_STAGES.issuperset(remaining)


def add_adjustment(view: ViewSpec, adjustment: str, stages: Stages) -> ViewSpec:
    """Insert the `adjustment` step after the feature method, before any step that reads labels."""
    if adjustment == "none" or view.connectivity is None:
        return view
    if stages[view.features.name].gives is Kind.SERIES:
        raise InputError(
            f"`adjust: {adjustment}` works on features, and this predictor takes series. Give this "
            "method `adjust: none`."
        )
    remaining = (s for s in view.steps if Trait.READS_COVARIATES not in stages[s.name].traits)
    return view._replace(steps=(_build_stage_spec(adjustment, stages), *remaining))


def add_frames(view: ViewSpec, frames: Value) -> ViewSpec:
    """Set `frames` on the view's estimator, if it has that parameter and no value for it."""
    estimator = view.connectivity
    if estimator is None or (FRAMES, None) not in estimator.values:
        return view
    return view._replace(connectivity=estimator.with_values(frames=frames))


def expand_views(views: Mapping[str, str | list[StageEntry]], stages: Stages) -> Views:
    """Replace each view that names a method by the views of that method."""
    expanded: Views = {}
    for name, view in views.items():
        if not isinstance(view, str):
            expanded[name] = view
            continue
        parts = expand_views(resolve_preset(view, stages).views or {}, stages)
        expanded |= {f"{name}-{part}" if len(parts) > 1 else name: parts[part] for part in parts}
    return expanded


def _build_view(name: str, view: list[StageEntry], stages: Stages) -> ViewSpec:
    roles = (Role.CONNECTIVITY, Role.STEP, Role.FEATURES)
    chain = tuple(
        _build_stage_spec(entry, stages, roles[::-1] if index else roles)
        for index, entry in enumerate(view)
    )
    if message := _find_chain_error([stages[spec.name] for spec in chain]):
        raise InputError(f"views.{name}: {message}")
    if chain[0].name in HARNESS_STAGES:
        return ViewSpec(None, chain[0], chain[1:])
    return ViewSpec(chain[0], chain[1], chain[2:])


def _build_stage_spec(entry: StageEntry, stages: Stages, roles: Sequence[Role] = ()) -> StageSpec:
    """Validate `entry`. If it names a file, `roles` selects among the file's stages."""
    name, values = split_stage_entry(entry)
    if not (info := find_stage(name, roles, stages)):
        raise InputError(f"unknown stage {name!r}. {suggest_closest_name(name, stages)}")
    with convert_errors():
        return info.build_spec(values)


def _find_chain_error(chain: list[StageInfo]) -> str | None:
    """Return why the stages of `chain` cannot run in this order, or None."""
    if not chain or not (chain[0].role is Role.CONNECTIVITY or chain[0].name in HARNESS_STAGES):
        return "a view starts with a connectivity estimator, such as pearson."
    if len({info.name for info in chain}) < len(chain):
        return "a stage appears twice; keep one."
    read_labels = False
    for previous, current in pairwise(chain):
        message = _find_layout_error(previous, current) or _find_plugin_error(previous, current)
        if message:
            return message
        is_compatible = (
            previous.gives.is_usable_as(current.takes) and current.name not in HARNESS_STAGES
        )
        if not is_compatible or current.role not in (Role.FEATURES, Role.STEP):
            return (
                f"{current.name} cannot follow {previous.name}: it is a {current.role} stage that "
                f"takes {current.takes}, and would get {previous.gives}. `fcbench methods` lists "
                "what fits."
            )
        if chain[0].name in HARNESS_STAGES and current.role is not Role.STEP:
            return f"only steps can follow {chain[0].name}; {current.name} is a feature method."
        if read_labels and Trait.READS_COVARIATES in current.traits:
            return f"{current.name} must come before any step that reads labels."
        read_labels |= current.role is Role.STEP and Trait.READS_LABELS in current.traits
    if chain[-1].role is Role.CONNECTIVITY:
        return f"{chain[-1].name} gives a {chain[-1].gives}; add a feature method, such as edges."
    return None


def _find_layout_error(estimator: StageInfo, consumer: StageInfo) -> str | None:
    """Return why `consumer` cannot take the directed or multi-band output of `estimator`."""
    layout = consumer.find_unsupported_layout(estimator.directed, estimator.bands)
    if layout is None:
        return None
    declaration = "takes_directed" if layout == "directed" else "takes_bands"
    hint = (
        f"If it handles those, set `{declaration} = True` in it"
        if consumer.plugin_file and consumer.takes.is_usable_as(Kind.MATRIX)
        else "Use `edges` and a predictor that takes features"
    )
    return f"{consumer.name} cannot follow {estimator.name}, whose matrices are {layout}. {hint}."


def _find_plugin_error(previous: StageInfo, current: StageInfo) -> str | None:
    """Explain the mismatches that a change to the plug-in, or to its position, resolves."""
    if previous.plugin_file and (previous.gives, current.takes) == (Kind.MATRIX, Kind.COVARIANCE):
        return (
            f"{current.name} cannot follow {previous.name}: it takes positive definite matrices. "
            "Set `positive_definite = True` in the plug-in, and shrink its matrices toward the "
            "identity if they may be singular."
        )
    if current.plugin_file and (previous.gives, current.role) == (Kind.FEATURES, Role.FEATURES):
        return (
            f"{current.name} cannot follow {previous.name}: a transformer in a view takes "
            f"{current.takes}. To transform features, put it in a Pipeline with a predictor, and "
            "name that as the `classifier`."
        )
    return None


def substitute_stages(spec: ModelSpec, task: Task, stages: Stages) -> ModelSpec:
    """Replace stages by their equivalents for `task`, keeping the parameters that they share."""

    def substitute(stage: StageSpec) -> StageSpec:
        if (info := stages.get(task.stage_substitutions.get(stage.name, ""))) is None:
            return stage
        parameter_names = {parameter.name for parameter in info.parameters}
        return info.build_spec({n: value for n, value in stage.values if n in parameter_names})

    views = tuple((name, view.map_stages(substitute)) for name, view in spec.views)
    return spec._replace(views=views, predictor=substitute(spec.predictor))


def get_task_mismatch_reason(spec: ModelSpec, task: Task, stages: Stages) -> str | None:
    for stage in spec.list_all_stages():
        if task.target_type.kind not in stages[stage.name].targets:
            return f"{stage.name} is not made for predicting {task.description}"
    return None
