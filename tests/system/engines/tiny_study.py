"""A study that is small enough for emulation. Its data lie behind an absolute path."""

import pandas as pd
import yaml
from pandas.testing import assert_frame_equal

METHODS = ["pearson", "tangent", "rank-correlation"]
"""The last is a connectivity plug-in, which lies in the data directory with its sibling module."""
NETWORKS = [
    {"method": "brainnet-cnn", "set": {"max_epochs": 1}},
    {"method": "brain-network-transformer", "set": {"max_epochs": 1, "feed_forward": 8}},
]
STORED = "-name units.sqlite-wal -size +20k"
"""For `find`: a study has stored its first fold results."""


def format_study(data, methods):
    dataset = {"name": "small", "series": f"{data}/{{label}}/{{id}}.csv", "positive": "patient"}
    return yaml.safe_dump(
        {
            "name": "tiny",
            "plugins": [f"{data}/ranks.py"],
            "datasets": [dataset | {"layout": "time-by-region", "tr": 2}],
            "methods": methods,
            "cv": {"folds": 3, "repeats": 1, "inner_folds": 2},
        }
    )


def download_predictions(machine, out):
    return pd.read_parquet(machine.download(f"{out}/predictions.parquet"))


def assert_same_predictions(machine, out, expected):
    """Compare the predictions of METHODS, within the rounding error of another processor."""
    actual, expected = (
        table[table["method"].isin(METHODS)].reset_index(drop=True)
        for table in (download_predictions(machine, out), expected)
    )
    assert set(actual["method"]) == set(METHODS)
    assert_frame_equal(actual, expected, rtol=0, atol=1e-6, check_categorical=False)
