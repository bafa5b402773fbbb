import os
import shutil
import subprocess
import sys

import pytest

from perfbisect import github_client
from perfbisect.errors import BadInput
from perfbisect.github.posting import connect_issue
from perfbisect.result import Result
from perfbisect.system.home import home
from tests.support.gitea import running_gitea
from tests.support.llama_history import releases


@pytest.fixture(scope="module")
def server(tool):
    with running_gitea(tool("gitea")) as gitea:
        yield gitea


@pytest.fixture
def gitea(server, monkeypatch):
    monkeypatch.setattr(github_client, "SECONDS_BETWEEN_WRITES", None)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    yield server
    delete_comments(server)


def delete_comments(gitea):
    for comment in gitea.comments():
        gitea.ask("DELETE", f"/repos/maintainer/project/issues/comments/{comment['id']}")


@pytest.mark.slow
def test_the_demo_posts_its_culprit_once(gitea):
    def perfbisect(*args):
        done = subprocess.run([sys.executable, "-m", "perfbisect", *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    result = Result.model_validate_json(perfbisect("demo", "--json", "--issue", gitea.issue))
    perfbisect("report", result.run, "--issue", f"{gitea.url}/maintainer/project/issues/1")
    (comment,) = gitea.comments()
    assert "Culprit" in comment["body"]
    assert result.targets[0].findings[0].commits[0][:9] in comment["body"]
    assert os.environ["GITHUB_TOKEN"] not in comment["body"]


@pytest.mark.parametrize("has_token", [True, False])
def test_from_reads_an_issue(gitea, repo, cli, monkeypatch, has_token):
    commits = releases(repo)
    report = {"title": "b1007 is slower than b1002", "body": "```\r\nllama-bench -t 2\r\n```"}
    gitea.ask("PATCH", "/repos/maintainer/project/issues/1", **report)
    if not has_token:
        monkeypatch.delenv("GITHUB_TOKEN")

    ran = cli("plan", "--from", f"{gitea.url}/maintainer/project/issues/1", "--repo", repo.path, "--json")

    assert (ran.result["good"], ran.result["bad"]) == (commits[1002], commits[1007]), ran.err
    assert ran.result["targets"][0]["workload"].endswith("-t 2")


def test_a_comment_is_edited_and_made_again_when_deleted(gitea):
    connect_issue(gitea.issue).write("key", "first")
    thread = connect_issue(gitea.issue)
    thread.write("key", "second")
    assert [comment["body"].split("\n")[1] for comment in gitea.comments()] == ["second"]
    delete_comments(gitea)
    assert thread.write("key", "third").url == gitea.comments()[0]["html_url"]


def test_an_unknown_issue_and_a_wrong_token_are_bad_input(gitea, monkeypatch):
    with pytest.raises(BadInput, match="has no issue"):
        connect_issue("maintainer/project#2")
    monkeypatch.setenv("GITHUB_TOKEN", "wrong")
    with pytest.raises(BadInput, match="token was refused"):
        connect_issue(gitea.issue)


def test_a_watch_opens_one_issue_and_comments_on_its_fix(gitea, toy, cli):
    gitea.ask("POST", "/user/repos", name="watched")
    toy.configure("[targets.one]\n[targets.two]")
    for speed in ("100.00", "70.00", "100.00"):
        toy.add(speed)
        assert cli("watch", "--issues", f"{gitea.url}/maintainer/watched").status == 0
    (issue,) = gitea.ask("GET", "/repos/maintainer/watched/issues")
    assert toy.commits[1][:9] in issue["title"] and issue["comments"] == 1


def test_a_watch_finds_its_issue_beyond_the_first_page(gitea, toy, cli):
    gitea.ask("POST", "/user/repos", name="busy")
    first, _ = toy.history("100.00", "70.00")
    words = "watch", "--base", first, "--issues", "maintainer/busy"
    assert "busy/issues/1\n" in cli(*words).err
    for _ in range(50):  # Gitea's largest page
        gitea.ask("POST", "/repos/maintainer/busy/issues", title="Something else")
    shutil.rmtree(home())
    assert "busy/issues/1\n" in cli(*words).err


def test_the_old_name_of_a_repository_is_refused_before_any_build(gitea, toy, cli):
    gitea.ask("POST", "/user/repos", name="before")
    gitea.ask("POST", "/repos/maintainer/before/issues", title="Slower")
    gitea.ask("PATCH", "/repos/maintainer/before", name="after")
    ends = toy.history("100.00", "70.00")
    for words in (["watch", "--issues", "maintainer/before"], [*ends, "--issue", "maintainer/before#1"]):
        ran = cli(*words)
        assert ran.status == 2 and "renamed" in ran.err
    assert toy.noted("built") == []
