"""What a watch could not judge stays visible on every pass, until it is judged or given up."""

import json
import shutil
import subprocess

import pytest

from perfbisect.system.home import home
from tests.support.toy import CONFIG

ROWS = CONFIG.format(workload="").replace("speed: (?P", r"^(?P<row>\w+): (?P")


def spans(ran):
    return [(span["kind"], span["good"], span["bad"]) for span in ran.target["open_spans"]]


def news(ran):
    return [(each["kind"], each["commits"]) for each in ran.result["news"] if each["is_new"]]


def assert_visible(cli, *words):
    """A further pass, with no new commit, tells of it in each place."""
    ran = cli("watch", *words)
    [folder] = home().glob("runs/watch-*")
    result = json.loads((folder / "result.json").read_text())
    assert (ran.status, result["targets"][0]["verdict"]) == (4, "inconclusive")
    assert result["targets"][0]["remaining"]
    for text in (ran.out, (folder / "report.md").read_text(), (folder / "trends.html").read_text()):
        assert "Not judged" in text and "Nothing changed" not in text


def assert_quiet(cli, *words):
    ran = cli("watch", *words)
    assert (ran.status, ran.out) == (0, "")


@pytest.fixture
def first(toy, cli):
    """The commit of the first pass, which has been made."""
    toy.add("100.00")
    assert cli("watch").status == 0
    return toy.commits[0]


@pytest.fixture
def rows(toy):
    """Adds a commit that prints these rows."""
    (toy.folder / "config.toml").write_text(ROWS)

    def add(**speeds):
        lines = "".join(f"echo {row}: {speed:.2f}\n" for row, speed in speeds.items())
        return toy.add("", files={"bench.sh": f"# {len(toy.commits)}\n{lines}"})

    return add


@pytest.mark.slow
def test_the_first_commit_that_times_out_is_named_on_every_pass(toy, cli, first):
    toy.configure(workload='timeout = "3s"')
    working = toy.add("100.00")
    slow = toy.add("3.33", launch="sleep 60")
    ran = cli("watch", "--json")
    assert spans(ran) == [("broken", working, slow)]
    assert slow[:9] in ran.target["open_spans"][0]["summary"]
    assert news(ran) == [("failure", [slow])]
    assert_visible(cli)


def test_the_commits_before_a_long_breakage_are_judged(toy, cli, first):
    toy.history("100.00", "100.00", "70.00", None, None, None)
    ran = cli("watch", "--json")
    assert ran.blamed == [[toy.commits[3]]]
    assert spans(ran) == [("broken", toy.commits[3], toy.commits[6])]
    assert toy.commits[4][:9] in ran.target["open_spans"][0]["summary"]
    assert_visible(cli)
    toy.add("70.00")
    assert_quiet(cli)


@pytest.mark.parametrize("stage", ["build", "launch"])
def test_a_night_without_network_is_made_up_for_with_no_new_commit(toy, cli, first, tmp_path, stage):
    outage = tmp_path / "outage"
    for speed in ("100.00", "70.00", "70.00", "70.00"):
        toy.add(speed, **{stage: f"[ ! -e {outage} ] || exit 1"})
    outage.touch()
    assert spans(cli("watch", "--json")) == [("broken", first, toy.commits[-1])]
    outage.unlink()
    ran = cli("watch", "--json")
    assert (ran.status, ran.blamed, spans(ran)) == (0, [[toy.commits[2]]], [])
    assert_quiet(cli)


def test_the_commits_after_a_start_that_failed_once_are_judged_later(toy, cli, tmp_path):
    outage = tmp_path / "outage"
    start = toy.add("100.00", launch=f"[ ! -e {outage} ] || exit 1")
    cli("watch")
    culprit = toy.add("70.00")
    toy.add("70.00")
    outage.touch()
    assert spans(cli("watch", "--json")) == [("broken", start, culprit)]
    toy.add("70.00")
    assert_visible(cli)
    outage.unlink()
    ran = cli("watch", "--json")
    assert (ran.status, ran.blamed) == (0, [[culprit]])


def test_a_watch_that_begins_on_a_broken_tip_leaves_nothing_open(toy, cli):
    toy.history(None)
    assert cli("watch").status == 3
    toy.add("100.00")
    assert cli("watch").status == 0
    assert_quiet(cli)


