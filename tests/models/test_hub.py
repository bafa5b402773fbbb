"""Against a hub on loopback. Each command is a process, since huggingface_hub reads its endpoint once."""

import hashlib
import json
import os
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from perfbisect.errors import BadInput
from perfbisect.models import hub
from tests.support import ggufs
from tests.support import llama_standin as llama
from tests.support.toy import finish, spawn

WEIGHTS = 1 << 30
# Longer than the first range.
LONG_HEADER = {"tokenizer.ggml.merges": ["x" * 1000] * 1500}


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as the repository owner/repo."""

    def do_HEAD(self):
        repo, _, name = self.path.partition("/resolve/main/")
        path = self.server.folder / name
        if repo != "/owner/repo" or not path.is_file():
            self.answer(
                404, 0, {"X-Error-Code": "EntryNotFound" if repo == "/owner/repo" else "RepoNotFound"}
            )
            return None
        size, asked = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"X-Repo-Commit": "1" * 40, "ETag": f'"{hashlib.sha256(name.encode()).hexdigest()}"'}
        is_partial = asked and self.server.ranges
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if is_partial else (0, size)
        self.answer(206 if is_partial else 200, end - start, headers)
        return path, start, end

    def do_GET(self):
        if self.path.startswith("/api/models/owner/repo/tree/main"):
            names = sorted(str(x.relative_to(self.server.folder)) for x in self.server.folder.rglob("*.gguf"))
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "1"} for name in names])
            self.answer(200, len(body), {})
            self.wfile.write(body.encode())
        elif found := self.do_HEAD():
            path, start, end = found
            self.server.tokens.add(self.headers["Authorization"])
            with path.open("rb") as file, suppress(ConnectionError):
                file.seek(start)
                while chunk := file.read(min(1 << 16, end - file.tell())):
                    self.server.sent += self.wfile.write(chunk)

    def answer(self, status, length, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.ranges, server.sent, server.tokens = tmp_path / "hub", True, 0, set()
        (server.folder / "Q4").mkdir(parents=True)
        ggufs.write(server.folder / "Q4/m-Q4_K_M.gguf", keys=LONG_HEADER, split_max_tensors=6)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield server
        server.shutdown()


def twin(spec):
    return finish(spawn("model", f"twin:{spec}", "--out", "twin.gguf", "--backend", "cpu"))


@pytest.mark.parametrize(("ranges", "most_sent"), [(True, 3 << 20), (False, WEIGHTS // 8)])
@pytest.mark.slow(keep=1)
def test_a_twin_takes_only_the_headers_and_later_needs_no_network(server, monkeypatch, ranges, most_sent):
    server.ranges = ranges
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    for part in server.folder.glob("Q4/*"):
        os.truncate(part, WEIGHTS)
    ran = twin("hf:owner/repo:q4_k_m")
    assert ran.status == 0, ran.err
    assert ggufs.tensors("twin.gguf") == ggufs.tensors(ggufs.write(Path("whole.gguf")))
    assert server.sent <= most_sent and server.tokens == {"Bearer hf_mine"}
    first = Path("twin.gguf").read_bytes()
    server.shutdown(), server.server_close()
    assert twin("hf:owner/repo:Q4_K_M").status == 0 and Path("twin.gguf").read_bytes() == first


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf:owner/repo/x.gguf", "has no file x.gguf"),
        ("hf:owner/other/m.gguf", "no repository owner/other"),
        ("hf:owner/other:Q8_0", "no repository owner/other"),
        ("hf:owner/repo/cut.gguf", "cut short"),
    ],
)
@pytest.mark.slow(keep=1)
def test_what_the_hub_lacks_is_named(server, spec, message):
    os.truncate(ggufs.write(server.folder / "cut.gguf"), 200)
    ran = twin(spec)
    assert ran.status == 2 and message in ran.err


@pytest.mark.slow
def test_a_download_is_planned_made_once_and_cleaned(server, repo, cli, cxx_and_make):
    good = llama.start(repo)
    repo.commit("Slower", llama.speed(1000, 50))
    words = good, "main", "--repo", repo.path, "--model", "hf:owner/repo", "--backend", "cpu", "--json"
    size = sum(part.stat().st_size for part in server.folder.glob("Q4/*"))
    planned = finish(spawn("plan", *words)).target["model"]
    assert (planned["name"], planned["size"], planned["download"]) == (
        "m-Q4_K_M-00001-of-00002.gguf",
        size,
        size,
    )
    assert not hub.downloads().exists()
    Path("config.toml").write_text('[cache]\nmax_size = "1MB"')
    assert finish(spawn(*words)).target["model"]["size"] == size
    assert finish(spawn("plan", *words)).target["model"]["download"] == 0
    assert cli("clean", "--model", "hf:owner/repo").status == 0
    assert all(path.stat().st_size < 10_000 for path in hub.downloads().rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("", "m-Q8_0.gguf"),
        (":iq2_m", "IQ2_M/m-IQ2_M-00001-of-00002.gguf"),
        (":F16", "m-BF16.gguf"),
        (":Q8", None),
    ],
)
def test_a_quant_is_chosen_as_llama_cpp_does(monkeypatch, tag, chosen):
    files = ["README.md", "mmproj-F16.gguf", "m-BF16.gguf", "IQ2_M/m-IQ2_M-00002-of-00002.gguf"]
    files += ["IQ2_M/m-IQ2_M-00001-of-00002.gguf", "m-Q8_0.gguf"]
    monkeypatch.setattr(hub, "_files", lambda _: files)
    if chosen:
        assert hub.find(f"hf:owner/repo{tag}").file == chosen
    else:
        with pytest.raises(BadInput, match=r"no Q8 model\. It has: m-BF16"):
            hub.find(f"hf:owner/repo{tag}")
