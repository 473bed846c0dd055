"""Loading and validating a study file, and the templates that ship with fcbench."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, PrivateAttr, ValidationError, model_validator

from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError, convert_errors
from fcbench.formatting import suggest_closest_name
from fcbench.readers.files import decode_text
from fcbench.schema import Section, StudyPath, format_validation_errors
from fcbench.splits.folds import CrossValidation
from fcbench.study.methods import Adjustment, MethodEntry, ThresholdEntry
from fcbench.study.published import Publication
from fcbench.study.settings import (
    ClusterSettings,
    EdgeTestSettings,
    ReliabilitySettings,
    ServiceSettings,
    TrackingSettings,
)
from fcbench_services.domain.devices import DeviceKind
from fcbench_services.domain.snapshots import PluginSnapshot, list_paths_by_version

MAX_STUDY_BYTES = 2**20

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
_DEMOS = {"binary": "demo", "regression": "demo-regression", "multiclass": "demo-multiclass"}


class Study(Section):
    """A validated study. Its attributes are the keys of a study file.

    A function that takes a `Study` also accepts the file's path, or a mapping with the same keys.
    """

    name: str = Field(default="study", min_length=1)
    datasets: list[DatasetSpec] = Field(min_length=1)
    methods: list[MethodEntry] = Field(min_length=1)
    plugins: list[StudyPath] = Field(default=[])
    cv: CrossValidation = CrossValidation()
    adjust: Adjustment = "none"
    class_weight: Literal["balanced"] | None = None
    threshold: ThresholdEntry = None
    primary: tuple[str, str] | None = None
    """The prespecified comparison."""
    permutations: int = Field(default=0, ge=0, le=100_000)
    surrogates: int = Field(default=0, ge=0, le=10_000)
    edge_test: EdgeTestSettings = EdgeTestSettings()
    reliability: ReliabilitySettings | None = None
    equivalence_margin: float = Field(default=0.05, gt=0, lt=0.5)
    published: list[Publication] = Field(default=[])
    device: DeviceKind = "cpu"
    workers: int | None = Field(default=None, ge=1)
    services: ServiceSettings = ServiceSettings()
    cluster: ClusterSettings = ClusterSettings()
    tracking: TrackingSettings = TrackingSettings()

    _origin: str = PrivateAttr(default="study")

    @property
    def origin(self) -> str:
        """The study's name in error messages: its file's path, if it has one."""
        return self._origin

    @property
    def plugin_files(self) -> tuple[Path, ...]:
        paths = [*self.plugins, *(path for entry in self.methods for path in entry.plugin_files)]
        return tuple(dict.fromkeys(path.resolve() for path in paths))

    @property
    def denoising_labels(self) -> list[str]:
        """The distinct values of `denoise` that the methods set, sweep or tune."""
        return list(dict.fromkeys(label for m in self.methods for label in m.denoising_labels))

    def read_plugins(self) -> tuple[PluginSnapshot, ...]:
        """Read the plug-ins' code. Call this once per run, so that later edits have no effect."""
        return read_plugins(self.plugin_files)

    def get_dataset(self, name: str) -> DatasetSpec:
        datasets = {dataset.name: dataset for dataset in self.datasets}
        if name not in datasets:
            raise InputError(f"`datasets` has no {name!r}. {suggest_closest_name(name, datasets)}")
        return datasets[name]

    def override(self, *, scheduler: str | None = None, **keys: Any) -> Self:
        """Return a copy with the keys that are not None, such as command-line options, replaced."""
        if scheduler:
            keys["cluster"] = ClusterSettings(scheduler=scheduler, tls=self.cluster.tls)
        return self.model_copy(update={k: v for k, v in keys.items() if v is not None})

    @model_validator(mode="after")
    def _validate_dataset_names(self) -> Self:
        names = [name for d in self.datasets for name in dict.fromkeys([d.name, *d.cohort_names])]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"datasets: {count} are named {name!r}; give each a unique name")
        return self


