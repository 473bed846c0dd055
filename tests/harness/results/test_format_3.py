"""A result directory that 0.3.0 wrote, with its MLflow store and a logged model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fcbench
from fcbench.cli.app import app
from fcbench.tracking.links import TrackingLinks
from fcbench.tracking.mlflow_internals import SqliteClient, contains_page, read_models
from tests.fixtures import FIXTURES
from tests.harness.results.test_format_1 import assert_contains


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-3/results.tar.xz", tmp_path, filter="data")
    return tmp_path / "results"


def test_load_returns_every_stored_value_of_format_3(directory):
    results = fcbench.load(directory)
    datasets = ["clinic", "replication", "scores: symptoms", "scores: memory"]
    assert (results.manifest.format, list(results.manifest.tasks)) == (3, datasets)
    assert [len(results[name]) for name in ("summary", "reliability", "qc_fc")] == [12, 12, 3]
    for file in directory.rglob("*.parquet"):
        stored = pd.read_parquet(file)
        pd.testing.assert_frame_equal(results[file.stem][stored.columns], stored)
    manifest = json.loads((directory / "fcbench.json").read_bytes())
    assert_contains(results.manifest.model_dump(mode="json"), manifest)


@pytest.mark.system
def test_report_command_reads_format_3(directory):
    (directory / "report.html").unlink()
    result = CliRunner().invoke(app, ["report", str(directory)], catch_exceptions=False)
    assert result.exit_code == 0
    page = (directory / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ["scores: memory", "QC-FC", "ICC", "leaky-shuffled"])


def test_store_of_format_3_has_every_page_and_score(directory):
    database, pages = directory / "mlflow.db", TrackingLinks.load(directory).pages
    assert len(pages) == 8
    assert all(contains_page(database, page) for page in pages.values())
    runs = SqliteClient(database, timeout_seconds=1).search_runs("1", "kind", "configuration")
    actual = {(r.tags["dataset"], r.tags["params"]): r.metrics["icc"] for r in runs}
    assert (
        actual
        == fcbench.load(directory).scorecard.set_index(["dataset", "params"])["icc"].to_dict()
    )


def test_logged_model_of_format_3_reproduces_predictions(directory, tmp_path):
    [logged] = read_models(directory / "mlflow.db")
    logged.write_files(tmp_path / "downloaded")
    subjects = pd.DataFrame({"series": list(np.load(tmp_path / "series.npy")), "site": "north"})
    actual = fcbench.Model.load(tmp_path / "downloaded").decision_function(subjects)
    expected = pd.read_csv(tmp_path / "predictions.csv")["score"]
    assert expected.nunique() == len(subjects)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
