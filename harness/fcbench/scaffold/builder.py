"""`StudyBuilder`, which collects the YAML lines of a dataset entry and prompts for choices."""

import os
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path

import yaml

NONE_CHOICE = "none"
FILL_IN = "FILL IN"

type _Responses = Sequence[str] | Mapping[str, str]


class Choices(dict[str, str]):
    """The valid responses to a prompt, each with a description that may be empty."""

    def __init__(
        self, choices: _Responses, *, allow_multiple: bool = False, option: str = ""
    ) -> None:
        super().__init__(choices if isinstance(choices, Mapping) else dict.fromkeys(choices, ""))
        self.allow_multiple = allow_multiple
        self.option = option
        """The option of `fcbench init` that replaces the prompt."""


Prompt = Callable[[str, Choices], str | list[str]]


class StudyBuilder:
    """Builds one commented entry of `datasets`, with paths relative to `relative_to`."""

    def __init__(self, relative_to: Path, prompt: Prompt) -> None:
        self._relative_to = relative_to
        self._prompt = prompt
        self._responses: dict[tuple[str, ...], list[str]] = {}
        self._lines: list[str | StudyBuilder] = []
        self._keys: set[str] = set()
        self.abide_sites: set[str] = set()
        """If the subjects are ABIDE I's, the sites that have scans."""

    def choose(self, message: str, choices: _Responses, option: str = "") -> str:
        return self._get_response(message, Choices(choices, option=option))[0]

    def choose_multiple(self, message: str, choices: _Responses, option: str = "") -> list[str]:
        return self._get_response(message, Choices(choices, allow_multiple=True, option=option))

    def add(self, key: str, value: object, comment: str = "") -> None:
        self._keys.add(key)
        self._lines.append(self._format_line(key, value, comment))

    def copy_as(self, name: str, removed_keys: Iterable[str]) -> StudyBuilder:
        """Copy the entry under `name`, without its comment lines and `removed_keys`."""
        duplicate, prefixes = copy(self), ("#", *(f"{key}:" for key in ("name", *removed_keys)))
        duplicate._keys = self._keys - set(removed_keys)
        duplicate._lines = [
            self._format_line("name", name, ""),
            *(x for x in self._lines if not (isinstance(x, str) and x.startswith(prefixes))),
        ]
        return duplicate

    def suggest(self, key: str, value: object, comment: str) -> None:
        """Add a line that is commented out."""
        self._lines.append("# " + self._format_line(key, value, comment).replace("\n", " "))

    def add_comment(self, text: str) -> None:
        self._lines += ["# " + line for line in textwrap.wrap(" ".join(text.split()), 94)]

    def add_section(self, key: str, comment: str = "") -> StudyBuilder:
        """Add a nested mapping, and return its builder, which shares this one's responses."""
        section = copy(self)
        section._lines, section._keys = [], set()
        self._lines += [_append_comment(f"{_format_flow_yaml(key)}:", comment), section]
        return section

    def has_key(self, key: str) -> bool:
        return key in self._keys

    def format_path(self, path: Path) -> str:
        """Format `path` relative to the study, unless the two share only the root directory."""
        base_directory = self._relative_to.resolve()
        has_common_parent = len(Path(os.path.commonpath([path, base_directory])).parts) > 1
        return os.path.relpath(path, base_directory) if has_common_parent else str(path)

    def to_yaml(self) -> str:
        """Render the entry as an item of `datasets`."""
        return "  - " + "\n    ".join(self._render_lines()) + "\n"

    def _get_response(self, message: str, choices: Choices) -> list[str]:
        """Prompt for a choice, unless there is only one or the same prompt was answered before."""
        if (key := (message, *choices)) not in self._responses:
            response = list(choices) if len(choices) == 1 else self._prompt(message, choices)
            self._responses[key] = [response] if isinstance(response, str) else response
        return self._responses[key]

    def _render_lines(self) -> Iterator[str]:
        for line in self._lines:
            if isinstance(line, str):
                yield line
            else:
                yield from ("  " + nested_line for nested_line in line._render_lines())

    def _format_line(self, key: str, value: object, comment: str) -> str:
        return _append_comment(f"{key}: {_format_flow_yaml(self._convert_value(value))}", comment)

    def _convert_value(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(self._convert_value, value))
        if isinstance(value, dict):
            return {key: self._convert_value(item) for key, item in value.items()}
        if isinstance(value, str) and re.fullmatch(r"0|[1-9]\d{0,8}", value):
            return int(value)
        return self.format_path(value) if isinstance(value, Path) else value


def unwrap_singleton(values: Collection[object]) -> object:
    """Return the item of a sequence that has only one, and otherwise `values`."""
    return values[0] if isinstance(values, Sequence) and len(values) == 1 else values


def _format_flow_yaml(value: object) -> str:
    text = yaml.safe_dump(
        [value], default_flow_style=True, width=10_000, allow_unicode=True, sort_keys=False
    )
    return text.strip()[1:-1]


def _append_comment(line: str, comment: str) -> str:
    return f"{line}  # {' '.join(comment.split())}" if comment else line
