"""Stored launches are reused while the benchmark still shows what they show, and no longer."""

import time

import pytest

from perfbisect.commands.run import Generations

STEP = (100, 100, 100, 50, 50)
FLAT = (100,) * 5
ANEW = "no longer hold"


@pytest.fixture
def show(toy):
    """Five commits, whose speeds come from files that no config names. Each speed is a shell word."""
    for version in range(5):
        toy.add("$speed", launch=f". {toy.folder}/shown{version}")

    def set_speeds(*speeds):
        for version, speed in enumerate(speeds):
            text = "exit 1" if speed is None else f"speed={speed}.00"
            (toy.folder / f"shown{version}").write_text(f"{text}\n")
        toy.journal.write_text("")

    return set_speeds


def culprits(toy, ran):
    return [toy.commits.index(commits[-1]) for commits in ran.blamed]


@pytest.mark.parametrize(
    ("then", "now", "blamed"),
    [
        (FLAT, STEP, [3]),
        (STEP, (100, 50, 50, 50, 50), [1]),
        (STEP, FLAT, []),
        (STEP, (100, 100, 100, 70, 70), [3]),
        (STEP, (100, 70, 70, 50, 50), [1, 3]),
        ((100, 100, None, 50, 50), (100, 100, 50, 50, 50), [2]),
        (STEP, (100, 100, None, 50, 50), [3]),
    ],
    ids=["appears", "moves", "goes", "shrinks", "splits", "a commit runs again", "a commit fails"],
)
@pytest.mark.slow(keep=2)
def test_a_bisect_begins_anew_when_the_step_has_changed(toy, show, cli, then, now, blamed):
    show(*then)
    first = cli(*toy.ends, "--json")
    show(*now)
    second = cli(*toy.ends, "--json")
    assert culprits(toy, second) == blamed
    assert second.target["metrics"][0]["after"] == pytest.approx(now[-1])
    assert second.result["run"] != first.result["run"]
    assert ANEW in second.err and ANEW in " ".join(second.result["notices"])
    assert cli("report", first.result["run"], "--json").blamed == first.blamed


def test_a_machine_that_drifted_keeps_its_work_and_a_report_launches_nothing(toy, show, cli):
    show(*STEP)
    first = cli(*toy.ends, "--json")
    show(60, 60, 60, 30, 30)
    assert cli("report", "last").status == 0 and not toy.noted("launched")
    second = cli(*toy.ends, "--json")
    assert (second.result["run"], second.target["launches"]) == (
        first.result["run"],
        first.target["launches"],
    )
    assert sorted(toy.noted("launched")) == [0, 2, 3, 4] and not toy.noted("built")


def test_one_stalled_launch_throws_nothing_away(toy, show, cli):
    show(*STEP)
    first = cli(*toy.ends, "--json")
    (toy.folder / "shown0").write_text(f"speed=100.00; mkdir {toy.folder}/stalled && speed=20.00\n")
    assert cli(*toy.ends, "--json").result["run"] == first.result["run"]


def test_compare_begins_anew_when_a_row_appears(toy, show, cli):
    config = toy.folder / "config.toml"
    config.write_text(config.read_text().replace("'speed: ", r"'(?P<row>\w*)speed: "))
    show(*FLAT)
    assert len(cli("compare", *toy.ends, "--json").target["metrics"]) == 1
    for version in (0, 4):
        (toy.folder / f"shown{version}").write_text(f"speed=100.00; echo otherspeed: 9{version}.00\n")
    assert len(cli("compare", *toy.ends, "--json").target["metrics"]) == 2


def test_resuming_an_unfinished_run_begins_anew_too(toy, show, cli):
    toy.configure("[search]\nmax_launches = 14\n")
    show(*STEP)
    assert cli(*toy.ends).status == 4
    toy.configure()
    show(100, 50, 50, 50, 50)
    resumed = cli("resume", "--json")
    assert culprits(toy, resumed) == [1] and ANEW in resumed.err


