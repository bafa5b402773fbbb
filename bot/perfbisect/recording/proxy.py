"""A proxy on loopback, which passes each request on to one server and streams the response back."""

import json
import re
import selectors
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from email.message import Message
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ssl import SSLCertVerificationError
from tempfile import SpooledTemporaryFile
from typing import IO

from perfbisect.inputs.replay_file import MAX_BYTES
from perfbisect.inputs.replay_request import BadRequest, checked_request, route_of, shown_route
from perfbisect.recording.bodies import BLOCK, BrokenBody, copy_body, json_of
from perfbisect.recording.destination import Destination, is_loopback
from perfbisect.recording.recording import Entry, Recording

# These are about one connection, so each side gets its own.
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
_HOP_BY_HOP |= {"te", "trailer", "transfer-encoding", "upgrade"}
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-fA-F:]+)\]|(?P<name>[\w.-]+))(:\d+)?")
# An older llama-server rejects a streamed request with status 200, and this as its first event.
_ERROR_EVENT = re.compile(rb'\s*(error:|event: ?error|data: ?\{\s*"error")')


class Proxy(ThreadingHTTPServer):
    """Listens on 127.0.0.1 from the moment that it is made."""

    recording: Recording

    def __init__(self, port: int, destination: Destination) -> None:
        # Unlike HTTPServer's own socket, this one looks up no name, and shares no port on Windows.
        listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.port: int = listener.getsockname()[1]
        self.destination = destination

    def serve(self, recording: Recording) -> None:
        """Serve clients until a signal interrupts it."""
        self.recording = recording
        self.serve_forever()


