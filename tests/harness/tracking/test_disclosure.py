"""What a store outside the result directory receives without `share_subjects`."""

import base64
import re
import shutil
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest

from fcbench.report import page
from fcbench.report.blocks import TableBlock
from fcbench.results import columns
from fcbench.results.results import Results
from fcbench.tracking import disclosure
from fcbench.tracking.disclosure import select_aggregates
from fcbench.tracking.messages import Destination
from tests.harness.tracking.studies import (
    build_results,
    create_client,
    get_runs_by_name,
    select_method,
)

SUBJECT_COUNT = 43
PLUGIN = """
from sklearn.linear_model import RidgeClassifier

class Failing(RidgeClassifier):
    def __init__(self, weights="none"):
        self.weights = weights

    def fit(self, X, y):
        raise OSError("CANARY-ERROR")
"""


@pytest.fixture(scope="module")
def participants():
    """Every text, and every number's digits, must stay in the result directory."""
    random, numbers = np.random.default_rng(0), range(SUBJECT_COUNT)
    return pd.DataFrame(
        {
            "id": [f"CANARY-ID{number}" for number in numbers],
            "family": [f"CANARY-FAMILY{number}" for number in numbers],
            "site": ["north"] * 21 + ["south"] * 11 + ["west"] * 10 + ["CANARY-SITE"],
            "hand": ["left", "right", "right"] * 14 + ["CANARY-LEVEL"],
            "dx": np.arange(SUBJECT_COUNT) % 2,
            "score": random.uniform(70_000, 90_000, SUBJECT_COUNT).round(4),
            "volume": random.uniform(10_000, 60_000, SUBJECT_COUNT).round(4),
        }
    )


@pytest.fixture(scope="module")
def results(evaluate_study, participants, tmp_path_factory):
    directory = tmp_path_factory.mktemp("CANARY-DIRECTORY")
    (plugin := directory / "failing.py").write_text(PLUGIN)
    series = np.random.default_rng(0).standard_normal((SUBJECT_COUNT, 60, 6))
    series[5] = series[3]  # A finding names these two.
    dataset = {"series": list(series), "participants": participants, "site": "site"}
    dataset |= {"group": "family", "where": {"family": {"not": ["CANARY-FAMILY2"]}}}
    dataset |= {"confounds": ["hand", "volume"]}
    swapped = {"method": "tangent", "classifier": str(plugin), "set": {"weights": str(directory)}}
    return evaluate_study(
        ["pearson", str(plugin), swapped],
        datasets=[
            dataset | {"name": "classes", "label": "dx", "positive": 1},
            dataset | {"name": "scores", "target": "score"},
        ],
        cv={"folds": 3, "repeats": 1, "inner_folds": 2},
        services=[],
    )


def log_study(results, directory, database, empty_store):
    """Log `results` as a run does. Return every stored byte, with embedded figures decoded."""
    from fcbench.tracking.writer import TrackingWriter

    database.parent.mkdir(exist_ok=True)
    shutil.copyfile(empty_store, database)
    writer = TrackingWriter(
        Destination(directory, "study", f"sqlite:///{database}", "study", False), lambda: None
    )
    with chdir(directory):
        writer.start_study(results.manifest)
        partial = select_method(results, "pearson")
        writer.log_pending(
            Results(partial.manifest.model_copy(update={"verdicts": {}}), partial.tables)
        )
        assert writer.finish_study(results).error_message is None
    content = b"".join(p.read_bytes() for p in database.parent.rglob("*") if p.is_file())
    figures = map(base64.b64decode, re.findall(rb"svg\+xml;base64,([\w+/=]+)", content))
    return b"".join([content, *figures]).decode(errors="replace")


def test_outside_store_receives_no_canary(
    results, participants, empty_store, tmp_path, monkeypatch
):
    local_text = results.manifest.model_dump_json()
    local_text += "".join(table.to_csv() for table in results.tables.values())
    kinds = ["ID", "FAMILY", "SITE", "LEVEL", "DIRECTORY", "ERROR"]
    assert all(f"CANARY-{kind}" in local_text for kind in kinds)

    # What a later version may add: a table, a column, a section, and a table in a listed section.
    def add_table(report):
        yield TableBlock("new", "CANARY-BLOCK", pd.DataFrame({"note": [1]}), ["note"])

    new_table, get_columns = pd.DataFrame({"note": ["CANARY-TABLE"]}), columns._build_columns
    monkeypatch.setattr("fcbench.tracking.runs.TABLE_NAMES", (*columns.TABLE_NAMES, "new"))
    monkeypatch.setattr(
        columns, "_build_columns", lambda task: get_columns(task) | {"new": ["note"]}
    )
    monkeypatch.setattr(page, "SECTIONS", page.SECTIONS | {"New": add_table, "Sweeps": add_table})
    tables = {"new": new_table, "summary": results.summary.assign(note="CANARY-COLUMN")}
    extended = Results(results.manifest, {**results.tables, **tables})

    (directory := tmp_path / "CANARY-DIRECTORY").mkdir()
    database = tmp_path / "lab/outside.db"
    stored = log_study(extended, directory, database, empty_store)

    assert re.findall(r"(?i).{0,60}canary.{0,20}", stored) == []
    values = [*participants["score"], *participants["volume"]]
    formatted_values = [s for v in values for s in (f"{v:.4f}"[:8], f"{v:,.0f}")]
    assert [text for text in formatted_values if text in stored] == []
    artifacts = {path.name for path in database.parent.glob("mlartifacts/*/artifacts/*")}
    assert artifacts <= {
        "report.html",
        "methods_by_datasets.csv",
        "scorecard.csv",
        *(f"{name}.csv" for name in disclosure.TABLE_COLUMNS),
    }
    assert {"report.html", "summary.csv", "sites.csv", "folds.csv"} < artifacts

    logged = get_runs_by_name(create_client(database))
    row = results.ranked("scores").iloc[0]
    assert logged["pearson · scores"].data.metrics["mae"] == row["mae"]
    assert "chance" in logged["Report · study"].data.tags["mlflow.note.content"]
    assert all(run.data.tags["current"] == "true" for run in logged.values())


