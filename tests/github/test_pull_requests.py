import base64
import json
import re

import pytest

from tests.support.bot import WORK
from tests.support.messages import gives


@pytest.fixture
def pull(bot, github, tmp_path):
    """Two commits: the first adds code that leaves a trace, and the second removes it."""
    bot.repo.git("checkout", "-q", "-b", "side")
    slower = WORK.format(version=9, passes=4)
    first = bot.repo.commit("Tidy @up", {"work.sh": f"{slower}touch {tmp_path}/ran\n"})
    head = bot.repo.commit("Slower", {"work.sh": slower})
    bot.repo.git("checkout", "-q", "main")
    bot.configure("pull_requests = true")
    github.pull_heads[2] = head
    github.pull_bases[2] = bot.commits[-1]
    return first, head


def run_target(bot):
    return bot.step("bisect", PERFBISECT_TARGET="wide", PERFBISECT_FALSE_BLAME="0.01")


def offered(bot):
    return re.search("^/perfbisect .*", bot.answer, re.MULTILINE)[0]


def test_commits_that_files_changed_hides_run_only_once_shown_and_accepted(bot, pull, tmp_path):
    first, head = pull
    assert bot.say(f"/perfbisect v5 {head} --target wide --fresh -- --size 3", issue=2) == {}
    assert f"/org/project/commit/{first}) `Tidy @up`" in bot.answer and f"/commit/{head})" in bot.answer

    assert bot.say(offered(bot), issue=2)
    assert (bot.plan.targets, bot.plan.options, bot.plan.args) == (["wide"], {"--fresh": ""}, ["--size", "3"])
    assert run_target(bot) == 0
    assert (tmp_path / "ran").exists()


def test_an_acceptance_does_not_cover_a_later_push(bot, github, pull):
    bot.say(f"/perfbisect v5 {pull[1]}", issue=2)
    accepting = offered(bot)
    github.pull_heads[2] = bot.repo.git("commit-tree", "-p", pull[1], "-m", "More", "main^{tree}")
    assert bot.say(accepting.replace(pull[1], github.pull_heads[2]), issue=2) == {}
    assert "3 commits" in bot.answer and offered(bot).split()[-1] != accepting.split()[-1]


def test_the_runner_builds_nothing_that_the_plan_does_not_accept(bot, pull, tmp_path):
    bot.say(f"/perfbisect v5 {pull[1]}", issue=2)
    bot.say(offered(bot), issue=2)
    plan = json.loads(base64.b64decode(bot.outputs["plan"]))
    plan["accepted"] = []
    bot.outputs["plan"] = base64.b64encode(json.dumps(plan).encode()).decode()
    assert run_target(bot) == 2
    assert not (tmp_path / "ran").exists()


def test_the_head_alone_needs_no_acceptance(bot, github, pull, tmp_path):
    assert bot.say(f"/perfbisect compare v5 {pull[1]} --target wide", issue=2)
    assert run_target(bot) == 0
    assert not (tmp_path / "ran").exists()
    github.pull_heads[2] = pull[0]
    assert bot.say(f"/perfbisect v1 {pull[0]}", issue=2)


def test_a_head_on_top_of_another_branch_needs_it_even_to_compare(bot, github, pull):
    github.pull_bases[2] = pull[0]
    assert bot.say(f"/perfbisect compare v5 {pull[1]}", issue=2) == {}
    assert bot.say(offered(bot), issue=2)
    assert bot.plan.verb == "compare"


def test_check_measures_a_head_that_was_standing_against_its_merge_base(bot, github, pull, tmp_path):
    bot.repo.commit("Main moves on", {"work.sh": WORK.format(version=10, passes=9)})
    github.pushed_at = "2026-01-01T11:00:00Z"
    assert bot.say("/perfbisect check --target wide", issue=2)
    assert (bot.plan.good, bot.plan.bad) == (bot.commits[-1], pull[1])
    assert run_target(bot) == 0 and not (tmp_path / "ran").exists()
    github.upload("wide", {"result.json": (tmp_path / "out/result.json").read_text()})
    bot.step("report")
    assert "**Slower:**" in bot.answer and "| Speedup |" in bot.answer
    assert "`wide`: slower" in github.bodies()[-1]


@pytest.mark.parametrize("pushed_at", [None, "2026-01-01T11:58:00Z", "2026-01-01T12:00:05Z"])
def test_check_asks_for_the_hash_if_the_head_may_have_moved(bot, github, pull, pushed_at):
    github.pushed_at = pushed_at
    assert bot.say("/perfbisect check --sweep", issue=2) == {}
    assert offered(bot) == f"/perfbisect check {pull[1]} --sweep"
    assert bot.say(f"/perfbisect check {pull[0]}", issue=2) == {}
    assert bot.say(offered(bot), issue=2) and bot.plan.bad == pull[1]


def test_check_keeps_the_other_rules(bot, github, pull):
    assert bot.say("/perfbisect check") == {} and gives(bot.answer, ("pull requests", "two versions"))
    github.pull_bases[2] = pull[0]
    assert bot.say(f"/perfbisect check {pull[1]}", issue=2) == {} and "--accept" in offered(bot)
    assert bot.say(offered(bot), issue=2)
    bot.configure("")
    assert bot.say(f"/perfbisect check {pull[1]}", issue=2) == {} and "github.pull_requests" in bot.answer


def test_a_pull_request_that_crashes_at_times_is_undecided(bot, github, tmp_path):
    bot.repo.git("checkout", "-q", "-b", "side")
    count = tmp_path / "count"
    crash = f"echo >> {count}; [ $(($(wc -l < {count}) % 2)) = 0 ] && exit 139\n"
    head = bot.repo.commit("Crash", {"work.sh": crash + (bot.repo.path / "work.sh").read_text()})
    bot.repo.git("checkout", "-q", "main")
    bot.configure("pull_requests = true")
    github.pull_heads[2] = head
    github.pull_bases[2] = bot.commits[-1]

    assert bot.say(f"/perfbisect check {head} --target wide", issue=2)
    assert run_target(bot) == 0
    github.upload("wide", {"result.json": (tmp_path / "out/result.json").read_text()})
    bot.step("report")

    [headline] = [line for line in bot.answer.splitlines() if line.startswith("**Undecided**")]
    assert "failed" in headline
    assert "`wide`: undecided" in github.bodies()[-1]
