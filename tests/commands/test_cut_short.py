"""A check or a comparison that its budget ends still shows what it has measured."""

import pytest

from perfbisect.errors import OutOfBudget
from perfbisect.lab.runner import Runner


@pytest.mark.parametrize("launches", [6, 10, 14])
def test_an_undecided_check_shows_the_gap_so_far(toy, cli, launches):
    toy.configure(f"[search]\nmax_launches = {launches}\n")
    base = toy.add("110.00")
    toy.add("38.00")
    ran = cli("check", "--base", base)
    headline = ran.out.splitlines()[0]
    assert ran.status == 4 and headline.startswith("Undecided") and "110 → 38" in headline
    assert "Speedup" in ran.out and "0.35" in ran.out


def test_a_comparison_with_no_time_for_its_traced_launch_shows_the_gap(toy, cli, monkeypatch):
    def too_late(*_):
        raise OutOfBudget("The time budget is spent")

    monkeypatch.setattr("perfbisect.lab.own_files.CAN_TRACE", True)
    monkeypatch.setattr(Runner, "traced", too_late)
    ran = cli("compare", toy.add("110.00"), toy.add("38.00"))
    assert ran.status == 4 and "110 → 38" in ran.out.splitlines()[0]
    assert "95% interval" in ran.out