def test_allowlists_name_existing_sections_and_columns(results):
    across_datasets = {"Pooled differences", *page.LEADING_SECTIONS}
    assert disclosure.REPORT_BLOCKS.keys() - page.SECTIONS.keys() == across_datasets
    for name, allowed in disclosure.TABLE_COLUMNS.items():
        assert set(allowed) <= set(results.get_columns(name))


def build_site_results(sites=("a",) * 60, folds=None, error_count=6):
    """Build one repeat on 60 subjects of alternating class. `error_count` is per class."""
    results = select_method(build_results(tables=("summary", "sites", "candidates")), "tangent")
    results.manifest.verdicts = {}
    key = results.summary.iloc[0][["dataset", "method", "params"]].to_dict()
    index = np.arange(60)
    subjects = pd.DataFrame({"id": index.astype(str), "label": index % 2, "site": sites, **key})
    predictions = subjects.assign(
        repeat=0,
        fold=index // 12 if folds is None else folds,
        predicted=np.where(index < 2 * error_count, 1 - index % 2, index % 2),
    )
    by_site = results["sites"].head(1).drop(columns="site")
    tables = {
        "subjects": subjects.assign(included=True),
        "predictions": predictions,
        "sites": by_site.merge(subjects[["site"]].drop_duplicates(), how="cross"),
    }
    return Results(results.manifest, {**results.tables, **tables})


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"a": 30, "b": 20, "c": 10}, ["a", "b", "c"]),
        ({"a": 30, "b": 18, "c": 11, "d": 1}, ["a", "b"]),
        ({"a": 30, "b": 22, "c": 8}, ["a"]),
        ({"a": 30, "b": 18, "c": 6, "d": 6}, ["a", "b"]),
        ({"a": 59, "b": 1}, []),
    ],
)
def test_select_aggregates_withholds_small_sites_and_their_complement(sizes, expected):
    results = build_site_results(sites=np.repeat(list(sizes), list(sizes.values())))
    sites = select_aggregates(results)["sites"]
    assert sites["site"].tolist() == expected
    assert sites["auc"].notna().all()
    assert sites["accuracy"].isna().all()


@pytest.mark.parametrize(
    ("folds", "is_shared"),
    [(np.arange(60) // 12, True), (np.arange(60) // 52, False), (np.arange(60), False)],
    ids=["six per class", "one fold of four per class", "leave-one-out"],
)
def test_select_aggregates_withholds_all_folds_if_one_is_small(folds, is_shared):
    results = build_site_results(folds=folds)
    shared = select_aggregates(results)["folds"]
    assert shared["auc"].tolist() == (results["folds"]["auc"].tolist() if is_shared else [])
    assert shared["sensitivity"].isna().all()


@pytest.mark.parametrize(("subject_count", "is_shared"), [(4, False), (5, True)])
def test_select_aggregates_withholds_criteria_of_few_subjects(subject_count, is_shared):
    results, source = build_site_results(), build_results(tables=("reliability", "qc_fc"))
    criteria = {
        name: source[name].assign(n=subject_count, reason="CANARY")
        for name in ("reliability", "qc_fc")
    }
    shared = select_aggregates(Results(results.manifest, {**results.tables, **criteria}))
    values = shared.scorecard[["icc", "identification_accuracy_low", "median_abs_qc_fc"]]
    assert values.notna().to_numpy().tolist() == [[is_shared] * 3]
    assert "CANARY" not in "".join(table.to_csv() for table in shared.tables.values())


@pytest.mark.parametrize(("error_count", "is_shared"), [(0, True), (4, False), (5, True)])
def test_select_aggregates_withholds_metrics_of_small_confusion_cells(error_count, is_shared):
    results = build_site_results(error_count=error_count)
    shared = select_aggregates(results)
    assert shared.summary["auc"].equals(results.summary["auc"])
    metrics = shared.summary[["sensitivity", "specificity_low", "accuracy", "ppv"]]
    assert metrics.notna().to_numpy().tolist() == [[is_shared] * 4]
    assert shared["candidates"]["accuracy"].notna().tolist() == [is_shared] * 3
