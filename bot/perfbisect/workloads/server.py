"""Run a server on loopback for the length of one launch: start it, await it, ask it and always stop it."""

import bisect
import contextlib
import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tenacity

from perfbisect.errors import Broken, FailureKind
from perfbisect.machine.targets import Target
from perfbisect.system.processes import listening_on, with_descendants
from perfbisect.system.shell import MAX_OUTPUT, Process, Shell, plain_text
from perfbisect.workloads.privacy import Privacy
from perfbisect.workloads.responses import Piece, Response
from perfbisect.workloads.workload import MemoryWatch, Value, Workload, wanted_resources

Fields = Mapping[str, object] | None

HOST = "127.0.0.1"
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 0.5  # A crashing server gets this long to end, so that the reason can say how.
_HANG_UP_SECONDS = 1
_LOG_LAG_SECONDS = 2
_WHILE_BUSY = tenacity.Retrying(
    retry=tenacity.retry_if_result(lambda response: response.is_busy),
    wait=tenacity.wait_fixed(_POLL_SECONDS),
    stop=tenacity.stop_after_attempt(20),
    retry_error_callback=lambda state: state.outcome and state.outcome.result(),
)


@contextlib.contextmanager
def serving(
    command: Sequence[str], folder: Path, shell: Shell, timeout: float, workload: Workload, ready_path: str
) -> Iterator["Server"]:
    """Yield a server once its model is loaded. Any `Broken` raised in the block gains the server's log."""
    port = free_port()
    stdout: list[Piece] = []

    def note_chunk(stream: str, chunk: bytes) -> None:
        if stream == "stdout":
            stdout.append(Piece(shell.turn.clock(), chunk))
        if shell.on_chunk:
            shell.on_chunk(stream, chunk)

    watched = replace(shell, on_chunk=note_chunk)
    with watched.start([*command, "--host", HOST, "--port", str(port)], folder, timeout=timeout) as process:
        server = Server(process, port, workload.target, wanted_resources(workload), stdout)
        try:
            server.await_ready(ready_path)
            yield server
        except Broken as error:
            reason = server.reason_for(error)
            raise Broken(reason, server.log(), error.kind) from error


