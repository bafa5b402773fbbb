"""Repositories that were renamed, issues that were transferred, and listings of more than 100 pages."""

import shutil

import pytest

from perfbisect.system.home import home
from tests.support.fake_github import running_github


@pytest.fixture
def ends(toy):
    return toy.history("100.00", "70.00")


def test_a_run_posts_to_a_renamed_repository(github, cli, ends):
    github.renamed["org/old"] = "org/project"
    ran = cli(*ends, "--issue", "org/old#1")
    (comment,) = github.comments
    assert ran.status == 0 and "Culprit" in comment["body"]
    assert comment["issue_url"].endswith("/org/project/issues/1")


def test_a_repository_may_be_renamed_during_the_run(github, cli, ends):
    def rename_after_first_comment(request):
        if github.comments:
            github.renamed["org/project"] = "org/new"
            github.comments[0]["url"] = github.comments[0]["url"].replace("org/project", "org/new")

    github.before_request = rename_after_first_comment
    assert cli(*ends, "--issue", "org/project#1").status == 0
    (body,) = github.bodies()
    assert "Culprit" in body


def test_a_transferred_issue_gets_one_comment(github, cli, ends):
    github.transferred["org/project", 1] = ("org/other", 7)
    assert cli(*ends, "--issue", "org/project#1").status == 0
    (comment,) = github.comments
    assert comment["issue_url"].endswith("/org/other/issues/7") and "Culprit" in comment["body"]


@pytest.mark.parametrize("status", [302, 307, 308])
def test_a_redirect_to_another_server_fails_before_any_build_and_keeps_the_token(
    github, cli, toy, ends, status
):
    with running_github() as other:
        location = f"{other.url}/repos/org/project/issues/1/comments"
        github.fail("POST", "/comments$", status, headers={"Location": location})
        ran = cli(*ends, "--issue", "org/project#1")
    assert ran.status == 2 and "outside its API" in ran.err
    assert (other.requests, toy.noted("built")) == ([], [])


def test_redirects_in_a_circle_end(github, cli, ends):
    github.fail("GET", "/issues/1$", 307, times=100, headers={"Location": "/repos/org/project/issues/1"})
    ran = cli(*ends, "--issue", "org/project#1")
    assert ran.status == 2 and "in a circle" in ran.err


def test_a_link_to_another_server_gets_no_request(github, cli, ends):
    with running_github() as other:
        link = f'<{other.url}/repos/org/project/issues?page=2>; rel="next"'
        github.fail("GET", "/issues$", 200, page=b"[]", headers={"Link": link})
        assert cli("watch", "--base", ends[0], "--issues", "org/project").status == 0
    assert (other.requests, len(github.opened)) == ([], 1)


def test_a_watch_finds_its_issue_behind_100_pages_of_a_renamed_repository(github, cli, ends):
    github.renamed["org/old"] = "org/project"
    words = "watch", "--base", ends[0], "--issues", "org/old"
    assert cli(*words).status == 0
    for _ in range(10_100):
        github.open_issue("visitor", "Something else", "Text")
    shutil.rmtree(home())
    ran = cli(*words)
    assert ran.status == 0 and "/issues/1\n" in ran.err
    assert len(github.opened) == 10_101


def test_an_archived_repository_is_refused_before_any_build(github, cli, toy, ends):
    github.settings[""] = {"archived": True}
    ran = cli("watch", "--issues", "org/project")
    assert (ran.status, toy.noted("built")) == (2, []) and "archived" in ran.err


def test_the_bot_works_with_the_old_names_of_both_repositories(bot, github):
    github.renamed = {"org/old": "org/project", "org/old-runners": "org/runners"}
    github.logins["issues-token"] = "bot-account"
    bot.configure('repository = "org/old"')
    relay = {"PERFBISECT_RUNNERS": "org/old-runners", "PERFBISECT_DISPATCH_TOKEN": "personal-token"}
    bot.say("/perfbisect v1 v5", step="relay", **relay)
    ((repository, _, event),) = github.dispatches
    assert repository == "org/runners"

    github.reactions.clear()
    private = {"GITHUB_REPOSITORY": "org/runners", "PERFBISECT_ISSUES_TOKEN": "issues-token"}
    bot.deliver(event, **private)
    bot.finish("wide")
    bot.step("report", **private)
    answer, _ = github.bodies("bot-account")
    assert "Culprit" in answer
    assert [content for _, content in github.reactions] == ["eyes"]
