import pytest
from tenacity import wait_none

from perfbisect.github import api
from tests.support.fake_github import running_github


@pytest.fixture
def github(monkeypatch):
    """A server on loopback, and a client that waits only when the server asks it to."""
    monkeypatch.setattr(api, "BACKOFF", wait_none())
    monkeypatch.setattr(api, "SECONDS_BETWEEN_WRITES", None)
    with running_github() as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GITHUB_TOKEN", "workflow-token")
        yield server


@pytest.fixture
def bot(github, repo, tmp_path, monkeypatch):
    from tests.support.bot import Bot

    monkeypatch.chdir(repo.path)
    return Bot(github, repo, tmp_path)
