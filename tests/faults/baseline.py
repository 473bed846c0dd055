"""The outputs of studies without faults, and readers of the same outputs after a fault."""

import json
import re
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil

import fcbench
from fcbench.cohorts.simulation import simulate_cohort
from fcbench.results.directory import FOLD_STORE_PATH
from tests.processes import ProcessGroup, ProcessManager

Study = dict[str, Any]
SIZE = {"n_people": 40, "n_regions": 10}
METHOD = "tangent"
"""The one that `fit` saves."""
PLUGIN_FILES = {
    "shrunk.py": """
import numpy as np
from shrinkage import shrink_matrix

class Shrunk:
    positive_definite = True

    def estimate_connectivity(self, series, tr):
        return shrink_matrix(np.corrcoef(series.T))
""",
    "shrinkage.py": """
import numpy as np

def shrink_matrix(matrix):
    return 0.9 * matrix + 0.1 * np.eye(len(matrix))
""",
}


def build_binary_study(directory: Path) -> Study:
    """Give the saved method a plug-in estimator."""
    methods = ["pearson", {"method": METHOD, "connectivity": _write_plugin(directory)}]
    return _build_study({"simulate": SIZE}, methods)


def build_outcomes_study(directory: Path) -> Study:
    """Write a cohort with two continuous outcomes, for a plug-in and a built-in estimator."""
    cohort = simulate_cohort(**SIZE, target="regression")
    ids = [f"s{number}" for number in range(len(cohort.series))]
    for name, series in zip(ids, cohort.series, strict=True):
        np.save(directory / f"{name}.npy", series)
    noise = np.random.default_rng(0).normal(size=len(ids))
    table = pd.DataFrame({"id": ids, "score": cohort.labels, "noise": noise})
    table.to_csv(directory / "participants.csv", index=False)
    dataset = {
        "series": f"{directory}/{{id}}.npy",
        "layout": "time-by-region",
        "participants": str(directory / "participants.csv"),
        "target": ["score", "noise"],
    }
    return _build_study(dataset, [_write_plugin(directory), METHOD])


def build_two_atlas_study(directory: Path) -> Study:
    """Write two atlases, in which each coarse region is the mean of two fine ones."""
    cohort = simulate_cohort(**SIZE)
    for number, (fine, label) in enumerate(zip(cohort.series, cohort.labels, strict=True)):
        for atlas, series in {"fine": fine, "coarse": (fine[:, ::2] + fine[:, 1::2]) / 2}.items():
            file = directory / atlas / cohort.task.class_names[int(label)] / f"s{number}.npy"
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, series)
    atlases = {
        atlas: {"series": f"{directory / atlas}/{{label}}/{{id}}.npy", "layout": "time-by-region"}
        for atlas in ("fine", "coarse")
    }
    methods = ["pearson", {"method": METHOD, "set": {"atlas": "all"}}]
    return _build_study({"atlases": atlases, "positive": "patient"}, methods)


def _write_plugin(directory: Path) -> str:
    """Write a connectivity plug-in and the sibling module that it imports."""
    for name, source in PLUGIN_FILES.items():
        (directory / name).write_text(source)
    return str(directory / "shrunk.py")


def _build_study(dataset: dict[str, Any], methods: list[Any]) -> Study:
    return {
        "datasets": [{"name": "simulated", **dataset}],
        "methods": methods,
        "cv": {"folds": 4, "repeats": 3, "inner_folds": 2},
        "workers": 1,
    }


STUDIES: dict[str, Callable[[Path], Study]] = {
    "two classes": build_binary_study,
    "two outcomes": build_outcomes_study,
    "two atlases": build_two_atlas_study,
}
"""Each writes whatever files it needs to its directory argument."""


class BaselineRun(NamedTuple):
    cpu_seconds: float
    log_bytes: int
    computed: int
    predictions: pd.DataFrame
    logged: Counter[tuple[object, ...]]


class BaselineFit(NamedTuple):
    cpu_seconds: float
    predictions: pd.DataFrame
    files: set[Path]


