"""The plot of connections or regions on nilearn's glass brain."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

from fcbench.cache import read_or_compute
from fcbench.report.layout import create_panels
from fcbench.report.networks import NO_NETWORK, expand_network_names, get_memberships
from fcbench.report.style import MARKERS, TEXT_COLOR, estimate_text_width, wrap_distinct_labels
from fcbench.results.connections import is_directed_edge
from fcbench_services.domain.arrays import FloatArray, IntArray

REGION_COLUMNS = ["region_a", "region_b"]
# For the view along each axis, the coordinates of its horizontal and vertical axes.
PROJECTION_AXES = {"x": [1, 2], "y": [0, 2], "z": [0, 1]}
VIEW_GAP_MM = 14
BRAIN_WIDTH_INCHES = 6.6
# Those of 1 and −1 are the ends of the network matrix's colour scale.
SIGN_COLORS = {1: "#b2182b", -1: "#2166ac", 0: "#5e3c99"}
# Okabe and Ito's palette, with red and blue last, since the edges have those colours.
NETWORK_COLORS = [
    *("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#CC79A7", "#000000"),
    *("#D55E00", "#0072B2"),
]
# The arc separates the two directions of a pair. The head ends at the region's marker.
ARROW_STYLE: dict[str, Any] = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.12"}
ARROW_STYLE |= {"shrinkA": 0, "shrinkB": 2.5, "zorder": 2}


def label_signs(directions: Sequence[str]) -> dict[int, str]:
    """Map each sign to its label. The sign is 0 where the folds tie."""
    return dict(zip(SIGN_COLORS, [*directions, "either"], strict=True)) if directions else {}


def has_coordinates(regions: pd.DataFrame, rows: pd.DataFrame) -> bool:
    return bool(np.isin(_get_region_numbers(rows), regions[list("xyz")].dropna().index).all())


def _get_region_numbers(rows: pd.DataFrame) -> IntArray:
    """Return an array of shape (n_rows, 2) for edges, or (n_rows, 1) for regions."""
    return np.asarray(rows[REGION_COLUMNS].dropna(axis=1), int)


def plot_brain(
    regions: pd.DataFrame, rows: pd.DataFrame, directions: Sequence[str], max_weight: float
) -> Figure:
    """Plot edges or regions in three views, in neurological orientation.

    Parameters
    ----------
    rows
        As in the table `connections`. `weight` sets the line width or the marker size.
    directions
        The legend's labels for a positive and a negative `sign`. If empty, signs are ignored.
    max_weight
        The weight of the widest line.
    """
    rows = rows.sort_values("weight", kind="stable")
    region_numbers, sizes = _get_region_numbers(rows), rows["weight"].to_numpy(float) / max_weight
    nodes, has_edges = regions.loc[region_numbers.ravel()], region_numbers.shape[1] == 2
    signs = rows["sign"].to_numpy(int) if directions else np.zeros(len(rows), int)
    figure, (axes,) = create_panels(1, (BRAIN_WIDTH_INCHES, 2.2))
    points = _draw_views(axes, nodes[list("xyz")].to_numpy(float))
    if has_edges:
        _draw_edges(axes, points, signs, 0.3 + 1.4 * sizes, is_directed_edge(rows).to_numpy())
    legend = {
        label: Line2D([], [], color=SIGN_COLORS[sign])
        for sign, label in label_signs(directions).items()
        if has_edges and (sign or 0 in signs)
    }
    networks = nodes["network"].map(lambda cell: cell.partition("+")[0] or NO_NETWORK).to_numpy()
    styles = {n: style for n, style in _get_network_styles(regions).items() if n in networks}
    for name, style in styles.items():
        x, y = points[:, networks == name].reshape(-1, 2).T
        area = 20 if has_edges else np.tile(15 + 50 * sizes[networks == name], len(points))
        color, marker = style["mfc"], style["marker"]
        axes.scatter(x, y, s=area, c=color, marker=marker, ec=TEXT_COLOR, lw=0.4, zorder=3)
    if regions["network"].any():
        labels = wrap_distinct_labels(list(expand_network_names(styles).values()), 28)
        edge: dict[str, Any] = {"ls": "", "mec": TEXT_COLOR, "mew": 0.4, "ms": 5}
        handles = (Line2D([], [], **edge, **style) for style in styles.values())
        legend |= zip(labels, handles, strict=True)
    if legend:
        column_count = max(1, int(BRAIN_WIDTH_INCHES / (estimate_text_width(legend) + 0.6)))
        position: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        axes.legend(legend.values(), legend, **position, ncols=column_count, columnspacing=1)
    return figure


def _draw_views(axes: Axes, coordinates: FloatArray) -> FloatArray:
    """Draw the outlines side by side, and project `coordinates` to (n_views, n_points, 2)."""
    points, strokes, left = [], [], 0.0
    for view, paths in load_outlines().items():
        vertices = np.concatenate([path.vertices for path in paths.values()])
        (x_min, y_min), (x_max, y_max) = vertices.min(axis=0), vertices.max(axis=0)
        offset, right = np.array([left - x_min, -(y_min + y_max) / 2]), left + x_max - x_min
        points.append(coordinates[:, PROJECTION_AXES[view]] + offset)
        strokes += [(Path(p.vertices + offset, p.codes), *style) for style, p in paths.items()]
        if view != "x":
            axes.text(left + 8, 76, "L")
            axes.text(right - 8, 76, "R", ha="right")
        left = right + VIEW_GAP_MM
    axes.set(xlim=(-2, right + 2), ylim=(-92, 92), aspect="equal")
    axes.set_axis_off()
    outlines, colors, widths = zip(*strokes, strict=True)
    style = {"edgecolors": colors, "linewidths": np.divide(widths, 2), "facecolors": "none"}
    axes.add_collection(PathCollection(outlines, alpha=0.4, **style), autolim=False)
    return np.array(points)


def _draw_edges(
    axes: Axes, points: FloatArray, signs: IntArray, widths: FloatArray, is_arrow: np.ndarray
) -> None:
    ends, colors = points.reshape(-1, 2, 2), np.array([SIGN_COLORS[sign] for sign in signs])
    colors, widths = np.tile(colors, len(points)), np.tile(widths, len(points))
    is_arrow = np.tile(is_arrow, len(points))
    lines = LineCollection(list(ends[~is_arrow]), colors=colors[~is_arrow], lw=widths[~is_arrow])
    axes.add_collection(lines, autolim=False)
    for index in np.flatnonzero(is_arrow):
        (source, target), width = map(tuple, ends[index]), widths[index]
        style = {"color": colors[index], "lw": width, "mutation_scale": 5 + 2 * width}
        axes.add_artist(FancyArrowPatch(source, target, **ARROW_STYLE, **style))


def _get_network_styles(regions: pd.DataFrame) -> dict[str, dict[str, Any]]:
    styles = {}
    for index, name in enumerate(get_memberships(regions)):
        cycle, color_index = divmod(index, len(NETWORK_COLORS))
        styles[name] = {"mfc": NETWORK_COLORS[color_index], "marker": MARKERS[cycle % len(MARKERS)]}
    return styles | {NO_NETWORK: {"mfc": "white", "marker": "o"}}


@cache
def load_outlines() -> dict[str, dict[tuple[Any, float], Path]]:
    """Return each view's strokes in millimetres, by colour and line width."""
    views = json.loads(read_or_compute("glass-brain.json", _extract_strokes))
    return {
        view: {(tuple(color), width): Path(*path) for color, width, *path in groups}
        for view, groups in views.items()
    }


def _extract_strokes() -> bytes:
    """Encode nilearn's 800 strokes by view. Those of one style are joined, to draw much faster."""
    from nilearn.plotting import plot_glass_brain  # Its import takes longer than a whole report.

    groups = defaultdict(list)
    for name, view in plot_glass_brain(None, figure=Figure(), annotate=False).axes.items():
        paths_by_style = defaultdict(list)
        for patch in view.ax.patches:
            path = patch.get_path().transformed(patch.get_transform() - view.ax.transData)
            paths_by_style[patch.get_edgecolor(), patch.get_linewidth()].append(path)
        for style, paths in paths_by_style.items():
            joined = Path.make_compound_path(*paths)
            groups[name].append([*style, joined.vertices, joined.codes])
    return json.dumps(groups, default=lambda array: array.tolist()).encode()