def test_slowdowns_before_and_after_a_rename_are_found(rows, cli):
    rows(a=100, b=100)
    cli("watch")
    halved = rows(a=100, b=50)
    before = rows(a=100, b=50)
    renamed = rows(a=100, b2=50)
    halved_again = rows(a=100, b2=25)
    ran = cli("watch", "--json")
    assert ran.blamed == [[halved], [halved_again]]
    assert spans(ran) == [("lost_rows", before, renamed)]
    rows(a=100, b2=25)
    assert_visible(cli)
    assert_quiet(cli, "--accept", renamed)
    assert_quiet(cli)


def test_a_row_that_returns_is_judged_over_the_commits_that_lacked_it(rows, cli):
    before = rows(a=100, b=100)
    cli("watch")
    broken = rows(a=100, b=float("nan"))
    assert spans(cli("watch", "--json")) == [("lost_rows", before, broken)]
    slower = rows(a=70, b=float("nan"))
    ran = cli("watch", "--json")
    assert (ran.blamed, spans(ran)) == ([[slower]], [("lost_rows", before, broken)])
    back = rows(a=70, b=50)
    ran = cli("watch", "--json")
    assert (news(ran), spans(ran)) == ([("slowdown", [broken, slower, back])], [])


def test_a_new_row_is_judged_from_its_first_commit(rows, cli):
    rows(a=100)
    cli("watch")
    rows(a=100, b=100)
    halved = rows(a=100, b=50)
    ran = cli("watch", "--json")
    assert (ran.status, ran.blamed) == (0, [[halved]])


@pytest.mark.parametrize("options", [(), ("--metric", "speed:row=b")])
def test_the_only_row_is_judged_up_to_its_rename(rows, cli, options):
    rows(b=100)
    cli("watch", *options)
    halved = rows(b=50)
    renamed = rows(b2=50)
    ran = cli("watch", "--json", *options)
    assert ran.blamed == [[halved]]
    assert [span[1:] for span in spans(ran)] == [(halved, renamed)]
    assert_visible(cli, *options)


def test_a_huge_jump_is_no_speed_up_and_hides_no_slowdown(toy, cli, first):
    toy.history("70.00", "70000.00", "70000.00")
    ran = cli("watch", "--json")
    assert news(ran) == [("slowdown", [toy.commits[1]])]
    assert spans(ran) == [("huge_gap", *toy.commits[1:3])]
    assert_visible(cli)
    assert news(cli("watch", "--json", "--allow-huge-gap")) == [("fix", [toy.commits[1]])]


def test_too_few_digits_are_no_quiet_night(toy, cli):
    toy.add("3")
    cli("watch")
    toy.add("3")
    assert spans(cli("watch", "--json")) == [("digits", *toy.commits)]
    assert_visible(cli)


@pytest.mark.parametrize(("fault", "kind"), [("speed=20.00", "slow_launches"), ("exit 1", "failures")])
def test_a_fault_of_some_launches_stays_open_until_it_is_gone(toy, cli, first, tmp_path, fault, kind):
    count = tmp_path / "count"
    every_fifth = f"speed=100.00; echo >> {count}; [ $(($(wc -l < {count}) % 5)) != 0 ] || {fault}"
    faulty = toy.add("$speed", launch=every_fifth)
    assert spans(cli("watch", "--json")) == [(kind, first, faulty)]
    assert_visible(cli)
    toy.add("100.00")
    assert cli("watch").status == 0
    assert_quiet(cli)


def test_what_noise_leaves_open_stays_so_until_the_config_accepts_it(toy, cli, tmp_path):
    def add_noisy(*speeds):
        count = tmp_path / f"count{len(toy.commits)}"
        in_turn = f"echo >> {count}; set -- {' '.join(speeds)}; shift $(($(wc -l < {count}) % $#))"
        return toy.add("$1.00", launch=in_turn)

    first = add_noisy("50", "200")
    cli("watch")
    for _ in range(2):
        tip = add_noisy("50", "100", "200")
        assert spans(cli("watch", "--json")) == [("noise", first, tip)]
    toy.configure(f'[watch]\naccept = "{tip}"')
    assert_quiet(cli)