class Baseline:
    def __init__(self, processes: ProcessManager, name: str) -> None:
        self._processes = processes
        self._directory = processes.directory / name.replace(" ", "-")
        self._directory.mkdir()
        self._study = STUDIES[name](self._directory)

    def start_run(self, out: Path, keys: Study) -> ProcessGroup:
        return self._processes.start("fcbench", "run", self._write_study(out, keys), "--out", out)

    def start_fit(self, out: Path) -> ProcessGroup:
        study = self._write_study(out, {})
        options = ["--method", METHOD, "--out", out]
        if outcomes := self._study["datasets"][0].get("target"):
            options += ["--outcome", outcomes[0]]
        return self._processes.start("fcbench", "fit", study, *options)

    def predict(self, model: Path) -> pd.DataFrame:
        return fcbench.predict(model, self._study, trust_plugins=True, quiet=True)

    @cached_property
    def run(self) -> BaselineRun:
        out = self._directory / "baseline"
        job = self.start_run(out, {})
        progress = _monitor_job(job, out)
        runs = count_logged_runs(out / "mlflow.db", out.name)
        return BaselineRun(*progress, count_computed(job), read_predictions(out), runs)

    @cached_property
    def fit(self) -> BaselineFit:
        out = self._directory / "model"
        seconds, _ = _monitor_job(self.start_fit(out), out)
        return BaselineFit(seconds, self.predict(out), list_files(out))

    def _write_study(self, out: Path, keys: Study) -> Path:
        file = out.with_suffix(".yaml")
        file.write_text(json.dumps(self._study | keys))
        return file


def _monitor_job(job: ProcessGroup, out: Path) -> tuple[float, int]:
    """Wait for `job`, and return its last CPU time and write-ahead log size."""
    seconds, size = 0.0, 0
    while job.poll() is None:
        seconds, size = get_cpu_seconds(job), max(size, get_log_bytes(out))
        time.sleep(0.05)
    if job.returncode:
        raise RuntimeError(job.output)
    return seconds, size


def read_predictions(out: Path) -> pd.DataFrame:
    return pd.read_parquet(out / "predictions.parquet")


def list_files(directory: Path) -> set[Path]:
    return {file.relative_to(directory) for file in directory.rglob("*")}


def get_cpu_seconds(run: ProcessGroup) -> float:
    """Return the driver's CPU time, a measure of progress that does not depend on load."""
    return psutil.Process(run.pid).cpu_times().user


def get_log_bytes(out: Path) -> int:
    """Return the write-ahead log's size, since the store itself is locked during a run."""
    try:
        return Path(f"{out / FOLD_STORE_PATH}-wal").stat().st_size
    except FileNotFoundError:
        return 0


def count_stored(out: Path) -> int:
    """Count fold results in a copy of the store, so that fcbench does the recovery."""
    if not (out / FOLD_STORE_PATH).exists():
        return 0
    copy = (
        shutil.copytree((out / FOLD_STORE_PATH).parent, out.with_suffix(".copy"))
        / FOLD_STORE_PATH.name
    )
    with closing(sqlite3.connect(copy)) as store:
        if not store.execute("SELECT 1 FROM sqlite_master").fetchall():
            return 0
        contents = [content for (content,) in store.execute("SELECT content FROM entries")]
    # The store also holds what the fold results share, with other headers.
    return sum("chosen" in json.loads(content.partition(b"\n")[0]) for content in contents)


def count_computed(run: ProcessGroup) -> int:
    match = re.search(r"Computed ([\d,]+) fold results", run.output)
    return int(match[1].replace(",", "")) if match else 0


def count_logged_runs(store: Path, experiment: str) -> Counter[tuple[object, ...]]:
    """Count runs by name, status and number of metric points, from MLflow's tables."""
    query = """
        SELECT replace(runs.name, experiments.name, ''), status,
            (SELECT count(*) FROM metrics WHERE metrics.run_uuid = runs.run_uuid)
        FROM runs JOIN experiments USING (experiment_id)
        WHERE experiments.name = ? AND runs.lifecycle_stage = 'active'
    """
    with closing(sqlite3.connect(store, timeout=30)) as database:
        return Counter(database.execute(query, [experiment]))
