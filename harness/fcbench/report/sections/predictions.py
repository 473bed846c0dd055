"""The out-of-fold predictions: figures, also for each MLflow run, and the largest errors."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fcbench.report.blocks import Block, FigureBlock, NoteBlock, TableBlock
from fcbench.report.columns import (
    COUNT,
    Columns,
    NumberColumn,
    TextColumn,
    choose_number_format,
    format_number,
)
from fcbench.report.dataset import ConfigurationRows, DatasetReport
from fcbench.report.layout import PanelFigure, add_legend, create_panels
from fcbench.report.plots import annotate_cell, create_forest_axes
from fcbench.report.style import REFERENCE_LINE_STYLE, render_figure, use_report_style, wrap_label
from fcbench.results.results import Results, Row, filter_rows
from fcbench.tasks.task import Pairing, Task
from fcbench_services.domain.arrays import FloatArray

MAX_METHOD_COUNT = 8
MAX_POINT_COUNT = 1000
MAX_SITE_COUNT = 40
MAX_ERROR_COUNT = 20
MIN_BIN_COUNT, MAX_BIN_COUNT = 3, 10
SUBJECTS_PER_BIN = 25
FALSE_POSITIVE_RATES = np.linspace(0, 1, 401)
ROC_AVERAGING = {
    "fold": "averaged over the test folds that contain both classes",
    "pooled": "from each repeat’s pooled scores",
    "site": "averaged over the held-out sites with the AUC’s weights",
    None: "averaged over test folds (over repeats, where a fold holds a single class)",
}


def build_predictions_section(report: DatasetReport) -> Iterator[FigureBlock]:
    if not (configurations := report.list_best_per_method("predictions")[:MAX_METHOD_COUNT]):
        return
    task = report.task
    if "roc" in task.figures:
        caption = (
            "ROC curves of the best methods, each at its best configuration, "
            f"{ROC_AVERAGING[task.pairing]}."
        )
        yield FigureBlock("roc", caption, _plot_roc(report, configurations))
    if "confusion" in task.figures:
        caption = "Confusion matrices: the fraction of each true class, and subjects per repeat."
        caption += " They pool the sites, unlike the recalls in the tables." * task.is_within_site
        yield FigureBlock("confusion", caption, _plot_confusion(report, configurations))
    if "calibration" in task.figures and (
        probabilistic := [(row, rows) for row, rows in configurations if pd.notna(row["brier"])]
    ):
        caption = (
            "Calibration of the best methods that give probabilities: observed frequency against "
            "predicted probability, in bins of equal size. The dashed line is perfect "
            "calibration. A lower Brier score is better."
        )
        yield FigureBlock("calibration", caption, _plot_calibration(report, probabilistic))
    if "observed" in task.figures:
        caption = (
            "Predicted against observed values, with each subject’s predictions averaged over "
            "repeats. The dashed line is the identity."
        )
        caption += " Both are relative to the site’s mean observed value." * task.is_within_site
        yield FigureBlock("observed", caption, _plot_observed(report, configurations))
    if "residuals" in task.figures:
        best, rows = (report.filter_imaging(configurations) or configurations)[0]
        caption = (
            f"Residuals (predicted minus observed) of {best['configuration']} by site: median, "
            "quartiles and the 5th to 95th percentile. An offset from 0 is a bias at that site."
        )
        yield FigureBlock("residuals", caption, _plot_residuals(report, best, rows))


def render_prediction_figures(
    results: Results, dataset: str, method: str, params: str
) -> dict[str, bytes]:
    """Render one configuration's figures as SVG, by file name. A failed one has none."""
    tables = {
        name: filter_rows(results[name], params=params, method=method, dataset=dataset)
        for name in ("summary", "predictions")
    }
    report = DatasetReport(Results(results.manifest, tables), results.manifest.get_dataset(dataset))
    with use_report_style():
        blocks = build_predictions_section(report)
        return {f"{block.name}.svg": render_figure(block.figure, "svg") for block in blocks}


