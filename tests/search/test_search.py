import math
import statistics
from functools import partial
from itertools import count

import numpy as np
import pytest

from benchmarks.simulation import SimulatedLab
from perfbisect.errors import BadInput, OutOfBudget
from perfbisect.search.confirm import is_won, run_trial
from perfbisect.search.outcome import EndFailed, Goal, HugeGap, StopKind
from perfbisect.search.records import BuildCost, Trial
from tests.support.simulated import case_with, lab_for, named, run, trials

DOUBLE = math.log(2)


def rounds(lab):
    return [(each.purpose, list(each.costs)) for each in lab.records().rounds]


def above_good(outcome, commit):
    return outcome.levels[commit]["m0"].cost - outcome.levels["c0"]["m0"].cost


@pytest.mark.parametrize(("find", "sign"), [("slower", 1), ("faster", -1)])
def test_one_step_is_named_and_sized_as_a_plain_cost(find, sign):
    lab = lab_for(case_with({37: 0.2}, sign=sign))
    outcome = run(lab, find=find)
    (step,) = outcome.steps
    assert (outcome.verdict, step.before, step.commits) == ("culprit", "c36", ("c37",))
    assert step.shifts["m0"].change == pytest.approx(sign * 0.2, abs=0.02)
    assert step.share == pytest.approx(1, abs=0.1)
    assert above_good(outcome, "c37") == pytest.approx(sign * 0.2, abs=0.04)
    assert (outcome.remaining, outcome.stopped) == ([], "")
    assert lab.built[:2] == ["c0", "c100"]
    assert ("confirm", "c36", "c37") in [(stage.purpose, stage.low, stage.high) for stage in lab.stages]


def test_a_commit_has_one_speed_in_the_ends_the_steps_and_the_levels():
    outcome = run(lab_for(case_with({1: 0.3, 100: 0.2}), 0.03))
    assert named(outcome) == ["c1", "c100"]
    pairs = [("c0", "c100", outcome.ends), *((it.before, it.commits[-1], it.shifts) for it in outcome.steps)]
    for before, after, shifts in pairs:
        assert shifts["m0"].before == outcome.levels[before]["m0"].cost
        assert shifts["m0"].before + shifts["m0"].change == pytest.approx(outcome.levels[after]["m0"].cost)


def test_a_clear_step_is_confirmed_in_ten_launches_and_little_follows():
    lab = lab_for(case_with({37: 1.6}), 0.0)
    assert named(run(lab)) == ["c37"]
    purposes = [purpose for purpose, nodes in rounds(lab) for _ in nodes]
    assert purposes.count("confirm") == 10
    assert len(purposes) - purposes.index("confirm") <= 14


def test_an_obvious_step_takes_one_launch_a_probe():
    labs = [lab_for(case_with({37: math.log(1.25)}, seed, commits=128)) for seed in range(15)]
    assert all(named(run(lab)) == ["c37"] for lab in labs)
    assert statistics.median(lab.launches for lab in labs) <= 25
    assert max(len(lab.built) for lab in labs) == 9


@pytest.mark.parametrize("shift", [0.06, 0.25, -0.25, 0.7])
def test_a_machine_that_changes_after_the_ends_misleads_nobody(shift):
    class Shifting(SimulatedLab):
        def read(self, variant, shortcut=None):
            state = shift if len(self.built) > 2 else 0
            return {metric: cost + state for metric, cost in super().read(variant, shortcut).items()}

    for culprit in (1, 37, 80, 100):
        outcome = run(lab_for(case_with({culprit: 0.25}, culprit), 0.005, kind=Shifting))
        assert named(outcome) == [f"c{culprit}"]
        assert outcome.steps[0].shifts["m0"].change == pytest.approx(0.25, abs=0.02)
        assert (outcome.dips, outcome.remaining) == ([], [])


