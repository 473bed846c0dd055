"""A channel to one server, and a bidirectional streaming call on it."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, Self

import grpc

from fcbench_services.rpc.channel import Endpoint
from fcbench_services.rpc.items import Item, StreamMessage, pack_items, read_item, unpack_items

HEARTBEAT_TIMEOUT_SECONDS = 10
"""The interval between an open call's reachability checks, and the timeout of each."""


class ServiceError(Exception):
    """A whole call failed. If the error is `transient`, a retry on another server may succeed."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


@dataclass(frozen=True)
class Server:
    """One replica, and the channel to it."""

    endpoint: Endpoint

    @cached_property
    def channel(self) -> grpc.Channel:
        return self.endpoint.open_channel()

    def __str__(self) -> str:
        address, name = self.endpoint.address, self.endpoint.name
        return address if name in (None, address) else f"{name} ({address})"

    def close(self) -> None:
        self.channel.close()

    @contextmanager
    def translate_errors(self) -> Generator[None]:
        """Convert a `grpc.RpcError` to a `ServiceError`."""
        try:
            yield
        except grpc.RpcError as error:
            if _is_transient(error):
                message = f"the service at {self} died or cannot be reached ({error.details()})"
                raise ServiceError(message, transient=True) from error
            raise ServiceError(f"{error.details()} ({error.code().name})") from error


def _is_transient(error: grpc.RpcError) -> bool:
    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:  # Also for a request that is too large.
        return "Concurrent RPC limit" in (error.details() or "")
    # A server that is shutting down cancels its calls.
    return error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


class StreamingCall:
    """A bidirectional stream of items, which are buffered until a response is awaited.

    A gRPC thread then consumes them lazily, so a large upload is never held in memory.
    """

    def __init__[Request: StreamMessage](
        self,
        server: Server,
        method: grpc.StreamStreamMultiCallable[Request, Any],
        request_type: type[Request],
    ) -> None:
        self.server = server
        self._unsent_items: list[Iterable[Item]] = []
        self._send_queue: SimpleQueue[Iterable[Item] | None] = SimpleQueue()
        self._abort_cause: Exception | None = None
        self._rpc = method(self._generate_requests(request_type), metadata=server.endpoint.metadata)
        self._received_items = unpack_items(self._read_responses())
        self._ended = Event()
        if self._rpc.add_callback(self._ended.set):
            Thread(target=self._monitor_server, daemon=True).start()

    def send_items(self, items: Iterable[Item]) -> None:
        self._unsent_items.append(items)

    def receive_item(self, *names: str) -> Item:
        """Flush the buffered items and return the next response, whose name must be in `names`."""
        self._flush_items()
        with translate_contract_errors():
            return read_item(self._received_items, *names)

    def finish_stream(self, *names: str) -> Iterator[Item]:
        """Close the request stream and yield all remaining responses."""
        self._flush_items()
        self._send_queue.put(None)
        with translate_contract_errors():
            for response in self._received_items:
                yield response.expect(*names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rpc.cancel()
        self._send_queue.put(None)

    def _flush_items(self) -> None:
        if self._unsent_items:
            self._send_queue.put(chain.from_iterable(self._unsent_items))
            self._unsent_items = []

    def _generate_requests[Request: StreamMessage](
        self, request_type: type[Request]
    ) -> Iterator[Request]:
        try:
            for items in iter(self._send_queue.get, None):
                yield from pack_items(request_type, items)
        except Exception as error:  # gRPC would only log it; the caller needs it.
            self._abort_call(error)

    def _monitor_server(self) -> None:
        """Abort the call if the server is frozen or unreachable while the connection stays open."""
        try:
            while not self._ended.wait(HEARTBEAT_TIMEOUT_SECONDS):
                with self.server.translate_errors():
                    self.server.endpoint.check_reachability(HEARTBEAT_TIMEOUT_SECONDS)
        except ServiceError as error:
            self._abort_call(error)

    def _abort_call(self, cause: Exception) -> None:
        self._abort_cause = cause
        self._rpc.cancel()

    def _read_responses(self) -> Iterator[Any]:
        with self.server.translate_errors():
            try:
                yield from self._rpc
            except grpc.RpcError:
                if self._abort_cause:
                    raise self._abort_cause from None
                raise


@contextmanager
def translate_contract_errors(source: str = "a response") -> Generator[None]:
    """Convert a decoder's `ValueError`, so that only the methods of a faulty service fail."""
    try:
        yield
    except ValueError as error:
        raise ServiceError(f"{source} violates the gRPC contract: {error}") from error