def compute_mean_roc(rows: pd.DataFrame, pairing: Pairing | None = "fold") -> FloatArray:
    """Average the sensitivity at `FALSE_POSITIVE_RATES` so that the curve's area is the AUC."""
    labels, scores = rows["label"].to_numpy(int), rows["score"].to_numpy(float)
    blocks = rows.groupby(["repeat", "fold"]).indices.values()
    is_pooled = pairing == "pooled"
    if pairing is None:  # The rule by which formats 1 and 2 computed the AUC.
        is_pooled = any(np.ptp(labels[block]) == 0 for block in blocks)
    if is_pooled:
        blocks = rows.groupby("repeat").indices.values()
    paired_blocks = [block for block in blocks if np.ptp(labels[block])]
    curves = [_interpolate_roc(labels[block], scores[block]) for block in paired_blocks]
    # For labels of 0 and 1, this is n₁n₀ / (n₁ + n₀).
    weights = [len(block) * labels[block].var() for block in paired_blocks]
    return np.asarray(np.average(curves, axis=0, weights=weights if pairing == "site" else None))


def _interpolate_roc(labels: FloatArray, scores: FloatArray) -> FloatArray:
    thresholds, ranks = np.unique(-scores, return_inverse=True)
    false_positives, true_positives = (
        np.r_[0, np.bincount(ranks[labels == label], minlength=len(thresholds)).cumsum()]
        for label in (0, 1)
    )
    rates = false_positives / false_positives[-1], true_positives / true_positives[-1]
    return np.asarray(np.interp(FALSE_POSITIVE_RATES, *rates))


def compute_confusion_matrix(rows: pd.DataFrame, class_count: int = 2) -> FloatArray:
    """Count the subjects per repeat, as true classes × predicted classes."""
    cells = class_count * rows["label"].to_numpy(int) + rows["predicted"].to_numpy(int)
    counts = np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)
    return np.asarray(counts / rows["repeat"].nunique())


def compute_calibration_curve(
    task: Task, rows: pd.DataFrame, bin_count: int
) -> tuple[FloatArray, FloatArray]:
    """Compute each quantile bin's mean probability and observed frequency, over all repeats."""
    probabilities = np.atleast_2d(task.from_columns(rows).probability)
    contrasts = task.compute_contrasts(rows[task.target_column].to_numpy(int))
    # A binary task has one row of probabilities.
    is_true, probabilities = contrasts[: len(probabilities)].ravel(), probabilities.ravel()
    bounds = np.quantile(probabilities, np.arange(1, bin_count) / bin_count)
    _, bins, sizes = np.unique(
        bounds.searchsorted(probabilities), return_inverse=True, return_counts=True
    )
    return np.bincount(bins, probabilities) / sizes, np.bincount(bins, is_true) / sizes


def _create_unit_axes(
    task: Task, configurations: ConfigurationRows, metric: str
) -> tuple[PanelFigure, Axes, list[str]]:
    """Create axes from 0 to 1 with their diagonal, and legend labels that give `metric`."""
    title = task.metrics[metric].title
    labels = [
        f"{wrap_label(row['configuration'])}\n{title} {format_number(row[metric])}"
        for row, _ in configurations
    ]
    side = max(2.7, sum(0.13 * label.count("\n") + 0.19 for label in labels))
    figure, (axes,) = create_panels(1, (side, side))
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    limits, ticks = (-0.01, 1.01), [0, 0.5, 1]
    axes.set(xlim=limits, ylim=limits, xticks=ticks, yticks=ticks)
    return figure, axes, labels


def _plot_roc(report: DatasetReport, configurations: ConfigurationRows) -> Figure:
    figure, axes, labels = _create_unit_axes(report.task, configurations, "auc")
    lines = []
    for index, (row, rows) in enumerate(configurations):
        lines += axes.plot(
            np.r_[0, FALSE_POSITIVE_RATES],
            np.r_[0, compute_mean_roc(rows, report.task.pairing)],
            markevery=slice(20 + 9 * index, None, 80),
            **report.get_style(row["method"]),
        )
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    add_legend(figure, lines, labels)
    return figure


