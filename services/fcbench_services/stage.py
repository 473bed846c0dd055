"""The `@stage` declaration, which generates a constructor, validation and a catalogue entry."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from enum import IntEnum
from types import NoneType
from typing import Any, ClassVar, Self, dataclass_transform, get_args, get_type_hints

from sklearn.base import BaseEstimator, TransformerMixin

from fcbench_services.domain.costs import Cost, Shape
from fcbench_services.domain.parameters import Parameter, Value, ValueType
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Role, StageInfo, Trait
from fcbench_services.domain.targets import ALL_TARGETS, TargetKind

_VALUE_TYPES: dict[frozenset[object], ValueType] = {
    frozenset([bool]): ValueType.BOOLEAN,
    frozenset([int]): ValueType.INTEGER,
    frozenset([float]): ValueType.NUMBER,
    frozenset([str]): ValueType.TEXT,
    frozenset([int, str]): ValueType.DURATION,
    frozenset([int, tuple[int, ...]]): ValueType.INTEGERS,
}
_SHAPE_DESCRIPTIONS = {
    Kind.SERIES: "each subject's series, of shape (n_frames, n_regions)",
    Kind.MATRIX: "each subject's matrix, of shape (n_regions, n_regions)",
    Kind.RAW_MATRIX: "each subject's matrix on any scale, of shape (n_regions, n_regions)",
    Kind.COVARIANCE: "each subject's covariance, of shape (n_regions, n_regions)",
    Kind.SEQUENCE: "each subject's sequence, of shape (n_windows, n_edges)",
    Kind.FEATURES: "a table of shape (n_subjects, n_features)",
    Kind.SCORES: "scores of shape (n_subjects,)",
}


class Phase(IntEnum):
    """The first phase that reads a parameter. Earlier phases are shared by all its values."""

    PREPARE = 1
    FIT = 2
    TRANSFORM = 3


class Stage(BaseEstimator):
    """A scikit-learn estimator that a service can host. Declare subclasses with `@stage`."""

    role: ClassVar[Role]
    takes: ClassVar[Kind]
    gives: ClassVar[Kind]
    info: ClassVar[StageInfo]
    phases: ClassVar[dict[str, Phase]]
    prose: ClassVar[str]
    families: ClassVar[tuple[str, ...]] = ()
    implied_traits: ClassVar[frozenset[Trait]] = frozenset()
    """The traits that a base class implements for all of its stages."""

    @property
    def keeps_training_people(self) -> bool:
        """Whether the fitted stage, once saved, still holds its training subjects' data."""
        return False

    def estimate_cost(self, shape: Shape) -> Cost:
        """Estimate the time and memory that the stage needs for an input of size `shape`."""
        return Cost()

    def check_parameters(self) -> None:
        """Raise a `ValueError` that names the first parameter whose value is not allowed."""
        for declared in self.info.parameters:
            declared.validate(getattr(self, declared.name))

    def __copy__(self) -> Self:
        """Copy all attributes, including the caches that `__getstate__` omits."""
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied


