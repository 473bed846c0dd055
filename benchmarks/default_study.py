"""A whole default study, against scikit-learn with nilearn, and against julearn.

    python -m benchmarks.default_study nyu --julearn ../julearn/bin/python
    python -m benchmarks.default_study cc200 --outer-folds 2

fcbench's time is all of `fcbench run`: reading, checks, statistics, report and tracking. The other
libraries get the same subjects, folds and cores, read the series from one binary file, and only
score. julearn needs an environment of its own, with Python 3.11: `pip install julearn nilearn`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.cohorts import (
    get_abide_cc200_dataset,
    get_abide_dataset,
    get_cobre_dataset,
    get_site_dataset,
)
from benchmarks.measure import print_table
from benchmarks.timing import time_run_command
from fcbench.evaluation.evaluation import Evaluation
from fcbench.session import open_session
from fcbench.study.study import load_study

COHORTS = {
    "nyu": lambda: get_site_dataset("NYU"),
    "usm": lambda: get_site_dataset("USM"),
    "cobre": get_cobre_dataset,
    "abide": get_abide_dataset,
    "cc200": get_abide_cc200_dataset,
}
METHODS = ["pearson", "tangent"]
RUN_BASELINE = "import sys; from benchmarks.baseline_study import main; main(sys.argv[1])"
"""Not `python -m`, since a pipeline's cache cannot hash a class of `__main__`."""


def time_study(study: dict) -> tuple[float, pd.DataFrame]:
    """Return the seconds of `fcbench run` and its table of folds."""
    with TemporaryDirectory() as directory:
        seconds, _ = time_run_command(study, Path(directory))
        return seconds, pd.read_csv(Path(directory, "out", "folds.csv"))


def run_baseline(
    library: str, python: str, evaluation: Evaluation, n_folds: int, workers: int
) -> tuple[float, dict[str, float]]:
    """Return the seconds, extrapolated from the first `n_folds`, and the mean AUC by method."""
    folds = []
    for outer in evaluation.splits[:n_folds]:
        inner = np.empty(len(outer.split.train), int)
        for number, fold in enumerate(outer.inner_folds):
            inner[outer.split.locate_rows(fold.test)] = number
        folds.append([rows.tolist() for rows in (outer.split.train, outer.split.test, inner)])
    cohort = evaluation.cohort
    task = {
        "library": library,
        "workers": workers,
        "labels": cohort.target.tolist(),
        "folds": folds,
    }
    with TemporaryDirectory() as directory:
        Path(directory, "task.json").write_text(json.dumps(task))
        runs = (subject.runs[0] for subject in cohort.subjects)
        np.savez(Path(directory, "series.npz"), *(run.values[run.valid] for run in runs))
        start = time.perf_counter()
        command = [python, "-W", "ignore", "-c", RUN_BASELINE, directory]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        seconds = time.perf_counter() - start
        result = json.loads(Path(directory, "result.json").read_text())
    return seconds + result["fold_seconds"] * (len(evaluation.splits) / n_folds - 1), result["aucs"]


def compare_with_libraries(study: dict, options: argparse.Namespace) -> Iterator[tuple]:
    study = study | {"methods": METHODS}
    fcbench_seconds, folds = time_study(study)
    interpreters = {"scikit-learn": sys.executable, "julearn": options.julearn}
    with open_session(load_study(study)) as session:
        evaluation = session.plans[0].evaluation
        n_all = len(evaluation.splits)
        n_timed = min(options.outer_folds or n_all, n_all)
        timed = f"{n_timed} of {n_all}" + (", scaled" if n_timed < n_all else "")
        fcbench_aucs = folds.groupby("method").head(n_timed).groupby("method")["auc"].mean()
        for library, python in interpreters.items():
            if python:
                peer_seconds, aucs = run_baseline(
                    library, python, evaluation, n_timed, options.workers
                )
                formatted_aucs = (
                    ", ".join(f"{a[name]:.3f}" for name in METHODS) for a in (fcbench_aucs, aucs)
                )
                yield (
                    ", ".join(METHODS),
                    library,
                    timed,
                    fcbench_seconds,
                    peer_seconds,
                    peer_seconds / fcbench_seconds,
                    *formatted_aucs,
                )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cohorts", nargs="+", choices=COHORTS)
    parser.add_argument("--workers", type=int, default=2, help="cores, for each side")
    parser.add_argument("--folds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--outer-folds", type=int, help="time the libraries on this many, and scale"
    )
    parser.add_argument(
        "--julearn", metavar="PYTHON", type=os.path.abspath, help="an interpreter that has julearn"
    )
    options = parser.parse_args()
    if (options.outer_folds or 0) % options.workers:
        parser.error("--outer-folds must be a multiple of --workers, or cores would stand idle")
    cv = {"folds": options.folds, "repeats": options.repeats}
    print(
        f"{options.workers} cores each. AUCs are means over the outer folds that both sides ran.\n"
    )
    print_table(
        [
            "cohort",
            "methods",
            "against",
            "its outer folds",
            "fcbench, s",
            "other, s",
            "ratio",
            "fcbench's AUC",
            "other's AUC",
        ],
        (
            (name, *row)
            for name in options.cohorts
            for row in compare_with_libraries(
                {"datasets": [COHORTS[name]()], "cv": cv, "workers": options.workers}, options
            )
        ),
    )


if __name__ == "__main__":
    main()
