"""The data that every engine gets, and what a study of them should predict."""

import pytest

import fcbench
from tests.harness.executors.studies import write_connectivity_plugin
from tests.system.engines.tiny_study import METHODS, NETWORKS, format_study
from tests.system.every_family import read_predictions, write_data


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_data(directory)
    write_connectivity_plugin(directory)
    return directory


@pytest.fixture(scope="session")
def expected(data, tmp_path_factory):
    """Return the predictions of a run without containers."""
    directory = tmp_path_factory.mktemp("local")
    (directory / "study.yaml").write_text(format_study(data, METHODS + NETWORKS))
    fcbench.run(directory / "study.yaml", directory / "results", quiet=True)
    return read_predictions(directory / "results")
