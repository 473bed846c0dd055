import numpy as np
import pytest

from fcbench_services.domain.parameters import Parameter, ValueType, convert_to_frames


def validate_value(kind, value, **rules):
    return Parameter(name="p", type=ValueType(kind), default=1, **rules).validate(value)


@pytest.mark.parametrize(
    ("kind", "value", "canonical"),
    [
        ("number", 1, 1.0),
        ("integer", 3.0, 3),
        ("integer", np.int64(3), 3),
        ("integer", 2**53 + 1, 2**53 + 1),
        ("duration", "100.0 s", "100s"),
        ("duration", 30, 30),
        ("integers", [1, 2.0], (1, 2)),
        ("integers", 2, 2),
    ],
)
def test_validate_returns_canonical_form(kind, value, canonical):
    assert repr(validate_value(kind, value)) == repr(canonical)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *(("number", bad) for bad in (True, "1", None, np.nan, np.inf, 0, 11, 10**400)),
        *(("duration", bad) for bad in ("100", "0s", "-5s", 2.5, "0.00001s", "9" * 400 + "s")),
        *(("integers", bad) for bad in ([], [1, 0], [1.5], "12")),
        ("boolean", 1),
        ("text", 1),
    ],
)
def test_validate_rejects_invalid_value(kind, value):
    with pytest.raises(ValueError, match=r"p must be .*; got "):
        validate_value(kind, value, above=0, at_most=10)


def test_convert_to_frames_rounds_seconds():
    assert [convert_to_frames("100s", tr) for tr in (2, 3, 1.5)] == [50, 33, 67]
    with pytest.raises(ValueError, match="`tr`"):
        convert_to_frames("100s", None)
