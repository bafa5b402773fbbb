import json
import subprocess
import sys

import pytest

from perfbisect.system.home import home
from tests.support.messages import gives


def test_the_demo_finds_the_commit_that_walks_by_column(cli):
    ran = cli("demo", "--json")
    ((culprit,),) = ran.blamed
    assert ran.result["commits"][culprit]["subject"] == "Sum the grid column by column"
    assert (ran.status, ran.result["command"]) == (0, "perfbisect demo")
    assert ran.target["findings"][0]["explanation"]["kernels"][0]["name"] == "sum"


def imported_by(*words):
    command = [sys.executable, "-X", "importtime", "-m", "perfbisect", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    assert imported_by("--help").isdisjoint({"git", "github", "numpy", "pandas", "pydantic", "rich"})


def test_a_local_bisect_imports_nothing_for_servers(toy):
    toy.history(100, 50)
    assert imported_by(*toy.ends).isdisjoint({"github", "perfbisect.github", "huggingface_hub"})


def test_plan_builds_nothing_and_learns_from_a_run(toy, cli):
    toy.history(*[100] * 5, *[50] * 4)
    first = cli("plan", *toy.ends, "--json").result
    assert (first["good"], first["bad"], first["commits"], first["candidates"]) == (*toy.ends, 8, 8)
    assert (first["forecast"]["builds"], first["forecast"]["seconds"]) == (5, None)
    assert not toy.noted("built")
    assert cli(*toy.ends).status == 0
    later = cli("plan", "..".join(toy.ends), "--json").result["forecast"]
    assert later["builds"] == 0 and later["seconds"] > 0
    assert cli("clean").status == 0
    assert cli("plan", *toy.ends, "--json").result["forecast"]["builds"] == 5


def test_compare_two_commits_in_either_order(toy, cli):
    toy.history(100, 80)
    ran = cli("compare", *reversed(toy.ends), "--json")
    (metric,) = ran.target["metrics"]
    assert ran.status == 0
    assert [metric[key] for key in ("before", "after", "change")] == pytest.approx([80, 100, 0.25])


def test_compare_one_commit_on_two_targets(toy, cli):
    toy.configure('[targets.bare]\n[targets.boxed]\nwrapper = ["env", "COST=2"]\n')
    toy.history("$((100 / ${COST:-1}))")
    ran = cli("compare", "main", "--target", "bare", "--target", "boxed", "--json")
    (metric,) = ran.target["metrics"]
    assert (ran.target["name"], metric["before_target"]) == ("boxed", "bare")
    assert metric["change"] == pytest.approx(-0.5)


def test_runs_report_and_clean(toy, cli, tmp_path):
    toy.history(100, 50)
    result = cli(*toy.ends, "--json").result
    (home() / "mine").write_text("not perfbisect's")
    assert [(row["run"], row["verdict"]) for row in cli("runs", "--json").result] == [
        (result["run"], "culprit")
    ]
    assert cli("clean").status == 0 and not (home() / "builds").exists()
    assert cli("report", result["run"][:6], "--json", "--out", "out").result == result
    assert cli("clean", "--all").status == 0
    assert [path.name for path in home().iterdir()] == ["mine"]
    assert cli("report", "out/result.json", "--json").result == result
    assert json.loads((tmp_path / "out/result.json").read_text()) == result


def test_a_config_saved_on_windows(toy, cli, tmp_path):
    toy.history(100, 50)
    config = tmp_path / "config.toml"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    ran = cli(*toy.ends)
    assert ran.status == 0 and "config.toml" in ran.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "two versions"),
        ("main~2", "no commit before"),
        ("main~2 >main", ("'>main'", "main~1")),
        ("clean --run a --run b", ("clean", "one run")),
        ("main~2 nowhere", ("'nowhere'", "tag")),
        ("main main", "same"),
        ("main main~2", "older version first"),
        ("stranger main", ("history", "common")),
        ("-x main", ("start", "'-'")),
        ("main~2 main --budgett 1h", "--budget?"),
        ("main~2 main --budget soon", "soon"),
        ("main~2 main --gen-tokens many", ("'many'", "whole number")),
        ("main~2 main --prompt-tokens 0 --gen-tokens 0", "nothing to measure"),
        ("main~2 main --devices a", "GPU indices"),
        ("main~2 main --target big", "no target 'big'"),
        ("main~2 main --metric sped", "no metric 'sped'"),
        ("main~2 main --patch none.patch", "none.patch"),
        ("main~2 main --config none.toml", ("config", "none.toml")),
        ("main~2 main --repo nowhere", "nowhere"),
        ("main~2 main --out journal/below", "not a folder"),
        ("main~2 main --issue owner/repo#1", "GITHUB_TOKEN"),
        ("compare main", "nothing to compare"),
        ("report 123", ("runs", "123")),
    ],
)
def test_bad_input_gets_one_message_before_any_build(toy, cli, words, message):
    toy.history(100, 100, 50)
    toy.repo.git("tag", "stranger", toy.repo.git("commit-tree", "-m", "Unrelated", "HEAD^{tree}"))
    ran = cli(*words.split())
    assert (ran.status, ran.out, toy.noted("built")) == (2, "", [])
    assert ran.err.count("perfbisect: ") == 1 and gives(ran.err, message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[search]\nmin_efect = 0.1", "min_effect"),
        (b"[search]\nmin_effect = 5", "search.min_effect"),
        (b"[search\n", "not valid TOML"),
        (b'[project]\nkind = "custom"', "also needs project.build"),
        ("[search]".encode("utf-16"), "UTF-8"),
        ("[search]".encode("utf-16-le"), "UTF-8"),
        ("# café\n[search]".encode("cp1252"), "UTF-8"),
        (b"[search]\n" + b"#" * 2**20, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_names_the_cause(cli, tmp_path, text, message):
    (tmp_path / "config.toml").write_bytes(text)
    ran = cli("a", "b")
    assert ran.status == 2 and message in ran.err
