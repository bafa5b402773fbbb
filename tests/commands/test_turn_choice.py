"""When the lab chooses turns, on made-up rounds."""

import random

import pytest

from perfbisect.journal.journal import Conditions
from perfbisect.lab.turn_choice import TurnChoice
from perfbisect.system import host


def choices(other_cores, plain_noise, noise_in_turns, rounds=60, seconds=2):
    """Return for each round whether it was in turns. `other_cores` gives the other work by round."""
    rng = random.Random(1)
    choice = TurnChoice()
    made = []
    for number in range(rounds):
        in_turns = choice.turns_pay()
        noise = noise_in_turns if in_turns else plain_noise
        costs = {variant: {"time": rng.gauss(0, noise)} for variant in "ab"}
        conditions = Conditions(in_turns, seconds, seconds * other_cores(number), seconds)
        choice.note_round(costs, conditions, is_short=False)
        made.append(in_turns)
    return made


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(host, "cpu_threads", lambda: 2)


def test_a_quiet_machine_takes_none():
    assert not any(choices(lambda _: 0.01, 0.02, 0.01))


def test_a_busy_machine_takes_turns_from_the_second_round():
    assert all(choices(lambda _: 0.3, 0.3, 0.01)[1:])


def test_they_end_when_the_other_work_does():
    made = choices(lambda number: 0.3 * (number < 10), 0.02, 0.01)
    assert made[9] and not any(made[25:])


def test_they_end_if_they_are_noisier():
    assert not any(choices(lambda _: 0.3, 0.02, 0.1)[20:])


@pytest.mark.parametrize("plain_noise", [0.06, 0.3])
def test_noise_is_enough_without_other_work_to_be_seen(plain_noise):
    assert all(choices(lambda _: 0, plain_noise, 0.01)[6:])


def test_long_rounds_are_judged_sooner():
    assert choices(lambda _: 0, 0.3, 0.01, seconds=2).index(True) == 4
    assert choices(lambda _: 0, 0.3, 0.01, seconds=20).index(True) == 2
