import os

import pytest

from perfbisect.result import Result
from tests.support.bot import CULPRIT
from tests.support.messages import one_gives
from tests.support.repos import Repo
from tests.support.toy import finish, spawn


def run_target(bot, **env):
    status = bot.step(
        "bisect", PERFBISECT_TARGET="wide", PERFBISECT_FALSE_BLAME="0.01", GITHUB_TOKEN="", **env
    )
    text = (bot.folder / "out/result.json").read_text()
    bot.github.upload("wide", {"result.json": text})
    return status, Result.model_validate_json(text)


def test_the_same_comment_again_resumes(bot, tmp_path):
    counter = tmp_path / "launches"
    config = bot.repo.path / "config.toml"
    config.write_text(config.read_text().replace('"./bench"', f'"echo >> {counter}; ./bench"'))
    launched = []
    for run in ("500", "501"):
        bot.say("/perfbisect v1 v5 --target wide", GITHUB_RUN_ID=run)
        status, result = run_target(bot, GITHUB_RUN_ID=run)
        assert (status, result.targets[0].findings[0].commits) == (0, [bot.commits[CULPRIT]])
        launched.append(counter.stat().st_size)
    assert launched[1] - launched[0] == 4  # a fresh pair of the ends, and one of the step


def test_the_runner_checks_the_ends_again(bot, tmp_path):
    bot.say("/perfbisect v1 v5 --target wide")
    bot.repo.git("reset", "-q", "--hard", "v4")
    status, _ = run_target(bot)
    bot.step("report")
    assert status == 2
    assert "github.branches" in bot.answer


def test_what_the_command_line_refuses_reaches_the_comment(bot, capsys):
    bot.say("/perfbisect v1 v5 --target wide")
    config = bot.repo.path / "config.toml"
    config.write_text(
        config.read_text().replace("[targets.wide]", '[targets.wide]\nbackend = "cpu"\ndevices = [1]')
    )
    capsys.readouterr()
    assert run_target(bot)[0] == 2
    first, *_, last = capsys.readouterr().out.splitlines()
    assert last == first.replace("::stop-commands", "") + "::"
    bot.step("report")
    assert one_gives(bot.answer.splitlines(), ("wide", "CPU", "devices", "--backend cuda"))


@pytest.fixture
def fork_head(bot, github, tmp_path):
    """A commit that the server holds only as a pull request's head."""
    server = Repo(tmp_path / "server/org/project")
    server.git("pull", "-q", str(bot.repo.path), "main")
    head = server.commit("Faster", {"work.sh": "#!/bin/sh\necho steps: 100.$(($$ % 10))\n"})
    server.git("update-ref", "refs/pull/2/head", head)
    server.git("reset", "-q", "--hard", "HEAD^")
    bot.env["GITHUB_SERVER_URL"] = (tmp_path / "server").as_uri()
    github.pull_heads[2] = head
    return head


def test_a_pull_request_is_compared_in_a_store_that_is_thrown_away(bot, fork_head, tmp_path):
    bot.configure("pull_requests = true")
    bot.say(f"/perfbisect compare v5 {fork_head} --target wide", issue=2)
    status, result = run_target(bot, PERFBISECT_HOME=str(tmp_path / "kept"))
    assert status == 0
    assert result.targets[0].metrics[0].change == pytest.approx(-0.75, abs=0.01)
    assert not (tmp_path / "kept").exists()
    bot.step("report", PERFBISECT_HOME=str(tmp_path / "hosted"))
    assert "Compared" in bot.answer


def test_sizes_that_measure_nothing_never_reach_a_runner(bot):
    assert bot.say("/perfbisect v1 v5 --prompt-tokens 0 --gen-tokens 0") == {}
    assert "nothing to measure" in bot.answer


def test_as_many_rows_as_deepbench_has_reach_the_comment(bot):
    config = bot.repo.path / "config.toml"
    rows = "./bench | awk '{ for (i = 0; i < 160; i++) print \"size\" i, $0 }'"
    text = config.read_text().replace('"./bench"', f"'''{rows} '''")
    config.write_text(text.replace("'steps: ", "'(?P<size>size[0-9]+) steps: "))
    bot.say("/perfbisect v3 v4 --target wide")
    status, result = run_target(bot)
    assert (status, len(result.targets[0].metrics)) == (0, 160)
    bot.step("report")
    assert "Culprit" in bot.answer and bot.commits[CULPRIT][:9] in bot.answer


def test_the_log_of_a_real_job_vouches_for_its_upload(bot, github):
    bot.say("/perfbisect v1 v5 --target wide --metric steps --fresh --budget 1h -- --size 3")
    job = {"PERFBISECT_TARGET": "wide", "PERFBISECT_FALSE_BLAME": "0.005", "GITHUB_TOKEN": ""}
    env = os.environ | bot.env | job | {"PERFBISECT_PLAN": bot.outputs["plan"]}
    ran = finish(spawn("github", "bisect", env=env))
    assert ran.status == 0, ran.err

    github.upload("wide", {"result.json": (bot.folder / "out/result.json").read_text()}, ran.out)
    bot.step("report")

    assert bot.commits[CULPRIT][:9] in bot.answer and "not be matched" not in bot.answer


def test_a_step_of_an_old_workflow_file_fails_and_names_the_upgrade(cli):
    ran = cli("github", "watch")
    assert ran.status == 2 and "'watch'" in ran.err and "perfbisect init" in ran.err
