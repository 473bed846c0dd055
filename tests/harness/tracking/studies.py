"""Small synthetic studies, and functions that log them and read them back."""

import json
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager
from urllib.parse import quote

import numpy as np
import pandas as pd

from fcbench.report.page import write_report
from fcbench.results.files import to_csv
from fcbench.results.results import Results
from fcbench.statistics.samples import KEY_COLUMNS
from fcbench.study.settings import TrackingSettings
from fcbench.tracking.messages import Destination
from fcbench.tracking.tracker import Tracker
from tests.harness.report import synthetic
from tests.harness.statistics.factories import METRICS

HOSTILE_NAME = "<script>window.hacked=1</script> =1+1 a_b% 'q\" `t` *b* 自闭症"
FOLD_COUNT = synthetic.FOLD_COUNT * synthetic.REPEAT_COUNT
EXCLUDED_ID = "left-out-person"
SERVE_UI_SCRIPT = """
import json, pathlib, sys
from fcbench.tracking.ui import serve_ui
directories = map(pathlib.Path, sys.argv[1:])
serve_ui(*directories, port=0, on_ready=lambda links: print(json.dumps(links), flush=True))
"""


def build_results(sweeps=None, datasets=("cohort",), tables=("summary",)):
    """Build synthetic results. Each dataset also has the method `broken`, which failed."""
    results = synthetic.build_results(sweeps or {"tangent": {}}, datasets, only=tables)
    if "subjects" in tables:  # Their IDs are not those of the predictions, as a verdict needs.
        results.manifest.verdicts = {}
    random = np.random.default_rng(1)
    finished = results.summary.query("status == 'ok'")[KEY_COLUMNS]
    steps = [divmod(step, synthetic.FOLD_COUNT) for step in range(FOLD_COUNT)]
    folds = finished.merge(pd.DataFrame(steps, columns=["repeat", "fold"]), how="cross")
    folds[METRICS] = random.uniform(0.4, 0.9, (len(folds), len(METRICS)))
    folds["brier"] = np.nan
    folds["chosen"] = [
        json.dumps({"C": 0.1 if fold else 1} if method == "tangent" else {})
        for method, fold in zip(folds["method"], folds["fold"], strict=True)
    ]
    stages = pd.DataFrame({"stage": ["connectivity", "features"], "seconds": [0.25, 1.5]})
    extra_tables = {"folds": folds, "timings": finished.merge(stages, how="cross")}
    if "subjects" in tables:
        extra_tables["subjects"] = results["subjects"].replace({"id": {"site0": EXCLUDED_ID}})
    return Results(results.manifest, {**results.tables, **extra_tables})


def select_method(results, method):
    """Return what `Tracker.add_results` receives when `method` has finished."""
    records = [record for record in results.manifest.configurations if record.method == method]
    return Results(
        results.manifest.model_copy(update={"configurations": records}),
        {
            name: table[table["method"] == method]
            for name, table in results.tables.items()
            if "method" in table
        },
    )


def change_split_keys(results):
    """Return the same configurations with other keys, as if the splits had changed."""
    records = [r.model_copy(update={"key": r.key + "+"}) for r in results.manifest.configurations]
    return Results(results.manifest.model_copy(update={"configurations": records}), results.tables)


def write_result_directory(results, directory, report=False):
    directory.mkdir(parents=True, exist_ok=True)
    for name in results.tables.keys() & {"summary", "subjects", "folds", "audit"}:
        (directory / f"{name}.csv").write_bytes(to_csv(results[name]))
    if report:
        write_report(results, directory)
    else:
        (directory / "report.html").write_text(f"<p>{EXCLUDED_ID}</p>")


def track_results(results, directory, name="study", **settings):
    with Tracker(directory, name, TrackingSettings(**settings)) as tracker:
        tracker.start_study(results.manifest)
        return tracker.finish_study(results)


def log_in_process(results, directory, uri, name="study", share_subjects=False, experiment=None):
    """Log as `track_results` does, without the seconds that a subprocess takes to import MLflow.

    MLflow caches an SQLite store by its file name, so each test needs a name of its own.
    """
    from fcbench.tracking.writer import TrackingWriter

    with chdir(directory):
        writer = TrackingWriter(
            Destination(directory, name, uri, experiment or name, share_subjects), lambda: None
        )
        writer.start_study(results.manifest)
        return writer.finish_study(results)


def create_client(store):
    from mlflow import MlflowClient

    return MlflowClient(store if isinstance(store, str) else f"sqlite:///{quote(str(store))}")


def get_runs_by_name(store, experiment="study", search=""):
    """Return the matching runs by name, and assert that the names are unique."""
    stored_experiment = store.get_experiment_by_name(experiment)
    runs = store.search_runs([stored_experiment.experiment_id], search) if stored_experiment else []
    by_name = {run.info.run_name: run for run in runs}
    assert len(by_name) == len(runs)
    return by_name


def list_view_runs(store, experiment="study", title="Ranked runs"):
    """Return the run names in the saved view `title`, in order."""
    stored_experiment = store.get_experiment_by_name(experiment)
    tags = stored_experiment.tags
    views = (json.loads(text) for key, text in tags.items() if text and "ViewState" in key)
    (saved,) = (view for view in views if view["name"].startswith(title))
    view = json.loads(saved["state"])
    order = [f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"]
    runs = store.search_runs(
        [stored_experiment.experiment_id], view["searchFilter"], order_by=order
    )
    return [run.info.run_name for run in runs]


@contextmanager
def run_ui_server(*directories, **pipes):
    """Run `serve_ui` in a subprocess, and yield the process and its links."""
    command = [sys.executable, "-c", SERVE_UI_SCRIPT, *map(str, directories)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **pipes) as process:
        try:
            yield process, json.loads(process.stdout.readline())
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
