"""How many launches and builds a bisect is likely to need, and which earlier launches tell their time."""

import math
from collections.abc import Sequence
from statistics import fmean

from perfbisect.digest import digest
from perfbisect.journal.journal import Work
from perfbisect.search.records import Stage
from perfbisect.system.secrets import without_secrets
from perfbisect.workloads.workload import Workload

# A tally of this kind is named for each experiment that launches something else than what the run asks for.
OTHER_WORKLOAD = "other workload"

# These launches are typical of one clear step.
_LAUNCHES_TO_REPRODUCE = 4
_LAUNCHES_PER_PROBE = 1
_LAUNCHES_TO_CONFIRM = 10
_LAUNCHES_AFTERWARDS = 2
_LAUNCHES_TO_SHOW_A_GAP = 12  # Ends that take more may well have none.
_NOISE_COST = 3.4  # Each launch becomes so many more when a pair's noise is as large as the step.
_USUAL_NOISE = 0.25
_MOST_NOISE = 3
_LEAST_BUILD_SHARE = 0.3  # Configuring and linking do not shrink with the range.


def work_of(workload: Workload, commit: str) -> Work:
    """Return what one launch has to do. Only a launch of the same work forecasts its time."""
    options = workload.options
    parts: list[object] = [workload.config.workload.command, without_secrets(options.args), options.model]
    # Stored runs are found by the digest, so this is added only where it is used.
    shape = [options.workload, options.concurrency, options.request, workload.prompt_text]
    if any(shape):
        parts.append(shape)
    if workload.replayed:
        parts.append(workload.replayed)
    command = digest(*parts)
    return Work(command, workload.tokens(commit), workload.model.size if workload.model else 0)


def may_have_no_step(stage: Stage, launched: int) -> bool:
    """Return whether the ends are slow to differ. Showing that they are alike takes as long as it takes."""
    return stage.purpose == "reproduce" and not stage.for_more and launched > _LAUNCHES_TO_SHOW_A_GAP


def launches_left(stage: Stage, candidates: int, launched: int = 0) -> float:
    """Return how many more launches a bisect is likely to need. `launched` counts those of this stage."""
    if stage.symptom_chance:
        if_certain = 1 if stage.for_more else probes_needed(candidates) + _LAUNCHES_TO_CONFIRM
        # The rarer it is, the more launches a sighting takes, and the more sightings are needed.
        return if_certain * (2 - stage.symptom_chance) / stage.symptom_chance
    noise = _USUAL_NOISE if stage.noise is None else min(stage.noise, _MOST_NOISE)
    effort = 1 + _NOISE_COST * noise**2
    to_find = probes_needed(candidates) * _LAUNCHES_PER_PROBE + _LAUNCHES_TO_CONFIRM
    later: float
    if stage.for_more:
        in_this_stage = _LAUNCHES_AFTERWARDS
        later = 0
    elif stage.purpose == "reproduce":
        in_this_stage = _LAUNCHES_TO_REPRODUCE
        later = to_find + _LAUNCHES_AFTERWARDS
    elif stage.purpose == "confirm":
        in_this_stage = _LAUNCHES_TO_CONFIRM
        later = _LAUNCHES_AFTERWARDS
    else:
        in_this_stage = 0
        later = to_find + _LAUNCHES_AFTERWARDS
    # A stage that has overrun is likely to go on for a while yet.
    at_least = max(in_this_stage, launched) / 4
    return max(in_this_stage * effort - launched, at_least) + later * effort


def next_build_seconds(so_far: Sequence[float], *, are_lean: bool) -> float:
    """Return how long the next build is likely to take, from the times of this run's builds."""
    if len(so_far) < 2:
        return sum(so_far)
    if len(so_far) > 2:
        return fmean(so_far[2:][-4:])
    first, second = so_far
    if are_lean:
        return second * _LEAST_BUILD_SHARE  # The ends were built at once, so each has the time of both.
    # A cache is likely to help the third build as much again as it helped the second.
    return second * min(max(second / first, _LEAST_BUILD_SHARE), 1)


def probes_needed(candidates: int) -> float:
    """Return how many probes halve so many different builds down to one."""
    return math.log2(max(candidates, 1))
