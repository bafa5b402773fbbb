"""A server's own timers decide nothing. The stand-ins really take the time that their work is worth."""

import pytest

from tests.support import llama_standin as llama
from tests.support import server_standin
from tests.support.kobold_standin import BATCHING, kobold_files, script
from tests.support.serving import llama_server

EARLY_LLAMA_TIMER = ('os.environ.get("FAULT", "")', '"early timer"')
EARLY_KOBOLD_TIMER = ("TIMED_SHARE = 1", "TIMED_SHARE = 0.03")
# A moved timer would change a speed by half or more, and a busy machine does so by far less than this.
WIDE = "[search]\nmin_effect = 0.2\n"


@pytest.fixture
def run(repo, cli, tmp_path, cxx_and_make):
    model = llama.model(tmp_path)
    (tmp_path / "config.toml").write_text(WIDE)
    return lambda *words: cli(*words, "--repo", repo.path, "--model", model, "--json")


def kobold(*edits, options=""):
    return kobold_files() | {"koboldcpp.py": script(options, *edits)}


def changes(ran):
    return {change["metric"]: change["change"] for change in ran.target["metrics"]}


@pytest.mark.slow
def test_the_fix_of_llama_servers_timer_is_no_step(repo, run):
    early = repo.commit("Stop the prompt's timer early", llama_server(server_standin, EARLY_LLAMA_TIMER))
    fixed = repo.commit("Fix the timer", llama_server(server_standin))

    ran = run(early, fixed, "--workload", "server")

    assert (ran.status, ran.target["verdict"]) == (1, "not_reproduced")
    assert changes(ran) == pytest.approx({"pp128": 0, "tg32": 0}, abs=0.2)


@pytest.mark.slow
def test_a_slower_prompt_behind_an_early_timer_is_blamed_on_its_commit(repo, run):
    good = repo.commit("Start", kobold())
    repo.commit("Stop the prompt's timer early", kobold(EARLY_KOBOLD_TIMER))
    slower = ("PROMPT_SECONDS = 0.0005", "PROMPT_SECONDS = 0.001")
    culprit = repo.commit("Read prompts slowly", kobold(EARLY_KOBOLD_TIMER, slower))

    ran = run(good, "main")

    [finding] = ran.target["findings"]
    assert (finding["commits"], finding["metric"]) == ([culprit], "pp128")
    assert finding["change"] == pytest.approx(-0.5, abs=0.1)
    assert "benchmark itself (`koboldcpp.py`)" in finding["notes"][0]
    assert changes(ran)["tg32"] == pytest.approx(0, abs=0.2)


def test_the_time_that_koboldcpp_stays_busy_after_an_answer_is_in_no_speed(repo, run):
    ends = repo.commit("Start", kobold()), repo.commit("Linger", kobold(("LINGERS = 0", "LINGERS = 0.1")))

    ran = run("compare", *ends, "--gen-tokens", "0")

    assert changes(ran) == pytest.approx({"pp128": 0}, abs=0.2)


def test_concurrent_requests_are_counted_from_lines_that_have_no_end(repo, run):
    slower = kobold(options=BATCHING) | {"adapter.c": kobold_files(200)["adapter.c"]}
    ends = repo.commit("Start", kobold(options=BATCHING)), repo.commit("Slow down", slower)

    ran = run("compare", *ends, "--concurrency", "3", "--prompt-tokens", "0", "--gen-tokens", "64")

    assert changes(ran) == pytest.approx({"tg64 x3": -0.5}, abs=0.1)


def test_koboldcpps_limits_on_concurrent_requests_are_told_before_any_build(repo, run, cli, tmp_path):
    files = kobold(options=f"{BATCHING}\nnumThreads = 24")
    ends = repo.commit("Start", files), repo.commit("Later", {"adapter.c": ""})

    too_many = run("plan", *ends, "--concurrency", "33")
    queued = run("plan", *ends, "--concurrency", "32")
    slots = cli("plan", *ends, "--repo", repo.path, "--", "--parallelrequests", "33")

    assert too_many.status == 2 and "at most 32" in too_many.err
    assert queued.status == 0 and "24 threads" in queued.out
    assert slots.status == 2 and "--parallelrequests 33" in slots.err
