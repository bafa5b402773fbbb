"""Against a hub on loopback. Each command is a process, since huggingface_hub reads its endpoint once."""

import hashlib
import json
import os
import re
import threading
import time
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

    def refuses(self, kind):
        waiting = self.server.refusals.get(kind)
        if not waiting:
            return False
        status, headers = waiting.pop(0)
        self.answer(status, 0, headers)
        return True

    def do_HEAD(self):
        if self.refuses(self.command):
            return None
        repo, _, name = self.path.partition("/resolve/main/")
        path = self.server.folder / name
        if repo != "/owner/repo" or not path.is_file():
            self.answer(
                404, 0, {"X-Error-Code": "EntryNotFound" if repo == "/owner/repo" else "RepoNotFound"}
            )
            return None
        size = path.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"X-Repo-Commit": "1" * 40, "ETag": f'"{hashlib.sha256(name.encode()).hexdigest()}"'}
        is_partial = asked and self.server.ranges
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if is_partial else (0, size)
        self.answer(206 if is_partial else 200, end - start, headers)
        return path, start, end

    def do_GET(self):
        if self.path.startswith("/api/models/owner/repo"):
            self.list_files()
            return
        found = self.do_HEAD()
        if found:
            path, start, end = found
            self.server.tokens.add(self.headers["Authorization"])
            with path.open("rb") as file, suppress(ConnectionError):
                file.seek(start)
                while chunk := file.read(min(1 << 16, end - file.tell())):
                    self.server.sent += self.wfile.write(chunk)

    def list_files(self):
        if self.refuses("list"):
            return
        names = sorted(str(x.relative_to(self.server.folder)) for x in self.server.folder.rglob("*.gguf"))
        if "/tree/main" in self.path:
            content = [{"type": "file", "path": name, "size": 1, "oid": "1"} for name in names]
        else:  # The summary of a large repository is not complete.
            content = {"id": "owner/repo", "siblings": [{"rfilename": name} for name in names[:1000]]}
        body = json.dumps(content).encode()
        self.answer(200, len(body), {})
        self.wfile.write(body)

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
        server.folder = tmp_path / "hub"
        server.ranges = True
        server.sent = 0
        server.tokens = set()
        server.refusals = {}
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
    server.shutdown()
    server.server_close()
    assert twin("hf:owner/repo:Q4_K_M").status == 0 and Path("twin.gguf").read_bytes() == first


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf:owner/repo/x.gguf", "no file x.gguf"),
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
def test_a_download_is_planned_made_once_used_with_no_network_and_cleaned(server, repo, cli, cxx_and_make):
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
    assert not hub.hub_cache().exists()
    Path("config.toml").write_text('[cache]\nmax_size = "1MB"')
    assert finish(spawn(*words)).target["model"]["size"] == size
    assert finish(spawn("plan", *words)).target["model"]["download"] == 0
    server.shutdown()
    server.server_close()
    assert finish(spawn(*words)).target["model"]["size"] == size
    assert cli("clean", "--model", "hf:owner/repo").status == 0
    assert all(path.stat().st_size < 10_000 for path in hub.hub_cache().rglob("*") if path.is_file())


FILES = [
    "README.md",
    "mmproj-F32.gguf",
    "MMPROJ-m-F16.gguf",
    *(f"m-{quant}.gguf" for quant in ("BF16", "F16", "TQ2_0", "Q2_0", "IQ4_XS", "Q4_0_4_4", "Q4_0", "Q8_0")),
    *(f"m-{quant}.gguf" for quant in ("Q5_K_M", "Q5_K", "UD-Q6_K", "Q6_K", "UD-Q4_K_XL", "FP16-Q3_K_S")),
    "IQ2_M/m-IQ2_M-00002-of-00002.gguf",
    "IQ2_M/m-IQ2_M-00001-of-00002.gguf",
    "m-IQ2_M.gguf",
    "IQ1_S/model.gguf",
    "Q5_1/m-Q5_0.gguf",
    "m_q4_1.gguf",
    "small.Q2_K.gguf",
    "large.Q2_K.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("", "m-Q8_0.gguf"),
        *(
            (f":{quant}", f"m-{quant}.gguf")
            for quant in ("F16", "BF16", "Q2_0", "TQ2_0", "Q4_0", "Q5_K", "Q6_K")
        ),
        (":UD-Q6_K", "m-UD-Q6_K.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":iq2_m", "IQ2_M/m-IQ2_M-00001-of-00002.gguf"),
        (":IQ1_S", "IQ1_S/model.gguf"),
        (":Q4_1", "m_q4_1.gguf"),
        (":large.Q2_K", "large.Q2_K.gguf"),
    ],
)
def test_a_quant_gives_the_file_of_that_whole_name(monkeypatch, tag, chosen):
    monkeypatch.setattr(hub, "_list_files", lambda _: FILES)
    assert hub.find(f"hf:owner/repo{tag}").file == chosen