def test_a_force_push_that_takes_away_the_only_judged_commit_skips_none(toy, cli):
    toy.history("100.00", "100.00")
    cli("watch")
    toy.repo.git("reset", "-q", "--hard", toy.commits[0])
    toy.repo.git("reflog", "expire", "--expire=now", "--all")
    toy.repo.git("gc", "-q", "--prune=now")
    culprit = toy.add("70.00")
    assert cli("watch", "--json").blamed == [[culprit]]


def test_a_branch_with_another_history_stays_open(toy, cli, first):
    toy.repo.git("checkout", "-q", "--orphan", "other")
    root = toy.add("70.00")
    toy.repo.git("branch", "-M", "main")
    assert spans(cli("watch", "--json")) == [("history", first, root)]
    culprit = toy.add("50.00")
    assert cli("watch", "--json").blamed == [[culprit]]
    assert_visible(cli)


def test_a_new_series_skips_no_commit_and_keeps_what_is_open(rows, toy, cli):
    before = rows(a=100, b=100)
    cli("watch")
    lost = rows(a=100)
    cli("watch")
    (toy.folder / "config.toml").write_text(ROWS.replace("bench.sh", "bench.sh again"))
    culprit = rows(a=70)
    rows(a=70)
    ran = cli("watch", "--json")
    assert "new series" in ran.target["notices"][0]
    assert (ran.blamed, spans(ran)) == ([[culprit]], [("lost_rows", before, lost)])


def test_a_target_whose_gpu_is_gone_is_not_passed_over(toy, cli):
    toy.configure("[targets.one]\n[targets.two]")
    first = toy.add("100.00")
    cli("watch")
    toy.configure('[targets.one]\n[targets.two]\nbackend = "cuda"')
    tip = toy.add("100.00")
    ran = cli("watch", "--json")
    [span] = ran.result["targets"][1]["open_spans"]
    assert (ran.status, span["kind"], span["good"], span["bad"]) == (4, "no_device", first, tip)


@pytest.fixture
def checkout(toy, tmp_path):
    """Makes a new clone of the tip alone, as CI does each night. Returns the words that name it."""

    def make():
        shutil.rmtree(tmp_path / "checkout", ignore_errors=True)
        subprocess.run(["git", "clone", "-q", "--depth=1", toy.repo.path.as_uri(), "checkout"], check=True)
        return "--repo", "checkout"

    return make


def test_a_shallow_clone_that_is_made_anew_each_night_finds_each_culprit(toy, cli, checkout, tmp_path):
    toy.history("100.00", "100.00")
    cli("watch", *checkout())
    toy.history("100.00", "50.00", "50.00")
    assert cli("watch", "--json", *checkout()).blamed == [[toy.commits[3]]]
    toy.history("50.00", "100.00")
    assert news(cli("watch", "--json", *checkout())) == [("fix", [toy.commits[3]])]
    assert (tmp_path / "checkout/.git/shallow").read_text().split() == [toy.commits[-1]]


def test_history_that_cannot_be_fetched_stays_open_until_it_can(toy, cli, checkout, tmp_path):
    first = toy.add("100.00")
    cli("watch", *checkout())
    for _ in range(2):
        toy.history("50.00", "50.00")
        words = checkout()
        toy.repo.path.rename(tmp_path / "away")
        assert spans(cli("watch", "--json", *words)) == [("history", first, toy.commits[-1])]
        assert_visible(cli, *words)
        (tmp_path / "away").rename(toy.repo.path)
    ran = cli("watch", "--json", *words)
    assert (ran.status, ran.blamed) == (0, [[toy.commits[1]]])


def test_a_force_push_between_two_shallow_clones_skips_no_commit(toy, cli, checkout):
    toy.history("100.00", "100.00", "100.00")
    cli("watch", *checkout())
    toy.repo.git("reset", "-q", "--hard", toy.commits[1])
    toy.history("50.00", "50.00")
    assert cli("watch", "--json", *checkout()).blamed == [[toy.commits[3]]]


def test_a_small_slide_is_not_called_no_change(toy, cli, first):
    toy.history("99.00", "98.00", "97.00", "96.00")
    assert cli("watch").status == 0
    report = next(home().glob("runs/watch-*/report.md")).read_text()
    assert "No step" in report and "-4.0%" in report