def test_a_stalled_probe_costs_no_build_where_builds_are_dear():
    class Stalling(SimulatedLab):
        def read(self, variant, shortcut=None):
            is_first = variant == "c50" and not self.records().count(variant)
            return super().read("c100" if is_first else variant, shortcut)

    builds = {}
    for seconds in (1, 600):
        lab = lab_for(case_with({80: 0.25}), 0.003, kind=Stalling)
        lab.launch_seconds = 1
        lab.history.build_cost = partial(BuildCost, seconds)
        assert named(run(lab)) == ["c80"]
        builds[seconds] = len(lab.built)
    assert builds[600] <= 9 < builds[1]


@pytest.mark.parametrize(("lasting_part", "state"), [(0, -0.3), (0.1, 0)])
def test_a_revert_that_only_seems_faster_keeps_no_fixed_commit_blamed(lasting_part, state):
    class Quickening(SimulatedLab):
        def read(self, variant, shortcut=None):
            shift = state if any("without" in each for each in self.built) else 0
            costs = super().read(variant, shortcut)
            gain = lasting_part if variant == "c100 without c20" else 0
            return {metric: cost + shift - gain for metric, cost in costs.items()}

    case = case_with({20: 1.0, 60: -1.0, 70: 1.0})
    case.history.fixed_at["c20"] = "c60"
    assert named(run(lab_for(case, 0.003, kind=Quickening))) == ["c70"]


def test_first_stops_at_one_commit_and_the_search_can_go_on():
    lab = lab_for(case_with({20: 0.3, 70: 0.1}))
    outcome = run(lab, first=True)
    assert (outcome.verdict, named(outcome), outcome.stop.kind) == ("culprit", ["c20"], StopKind.FIRST)
    assert named(run(lab)) == ["c20", "c70"]


def test_a_dip_in_a_metric_whose_ends_are_alike_waits_for_the_culprit():
    class GivesEveryMetric(SimulatedLab):
        def read(self, variant, shortcut=None):
            return super().read(variant)

    case = case_with({20: 0.3}, metrics=2)
    case.move(40, 0.2, metric=1)
    case.move(70, -0.2, metric=1)
    lab = lab_for(case, np.array([0.02, 0.002]), GivesEveryMetric)
    assert named(run(lab, first=True)) == ["c20"]
    assert len(lab.built) <= 9


def test_a_lost_block_is_not_launched_to_its_end():
    lab = lab_for(case_with({}), 0.0)
    lab.build(["c0", "c1"])
    lab.launch(["c0", "c1"], "search")
    trial = Trial("c0", "c1", "m0", 0.01, 0.006, block=("c0", "c1") * 5)
    lab.records().add_trial(trial)
    run_trial(lab, trial, Goal(), rounds=0)
    assert len(lab.records().rounds_of(trial)) == 2
    assert not is_won(lab.records(), trial, Goal())


def test_a_block_is_apart_by_chance_no_more_often_than_alpha_allows():
    """With no step at all, and a drift that dwarfs `min_effect`."""
    alpha, confirmed = 0.1, 0
    for seed in range(400):
        lab = lab_for(case_with({}, seed), 0.0)
        lab.noise = (np.array([0.5 * launch]) for launch in count())
        lab.build(["c0", "c1"])
        lab.launch(["c0", "c1"], "search")
        trial = lab.begin_trial(Trial("c0", "c1", "m0", 0.01, alpha, block=("c0", "c1") * 3))
        run_trial(lab, trial, Goal(), rounds=0)
        confirmed += is_won(lab.records(), trial, Goal())
    assert 0 < confirmed <= alpha * 400


def test_a_minor_step_in_noise_does_not_outlast_the_search_for_a_large_one():
    labs = [lab_for(case_with({37: 0.6, 70: 0.04}, seed), 0.05) for seed in range(5)]
    assert all("c37" in named(run(lab)) for lab in labs)
    assert max(lab.launches for lab in labs) < 300


