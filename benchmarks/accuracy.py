"""The accuracies that the docs quote: `python -m benchmarks.accuracy [STUDY ...]`.

Each study runs into results/STUDY, and resumes from there.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

import fcbench
from benchmarks.cohorts import (
    get_abide_cc200_dataset,
    get_abide_dataset,
    get_abide_low_motion_dataset,
    get_abide_multi_atlas_dataset,
    get_abide_regression_dataset,
    get_cobre_dataset,
    get_nyu_children_dataset,
    get_site_dataset,
    get_ucla_dataset,
)
from benchmarks.measure import print_table
from fcbench.results.scorecard import select_measured_criteria
from fcbench.statistics.samples import get_interval_columns
from fcbench.study.labels import format_label
from fcbench.study.methods import load_presets
from fcbench.study.study import read_template
from fcbench.tasks.task import Task

Study = dict[str, Any]

NETWORKS = ["brainnet-cnn", "brain-network-transformer", "mean-mlp"]
FOURIER = [
    *("fourier-2d2pca", "fourier-spatial", "fourier-temporal", "temporal-spatial"),
    *("central-moments", "topological-index"),
]
SLOW_METHODS = [
    *("hidden-markov", "hidden-markov-fisher", "mean-mlp", "brain-states", "dynamic-hofc"),
    *("temporal-spatial", "high-order-graph", "mlp", "gradient-boosting"),
]
LEADERBOARD_ENTRIES = {
    "stack": {"method": "stack", "members": ["log-euclidean", "lofc", "central-moments"]},
    # Each inner fold would fit their states or clusters again.
    "dynamic-hofc": {"method": "dynamic-hofc", "tune": {}},
    "hidden-markov": {"method": "hidden-markov", "tune": {}},
}
FAST_METHODS = [
    "recommended",
    "tangent",
    "log-euclidean",
    "pearson",
    "partial",
    "m2svc",
    "cpm",
    "confounds-only",
]
CC200 = [
    *("pearson", "tangent", "recommended", "m2svc", "uffm-m2svc"),
    {"method": "fourier-2d2pca", "set": {"frames": 78}},
    *("gradient-boosting", "mlp", *NETWORKS),
]
DEVELOPMENT_SITES = [
    *("NYU", "LEUVEN_1", "LEUVEN_2", "USM", "TRINITY", "MAX_MUN"),
    *("CALTECH", "SDSU", "OHSU", "CMU"),
]
"""Changes to `recommended` are tried on these: by size, the 1st, 4th, 5th, 8th, 9th and so on."""
RECOMMENDED = {"method": "recommended", "sweep": {"atlas": ["aal", "cc200", "all"]}}
BY_SITE = {"cv": {"scheme": "leave-site-out"}}


def load_template(name: str, *datasets: Study) -> Study:
    return yaml.safe_load(read_template(name)) | {"datasets": list(datasets)}


def build_fourier_grid_study() -> Study:
    """Build the full template. FOURIER_REPEATS overrides its 10 repeats."""
    study = yaml.safe_load(read_template("fourier-2d2pca"))
    children = get_nyu_children_dataset() | {"drop_frames": study["datasets"][0]["drop_frames"]}
    repeats = int(os.environ.get("FOURIER_REPEATS", study["cv"]["repeats"]))
    return study | {"datasets": [children], "cv": study["cv"] | {"repeats": repeats}}


def build_high_order_graph_study() -> Study:
    """Build a study of the paper's size, from NYU's first 40 subjects of each class."""
    nyu = get_site_dataset("NYU")
    table = pd.read_csv(nyu["participants"]).query("SITE_ID == 'NYU'").sort_values("FILE_ID")
    scanned = table[[Path(nyu["series"].format(id=name)).exists() for name in table["FILE_ID"]]]
    subset = get_abide_dataset(
        "nyu-80", FILE_ID=list(scanned.groupby("DX_GROUP").head(40)["FILE_ID"])
    )
    return load_template("high-order-graph", subset | {"frames": 130})


def build_fuzzy_multiview_study() -> Study:
    return load_template(
        "fuzzy-multiview", *(get_site_dataset(name) | {"drop_frames": 6} for name in ("NYU", "USM"))
    )


def build_leaderboard_study() -> Study:
    sites = [get_site_dataset(name) | {"motion": "func_mean_fd"} for name in ("NYU", "USM")]
    datasets = [*sites, get_cobre_dataset(), get_ucla_dataset()]
    return {
        "datasets": [dataset | {"tr": 2} for dataset in datasets],
        "methods": [
            LEADERBOARD_ENTRIES.get(name, name)
            for name in load_presets()
            if name not in ("precomputed", *NETWORKS, *SLOW_METHODS)
        ],
        "cv": {"repeats": 3},
        "reliability": {"between": "halves"},
    }


def build_one_repeat_study() -> Study:
    """Build the leaderboard of the slowest methods, with two static ones on the same folds."""
    names = ["pearson", "log-euclidean", *SLOW_METHODS]
    return build_leaderboard_study() | {
        "methods": [LEADERBOARD_ENTRIES.get(name, name) for name in names],
        "cv": {"repeats": 1},
    }


def build_other_sites_study() -> Study:
    dataset = get_abide_multi_atlas_dataset("other-sites", SITE_ID={"not": DEVELOPMENT_SITES})
    return {"datasets": [dataset], "methods": [RECOMMENDED]}


def build_abide_regression_study() -> Study:
    return {
        "datasets": [
            get_abide_regression_dataset("age", "AGE_AT_SCAN"),
            get_abide_regression_dataset("iq", "FIQ"),
        ],
        "methods": ["recommended", "pearson", "cpm", "confounds-only"],
    }


STUDIES: dict[str, Callable[[], Study]] = {
    "first": lambda: {
        "datasets": [get_nyu_children_dataset(), get_cobre_dataset()],
        "methods": ["pearson", "tangent", *FOURIER, "confounds-only"],
    },
    "audit": lambda: {"datasets": [get_nyu_children_dataset()], "methods": ["fourier-2d2pca"]},
    "fourier-grid": build_fourier_grid_study,
    "high-order-graph": build_high_order_graph_study,
    "fuzzy-multiview": build_fuzzy_multiview_study,
    "leaderboard": build_leaderboard_study,
    "leaderboard-one-repeat": build_one_repeat_study,
    "abide": lambda: {
        "datasets": [get_abide_dataset()],
        "methods": FAST_METHODS,
        "cv": {"repeats": 3},
    },
    "abide-by-site": lambda: {
        "datasets": [get_abide_dataset()],
        "methods": FAST_METHODS,
        "cv": {"scheme": "leave-site-out"},
    },
    "cc200": lambda: {
        "datasets": [get_abide_low_motion_dataset()],
        "methods": CC200,
        "cv": {"folds": 5, "repeats": 1},
    },
    "cc200-everyone": lambda: {
        "datasets": [get_abide_cc200_dataset()],
        "methods": ["recommended"],
        "cv": {"repeats": 1},
    },
    "atlases": lambda: {
        "datasets": [get_abide_multi_atlas_dataset()],
        "methods": [RECOMMENDED],
        "cv": {"repeats": 3},
    },
    "atlases-by-site": lambda: (
        {"datasets": [get_abide_multi_atlas_dataset()], "methods": [RECOMMENDED]} | BY_SITE
    ),
    "multi-kernel": lambda: {
        "datasets": [get_abide_multi_atlas_dataset(), get_cobre_dataset(), get_ucla_dataset()],
        "methods": ["multi-kernel", {"method": "recommended", "set": {"atlas": "all"}}],
        "primary": ["multi-kernel", "recommended"],
        "cv": {"repeats": 3},
    },
    "other-sites": lambda: build_other_sites_study() | {"cv": {"repeats": 2}},
    "other-sites-by-site": lambda: build_other_sites_study() | BY_SITE,
    "abide-targets": lambda: build_abide_regression_study() | {"cv": {"repeats": 3}},
    "abide-targets-by-site": lambda: build_abide_regression_study() | BY_SITE,
}


def main(names: list[str]) -> None:
    for name in names or STUDIES:
        run = fcbench.audit if name == "audit" else fcbench.run
        results = run(STUDIES[name]() | {"name": name}, out=f"results/{name}")
        print(f"\n{name}\n")
        if name == "audit":
            print_table(results["audit"].columns, results["audit"].to_numpy())
            continue
        print_summary(results)


def print_summary(results: fcbench.Results) -> None:
    for dataset, task in results.manifest.tasks.items():
        names = [task.ranking_metric, task.headline_metrics[0], *task.detail_metrics]
        rows = [
            [format_label(row.method, json.loads(row.params)), row.n]
            + [format_with_interval(row._asdict(), name, task) for name in names]
            + [f"{row.seconds:.0f}"]
            for row in results.ranked(dataset).itertuples()
        ]
        print_table([dataset, "n", *names, "CPU s"], rows)
        scorecard = results.select_dataset("scorecard", dataset)
        if criteria := select_measured_criteria(scorecard):
            columns = ["configuration", "level", *criteria]
            print_table(columns, scorecard[columns].round(3).to_numpy())
    if len(planned := results["comparisons"].query("primary")):
        columns = ["dataset_a", "method_a", "method_b", *get_interval_columns("difference")]
        print_table(columns, planned[columns].to_numpy())


def format_with_interval(row: dict[str, Any], name: str, task: Task) -> str:
    value, low, high = (row[f"{name}{end}"] for end in ("", "_low", "_high"))
    if task.metrics[name].is_percentage:
        return f"{100 * value:.1f} ({100 * low:.0f}–{100 * high:.0f})"
    separator = " to " if low < 0 else "–"
    return f"{value:.3f} ({low:.2f}{separator}{high:.2f})".replace("-", "−")


if __name__ == "__main__":
    main(sys.argv[1:])