@pytest.mark.parametrize(
    ("speed", "words", "status"),
    [(None, [], 3), ("$(sleep 60)", ["--budget", "2s"], 4)],
    ids=["fails", "slow"],
)
def test_launches_that_cannot_be_checked_are_neither_replayed_nor_lost(toy, show, cli, speed, words, status):
    show(*STEP)
    first = cli(*toy.ends, "--json")
    show(*[speed] * 5)
    unchecked = cli(*toy.ends, *words, "--json")
    assert (unchecked.status, unchecked.blamed) == (status, [])
    assert cli("report", "last", "--json").blamed == first.blamed
    show(*STEP)
    assert cli(*toy.ends, "--json").result["run"] == first.result["run"]


def test_a_finished_check_measures_anew_and_an_unfinished_one_goes_on(toy, show, cli):
    words = "check", toy.commits[-1], "--base", toy.commits[0], "--json"
    show(*FLAT)
    passed = cli(*words)
    toy.journal.write_text("")
    again = cli("resume", "--json")
    assert (passed.status, again.status) == (0, 0) and again.result["run"] != passed.result["run"]
    assert len(toy.noted("launched")) >= passed.target["launches"]

    show(*STEP)
    toy.configure("[search]\nmax_launches = 8\n")
    stopped = cli(*words)
    toy.configure()
    finished = cli(*words)
    assert (stopped.status, finished.status) == (4, 1) and finished.result["run"] == stopped.result["run"]


def test_the_other_search_starts_from_the_launches_of_the_ends(toy, show, cli):
    show(*STEP)
    wrong_way = cli(*toy.ends, "--find", "faster", "--json")
    assert wrong_way.target["verdict"] == "not_reproduced"
    toy.journal.write_text("")
    ran = cli(*toy.ends, "--json")
    assert culprits(toy, ran) == [3]
    assert ran.target["launches"] >= len(toy.noted("launched")) - 2 + 12


def test_the_other_search_takes_no_launches_that_are_outdated(toy, show, cli):
    show(*STEP)
    cli(*toy.ends, "--find", "faster")
    show(*FLAT)
    ran = cli(*toy.ends, "--json")
    assert ran.target["verdict"] == "not_reproduced" and ran.target["metrics"][0]["change"] == 0


def test_a_finished_run_builds_again_only_what_it_launches(toy, cli):
    toy.history(100, 100, None, 100, 100, 100, 100, 50, 50, 50, 50, 50, 50)
    first = cli(*toy.ends, "--json")
    assert cli("clean").status == 0
    toy.journal.write_text("")

    second = cli(*toy.ends, "--json")

    assert (second.blamed, second.target["launches"]) == (first.blamed, first.target["launches"])
    assert sorted(toy.noted("built")) == sorted(set(toy.noted("launched"))) == [0, 6, 7, 12]


def test_an_end_that_has_to_be_built_again_is_not_given_up_for_one_failure(toy, cli, tmp_path):
    toy.add(100, build=f"test ! -e {tmp_path}/broken")
    toy.add(50)
    first = cli(*toy.ends, "--json")
    assert cli("clean").status == 0
    (tmp_path / "broken").touch()
    assert cli(*toy.ends).status == 3
    (tmp_path / "broken").unlink()
    mended = cli(*toy.ends, "--json")
    assert (mended.blamed, mended.result["run"]) == (first.blamed, first.result["run"])


def test_the_budget_does_not_begin_anew_with_the_run(toy, show, cli, monkeypatch):
    show(*FLAT)
    cli("compare", *toy.ends)
    show(*STEP)
    give_up = Generations.give_up
    monotonic = time.monotonic

    def give_up_an_hour_later(*args):
        give_up(*args)
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)

    monkeypatch.setattr(Generations, "give_up", give_up_an_hour_later)
    ran = cli("compare", *toy.ends, "--budget", "30m", "--json")

    assert ANEW in ran.err and (ran.status, ran.target["launches"]) == (4, 0)
    assert "The time budget is spent" in ran.target["stopped"]
