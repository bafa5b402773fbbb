"""A benchmark that rescales its figures, prints spreads and zeros, or repeats a name."""

import json
from pathlib import Path

import pytest

CONFIG = """[project]
kind = "custom"
repo = "repo"
build = "true"
keep = ["printed"]
[workload]
command = "cat printed"
[[workload.metrics]]
name = "time"
better = "lower"
"""
ROWS = r"pattern = '^(?P<bench>\w+): (?P<value>[0-9.]+)'" + "\n"


@pytest.fixture
def history(repo):
    def make(metric, before, after):
        """Four commits, of which the third is the first to print `after`."""
        Path("config.toml").write_text(CONFIG + metric)
        texts = [before, before, after, after]
        return [repo.commit(f"Version {n}", {"printed": f"{text}\n# {n}\n"}) for n, text in enumerate(texts)]

    return make


def google(time, unit, spread):
    rows = [("BM_x_mean", time), ("BM_x_stddev", spread)]
    fields = {"run_type": "aggregate", "time_unit": unit}
    return json.dumps({"benchmarks": [{"name": name, "real_time": x, **fields} for name, x in rows]})


def sizes(last):
    scores = enumerate([10.25, 20.25, last], 1)
    return json.dumps([{"id": "hash", "params": {"size": size}, "score": score} for size, score in scores])


GOOGLE = 'json = "benchmarks.*.real_time"\nlabels = ["name"]\nunit = "ns"'


@pytest.mark.parametrize(
    ("metric", "before", "after", "name", "change"),
    [
        (ROWS + 'unit = "ns"', "a: 400.0 ns", "a: 5.000 us", "time:bench=a", 11.5),
        (ROWS, "a: 900.0 us", "a: 2.700 ms", "time:bench=a", 2),
        (ROWS + 'unit = "s/it"', "a: 2.000it/s", "a: 2.000s/it", "time:bench=a", 3),
        (GOOGLE, google(900.25, "ns", 9), google(1.8005, "us", 1), "time:name=BM_x_mean", 1),
        (
            'json = "*.score"\nlabels = ["id", "params.size"]',
            sizes(30.25),
            sizes(60.5),
            "time:id=hash,params.size=3",
            1,
        ),
        ('json = "*.score"\nlabels = ["id"]', sizes(30.25), sizes(60.5), "time:id=hash,params.size=3", 1),
        (ROWS + 'unit = "ms"', "a: 100.0 ms\nb: 0.00 ms", "a: 150.0 ms\nb: 0.00 ms", "time:bench=a", 0.5),
    ],
)
def test_a_slowdown_is_found_at_its_true_size(history, cli, metric, before, after, name, change):
    commits = history(metric, before, after)
    ran = cli(commits[0], commits[-1], "--json")
    [finding] = ran.target["findings"]
    assert (finding["commits"], finding["metric"]) == ([commits[2]], name)
    assert finding["change"] == pytest.approx(change)


@pytest.mark.parametrize(
    ("metric", "before", "after"),
    [
        (ROWS + 'unit = "ms"', "a: 3.000 ms", "a: 250.0 us"),
        (ROWS, "a: 3.000 ms", "a: 250.0 us"),
        (GOOGLE, google(1000.25, "ns", 5), google(1000.25, "ns", 9)),
        (ROWS + 'unit = "ms"', "a: 3.000 first", "a: 3.000 again"),
    ],
)
def test_no_commit_is_blamed_for_how_a_figure_is_printed(history, cli, metric, before, after):
    commits = history(metric, before, after)
    ran = cli(commits[0], commits[-1], "--json")
    assert (ran.status, ran.blamed) == (1, [])


def test_a_larger_unit_brings_its_coarser_rounding(history, cli):
    commits = history(ROWS + 'unit = "us"', "a: 950 us", "a: 1 ms")
    ran = cli(commits[0], commits[-1], "--json")
    assert ran.blamed == []
    assert "too few digits" in ran.out


def test_check_does_not_pass_a_slowdown_in_a_larger_unit(history, cli):
    commits = history(ROWS + 'unit = "us"', "a: 900.00 us", "a: 2.700 ms")
    ran = cli("check", commits[-1], "--base", commits[0], "--json")
    assert ran.status == 1
    assert ran.target["metrics"][0]["after"] == pytest.approx(2700)


def test_a_row_that_becomes_zero_is_lost_and_not_faster(history, cli):
    commits = history(ROWS + 'unit = "ms"', "a: 100.0\nb: 50.00", "a: 100.0\nb: 0.00")
    ran = cli("compare", commits[0], commits[-1], "--json")
    assert [metric["metric"] for metric in ran.target["metrics"]] == ["time:bench=a"]
    assert "time:bench=b" in ran.out


@pytest.mark.parametrize(
    ("unit", "before", "after"),
    [
        ("ms", "ms", "MB"),
        ("ms", "ms", "jiffies"),
        ("ms", "ms", "ops/s"),
        ("ms", "ms/token", "ms/batch"),
        ("cycles", "cycles", "ticks"),
        ("", "it/s", "s/it"),
    ],
)
def test_a_unit_that_changes_and_cannot_be_converted_is_refused(history, cli, unit, before, after):
    commits = history(ROWS + f'unit = "{unit}"', f"a: 3.000 {before}", f"a: 250.0 {after}")
    ran = cli(commits[0], commits[-1])
    assert ran.status == 2
    assert all(part in ran.err for part in ("cannot be converted", f"`{before}`", f"`{after}`"))
