"""The jobs before the report, on a clock that only their own waiting moves."""

import pytest

from perfbisect.errors import PerfbisectError
from perfbisect.github import results
from tests.support.bot import CULPRIT


@pytest.fixture
def clock(bot, clock, monkeypatch):
    monkeypatch.setattr(results, "time", clock)
    return clock


def start(bot, targets="narrow,wide"):
    bot.configure(
        '[targets.third]\nruns_on = ["third"]\n[targets.sibling]\nruns_on = ["self-hosted", "wide"]'
    )
    bot.say(f"/perfbisect v1 v5 --target {targets}")
    for target in targets.split(","):
        bot.github.set_job(target, "queued", runner=None)


@pytest.mark.parametrize("targets", ["wide", "narrow,wide"])
def test_when_no_target_gets_a_runner_the_asker_is_told(bot, github, clock, targets):
    start(bot, targets)
    bot.step("update")
    _, reply = github.bodies()
    assert "@maintainer" in reply and "`wide`" in reply and "runs_on" in reply
    assert 60 < clock.now < 120


def test_each_result_is_posted_when_it_ends_and_an_offline_runner_is_waited_for_once(bot, github, clock):
    start(bot, "narrow,wide,third")
    github.set_job("narrow", "in_progress")
    github.set_job("wide", "in_progress")
    bot.step("update")
    waited = clock.now
    assert waited < 120 and "`third`" in github.bodies()[1] and "`wide`" not in github.bodies()[1]

    bot.finish("narrow")
    bot.step("update")
    assert "Culprit" in bot.answer and "| `wide` | running |" in bot.answer and len(github.bodies()) == 2

    bot.finish("wide")
    bot.step("update")
    assert f"| `wide` | `{bot.commits[CULPRIT][:9]}` |" in bot.answer
    assert "| `third` | waiting for a runner |" in bot.answer
    assert "@maintainer" in github.bodies()[2] and github.comments[1]["html_url"] in github.bodies()[2]
    assert clock.now == waited
    bot.say("/perfbisect cancel", GITHUB_RUN_ID="501")
    assert github.cancelled == [500]


def test_targets_that_take_turns_on_one_runner_raise_no_alarm(bot, github, clock):
    start(bot, "wide,sibling")
    github.set_job("wide", "in_progress")
    bot.step("update")
    assert clock.now == 0

    bot.finish("wide")
    clock.at(50, lambda: github.set_job("sibling", "in_progress"))
    bot.step("update")
    (answer,) = github.bodies()
    assert "Culprit" in answer and "| `sibling` | running |" in answer and clock.now < 70


def test_an_edit_that_lands_on_a_newer_one_is_made_good(bot, github, clock):
    start(bot, "narrow,wide,third")
    github.set_job("wide", "in_progress")
    github.set_job("third", "in_progress")
    bot.finish("narrow")

    def let_the_other_job_overtake(request):
        if request.method == "PATCH":
            github.before_request = lambda request: None
            bot.finish("wide")
            bot.step("update")

    github.before_request = let_the_other_job_overtake
    bot.step("update")
    shown = ["| `wide` | running |" in edit.body["body"] for edit in github.sent("PATCH")]
    assert sorted(shown) == [False, False, True] and "| `wide` | running |" not in bot.answer


def test_an_update_that_fails_says_so(bot, github, clock):
    start(bot)
    github.fail("GET", "/jobs", 502, times=99)
    with pytest.raises(PerfbisectError):
        bot.step("update")
    assert "502" in github.bodies()[1] and "/actions/runs/500" in github.bodies()[1]