def free_port() -> int:
    """Return a port on loopback that nothing listens on now."""
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    """A running server. Its time limit and its memory are watched whenever an answer is awaited."""

    def __init__(
        self, process: Process, port: int, target: Target, resources: Collection[str], stdout: Sequence[Piece]
    ) -> None:
        self.process = process
        self._stdout = stdout
        self._privacy: Privacy | None = None
        self._clock = process.turn.clock
        self._port = port
        self._resources = resources
        self._memory = MemoryWatch(target, resources)
        self._load_seconds = 0.0
        self._was_seen_to_end = False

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
        [response] = self.ask_together([(path, fields)])
        return response.events[-1].fields

    def ask_together(self, requests: Sequence[tuple[str, Fields]]) -> list[Response]:
        """Send several requests at once, each to its path. Raise `Broken` unless all succeed."""
        self.process.turn.meet()
        asked_at = self._clock()
        sends = [partial(_WHILE_BUSY.copy(), self._send, path, fields) for path, fields in requests]
        try:
            responses = self._awaited(sends)
        except (OSError, http.client.HTTPException) as error:
            raise Broken(f"the server dropped the request for {requests[0][0]}") from error
        for response in responses:
            self._check(response, asked_at)
        return responses

    def monotonic(self, moment: float) -> float:
        """Return a recent moment of the launch's clock by `time.monotonic`, which the profilers go by."""
        return time.monotonic() - (self._clock() - moment)

    def stdout_since(self, moment: float) -> list[Piece]:
        """Return what the server has printed on stdout after a moment, each piece with its time."""
        self.process.output_sizes()  # This takes in what still waits in the pipe.
        return list(self._stdout[bisect.bisect_left(self._stdout, moment, key=lambda piece: piece.at) :])

    def await_printed(self, pattern: re.Pattern[str], since: Sequence[int]) -> str:
        """Return its output after those sizes, once that has the pattern. A log may lag behind an answer."""
        deadline = self._clock() + _LOG_LAG_SECONDS
        while not pattern.search(self.process.printed(since)) and self._clock() < deadline:
            self._watch(_POLL_SECONDS / 10)
        return self.process.printed(since)

    def keep_private(self, text: str) -> None:
        """Keep all that the server says from now on out of logs and messages, as it may quote this text."""
        self._privacy = Privacy(text, self.process.log(), self.process.output_sizes())

    def reason_for(self, error: Broken) -> str:
        """Return why the launch failed. A crash may first show as an answer that is dropped or cut short."""
        if error.kind is FailureKind.FAILED and not self._was_seen_to_end:
            try:
                if self.process.ended.wait(_LAST_WORDS_SECONDS):
                    self.process.finished().checked("it")
            except Broken as crash:
                return f"{error.reason}, and {crash.reason}"
        return error.reason

    def log(self) -> str:
        """Return the command and what may be shown of its output."""
        if self._privacy:
            printed = self.process.printed(self._privacy.output_sizes)
            return self._privacy.log(printed, has_ended=self.process.ended.is_set())
        return self.process.log()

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
            [response] = self._awaited([partial(self._send, path, None)])
        except (OSError, http.client.HTTPException):
            return False
        # A server too old for the route listens only once its model is loaded.
        return response.status in (200, 404) and "loading model" not in response.text

    def _check(self, response: Response, asked_at: float) -> None:
        """Raise `Broken` if the server has refused a request, or has failed in the middle of its answer."""
        error = response.error
        if error is not None:
            said = self._privacy.error(error) if self._privacy else " ".join(error[:200].split())
            verdict = "an error" if response.status == 200 else response.status
            raise Broken(f"the server answered {verdict} to {response.path}: {said}")
        if not response.events:
            problem = f"the server's answer to {response.path} is not a JSON object"
            # KoboldCpp prints an exception's words, and answers with nothing.
            printed = plain_text(b"".join(piece.content for piece in self.stdout_since(asked_at))).strip()
            if printed and not self._privacy:
                problem += f", and it printed: {printed.splitlines()[-1][:200]}"
            raise Broken(problem)

    def _watch(self, seconds: float) -> None:
        """Wait that long and note the server's memory. Raise `Broken` if it has ended."""
        if self.process.wait(seconds):
            self._was_seen_to_end = True
            self.process.finished().checked("the server")
            raise Broken("the server stopped by itself")
        self._memory(self.process.pid)

    def _send(self, path: str, fields: Fields) -> Response:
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
                pieces = _read_body(response, self._clock)
                _await_hang_up(same_socket)
        return Response(path, response.status, sent, pieces)

    def _awaited(self, sends: Sequence[Callable[[], Response]]) -> list[Response]:
        """Send in the background and wait on this thread, where the limits are enforced."""
        responses = [_in_background(send) for send in sends]
        while futures.wait(responses, _POLL_SECONDS).not_done:
            self._watch(0)
        return [response.result() for response in responses]


def _read_body(response: http.client.HTTPResponse, clock: Callable[[], float]) -> list[Piece]:
    """Return the body as it came. Its last byte may come well before the connection closes."""
    pieces = [Piece(clock(), b"")]
    size = 0
    while size < MAX_OUTPUT:
        chunk = response.read1()
        if not chunk:
            break
        pieces.append(Piece(clock(), chunk))
        size += len(chunk)
    return pieces


def _await_hang_up(connection: socket.socket) -> None:
    """Wait for the server to hang up. Any time that it stays busy must not count against the next request."""
    connection.settimeout(_HANG_UP_SECONDS)
    with contextlib.suppress(OSError):
        connection.recv(1)


def _in_background(send: Callable[[], Response]) -> futures.Future[Response]:
    """Send on a daemon thread. An executor's would keep perfbisect from exiting while a request hangs."""
    answer: futures.Future[Response] = futures.Future()

    def run() -> None:
        try:
            answer.set_result(send())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer
