"""A culprit that changes the benchmark itself is said to do so, in any kind of project."""

import pytest

CONFIG = """[project]
kind = "custom"
build = '''{build}'''
keep = ["*"]
[workload]
command = '''{command}'''
[[workload.metrics]]
name = "speed"
pattern = 'speed: (?P<value>\\S+)'
unit = "t/s"
better = "higher"
"""


@pytest.mark.parametrize(
    ("build", "command", "changed", "is_noted"),
    [
        ("true", "sh bench.sh", "bench.sh", True),
        ("true", "cd perf && sh ./run.sh 2>&1", "perf/run.sh", True),
        ("true", "cat $(find perf/ -type f)", "perf/cases/large", True),
        ("cp src/timing.c timing", "sh ./timing", "src/timing.c", True),
        ("cp src/kernel.c timing", "sh ./timing", "src/kernel.c", False),
        ("cp src/kernel.c src/run.sh", "cd src && sh run.sh", "src/kernel.c", False),
    ],
)
def test_the_note_names_a_file_of_the_command(repo, cli, tmp_path, build, command, changed, is_noted):
    (tmp_path / "config.toml").write_text(CONFIG.format(build=build, command=command))
    good = repo.commit("Start", {changed: "echo speed: 100.00\n"})
    culprit = repo.commit("Double the size", {changed: "echo speed: 50.00\n"})

    ran = cli(good, culprit, "--repo", repo.path, "--json")

    [finding] = ran.target["findings"]
    assert any(f"benchmark itself (`{changed}`)" in note for note in finding["notes"]) == is_noted
