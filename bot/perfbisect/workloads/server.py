"""Run a server on loopback for the length of one launch: start it, await it, ask it and always stop it."""

import contextlib
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tenacity

from perfbisect.errors import Broken
from perfbisect.machine.targets import Target
from perfbisect.system.processes import listening_on, with_descendants
from perfbisect.system.shell import MAX_OUTPUT, Process, Shell
from perfbisect.workloads.workload import MemoryWatch, Value, Workload, wanted_resources

Fields = Mapping[str, object] | None

HOST = "127.0.0.1"
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 0.5  # A crashing server gets this long to end, so that the reason can say how.
_HANG_UP_SECONDS = 1
# One server answers 503 while it is busy, and another 404 until it has freed its slot.
_WHILE_BUSY = tenacity.Retrying(
    retry=tenacity.retry_if_result(lambda answer: answer.status in (404, 503)),
    wait=tenacity.wait_fixed(_POLL_SECONDS),
    stop=tenacity.stop_after_attempt(20),
    retry_error_callback=lambda state: state.outcome and state.outcome.result(),
)


class Elapsed(NamedTuple):
    """The time from sending the first of some requests to the last byte of the last answer."""

    seconds: float
    over_by: float  # This is its end by `time.monotonic`, which the profilers go by.


class _Reply(NamedTuple):
    status: int
    body: bytes
    sent: float
    received: float


@contextlib.contextmanager
def serving(
    command: Sequence[str], folder: Path, shell: Shell, timeout: float, workload: Workload, ready_path: str
) -> Iterator["Server"]:
    """Yield a server once its model is loaded. Any `Broken` raised in the block gains the server's log."""
    port = free_port()
    with shell.start([*command, "--host", HOST, "--port", str(port)], folder, timeout=timeout) as process:
        try:
            server = Server(process, port, workload.target, wanted_resources(workload))
            server.await_ready(ready_path)
            yield server
        except Broken as error:
            raise Broken(error.reason, process.log(), error.kind) from error


def free_port() -> int:
    """Return a port on loopback that nothing listens on now."""
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    """A running server. Its time limit and its memory are watched whenever an answer is awaited."""

    def __init__(self, process: Process, port: int, target: Target, resources: Collection[str]) -> None:
        self.process = process
        self._clock = process.turn.clock
        self._port = port
        self._resources = resources
        self._memory = MemoryWatch(target, resources)
        self._load_seconds = 0.0

    def await_ready(self, path: str) -> None:
        """Wait until `path` says that the model is loaded, and make sure that it was our server that did."""
        try:
            while not self._is_ready(path):
                # This asks often enough to time the load to half a percent.
                so_far = self._clock() - self.process.started
                self._watch(max(0.005, so_far / 200))
        except Broken as error:
            raise Broken(f"the server never got ready: {error.reason}", kind=error.kind) from error
        self._load_seconds = self._clock() - self.process.started
        if listening_on(HOST, self._port) - with_descendants(self.process.pid):
            raise Broken(f"another program has taken port {self._port}")

    def ask(self, path: str, fields: Fields = None) -> dict[str, Any]:
        """POST `fields`, or GET if there are none. Raise `Broken` unless the answer is a JSON object."""
        [answer], _ = self.ask_together(path, [fields])
        return answer

    def ask_together(self, path: str, requests: Sequence[Fields]) -> tuple[list[dict[str, Any]], Elapsed]:
        """Send several requests at once. Return their answers, and how long they took together."""
        self.process.turn.meet()
        sends = [partial(_WHILE_BUSY.copy(), self._send, path, fields) for fields in requests]
        try:
            replies = self._awaited(sends)
        except (OSError, http.client.HTTPException) as error:
            self._watch(_LAST_WORDS_SECONDS)
            raise Broken(f"the server dropped the request for {path}") from error
        sent = min(reply.sent for reply in replies)
        received = max(reply.received for reply in replies)
        elapsed = Elapsed(received - sent, time.monotonic() - (self._clock() - received))
        return [_answer(path, reply) for reply in replies], elapsed

    def printed(self) -> str:
        """Return all of the server's output so far."""
        return self.process.printed()

    def resources(self) -> dict[str, Value]:
        """Return the load time and the peaks of memory, as far as they were asked for."""
        self._watch(0)
        values = {}
        if "load_time" in self._resources:
            values["load_time"] = Value(self._load_seconds, "s", "lower")
        return values | self._memory.values()

    def _is_ready(self, path: str) -> bool:
        try:
            [reply] = self._awaited([partial(self._send, path, None)])
        except (OSError, http.client.HTTPException):
            return False
        # A server too old for the route listens only once its model is loaded.
        return reply.status in (200, 404) and b"loading model" not in reply.body

    def _watch(self, seconds: float) -> None:
        """Wait that long and note the server's memory. Raise `Broken` if it has ended."""
        if self.process.wait(seconds):
            self.process.finished().checked("the server")
            raise Broken("the server stopped by itself")
        self._memory(self.process.pid)

    def _send(self, path: str, fields: Fields) -> _Reply:
        """Send one request with http.client, which follows no proxy and no redirect."""
        method = "GET"
        body = None
        if fields is not None:
            method = "POST"
            body = json.dumps(fields).encode()
        headers = {"Content-Type": "application/json", "Connection": "close"}
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port)) as connection:
            connection.connect()
            with connection.sock.dup() as same_socket:
                sent = self._clock()
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                content, received = _read_body(response, self._clock)
                _await_hang_up(same_socket)
        return _Reply(response.status, content, sent, received)

    def _awaited(self, sends: Sequence[Callable[[], _Reply]]) -> list[_Reply]:
        """Send in the background and wait on this thread, where the limits are enforced."""
        replies = [_in_background(send) for send in sends]
        while futures.wait(replies, _POLL_SECONDS).not_done:
            self._watch(0)
        return [reply.result() for reply in replies]


def _read_body(response: http.client.HTTPResponse, clock: Callable[[], float]) -> tuple[bytes, float]:
    """Return the body and when its last byte came, which may be well before the connection closes."""
    content = bytearray()
    received = clock()
    while len(content) < MAX_OUTPUT:
        chunk = response.read1()
        if not chunk:
            break
        received = clock()
        content += chunk
    return bytes(content), received


def _await_hang_up(connection: socket.socket) -> None:
    """Wait for the server to hang up. Any time that it stays busy must not count against the next request."""
    connection.settimeout(_HANG_UP_SECONDS)
    with contextlib.suppress(OSError):
        connection.recv(1)


def _answer(path: str, reply: _Reply) -> dict[str, Any]:
    if reply.status != 200:
        said = " ".join(reply.body[:200].decode(errors="replace").split())
        raise Broken(f"the server answered {reply.status} to {path}: {said}")
    try:
        # A random model's text is not always UTF-8.
        answer = json.loads(reply.body.decode(errors="replace"))
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise Broken(f"the server's answer to {path} is not a JSON object")
    return answer


def _in_background(send: Callable[[], _Reply]) -> futures.Future[_Reply]:
    """Send on a daemon thread. An executor's would keep perfbisect from exiting while a request hangs."""
    answer: futures.Future[_Reply] = futures.Future()

    def run() -> None:
        try:
            answer.set_result(send())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer
