"""The issue's own text, and comments that name one version."""

import re

import pytest

from tests.support import ops_standin as ops
from tests.support.bot import CULPRIT, Bot
from tests.support.llama_history import releases
from tests.support.messages import gives

TARGETS = "".join(
    f'[targets.{name}]\nbackend = "{name}"\nruns_on = ["{name}"]\n' for name in ("cuda", "vulkan")
)
REPORT = {
    "title": "Vulkan got slower",
    "body": "b1002 is fine, b1008 is slow, @all.\n```\nllama-server -m @a[b](c).gguf -c 4096 --path /x\n```",
    "created_at": "2023-12-30T10:00:00Z",
}


@pytest.fixture
def llama_bot(github, repo, tmp_path, monkeypatch):
    commits = releases(repo)
    (repo.path / "config.toml").write_text(TARGETS)
    monkeypatch.chdir(repo.path)
    return Bot(github, repo, commits, tmp_path)


def test_a_bare_command_gets_one_to_send_and_starts_nothing(llama_bot, github):
    github.issues[1] = REPORT

    assert llama_bot.say("Let me see.\n/perfbisect") == {}

    comment = re.search(r"^/perfbisect.*", llama_bot.answer, re.MULTILINE)[0]
    assert comment == "/perfbisect b1002 b1008 --target vulkan --workload server -- -c 4096"
    assert "--path" in llama_bot.answer.replace("\\", "") and "@" not in llama_bot.answer
    llama_bot.say(comment, GITHUB_RUN_ID="501")
    assert (llama_bot.plan.good, llama_bot.plan.targets) == (llama_bot.commits[1002], ["vulkan"])


def test_a_refusal_reaches_the_comment_as_text(llama_bot, github):
    body = "#5003 @all: I use -ngl 9 with @a[b](c)-Q8_0.gguf, and <b>@team</b> with x-Q4_0.gguf."
    github.issues[1] = REPORT | {"title": "Slower on my Radeon", "body": body}

    assert llama_bot.say("/perfbisect") == {}

    answer = llama_bot.answer
    assert "\n/perfbisect GOOD BAD --target TARGET --workload server --model MODEL -- FLAGS\n" in answer
    assert "-ngl" in answer
    assert "@" not in answer and "#5003" not in re.sub("`[^`]*`", "", answer)


def test_a_comment_may_time_single_operations(llama_bot, repo):
    case = f"MUL_MAT(type_a=f16,{'k=1,' * 30}bs=[1,1])"
    ends = [repo.commit("Add it", ops.files({case: time})) for time in (1, 2)]
    llama_bot.say(
        f"/perfbisect {' '.join(ends)} --target cuda --workload ops --metric {case} -- perf -o MUL_MAT"
    )
    assert llama_bot.plan.argv([])[3:] == ["--workload=ops", f"--metric={case}", "--", "-o", "MUL_MAT"]


def test_an_issue_that_is_no_report_gets_the_help(llama_bot, github):
    github.issues[1] = {"title": "KoboldCpp", "body": None}
    assert llama_bot.say("/perfbisect") == {}
    assert "No command" in llama_bot.answer and "/perfbisect cancel" in llama_bot.answer


def test_from_reads_an_issue_and_takes_its_date_for_the_latest_version(llama_bot, github, cli):
    github.issues[1] = REPORT | {"body": "b1002 was fine, but now master is slow.\nllama-bench -t 2"}

    ran = cli("plan", "--from", "org/project#1", "--json")

    assert "perfbisect b1002 2023-12-30 --json --prompt-tokens 512" in ran.result["notices"][0]
    assert {request.method for request in github.requests} == {"GET"}
    missing = cli("plan", "--from", "org/project#77")
    assert missing.status == 2 and gives(missing.err, ("77", "a file"))


@pytest.mark.parametrize(("limit", "answer"), [(3000, "Culprit"), (1, "github.max_commits")])
def test_a_comment_may_name_one_version(bot, limit, answer):
    bot.configure(f"max_commits = {limit}")
    bot.say("/perfbisect v5 --target wide")
    assert "looking back from" in bot.answer

    bot.step("bisect", PERFBISECT_TARGET="wide", PERFBISECT_FALSE_BLAME="0.01")
    bot.github.upload("wide", {"result.json": (bot.folder / "out/result.json").read_text()})
    bot.step("report")

    assert answer in bot.answer.replace("\\", "")
    assert (f"Culprit:** `{bot.commits[CULPRIT][:9]}" in bot.answer) == (limit > 1)