class _Exchange:
    """What the recording makes of one request. It is settled once, with one line for the user."""

    def __init__(self, recording: Recording, method: str, target: str) -> None:
        self._recording = recording
        self._route = route_of(target) if method == "POST" else None
        self._title = f"{method} {shown_route(target) or '(another route)'}"
        self._entry: Entry | None = None
        self._why_not_recorded = ""
        self._is_settled = False

    def write_down(self, body: IO[bytes], headers: Message) -> None:
        if not self._route:
            return
        try:
            self._entry = self._recording.add(checked_request(0, self._route, json_of(body, headers)))
        except BadRequest as error:
            self._why_not_recorded = f" {error}"

    def settle(self, outcome: str, *, is_rejected: bool) -> None:
        if self._is_settled:
            return
        self._is_settled = True
        fate = f"Not recorded.{self._why_not_recorded}"
        if self._entry and is_rejected:
            self._recording.take_out(self._entry)
        elif self._entry and self._recording.keep(self._entry):
            fate = "Recorded."
        self._recording.tell(f"{self._title}: {outcome} {fate}")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may go at any time.
            super().handle()

    def log_message(self, *_arguments: object) -> None:
        """Print nothing, since the usual line would show a query, which may hold a key."""

    def _serve(self) -> None:
        target = self.server.destination.target_for(self.path)
        exchange = _Exchange(self.server.recording, self.command, target)
        host = _HOST.fullmatch(self.headers.get("Host", "localhost").strip())
        if not host or not is_loopback(host["address"] or host["name"]) or not self.path.startswith("/"):
            # A web page can have its own name lead to 127.0.0.1, and would then reach the server.
            self._refuse(exchange, HTTPStatus.FORBIDDEN, "Only 127.0.0.1 and localhost are served.")
            return
        with SpooledTemporaryFile(MAX_BYTES) as body:
            try:
                copy_body(self.headers, self.rfile, body)
            except BrokenBody:
                self._refuse(exchange, HTTPStatus.BAD_REQUEST, "The body is not as long as it should be.")
                return
            length = body.tell()
            exchange.write_down(body, self.headers)
            body.seek(0)
            self._pass_on(exchange, target, body, length)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _serve

    def _pass_on(self, exchange: _Exchange, target: str, body: IO[bytes], length: int) -> None:
        destination = self.server.destination
        has_hung_up = threading.Event()
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(closing(destination.begin_request(self.command, target)))
                stack.enter_context(_ending_on_hang_up(self.connection, connection.sock, has_hung_up))
                self._send_request(connection, body, length)
                response = stack.enter_context(connection.getresponse())
            except (OSError, HTTPException, ValueError) as error:
                if has_hung_up.is_set():
                    exchange.settle("The client hung up.", is_rejected=False)
                    self.close_connection = True
                else:
                    problem = f"No answer from {destination}: {_cause_and_fix(error)}"
                    self._refuse(exchange, HTTPStatus.BAD_GATEWAY, problem)
                return
            is_rejected = response.status >= HTTPStatus.MULTIPLE_CHOICES
            try:
                self._relay(exchange, response, is_rejected=is_rejected)
            except (OSError, HTTPException):
                exchange.settle(f"{response.status}, and then cut off.", is_rejected=is_rejected)
                self.close_connection = True  # The client must not take a part for the whole.

    def _send_request(self, connection: HTTPConnection, body: IO[bytes], length: int) -> None:
        replaced = {"host", "content-length", "expect"}
        if self.server.destination.login:
            replaced.add("authorization")
        for name, value in _end_to_end(self.headers, replaced):
            connection.putheader(name, value)
        if length or self.command in ("POST", "PUT", "PATCH"):
            connection.putheader("Content-Length", str(length))  # KoboldCpp takes no chunks.
        with suppress(ConnectionError):  # A server may answer, and close, before it has read it all.
            connection.endheaders(body)

    def _relay(self, exchange: _Exchange, response: HTTPResponse, *, is_rejected: bool) -> None:
        """Send the client each part of a response as soon as it is there."""
        outcome = f"{response.status}."
        has_length = response.length is not None
        if is_rejected or has_length:
            exchange.settle(outcome, is_rejected=is_rejected)
        is_chunked = not has_length and self.request_version != "HTTP/1.0"
        self.send_response_only(response.status, response.reason)
        for name, value in _end_to_end(response.headers, set() if has_length else {"content-length"}):
            self.send_header(name, value)
        if is_chunked:
            self.send_header("Transfer-Encoding", "chunked")
        elif not has_length:
            self.close_connection = True
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()

        while part := response.read1(BLOCK):
            if _ERROR_EVENT.match(part):
                exchange.settle(f"{response.status}, with an error.", is_rejected=True)
            exchange.settle(outcome, is_rejected=False)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part) if is_chunked else part)
        if response.length:
            raise IncompleteRead(b"")
        exchange.settle(outcome, is_rejected=False)
        if is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _refuse(self, exchange: _Exchange, status: HTTPStatus, problem: str) -> None:
        """Answer with an error in the form that clients of these servers show."""
        exchange.settle(f"{status.value}. {problem}", is_rejected=True)
        error = {"code": status.value, "message": f"perfbisect record: {problem}", "type": "proxy_error"}
        content = json.dumps({"error": error}).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def _cause_and_fix(error: Exception) -> str:
    if isinstance(error, SSLCertVerificationError):
        return f"{error.verify_message}. To trust its certificate, name that file in SSL_CERT_FILE."
    if isinstance(error, OSError):
        return f"{error.strerror or error}. Is the server running there?"
    return "the request or the response is not valid HTTP."  # The error's own text may quote a key.


def _end_to_end(headers: Message, replaced: set[str]) -> list[tuple[str, str]]:
    """Return the headers that are passed on."""
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    left_out = _HOP_BY_HOP | named | replaced
    return [(name, value) for name, value in headers.items() if name.lower() not in left_out]


@contextmanager
def _ending_on_hang_up(
    client: socket.socket, server: socket.socket, has_hung_up: threading.Event
) -> Iterator[None]:
    """Within the block, end the connection to the server if the client ends its own, so generation stops.

    A failed write would show that too, but nothing is written while the server reads a long prompt.
    """
    # This is the same connection below any TLS, which only one thread may use.
    plain_server = socket.fromfd(server.fileno(), server.family, server.type)
    bell, ear = socket.socketpair()

    def watch() -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(client, selectors.EVENT_READ)
            selector.register(ear, selectors.EVENT_READ)
            if any(key.fileobj is ear for key, _ in selector.select()):
                return
        with suppress(OSError):
            if client.recv(1, socket.MSG_PEEK):
                return  # This is its next request.
        has_hung_up.set()
        with suppress(OSError):
            plain_server.shutdown(socket.SHUT_RDWR)

    watcher = threading.Thread(target=watch, daemon=True)
    with plain_server, bell, ear:
        watcher.start()
        try:
            yield
        finally:
            bell.send(b".")
            watcher.join()
