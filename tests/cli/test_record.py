"""`perfbisect record` between real clients and a stand-in server on loopback."""

import gzip
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from perfbisect.inputs.replay_file import MAX_REQUESTS, read_replay
from perfbisect.recording.destination import Destination

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the tests send POSIX signals")

KEY = "key-4f9a1c77"
PRIVATE = "zebra"
OUT = Path("chat.jsonl")
PATIENCE = 30
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"id": "call-1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}


class StandIn(BaseHTTPRequestHandler):
    """Does what the field `model` of a request says."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.answer(200, b'{"data": [{"id": "tiny"}]}')

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(content) if "Content-Encoding" in self.headers else content)
        self.server.seen.append((self.path, self.headers, body))
        match body.get("model"):
            case "busy":
                self.answer(503, b"{}")
            case "slow":
                self.server.has_begun.release()
                self.server.may_go_on.wait(PATIENCE)
                self.answer(body.get("status", 200), b"{}")
            case "endless":
                self.server.has_begun.release()
                self.rfile.read(1)
                self.server.was_hung_up_on.set()
            case "old":
                self.stream_until_closed(b'error: {"code": 400}\n\n')
            case "kobold":
                self.stream_until_closed(b'data: {"token": "a"}\n\n')
            case "crash":
                self.begin_chunks()
                self.close_connection = True
            case "tiny":
                self.stream_a_turn(body)
            case _:
                self.answer(200, b"{}")

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def stream_until_closed(self, content):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\n\r\n" + content)
        self.close_connection = True

    def begin_chunks(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def send_delta(self, delta):
        event = f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def stream_a_turn(self, body):
        self.begin_chunks()
        self.send_delta({"role": "assistant"})
        if not self.server.may_go_on.wait(PATIENCE):
            self.send_delta({"content": "The first chunk was held back."})
        elif body["messages"][-1]["role"] == "user":
            self.send_delta({"tool_calls": [{"index": 0, **CALL}]})
        else:
            self.send_delta({"content": "Sunny."})
        self.wfile.write(b"0\r\n\r\n")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.seen = []
        server.address = f"127.0.0.1:{server.server_port}"
        server.has_begun = threading.Semaphore(0)
        server.may_go_on = threading.Event()
        server.was_hung_up_on = threading.Event()
        server.handle_error = lambda *_: None  # Some tests kill the proxy in mid-request.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_go_on.set()
        server.shutdown()


@pytest.fixture
def closed_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


class Recorder:
    def __init__(self, url):
        with Path("stderr").open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "perfbisect", "record", url, "--out", OUT, "--port", "0"],
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.base_url = re.search(r"http://\S+", self.process.stdout.readline())[0]
        self.port = int(re.search(r":(\d+)/v1$", self.base_url)[1])

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def begin(self, body, path="/v1/completions", headers=None):
        connection = self.connect()
        connection.request("POST", path, json.dumps(body), headers or {})
        return connection

    def post(self, *request, **more):
        with closing(self.begin(*request, **more)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def end(self, ending=signal.SIGINT):
        """Return all that it printed after its first line."""
        self.process.send_signal(ending)
        printed = self.process.stdout.read() + Path("stderr").read_text()
        assert self.process.wait(PATIENCE) == 0, printed
        assert KEY not in printed and PRIVATE not in printed and "Traceback" not in printed
        return printed


@pytest.fixture
def record():
    started = []

    def start(url):
        started.append(Recorder(url))
        return started[-1]

    yield start
    for recorder in started:
        recorder.process.kill()
        recorder.process.communicate()


def prompts():
    return [request.body["prompt"] for request in read_replay(OUT)]


def test_a_streamed_conversation_with_a_tool_call(server, record, closed_port, monkeypatch):
    import openai  # It is slow to import, and only this test needs it.

    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("no_proxy", "")
    recorder = record(f"{server.address}/v1/")
    direct = openai.DefaultHttpxClient(trust_env=False)
    messages = [{"role": "user", "content": f"Is it warm for a {PRIVATE}? ☀"}]
    with openai.OpenAI(base_url=recorder.base_url, api_key=KEY, http_client=direct) as client:

        def last_delta():
            server.may_go_on.clear()
            stream = client.chat.completions.create(
                model="tiny", messages=messages, tools=[TOOL], stream=True, extra_body={"api_key": KEY}
            )
            assert next(stream).choices[0].delta.role == "assistant"
            server.may_go_on.set()  # Only now does the server send the rest.
            return list(stream)[-1].choices[0].delta

        assert client.models.list().data[0].id == "tiny"
        assert last_delta().tool_calls[0].function.name == "weather"
        messages.append({"role": "assistant", "content": None, "tool_calls": [CALL]})
        messages.append({"role": "tool", "tool_call_id": "call-1", "content": "25"})
        assert last_delta().content == "Sunny."

    printed = recorder.end()
    assert "Recorded 2 requests" in printed and f"--replay {OUT}" in printed
    assert "GET /v1/models: 200. Not recorded." in printed
    assert printed.count("POST /v1/chat/completions: 200. Recorded.") == 2
    for request, (path, headers, body) in zip(read_replay(OUT), server.seen, strict=True):
        assert (headers["Authorization"], body.pop("api_key")) == (f"Bearer {KEY}", KEY)
        assert (request.route, request.body) == (path, body)
    assert KEY not in OUT.read_text() and OUT.stat().st_mode & 0o777 == 0o600


def test_requests_are_kept_in_order_of_arrival_unless_rejected_even_by_a_kill(server, record):
    recorder = record(server.address)
    waiting = []
    for prompt, status in [("first", 200), ("rejected late", 500)]:
        waiting.append(recorder.begin({"prompt": prompt, "model": "slow", "status": status}))
        assert server.has_begun.acquire(timeout=PATIENCE)
    assert recorder.post({"prompt": "rejected", "model": "busy"})[0] == 503
    assert recorder.post({"prompt": "rejected in its stream", "model": "old"})[0] == 200
    assert recorder.post({"prompt": "second"})[0] == 200
    server.may_go_on.set()
    for connection, status in zip(waiting, (200, 500), strict=True):
        with closing(connection):
            assert connection.getresponse().status == status
    with closing(recorder.begin({"prompt": "third", "model": "endless"})):
        assert server.has_begun.acquire(timeout=PATIENCE)
        recorder.process.kill()
        recorder.process.wait()
    assert prompts() == ["first", "second", "third"]
    assert OUT.stat().st_mode & 0o777 == 0o600


def test_either_side_may_hang_up(server, record):
    recorder = record(server.address)
    with closing(recorder.begin({"prompt": "a", "model": "endless"})):
        assert server.has_begun.acquire(timeout=PATIENCE)
    assert server.was_hung_up_on.wait(PATIENCE)
    with pytest.raises(http.client.IncompleteRead):
        recorder.post({"prompt": "b", "model": "crash"})
    assert "cut off" in recorder.end(signal.SIGTERM)


def test_bodies_and_routes_of_every_kind_on_one_connection(server, record):
    recorder = record(f"http://me:{KEY}@{server.address}/llm?key={KEY}")
    image = {"type": "image_url", "image_url": {"url": f"https://host/{PRIVATE}.png"}}
    with closing(recorder.connect()) as connection:

        def post(path, content, headers=None):
            connection.request("POST", path, content, headers or {})
            response = connection.getresponse()
            assert response.status == 200 and not response.will_close
            return response.read()

        post(f"/v1/completions?token={KEY}", iter([b'{"prompt":', b' "chunked"}']))
        post("/completion", gzip.compress(b'{"prompt": "zipped"}'), {"Content-Encoding": "gzip"})
        streamed = post("/api/extra/generate/stream", '{"prompt": "streamed", "model": "kobold"}')
        post("/tokenize", '{"content": "a"}')
        post(f"/{KEY}", "{}")
        post("/v1/chat/completions", json.dumps({"messages": [{"role": "user", "content": [image]}]}))
    assert streamed == b'data: {"token": "a"}\n\n'
    assert recorder.post({"prompt": "a"}, headers={"Host": "127.0.0.1.example"})[0] == 403

    assert "Not recorded. An image" in recorder.end()
    assert len(server.seen) == 6
    path, headers, _ = server.seen[0]
    assert path == f"/llm/v1/completions?key={KEY}&token={KEY}"
    assert headers["Authorization"].startswith("Basic ") and headers["Host"] == server.address
    assert prompts() == ["chunked", "zipped", "streamed"] and KEY not in OUT.read_text()
    urls = [json.loads(line).get("url") for line in OUT.read_text().splitlines()]
    assert urls == [None, "/completion", "/api/extra/generate/stream"]


def test_an_unreachable_server_gives_502_and_leaves_no_file(record, closed_port):
    recorder = record(f"127.0.0.1:{closed_port}")
    status, answer = recorder.post({"prompt": PRIVATE})
    assert status == 502 and f"127.0.0.1:{closed_port}" in json.loads(answer)["error"]["message"]
    printed = recorder.end()
    assert "Is the server running there?" in printed and "No request was recorded" in printed
    assert not OUT.exists()


@pytest.mark.slow
def test_the_recording_stops_where_the_reader_would_refuse_it(server, record):
    recorder = record(server.address)
    for number in range(MAX_REQUESTS + 2):
        assert recorder.post({"prompt": str(number)})[0] == 200
    assert recorder.end().count("The recording has stopped") == 1
    assert prompts() == [str(number) for number in range(MAX_REQUESTS)]


def test_bad_input_is_refused_and_overwrites_nothing(cli, server):
    OUT.write_text("mine")
    for words, cause in [
        (f"{server.address} --out {OUT} --port 0", "never overwritten"),
        (server.address, "--out"),
        (f"ftp://me:{KEY}@{server.address} --out new", "not the URL of a server"),
        ("localhost:port --out new", "not the URL of a server"),
        (f"{server.address} --out new --port {server.server_port}", "the server's own"),
        (f"localhost:1 --out new --port {server.server_port}", "Cannot listen"),
    ]:
        ran = cli("record", *words.split())
        assert ran.status == 2 and cause in ran.err and KEY not in ran.err
    assert OUT.read_text() == "mine" and not Path("new").exists()


@pytest.mark.parametrize(
    ("typed", "asked", "reached"),
    [
        ("8080", "/v1/models", "http://127.0.0.1:8080/v1/models"),
        ("HTTP://0.0.0.0:8080/", "/health", "http://localhost:8080/health"),
        ("[::1]:8080/v1", "/chat/completions", "http://[::1]:8080/v1/chat/completions"),
        ("localhost:8080/v1/chat/completions", "/v1/v1/messages", "http://localhost:8080/v1/messages"),
        ("https://host/llm/v1/", "/v1/embeddings?a=1", "https://host/llm/v1/embeddings?a=1"),
        ("localhost:5001/api", "/api/v1/generate", "http://localhost:5001/api/v1/generate"),
        ("localhost:5001", "/v1/api/v1/generate", "http://localhost:5001/api/v1/generate"),
    ],
)
def test_urls_as_people_type_them(typed, asked, reached):
    destination = Destination.parse(typed)
    assert f"{destination}{destination.target_for(asked)}" == reached
