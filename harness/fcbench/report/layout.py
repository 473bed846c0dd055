"""Figures as grids of fixed-size panels, whose margins and gaps are measured from their labels."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from fcbench.report.style import MISSING_GLYPH_WARNING, fill_label

POINTS_PER_INCH = 72
MARGIN_INCHES, GAP_INCHES = 0.06, 0.16
# How much longer than its side of the panel a title or an axis label may be.
LABEL_OVERHANG_INCHES = 0.5
# An SVG's viewer chooses the font. This is the widest in the style, and matplotlib bundles it.
MEASURED_FONT: dict[Any, Any] = {"font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans"]}

# Matplotlib caches text sizes by renderer.
_renderer = RendererSVG(1, 1, io.StringIO())  # type: ignore[no-untyped-call]


class PanelFigure(Figure):
    """A grid of `count` axes of `panel_size` inches, which is arranged when it is saved."""

    def __init__(self, count: int, panel_size: tuple[float, float], columns: int) -> None:
        self.panel_size, self.column_count = np.array(panel_size), min(columns, count)
        self._is_arranged = False
        super().__init__(figsize=panel_size, dpi=POINTS_PER_INCH)
        for _ in range(count):
            self.add_axes((0, 0, 1, 1))

    @property
    def top_right_panel(self) -> Axes:
        return self.axes[self.column_count - 1]

    def savefig(self, *arguments: Any, **options: Any) -> None:
        if not self._is_arranged:
            self._arrange_panels()
        super().savefig(*arguments, **options)

    def _arrange_panels(self) -> None:
        """Size the figure so that no label is cut, and none reaches another panel's."""
        column_count, (width, height) = self.column_count, self.panel_size
        row_count = math.ceil(len(self.axes) / column_count)
        overhangs = np.zeros((row_count * column_count, 4))
        with matplotlib.rc_context(MEASURED_FONT), warnings.catch_warnings():
            warnings.filterwarnings("ignore", MISSING_GLYPH_WARNING)
            overhangs[: len(self.axes)] = list(map(self._measure_overhangs, self.axes))
        left, bottom, right, top = overhangs.T.reshape(4, row_count, column_count)
        xs, total_width = _get_offsets(width, left.max(axis=0), right.max(axis=0))
        ys, total_height = _get_offsets(height, top.max(axis=1), bottom.max(axis=1))
        self.set_size_inches(total_width, total_height)
        for index, axes in enumerate(self.axes):
            row, column = divmod(index, column_count)
            bounds = np.array([[xs[column], total_height - ys[row] - height], [width, height]])
            axes.set_position(tuple((bounds / [total_width, total_height]).ravel()))
        self._is_arranged = True

    def _measure_overhangs(self, axes: Axes) -> np.ndarray:
        """Wrap the labels of `axes`, and return how far they extend left, down, right and up."""
        width, height = self.panel_size + LABEL_OVERHANG_INCHES
        labels = {axes.title: width, axes.xaxis.label: width, axes.yaxis.label: height}
        for label, inches in labels.items():
            label.set_text(fill_label(label.get_text(), inches))
        artists = [*axes.texts, *axes.child_axes, *filter(None, [axes.get_legend()])]
        artists = [artist for artist in artists if artist.get_in_layout()]
        box = axes.get_tightbbox(_renderer, bbox_extra_artists=artists) or self.bbox
        for axis, index in ((axes.xaxis, 1), (axes.yaxis, 0)):
            # A fixed position saves measuring the tick labels again while drawing.
            position = np.full(2, 0.5)
            position[index] = axes.transAxes.inverted().transform(axis.label.get_position())[index]
            axis.set_label_coords(*position)
        overhangs = np.subtract(box.extents, self.bbox.extents) * [-1, -1, 1, 1]
        return np.asarray(overhangs.clip(0) / POINTS_PER_INCH)


def _get_offsets(size: float, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the offsets of evenly spaced panels along one direction, and the total length."""
    gap = GAP_INCHES + (after[:-1] + before[1:]).max(initial=0)
    offsets = MARGIN_INCHES + before[0] + (size + gap) * np.arange(len(before))
    return offsets, offsets[-1] + size + after[-1] + MARGIN_INCHES


def create_panels(
    count: int, size: tuple[float, float], *, columns: int = 3
) -> tuple[PanelFigure, list[Axes]]:
    """Create a figure with `count` axes of `size` inches, filled row by row."""
    figure = PanelFigure(count, size, columns)
    return figure, figure.axes


def add_legend(figure: PanelFigure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend to the right of the first row."""
    figure.top_right_panel.legend(
        handles, labels, loc="upper left", bbox_to_anchor=(1, 1), borderpad=0, borderaxespad=1
    )


def add_colorbar(axes: Axes, mappable: ScalarMappable, label: str = "") -> None:
    """Add a colour bar to the right of `axes`."""
    width = 0.1 * POINTS_PER_INCH / axes.bbox.width
    bar_axes = axes.inset_axes((1 + width, 0, width, 1))
    axes.figure.colorbar(mappable, cax=bar_axes, label=label)
    bar_axes.spines[:].set_visible(False)