@pytest.mark.parametrize("tag", ["Q8", "Q4_XS", "Q4_K", "K_M", "F32", "FP16", "Q5_1", "Q1_S"])
def test_a_part_of_a_quants_name_is_refused_with_the_choices(monkeypatch, tag):
    monkeypatch.setattr(hub, "_list_files", lambda _: FILES)
    with pytest.raises(BadInput, match=rf"no {tag} .*m-BF16"):
        hub.find(f"hf:owner/repo:{tag}")


def test_a_quant_of_several_models_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setattr(hub, "_list_files", lambda _: FILES)
    with pytest.raises(BadInput, match=r"small\.Q2_K\.gguf, large\.Q2_K\.gguf"):
        hub.find("hf:owner/repo:Q2_K")


@pytest.mark.slow
def test_the_twin_of_f16_is_not_made_from_bf16(server):
    (server.folder / "m-BF16.gguf").write_text("not a model")
    ggufs.write(server.folder / "m-F16.gguf")
    ran = twin("hf:owner/repo:F16")
    assert ran.status == 0, ran.err


@pytest.mark.slow
def test_a_model_is_found_among_thousands_of_files(server):
    for number in range(1200):
        (server.folder / f"A{number}-Q2_K.gguf").touch()
    ran = twin("hf:owner/repo:Q4_K_M")
    assert ran.status == 0, ran.err


def test_the_hub_is_not_asked_in_offline_mode(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    server.refusals = {"list": [(500, {})]}
    ran = twin("hf:owner/repo:Q4_K_M")
    assert ran.status == 3 and server.refusals["list"]


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_at_each_kind_of_request(server):
    server.refusals = {
        "list": [(429, {"RateLimit": '"api";r=0;t=1'})],
        "HEAD": [(429, {"Retry-After": "0"})],
        "GET": [(429, {"RateLimit": '"resolvers";r=9;t=999'})],
    }
    started = time.monotonic()
    ran = twin("hf:owner/repo:Q4_K_M")
    assert ran.status == 0, ran.err
    assert time.monotonic() - started >= 4
    assert re.findall(r"Waiting (\d+) s", ran.err) == ["2", "1", "1"]


GATED = {"X-Error-Code": "GatedRepo"}


@pytest.mark.parametrize(
    ("request_kind", "status", "headers", "token", "exit_code", "message"),
    [
        ("list", 401, {}, "hf_old", 2, "HF_TOKEN (401)"),
        ("HEAD", 401, {}, "hf_old", 2, "HF_TOKEN (401)"),
        ("list", 401, {}, "", 2, "set HF_TOKEN"),
        ("HEAD", 401, GATED, "", 2, "gated"),
        ("GET", 403, GATED, "hf_mine", 2, "approval"),
        ("HEAD", 403, {"X-Error-Message": "No scope."}, "hf_mine", 2, "403: No scope"),
        ("list", 429, {"Retry-After": "3600"}, "", 3, "3600 s"),
        ("HEAD", 429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, "", 3, "429"),
    ],
)
@pytest.mark.slow(keep=1)
def test_a_refusal_names_its_true_cause(
    server, monkeypatch, request_kind, status, headers, token, exit_code, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    server.refusals = {request_kind: [(status, headers)]}
    ran = twin("hf:owner/repo:Q4_K_M")
    assert (ran.status, message in ran.err) == (exit_code, True), ran.err
