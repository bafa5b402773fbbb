"""A run that waits for another keeps its budget, and says where that went."""

import pytest

from perfbisect.system.locks import MachineLock
from tests.support import llama_standin as llama

WAITED = "of it on waiting for another perfbisect run"


@pytest.fixture(autouse=True)
def another_run_measures():
    with MachineLock(lambda _: None).hold(measuring=True):
        yield


def test_a_wait_is_named_and_is_not_building(toy, cli):
    toy.history("100.00", "50.00")

    ran = cli(*toy.ends, "--budget", "4s", "--json")

    assert ran.status == 4 and WAITED in ran.target["stopped"]
    assert ran.target["seconds"] == {}


@pytest.mark.usefixtures("cxx_and_make", "small_shapes")
def test_the_wait_to_write_a_model_ends_with_the_budget(repo, cli):
    good = repo.commit("Start", llama.files())
    repo.commit("Change", llama.speed(1000, 50))

    ran = cli(good, "main", "--repo", repo.path, "--budget", "1s")

    assert ran.status == 3 and "The model could not be written in time. The time budget is spent" in ran.err
