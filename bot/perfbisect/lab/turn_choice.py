"""Whether the next round should be in turns, going by the stored rounds alone.

The choice is made before the round is shuffled, and it treats all variants alike, so a trial stays valid.
"""

from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean, median

from perfbisect.journal.journal import Conditions
from perfbisect.search.records import Costs, Variant
from perfbisect.system import host

# The machine is busy if other work took this many cores, and this part of all cores, over the latest seconds.
_BUSY_CORES = 0.06
_BUSY_SHARE = 0.01
_LATEST_SECONDS = 20
_CLOCK_TICKS_SECONDS = 0.05  # The kernel's count of CPU time may be off by this much.

# A jump is how far the gap between two variants moved from one of their rounds to the next.
_JUMPS_KEPT = 12
_JUMPS_TO_JUDGE = 3
_SECONDS_TO_JUDGE = 30  # Long rounds are judged by fewer jumps, since trying turns costs less than waiting.
_STEADY_JUMP = 0.015  # Turns have nothing to gain below this.
# A quiet machine mostly stays below this. A virtual one may not, though its neighbours' work never shows.
_USUAL_JUMP = 0.05


class TurnChoice:
    def __init__(self) -> None:
        self._conditions: list[Conditions] = []
        self._latest_gaps: dict[tuple[Variant, Variant, bool, bool], Costs] = {}
        self._plain_jumps: deque[float] = deque(maxlen=_JUMPS_KEPT)
        self._jumps_in_turns: deque[float] = deque(maxlen=_JUMPS_KEPT)

    def note_round(self, costs: Mapping[Variant, Costs], conditions: Conditions, *, is_short: bool) -> None:
        self._conditions.append(conditions)
        jumps = []
        for first, second in pairwise(sorted(costs)):
            shared = costs[first].keys() & costs[second].keys()
            gaps = {metric: costs[second][metric] - costs[first][metric] for metric in shared}
            key = first, second, is_short, conditions.in_turns
            earlier = self._latest_gaps.get(key, {})
            jumps += [abs(gaps[metric] - earlier[metric]) for metric in shared & earlier.keys()]
            self._latest_gaps[key] = gaps
        if jumps:
            kept = self._jumps_in_turns if conditions.in_turns else self._plain_jumps
            kept.append(fmean(jumps))

    def turns_pay(self) -> bool:
        plain = self._plain_jumps
        in_turns = self._jumps_in_turns
        if not self._knows_plain_noise():
            # Turns that stay noisy are compared with a few plain rounds.
            are_in_doubt = len(in_turns) == _JUMPS_KEPT and median(in_turns) > _USUAL_JUMP
            return self._is_busy() and not are_in_doubt
        if fmean(plain) < _STEADY_JUMP:
            return False
        if len(in_turns) >= _JUMPS_TO_JUDGE and fmean(in_turns) >= fmean(plain):
            return False
        return self._is_busy() or median(plain) > _USUAL_JUMP

    def _knows_plain_noise(self) -> bool:
        seconds = sum(conditions.seconds for conditions in self._conditions if not conditions.in_turns)
        return len(self._plain_jumps) >= (_JUMPS_TO_JUDGE if seconds < _SECONDS_TO_JUDGE else 1)

    def _is_busy(self) -> bool:
        seconds = 0.0
        other_work = 0.0
        for conditions in reversed(self._conditions):
            seconds += conditions.seconds
            other_work += conditions.other_work
            if seconds >= _LATEST_SECONDS or not conditions.seconds:  # Earlier releases stored none.
                break
        cores = _BUSY_CORES + _BUSY_SHARE * host.cpu_threads()
        return other_work > _CLOCK_TICKS_SECONDS + cores * seconds
