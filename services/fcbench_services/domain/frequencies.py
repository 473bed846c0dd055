"""The frequency bands of a stage, on which the harness and the services must agree.

`values` are the parameters of a stage with `Trait.READS_FREQUENCIES`. Frequencies are in hertz.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from fcbench_services.domain.limits import MAX_FRAMES
from fcbench_services.domain.parameters import convert_to_seconds

BAND_PARAMETERS = ("min_frequency", "split_frequency", "max_frequency")
# A frequency on a band's edge must not move across it by rounding.
BIN_TOLERANCE = 1e-9


def find_band_bins(values: Mapping[str, Any], duration_seconds: float) -> list[range]:
    """Return for each band the k whose frequency k / `duration_seconds` is in it.

    A band includes its lower edge, and the last band also its upper edge.
    """
    *starts, end = (values[name] * duration_seconds for name in BAND_PARAMETERS if name in values)
    bounds = [max(1, math.ceil(start - BIN_TOLERANCE)) for start in starts]
    return [range(*pair) for pair in pairwise([*bounds, math.floor(end + BIN_TOLERANCE) + 1])]


def get_sampling_mismatch_reason(values: Mapping[str, Any], tr: float | None) -> str | None:
    """Return why series with this `tr` cannot show the bands, as a predicate of the stage."""
    if tr is None:
        return "needs the repetition time `tr`"
    if values.get("max_frequency", 0) > 0.5 / tr:
        return (
            f"has a `max_frequency` of {values['max_frequency']:g} Hz, above the Nyquist frequency "
            f"of {0.5 / tr:.3g} Hz at a TR of {tr:g} s"
        )
    return None


def validate_bands(name: str, values: Mapping[str, Any], tr: float | None) -> float:
    """Return `tr`, or raise a `ValueError` if the stage `name` cannot estimate its bands."""
    if (reason := get_sampling_mismatch_reason(values, tr)) or tr is None:
        raise ValueError(f"{name} {reason}")
    for lower, upper in pairwise(key for key in BAND_PARAMETERS if key in values):
        if (low := values[lower]) >= (high := values[upper]):
            raise ValueError(f"{name}: {lower} must be below {upper}; got {low:g} and {high:g}")
    if "segment" in values:
        seconds = convert_to_seconds(values["segment"], tr)
        if seconds > MAX_FRAMES * tr:  # The number of frequencies grows with it.
            raise ValueError(f"{name}: a `segment` of {seconds:g} s exceeds {MAX_FRAMES} frames")
        if not all(find_band_bins(values, seconds)):
            raise ValueError(
                f"{name}: a `segment` of {seconds:g} s resolves multiples of {1 / seconds:.3g} Hz, "
                "and a band contains none. Lengthen the segment, or widen the band"
            )
    return tr
