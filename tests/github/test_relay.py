import json
from contextlib import nullcontext

import pytest

from perfbisect.errors import PerfbisectError
from perfbisect.github import gate
from perfbisect.github.issues import marker

COMMAND = "/perfbisect v1 v5"
RELAY = {"PERFBISECT_RUNNERS": "org/runners", "PERFBISECT_DISPATCH_TOKEN": "personal-token"}
PRIVATE = {"GITHUB_REPOSITORY": "org/runners", "PERFBISECT_ISSUES_TOKEN": "issues-token"}


@pytest.fixture
def dispatch(bot, github):
    github.logins["issues-token"] = "bot-account"
    bot.configure('repository = "org/project"')
    bot.say(COMMAND, step="relay", **RELAY)
    ((repository, workflow, event),) = github.dispatches
    assert (repository, workflow, event["ref"]) == ("org/runners", "perfbisect.yml", "main")
    return event


def test_a_relayed_command_runs_in_the_private_repository_and_answers_in_the_public_one(
    bot, github, dispatch
):
    assert "v5" not in json.dumps(dispatch)
    outputs = bot.deliver(dispatch, **PRIVATE)
    assert bot.deliver(dispatch, GITHUB_RUN_ID="501", **PRIVATE) == {}
    bot.outputs = outputs
    bot.finish("wide")
    bot.step("report", **PRIVATE)
    answer, _ = github.bodies("bot-account")
    assert "Culprit" in answer
    assert {request.token for request in github.sent("GET", "org/runners/actions")} == {"workflow-token"}


def test_the_private_gate_believes_nothing_of_a_dispatch(bot, github, dispatch):
    github.permissions.clear()
    assert bot.deliver(dispatch, **PRIVATE) == {}
    github.comments[0]["body"] += " --fresh"
    assert bot.deliver(dispatch, **PRIVATE) == {}
    assert github.bodies("bot-account") == []
    github.permissions["maintainer"] = "write"
    assert bot.deliver(dispatch, **PRIVATE) == {}
    assert "was edited" in github.bodies("bot-account")[0]


def test_the_relay_passes_on_nothing_from_strangers_and_tells_of_a_failure(bot, github):
    bot.say(COMMAND, "visitor", step="relay", **RELAY)
    github.fail("POST", "/dispatches", 403)
    with pytest.raises(PerfbisectError, match="403"):
        bot.say(COMMAND, step="relay", **RELAY)
    assert github.dispatches == []
    assert "PERFBISECT_DISPATCH_TOKEN" in github.bodies()[0]


def test_a_broken_config_in_the_private_repository_is_answered_in_the_public_one(bot, github, dispatch):
    bot.configure('repository = "org/project"\n[project]')
    assert bot.deliver(dispatch, **PRIVATE) == {}
    assert "not valid TOML" in github.bodies("bot-account")[0]


@pytest.mark.parametrize(
    ("ends", "answers", "words"),
    [
        (True, True, None),
        (True, False, "without an answer"),
        (False, False, "10 minutes"),
    ],
)
def test_the_relay_tells_when_the_private_gate_does_not(
    bot, github, clock, monkeypatch, ends, answers, words
):
    monkeypatch.setattr(gate, "time", clock)
    github.dispatched_run = 900
    github.set_job("gate", "queued")
    if answers:
        clock.at(
            20, lambda: github.add_comment("bot-account", marker(f"answer {bot.event['comment']['id']}"))
        )
    if ends:
        clock.at(30, lambda: github.set_job("gate"))
    with pytest.raises(PerfbisectError, match=words) if words else nullcontext():
        bot.say(COMMAND, step="relay", **RELAY)
    if answers:
        assert github.bodies() == []
    else:
        (reply,) = github.bodies()
        assert words in reply and "PERFBISECT_ISSUES_TOKEN" in reply
    assert clock.now == (30 if ends else 600)
