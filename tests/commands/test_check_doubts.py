"""What a usual launch hides is no pass in `check`, and leads the answer of `compare`."""

import pytest

from tests.support.messages import gives
from tests.support.toy import CONFIG

BOTH_ROWS = "echo a speed: 100.00; echo b speed: 100.00"


@pytest.fixture
def sides(toy):
    """Commits two scripts. In each, `$n` counts its own launches."""
    config = CONFIG.format(workload="").replace("'speed: ", "'^(?P<row>\\w+) speed: ")
    (toy.folder / "config.toml").write_text(config)

    def commit(*scripts):
        for number, script in enumerate(scripts):
            count = toy.folder / f"count{number}"
            toy.add(0, files={"bench.sh": f"echo >> {count}; n=$(wc -l < {count})\n{script}\n"})
        return toy.ends

    return commit


def kinds(ran):
    return [doubt["kind"] for doubt in ran.target["doubts"]]


FAULTS = {
    "slow": ("slow_launches", "echo a speed: 100.00; echo b speed: $((n % 9 ? 100 : 20)).00"),
    "crash": ("failures", f"[ $((n % 3)) = 0 ] && exit 139; {BOTH_ROWS}"),
    "row gone": ("lost_rows", "echo a speed: 100.00"),
    "row renamed": ("lost_rows", "echo a speed: 100.00; echo c speed: 50.00"),
    "row not a number": ("lost_rows", "echo a speed: 100.00; echo b speed: nan"),
    "row gone at times": ("lost_rows", "echo a speed: 100.00; [ $((n % 4)) = 0 ] || echo b speed: 100.00"),
    "too fast": ("huge_gap", "echo a speed: 100.00; echo b speed: 30000.00"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_change_alone_is_no_pass(sides, cli, fault):
    kind, script = FAULTS[fault]
    good, bad = sides(BOTH_ROWS, script)
    ran = cli("check", bad, "--base", good, "--json")
    assert (ran.status, kinds(ran)) == (4, [kind])
    headline = cli("report", "last").out.splitlines()[0]
    assert headline.startswith("Undecided:") and ran.target["stopped"].replace("`", "") in headline


@pytest.mark.parametrize("fault", ["slow", "crash", "row gone", "too fast"])
def test_compare_leads_with_it_on_either_side(sides, cli, fault):
    kind, script = FAULTS[fault]
    ran = cli("compare", *sides(script, BOTH_ROWS), "--json")
    assert (ran.status, kinds(ran)) == (0, [kind])
    headline = cli("report", "last").out.splitlines()[0]
    assert (
        headline.startswith("Compared:") and ran.target["doubts"][0]["summary"].replace("`", "") in headline
    )


@pytest.mark.parametrize("fault", ["slow", "crash", "row gone at times"])
def test_a_fault_that_the_base_has_too_passes(sides, cli, fault):
    good, bad = sides(FAULTS[fault][1], FAULTS[fault][1])
    assert cli("check", bad, "--base", good).status == 0


def test_a_gap_that_is_real_can_be_allowed(sides, cli):
    good, bad = sides(BOTH_ROWS, FAULTS["too fast"][1])
    assert "--allow-huge-gap" in cli("check", bad, "--base", good).out
    assert cli("check", bad, "--base", good, "--allow-huge-gap").status == 0


def test_a_row_that_the_first_launches_lack_is_judged(sides, cli):
    good, bad = sides(*(f"echo a speed: 100.00; [ $n = 1 ] || echo b speed: {x}.00" for x in (100, 50)))
    assert cli("check", bad, "--base", good).status == 1


@pytest.mark.parametrize(("before", "after", "status"), [(5, 5, 4), (5, 9, 0), (100, 10, 1), (40, 40, 0)])
def test_rounding_counts_where_it_hides_the_bound(sides, cli, before, after, status):
    good, bad = sides(f"echo a speed: {before}", f"echo a speed: {after}")
    ran = cli("check", bad, "--base", good, "--json")
    assert (ran.status, kinds(ran)) == (status, ["digits"] if status == 4 else [])
    if status == 0:
        assert ran.target["largest_possible"]["speed:row=a"] <= ran.target["metrics"][0]["interval"][0] + 1e-9


def test_a_pass_of_one_metric_names_it_and_the_slower_rows(sides, cli):
    good, bad = sides(BOTH_ROWS, "echo a speed: 100.00; echo b speed: 50.00")
    ran = cli("check", bad, "--base", good, "--metric", "speed:row=a")
    headline = ran.out.splitlines()[0]
    assert ran.status == 0 and gives(headline, ("No slowdown", "speed:row=a", "-50.0%"))
    headline = cli(good, bad, "--metric", "speed:row=a").out.splitlines()[0]
    assert gives(headline, ("speed:row=a", "-50.0%"))


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("echo 42", "echo 42", 0),
        ("echo 42", "echo 42; exit 1", 1),
        ("echo 42", "no-such-program", 1),
        ("no-such-program", "echo 42", 4),
    ],
)
def test_outputs_that_differ_or_cannot_be_had_are_no_pass(toy, cli, before, after, status):
    toy.configure(workload='check = "sh out/answer.sh"')
    good, bad = (toy.add("100.00", files={"answer.sh": script}) for script in (before, after))
    assert cli("check", bad, "--base", good, "--explain").status == status


@pytest.mark.parametrize(("find", "other", "speed"), [("faster", "slower", 55), ("slower", "faster", 145)])
def test_a_change_the_other_way_is_in_the_headline(toy, cli, find, other, speed):
    toy.history("100.00", f"{speed}.00")
    said = cli(*toy.ends, "--find", find).out
    headline = said.splitlines()[0]
    assert other in headline and f"100 → {speed}" in headline and "still possible" not in headline
    assert f"perfbisect {toy.ends[0][:12]} {toy.ends[1][:12]} --find {other}" in said


def test_compare_advises_a_bisect_only_if_there_are_commits_between(toy, cli):
    first, second, third = toy.history("100.00", "50.00", "50.00")
    assert "finds the commit" not in cli("compare", first, second).out
    assert "finds the commit" in cli("compare", first, third).out