def test_a_step_that_only_whole_launches_show_is_found():
    class Blind(SimulatedLab):
        def read(self, variant, shortcut=None):
            return super().read("c0" if shortcut else variant, shortcut)

    for seed in range(5):
        (step,) = run(lab_for(case_with({37: 0.2}, seed), kind=Blind)).steps
        assert step.commits == ("c37",)
        assert step.shifts["m0"].change == pytest.approx(0.2, abs=0.03)


class WarmingUp(SimulatedLab):
    """From c20 on, short launches pay for a warm-up that whole ones do not show."""

    def read(self, variant, shortcut=None):
        extra = 0.15 if shortcut and int(variant[1:]) >= 20 else 0
        return {metric: cost + extra for metric, cost in super().read(variant, shortcut).items()}


def test_a_step_that_only_short_launches_show_is_not_named_and_spoils_no_figure():
    for seed in range(10):
        lab = lab_for(case_with({37: 0.2}, seed), kind=WarmingUp)
        outcome = run(lab)
        assert named(outcome) == ["c37"]
        assert outcome.ends["m0"].change == pytest.approx(0.2, abs=0.03)
        assert lab.launches < 300
        first = run(lab_for(case_with({37: 0.2}, seed), kind=WarmingUp), first=True)
        assert named(first) == ["c37"]


def test_a_noisy_metric_does_not_keep_a_clear_finding_waiting():
    labs = [lab_for(case_with({37: 0.2}, seed, metrics=2), np.array([0.01, 0.15])) for seed in range(9)]
    assert [run(lab).stop for lab in labs] == [None] * 9
    assert statistics.median(lab.launches for lab in labs) <= 150


def test_a_change_the_other_way_is_not_reproduced():
    outcome = run(lab_for(case_with({37: -0.2})))
    assert outcome.verdict == "not_reproduced"
    assert outcome.ends["m0"].high < 0
    assert outcome.largest_possible == {"m0": 0}


def test_two_steps_share_the_gap():
    outcome = run(lab_for(case_with({20: 0.3, 70: 0.1}), 0.003))
    assert named(outcome) == ["c20", "c70"]
    assert [step.share for step in outcome.steps] == pytest.approx([0.75, 0.25], abs=0.04)


@pytest.mark.parametrize("lasting", [10, 45, 80])
def test_a_fixed_dip_is_mentioned_and_is_no_finding(lasting):
    outcome = run(lab_for(case_with({40: 0.4, 60: -0.4, lasting: 0.1})))
    assert named(outcome) == [f"c{lasting}"]
    assert [(dip.first_seen, dip.gone_by) for dip in outcome.dips] == [("c40", "c60")]


@pytest.mark.parametrize("lasting", [10, 45])
def test_a_gain_that_was_lost_again_hides_no_step(lasting):
    outcome = run(lab_for(case_with({40: -0.4, 60: 0.4, lasting: 0.1})))
    assert (named(outcome), outcome.dips) == ([f"c{lasting}", "c60"], [])


def test_a_step_that_was_mostly_fixed_is_named_when_nothing_else_explains_the_gap():
    assert named(run(lab_for(case_with({40: 0.4, 60: -0.35})))) == ["c40"]


def test_a_slide_is_gradual_with_its_curve():
    outcome = run(lab_for(case_with(dict.fromkeys(range(1, 101), 0.001)), 0.005))
    assert (outcome.verdict, outcome.steps) == ("gradual", [])
    assert 0 < outcome.largest_possible["m0"] <= 0.025
    assert above_good(outcome, "c50") == pytest.approx(0.05, abs=0.015)


def test_a_long_broken_stretch_is_crossed_in_few_builds():
    case = case_with({950: 0.2}, commits=1000)
    case.history.unbuildable.update(case.nodes(range(100, 900)))
    lab = lab_for(case)
    assert named(run(lab)) == ["c950"]
    assert len(lab.built) <= 3 * math.log2(1000)


