"""Metrics that the program counts, and their leeway, through the command line."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from perfbisect.lab import rounds
from perfbisect.projects import custom

METRICS = """
[[workload.metrics]]
name = "reread"
pattern = 'reread: (?P<value>\\S+)'
unit = "tokens"
better = "lower"
"""


@pytest.fixture(autouse=True)
def rereads_are_counted(toy, monkeypatch):
    """A custom benchmark cannot say that a row is a counter, so the test says it."""
    launch = custom.launch_command

    def counting(*args, **options):
        reading = launch(*args, **options)
        counter = replace(reading.values["reread"], is_count=True, leeway=8)
        return replace(reading, values={**reading.values, "reread": counter})

    monkeypatch.setattr(custom, "launch_command", counting)
    toy.configure(METRICS)


def history(toy, tokens, slow_speed="50.00"):
    for each in tokens:
        toy.add(slow_speed if each > 10 else "100.00", launch=f"echo reread: {each}")
    return toy.commits


def test_each_probe_takes_one_launch_and_the_speed_is_judged_at_the_same_commit(toy, cli):
    commits = history(toy, [2, 9, 4, 10, 3, 2, 66, 70, 66])

    ran = cli(*toy.ends, "--first", "--json")

    findings = {finding["metric"]: finding for finding in ran.target["findings"]}
    assert ran.blamed == [[commits[6]]] * 2
    counted = findings["reread"]
    assert (counted["before"], counted["after"], counted["leeway"], counted["share"]) == (2, 66, 8, 1)
    assert counted["is_count"] and counted["is_exact"] and "is_count" not in findings["speed"]
    assert sorted(toy.noted("launched")) == [0, 0, 4, 5, 5, 5, 5, 6, 6, 6, 6, 8, 8]
    assert "reread 2 → 66 tokens" in ran.err and "3200" not in ran.err


def test_the_report_gives_amounts_and_a_lost_cache_is_no_broken_end(toy, cli, tmp_path):
    commits = history(toy, [2, 2, 4000, 4000], slow_speed="0.5000")

    ran = cli(*toy.ends, "--out", tmp_path / "out")

    assert ran.status == 0 and f"Culprit: {commits[2][:9]}" in ran.out
    for text in (ran.out, *((tmp_path / "out" / name).read_text() for name in ("report.md", "report.html"))):
        assert "2 → 4000 tokens" in text and "+3998 tokens" in text and "exact" in text
        assert "199900" not in text and "Where the time moved" not in text and "No profile" not in text


def test_a_gap_within_the_leeway_is_no_gap(toy, cli):
    good, _, bad = history(toy, [2, 2, 10])

    bisected = cli(good, bad, "--json")
    checked = cli("check", bad, "--base", good)
    compared = cli("compare", good, bad)

    assert bisected.target["verdict"] == "not_reproduced" and sorted(toy.noted("built")) == [0, 2]
    assert checked.status == 0 and checked.out.startswith("No slowdown:")
    assert compared.out.startswith("No clear difference") and "within leeway" in compared.out


def test_a_check_fails_in_ten_launches_and_repeats_no_round_for_a_counter(toy, cli, monkeypatch):
    good, bad = history(toy, [2, 66])

    @contextmanager
    def disturbed_after_the_first_round(target):
        yield SimpleNamespace(reason="a game was running" if toy.noted("launched") else None)

    monkeypatch.setattr(rounds, "noting_disturbance", disturbed_after_the_first_round)
    ran = cli("check", bad, "--base", good, "--metric", "reread")

    assert ran.status == 1 and "reread 2 → 66 tokens" in ran.out
    assert len(toy.noted("launched")) == 10
