"""Generating a plug-in file that reconstructs an estimator object from a study's `methods`.

The file is private and temporary. It contains the object's parameters and any notebook code, and
imports every module that they need, so that its snapshot covers everything that can affect a score.
"""

import atexit
import dis
import io
import math
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from tempfile import mkdtemp
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from fcbench_services.domain.snapshots import compute_checksum, is_user_module
from fcbench_services.domain.stages import derive_stage_name

_DECLARATIONS = (
    *("takes", "targets", "name", "citation", "takes_directed", "takes_bands"),
    *("directed", "positive_definite", "bands", "needs_all_regions"),
)
_UNPICKLE = "from pickle import loads as _unpickle"


def write_plugin_file(estimator: Any) -> Path:
    """Write the plug-in file for an estimator object or class, and return its path."""
    name = derive_stage_name(estimator)
    try:
        instance = estimator() if isinstance(estimator, type) else estimator
        source = _generate_source(instance).encode()
    except Exception as error:  # Pickling an arbitrary object can raise any exception.
        raise ValueError(
            f"{name} cannot be copied to the services ({error}). Let it open files and "
            "connections in `fit`, or put it in a Python file and name that"
        ) from error
    path = _create_temporary_directory() / compute_checksum(source) / f"{name}.py"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(source)
    return path


def is_generated_plugin(path: Path) -> bool:
    return path.parent.parent.name.startswith("fcbench-objects-")


def contains_pickle(source: bytes) -> bool:
    """Return whether `source` is a generated plug-in that embeds a pickle."""
    return _UNPICKLE.encode() in source.splitlines()


@cache
def _create_temporary_directory() -> Path:
    directory = mkdtemp(prefix="fcbench-objects-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _generate_source(estimator: Any) -> str:
    writer = _ExpressionWriter()
    write, attributes = writer.format_expression, getattr(estimator, "__dict__", {})
    if _is_plain_estimator(estimator):  # This avoids a pickle, with which no model can be saved.
        lines = [
            f"estimator = object.__new__({write(type(estimator))})",
            f"vars(estimator).update({write(attributes)})",
        ]
    else:
        lines = [f"estimator = {write(estimator)}"]
        declared = (name for name in _DECLARATIONS if name in attributes)
        lines += [f"estimator.{name} = {write(attributes[name])}" for name in declared]
    header = ["from importlib import import_module"]
    if writer.has_pickled:
        header += ["import sys", _UNPICKLE, *_format_pickle_imports(writer.modules)]
    return "\n".join([*header, *lines, ""])


def _is_plain_estimator(estimator: Any) -> bool:
    """Check for a connectivity estimator without `get_params`, whose state is its `__dict__`."""
    return (
        hasattr(estimator, "estimate_connectivity")
        and _is_importable(type(estimator))
        and not any(hasattr(estimator, n) for n in ("get_params", "__slots__", "__setstate__"))
    )


def _format_pickle_imports(modules: Iterable[str]) -> Iterator[str]:
    """Yield the lines that import the pickles' modules, and register the user's by name."""
    names = {parent for name in modules for parent in accumulate(name.split("."), "{}.{}".format)}
    for name in sorted(filter(None, names)):
        yield f"_ = lambda: import_module({name!r})"
        if is_user_module(name.partition(".")[0]):
            with suppress(ImportError):  # `from a import b` may not name a module.
                import_module(name)  # Import now, so that loading the file adds no module here.
                yield f"sys.modules.setdefault({name!r}, import_module({name!r}))"


class _ExpressionWriter:
    """Writes constructor calls and literals, and pickles only what those cannot express."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        """The modules to which the pickles refer."""
        self.has_pickled = False

    def format_expression(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        value_type, write = type(value), self.format_expression
        if value_type is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or value_type in (bool, int, float, str, range):
            return repr(value)
        if value_type in (list, tuple):
            return f"{value_type.__name__}([{', '.join(map(write, value))}])"
        if value_type is dict:
            return "{" + ", ".join(f"{write(k)}: {write(v)}" for k, v in value.items()) + "}"
        if value_type is np.ndarray and value.dtype.kind in "biuf":
            return f"{write(np.array)}({write(value.tolist())}, {value.dtype.name!r})"
        if _is_importable(value):
            return f"import_module({_find_public_module(value)!r}).{value.__name__}"
        if hasattr(value_type, "get_params"):
            return f"{write(value_type)}(**{write(value.get_params(deep=False))})"
        self.has_pickled = True
        _Pickler(buffer := io.BytesIO(), self.modules).dump(value)
        return f"_unpickle({buffer.getvalue()!r})"


class _Pickler(cloudpickle.Pickler):
    """A pickler that embeds the code of notebook classes, and records the modules it references."""

    def __init__(self, file: io.BytesIO, modules: set[str]) -> None:
        super().__init__(file)
        self._modules = modules

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self._modules.add(value.__name__)
        elif isinstance(value, CodeType):
            self._modules.update(_find_imported_names(value))
        elif reduced is NotImplemented and callable(value):  # It is pickled by name.
            self._modules.add(getattr(value, "__module__", None) or "builtins")
        if reduced is NotImplemented or reduced[0].__name__ != "_make_skeleton_class":
            return reduced
        # cloudpickle gives each class a random tracking ID, which would change the stored results'
        # keys on every run. It has no public option to omit the ID, so this edits the arguments of
        # its private constructor.
        constructor, (*class_arguments, _, extra), *state = reduced
        return constructor, (*class_arguments, None, extra), *state


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    is_exported = getattr(module, getattr(value, "__name__", ""), None) is value
    return is_exported and value.__module__ != "__main__"


def _find_public_module(value: Any) -> str:
    """Return the outermost package that exports `value`, since a library may move inner modules."""
    names = accumulate(value.__module__.split("."), "{}.{}".format)
    exports = ((name, getattr(sys.modules.get(name), "__dict__", {})) for name in names)
    matches = (name for name, namespace in exports if namespace.get(value.__name__) is value)
    return str(next(matches, value.__module__))


def _find_imported_names(code: CodeType) -> Iterator[str]:
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