def test_a_commit_that_is_too_fast_is_skipped_and_its_successor_not_blamed():
    case = case_with({50: 0.2})
    case.history.costs["c50"] -= math.log(8)
    outcome = run(lab_for(case))
    assert (outcome.verdict, outcome.steps[0].commits, outcome.too_fast) == (
        "range",
        ("c50", "c51"),
        ["c50"],
    )
    assert "c50" not in outcome.levels


def test_ends_far_apart_stop_the_search_unless_allowed():
    with pytest.raises(HugeGap):
        run(lab_for(case_with({50: math.log(200)})))
    assert named(run(lab_for(case_with({50: math.log(200)})), allow_huge_gap=True)) == ["c50"]


@pytest.mark.parametrize("end", ["c0", "c100"])
@pytest.mark.parametrize("failure", ["unbuildable", "crashing"])
def test_a_failed_end_is_named(end, failure):
    case = case_with({50: 0.2})
    getattr(case.history, failure).add(end)
    with pytest.raises(EndFailed, match=f"^{end}$"):
        run(lab_for(case))


def test_identical_builds_need_no_launch():
    case = case_with({37: 0.2})
    case.history.programs = {f"c{place}": "c0" if place < 37 else "c100" for place in range(101)}
    lab = lab_for(case)
    assert named(run(lab)) == ["c37"]
    assert {node for purpose, nodes in rounds(lab) if purpose != "confirm" for node in nodes} == {
        "c0",
        "c100",
    }


def test_identical_ends_are_not_launched():
    case = case_with({37: 0.2})
    case.history.programs["c100"] = "c0"
    lab = lab_for(case)
    assert (run(lab).verdict, lab.launches) == ("not_reproduced", 0)


def test_a_suspect_identical_to_its_parent_is_not_named_however_it_measures():
    case = case_with({37: 0.2})
    case.history.programs["c37"] = "c36"
    assert "c37" not in named(run(lab_for(case)))


def test_a_wrong_turn_is_undone():
    class Liar(SimulatedLab):
        def read(self, variant, shortcut=None):
            if variant == "c50" and len(self.built) == 3:
                return super().read("c100", shortcut)
            return super().read(variant, shortcut)

    lab = lab_for(case_with({80: 0.2}), kind=Liar)
    assert named(run(lab)) == ["c80"]
    assert min(int(node[1:]) for node in lab.built[3:]) < 50


def test_a_commit_that_stops_running_is_gone_around():
    class Wearing(SimulatedLab):
        def begin_trial(self, trial):
            self.history.crashing.add("c36")
            return super().begin_trial(trial)

    outcome = run(lab_for(case_with({37: 0.2}), kind=Wearing))
    assert [step.commits for step in outcome.steps] == [("c36", "c37")]


def nested_merges():
    case = case_with({50: 0.2})
    good, bad = case.history.costs["c0"], case.history.costs["c50"]
    case.history.costs |= {"a1": good, "a2": bad, "a3": bad, "b1": good, "b2": bad, "other": good}
    case.history.merged = {"c50": [["c48", "other"], ["c45", "a1", "a2", "a3"]], "a2": [["a1", "b1", "b2"]]}
    return case


def test_merges_are_entered_recursively_on_one_allowance():
    lab = lab_for(nested_merges())
    (step,) = run(lab).steps
    assert (step.before, step.commits, step.merges) == ("b1", ("b2",), ("c50", "a2"))
    assert sum(trial.alpha for trial in trials(lab)) <= 0.01


def test_a_merge_is_kept_when_the_budget_ends_inside_it():
    class Thrifty(SimulatedLab):
        def build(self, nodes):
            if "a2" in nodes:
                raise OutOfBudget("The time budget is spent")
            return super().build(nodes)

    outcome = run(lab_for(nested_merges(), kind=Thrifty))
    assert (outcome.verdict, named(outcome)) == ("culprit", ["c50"])
    assert outcome.stop.kind is StopKind.BUDGET


