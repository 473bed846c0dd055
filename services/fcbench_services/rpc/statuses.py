"""Mapping exceptions to gRPC status codes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from fcbench_services.domain.devices import Device, current_device
from fcbench_services.domain.diagnostics import format_error
from fcbench_services.rpc.channel import DEVICE_HEADER

MAX_STATUS_CHARACTERS = 1_000
"""A status message is sent as metadata, where a long one causes RESOURCE_EXHAUSTED."""


class VersionMismatchError(Exception):
    """The client requested another version of a stage."""


class ClientDisconnectedError(BaseException):
    """The client has cancelled the call or disconnected. It is no failure of a stage."""


_STATUS_CODES: dict[type[BaseException], grpc.StatusCode] = {
    VersionMismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    ClientDisconnectedError: grpc.StatusCode.CANCELLED,
    grpc.RpcError: grpc.StatusCode.CANCELLED,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    OverflowError: grpc.StatusCode.INVALID_ARGUMENT,  # A parameter too large to compute with.
}


@contextmanager
def serve_call(context: grpc.ServicerContext) -> Iterator[Callable[[], None]]:
    """Select the call's device, and abort the call with a status code if the body raises.

    Yields a function for long computations to call, which raises if the client has disconnected.
    """

    def check_cancelled() -> None:
        if not context.is_active():
            raise ClientDisconnectedError

    try:
        # It is never reset, since another thread may close a cancelled call's generator.
        device = dict(context.invocation_metadata()).get(DEVICE_HEADER, "cpu")
        current_device.set(Device.parse(str(device)))
        yield check_cancelled
    except GeneratorExit:
        raise
    except BaseException as error:  # gRPC would never end a call that raised SystemExit.
        codes = (code for cls, code in _STATUS_CODES.items() if isinstance(error, cls))
        code = next(codes, grpc.StatusCode.INTERNAL)
        if code is grpc.StatusCode.INTERNAL:
            logging.getLogger(__name__).exception("A call failed")
        # gRPC keeps a cancelled call's error in a reference cycle, and its frames hold the cohort.
        error.__traceback__ = None
        message = str(error) if isinstance(error, Exception) else format_error(error)
        context.abort(code, (message or type(error).__name__)[:MAX_STATUS_CHARACTERS])
