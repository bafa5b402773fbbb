"""The issues that `watch --issues` and the scheduled workflow open."""

import json
import shutil

import pytest

from perfbisect.errors import PerfbisectError
from perfbisect.system.home import home
from tests.support.bot import CULPRIT, WORK, plant_slowdown
from tests.support.messages import gives, one_gives


@pytest.fixture
def watch(toy, cli, github):
    toy.configure("[targets.one]\n[targets.two]")
    first = toy.add("100.00")
    return lambda *words: cli("watch", "--base", first, "--issues", "org/project", *words)


def test_one_issue_and_one_comment_for_all_targets_machines_and_retries(toy, watch, github):
    toy.add("70.00", subject="Ask @someone, fixes #1")
    github.fail("POST", "/issues$", 502, stored=True)
    assert watch().status == 0
    toy.add("100.00")
    github.fail("POST", "/comments$", 502, stored=True)
    watch()
    shutil.rmtree(home())
    watch("--base", toy.commits[1])

    (issue,) = github.opened
    (comment,) = github.bodies()
    assert gives(issue["title"], ("Slowdown", toy.commits[1][:9], "speed", "-30.0%", "one"))
    assert "`Ask @someone, fixes #1`" in issue["body"] and "**Culprit:**" in issue["body"]
    assert f"`{toy.commits[2][:9]}`" in comment and "**Fixed**" in comment


def test_what_cannot_be_posted_goes_out_with_the_next_pass(toy, watch, github):
    toy.add("70.00")
    github.fail("POST", "/issues$", 403)
    ran = watch()
    assert ran.status == 3 and "next pass" in ran.err and not github.opened
    assert (watch().status, len(github.opened)) == (0, 1)
    github.requests.clear()
    assert (watch().err, len(github.requests)) == ("", 1)


@pytest.mark.slow
def test_a_rebased_culprit_keeps_its_issue_and_one_that_lands_again_gets_another(toy, watch, github):
    culprit = toy.add("70.00")
    watch("--target", "one")
    toy.repo.git("reset", "-q", "--hard", toy.commits[0])
    toy.repo.commit("Between", {"notes.txt": "text"})
    toy.repo.git("cherry-pick", culprit)
    watch("--target", "one")
    toy.repo.git("revert", "--no-edit", "HEAD")
    watch("--target", "one")
    assert (len(github.opened), len(github.bodies())) == (1, 1)
    toy.repo.git("cherry-pick", culprit)
    watch("--target", "one")
    assert len(github.opened) == 2


def test_a_strangers_marker_counts_for_nothing_and_a_race_leaves_one_open(toy, watch, github):
    culprit = toy.add("70.00")
    body = f"<!-- perfbisect slowdown {culprit[:12]} like  -->"
    github.open_issue("stranger", "Mine", body)

    def get_there_first(request):
        if request.method == "POST":
            github.open_issue("other[bot]", "Faster", body)

    github.before_request = get_there_first
    assert "/issues/2" in watch().err
    assert [issue["state"] for issue in github.opened] == ["open", "open", "closed"]


def test_a_wrong_repository_is_refused_before_any_build(toy, watch, github):
    github.reaches["workflow-token"] = "org/other"
    assert (watch().status, watch("--issues", "https://elsewhere.invalid/o/r").status) == (2, 2)
    assert toy.noted("built") == []


@pytest.fixture
def uploaded(bot, github, tmp_path):
    """The result of a runner's second pass, which has found the culprit."""
    github.job_kind = "watch"
    for commit in (bot.commits[0], bot.commits[-1]):
        bot.repo.git("reset", "-q", "--hard", commit)
        assert bot.step("pass", PERFBISECT_TARGET="wide") == 0
    assert bot.step("pass", PERFBISECT_TARGET="wide") == 0
    return json.loads((tmp_path / "out/result.json").read_text())


def test_the_hosted_job_posts_an_earlier_nights_news_in_its_own_words(bot, github, uploaded):
    result = uploaded["news"][0]["result"]
    result["command"] = "rm -rf"
    result["commits"][bot.commits[CULPRIT]]["subject"] = "Forged"
    github.upload("wide", {"result.json": json.dumps(uploaded)})
    assert (bot.step("announce"), bot.step("announce")) == (0, 0)
    (issue,) = github.opened
    assert "Do it twice" in issue["body"] and "rm -rf" not in issue["body"]

    result["targets"][0]["findings"][0]["commits"] = [bot.commits[0]]
    github.upload("wide", {"result.json": json.dumps(uploaded)})
    with pytest.raises(PerfbisectError, match="outside the range"):
        bot.step("announce")


def test_the_hosted_job_warns_of_commits_that_were_not_judged(bot, github, tmp_path, capsys):
    github.job_kind = "watch"
    assert bot.step("pass", PERFBISECT_TARGET="wide") == 0
    broken = bot.repo.commit("Break it", {"work.sh": None})
    assert bot.step("pass", PERFBISECT_TARGET="wide") == 0
    github.upload("wide", {"result.json": (tmp_path / "out/result.json").read_text()})
    capsys.readouterr()
    assert bot.step("announce") == 0
    facts = ("wide", "not judged", f"{bot.commits[-1][:9]}..{broken[:9]}")
    assert one_gives(capsys.readouterr().out.splitlines(), ("::warning::", *facts))
    assert one_gives((tmp_path / "summary").read_text().splitlines(), facts)


@pytest.mark.slow
def test_the_scheduled_workflow_as_init_writes_it(act, github, repo, cli, tmp_path):
    commits = plant_slowdown(repo)
    cli("init", "--repo", repo.path)
    repo.commit("Add the workflows")
    github.job_kind = "watch"
    act.env["PERFBISECT_HOME"] = tmp_path / "runner"

    def notice_uploads(request):
        for result in act.uploads.glob("perfbisect-*/result.json"):
            github.upload(result.parent.name.removeprefix("perfbisect-"), {"result.json": result.read_text()})

    github.before_request = notice_uploads
    for _ in range(2):
        for upload in act.uploads.iterdir():
            shutil.rmtree(upload)
        log = act.run(repo, "org/project", {"schedule": "17 2 * * *"}, variables={"PERFBISECT_WATCH": "true"})
        commits.append(repo.commit("Slower", {"work.sh": WORK.format(version=len(commits), passes=4)}))

    assert [commits[-2][:9] in issue["title"] for issue in github.opened] == [True], log
    assert (act.uploads / "perfbisect-wide/trends.html").exists()