def test_out_of_budget_gives_the_range_so_far():
    outcome = run(lab_for(case_with({37: 0.2}), 0.0, max_launches=6))
    assert (outcome.verdict, outcome.remaining) == ("inconclusive", [("c25", "c50")])
    assert outcome.stop.kind is StopKind.BUDGET


def test_great_noise_is_inconclusive_and_asking_again_measures_on():
    lab = lab_for(case_with({37: 0.05}), 2.0)
    outcome = run(lab, allow_huge_gap=True)
    assert (outcome.verdict, outcome.remaining) == ("inconclusive", [("c0", "c100")])
    assert outcome.stop.kind is StopKind.NOISE
    at_first = lab.launches
    run(lab, allow_huge_gap=True)
    assert lab.launches > 1.5 * at_first


def test_asking_again_keeps_the_trial():
    lab = lab_for(case_with({5: 0.021}, commits=8), 0.02)
    assert run(lab).remaining == [("c4", "c5")]
    at_first = lab.launches
    begun = list(trials(lab))
    run(lab)
    assert lab.launches > at_first
    assert trials(lab) == begun


def test_a_finished_search_is_answered_again_without_a_launch():
    lab = lab_for(case_with({20: 0.3, 70: 0.1}), 0.02)
    outcome = run(lab)
    launches = lab.launches
    assert run(lab) == outcome
    assert lab.launches == launches


def test_a_constant_metric_is_quick():
    lab = lab_for(case_with({37: 0.025}), 0.0)
    assert named(run(lab)) == ["c37"]
    assert lab.launches <= 60


def test_only_the_chosen_metric_is_searched():
    case = case_with({20: 0.3}, metrics=2)
    case.move(70, 0.1, metric=1)
    outcome = run(lab_for(case), metric="m1")
    assert named(outcome) == ["c70"]
    assert set(outcome.steps[0].shifts) == {"m0", "m1"}
    with pytest.raises(BadInput, match="m0, m1"):
        run(lab_for(case), metric="speed")


def test_a_metric_absent_at_another_metrics_culprit_is_still_searched():
    case = case_with({50: 0.3}, metrics=2)
    case.move(70, 0.1, metric=1)
    for node in case.nodes(range(45, 55)):
        case.history.costs[node][1] = math.nan
    steps = run(lab_for(case)).steps
    assert [(step.metric, step.commits) for step in steps] == [("m0", ("c50",)), ("m1", ("c70",))]


def test_hundreds_of_metrics_share_one_search():
    case = case_with({}, metrics=300)
    for metric in range(200):
        case.move(37, 0.2, metric)
    lab = lab_for(case)
    assert named(run(lab)) == ["c37"] * 200
    assert len(trials(lab)) == 1
    assert len(lab.built) <= 9
    assert lab.launches <= 150


@pytest.mark.parametrize(
    ("steps", "sigma", "answer", "launches"),
    [
        ({30: DOUBLE}, [0.24, 0.1], ["c30"], 180),
        ({30: 0.2}, [0.01, 0.04], ["c30"], 70),
        ({38: DOUBLE, 42: -DOUBLE}, [0.24, 0.1], [], 260),
    ],
)
def test_launches_beside_an_unchanged_metric(steps, sigma, answer, launches):
    labs = [lab_for(case_with(steps, seed, commits=45, metrics=2), np.array(sigma)) for seed in range(9)]
    outcomes = [run(lab) for lab in labs]
    assert all(named(outcome) == answer and not outcome.remaining for outcome in outcomes)
    assert all(outcome.largest_possible.keys() == {"m0", "m1"} for outcome in outcomes)
    assert statistics.median(lab.launches for lab in labs) <= launches


def test_a_small_gain_beside_a_large_step_is_not_searched():
    labs = [
        lab_for(case_with({42: DOUBLE, 44: -0.07}, seed, commits=45), np.array([0.05])) for seed in range(9)
    ]
    assert all(named(run(lab)) == ["c42"] for lab in labs)
    assert max(len(lab.built) for lab in labs) <= 8
    assert statistics.median(lab.launches for lab in labs) <= 100
