import json

import pytest

from perfbisect.errors import PerfbisectError
from perfbisect.github import gate
from perfbisect.github.issues import marker
from tests.support.act import ROOT
from tests.support.bot import CONFIG

COMMAND = "/perfbisect v1 v5"


def test_a_maintainers_command_becomes_a_plan_and_a_matrix(bot, github):
    outputs = bot.say("/perfbisect V1..v5 --target WIDE --target narrow,wide --budget 90m -- --size 3")
    shared = {"false_blame": 0.005, "timeout_minutes": 120}
    assert json.loads(outputs["matrix"])["include"] == [
        {"target": "wide", "runs_on": ["self-hosted", "wide"], **shared},
        {"target": "narrow", "runs_on": ["self-hosted", "narrow"], **shared},
    ]
    assert bot.plan.argv(["wide"]) == [
        "run",
        bot.commits[0],
        bot.commits[4],
        "--target=wide",
        "--",
        "--size",
        "3",
    ]
    assert github.reactions == [(bot.event["comment"]["id"], "eyes")]
    assert "`v1`" in bot.answer and "4 commits" in bot.answer
    assert "/org/project/actions/runs/500)" in bot.answer


def test_without_a_target_all_that_have_a_runner_run(bot):
    bot.say(f"{COMMAND} --model small")
    assert (bot.plan.targets, bot.plan.options) == (["narrow", "wide"], {"--model": "Small"})


@pytest.mark.parametrize(
    ("typed", "meant"), [("Twin:small", "twin:Small"), ("generated:MoE-Q4_K", "generated:moe-q4_k_m")]
)
def test_a_comment_may_ask_for_random_weights(bot, typed, meant):
    bot.say(f"{COMMAND} --model {typed} --layers 2 --sweep")
    assert bot.plan.argv([])[3:] == [f"--model={meant}", "--layers=2", "--sweep"]


@pytest.mark.parametrize("body", [COMMAND, "/perfbisect cancel", "/perfbisect help"])
@pytest.mark.parametrize("permission", ["read", "none"])
def test_others_get_a_reaction_and_nothing_else(bot, github, permission, body):
    github.permissions["visitor"] = permission
    assert bot.say(body, "visitor") == {}
    assert [reaction for _, reaction in github.reactions] == ["-1"]
    assert github.bodies() == github.cancelled == []


@pytest.mark.parametrize("status", [403, 500, None])
def test_any_error_in_the_permission_check_refuses(bot, github, status):
    github.fail("GET", "/permission", status, times=99)
    with pytest.raises(PerfbisectError, match="permission"):
        bot.say(COMMAND)
    (reply,) = github.bodies()
    assert "permission" in reply and "plan=" not in (bot.folder / "output").read_text()


def test_bots_edits_and_quotes_start_nothing(bot, github):
    github.permissions["helpful[bot]"] = "admin"
    assert bot.say(COMMAND, "helpful[bot]") == {}
    assert bot.say(f"> {COMMAND}") == {}
    assert bot.deliver(github.event(github.add_comment("maintainer", COMMAND), "edited")) == {}
    assert github.requests == []


def test_a_rerun_goes_on_and_a_redelivery_is_dropped(bot, github):
    first = bot.say(COMMAND)
    assert bot.deliver(bot.event) == first
    assert bot.deliver(bot.event, GITHUB_RUN_ID="501") == {}
    assert len(github.bodies()) == 1


def test_a_pasted_marker_neither_captures_nor_blocks_the_answer(bot, github):
    command = github.add_comment("maintainer", COMMAND)
    text = marker(f"answer {command['id']}") + "\n<!-- working in org/project 9 -->"
    pasted = github.add_comment("visitor", text)
    assert bot.deliver(github.event(command))
    assert pasted["body"] == text
    bot.say("/perfbisect cancel", GITHUB_RUN_ID="501")
    assert github.cancelled == [500]


def test_a_stored_write_that_failed_makes_no_second_answer(bot, github):
    github.fail("POST", "/comments$", 502, times=9, stored=True)
    github.fail("POST", "/reactions", 500, times=9)
    assert bot.say(COMMAND)
    assert len(github.bodies()) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v1 v5 --target wdie", "wide?"),
        ("v1 v5 --target laptop", "narrow, wide"),
        ("v1 v5 --model hf:owner/repo/x.gguf", "no model"),
        ("v1 v5 --model twin:hf:owner/repo", "no model"),
        ("v1 v5 --model twin:/models/x.gguf", "no model"),
        ("v1 v5 --model generated:../x", "no generated shape"),
        ("v1 v5 --request x", "names none"),
        ("v1 v5 --metric speed", "no metric"),
        ("v1 v5 --budget 3d", "max_budget"),
        ("v1 v5 -- --other 1", "may not pass"),
        ("v1 v9", "v9"),
        ("compare v5 main", "two different ones"),
        ("v5 v1", "older version first"),
        ("v1 @someone", "`'@someone'`"),
    ],
)
def test_a_typo_gets_its_cause_and_the_right_form(bot, line, message):
    assert bot.say(f"/perfbisect {line}") == {}
    assert message in bot.answer and "/perfbisect GOOD BAD" in bot.answer


