"""Comments that ask for a failure, a changed output or a fix, and a watch's issues about failures."""

import re

import pytest

from tests.support.bot import CONFIG, WORK, Bot
from tests.support.llama_history import releases
from tests.support.messages import gives

CRASH = "#!/bin/sh\n# {version}\necho 'fatal: ask @someone' >&2\nexit 1\n"


@pytest.fixture
def crash(bot):
    """The commit from which it fails. That is v6, and v7 fails too."""
    for version in (6, 7):
        bot.commits = [
            *bot.commits,
            bot.repo.commit(f"Break {version}", {"work.sh": CRASH.format(version=version)}),
        ]
        bot.repo.git("tag", f"v{version}")
    return bot.commits[5]


def mend(bot):
    return bot.repo.commit("Mend it", {"work.sh": WORK.format(version=8, passes=2)})


def run_target(bot, target):
    bot.step("bisect", PERFBISECT_TARGET=target, PERFBISECT_FALSE_BLAME="0.01")
    bot.github.upload(target, {"result.json": (bot.folder / "out/result.json").read_text()})


def answer_to(bot, comment):
    """Take a comment through the gate, one runner and the report."""
    assert bot.say(comment), bot.answer
    run_target(bot, "wide")
    bot.step("report")
    return bot.answer


@pytest.mark.parametrize("versions", ["v1 v7", "v7"])
def test_a_comment_finds_a_failure(bot, crash, versions):
    answer = answer_to(bot, f"/perfbisect {versions} --find failure --target wide")

    assert gives(answer, ("Culprit", crash[:9], "fatal: ask", "--find=failure"))
    assert "@someone" not in re.sub(r"(?s)(`+).*?\1", "", answer)


def test_a_comment_finds_a_changed_output(bot):
    check = 'command = "./bench"\ncheck = "./bench | cut -d. -f1"'
    (bot.repo.path / "config.toml").write_text(CONFIG.replace('command = "./bench"', check))

    answer = answer_to(bot, "/perfbisect v1 v5 --find output --target wide")

    assert gives(answer, (bot.commits[3][:9], "changed the output"))


def test_a_fix_is_sought_up_to_the_tip_within_the_limits(bot, crash):
    fix = mend(bot)
    tip = bot.repo.commit("Later", {"notes.txt": "text"})
    bot.configure("max_commits = 2")
    assert not bot.say("/perfbisect v6 --find fix") and "max_commits" in bot.answer.replace("\\", "")

    bot.configure("")
    assert fix[:9] in answer_to(bot, "/perfbisect v6 --find fix --target wide")
    assert (bot.plan.good, bot.plan.bad, bot.plan.looks_back) == (crash, tip, False)

    bot.repo.git("branch", "stable", "v7")
    bot.configure('branches = ["stable"]')
    assert not bot.say("/perfbisect v6 --find fix") and "is not on stable" in bot.answer


def test_a_speed_bisect_of_a_crash_gives_the_comment_to_send(bot, crash):
    answer = answer_to(bot, "/perfbisect v1 v7 --target wide --metric steps")

    assert f"/perfbisect {bot.commits[0][:12]} {bot.commits[6][:12]} --target wide --find failure" in answer


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("compare v1 v5 --find failure", "compare measures speed"),
        ("v1 v5 --find failure --metric steps", "about speed"),
        ("v1 v5 --find output", "workload.check"),
    ],
)
def test_the_gate_refuses_what_a_runner_would(bot, words, cause):
    assert not bot.say(f"/perfbisect {words}") and cause in bot.answer


def test_a_bare_command_on_a_report_of_a_crash(github, repo, tmp_path, monkeypatch):
    bot = Bot(github, repo, releases(repo), tmp_path)
    (repo.path / "config.toml").write_text('[targets.cpu]\nbackend = "cpu"\nruns_on = ["cpu"]\n')
    monkeypatch.chdir(repo.path)
    github.issues[1] = {"title": "Segfault", "body": "Works on b1002, crashes on b1008."}

    bot.say("/perfbisect")
    comment = re.search(r"^/perfbisect.*", bot.answer, re.MULTILINE)[0]
    assert comment == "/perfbisect b1002 b1008 --find failure"
    assert bot.say(comment, GITHUB_RUN_ID="501") and "for a failure" in bot.answer


def test_a_watched_failure_gets_one_issue_and_its_fix_one_comment(bot, github):
    github.job_kind = "watch"

    def night():
        for target in ("narrow", "wide"):
            assert bot.step("pass", PERFBISECT_TARGET=target) == 0
            github.upload(target, {"result.json": (bot.folder / "out/result.json").read_text()})
        assert bot.step("announce") == 0

    night()
    culprit = bot.repo.commit("Break it", {"work.sh": CRASH.format(version=6)})
    night()
    fix = mend(bot)
    night()

    (issue,) = github.opened
    (comment,) = github.bodies()
    assert gives(issue["title"], ("Failure", culprit[:9])) and "@" not in issue["title"]
    assert gives(issue["body"], ("fatal: ask", "--find failure"))
    assert gives(comment, ("**Fixed**", fix[:9], culprit[:9]))


def test_the_targets_of_a_failure_are_merged_while_they_run_and_at_the_end(bot, github):
    only_wide = WORK.format(version=6, passes=2).replace("n=0", "[ $WIDTH = 1 ] || exit 1\nn=0")
    culprit = bot.repo.commit("Break one", {"work.sh": only_wide})
    bot.say(f"/perfbisect v1 {culprit} --find failure")
    github.set_job("narrow", status="in_progress")

    run_target(bot, "wide")
    bot.step("update")
    assert gives(bot.answer, (culprit[:9], "running"))

    run_target(bot, "narrow")
    bot.step("report")
    assert gives(bot.answer, (culprit[:9], "did not fail"))
    assert gives(github.bodies()[-1], ("`narrow`: not reproduced", "`wide`: culprit found"))
