"""A comment chooses a conversation, or a replay file by its name in the config."""

from pathlib import Path

import pytest

from perfbisect.cli import delivery, github_steps
from tests.support.bot import Bot
from tests.support.llama_history import releases

COMMAND = "/perfbisect b1002 b1008"
PRIVATE = "zebra"
CONFIG = """\
[targets.box]
runs_on = ["box"]

[replays]
Agent = "requests/agent.jsonl"
cut = "requests/cut.jsonl"
lost = "requests/lost.jsonl"
elsewhere = "/on/the/runner.jsonl"
"""


@pytest.fixture
def bot(github, repo, tmp_path, monkeypatch):
    commits = releases(repo)
    monkeypatch.chdir(repo.path)
    Path("config.toml").write_text(CONFIG)
    Path("requests").mkdir()
    Path("requests/agent.jsonl").write_text(f'{{"prompt": "{PRIVATE}"}}\n')
    Path("requests/cut.jsonl").write_text(f'{{"prompt": "a"}}\n{{"prompt": "{PRIVATE}')
    return Bot(github, repo, commits, tmp_path)


@pytest.fixture
def files_to_send(monkeypatch):
    """Gives the replay file of each run that was started, and measures nothing."""
    files = []

    def note_file(_work, request):
        files.append(request.options.replay)
        return 0

    monkeypatch.setattr(github_steps, "run_and_deliver", note_file)
    monkeypatch.setattr(delivery, "run_and_deliver", note_file)
    return files


def run_target(bot):
    return bot.step("bisect", PERFBISECT_TARGET="box", PERFBISECT_FALSE_BLAME="0.01")


def test_a_comment_may_choose_a_chat_within_the_limits(bot):
    bot.say(f"{COMMAND} --workload Chat --prompt-tokens 900")
    assert bot.plan.options == {"--workload": "chat", "--prompt-tokens": "900"}
    assert bot.say(f"{COMMAND} --workload chat --prompt-tokens 999999") == {}
    assert "up to 131072" in bot.answer


def test_the_plan_holds_the_name_and_the_runner_finds_the_file(bot, files_to_send):
    bot.say(f"{COMMAND} --replay agent")
    assert "--replay=Agent" in bot.answer and PRIVATE not in bot.answer
    assert run_target(bot) == 0
    bot.say(f"{COMMAND} --replay elsewhere")
    assert run_target(bot) == 0
    assert files_to_send == [Path.cwd() / "requests/agent.jsonl", Path("/on/the/runner.jsonl").absolute()]


def test_the_runner_never_takes_a_name_for_a_path(bot, files_to_send):
    bot.say(f"{COMMAND} --replay agent")
    Path("config.toml").write_text(CONFIG.replace("Agent", "renamed"))
    Path("requests/agent.jsonl").rename("Agent")
    assert run_target(bot) == 2 and not files_to_send


def test_the_gate_refuses_a_path_and_a_bad_file(bot):
    for typed, cause in [
        ("requests/agent.jsonl", "The choices are: Agent"),
        ("./Agent", "The choices are: Agent"),
        ("~nobody-at-all/a", "did nothing"),
        ("cut", "line 2"),
        ("lost", "Cannot read the replay file"),
    ]:
        assert bot.say(f"{COMMAND} --replay {typed}") == {}
        assert cause in bot.answer and PRIVATE not in bot.answer


def test_the_help_names_the_files(bot):
    bot.say("/perfbisect help")
    assert "Replay files: `Agent`, `cut`" in bot.answer and "|chat|" in bot.answer


def test_a_name_works_on_the_command_line_from_any_folder(bot, cli, files_to_send, monkeypatch):
    monkeypatch.chdir("requests")
    for typed in ("Agent", "mine.jsonl"):
        cli("b1002", "b1008", "--config", "../config.toml", "--replay", typed)
    assert files_to_send[0].samefile("agent.jsonl") and files_to_send[1] == Path("mine.jsonl")
