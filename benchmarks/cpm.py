"""`cpm` with permutations against the cccpm package: equal predictions, and a whole run's time.

    python -m venv ../cccpm && ../cccpm/bin/pip install cccpm==0.7.1
    python -m benchmarks.cpm nyu abide --cccpm ../cccpm/bin/python
    python -m benchmarks.cpm nyu --cccpm ../cccpm/bin/python --confounds --adjust regress

Both get the same matrices, ten folds and cores, test all three networks, and write their reports.
"Command" is a whole process. "Python" is the call alone, with the package already imported.
Beyond that, cccpm tests its edges' stability, and fcbench checks the data and logs to MLflow.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import fcbench
from benchmarks.cohorts import get_abide_cc200_dataset, get_abide_dataset, get_site_dataset
from benchmarks.measure import print_table
from benchmarks.timing import time_run_command
from fcbench.cohorts.loading import load_cohort
from fcbench.cohorts.spec import DatasetSpec
from fcbench.estimators import Pearson
from fcbench.splits.folds import CrossValidation, build_outer_folds

COHORTS = {
    "nyu": lambda: get_site_dataset("NYU"),
    "abide": get_abide_dataset,
    "cc200": get_abide_cc200_dataset,
}
TARGETS = {"age": {"target": "y"}, "autism": {"label": "y", "positive": 1}}
CONFOUNDS = ["SEX", "func_mean_fd"]
NETWORKS = ["positive", "negative", "both"]
TOLERANCE = 0.01
"""In standard deviations of the target. cccpm computes in single precision."""
PYTHON_API_SCRIPT = (
    "import time; from fcbench import run; start = time.perf_counter(); "
    "run('study.yaml', 'python', quiet=True); print(time.perf_counter() - start)"
)


def write_inputs(name: str, target: str, directory: Path) -> pd.DataFrame:
    """Write matrices.npy and participants.csv for both sides, and return the latter."""
    # cccpm has no rule for constant regions, so subjects with one are excluded.
    dataset = COHORTS[name]() | {"confounds": CONFOUNDS, "max_dead_regions": 0}
    if target == "age":
        del dataset["label"], dataset["positive"]
        dataset["target"] = "AGE_AT_SCAN"
    cohort = load_cohort(DatasetSpec(**dataset))
    matrices = [subject.runs[0].values for subject in Pearson().transform(cohort.subjects)]
    np.save(directory / "matrices.npy", matrices)
    confounds = cohort.confounds.fillna(cohort.confounds.median()).reset_index(drop=True)
    participants = confounds.assign(id=range(len(cohort)), y=cohort.target)
    participants.to_csv(directory / "participants.csv", index=False)
    return participants


def build_study(target: str, settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    participants = str(directory / "participants.csv")
    dataset = {
        "name": target,
        "matrices": str(directory / "matrices.npy"),
        "participants": participants,
    }
    dataset |= {"match": "order", "id": "id", "confounds": settings["confounds"], **TARGETS[target]}
    return {
        "datasets": [dataset],
        "methods": [{"method": "cpm", "sweep": {"networks": NETWORKS}}],
        "cv": {"file": participants},
        "adjust": settings["adjust"],
        "permutations": settings["permutations"],
    }


def write_folds(study: dict[str, Any], participants: pd.DataFrame) -> None:
    """Add ten folds to the table, which keep together the rescans found in the matrices."""
    cohort = load_cohort(DatasetSpec(**study["datasets"][0]))
    folds = np.empty(len(cohort), int)
    for fold in build_outer_folds(cohort, CrossValidation(folds=10, repeats=1)):
        folds[fold.test] = fold.fold
    participants.assign(fold=folds).to_csv(study["cv"]["file"], index=False)


def run_cccpm(python: str, settings: dict[str, Any], directory: Path) -> tuple[float, float]:
    """Run cccpm, and return the seconds of the whole process and of the analysis in it."""
    (directory / "settings.json").write_text(json.dumps(settings))
    command = [python, "-P", Path(__file__).with_name("cpm_peer.py"), directory]
    environment = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    start = time.perf_counter()
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start, float((directory / "seconds.txt").read_text())


def compute_max_difference(study: dict[str, Any], directory: Path) -> float:
    """Return the largest difference between both sides' predictions, over subjects and networks."""
    if "label" in study["datasets"][0]:  # cccpm fits two classes by logistic regression.
        method = study["methods"][0] | {"classifier": {"logistic": {"C": 1e4}}}
        logistic_study = study | {"methods": [method], "permutations": 0}
        actual = fcbench.run(logistic_study, directory / "logistic", quiet=True)["predictions"]
        actual["predicted"] = expit(actual["score"])
    else:
        actual = pd.read_parquet(directory / "out" / "predictions.parquet")
    actual["network"] = [json.loads(params)["networks"] for params in actual["params"]]
    actual["sample_index"] = actual["id"].astype(int)
    expected = pd.read_csv(directory / "cccpm" / "cv_predictions.csv").query(
        "model == 'connectome'"
    )
    merged = expected.merge(actual, on=["network", "sample_index"], how="outer", validate="1:1")
    return float(np.max(np.abs(merged["predicted"] - merged["y_pred"]).to_numpy()))


def compare_runs(name: str, target: str, python: str, settings: dict[str, Any]) -> list[object]:
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        participants, study = (
            write_inputs(name, target, directory),
            build_study(target, settings, directory),
        )
        write_folds(study, participants)
        command, _ = time_run_command(study, directory)
        call = float(
            subprocess.check_output([sys.executable, "-c", PYTHON_API_SCRIPT], cwd=directory)
        )
        cccpm_command, cccpm_call = run_cccpm(python, settings, directory)
        difference = compute_max_difference(study, directory) / participants["y"].std()
    if not difference <= TOLERANCE:
        sys.exit(f"{name}, {target}: the predictions differ by {difference:.3g} SD")
    times = [command, cccpm_command, cccpm_command / command, call, cccpm_call, cccpm_call / call]
    return [name, len(participants), target, *times, difference]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cohorts", nargs="+", choices=COHORTS)
    parser.add_argument("--cccpm", required=True, metavar="PYTHON", help="a Python that has cccpm")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--permutations", type=int, default=1000)
    parser.add_argument("--confounds", action="store_const", const=CONFOUNDS, default=[])
    parser.add_argument("--adjust", choices=["none", "regress"], default="none")
    settings = vars(parser.parse_args())
    names, targets, python = (settings.pop(key) for key in ("cohorts", "targets", "cccpm"))
    times = [
        title
        for interface in ("command", "Python")
        for title in (f"{interface}, s", "cccpm, s", "ratio")
    ]
    print_table(
        ["cohort", "subjects", "target", *times, "difference, SD"],
        (compare_runs(name, target, python, settings) for name in names for target in targets),
    )


if __name__ == "__main__":
    main()
