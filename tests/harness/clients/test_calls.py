import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import numpy as np
import pytest

from fcbench.clients import calls
from fcbench.clients.calls import Server, ServiceError, StreamingCall
from fcbench.clients.services import ClassificationCall
from fcbench_protos.v1.connectivity_pb2 import ConnectRequest
from fcbench_protos.v1.connectivity_pb2_grpc import ConnectivityServiceStub
from fcbench_services.classification.linear import Ridge
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Candidate, StageSpec, View
from fcbench_services.rpc import server as server_module
from fcbench_services.rpc.channel import Endpoint
from tests.harness import outside_predictor
from tests.harness.executors.studies import compute_scores
from tests.services.rpc.servers import create_connect_items, run_server


def open_connect_call(server, items):
    call = StreamingCall(server, ConnectivityServiceStub(server.channel).Connect, ConnectRequest)
    call.send_items(items)
    return call


def capture_error(call):
    with call, pytest.raises(ServiceError) as caught:
        call.receive_item("person")
    return caught.value


def test_service_error_is_transient_only_for_busy_or_dead_server(monkeypatch):
    monkeypatch.setattr(server_module, "QUEUE_TIMEOUT_SECONDS", 0)
    with run_server(max_calls=2) as address:
        server = Server(Endpoint(address))
        with (
            open_connect_call(server, create_connect_items()) as first,
            open_connect_call(server, create_connect_items()) as second,
        ):
            first.receive_item("person")
            second.receive_item("person")
            second.receive_item("effort")
            assert capture_error(open_connect_call(server, create_connect_items())).transient
            second.send_items(create_connect_items())
            assert not capture_error(second).transient
        open_call = open_connect_call(server, [])
    assert capture_error(open_call).transient
    server.close()


def test_server_stops_work_after_client_disconnects(monkeypatch):
    permutation_count, fits, started, fit = 20_000, [], Event(), Ridge.fit

    def count_fit(*arguments):
        fits.append(started.set())
        return fit(*arguments)

    monkeypatch.setattr(Ridge, "fit", count_fit)
    split = Split(np.arange(6), np.arange(6, 8), np.tile([0, 1], (permutation_count, 3)))
    covariates = Covariates(np.empty((8, 0)), np.zeros(8, dtype=int))
    candidates = [Candidate((View(0, ()),), StageSpec("ridge"))]
    with (
        run_server(max_calls=1) as address,
        closing(Server(Endpoint(address))) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        with ClassificationCall(server, covariates, candidates) as call:
            call.send_tables(
                [(0, {None: np.random.default_rng(0).normal(size=(8, 2))})], persistent=True
            )
            call.request_scores(split, [0])
            future = pool.submit(call.receive_scores)
            assert started.wait(30)
        assert isinstance(future.exception(30), ServiceError)
        # The only slot is free again once that work has ended.
        with open_connect_call(server, create_connect_items()) as call:
            call.receive_item("person")
    assert len(fits) < permutation_count


@pytest.mark.parametrize("width", [2, 200_000], ids=["sharing a message", "over many messages"])
def test_pipelined_requests_match_sequential_requests(width):
    rng = np.random.default_rng(0)
    covariates = Covariates(np.empty((8, 0)), np.zeros(8, dtype=int))
    candidates = [Candidate((View(0, ()),), StageSpec("ridge"))]
    split = Split(np.arange(6), np.arange(6, 8), np.tile([0, 1], (1, 3)))
    tables = rng.normal(size=(3, 8, width))
    with (
        run_server() as address,
        closing(Server(Endpoint(address))) as server,
        ClassificationCall(server, covariates, candidates) as call,
    ):

        def compute_scores(tables):
            for table in tables:
                call.send_tables([(0, {None: table})])
                call.request_scores(split, [0])
            return [call.receive_scores()[0] for _ in tables]

        pipelined, sequential = (
            compute_scores(tables),
            [compute_scores([table])[0] for table in tables],
        )
    np.testing.assert_array_equal(pipelined, sequential)
    assert len(np.unique(pipelined)) == 6


# A server with default options and no health service, which sends nothing while it works.
SERVER_SCRIPT = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor
import grpc

def work(requests, context):
    print("working", flush=True)
    ctypes.PyDLL(None).sleep(int(sys.argv[1]))  # Holds the GIL, as a numerical library may.
    yield from ()

server = grpc.server(ThreadPoolExecutor(1))
methods = {"Work": grpc.stream_stream_rpc_method_handler(work)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Outside", methods)])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
server.wait_for_termination()
"""


@contextmanager
def start_silent_call(work_seconds):
    """Yield the server's process and a call that it is working on."""
    command = [sys.executable, "-c", SERVER_SCRIPT, str(work_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            endpoint = Endpoint(f"127.0.0.1:{int(process.stdout.readline())}")
            with (
                closing(Server(endpoint)) as server,
                StreamingCall(
                    server, server.channel.stream_stream("/Outside/Work"), ConnectRequest
                ) as call,
            ):
                assert process.stdout.readline() == "working\n"
                yield process, call
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("heartbeat_seconds", "work_seconds"),
    # At one ping in 10 s, the server would answer `too_many_pings` after 40 s.
    [(0.5, 2), pytest.param(calls.HEARTBEAT_TIMEOUT_SECONDS, 45, marks=pytest.mark.system)],
)
def test_call_outlasts_silent_work(monkeypatch, heartbeat_seconds, work_seconds):
    monkeypatch.setattr(calls, "HEARTBEAT_TIMEOUT_SECONDS", heartbeat_seconds)
    with start_silent_call(work_seconds) as (_, call):
        assert list(call.finish_stream()) == []


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
def test_call_fails_transiently_if_server_freezes_or_dies(monkeypatch, signal_number):
    monkeypatch.setattr(calls, "HEARTBEAT_TIMEOUT_SECONDS", 0.7)
    with start_silent_call(600) as (process, call):
        process.send_signal(signal_number)
        start_time = time.monotonic()
        with pytest.raises(ServiceError, match="died or cannot be reached") as caught:
            call.receive_item("person")
        assert caught.value.transient
        assert time.monotonic() - start_time < 10


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda scores: scores[1:], "expected (1, 1, 10) scores; got (1, 1, 9)"),
        (lambda scores: scores * np.nan, "expected finite scores"),
        (lambda scores: scores[:, None], "expected a 3-D float64 array"),
    ],
)
def test_invalid_scores_of_external_service_fail_only_its_method(
    open_study_session, shared_services, monkeypatch, corrupt, message
):
    compute = outside_predictor.compute_scores
    monkeypatch.setattr(outside_predictor, "compute_scores", lambda *a: corrupt(compute(*a)))
    server, address = outside_predictor.start_server()
    methods, services = ["nearest-mean", "pearson"], [address, *shared_services]
    try:
        with open_study_session(methods, services=services) as session:
            scores = compute_scores(session)
    finally:
        server.stop(None)
    assert message in scores["nearest-mean"].reason
    assert len(scores["pearson"]) == 6