def test_a_broken_config_and_a_long_range_are_answered(bot):
    bot.configure("max_comits = 3")
    assert bot.say(COMMAND) == {}
    assert "'max_commits'" in bot.answer
    bot.configure("max_commits = 3")
    assert bot.say(COMMAND) == {}
    assert "4 commits" in bot.answer


def test_help_lists_the_names(bot):
    assert bot.say("/perfbisect help") == {}
    assert "`narrow`, `wide`\n" in bot.answer and "`Small`" in bot.answer


def test_cancel_ends_the_earlier_working_runs_of_this_issue_only(bot, github):
    for run, issue in [(501, 1), (502, 1), (503, 2)]:
        bot.say(COMMAND, issue=issue, GITHUB_RUN_ID=str(run))
    github.finished_runs.add(502)
    cancel = github.event(github.add_comment("maintainer", "/perfbisect cancel"))
    bot.say(COMMAND, GITHUB_RUN_ID="504")
    bot.deliver(cancel)
    assert github.cancelled == [501]
    assert "1 run." in bot.answer


def test_a_refused_cancel_is_not_called_a_success(bot, github):
    bot.say(COMMAND)
    github.fail("POST", "/cancel", 403)
    bot.say("/perfbisect cancel", GITHUB_RUN_ID="501")
    assert "did nothing" in bot.answer and "403" in bot.answer


@pytest.fixture
def side(bot):
    """A commit that is on the branch `side` alone."""
    bot.repo.git("checkout", "-q", "-b", "side")
    commit = bot.repo.commit("Unreviewed")
    bot.repo.git("checkout", "-q", "main")
    return commit


def test_only_allowed_branches_are_built(bot, side):
    bot.repo.git("tag", "main", side)
    for line in (f"v1 {side}", "compare side v1"):
        assert bot.say(f"/perfbisect {line}") == {}
        assert side[:9] in bot.answer and "github.branches" in bot.answer
    bot.configure('branches = ["main"]')
    assert bot.say("/perfbisect v1 side") == {}
    bot.configure('branches = ["main", "side"]')
    assert bot.say("/perfbisect v1 side")


def test_a_pull_requests_head_needs_the_setting_its_own_page_and_the_full_hash(bot, github, side):
    github.pull_heads[2] = side
    assert bot.say(f"/perfbisect compare v5 {side}", issue=2) == {}
    bot.configure("pull_requests = true")
    assert bot.say(f"/perfbisect compare v5 {side}", issue=1) == {}
    assert bot.say(f"/perfbisect compare v5 {side[:12]}", issue=2) == {}
    assert bot.say(f"/perfbisect compare v5 {side}", issue=2)
    assert bot.plan.pull_head == side


def test_the_shipped_config_allows_a_default_branch_of_any_name(bot):
    shipped = (ROOT / "config.toml").read_text()
    (bot.repo.path / "config.toml").write_text(
        CONFIG.partition("[github]")[0] + shipped[shipped.index("[github]") :]
    )
    assert bot.say(COMMAND)


def test_a_bug_gets_a_reply_that_does_not_quote_it(bot, github, monkeypatch):
    monkeypatch.setattr(gate, "make_job_plan", lambda *_: {}["private detail"])
    with pytest.raises(KeyError):
        bot.say(COMMAND)
    (reply,) = github.bodies()
    assert "/runs/500" in reply and "private detail" not in reply
    assert (bot.folder / "output").read_text() == "replied=true\n"


@pytest.mark.parametrize("pattern", [".*", "[0-9]"])
def test_no_secret_of_a_comment_is_repeated(bot, github, pattern):
    (bot.repo.path / "config.toml").write_text(
        CONFIG.replace("\"--size\" = '.*'", f"--api-key = '{pattern}'")
    )
    if bot.say(f"{COMMAND} --target wide -- --api-key opensesame"):
        assert bot.plan.args == ["--api-key", "opensesame"]
        bot.finish("wide")
        bot.step("report")
    assert "--api-key" in bot.answer
    assert "opensesame" not in json.dumps([request.body for request in github.requests])


def test_no_secret_of_a_broken_config_is_repeated(bot):
    bot.configure('[targets.other]\nenv = "HF_TOKEN=opensesame"')
    bot.say(COMMAND)
    assert "targets.other.env" in bot.answer and "opensesame" not in bot.answer
