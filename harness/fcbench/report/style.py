"""The style of all figures, their rendering, and the wrapping of their labels."""

import io
import textwrap
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from fcbench.report import colours

PALETTE, GREY = colours.PALETTE, colours.GREY
MARKERS = "osD^vPX<"
TEXT_COLOR, GRID_COLOR = "#1f2933", "#e4e7eb"
REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": GREY,
    "linewidth": 0.8,
    "linestyle": (0, (4, 3)),
    "zorder": 1,
}
"""The line of chance, or of no difference."""

# A PDF embeds its glyphs, so Chinese, Japanese and Korean names need an installed font.
EAST_ASIAN_FONTS = {"Noto Sans CJK JP", "Microsoft YaHei", "Hiragino Sans GB", "Arial Unicode MS"}
RC_PARAMS: dict[str, Any] = {
    "font.family": ["sans-serif", *sorted(EAST_ASIAN_FONTS.intersection(get_font_names()))],
    "font.size": 8,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # A name such as $x$ is text.
    "axes.edgecolor": GREY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,  # A fixed position avoids measuring every tick.
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": GRID_COLOR,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "image.cmap": "viridis",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "svg.fonttype": "none",  # Text stays editable, and the viewer's fonts cover any script.
    "svg.hashsalt": "fcbench",
    "pdf.fonttype": 42,
}
UNDATED_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
MISSING_GLYPH_WARNING = "Glyph .* missing from font"

_style_lock = threading.RLock()


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply `RC_PARAMS` for drawing and rendering, under a lock since they are global."""
    with _style_lock, matplotlib.style.context(["default", RC_PARAMS]):
        yield


def render_figure(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", MISSING_GLYPH_WARNING)
        figure.savefig(content, format=file_format, metadata=UNDATED_METADATA.get(file_format))
    return content.getvalue()


def wrap_label(text: str, width: int = 42) -> str:
    """Wrap `text` at `width` characters, and truncate it to two lines."""
    printable = _replace_unprintable(text)
    method, bracket, values = printable.partition(" (")
    if bracket and len(method) <= width < len(printable):
        return f"{method}\n{textwrap.shorten(f'({values}', width * 3 // 2, placeholder='…')}"
    return textwrap.fill(printable, width, max_lines=2, placeholder="…", break_on_hyphens=False)


def wrap_distinct_labels(names: Sequence[str], width: int = 42) -> list[str]:
    """Wrap `names`, without truncating any if that would make two of them equal."""
    if len(set(labels := [wrap_label(name, width) for name in names])) == len(set(names)):
        return labels
    return [
        textwrap.fill(_replace_unprintable(name), width, break_on_hyphens=False) for name in names
    ]


def fill_label(text: str, inches: float) -> str:
    """Wrap each line of `text` at about `inches`, without truncating any."""
    lines = []
    for line in map(_replace_unprintable, text.splitlines()):
        width = int(len(line) * inches / (estimate_text_width([line]) or inches))
        lines += textwrap.wrap(line, width or 1, break_on_hyphens=False)
    return "\n".join(lines)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def estimate_text_width(texts: Iterable[str]) -> float:
    """Estimate the width of the longest line, in inches."""
    lines = [line for text in texts for line in text.splitlines()]
    return max((sum(map(_estimate_character_width, line)) for line in lines), default=0)


def _estimate_character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 0.115
    return 0.082 if character.isupper() else 0.062
