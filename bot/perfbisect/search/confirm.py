"""The only test that may name a commit: a sequential test on fresh launches, valid whenever it stops.

If the true change is at most min_effect, a trial's e-value ever reaches 1/alpha with a chance of at most
alpha. The e-value is a function of the trial's terms and its stored rounds, so a resumed run keeps its
evidence.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from perfbisect.search.belief import steady_noise
from perfbisect.search.fit import Z_SURE, Fit, fit_together
from perfbisect.search.outcome import Goal, Shift
from perfbisect.search.records import Costs, Lab, Records, Shortcut, Trial, Variant

WEIGHTS = (0.2, 0.45, 0.75, 0.99)  # They are averaged, as small ones suit faint steps and large ones clear.
FIRST_SHARE = 0.6  # Of false_blame, as most runs hold only one trial.
BLOCK_STAKE = 0.75  # The part of the e-value that is staked on a block. Losing it costs two more pairs.
SCALE = 0.8  # Of a pair's noise. It is under 1, so that a clear pair scores nearly in full.
CLEAR = 3.5  # In standard deviations of a pair. Five launches of each side of such a step seldom overlap.
PILOT_ROUNDS = 4  # They measure the noise, as the scale must be fixed before the test starts.
MOST_ROUNDS_ALONE = 200  # Ends the test of a change that stays near min_effect.
BATCH_DIVISOR = 12


def batch(rounds: int) -> int:
    """Return how many rounds to launch before looking again. Each look is a chance to be fooled."""
    return 1 + rounds // BATCH_DIVISOR


def next_alpha(records: Records, goal: Goal) -> float:
    """Return the next trial's share of false_blame. The shares of all trials add up to 1."""
    held = len(records.trials)
    if not held:
        return FIRST_SHARE * goal.false_blame
    return (1 - FIRST_SHARE) / (held * (held + 1)) * goal.false_blame


def find_trial(
    trials: Iterable[Trial], pair: tuple[Variant, Variant], metrics: Container[str]
) -> Trial | None:
    """Return the trial to go on with, if one has been begun for this pair in one of these metrics."""
    for trial in trials:
        if (trial.before, trial.after) == pair and trial.metric in metrics and not trial.is_abandoned:
            return trial
    return None


def propose_trial(
    records: Records, fit: Fit, goal: Goal, pair: tuple[Variant, Variant], metric: int, alpha: float
) -> Trial:
    """Return the terms for testing a suspect. A clear step starts with a block, which the lab shuffles."""
    noise = float(steady_noise(fit, goal.min_effect)[metric])
    if fit.is_exact[metric]:
        return Trial(*pair, fit.metrics[metric], noise, alpha, is_exact=True)
    excess = fit.change(*pair, goal.sign).change[metric] - _least(records, goal, pair, metric)
    # A block is not launched in pairs, so the machine's own wandering counts as noise.
    is_clear = excess > CLEAR * math.sqrt(2) * max(noise, fit.wander(metric))
    block = _shortest_winning_block(pair, alpha) if is_clear and not records.is_taking_turns else ()
    return Trial(*pair, fit.metrics[metric], SCALE * math.sqrt(2) * noise, alpha, block)


