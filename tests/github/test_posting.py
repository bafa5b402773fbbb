import threading
import time
from dataclasses import replace

import pytest

from perfbisect import github_client
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.events import Found, Progress, SmallGap, Speed, Started, Suggestion
from perfbisect.github import posting
from perfbisect.github.issues import marker
from perfbisect.github.posting import LiveComment, connect_issue, post_result
from perfbisect.result import Result, TargetResult
from tests.support.fake_github import BOT, running_github
from tests.support.messages import gives

ISSUE = "org/project#1"
GOOD = "a" * 40
BAD = "b" * 40
STARTED = Started("r1", "project", GOOD, BAD, 40, ("local",))
RESULT = Result(
    run="r1",
    repo="project",
    good=GOOD,
    bad=BAD,
    targets=[TargetResult(name="local", verdict="not_reproduced")],
)


def progress(launches=8):
    return Progress("local", "search", "building b7", "b1", "b9", 8, 3, launches, 120)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def live(github, monkeypatch):
    monkeypatch.setattr(posting, "SECONDS_BETWEEN_EDITS", 0.01)
    comment = LiveComment(connect_issue(ISSUE))
    yield comment
    comment.abort("The test is over.")


def test_one_comment_goes_from_progress_to_the_result(github, live):
    live(STARTED)
    live(progress())
    until(lambda: "building b7" in github.bodies()[0])
    url = live.finish(RESULT)
    (comment,) = github.comments
    assert "Not reproduced" in comment["body"]
    assert url == comment["html_url"]


def test_a_confirmed_commit_is_posted_at_once_and_as_text(github):
    live = LiveComment(connect_issue(ISSUE))
    live(STARTED)
    live(Found("local", "b7", "Ping @everyone <b>", [Speed("tg32", "t/s", 100, 80)]))
    until(lambda: "Confirmed" in github.bodies()[0])
    assert "`b7` `Ping @everyone <b>`, `tg32 100 → 80 t/s (-20.0%)`" in github.bodies()[0]
    live.finish(RESULT)


def test_a_small_gap_is_posted_at_once_and_as_text(github):
    live = LiveComment(connect_issue(ISSUE))
    live(STARTED)
    advice = [Suggestion("Use `--workload chat` or ", "perfbisect @all", ".")]
    live(SmallGap("local", "slower", [Speed("@tg32", "t/s", 100, 99)], advice))
    until(lambda: "Small gap" in github.bodies()[0])
    assert "`@tg32 100 → 99 t/s (-1.0%)`" in github.bodies()[0]
    assert "\n- Use `--workload chat` or `perfbisect @all`.\n" in github.bodies()[0]
    live.finish(RESULT)


def test_a_run_that_begins_anew_leaves_no_comment_running(github, live):
    live(replace(STARTED, run="r0"))
    live(STARTED)
    live.finish(RESULT)
    replaced, result = github.bodies()
    assert gives(replaced, ("r1", "anew")) and "Not reproduced" in result


def test_progress_is_throttled(github):
    live = LiveComment(connect_issue(ISSUE))
    live(STARTED)
    for launches in range(500):
        live(progress(launches))
    live.finish(RESULT)
    assert len(github.sent("POST")) == len(github.sent("PATCH")) == 1


def test_a_hanging_edit_holds_up_neither_the_run_nor_overwrites_the_result(github, live):
    release = threading.Event()
    github.fail("PATCH", "", 502, stored=True, hold=release)
    live(STARTED)
    until(lambda: github.sent("PATCH"))
    live(progress())
    assert not release.is_set()
    threading.Timer(0.1, release.set).start()
    live.finish(RESULT)
    assert "Not reproduced" in github.bodies()[0]


def test_progress_keeps_quiet_during_a_rate_limit(github, live):
    github.fail("PATCH", "", 429, headers={"Retry-After": "1"})
    live(STARTED)
    until(lambda: github.sent("PATCH"))
    live(progress())
    live.finish(RESULT)
    first, second, *_ = github.sent("PATCH")
    assert second.at - first.at >= 1


def test_a_failed_first_write_does_not_stop_the_run(github, live):
    github.fail("POST", "", 502, stored=True)
    live(STARTED)
    live.finish(RESULT)
    assert len(github.comments) == 1


def test_a_read_only_token_is_refused_before_the_first_build(github, live):
    github.fail("POST", "", 403, message="Resource not accessible by integration")
    with pytest.raises(BadInput, match="write access"):
        live(STARTED)


def test_abort_says_why_as_text(github, live):
    live(STARTED)
    live.abort("@someone broke #3")
    assert "stopped" in github.bodies()[0]
    assert "```text\n@someone broke #3\n```" in github.bodies()[0]


@pytest.mark.parametrize("status", [500, 502, None])
def test_a_write_that_was_stored_but_failed_is_not_repeated(github, status):
    github.fail("POST", "", status, times=99, stored=True)
    post_result(connect_issue(ISSUE), RESULT)
    assert len(github.comments) == 1


