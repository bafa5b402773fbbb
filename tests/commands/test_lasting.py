"""A finding lasts to BAD, and stands out from luck. What is seen and not judged is said."""

import random
import re

import pytest

from tests.support.toy import CONFIG

PADDING = "".join(f"# line {number}\n" for number in range(6))


@pytest.fixture
def costs(toy):
    """Commits that set shell variables, each in a file of its own. The speed is 100 less `$cost`."""

    def start(cost, **values):
        launch = 'for part in out/part*.sh; do . "./$part"; done'
        toy.add(f"$((100 - ({cost})))", launch=launch, files=parts(values))

    def parts(values):
        return {f"part_{name}.sh": f"{PADDING}{name}={value}\n{PADDING}" for name, value in values.items()}

    def commit(subject="Work", files=None, **values):
        files = {f"note{len(toy.commits)}.sh": ":\n"} if not (files or values) else files or parts(values)
        toy.commits.append(toy.repo.commit(subject, files))
        return toy.commits[-1]

    def idle(count):
        for _ in range(count):
            commit()

    commit.start, commit.idle = start, idle
    return commit


@pytest.mark.parametrize("fix", ["0", "$((1 - 1))"])
@pytest.mark.parametrize("fixed_first", [True, False])
@pytest.mark.slow(keep=1)
def test_a_fixed_slowdown_is_not_blamed_for_a_later_one(toy, cli, costs, fix, fixed_first):
    costs.start("a + b", a=0, b=0)
    fixed = costs(a=20)
    costs.idle(6)
    made = {name: costs(**{name: {"a": fix, "b": 20}[name]}) for name in ("ab" if fixed_first else "ba")}
    costs.idle(1)

    ran = cli(*toy.ends, "--json")

    assert ran.blamed == [[made["b"]]]
    assert [(dip["first_seen"], dip["gone_by"]) for dip in ran.target["dips"]] == [(fixed, made["a"])]


def test_a_fix_is_followed_through_a_rename(toy, cli, costs):
    costs.start("a + b", a=0, b=0)
    costs(a=20)
    costs.idle(6)
    slow = (toy.repo.path / "part_a.sh").read_text()
    costs(files={"part_a.sh": None, "part_moved.sh": slow})
    costs(files={"part_moved.sh": slow.replace("a=20", "a=0")})
    lasting = costs(b=20)
    assert cli(*toy.ends, "--json").blamed == [[lasting]]


def test_a_change_that_lands_again_is_blamed_there(toy, cli, costs):
    costs.start("a", a=0)
    first = costs("Use the new kernel", a=20)
    costs.idle(6)
    costs(a=0)
    again = costs("Second try", a=20)
    costs.idle(1)

    ran = cli(*toy.ends, "--json")

    assert ran.blamed == [[again]] and ran.target["findings"][0]["first_landing"] == first
    text = cli(*toy.ends).out
    assert first[:9] in text and "Use the new kernel" in text


def test_a_revert_that_recovers_nothing_withdraws_a_finding(toy, cli, costs):
    costs.start("a * enabled + b", a=0, b=0, enabled=1)
    withdrawn = costs(a=20)
    costs.idle(6)
    costs(enabled=0)
    lasting = costs(b=20)
    costs.idle(1)

    ran = cli(*toy.ends, "--json")

    assert ran.blamed == [[lasting]]
    assert [(each["commit"], each["reason"]) for each in ran.target["dismissed"]] == [(withdrawn, "revert")]
    assert {probe["commit"] for probe in ran.target["probes"]} <= set(toy.commits)
    news = re.findall(r"(Confirmed|Withdrawn): (\w+)", ran.err)
    assert news == [("Confirmed", withdrawn[:9]), ("Withdrawn", withdrawn[:9]), ("Confirmed", lasting[:9])]


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.slow(keep=1)
def test_a_revert_that_conflicts_is_made_in_the_other_files(toy, cli, costs, is_fixed):
    costs.start("a * enabled + b", a=0, b=0, enabled=1)
    first = costs(files={"part_a.sh": "a=20\n", "version": "0\n"})
    for version in range(1, 20):
        files = {"version": f"{version}\n", "part_version.sh": f"version={version}\n"}
        changes = {10: {"part_enabled.sh": "enabled=0\n"}, 13: {"part_b.sh": "b=20\n"}} if is_fixed else {}
        costs(files=files | changes.get(version, {}))

    ran = cli(*toy.ends, "--json")

    assert ran.blamed == [[toy.commits[14] if is_fixed else first]]
    assert (ran.target["builds"] > 12) == is_fixed and not ran.target["findings"][0]["revert_failed"]


def test_a_revert_that_cannot_be_made_is_said(toy, cli, costs):
    costs.start("a", a=0)
    culprit = costs(a=20)
    costs(a="$((10 + 10))")
    ran = cli(*toy.ends, "--json")
    assert ran.blamed == [[culprit]] and ran.target["findings"][0]["revert_failed"]


def test_of_two_commits_that_each_suffice_neither_is_the_answer(toy, cli, costs):
    costs.start("20 * (a || b)", a=0, b=0)
    first = costs(a=1)
    costs.idle(2)
    second = costs(b=1)
    costs.idle(1)

    ran = cli(*toy.ends, "--json")

    assert (ran.status, ran.blamed, ran.target["obstacle"]) == (4, [], "masked")
    assert ran.target["remaining"][0]["bad"] == second
    text = cli(*toy.ends).out
    assert first[:9] in text and "-20.0%" in text and "same command" not in text


