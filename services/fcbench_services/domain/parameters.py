"""The types and ranges of stage parameters, and validation of their values."""

import json
import math
import re
from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral, Real
from typing import Any

Value = bool | int | float | str | tuple[int, ...] | None

Duration = int | str
"""A number of frames, or seconds written as `"100s"`."""

_SECONDS_PATTERN = re.compile(r"(\d+(?:\.\d+)?) ?s")


class ValueType(StrEnum):
    BOOLEAN = "boolean"
    INTEGER = "integer"
    NUMBER = "number"
    TEXT = "text"
    DURATION = "duration"
    INTEGERS = "integers"
    ANY = "any"


_TYPE_DESCRIPTIONS = {
    ValueType.BOOLEAN: "true or false",
    ValueType.INTEGER: "an integer",
    ValueType.NUMBER: "a number",
    ValueType.TEXT: "text",
    ValueType.DURATION: "seconds, such as 100s, or a number of frames",
    ValueType.INTEGERS: "an integer or a list of integers",
    ValueType.ANY: "a number, text, true, false, null or a list of integers",
}


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """A parameter's type and range. If its default is None, it also accepts None."""

    name: str
    type: ValueType
    default: Value
    help: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()

    @property
    def allowed_values(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        bounds = {"at least": self.at_least, "above": self.above, "at most": self.at_most}
        limits = " and ".join(f"{word} {n:.12g}" for word, n in bounds.items() if n is not None)
        return ", ".join(filter(None, [_TYPE_DESCRIPTIONS[self.type], limits]))

    def validate(self, value: object) -> Value:
        """Return `value` in canonical form, so that `1` and `1.0` have the same cache key."""
        if value is None and (self.default is None or self.type is ValueType.ANY):
            return None
        canonical = self._canonicalize(value)
        if canonical is None:
            # In the syntax of a study file: null, true, [1, 2].
            displayed = repr(value) if isinstance(value, str) else json.dumps(value, default=str)
            raise ValueError(f"{self.name} must be {self.allowed_values}; got {displayed}")
        return canonical

    def _canonicalize(self, value: object) -> Value:
        match self.type, value:
            case ValueType.BOOLEAN, bool():
                return value
            case ValueType.ANY, _ if isinstance(value, bool | str):
                return value
            case ValueType.TEXT, str() if not self.choices or value in self.choices:
                return value
            case ValueType.DURATION, str() if seconds := _SECONDS_PATTERN.fullmatch(value):
                # `:g` writes a value outside this range with an exponent, which is no duration.
                return f"{float(seconds[1]):g}s" if 1e-4 <= float(seconds[1]) <= 999_999 else None
            case ((ValueType.INTEGERS | ValueType.ANY), [_, *_] as items):
                integers = [n for item in items if (n := self._parse_integer(item)) is not None]
                return tuple(integers) if len(integers) == len(items) else None
            case ((ValueType.INTEGER | ValueType.INTEGERS | ValueType.DURATION), _):
                return self._parse_integer(value)
            case ValueType.ANY, Integral():
                return self._parse_integer(value)
            case ((ValueType.NUMBER | ValueType.ANY), _):
                return self._parse_number(value)
        return None

    def _parse_integer(self, value: Any) -> int | None:
        if self._parse_number(value) is None or value % 1:
            return None
        return int(value) if abs(value) < 2**63 else None  # The contract's integers have 64 bits.

    def _parse_number(self, value: object) -> float | None:
        if isinstance(value, bool) or not isinstance(value, Real | Integral):
            return None
        try:
            number = float(value)
        except OverflowError:  # An integer may have any size.
            return None
        in_range = (
            math.isfinite(number)
            and (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
        )
        return number if in_range else None


def convert_to_frames(duration: Duration, tr: float | None) -> int:
    """Round `duration` to a number of frames, and to at least 1."""
    if not isinstance(duration, str):
        return duration
    if tr is None:
        raise ValueError(f"{duration} is in seconds, which needs the repetition time `tr`")
    return max(1, round(float(duration.removesuffix("s")) / tr))


def convert_to_seconds(duration: Duration, tr: float) -> float:
    return float(duration.removesuffix("s")) if isinstance(duration, str) else duration * tr