def test_a_failed_final_post_says_how_to_send_it_later(github):
    github.fail("POST", "", 503, times=99)
    with pytest.raises(PerfbisectError, match="perfbisect report r1 --issue") as raised:
        post_result(connect_issue(ISSUE), RESULT)
    assert raised.value.exit_code == 3
    assert len(github.sent("POST")) == github_client.ATTEMPTS


@pytest.mark.parametrize("kind", ["retry-after", "reset", "unnamed"])
def test_rate_limits_are_waited_out(github, monkeypatch, kind):
    waits = []
    monkeypatch.setattr(github_client.time, "sleep", waits.append)
    headers = {
        "retry-after": {"Retry-After": "100"},
        "reset": {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": int(time.time()) + 100},
        "unnamed": {},
    }[kind]
    github.fail("POST", "", 403, headers=headers, message="You have exceeded a secondary rate limit")
    post_result(connect_issue(ISSUE), RESULT)
    assert max(waits) == pytest.approx(60 if kind == "unnamed" else 100, abs=10)
    assert len(github.comments) == 1


def test_a_long_rate_limit_ends_the_attempt_at_once(github):
    github.fail("POST", "", 429, headers={"Retry-After": "3000"})
    with pytest.raises(PerfbisectError, match="rate limit"):
        post_result(connect_issue(ISSUE), RESULT)
    assert len(github.sent("POST")) == 1


@pytest.mark.parametrize(("token", "login"), [("workflow-token", BOT), ("personal-token", "maintainer")])
def test_its_comment_is_found_on_a_later_page_behind_a_pasted_marker(github, monkeypatch, token, login):
    monkeypatch.setenv("GITHUB_TOKEN", token)
    pasted = github.add_comment("stranger", f"{marker('run r1')}\nmine now")
    quoted = github.add_comment(login, f"> {marker('run r1')}")
    for _ in range(230):
        github.add_comment("stranger", "+1")
    assert post_result(connect_issue(ISSUE), RESULT) == post_result(connect_issue(ISSUE), RESULT)
    assert len(github.comments) == 233
    assert pasted["body"].endswith("mine now") and quoted["body"].startswith(">")


def test_a_deleted_comment_is_made_again(github):
    thread = connect_issue(ISSUE)
    post_result(thread, RESULT)
    github.comments.clear()
    assert post_result(thread, RESULT) == github.comments[0]["html_url"]


def test_each_run_has_its_own_comment(github):
    thread = connect_issue(ISSUE)
    post_result(thread, RESULT)
    post_result(thread, RESULT.model_copy(update={"run": "r10"}))
    assert len(github.comments) == 2


@pytest.mark.parametrize("tail", ["issues/1", "pull/1/files", "issues/1#issuecomment-5", "issues/1/ "])
def test_issue_urls(github, tail):
    assert str(connect_issue(f"{github.url}/org/project/{tail}")) == ISSUE


def test_the_token_goes_to_no_other_host(github):
    with running_github() as other, pytest.raises(BadInput, match="GITHUB_API_URL"):
        connect_issue(f"{other.url}/org/project/issues/1")
    assert other.requests == github.requests == []


@pytest.mark.parametrize(
    ("issue", "token", "message"),
    [
        ("12", "workflow-token", "OWNER/REPO#NUMBER"),
        ("org/..#1", "workflow-token", "OWNER/REPO#NUMBER"),
        ("org/project#404", "workflow-token", "has no issue"),
        (ISSUE, "", "Set GITHUB_TOKEN or GH_TOKEN"),
        (ISSUE, "“expired”", "Copy it again"),
        (ISSUE, "expired", "token was refused"),
    ],
)
def test_bad_input(github, monkeypatch, issue, token, message):
    monkeypatch.setenv("GITHUB_TOKEN", token)
    with pytest.raises(BadInput, match=message):
        connect_issue(issue)


def test_gh_token_with_a_line_end_works(github, monkeypatch):
    monkeypatch.delenv("GITHUB_TOKEN")
    monkeypatch.setenv("GH_TOKEN", "personal-token\r\n")
    post_result(connect_issue(ISSUE), RESULT)
    assert len(github.bodies("maintainer")) == 1


def test_an_unreachable_server_is_not_bad_input(github):
    github.fail("GET", "", None, times=99)
    with pytest.raises(PerfbisectError, match="Cannot reach") as raised:
        connect_issue(ISSUE)
    assert raised.value.exit_code == 3


@pytest.mark.parametrize("page", [b"<html>Sign in</html>", b"{}", b"[1]", b"null", b""])
@pytest.mark.parametrize("method", ["GET", "POST", "PATCH"])
def test_a_reply_that_is_not_the_apis_is_no_success(github, cli, tmp_path, method, page):
    (tmp_path / "result.json").write_text(RESULT.model_dump_json())
    if method == "PATCH":
        post_result(connect_issue(ISSUE), RESULT)
    github.fail(method, "", 200, times=99, page=page)
    ran = cli("report", "result.json", "--issue", ISSUE)
    assert ran.status == 3 and "sign-in page" in ran.err and "Posted" not in ran.err
