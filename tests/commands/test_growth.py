"""Many metrics, long output and many files."""

import json
import os

import pytest

from perfbisect.git.process import Git
from tests.support.toy import CONFIG, finish, spawn


def rows_that_all_move(toy, count):
    (toy.folder / "config.toml").write_text(
        CONFIG.format(workload="").replace("'speed:", "'(?P<n>\\d+) speed:")
    )
    for speed in (100, 80):
        toy.add(speed, launch=f"seq -f '%g speed: {speed}' {count}")
    return toy.commits[-2:]


def test_a_result_grows_in_proportion_to_its_metrics(toy, cli):
    small, large = (cli(*rows_that_all_move(toy, count), "--json") for count in (70, 210))
    assert len(large.out) < 3 * len(small.out)
    first, *others = large.target["findings"]
    assert len(first["metrics"]) == 210 and len(others) == 209
    assert all(finding["change"] == pytest.approx(-0.2) for finding in others)


def test_each_finding_of_a_usual_result_has_every_metric(toy, cli):
    ran = cli(*rows_that_all_move(toy, 40), "--json")
    assert [len(finding["metrics"]) for finding in ran.target["findings"]] == [40] * 40


def test_json_errors_never_see_the_whole_output(toy, cli, monkeypatch):
    config = CONFIG.format(workload="").replace("pattern = 'speed: (?P<value>\\S+)'", 'json = "speed"')
    (toy.folder / "config.toml").write_text(config)
    for speed in (100, 80):
        document = json.dumps({"other": list(range(50)), "speed": speed}, indent=1)
        toy.add(
            0,
            launch=f"yes '[[0.1, ...]]' | head -300; printf '[\\n%.0s' $(seq 300); echo x; echo '{document}'",
        )
    scanned, error = [], json.JSONDecodeError.__init__
    monkeypatch.setattr(
        json.JSONDecodeError, "__init__", lambda e, *args: scanned.append(len(args[1])) or error(e, *args)
    )

    ran = cli(*toy.ends, "--json")

    assert ran.blamed == [[toy.commits[1]]]
    assert sum(scanned) < 4 * 5000 * ran.target["launches"]


@pytest.mark.slow
def test_explaining_many_files_starts_few_processes(toy, cli, monkeypatch):
    for speed in (100, 80):
        toy.add(speed, files={f"data/{number}": f"{number} {speed}\n" for number in range(400)})
    commands, run = [], Git.run
    monkeypatch.setattr(
        Git, "run", lambda git, *args, **more: commands.append(args) or run(git, *args, **more)
    )

    ran = cli(*toy.ends, "--explain", "--json")

    assert [hunk["path"] for hunk in ran.target["findings"][0]["explanation"]["hunks"]] == ["bench.sh"]
    assert len(commands) < 400


def test_a_plain_bisect_imports_no_large_library_that_it_does_not_use(toy):
    toy.history(100, 50)
    ran = finish(spawn(*toy.ends, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}))
    imported = {line.rpartition("|")[2].strip() for line in ran.err.splitlines()}
    assert ran.status == 0 and "numpy" in imported
    assert imported.isdisjoint({"pandas", "gguf", "github", "huggingface_hub", "requests"})
