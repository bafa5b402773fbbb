import os
import shutil

import pytest
from tenacity import wait_none

from perfbisect import github_client
from perfbisect.system.secrets import forget_secrets
from tests.support.act import Act
from tests.support.bot import Bot, plant_slowdown
from tests.support.fake_github import running_github
from tests.support.repos import Repo


@pytest.fixture
def github(monkeypatch):
    """A server on loopback, and a client that waits only when the server asks it to."""
    monkeypatch.setattr(github_client, "BACKOFF", wait_none())
    monkeypatch.setattr(github_client, "SECONDS_BETWEEN_WRITES", None)
    forget_secrets()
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


@pytest.fixture
def act(tool, github, tmp_path):
    return Act(tool("act"), github, tmp_path)


class Clock:
    """In place of the time module. Only sleeping moves it."""

    def __init__(self):
        self.now = 0.0
        self._due = []

    def at(self, when, action):
        self._due.append((when, action))

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        while self._due and self._due[0][0] <= self.now:
            self._due.pop(0)[1]()


@pytest.fixture
def clock():
    return Clock()
