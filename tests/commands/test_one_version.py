"""`perfbisect BAD` looks back for a GOOD, and bisects from there."""

import signal

import pytest

from perfbisect.commands.preflight import look_back_distances
from tests.support.llama_history import Planned, releases
from tests.support.messages import gives, one_gives
from tests.support.toy import finish, spawn, wait_for


def distances(ran):
    return [older["distance"] for older in ran.target["look_back"]["tried"]]


@pytest.mark.parametrize(
    ("farthest", "expected"), [(1, [1]), (4, [1, 4]), (20, [1, 4, 16, 20]), (128, [1, 4, 16, 32, 64, 128])]
)
def test_the_distances_grow_and_end_at_the_farthest(farthest, expected):
    assert list(look_back_distances(farthest)) == expected


def test_it_steps_back_to_a_faster_commit_and_bisects(toy, cli):
    commits = toy.history(*[100] * 12, *[50] * 8)

    ran = cli(commits[-1], "--json")

    assert (ran.status, ran.blamed, distances(ran)) == (0, [[commits[12]]], [1, 4, 16])
    assert (ran.result["good"], ran.result["commit_count"]) == (commits[3], 16)
    assert min(toy.noted("built")) == 3
    launches = toy.noted("launched")
    again = cli("resume")
    assert again.status == 0 and sorted(toy.noted("launched")[len(launches) :]) == [3, 11, 12, 18, 19]
    assert "16 commits back" in " ".join(cli("report", "last").out.split())


def test_it_can_look_for_a_speed_up(toy, cli):
    commits = toy.history(50, 50, 50, 100, 100, 100)
    assert cli(commits[-1], "--find", "faster", "--json").blamed == [[commits[3]]]


def test_it_says_how_far_it_looked(toy, cli):
    commits = toy.history(40, *[50] * 5)

    ran = cli(commits[-1], "--json")

    assert (ran.status, distances(ran)) == (1, [1, 4, 5])
    text = " ".join(cli("report", "last").out.split())
    assert "3 older commits" in text and "5 commits back" in text
    assert ran.target["look_back"]["limit"] in text


def test_one_broken_commit_does_not_stop_it(toy, cli):
    commits = toy.history(100, 100, 100, 50, None, 50, 50, 50, 50)
    assert cli(commits[-1], "--json").blamed == [[commits[3]]]


def test_it_retreats_from_commits_that_no_longer_work(toy, cli):
    commits = toy.history(*[None] * 12, 100, 100, *[50] * 9)
    ran = cli(commits[-1], "--json")
    assert (ran.blamed, distances(ran)) == ([[commits[14]]], [1, 4, 16, 22, 10])


def test_it_names_what_stopped_it(toy, cli):
    commits = toy.history(None, None, 50, 50)
    ran = cli(commits[-1], "--json")
    assert (ran.status, ran.result["good"]) == (1, commits[2])
    assert gives(ran.target["look_back"]["limit"], (commits[1][:9], "not build"))


@pytest.mark.parametrize(("speeds", "message"), [((100, None), "BAD"), ((None, 50), "No older commit")])
def test_nothing_to_compare_is_an_error(toy, cli, speeds, message):
    ran = cli(toy.history(*speeds)[-1], "--json")
    assert ran.status == 3 and ran.target["error"].startswith(message)


def test_it_stops_at_its_limit_and_goes_on(toy, cli):
    commits = toy.history(*[100] * 3, *[50] * 7)
    toy.configure("[search]\nmax_launches = 6\n")

    stopped = cli(commits[-1], "--json")
    toy.configure()

    assert (stopped.status, distances(stopped), stopped.result["good"]) == (4, [1], commits[-2])
    assert cli(commits[-1], "--json").blamed == [[commits[3]]]


def test_an_interrupt_reports_what_it_has_tried(toy):
    toy.add(100, build=f"touch {toy.folder}/reached; sleep 60")
    commits = toy.history(50, 50)
    process = spawn(commits[-1], "--json")
    wait_for((toy.folder / "reached").exists)
    process.send_signal(signal.SIGINT)
    ran = finish(process)
    assert (ran.status, distances(ran)) == (130, [1])


def test_each_target_finds_its_own(toy, cli):
    commits = toy.history(100, 100, *["$((100 - 50 * EARLY))"] * 4, 50)
    toy.configure("[targets.a]\nenv = { EARLY = '0' }\n[targets.b]\nenv = { EARLY = '1' }\n")

    ran = cli(commits[-1], "--target", "a", "--target", "b", "--json")

    assert [each["findings"][0]["commits"] for each in ran.result["targets"]] == [[commits[6]], [commits[2]]]
    assert "own GOOD" in cli("report", "last").out


def test_the_plan_ends_where_the_flags_stop_working(repo, cli):
    commits = releases(repo)
    own = ["plan", "--repo", repo.path, "--json", "--workload", "server"]

    planned = Planned(cli(*own, "b1008", "--", "--new-kernel"))

    assert (planned.plan["good"], planned.plan["looks_back"]) == (commits[1005], True)
    assert one_gives(planned.plan["notices"], ("b1005", "no --new-kernel"))
    assert "No older commit" in Planned(cli(*own, "b1005", "--", "--new-kernel")).error
    assert gives(Planned(cli(*own, "b1008", "--sweep")).error, ("--sweep", "GOOD"))
