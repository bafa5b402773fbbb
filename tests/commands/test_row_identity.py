"""A custom project's rows are compared with themselves: not merged, not lost to a new name, not dropped."""

from pathlib import Path

import pytest

CONFIG = """[project]
kind = "custom"
repo = "repo"
build = "true"
keep = ["bench.sh"]
[workload]
command = "sh bench.sh"
[[workload.metrics]]
name = "time"
unit = "ms"
better = "lower"
"""
UNLABELLED = "pattern = 'time: (?P<value>[0-9.]+)'"
LABELLED = r"pattern = '^(?P<bench>\w+) time: (?P<value>[0-9.]+)'"


@pytest.fixture
def checked(repo, cli):
    def check(before, after, pattern=UNLABELLED):
        """The script fails unless each launch gets a fresh folder."""
        Path("config.toml").write_text(CONFIG + pattern)
        base, change = (
            repo.commit(f"Version {n}", {"bench.sh": f"mkdir out || exit 1\ncat <<END\n{text}\nEND\n# {n}\n"})
            for n, text in enumerate([before, after])
        )
        return cli("check", change, "--base", base, "--json")

    return check


def rows(form, **times):
    lines = (form.format(name=name, size=10 * n) for n, name in enumerate(times, 1))
    return "\n".join(f"{line}time: {time}.00" for line, time in zip(lines, times.values(), strict=True))


def metrics(ran):
    return [metric["metric"] for metric in ran.target["metrics"]]


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("== {name} ==\n", "time:row=hash"),
        ("# Benchmark: {name}\n# Fork: 1 of 1\n", "time:row=hash"),
        ("Running {name}\n", "time:under=Running hash"),
        ("fib {size} ", "time:fib=30"),
        ("", "time:place=3/3"),
    ],
)
def test_a_slower_section_is_not_hidden_in_a_median(checked, form, name):
    ran = checked(rows(form, encode=100, decode=200, hash=300), rows(form, encode=100, decode=200, hash=400))
    assert ran.status == 1
    assert [finding["metric"] for finding in ran.target["findings"]] == [name]


@pytest.mark.parametrize("form", ["[{name}]\n", "{name} ", "{name}\n", "fib {size} "])
def test_a_second_benchmark_leaves_the_first_compared(checked, form):
    ran = checked(rows(form, encode=100), rows(form, encode=100, decode=900))
    assert (ran.status, len(metrics(ran))) == (0, 1)


def test_a_median_of_more_unlike_rows_is_refused_with_the_names(checked):
    ran = checked(rows("", a=100, b=200), rows("", a=100, b=200, c=900))
    assert ran.status == 3
    assert "time:place=1/2" in ran.err


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (rows("id=call-$(mktemp -u XXXXXXXXXX) ", a=100, b=100, c=100),) * 2,
        (rows("", cold=900, b=100, c=100), rows("", cold=900, b=100, c=100, d=100)),
        (rows("run {size} ", a=100, b=900, c=50),) * 2,
    ],
)
def test_repetitions_keep_the_plain_name(checked, before, after):
    ran = checked(before, after)
    assert (ran.status, metrics(ran)) == (0, ["time"])


def test_a_rise_from_zero_is_no_pass(checked):
    before, after = rows("{name} ", a=0, b=100, idle=0), rows("{name} ", a=95, b=100, idle=0, new=100)
    ran = checked(before, after, LABELLED)
    [doubt] = ran.target["doubts"]
    assert (ran.status, doubt["kind"], doubt["metrics"]) == (4, "from_zero", ["time:bench=a"])


@pytest.mark.parametrize("pattern", [LABELLED, UNLABELLED])
def test_only_a_certain_spread_is_left_out_and_it_is_named(checked, pattern):
    before, after = (rows("{name} ", norm=100, norm_rms=x, rope=50, rope_stddev=x) for x in (90, 270))
    ran = checked(before, after, pattern)
    [finding] = ran.target["findings"]
    assert "rms" in finding["metric"]
    assert any("stddev" in notice for notice in ran.target["notices"])