def read_plugins(paths: Iterable[Path]) -> tuple[PluginSnapshot, ...]:
    try:
        plugins = tuple(map(PluginSnapshot.read, paths))
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot read the plug-in's code: {error.strerror}. Check the path."
        ) from error
    with convert_errors("{}."):
        list_paths_by_version(plugins)
    return plugins


class _StudyWithoutMethods(Study):
    methods: list[MethodEntry] = Field(default=[])


StudySource = Study | Mapping[str, Any] | str | os.PathLike[str]


def load_study(source: StudySource, *, needs_methods: bool = True) -> Study:
    """Return the validated study from a path, a mapping or a `Study`."""
    if isinstance(source, Study):
        return source
    if isinstance(source, Mapping):
        content, origin, directory = dict(source), "study", Path.cwd()
    else:
        path = Path(source)
        content, origin, directory = _read_study_file(path), str(path), path.resolve().parent
    study_class = Study if needs_methods else _StudyWithoutMethods
    try:
        study = study_class.model_validate(content, context={"directory": directory})
    except ValidationError as error:
        lines = (f"{origin}: {line}" for line in format_validation_errors(error, content))
        raise InputError("\n".join(lines)) from None
    study._origin = origin
    return study


class _StudyLoader(yaml.SafeLoader):
    """A YAML loader with the scalar rules of `_SCALAR_PATTERNS`, which rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        visited_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in visited_keys:
                problem = f"the key {key.value!r} appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            visited_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)  # So that no value contains itself.
        except (ValueError, LookupError, AttributeError) as error:  # PyYAML's, as for `!!int a`.
            problem = f"expected a value of the type {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


# YAML 1.1 parses 1e-3 as a string, the ID 0010042 as octal, and the label `yes` as a boolean.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}
_StudyLoader.yaml_implicit_resolvers = {
    None: [
        (f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"))
        for tag, pattern in _SCALAR_PATTERNS.items()
    ]
}


def parse_yaml_value(text: str) -> Any:
    """Parse one value with the rules of a study file."""
    try:
        return yaml.load(text, _StudyLoader)
    except yaml.YAMLError, RecursionError:
        raise InputError(f"{text!r} is not a value, such as 40, 60s or [1, 2].") from None


def _read_study_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_STUDY_BYTES:
            raise InputError(f"{path}: a study file has at most 1 MiB. Is this a data file?")
        content = yaml.load(decode_text(path.read_bytes(), path), _StudyLoader)
    except OSError as error:
        message = f"{path}: {error.strerror}. `fcbench init` writes a study file."
        raise InputError(message) from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path}: this is not valid YAML. Indent with spaces, and put quotes around a value "
            f"that starts with a brace or contains a colon.\n{error}"
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected keys such as `datasets:` and `methods:`")
    has_name = any(str(key).casefold() == "name" for key in content)
    return content if has_name else {"name": path.stem, **content}


def get_demo_path(target: str) -> Path:
    if target.casefold() not in _DEMOS:
        hint = suggest_closest_name(target, _DEMOS)
        raise InputError(f"--target: there is no demo of {target!r}. {hint}")
    return _TEMPLATE_DIRECTORY / f"{_DEMOS[target.casefold()]}.yaml"


def read_template(name: str) -> str:
    valid_names = sorted(path.stem for path in _TEMPLATE_DIRECTORY.glob("*.yaml"))
    if name not in valid_names:
        hint = suggest_closest_name(name, valid_names)
        raise InputError(f"--template: there is none named {name!r}. {hint}")
    return (_TEMPLATE_DIRECTORY / f"{name}.yaml").read_text(encoding="utf-8")


def replace_datasets(template: str, datasets: str) -> str:
    """Replace the template's `datasets`. Adapt its baselines to what these datasets support."""
    if re.search(r"(?m)^ +values: raw$", datasets):
        template = template.replace("recommended\n  - tangent\n  - pearson\n", "precomputed\n")
    if not re.search(r"(?m)^ +(confounds|site):", datasets):
        template = template.replace("  - confounds-only", "  # - confounds-only")
    return re.sub(r"(?m)^datasets:\n(?: .*\n)*", lambda _: datasets.rstrip() + "\n", template)
