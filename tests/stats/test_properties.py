import contextlib
import math
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import SimulatedMeasurer
from perfbisect.stats.probes import SHORT_STRETCH, around_broken
from perfbisect.stats.protocol import EndFailed
from tests.support.simulated import case_with, measurer_for, named, run, trials

COMMITS = 24
repeatable = settings(max_examples=80, deadline=None, derandomize=True, database=None)
places = st.integers(1, COMMITS)
inner = st.sets(st.integers(1, COMMITS - 1), max_size=12)


@dataclass
class UnreliableMeasurer(SimulatedMeasurer):
    """Picks probes anywhere, and loses launches and metrics."""

    loss: float = 0.0
    asked: list = field(default_factory=list)

    def pick(self, span):
        return span[self.rng.integers(1, len(span) - 1)]

    def measure(self, nodes, purpose):
        answers = super().measure(nodes, purpose)
        self.asked.append((purpose, list(nodes)))
        return {
            node: {metric: cost for metric, cost in costs.items() if self.rng.random() >= self.loss}
            for node, costs in answers.items()
        }


@repeatable
@given(st.dictionaries(places, st.floats(0.03, 0.5), max_size=4), inner)
def test_without_noise_every_step_is_pinned_as_tightly_as_the_broken_commits_allow(steps, broken):
    case = case_with(steps, commits=COMMITS)
    case.history.unbuildable.update(case.nodes(broken))
    working = [place for place in range(COMMITS + 1) if place not in broken]
    spans = {(max(w for w in working if w < at), min(w for w in working if w >= at)) for at in steps}
    found = [
        (step.before, step.nodes[-1]) for step in run(measurer_for(case, 0.0, kind=UnreliableMeasurer)).steps
    ]
    assert found == [(f"c{low}", f"c{high}") for low, high in sorted(spans)]


@repeatable
@given(
    moves=st.lists(st.tuples(places, st.floats(-0.5, 0.5), st.integers(0, 2)), max_size=6),
    broken=inner,
    absent=inner,
    sigma=st.sampled_from([0.0, 0.01, 0.1]),
    loss=st.sampled_from([0.0, 0.05, 0.4]),
    budget=st.integers(0, 600),
)
def test_any_history_ends_with_a_sound_outcome(moves, broken, absent, sigma, loss, budget):
    case = case_with({}, commits=COMMITS, metrics=3)
    for move in moves:
        case.move(*move)
    case.history.crashing.update(case.nodes(broken))
    for node in case.nodes(absent):
        case.history.costs[node][1] = math.nan
    measurer = measurer_for(case, sigma, kind=UnreliableMeasurer, loss=loss, max_launches=budget)
    with contextlib.suppress(*[EndFailed] * (loss > 0)):
        outcome = run(measurer)
        assert bool(outcome.steps) == (outcome.verdict in ("culprit", "range"))
        assert outcome.verdict != "inconclusive" or (outcome.remaining and outcome.stopped)
        for step in outcome.steps:
            assert (step.before, step.nodes[-1]) in [
                (trial.before, trial.after) for trial in trials(measurer)
            ]
            assert (case.history.costs[step.nodes[-1]] - case.history.costs[step.before])[
                int(step.metric[1])
            ] > 0
            assert 0 < step.share <= 1
    assert sum(trial.alpha for trial in trials(measurer)) <= 0.01


@repeatable
@given(places, st.integers(0, 150), st.integers(0, 1000))
def test_a_run_cut_short_is_the_start_of_the_full_run(culprit, budget, seed):
    short, full = (
        measurer_for(
            case_with({culprit: 0.1}, seed, commits=COMMITS), kind=UnreliableMeasurer, max_launches=limit
        )
        for limit in (budget, 5000)
    )
    assert set(named(run(short))) <= set(named(run(full)))
    assert full.asked[: len(short.asked)] == short.asked


@repeatable
@given(st.integers(2, 3000), st.data())
def test_an_all_broken_span_is_given_up_in_logarithmic_steps_with_its_edges_tried(end, data):
    tried = [data.draw(st.integers(1, end - 1))]
    while (probe := around_broken(tried, end)) is not None:
        assert 0 < probe < end
        assert probe not in tried
        tried = sorted([*tried, probe])
    assert (tried[0], tried[-1]) == (1, end - 1)
    assert len(tried) == end - 1 if end - 1 <= SHORT_STRETCH else len(tried) <= 3 * math.log2(end) + 8
