"""Queries to the MLflow server of the machine that runs the study."""

import json

from tests.system.engines.tiny_study import METHODS


def request_mlflow(machine, path, query=None):
    body = (
        f"--header 'Content-Type: application/json' --data '{json.dumps(query)}'" if query else ""
    )
    address = f"http://127.0.0.1:{machine.mlflow_port}/{path}"
    return machine.output(f"curl --silent --show-error --fail --noproxy '*' {body} '{address}'")


def fetch_runs(machine):
    response = request_mlflow(
        machine, "api/2.0/mlflow/experiments/get-by-name?experiment_name=tiny"
    )
    query = {"experiment_ids": [json.loads(response)["experiment"]["experiment_id"]]}
    return json.loads(request_mlflow(machine, "api/2.0/mlflow/runs/search", query))["runs"]


def extract_results(runs):
    """Return the runs' metrics, except timings, which change when a study recomputes."""
    return {
        (run["info"]["run_id"], run["info"]["status"], metric["key"], metric["value"])
        for run in runs
        for metric in run["data"].get("metrics", [])
        if "seconds" not in metric["key"]
    }


def fetch_report(machine, runs):
    """Fetch the server's copy of the report, which lacks the local one's subject-level parts."""
    ids = (run["info"]["run_id"] for run in runs)
    listing = "api/2.0/mlflow/artifacts/list?run_id={}".format
    run_id = next(
        run_id for run_id in ids if '"report.html"' in request_mlflow(machine, listing(run_id))
    )
    report = request_mlflow(machine, f"get-artifact?run_id={run_id}&path=report.html")
    assert all(method in report for method in METHODS)
    assert report.endswith("</html>")
    return report