def _shortest_winning_block(pair: tuple[Variant, Variant], alpha: float) -> tuple[Variant, ...]:
    """Return each side as often as it takes for a block whose sides lie apart to win the trial alone."""
    block: tuple[Variant, ...] = pair
    while BLOCK_STAKE * math.comb(len(block), len(block) // 2) * alpha < 1:
        block += pair
    return block


def is_won(records: Records, trial: Trial, goal: Goal) -> bool:
    return e_value(records, trial, goal) * trial.alpha >= 1


def e_value(records: Records, trial: Trial, goal: Goal) -> float:
    """Return the evidence of the trial's own rounds that its step is over min_effect."""
    if trial.metric not in records.metrics:
        return 1
    rounds = _costs_of(records, trial, goal)
    excesses = [costs[trial.after] - costs[trial.before] for costs in rounds if len(costs) > 1]
    if trial.is_exact:
        return _repeats_factor(excesses)
    scores = np.nan_to_num(np.tanh(np.array(excesses) / trial.scale))
    from_pairs = (1 + np.outer(WEIGHTS, scores)).prod(axis=1).mean()
    return float(from_pairs) * _block_factor(trial, rounds)


def _repeats_factor(excesses: Sequence[float]) -> float:
    """Return the evidence of fresh pairs in which an exact counter showed its step again.

    Without a step, the counter only seems exact, and both sides read high with one chance p. Then n pairs
    all show the step with a chance of (p (1 - p))^n. An end like them must also have repeated its reading,
    which had a chance of p^2 or (1 - p)^2. The evidence is one over the most that this product can be.
    """
    if any(excess <= 0 for excess in excesses):
        return 0
    pairs = sum(excess > 0 for excess in excesses)  # A failed launch shows nothing.
    worst = (pairs + 2) / (2 * pairs + 2)
    return 1 / (worst ** (pairs + 2) * (1 - worst) ** pairs)


def _costs_of(records: Records, trial: Trial, goal: Goal) -> list[Costs]:
    """Return each of the trial's rounds by variant, with what a step has to exceed taken off the suspect."""
    least = _least(records, goal, (trial.before, trial.after), records.metrics.index(trial.metric))
    rounds: list[Costs] = []
    for each in records.rounds_of(trial):
        costs = {name: goal.sign * own.get(trial.metric, math.nan) for name, own in each.costs.items()}
        if trial.after in costs:
            costs[trial.after] -= least
        rounds.append(costs)
    return rounds


def _lie_apart(trial: Trial, rounds: Sequence[Costs]) -> bool:
    """Return whether, in the block so far, every launch of the suspect is above every one of its parent."""
    before = [costs[trial.before] for costs in rounds if costs.keys() == {trial.before}]
    after = [costs[trial.after] for costs in rounds if costs.keys() == {trial.after}]
    return bool(np.min(after, initial=math.inf) > np.max(before, initial=-math.inf))


def _block_factor(trial: Trial, rounds: Sequence[Costs]) -> float:
    """Return what the block has made of the e-value.

    Without a step, n launches of each side lie wholly apart in at most one of their C(2n, n) orders.
    """
    if not trial.block:
        return 1
    size = len(trial.block)
    if sum(len(costs) == 1 for costs in rounds) == size and _lie_apart(trial, rounds):
        return 1 - BLOCK_STAKE + BLOCK_STAKE * math.comb(size, size // 2)
    return 1 - BLOCK_STAKE


def _least(records: Records, goal: Goal, pair: tuple[Variant, Variant], metric: int) -> float:
    """Return what a step has to exceed."""
    return goal.min_effect + float(records.rounding_of(*pair)[metric] + records.leeway_of(*pair)[metric])


def run_trial(lab: Lab, trial: Trial, goal: Goal, rounds: int, shortcut: Shortcut | None = None) -> None:
    """Launch the trial's block until it is won or lost, and then up to so many pairs while it is not won."""
    records = lab.records()
    pair = trial.before, trial.after
    for variant in trial.block[len(records.rounds_of(trial)) :]:
        if records.works(*pair) and _lie_apart(trial, _costs_of(records, trial, goal)):
            lab.launch([variant], "confirm", trial, shortcut)
    for _ in range(rounds):
        if records.works(*pair) and trial in records.valid_trials() and not is_won(records, trial, goal):
            lab.launch(pair, "confirm", trial, shortcut)


def confirm_change(
    lab: Lab, before: Variant, after: Variant, metric: str, goal: Goal
) -> Mapping[str, Shift] | None:
    """Return every metric's shift if `metric` moves the way sought by over min_effect, and otherwise None."""
    records = lab.records()
    pair = before, after
    lab.build(pair)
    if not records.works(*pair) or records.is_same(*pair):
        return None
    while records.works(*pair) and records.count(*pair) < PILOT_ROUNDS:
        lab.launch(pair, "search")
    while records.works(*pair):
        fit = fit_together(records, pair)
        if metric not in fit.metrics or not fit.has(*pair)[fit.metrics.index(metric)]:
            return None
        column = fit.metrics.index(metric)
        trial = find_trial(records.valid_trials(), pair, [metric])
        if not trial:
            trial = lab.begin_trial(propose_trial(records, fit, goal, pair, column, goal.false_blame))
        if is_won(records, trial, goal):
            return fit.shifts(*pair, records)
        most = fit.change(*pair, goal.sign).high(Z_SURE)[column]
        if most < _least(records, goal, pair, column) or records.count(*pair) >= MOST_ROUNDS_ALONE:
            return None
        run_trial(lab, trial, goal, batch(records.count(*pair)))
    return None
