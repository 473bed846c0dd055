"""A plug-in's code, read once for the driver, local servers, workers and saved models.

Its imports are found by static analysis, without running it.
"""

import ast
import hashlib
import importlib
import json
import os
import pathlib
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from itertools import chain
from pathlib import Path
from typing import Any, Self

from fcbench_services.domain.stages import Stages

_FCBENCH_PACKAGES = ("fcbench", "fcbench_protos", "fcbench_services")
_SITE_DIRECTORY_NAMES = ("site-packages", "dist-packages")
_FALSE_CONDITIONS = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")
_RESOURCE_MARKERS = (b"__file__", b"__path__", b"resources", b"pkgutil")
"""Code without any of these does not look for data files in its own directory."""


class ImportGraph:
    """The transitive imports of one file, including those inside functions.

    A user module is one that neither the standard library nor an installed distribution provides,
    so its code can change while no version does. Editable installs hold user modules.
    """

    def __init__(self, path: Path, source: bytes) -> None:
        self.sources: dict[str, bytes] = {}
        """The user modules, by relative path, such as `lab/kernels.py`."""
        self.origins: dict[str, str] = {}
        """The absolute path of each of `sources`."""
        self.distributions: dict[str, str] = {}
        self.libraries: dict[str, str] = {}
        """The other top-level modules, each with a checksum if no version identifies its code."""
        self._path = path
        self._added_directories: list[str] = []
        self._specs: dict[str, ModuleSpec] = {}
        self._complete_packages: set[str] = set()
        importlib.invalidate_caches()
        self._scan(source, path, package="")
        for name in {_get_root(file) for file in self.sources if not file.endswith(".py")}:
            # An extension module cannot be run from memory, so its package is imported normally.
            files = sorted(file for file in self.sources if _get_root(file) == name)
            self.libraries[name] = compute_checksum(*map(self.sources.pop, files))

    def _scan(self, source: bytes, path: Path, package: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (SyntaxError, ValueError):  # It is reported if the module is ever run.
            return
        self._added_directories += _find_added_directories(tree, path)
        for node in _walk_reachable(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                parents = package.split(".")[: package.count(".") + 2 - node.level]
                name = ".".join(filter(None, [*(parents if node.level else ()), node.module]))
                for alias in node.names:
                    if alias.name == "*":  # `__all__` may list submodules.
                        self._add_package(name)
                    else:
                        self._add_module(f"{name}.{alias.name}".removeprefix("."))
            elif get_function_name(node) in ("import_module", "__import__"):
                self._add_dynamic_import(node, package)

    def _add_dynamic_import(self, call: Any, package: str) -> None:
        """Add every module of the packages that a computed name is likely to be in."""
        match call.args:
            case [ast.Constant(str(name)), *_] if not name.startswith("."):
                self._add_module(name)
            case _:
                self._add_package(package.partition(".")[0])
                for node in ast.walk(call):
                    if isinstance(node, ast.Constant) and isinstance(node.value, str):
                        self._add_package(node.value.partition(".")[0])

    def _add_package(self, name: str) -> None:
        spec = self._add_module(name)
        if spec and name not in self._complete_packages:
            self._complete_packages.add(name)
            for module in pkgutil.iter_modules(spec.submodule_search_locations or []):
                self._add_package(f"{name}.{module.name}")

    def _add_module(self, name: str) -> ModuleSpec | None:
        """Add a module, its parents and their imports. Return its spec if it is a user module."""
        if name in self._specs or name in self.libraries or not name:
            return self._specs.get(name)
        parent, _, basename = name.rpartition(".")
        if not parent:
            spec = self._find_top_level_module(name)
        elif (parent_spec := self._add_module(parent)) and parent_spec.submodule_search_locations:
            spec = PathFinder.find_spec(basename, list(parent_spec.submodule_search_locations))
        else:
            return None
        if spec is None:
            return None
        self._specs[name] = spec
        locations = list(spec.submodule_search_locations or ())
        origin = Path(spec.origin or Path(locations[0], "__init__.py")).absolute()
        loader: Any = spec.loader
        source = loader.get_data(spec.origin) if spec.origin else b""
        file = name.replace(".", "/") + ("/__init__" if locations else "") + origin.suffix
        self.sources[file], self.origins[file] = source, str(origin)
        if origin.suffix == ".py":
            self._scan(source, origin, name if locations else parent)
        return spec

    def _find_top_level_module(self, name: str) -> ModuleSpec | None:
        """Return a user module's spec, or else record the distributions that provide the module."""
        directories = [*self._added_directories, *sys.path]
        # The plug-in `xgboost.py` must not shadow the library that it wraps.
        index = len(directories) if name == self._path.stem else 0
        directories.insert(index, str(self._path.parent))
        if (spec := _find_spec(name, directories)) is None:
            return None
        if (distributions := _find_distributions(name, spec)) is None:
            return spec
        self.distributions |= {provider.name: provider.version for provider in distributions}
        self.libraries[name] = "".join(sorted(map(_compute_install_checksum, distributions)))
        return None


def is_user_module(name: str) -> bool:
    """Check whether importing the top-level module `name` would give a user module."""
    spec = _find_spec(name, sys.path)
    return spec is not None and _find_distributions(name, spec) is None


def get_function_name(node: ast.AST) -> str:
    """Return the last part of the called name if `node` is a call, or else an empty string."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name
    return ""


def compute_checksum(*contents: bytes) -> str:
    """Hash `contents` to 12 hexadecimal digits. A single item gives a prefix of its SHA-256."""
    if len(contents) != 1:
        return compute_checksum(b"".join(hashlib.sha256(item).digest() for item in contents))
    return hashlib.sha256(contents[0]).hexdigest()[:12]


def _get_root(file: str) -> str:
    return re.split(r"[/.]", file)[0]


def _walk_reachable(node: ast.AST) -> Iterator[ast.AST]:
    """Yield nodes in source order, skipping the blocks that an imported module never runs."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and ast.unparse(node.test) in _FALSE_CONDITIONS:
        children = list(node.orelse)
    for child in children:
        yield from _walk_reachable(child)


def _find_spec(name: str, directories: Sequence[str]) -> ModuleSpec | None:
    """Find a top-level module on disk, unless it belongs to the standard library."""
    if name in sys.stdlib_module_names or name == "__main__":
        return None
    specs = (
        finder.find_spec(name, directories if finder is PathFinder else None)
        for finder in sys.meta_path
    )
    # A notebook may have imported the module from a directory that has since left `sys.path`.
    candidates = [*specs, getattr(sys.modules.get(name), "__spec__", None)]
    on_disk = [s for s in candidates if s and (s.has_location or s.submodule_search_locations)]
    return min(on_disk, key=lambda spec: not spec.has_location, default=None)


def _find_distributions(name: str, spec: ModuleSpec) -> list[metadata.Distribution] | None:
    """Find the distributions that installed a top-level module. Return None for a user module."""
    if name in _FCBENCH_PACKAGES:
        return list(metadata.distributions(name="fcbench"))[:1]
    roots = [Path(path).parent for path in spec.submodule_search_locations or [str(spec.origin)]]
    site_roots = [root for root in roots if root.name in _SITE_DIRECTORY_NAMES]
    # `metadata.packages_distributions` checks every installed file, which takes seconds.
    providers = [
        distribution
        for distribution in metadata.distributions(path=list(map(str, roots)))
        if re.search(rf"\n{re.escape(name)}[/.]", f"\n{distribution.read_text('RECORD')}")
    ]
    if providers or not site_roots:
        return providers or None
    # A system's package manager may remove RECORD.
    return [
        distribution
        for distribution in metadata.distributions(path=list(map(str, site_roots)))
        if name in (distribution.read_text("top_level.txt") or distribution.name or "").split()
    ] or None


def _compute_install_checksum(distribution: metadata.Distribution) -> str:
    """Hash a distribution built from a directory or a repository, whose version may lag."""
    url = json.loads(distribution.read_text("direct_url.json") or "{}")
    if distribution.name == "fcbench" or not url.keys() & {"dir_info", "vcs_info"}:
        return ""
    records = (distribution.read_text("RECORD") or "").splitlines()
    code = sorted(record for record in records if re.search(r"\.(py|so),", record))
    return compute_checksum("".join(code).encode())


def _find_added_directories(tree: ast.Module, path: Path) -> list[str]:
    """Evaluate what a module adds to `sys.path`, as far as `os` and `pathlib` suffice for that."""
    namespace = vars(os.path) | {"os": os, "pathlib": pathlib, "Path": Path, "sys": sys}
    namespace |= {"__file__": str(path), "__builtins__": {"str": str}}
    assignments: dict[str, ast.expr] = {}

    def evaluate(expression: ast.expr) -> Any:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and node.id in assignments:
                namespace[node.id] = evaluate(assignments.pop(node.id))
        return eval(ast.unparse(expression), namespace)

    directories: list[str] = []
    for node in _walk_reachable(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                assignments |= {name: value} if value else {}
            case (
                ast.Call(target, [*_, value])
                | ast.Assign([target], value)
                | ast.AugAssign(target, _, value)
            ) if ast.unparse(target).startswith(("sys.path", "site.addsitedir")):
                with suppress(Exception):  # An import that depends on it is rejected when it runs.
                    result = evaluate(value)
                    directories += map(os.fspath, result if isinstance(result, list) else [result])
    return directories


@dataclass(frozen=True)
class PluginSnapshot:
    """A plug-in file, with the user modules and the distributions that it imports."""

    path: Path
    """The file's `__file__`. It is not read again, and need not exist."""
    source: bytes = field(repr=False)
    modules: Mapping[str, bytes] = field(default_factory=dict, repr=False, hash=False)
    """The user modules' sources, by relative path, such as `lab/kernels.py`."""
    origins: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The `__file__` of each of `modules`."""
    distributions: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    """The imported distributions' versions, at the time when the code was read."""
    libraries: Mapping[str, str] | None = field(default=None, repr=False, hash=False)
    """As in `ImportGraph`. None in a model of format 1, whose imports were not recorded."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a plug-in file and its imports, without running them."""
        path = path.resolve()
        source = path.read_bytes()
        graph = ImportGraph(path, source)
        return cls(path, source, graph.sources, graph.origins, graph.distributions, graph.libraries)

    @cached_property
    def digest(self) -> str:
        """Identify the code, whatever its location and the installed libraries."""
        modules = ((name.encode(), source) for name, source in sorted(self.modules.items()))
        return compute_checksum(self.source, *chain.from_iterable(modules))

    @cached_property
    def version(self) -> str:
        """Identify the code and its libraries. This is the version of the plug-in's stages."""
        if not self.libraries:
            return self.digest
        libraries = json.dumps([self.distributions, self.libraries], sort_keys=True)
        return f"{self.digest}+{compute_checksum(libraries.encode())[:6]}"

    @property
    def may_locate_data(self) -> bool:
        """Whether the code may use its own path to find data files."""
        sources = (self.source, *self.modules.values())
        return any(marker in source for source in sources for marker in _RESOURCE_MARKERS)

    def to_files(self, *, with_paths: bool = False) -> dict[str, bytes]:
        """Return the files that `load` reads, by relative path.

        Local paths are omitted, unless `with_paths` is set or the code may need them to find data.
        """
        files = {f"{self.digest}.py": self.source}
        files |= {f"{self.digest}/{name}": source for name, source in self.modules.items()}
        with_paths |= self.may_locate_data
        record = {
            "path": str(self.path) if with_paths else None,
            "modules": {name: self.origins[name] if with_paths else None for name in self.modules},
            "distributions": self.distributions,
            "libraries": self.libraries,
        }
        return files | {f"{self.digest}.json": json.dumps(record, indent=1).encode()}

    def save(self, directory: Path) -> Path:
        """Write a temporary copy for another process, and return the path to pass to `load`."""
        for name, content in self.to_files(with_paths=True).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        return directory / f"{self.digest}.py"

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the files of `to_files`, given the path of `<digest>.py`, without running them."""
        path = path.absolute()
        source, record_path = path.read_bytes(), path.with_suffix(".json")
        if not record_path.exists():
            return cls(path, source)
        try:
            record = json.loads(record_path.read_bytes())
            paths = {name: path.with_suffix("") / name for name in record["modules"]}
            modules = {name: copy.read_bytes() for name, copy in paths.items()}
            origins = {n: str(_choose_location(record["modules"][n], paths[n])) for n in paths}
            location = _choose_location(record["path"], path)
            return cls(
                location, source, modules, origins, record["distributions"], record["libraries"]
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{record_path} is damaged ({error!r})") from error


def _choose_location(original: str | None, copy: Path) -> Path:
    """Choose a file's `__file__`: the original, if its directory and so its data files exist."""
    return Path(original) if original and os.access(Path(original).parent, os.X_OK) else copy


def attach_plugin_files(stages: Stages, plugins: Iterable[PluginSnapshot]) -> Stages:
    """Set `plugin_files` in a catalogue that came from a service, which reports only versions."""
    paths = list_paths_by_version(plugins)
    return {name: replace(s, plugin_files=paths.get(s.version, ())) for name, s in stages.items()}


def list_paths_by_version(plugins: Iterable[PluginSnapshot]) -> dict[str, tuple[Path, ...]]:
    """Group the paths of identical plug-ins, which share their stages.

    Raise a `ValueError` if their results may differ, because each reads the files beside it.
    """
    paths: dict[str, tuple[Path, ...]] = {}
    for plugin in plugins:
        copies = paths.get(plugin.version, ())
        if copies and plugin.may_locate_data and plugin.path not in copies:
            raise ValueError(
                f"{copies[0]} and {plugin.path} have identical code, which may read different "
                "data files. Add a comment to one, so that their results are stored separately"
            )
        paths[plugin.version] = tuple(dict.fromkeys([*copies, plugin.path]))
    return paths
