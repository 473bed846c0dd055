"""The result tables and their columns. docs/results.md explains them to users."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from fcbench.statistics.comparisons import (
    COMPARISON_COLUMNS,
    POOLED_COLUMNS,
    POOLED_DATASETS_COLUMNS,
)
from fcbench.statistics.samples import KEY_COLUMNS, get_interval_columns
from fcbench.statistics.selection import PLANNING_COLUMNS, SWEEP_COLUMNS
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.task import Task

# The method that uses no imaging.
BASELINE_METHOD = "confounds-only"
# Values that are equal as the tables print them are tied.
TIE_DIGITS = 3
NULL_TESTS = ("permutations", "surrogates")
EDGE_COLUMNS = ("region_a", "region_b", "name_a", "name_b")
# A directed edge leads from `region_a` to `region_b`. `band` is missing without bands.
LAYOUT_COLUMNS = ("directed", "band")


def get_table_columns(name: str, tasks: Iterable[Task]) -> list[str]:
    """Return the columns of the table `name`: the union over all `tasks`, in order."""
    return list(dict.fromkeys(column for task in tasks for column in _build_columns(task)[name]))


@cache
def _build_columns(task: Task) -> dict[str, list[str]]:
    key, inner_metric = KEY_COLUMNS, f"inner_{task.tuning_metric}"
    p_values = ["p_value", "p_adjusted"]
    estimates = get_interval_columns(*task.metrics)
    main_estimates = get_interval_columns(*task.tested_metrics)
    return {
        # `status` is ok, failed or skipped; `seconds` is what this row alone would take.
        "summary": [*key, "status", "n", *estimates, "seconds", "reason"],
        "predictions": [*key, "repeat", "fold", "id", task.target_column, *task.prediction_columns],
        # `chosen` is the JSON of the values that tuning chose.
        "folds": [*key, "repeat", "fold", *task.metrics, "chosen"],
        # Every tuning candidate (JSON) on the outer folds; the maximum over them is optimistic.
        "candidates": [*key, "candidate", inner_metric, *task.tested_metrics, "times_chosen"],
        # `difference` is a minus b; `outcome` is a value of `Outcome`.
        "comparisons": COMPARISON_COLUMNS,
        # What `compare` needs of each configuration, so that it need not read the predictions.
        "influences": [
            *(*key, "metric", "n", "value", "metric_range"),
            *("subject_terms", "repeat_terms", "subject_digest", "fold_digest"),
        ],
        "best_set": [*key, "metric", *get_interval_columns("behind"), "p_value", "could_be_best"],
        # `permutations` is 0 for a t-test.
        "chance": [*key, "metric", "permutations", "observed", *p_values, "beats_chance"],
        "added_value": [
            *(*key, "metric", "partial_r", *p_values, "adds"),
            *get_interval_columns("confounds", "combined", "gain"),
        ],
        "planning": PLANNING_COLUMNS,
        "pooled": POOLED_COLUMNS,
        "pooled_datasets": POOLED_DATASETS_COLUMNS,
        # `dataset` is not pooled, since it has `people` subjects in common with `shares_with`.
        "overlaps": ["dataset", "shares_with", "people", "by_id_alone"],
        # One row per swept method and metric; `params` is the best cell.
        "sweeps": SWEEP_COLUMNS,
        "ranks": [*key[1:], "datasets", "mean_rank", f"mean_{task.ranking_metric}", "metric"],
        # `params` is as under `published`; `basis` says how several configurations gave `estimate`.
        "published": [
            *(*key, "metric", "published", *get_interval_columns("estimate")),
            *("basis", "citation", "subjects"),
        ],
        "sites": [*key, "site", "n", *task.count_site_classes(np.empty(0)), *main_estimates],
        "learning_curves": [*key, "fraction", "n_train", *main_estimates],
        **{name: [*key, "metric", name, "observed", "null_mean", *p_values] for name in NULL_TESTS},
        # The target, `site` and `group` are missing for excluded subjects.
        "subjects": ["dataset", "id", "included", "reason", task.target_column, "site", "group"],
        # A row per subgroup and variable, or per level of a categorical variable.
        "demographics": [
            *("dataset", "sample", "variable", "level", "subgroup"),
            *("n", "mean", "sd", "minimum", "maximum", "p_value"),
        ],
        # The top edges, or regions (`region_b` is then missing). See docs/connections.md.
        "connections": [
            *(*key, "rank", *EDGE_COLUMNS, "weight", "frequency", "in_every_fold"),
            *("sign", "sign_stability", "atlas", *LAYOUT_COLUMNS),
        ],
        # `weight` and `sign` are flat arrays, for every region or one matrix's edges (`level`).
        "weights": [*key, "atlas", "level", "weight", "sign", *LAYOUT_COLUMNS],
        "edge_tests": [
            *("dataset", "atlas", *EDGE_COLUMNS, "n", "effect", "statistic"),
            *("p_value", "p_fdr", "component", "p_nbs", *LAYOUT_COLUMNS),
        ],
        # `region` counts from 1; coordinates are missing if the atlas has none.
        "regions": ["dataset", "region", "name", "x", "y", "z", "atlas", "network"],
        "groups": [
            *(*key, "feature", "mean_positive", "sd_positive", "mean_negative", "sd_negative"),
            *("p_value", "p_fdr"),
        ],
        # Class means of named arrays, for figures: `values` is flat, and `label` is 1 for patients.
        "descriptives": [*key, "name", "label", "shape", "values"],
        # `level` is edges or features. `reason` says why a criterion is missing.
        "reliability": [
            *(*key, "icc", "identification_accuracy", "icc_low", "icc_high"),
            *("identification_accuracy_low", "identification_accuracy_high"),
            *("between", "n", "n_features", "level", "reason"),
        ],
        "qc_fc": [
            *(*key, "median_abs_qc_fc", "significant_fraction", "distance_dependence"),
            *("null_median_abs_qc_fc", "n", "n_features", "level", "reason"),
        ],
        "timings": [*key, "stage", "seconds"],
        "events": [*key, "event", "count"],
        # `protocol` is honest, leaky, leaky-shuffled or best-of-grid. Only the first is valid.
        "audit": [*key, "protocol", *task.tested_metrics],
    }


TABLE_NAMES = tuple(_build_columns(BinaryTask()))
