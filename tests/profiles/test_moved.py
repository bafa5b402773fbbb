import re

import numpy as np
import pytest

from perfbisect.profiles.moved import is_enough, where_it_moved, why_not_shown
from perfbisect.profiles.profiler import Profiler, Recording, Trace
from perfbisect.result import Change
from perfbisect.workloads.workload import Reading, Timed, Value

HALVED = Change(metric="tg", unit="t/s", better="higher", before=100, after=50, change=-0.5, interval=(-1, 0))


def launch(total, seconds, work=100, each=1000):
    return Recording(work / total, total, seconds, dict.fromkeys(seconds, each), work, "token")


def rows(before, after, change=HALVED, *, sampled=False):
    moved = where_it_moved(([before], [after]), change, sampled=sampled)
    figures = {each.name: each for each in moved.kernels} | {"outside": moved.outside}
    return {name: pytest.approx((x.before, x.after, x.share), abs=1e-6) for name, x in figures.items()}


def test_kernels_that_overlap_share_the_time():
    trace = Trace.of_intervals("abc", np.arange(3), np.array([0.0, 1, 5]), np.array([2.0, 3, 6]))
    assert trace.seconds.tolist() == [1.5, 1.5, 1]


def test_threads_that_spin_leave_the_time_to_the_one_that_they_wait_for():
    spans = np.array([0, 1, 1]), np.array([0.0, 0, 0]), np.array([2.0, 3, 3])
    assert Trace.of_intervals(["norm", "ggml_barrier"], *spans).seconds.tolist() == [2, 0.5, 0.5]


def test_a_renamed_function_is_no_news():
    before, after = launch(1, {"old": 0.9, "slow": 0.1}), launch(2, {"new": 0.9, "slow": 1.1})
    assert rows(before, after, sampled=True) == {"slow": (0.1, 1.1, 1), "outside": (0, 0, 0)}


@pytest.mark.parametrize(
    ("before", "after"),
    [({"a": 0.1, "b": 0.1}, {"a": 0.17, "b": 0.036}), ({"a": 0.002}, {"a": 0.005})],
    ids=["a fixed time", "too short"],
)
def test_whole_launches_that_hardly_differ_give_no_profile(before, after):
    sides = ([Recording(1, sum(x.values()), x, dict.fromkeys(x, 1000))] for x in (before, after))
    assert where_it_moved(tuple(sides), HALVED, sampled=True) is None


@pytest.mark.parametrize(
    ("before", "after", "figures"),
    [
        (0.002, 0.005, r"0\.002 s.*0\.005 s"),
        (0.01, 0.02, r"\b2 samples"),
    ],
)
def test_launches_that_give_no_profile_say_what_was_seen(before, after, figures):
    sides = tuple([Recording(1, total, {"a": total}, {"a": 200 * total})] for total in (before, after))
    assert where_it_moved(sides, HALVED, sampled=True) is None
    assert re.search(figures, why_not_shown(sides, HALVED, sampled=True))


def test_only_the_timed_end_of_a_launch_is_recorded():
    spans = np.array([0, 1, 1, 1]), np.array([0.0, 4, 6, 8]), np.array([3.0, 5, 7, 9])
    reading = Reading({"tg": Value(99, "t/s", "higher", timed=Timed(4, 20))})

    class Given(Profiler):
        def trace(self, build, launch, shell):
            return launch(shell), Trace.of_intervals(["load", "mul"], *spans)

    recording = Given(None, None).record("tg", None, lambda _: reading, None)
    assert recording == Recording(5, 4, {"mul": 2}, {"mul": 2}, 20, "token")


def test_a_profilers_own_cost_is_not_put_down_to_the_change():
    before, after = launch(1.5, {"mul": 0.5, "add": 0.3}), launch(3.5, {"mul": 1.5, "add": 0.3})
    assert rows(before, after) == {"mul": (0.5, 1.5, 1), "outside": (0.2, 0.2, 0)}


def test_kernels_that_the_profiler_slows_are_not_blamed_for_a_change_outside_them():
    same = {"mul": 1.5, "add": 0.5}
    assert rows(launch(3, same), launch(4, same)) == {"outside": (0, 1, 1)}


def test_samples_are_freed_of_the_machines_drift_and_of_unequal_work():
    before = launch(1, {"mul": 0.5, "add": 0.5})
    after = launch(1.3, {"mul": 0.975, "add": 0.325}, work=50)
    assert rows(before, after, sampled=True) == {"mul": (0.5, 1.5, 1), "outside": (0, 0, 0)}


def test_a_kernel_with_other_template_parameters_is_the_same_one():
    before, after = launch(1, {"mul<Q4_K>": 1}), launch(2, {"mul<Q4_K, half>": 2})
    assert rows(before, after) == {"mul<Q4_K, half>": (1, 2, 1), "outside": (0, 0, 0)}


def test_a_stalled_launch_is_repeated_and_left_out():
    before, stalled = launch(1, {"mul": 0.9, "spin": 0.1}), launch(2.6, {"mul": 1.9, "spin": 0.7})
    assert not is_enough(([before], [stalled]), HALVED, sampled=True)
    sides = [before, before], [stalled, launch(2, {"mul": 1.9, "spin": 0.1})]
    assert is_enough(sides, HALVED, sampled=True)
    assert [each.name for each in where_it_moved(sides, HALVED, sampled=True).kernels] == ["mul"]


def test_a_small_change_is_not_placed_on_a_few_samples():
    slight = HALVED.model_copy(update={"after": 97, "change": -0.03})
    sides = (
        [launch(1, {"mul": 0.5, "add": 0.5}, each=50)],
        [launch(1.03, {"mul": 0.58, "add": 0.45}, each=50)],
    )
    assert not is_enough(sides, slight, sampled=True)
    assert where_it_moved(sides, slight, sampled=True) is None