class Transformer(TransformerMixin, Stage):
    """Base class of all stages except predictors."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = Trait.LEARNS in self.info.traits
        tags.target_tags.required = Trait.READS_LABELS in self.info.traits
        return tags


def parameter(
    help: str,
    *,
    default: Value,
    phase: Phase = Phase.FIT,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    """Declare a constructor argument of a stage. The attribute's annotation gives its type."""
    bounds = {"at_least": at_least, "above": above, "at_most": at_most}
    rules = {"help": help, "choices": choices, **bounds}
    return dataclasses.field(default=default, metadata={"phase": phase, "rules": rules})


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(parameter,))
def stage[S: Stage](
    name: str = "",
    *traits: Trait,
    version: int = 1,
    citation: str = "",
    targets: Iterable[TargetKind] = (),
    prose: str = "",
    families: tuple[str, ...] = (),
    libraries: tuple[str, ...] = (),
    directed: bool = False,
    bands: tuple[str, ...] = (),
) -> Callable[[type[S]], type[S]]:
    """Give a class its keyword-only constructor and its catalogue entry.

    The first line of the class's docstring is its summary. Shapes, parameters and the bases'
    attributes are appended to the docstring.

    Parameters
    ----------
    name : str
        The name in a study. A base class that only declares parameters has none.
    *traits : Trait
    version : int
        Raise it whenever the output changes, so that stored results are recomputed.
    citation : str
    targets : iterable of TargetKind
        By default binary targets for a stage that reads labels, and otherwise all kinds.
    prose : str
        Sentences for a paper's Methods, which precede those of unnamed bases. `{name}` is replaced
        by a parameter's value. A sentence is omitted if one of its values is None or false, or if
        it contains `{not name}` and that value is set. Before a sentence, neither is printed.
    families : tuple of str
        For a built-in feature method, the values of `--family` under which a service hosts it.
    libraries : tuple of str
        Optional distributions, each importable under the same name, which the stage must import
        lazily. A service hosts a built-in stage only if they are installed.
    directed : bool
        Whether a connectivity estimator gives directed matrices.
    bands : tuple of str
        The bands for which a connectivity estimator gives one matrix each.
    """
    default_targets = [TargetKind.BINARY] if Trait.READS_LABELS in traits else ALL_TARGETS

    def declare_stage(cls: type[S]) -> type[S]:
        declared: Any = dataclasses.dataclass(kw_only=True, repr=False, eq=False)(cls)
        fields = dataclasses.fields(declared)
        parameters = tuple(_build_parameter(cls, field) for field in fields)
        cls.phases = {field.name: field.metadata["phase"] for field in fields}
        cls.prose, cls.families = prose, families
        if not name:
            return cls
        cls.info = StageInfo(
            name=name,
            role=cls.role,
            takes=cls.takes,
            gives=cls.gives,
            version=str(version),
            summary=(inspect.getdoc(cls) or "").partition("\n")[0],
            citation=citation,
            parameters=parameters,
            traits=cls.implied_traits.union(traits),
            targets=frozenset(targets or default_targets),
            prose=_collect_prose(cls) if prose else (),
            libraries=libraries,
            directed=directed,
            bands=bands,
        )
        cls.__doc__ = _build_docstring(cls, cls.info)
        return cls

    return declare_stage


def _build_parameter(cls: type, field: dataclasses.Field[Any]) -> Parameter:
    # A plug-in may have `from __future__ import annotations`.
    hint = get_type_hints(cls)[field.name] if isinstance(field.type, str) else field.type
    value_type = _VALUE_TYPES.get(frozenset(get_args(hint) or [hint]) - {NoneType})
    if not (value_type and field.metadata):
        raise TypeError(
            f"{cls.__name__}.{field.name} must be a bool, int, float or str that is declared with "
            "`parameter()`, or else a ClassVar"
        )
    default: Any = field.default
    return Parameter(name=field.name, type=value_type, default=default, **field.metadata["rules"])


def _collect_prose(cls: type[Stage]) -> tuple[str, ...]:
    inherited = (vars(base).get("prose") for base in cls.__mro__[1:] if "info" not in vars(base))
    return tuple(re.split(r"(?<=\.) ", " ".join(filter(None, [cls.prose, *inherited]))))


def _build_docstring(cls: type, info: StageInfo) -> str:
    """Append shapes, parameters, inherited attributes and the citation to the class's docstring."""
    output = _SHAPE_DESCRIPTIONS[info.gives] + ", for each band" * bool(info.bands)
    shapes = f"Takes {_SHAPE_DESCRIPTIONS[info.takes]}. Gives {output}."
    attributes = dict.fromkeys(
        entry
        for base in cls.__mro__
        for entry in re.findall(r"\S.*(?:\n +.*)*", _split_docstring(base)[1])
    )
    sections = {
        "Parameters": "\n".join(map(_format_parameter, info.parameters)),
        "Attributes": "\n".join(attributes),
        "References": textwrap.fill(info.citation, 88),
    }
    titled = (f"{title}\n{'-' * len(title)}\n{body}" for title, body in sections.items() if body)
    return "\n\n".join([_split_docstring(cls)[0], textwrap.fill(shapes, 88), *titled])


def _split_docstring(cls: type) -> tuple[str, str]:
    """Return the text before the Attributes section, and that section's entries."""
    docstring = "" if cls.__module__.startswith("sklearn.") else cls.__doc__ or ""
    text, _, remainder = inspect.cleandoc(docstring).partition("\n\nAttributes\n----------\n")
    return text, remainder.partition("\n\n")[0]


def _format_parameter(declared: Parameter) -> str:
    allowed = declared.allowed_values.replace("true or false", "True or False")
    return f"{declared.name} : {allowed}, default={declared.default!r}\n    {declared.help}."
