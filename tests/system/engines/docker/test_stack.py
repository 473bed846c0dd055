"""The commands of docs/deployment.md on a real engine, in the order in which a user gives them.

Starting the stack is slow, so each test goes on from the state that the one before it left.
"""

import numpy as np
import pytest

from tests.system.engines.machine import PROJECT
from tests.system.engines.mlflow_api import extract_results, fetch_report, fetch_runs
from tests.system.engines.tiny_study import (
    METHODS,
    NETWORKS,
    STORED,
    assert_same_predictions,
    download_predictions,
)


def list_containers(machine, *filters, field=".Names"):
    labels = [f"project={PROJECT}", *filters]
    options = " ".join(f"--filter label=com.docker.compose.{label}" for label in labels)
    return sorted(machine.output(f"docker ps --all {options} --format '{{{{{field}}}}}'").split())


def list_networks(machine):
    return machine.output(f"docker network ls --quiet --filter name={PROJECT}_").split()


def start_study(machine, out):
    """Return once it has stored its first fold results."""
    command = f"make study STUDY=studies/with-networks.yaml DATA={machine.directory}/data OUT={out}"
    return machine.start(command, until=f"find {out} {STORED}")


@pytest.mark.parametrize(
    "command", ["make study STUDY=studies/plain.yaml", "make scale SERVICE=connectivity REPLICAS=2"]
)
def test_command_without_stack_recommends_make_up(machine, study, command):
    completed = machine.run_script(command)
    assert completed.returncode == 2
    assert b"with make up" in completed.stderr
    assert list_networks(machine) == list_containers(machine) == []


def test_make_up_starts_every_service_and_the_deep_image(machine):
    machine.output("make up DEEP=1")
    assert list_containers(machine, field=".State") == ["running"] * 9
    assert list_containers(machine, "service=classification", field=".Image") == ["fcbench-deep"]


def test_make_scale_changes_one_service(machine):
    machine.output("make scale SERVICE=connectivity REPLICAS=2")
    before = list_containers(machine, field=".ID")
    machine.output("make scale SERVICE=classification REPLICAS=2")
    assert set(before) < set(list_containers(machine, field=".ID"))
    assert len(list_containers(machine, "service=connectivity")) == 2
    assert (
        list_containers(machine, "service=classification", field=".Image") == ["fcbench-deep"] * 2
    )


def test_study_survives_replica_loss(machine, study, expected):
    running = start_study(machine, "results")
    replica = list_containers(machine, "service=classification")[1]
    machine.output(f"docker kill {replica} && test ! -e results/predictions.parquet")
    assert running.result().returncode == 0, running.result()
    assert f"http://127.0.0.1:{machine.mlflow_port}/#/".encode() in running.result().stdout
    assert_same_predictions(machine, "results", expected)
    assert machine.output('find results cache ! -user "$(id -u)"') == ""
    statuses = [run["info"]["status"] for run in fetch_runs(machine)]
    assert statuses == ["FINISHED"] * (1 + len(METHODS + NETWORKS))


def test_deep_image_scores_match_local_run(machine, expected):
    """Compare by correlation, since some processors multiply in bfloat16."""
    predictions = download_predictions(machine, "results")
    for network in NETWORKS:
        actual, local = (
            t[t["method"] == network["method"]]["score"] for t in (predictions, expected)
        )
        assert np.corrcoef(actual, local)[0, 1] > 0.99


def test_make_down_stops_study_and_keeps_mlflow_runs(machine, study):
    before = fetch_runs(machine)
    report = fetch_report(machine, before)
    running = start_study(machine, "stopped")
    machine.output("make down")
    assert list_networks(machine) == list_containers(machine) == []
    assert running.result().returncode
    assert b"Finished work is kept; run again to resume." in running.result().stderr

    machine.output("make up REPLICAS=0")
    assert extract_results(before)
    # The stopped study has its own result directory, so it may have added runs.
    assert extract_results(fetch_runs(machine)) >= extract_results(before)
    assert fetch_report(machine, before) == report
    machine.output("make down")
