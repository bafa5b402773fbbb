"""A program written against a release keeps working. Entries here are added, never changed."""

import json
import re
import shutil
import signal

import pytest

from tests.release.scene import JSON_COMMANDS, KILLED, KILLED_WHILE_BUILDING, recorded
from tests.support import llama_standin as llama
from tests.support.toy import finish, wait_for

MEASURING = """--repo --project --config --target --backend --devices --model --workload --prompt-tokens
--gen-tokens --request --metric --find --patch --cmake --full-builds --budget --fresh --issue --out --json"""
BISECTING = f"{MEASURING} --false-blame --allow-huge-gap --explain"
OPTIONS = {
    "": BISECTING,
    "run": BISECTING,
    "plan": BISECTING,
    "compare": f"{MEASURING} --sweep",
    "doctor": "--config --target --backend --devices --against --json",
    "demo": "--budget --fresh --explain --issue --out --json",
    "runs": "--json",
    "report": "--issue --out --json",
    "clean": "--all",
}
SHAPES = "--layers --prompt-file --concurrency"
PUBLISHED = "--releases --asset"
CHECKING = """--repo --project --config --target --backend --devices --model --layers --workload
--prompt-tokens --gen-tokens --prompt-file --concurrency --request --metric --patch --cmake --full-builds
--base --budget --false-blame --explain --out --json"""
SINCE_6FC568C = {
    "": f"{SHAPES} {PUBLISHED} --from --sweep",
    "run": f"{SHAPES} {PUBLISHED} --from --sweep",
    "plan": f"{SHAPES} {PUBLISHED} --from --sweep",
    "compare": f"{SHAPES} {PUBLISHED}",
    "check": f"{CHECKING} --fresh --sweep --issue",
    "watch": f"{CHECKING} --issues",
    "init": "--repo --project --backend --devices",
    "doctor": "--releases",
    "resume": "--budget --explain --issue --out --json",
    "model": "--config --target --backend --devices --layers --out --header",
    "clean": "--model --models --run --dry-run --yes",
}
# Their keys are names of commits, metrics and facts, not fields.
MAPPINGS = ("machine", "seconds", "commits", "values")


@pytest.mark.parametrize(("command", "options"), [*OPTIONS.items(), *SINCE_6FC568C.items()])
def test_each_command_has_its_options(cli, capsys, command, options):
    with pytest.raises(SystemExit, match="0"):
        cli(*command.split(), "--help")
    listed = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert {*options.split(), "--version"} <= set(listed)


def test_the_version(cli):
    ran = cli("--version")
    assert ran.status == 0 and re.fullmatch(r"perfbisect \d\S*\n", ran.out)


def test_every_option_of_a_bisect_at_once(repo, cli, tmp_path, cxx_and_make):
    good = llama.start(repo)
    bad = repo.commit("Speed up", llama.speed(1000, 150))
    (tmp_path / "mine.toml").write_text("[targets.box]\n")
    (tmp_path / "note.patch").write_text("--- /dev/null\n+++ b/note\n@@ -0,0 +1 @@\n+note\n")
    llama.model(tmp_path)
    shown = (
        "--project llama.cpp --config mine.toml --target box --backend cpu --model empty.gguf "
        "--workload bench --prompt-tokens 8 --gen-tokens 4 --metric tg4 --find faster --patch note.patch "
        "--cmake=GGML_NATIVE=OFF --full-builds --allow-huge-gap"
    )
    rest = "--repo repo --budget 1h --fresh --false-blame 0.05 --out out --json"

    ran = cli("run", good, bad, *shown.split(), *rest.split(), "--", "-t", "1")

    assert (ran.status, ran.blamed) == (0, [[bad]])
    command = ran.result["command"]
    assert command.startswith(f"perfbisect {good[:12]} {bad[:12]} ") and command.endswith(" -- -t 1")
    assert sorted(command.split()[3:-3]) == sorted(shown.split())
    assert ran.target["workload"] == "llama-bench -m empty.gguf -p 8 -n 4 -r 4 -t 1"
    assert {"result.json", "report.md", "report.html", "launches.csv"} <= {
        path.name for path in (tmp_path / "out").iterdir()
    }


@pytest.mark.parametrize(
    ("speeds", "config", "verdict", "status"),
    [
        ((100, 50), "", "culprit", 0),
        ((100, 100), "", "not_reproduced", 1),
        ((100, None, 50), "", "range", 1),
        ((None, 50), "", "error", 3),
        ((100, 100, 50), "[search]\nmax_launches = 4", "inconclusive", 4),
    ],
)
def test_verdicts_and_their_exit_codes(toy, cli, speeds, config, verdict, status):
    toy.configure(config)
    toy.history(*speeds)
    ran = cli(*toy.ends, "--json")
    assert (ran.target["verdict"], ran.status) == (verdict, status)


def test_bad_input_and_an_interrupt_have_their_exit_codes(scene):
    assert scene.run("v0", "nowhere").status == 2
    process = scene.start(*KILLED, HANG_AT=str(KILLED_WHILE_BUILDING))
    wait_for(lambda: scene.noted("built"))
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 130


def fields(value, path=""):
    """Every field, with the kind of its value."""
    if isinstance(value, dict):
        mapping = path.endswith(MAPPINGS)
        for key, item in value.items():
            yield from fields(item, f"{path}.{'*' if mapping else key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__


@pytest.mark.parametrize(("release", "name"), recorded(*JSON_COMMANDS))
def test_json_keeps_its_fields(scene, release, name):
    words = JSON_COMMANDS[name]
    if name in ("bisect", "compare", "check"):
        words += ("--fresh",)
    if name == "watch":
        shutil.rmtree(scene.home)  # or the pass would have nothing new to tell
    now = scene.json(*words).result
    assert set(fields(json.loads((release / f"{name}.json").read_text()))) <= set(fields(now))
