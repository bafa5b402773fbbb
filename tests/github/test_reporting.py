import pytest

from perfbisect.errors import PerfbisectError
from perfbisect.github import uploads
from perfbisect.report.files import render_json
from perfbisect.result import Check, Explanation, Probe
from tests.support.bot import CULPRIT
from tests.support.messages import gives


@pytest.fixture(autouse=True)
def started(bot):
    bot.say("/perfbisect v1 v5")
    bot.finish("narrow")


def test_the_targets_are_merged_into_the_gates_comment(bot, github, tmp_path):
    result = bot.result("wide")
    result.targets[0].probes = [
        Probe(commit=sha, position=index, values={"steps": 200 if index >= CULPRIT else 100}, launches=3)
        for index, sha in enumerate(bot.commits)
    ]
    bot.finish("wide", result)
    bot.step("report")
    bot.step("report")
    answer, reply = github.bodies()
    culprit = bot.commits[CULPRIT][:9]
    assert f"| `narrow` | `{culprit}` |" in answer and f"| `wide` | `{culprit}` |" in answer
    assert "```mermaid" in answer
    assert answer.split("\n", 2)[2] in (tmp_path / "summary").read_text()
    assert "@maintainer" in reply and github.comments[1]["html_url"] in reply
    assert {request.token for request in github.sent("GET", "/storage/")} == {None}


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"conclusion": "failure"}, "left no result"),
        ({"conclusion": "cancelled"}, "was cancelled"),
        ({"conclusion": "cancelled", "minutes": 151}, "timed out"),
        ({"conclusion": "timed_out"}, "timed out"),
        ({"conclusion": "cancelled", "runner": None, "minutes": 1439}, ("never", "runner")),
    ],
)
def test_a_target_without_a_result_shows_why_and_the_other_still_reports(bot, github, job, words):
    github.set_job("wide", **job)
    bot.step("report")
    assert gives(bot.answer, words) and "Culprit" in bot.answer


def test_a_cancelled_job_that_uploaded_only_logs_shows_as_cancelled(bot, github):
    github.upload("wide", {"build.log": ""})
    github.set_job("wide", conclusion="cancelled")
    bot.step("report")
    assert "was cancelled" in bot.answer


FORGERIES = {
    "another question": lambda bot, result: setattr(result, "bad", bot.commits[3]),
    "another question than": lambda bot, result: setattr(result.targets[0], "name", "narrow"),
    "outside the range": lambda bot, result: setattr(
        result.targets[0].findings[0], "commits", [bot.commits[0]]
    ),
    "other than its hash": lambda bot, result: setattr(result.targets[0].findings[0], "parent", "x)"),
    "disagree": lambda bot, result: result.targets[0].findings.clear(),
    "no valid": lambda bot, result: setattr(result.targets[0].findings[0], "change", float("inf")),
    "too many values": lambda bot, result: result.notices.extend([""] * (uploads.MAX_VALUES + 1)),
    "over 32 MiB": lambda bot, result: result.notices.append("x" * uploads.MAX_RESULT),
}


@pytest.mark.parametrize("reason", FORGERIES)
def test_uploads_are_checked(bot, reason):
    result = bot.result("wide")
    FORGERIES[reason](bot, result)
    bot.finish("wide", result)
    bot.step("report")
    assert "upload was refused" in bot.answer and reason in bot.answer
    assert "| `wide` | failed |" in bot.answer and "Culprit" in bot.answer


def test_a_large_upload_is_not_downloaded_and_rubbish_is_refused(bot, github, monkeypatch):
    github.upload("wide", b"x" * 9000)
    bot.step("report")
    assert "no valid result.json" in bot.answer
    github.requests.clear()
    monkeypatch.setattr(uploads, "MAX_UPLOAD", 8000)
    bot.step("report")
    assert len(github.sent("GET", "/zip")) == 1


def test_an_upload_chooses_no_links_and_may_mention_the_tip(bot):
    result = bot.result("wide")
    result.web_url = "https://example.invalid/a/b"
    result.command = "run-me"
    result.commits[bot.commits[CULPRIT]].pull_request = 999
    tip = Check(status="yes", summary="The tip is still slow.", commit="f" * 40)
    result.targets[0].findings[0].explanation = Explanation(tip=tip)
    bot.finish("wide", result)
    bot.step("report")
    assert "refused" not in bot.answer and "#999" not in bot.answer
    assert "example.invalid" not in bot.answer and "run-me" not in bot.answer


def test_a_huge_result_fits(bot):
    result = bot.result("wide")
    result.notices = [f"{index} {'é' * 5000}" for index in range(50)]
    result.targets[0].probes = [Probe(commit=f"{n:040}", position=n, skipped="x" * 900) for n in range(2000)]
    bot.finish("wide", result)
    bot.step("report")
    assert "Culprit" in bot.answer and len(bot.answer) < 65536


def test_thousands_of_metrics_that_all_move_fit(bot):
    result = bot.result("wide")
    target = result.targets[0]
    names = [f"size {index}" for index in range(5000)]
    target.metrics = [target.metrics[0].model_copy(update={"metric": name}) for name in names]
    target.findings = [target.findings[0].model_copy(update={"metric": name}) for name in names]
    target.findings[0].metrics = target.metrics
    target.probes = [Probe(commit=f"{n:040}", position=n, values=dict.fromkeys(names, 1)) for n in range(30)]
    bot.github.upload("wide", {"result.json": render_json(result)})
    bot.step("report")
    assert f"| `wide` | `{bot.commits[CULPRIT][:9]}` |" in bot.answer and len(bot.answer.encode()) < 65536


def test_a_deleted_answer_is_made_again(bot, github):
    del github.comments[1]
    bot.step("report")
    assert "Culprit" in bot.answer


def test_the_summary_has_the_result_when_github_refuses_the_comment(bot, github, tmp_path):
    github.fail("PATCH", "", 403, message="Issue is locked")
    with pytest.raises(PerfbisectError, match="locked"):
        bot.step("report")
    assert "Culprit" in (tmp_path / "summary").read_text()


def test_a_report_that_fails_says_so(bot, github):
    github.fail("GET", "/artifacts", 500, times=99)
    with pytest.raises(PerfbisectError):
        bot.step("report")
    assert "re-run" in github.bodies()[1] and "answered 500" in github.bodies()[1]


def forged(bot):
    result = bot.result("narrow")
    result.targets[0].findings[0].commits = [bot.commits[1]]
    return {"result.json": result.model_dump_json()}


def test_an_upload_that_another_job_replaced_is_refused(bot, github):
    bot.finish("wide")
    github.store("narrow", forged(bot))
    bot.step("report")
    assert "| `narrow` | failed |" in bot.answer and "replaced" in bot.answer
    assert f"| `wide` | `{bot.commits[CULPRIT][:9]}` |" in bot.answer


def test_an_upload_for_a_target_that_never_ran_is_ignored(bot, github):
    github.set_job("wide", conclusion="cancelled", runner=None)
    github.store("wide", {"result.json": bot.result("wide").model_dump_json()})
    bot.step("report")
    assert "| `wide` | failed |" in bot.answer and gives(bot.answer, ("never", "runner"))


def test_without_the_log_an_upload_is_doubted_and_a_late_one_refused(bot, github):
    github.logs.clear()
    bot.step("report")
    assert "Culprit" in bot.answer and "not be matched" in bot.answer
    github.store("narrow", forged(bot), at="2026-01-01T00:10:00Z")
    bot.step("report")
    assert "replaced" in bot.answer