def test_a_step_is_not_withdrawn_because_a_larger_one_dwarfs_it(toy, cli, costs):
    costs.start("100 - 100000 / (100 + a + b)", a=0, b=0)
    small, large = costs(a=20), costs(b=2000)
    assert cli(*toy.ends, "--json").blamed == [[small], [large]]


@pytest.mark.slow
def test_a_stopped_run_does_not_name_a_commit_whose_revert_is_unmeasured(toy, cli, costs):
    costs.start("a + b", a=0, b=0)
    costs(a=20)
    costs.idle(2)
    costs(a=0)
    lasting = costs(b=20)
    named = []
    while not named:
        toy.configure("[search]\nmax_launches = 12\n")
        named = cli(*toy.ends, "--json").blamed
    assert named == [[lasting]]


def lucky_speeds(seed, step):
    luck = random.Random(seed)
    return [f"{(step if place >= 20 else 100) * luck.uniform(0.96, 1.04):.2f}" for place in range(33)]


def test_only_the_step_that_stands_out_from_the_builds_is_named(toy, cli):
    commits = toy.history(*lucky_speeds(1, 82))
    ran = cli(*toy.ends, "--json")
    assert ran.blamed == [[commits[20]]]
    assert 0.01 < ran.target["variation"]["speed"] < 0.035
    assert "vary" in cli(*toy.ends).out


def test_ends_that_differ_by_luck_alone(toy, cli):
    toy.history("103.50", *lucky_speeds(2, 100), "96.50")
    ran = cli(*toy.ends, "--json")
    assert (ran.status, ran.blamed) == (1, []), ran.target.get("stopped")
    assert ran.target["variation"]["speed"] > 0.01
    assert "harmless" in cli(*toy.ends).out.splitlines()[0]


@pytest.mark.parametrize(
    ("speeds", "status", "verdict"),
    [((10, 10, 9, 9), 4, "inconclusive"), ((14, 13, 13, 12, 11, 11, 10), 1, "gradual")],
)
def test_one_in_the_last_digit_is_no_step(toy, cli, speeds, status, verdict):
    toy.history(*speeds)
    ran = cli(*toy.ends, "--json")
    assert (ran.status, ran.target["verdict"]) == (status, verdict)
    assert "too few digits" in ran.target["notices"][0]
    assert "same command" not in cli(*toy.ends).out


@pytest.mark.parametrize("speeds", [("10.00", "9.00"), ("10", "9.0001"), ("1.00e1", "9.00e0")])
def test_the_same_step_with_more_digits_is_named(toy, cli, speeds):
    commits = toy.history(*speeds)
    ran = cli(*toy.ends, "--json")
    assert (ran.blamed, ran.target["notices"]) == ([[commits[1]]], [])


@pytest.mark.parametrize("command", [(), ("compare",)])
@pytest.mark.parametrize("row", ["b2 speed: 50", "b speed: NaN", "b speed: n/a"])
@pytest.mark.slow(keep=2)
def test_a_row_at_one_end_only_gets_a_notice(toy, cli, command, row):
    (toy.folder / "config.toml").write_text(
        CONFIG.format(workload="").replace("'speed:", "'^(?P<n>\\w+) speed:")
    )
    for other in ("b speed: 100", row):
        toy.add(1, launch=f"echo a speed: 100; echo {other}")
    notices = cli(*command, *toy.ends, "--json").target["notices"]
    assert "Not compared" in notices[0] and "`speed:n=b`" in notices[0]
    assert len(notices) == 1 + row.startswith("b2")


def every(count, toy):
    """A shell condition that holds at one launch in `count`."""
    return f"echo >> {toy.folder}/count; [ $(($(wc -l < {toy.folder}/count) % {count})) = 0 ]"


def test_crashes_that_pass_on_retry_are_counted(toy, cli):
    toy.add(100)
    crashing = toy.add(80, launch=f"{every(3, toy)} && echo >> {toy.folder}/crashes && kill -SEGV $$")

    ran = cli(*toy.ends, "--json")

    crashes = len((toy.folder / "crashes").read_text())
    assert [probe["failed_launches"] for probe in ran.target["probes"]] == [0, crashes]
    assert f"{crashes} at {crashing[:9]}" in cli(*toy.ends).out


def test_a_share_of_slow_launches_is_reported(toy, cli):
    toy.add(100)
    toy.add("${speed:-100}", launch=f"{every(7, toy)} && speed=50")

    ran = cli(*toy.ends, "--json")

    slow = ran.target["slow_launches"]
    count, launches = slow["bad"]
    assert (ran.status, slow["good"], count) == (1, [0, launches], launches // 7) and count >= 5
    assert slow["change"] == pytest.approx(-0.5)
    assert f"{count} of {launches}" in cli("report", "last").out.splitlines()[0]


def test_equal_ends_that_cannot_run_are_an_error(toy, cli):
    toy.add("$(cat data)", files={"data": "100\n"})
    toy.commits.append(toy.repo.commit("Slower", {"data": "50\n"}))
    assert cli(*toy.ends).status == 3
