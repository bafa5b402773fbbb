"""What `plan` says of builds, time and memory."""

from pathlib import Path

import pytest

from perfbisect.commands import preflight
from perfbisect.models.choice import TargetMemory
from perfbisect.system import host
from tests.support import ggufs
from tests.support import llama_standin as llama


def test_stored_builds_that_the_search_will_not_come_by_save_nothing(toy, cli):
    commits = toy.history(100, 100, 100, *[50] * 14)
    assert cli("compare", commits[1], commits[2]).status == 0
    assert cli("compare", commits[14], commits[15]).status == 0
    assert cli("plan", *toy.ends, "--json").result["forecast"]["builds"] >= 5


@pytest.fixture
def notices(repo, cli):
    """Gives the notices of a plan for a model of 20 layers and 36 kB."""
    ends = llama.start(repo), repo.commit("Later")
    ggufs.write(Path("m.gguf"), layers=[ggufs.DENSE] * 20)
    given = *ends, "--repo", repo.path, "--model", "m.gguf", "--json"
    return lambda *more: " ".join(cli("plan", *given, *more).result["notices"])


def test_a_model_that_exceeds_the_memory_is_told_how_to_fit(notices, monkeypatch):
    assert "--layers" not in notices()
    monkeypatch.setattr(host, "memory", lambda: 20_000)
    assert "twin:" in notices() and "--layers 7" in notices()


def test_only_what_is_offloaded_has_to_fit_the_gpus(notices, monkeypatch):
    Path("config.toml").write_text('[targets.local]\nbackend = "cuda"\nwrapper = ["env"]\n')
    monkeypatch.setattr(preflight, "room_on", lambda _: TargetMemory(True, host=30_000, gpus=20_000))
    assert "20 kB" in notices()
    assert "--layers" not in notices("--", "-ngl", "8")
    assert "30 kB" in notices("--", "-ngl", "1")