def _plot_calibration(report: DatasetReport, configurations: ConfigurationRows) -> Figure:
    figure, axes, labels = _create_unit_axes(report.task, configurations, "brier")
    lines = []
    for row, rows in configurations:
        bin_count = int(np.clip(row["n"] // SUBJECTS_PER_BIN, MIN_BIN_COUNT, MAX_BIN_COUNT))
        curve = compute_calibration_curve(report.task, rows, bin_count)
        lines += axes.plot(*curve, **report.get_style(row["method"]))
    axes.set(xlabel="Predicted probability", ylabel="Observed frequency")
    add_legend(figure, lines, labels)
    return figure


def _plot_confusion(report: DatasetReport, configurations: ConfigurationRows) -> Figure:
    labels = [wrap_label(title, 10) for title in report.task.class_titles]
    size = len(labels)
    column_count = 3 if len(configurations) in (5, 6) and size == 2 else max(1, 9 // size)
    figure, grid = create_panels(len(configurations), (0.65 * size,) * 2, columns=column_count)
    for axes, (row, rows) in zip(grid, configurations, strict=True):
        counts = compute_confusion_matrix(rows, size)
        for (y, x), fraction in np.ndenumerate(counts / counts.sum(1, keepdims=True).clip(1)):
            color = colormaps["Blues"](0.05 + 0.85 * fraction)
            axes.add_artist(Rectangle((x, y), 1, 1, facecolor=color, edgecolor="white"))
            text = f"{fraction:.1%}\n({counts[y, x].round(1):g})"
            annotate_cell(axes, x + 0.5, y + 0.5, text, color, 8)
        for index, label in enumerate(labels):
            axes.text(index + 0.5, size + 0.08, label, ha="center", va="top")
            axes.text(-0.06, index + 0.5, label, ha="right", va="center", rotation=90)
        offset = 0.3 + 0.2 * any("\n" in label for label in labels)
        axes.text(size / 2, size + offset, "Predicted", ha="center", va="top", alpha=0.7)
        axes.text(-offset, size / 2, "True", ha="right", va="center", rotation=90, alpha=0.7)
        axes.set(xlim=(0, size), ylim=(size, 0), title=wrap_label(row["configuration"], 23))
        axes.set_axis_off()
    return figure


def _plot_observed(report: DatasetReport, configurations: ConfigurationRows) -> Figure:
    figure, grid = create_panels(len(configurations), (1.7, 1.7))
    xlabel, ylabel = wrap_label(f"Observed {report.task.target_name}", 34), "Predicted"
    if report.task.is_within_site:
        xlabel, ylabel = "Observed − site mean", "Predicted − site mean"
    for axes, (row, rows) in zip(grid, configurations, strict=True):
        if report.task.is_within_site:
            means = rows.groupby("fold")["target"].transform("mean")
            rows = rows.assign(target=rows["target"] - means, predicted=rows["predicted"] - means)
        points = _average_by_subject(rows)
        points = points.iloc[:: math.ceil(len(points) / MAX_POINT_COUNT)]  # Bounds the SVG's size.
        low, high = points.min(axis=None), points.max(axis=None)
        limits = low - (high - low) / 20, high + (high - low) / 20
        axes.plot(limits, limits, **REFERENCE_LINE_STYLE)
        color = report.get_style(row["method"])["color"]
        axes.plot(points["target"], points["predicted"], "o", c=color, ms=2.5, mew=0, alpha=0.55)
        text = f"r {format_number(row['r'], '.2f')}, R² {format_number(row['r2'], '.2f')}"
        axes.text(0.04, 0.97, text, transform=axes.transAxes, va="top")
        title = wrap_label(row["configuration"], 28)
        axes.set(xlim=limits, ylim=limits, title=title, xlabel=xlabel, ylabel=ylabel)
        axes.locator_params(nbins=5)
    return figure


def _plot_residuals(report: DatasetReport, row: Row, predictions: pd.DataFrame) -> Figure:
    means = _average_by_subject(predictions)
    sites = _get_sites(report).reindex(means.index).fillna("").replace("", "all subjects")
    by_site = (means["predicted"] - means["target"]).groupby(sites)
    sizes = by_site.size().nlargest(MAX_SITE_COUNT)
    quantiles = by_site.quantile([0.05, 0.25, 0.5, 0.75, 0.95]).unstack().loc[sizes.index]
    figure, (axes,) = create_forest_axes([f"{site} (n = {n})" for site, n in sizes.items()], 1)
    y, color = np.arange(len(sizes)), report.get_style(row["method"])["color"]
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    axes.hlines(y, quantiles[0.05], quantiles[0.95], color=color, linewidth=0.8)
    axes.hlines(y, quantiles[0.25], quantiles[0.75], color=color, linewidth=5)
    axes.plot(quantiles[0.5], y, ls="", marker="|", color="white", markersize=5, mew=1.5)
    axes.set_xlabel(f"Residual of {row['configuration']}")
    return figure


def _average_by_subject(predictions: pd.DataFrame) -> pd.DataFrame:
    return predictions.groupby("id", observed=True)[["target", "predicted"]].mean()


def build_misclassified_section(report: DatasetReport) -> Iterator[Block]:
    configurations = report.filter_imaging(report.list_best_per_method("predictions"))
    if not configurations or "confusion" not in report.task.figures:
        return
    (best, predictions), titles = configurations[0], report.task.class_titles
    rows, *other_rows = (_select_misclassified(rows) for _, rows in configurations)
    if rows.empty:
        yield NoteBlock(f"{best['configuration']} misclassifies no subject in most repeats.")
        return
    errors = predictions[predictions["predicted"] != predictions["label"]]
    modes = errors.value_counts(["id", "predicted"]).reset_index().drop_duplicates("id")
    rows["predicted"] = modes.set_index("id")["predicted"].reindex(rows.index)
    for name in ("label", "predicted"):
        rows[name] = [titles[int(code)] for code in rows[name]]
    columns: Columns = [TextColumn("True class", "label"), TextColumn("Mistaken for", "predicted")]
    columns += [NumberColumn("Errors", "errors", COUNT), NumberColumn("Repeats", "repeats", COUNT)]
    caption = (
        f"The {len(rows):,} of {predictions['id'].nunique():,} subjects whom "
        f"{best['configuration']} misclassifies in more than half of the repeats."
    )
    order = ["errors"]
    if other_rows:
        rows["other_methods"] = sum(rows.index.isin(other.index) for other in other_rows)
        columns.append(NumberColumn(f"Other methods, of {len(other_rows)}", "other_methods", COUNT))
        caption += " The last column counts the other imaging methods that do so too."
        order.append("other_methods")
    rows = rows.sort_values(order, ascending=False, kind="stable")
    yield _build_subject_table(report, "misclassified", caption, rows, columns)


def _select_misclassified(predictions: pd.DataFrame) -> pd.DataFrame:
    """Select, by ID, the subjects with a wrong class in more than half of their repeats."""
    is_wrong = predictions["predicted"] != predictions["label"]
    by_subject = predictions.assign(is_wrong=is_wrong).groupby("id", observed=True)
    rows = by_subject.agg(
        label=("label", "first"), errors=("is_wrong", "sum"), repeats=("is_wrong", "size")
    )
    return rows[2 * rows["errors"] > rows["repeats"]]


def build_errors_section(report: DatasetReport) -> Iterator[Block]:
    configurations = report.filter_imaging(report.list_best_per_method("predictions"))
    if not configurations or "observed" not in report.task.figures:
        return
    best, predictions = configurations[0]
    errors = (predictions["predicted"] - predictions["target"]).abs()
    by_subject = predictions.assign(absolute_error=errors).groupby("id", observed=True)
    means = by_subject[["target", "predicted", "absolute_error"]].mean()
    rows = means.nlargest(MAX_ERROR_COUNT, "absolute_error")
    headers = {"target": "Observed", "predicted": "Predicted", "absolute_error": "Absolute error"}
    spec = choose_number_format(means["target"].std())
    columns: Columns = [NumberColumn(header, name, spec) for name, header in headers.items()]
    caption = (
        f"The {len(rows)} of {len(means):,} subjects for whom {best['configuration']} has the "
        "largest absolute error, averaged over repeats."
    )
    yield _build_subject_table(report, "largest-errors", caption, rows, columns)


def _build_subject_table(
    report: DatasetReport, name: str, caption: str, rows: pd.DataFrame, columns: Columns
) -> TableBlock:
    """Prepend the ID, which is the index of `rows`, and any site."""
    rows = rows.reset_index()
    if len(report.sites) > 1:
        rows.insert(1, "site", rows["id"].astype("str").map(_get_sites(report)))
        columns = ["site", *columns]
    caption += (
        " Check their records and scans, but do not exclude subjects for being mispredicted: that "
        "inflates every score. Mind these IDs when you share the report."
    )
    return TableBlock(name, caption, rows, [TextColumn("ID", "id"), *columns])


def _get_sites(report: DatasetReport) -> pd.Series:
    """Return each included subject's site, by ID."""
    return filter_rows(report["subjects"], included=True).set_index("id")["site"]
