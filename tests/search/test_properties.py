import contextlib
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import SimulatedLab
from perfbisect.search.outcome import EndFailed
from perfbisect.search.probes import SHORT_STRETCH, around_broken
from perfbisect.search.records import Records
from tests.support.simulated import case_with, lab_for, named, run, trials

COMMITS = 24
repeatable = settings(max_examples=80, deadline=None, derandomize=True, database=None)
places = st.integers(1, COMMITS)
inner = st.sets(st.integers(1, COMMITS - 1), max_size=12)


class UnreliableLab(SimulatedLab):
    """Picks probes anywhere, and loses launches and metrics."""

    def __init__(self, history, noise, rng, loss=0.0, **options):
        super().__init__(history, noise, rng, **options)
        self.loss = loss
        history.pick = lambda span, *_: rng.permutation(span[1:-1])[: rng.integers(1, 4)].tolist()

    def read(self, variant, shortcut=None):
        costs = super().read(variant, shortcut)
        return {metric: cost for metric, cost in costs.items() if self.rng.random() >= self.loss}

    def reload(self):
        """Keep nothing but the stored facts, as a new command would."""
        stored = self._records
        self._records = Records()
        self._records.programs = dict(stored.programs)
        for trial in stored.trials:
            self._records.add_trial(trial)
        for each in stored.rounds:
            self._records.add_round(each)


@repeatable
@given(st.dictionaries(places, st.floats(0.03, 0.5), max_size=4), inner)
def test_without_noise_every_step_is_pinned_as_tightly_as_the_broken_commits_allow(steps, broken):
    case = case_with(steps, commits=COMMITS)
    case.history.unbuildable.update(case.nodes(broken))
    working = [place for place in range(COMMITS + 1) if place not in broken]
    spans = {(max(w for w in working if w < at), min(w for w in working if w >= at)) for at in steps}
    found = [(step.before, step.commits[-1]) for step in run(lab_for(case, 0.0, kind=UnreliableLab)).steps]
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
    lab = lab_for(case, sigma, kind=UnreliableLab, loss=loss, max_launches=budget)
    allowed = [EndFailed] if loss else []
    with contextlib.suppress(*allowed):
        outcome = run(lab)
        assert bool(outcome.steps) == (outcome.verdict in ("culprit", "range"))
        assert outcome.verdict != "inconclusive" or (outcome.remaining and outcome.stopped)
        for step in outcome.steps:
            assert (step.before, step.commits[-1]) in [(trial.before, trial.after) for trial in trials(lab)]
            assert (case.history.costs[step.commits[-1]] - case.history.costs[step.before])[
                int(step.metric[1])
            ] > 0
            assert 0 < step.share <= 1
    assert sum(trial.alpha for trial in trials(lab)) <= 0.01


@repeatable
@given(places, st.integers(3, 30), st.integers(0, 1000))
def test_a_run_that_is_stopped_again_and_again_gets_there_on_one_trial(culprit, budget, seed):
    lab = lab_for(case_with({culprit: 0.2}, seed, commits=COMMITS), kind=UnreliableLab, max_launches=0)
    outcome = run(lab)
    while outcome.stop:
        assert set(named(outcome)) <= {f"c{culprit}"}
        assert lab.max_launches < 1000
        lab.reload()
        lab.max_launches += budget
        outcome = run(lab)
    assert named(outcome) == [f"c{culprit}"]
    assert len(trials(lab)) == 1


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
