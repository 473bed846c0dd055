"""A few cases of `python -m tests.faults.suite`."""

import pytest

from tests.faults.suite import FaultCase, FaultSuite
from tests.processes import ProcessManager

pytestmark = pytest.mark.system

CASES = [
    FaultCase(0, "kill the driver in mid-work", "two atlases", seed=1),
    FaultCase(1, "kill a Dask worker", "two atlases", seed=3),
    FaultCase(2, "cut the link to a service", "two outcomes", seed=4),
    FaultCase(3, "kill MLflow", "two outcomes", seed=7),
    FaultCase(4, "kill `fit` at any time", "two classes", seed=1),
]


@pytest.fixture(scope="module")
def fault_suite():
    with ProcessManager() as processes:
        yield FaultSuite(processes)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.fault)
def test_fault_loses_and_repeats_no_work(fault_suite, case):
    outcome = fault_suite.run_case(case)
    assert outcome.was_injected
    assert outcome.problems == []
