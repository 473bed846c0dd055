"""The Kubernetes commands of docs/deployment.md, on a cluster that runs the pods.

Starting them is slow, so each test goes on from the state that the one before it left.
"""

import json
from contextlib import contextmanager
from pathlib import Path

from tests.system.engines.mlflow_api import extract_results, fetch_report, fetch_runs
from tests.system.engines.tiny_study import METHODS, STORED, assert_same_predictions, format_study

KUBECTL = "kubectl -n fcbench"
IN_HARNESS = f"{KUBECTL} exec harness-0 --"
N_PODS = 10


def list_pods(machine, selector="app"):
    listing = machine.output(f"{KUBECTL} get pods --selector {selector} --output json")
    return {pod["metadata"]["name"]: pod for pod in json.loads(listing)["items"]}


def wait_for_pods(machine):
    machine.output(f"{KUBECTL} rollout status deployment,statefulset --timeout 30m")


@contextmanager
def forward_mlflow_port(machine):
    forward = f"echo $$ >forward.pid; exec {KUBECTL} port-forward service/mlflow 5000 >forward.log"
    running = machine.start(forward, until="grep Forwarding forward.log")
    try:
        yield
    finally:
        machine.output('kill "$(cat forward.pid)" && rm forward.log')
        running.result()


def test_restricted_pods_start_without_restarts(machine):
    machine.upload({"small-node": Path(__file__).with_name("small-node")})
    for command in (
        "make docker/.env",
        "kubectl create namespace fcbench",
        "kubectl label namespace fcbench pod-security.kubernetes.io/enforce=restricted",
        f"{KUBECTL} create secret generic fcbench --from-env-file=docker/.env",
        "kubectl apply -k small-node",
    ):
        machine.output(command)
    wait_for_pods(machine)
    states = [pod["status"]["containerStatuses"][0] for pod in list_pods(machine).values()]
    assert [(state["ready"], state["restartCount"]) for state in states] == [(True, 0)] * N_PODS


def test_study_survives_replica_loss(machine, data, expected):
    machine.output(f"{KUBECTL} scale deployment classification --replicas=2")
    wait_for_pods(machine)
    machine.upload({"my-study/data": data})
    machine.output("cat > my-study/study.yaml", format_study("data", METHODS).encode())
    machine.output(f"{KUBECTL} cp my-study harness-0:/studies/")
    _, replica = list_pods(machine, "app=classification")

    running = machine.start(
        f"{IN_HARNESS} fcbench run my-study/study.yaml --out my-study/results",
        until=f"{IN_HARNESS} find my-study {STORED}",
    )
    machine.output(f"{KUBECTL} delete pod {replica} --grace-period=1 --wait=false")
    machine.output(f"{IN_HARNESS} test ! -e my-study/results/predictions.parquet")
    assert running.result().returncode == 0, running.result()

    machine.output(f"{KUBECTL} cp harness-0:/studies/my-study/results results")
    assert_same_predictions(machine, "results", expected)
    with forward_mlflow_port(machine):
        statuses = [run["info"]["status"] for run in fetch_runs(machine)]
    assert statuses == ["FINISHED"] * (1 + len(METHODS))


def test_recreated_pods_keep_results_and_mlflow_runs(machine):
    with forward_mlflow_port(machine):
        before = fetch_runs(machine)
        report = fetch_report(machine, before)
    machine.output(f"{KUBECTL} delete pod harness-0 mlflow-0 postgres-0")
    wait_for_pods(machine)
    stored_report = machine.output(f"{IN_HARNESS} cat my-study/results/report.html")
    assert stored_report == machine.output("cat results/report.html")
    with forward_mlflow_port(machine):
        assert extract_results(fetch_runs(machine)) == extract_results(before) != set()
        assert fetch_report(machine, before) == report
