import pytest
import tenacity

from perfbisect.builds import downloads
from tests.support import llama_standin as llama
from tests.support.published import Published
from tests.support.release_server import ReleaseServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(downloads, "BACKOFF", tenacity.wait_none())
    with ReleaseServer() as started:
        monkeypatch.setenv("GITHUB_API_URL", started.url)
        yield started


@pytest.fixture
def history(repo, server):
    return Published(repo, server, only_docs=[11])


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")


@pytest.fixture
def run(repo, cli, tmp_path):
    model = llama.model(tmp_path)
    return lambda *words: cli(*words, "--repo", repo.path, "--model", model, "--releases", "--json")
