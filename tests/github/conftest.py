import os
import shutil

import pytest
from tenacity import wait_none

from perfbisect.github import api
from tests.support.bot import Bot, plant_slowdown
from tests.support.fake_github import running_github
from tests.support.repos import Repo


@pytest.fixture
def github(monkeypatch):
    """A server on loopback, and a client that waits only when the server asks it to."""
    monkeypatch.setattr(api, "BACKOFF", wait_none())
    monkeypatch.setattr(api, "SECONDS_BETWEEN_WRITES", None)
    with running_github() as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GITHUB_TOKEN", "workflow-token")
        yield server


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        repo = Repo(tmp_path_factory.mktemp("planted"))
        return repo.path, plant_slowdown(repo)


@pytest.fixture
def bot(github, planted, repo, tmp_path, monkeypatch):
    template, commits = planted
    shutil.copytree(template, repo.path, dirs_exist_ok=True)
    monkeypatch.chdir(repo.path)
    return Bot(github, repo, commits, tmp_path)
