"""Tries workloads from the cheapest up, until the ends show a gap under one.

The search that follows has a test of its own, so `false_blame` is not spent here.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel

from perfbisect.commands.preflight import room_on
from perfbisect.commands.run import Run
from perfbisect.errors import BadInput, MachineFailure
from perfbisect.events import Task
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.runner import Runner
from perfbisect.models.choice import TWIN, ModelChoice, choose_model
from perfbisect.models.header import header_of
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import CheaperTry
from perfbisect.search.compare import look_for_gap
from perfbisect.search.outcome import EndFailed, Goal
from perfbisect.workloads.workload import Smaller, Workload

# The rungs aim at these parts of a full launch. With less than the first, a launch would be mostly noise.
SHARES = (1 / 64, 1 / 8, 1 / 3)
_DIVISORS = tuple(2**power for power in range(11))
_PROMPT_TOKENS_A_GENERATED_ONE = 10
_FEWEST_LAYERS_A_DEVICE = 2
_LAYERS_DIVISOR = 16
_ROUNDS_TO_LOOK = 6


class Rung(BaseModel, frozen=True):
    divisor: int  # The tokens are divided by this.
    layers: int | None = None  # The model is a twin with so many.


class Choice(BaseModel):
    tried: list[CheaperTry]
    rung: Rung | None = None  # This is None if the ends showed no gap under any.


class CheaperTerms(NamedTuple):
    """What a search on one rung is given."""

    runner: Runner
    smaller: Smaller
    goal: Goal
    lab: JournalLab


class Ladder:
    """The cheaper workloads for one search. Its choice is stored, as another would leave that half done."""

    def __init__(self, run: Run, runner: Runner, commits: CommitRange, goal: Goal, topic: object) -> None:
        self.long_launch = run.request.config.search.long_launch
        self._run = run
        self._runner = runner
        self._workload = runner.workload
        self._commits = commits
        self._goal = goal
        self._topic = topic
        self._terms: dict[Rung, CheaperTerms] = {}

    def stored_choice(self) -> Choice | None:
        stored = self._run.recall(self._runner, self._topic, "cheaper workload")
        return Choice.model_validate(stored) if stored else None

    def may_be_climbed(self) -> bool:
        """Return whether there may be a rung, and the search at full size has not gone past its ends."""
        if self._run.request.options.full_launches or not self._workload.smaller(self._commits.bad, 1):
            return False
        rounds = self._run.stored_rounds(self._runner, self._topic)
        return all(stored.purpose == "reproduce" for stored in rounds)

    def is_known_to_be_long(self) -> bool:
        """Return whether a full launch has been cut off, or every stored round has had a long one."""
        if self._run.recall(self._runner, self._topic, "long launch"):
            return True
        rounds = self._run.stored_rounds(self._runner, self._topic)
        slowest = [max(launch.seconds for launch in stored.launches) for stored in rounds]
        return min(slowest, default=0) > self.long_launch

    def note_long_launch(self) -> None:
        self._run.remember(self._runner, self._topic, "long launch", True)

    def climb(self) -> Choice:
        """Return the first rung under which the ends differ, with all that was tried."""
        choice = Choice(tried=[])
        progress = self._runner.progress
        with progress.meanwhile(Task.FIND_CHEAPER):
            for rung in self._rungs():
                progress.speeds = ()
                tried, has_gap = self._look(rung)
                choice.tried.append(tried)
                if has_gap:
                    choice.rung = rung
                    break
        # If nothing could be measured, the user may yet fix the cause.
        if any(not tried.skipped for tried in choice.tried):
            self._run.remember(self._runner, self._topic, "cheaper workload", choice.model_dump())
        return choice

    def terms_of(self, rung: Rung) -> CheaperTerms:
        """Return what to search with. Raises `BadInput` or `MachineFailure` if its twin cannot be made."""
        if rung not in self._terms:
            self._terms[rung] = self._make_terms(rung)
        return self._terms[rung]

    def _make_terms(self, rung: Rung) -> CheaperTerms:
        smaller = self._smaller(rung.divisor)
        workload = smaller.workload
        if rung.layers:
            twin = self._twin(rung.layers)
            if not twin.is_here:
                self._run.budget.check()
            workload = replace(workload, model=self._run.model(twin))
        metric = smaller.name_of(self._goal.metric) if self._goal.metric else None
        runner = self._runner.varied(workload)
        commits = self._commits
        lab = self._run.lab(runner, commits, [self._topic, "cheaper"], (commits.good, commits.bad))
        return CheaperTerms(runner, smaller, replace(self._goal, metric=metric), lab)

    def _look(self, rung: Rung) -> tuple[CheaperTry, bool]:
        """Compare the ends under one rung, and tell whether they differ. Its search uses these rounds."""
        commits = self._commits
        ends = commits.good, commits.bad
        try:
            terms = self.terms_of(rung)
        except (BadInput, MachineFailure) as error:
            return CheaperTry(workload=f"a twin of {rung.layers} layers", skipped=error.problem), False
        tried = CheaperTry(workload=terms.runner.workload.describe(commits.bad))
        lab = terms.lab
        try:
            comparison = look_for_gap(lab, ends, terms.goal, _ROUNDS_TO_LOOK)
        except EndFailed as failure:
            tried.skipped = f"{commits.label(failure.variant)} {lab.seen.why_unusable(failure.variant)}"
            return tried, False
        tried.metrics = lab.seen.changes(comparison.shifts)
        return tried, bool(comparison.gaps)

    def _rungs(self) -> list[Rung]:
        """Return those that cost a third of a full launch or less, the cheapest first."""
        full_work = self._work(self._workload)
        token_shares = {each: self._work(self._smaller(each).workload) / full_work for each in _DIVISORS}
        model_shares = {**self._cut(), None: 1.0}
        shares = {}
        for aim in SHARES:
            for layers, model_share in model_shares.items():
                # Tokens are left out only as far as that helps, since each may be the one that shows the gap.
                enough = max(aim / model_share, min(token_shares.values()))
                divisor = next(each for each, share in token_shares.items() if share <= enough)
                shares[Rung(divisor=divisor, layers=layers)] = model_share * token_shares[divisor]
        return [rung for rung, share in shares.items() if share <= SHARES[-1]]

    def _cut(self) -> dict[int | None, float]:
        """Return the layers of a twin with its share of the model, or nothing if no cut is worth writing."""
        workload = self._workload
        model = workload.model
        if not model or workload.speculates:
            return {}
        room = room_on(workload.target)
        try:
            header = header_of([model.path], with_weights=False)
            placement = workload.placement
            # A program that finds too little VRAM keeps some layers on the CPU by itself.
            is_too_large = 0 < room.gpus < model.size * placement.share_on_gpus(header)
            if room.is_gpu and (is_too_large or placement.tells_layers_apart(header)):
                return {}
            fewest = _FEWEST_LAYERS_A_DEVICE * max(len(workload.target.gpus), 1)
            layers = max(fewest, math.ceil(header.count("block_count") / _LAYERS_DIVISOR))
            twin = self._twin(layers)
        except BadInput:
            return {}
        share = twin.size / model.size
        if not twin.header or share > SHARES[-1] or twin.size > workload.config.cache.max_size:
            return {}
        return {twin.header.count("block_count"): share}

    def _twin(self, layers: int) -> ModelChoice:
        assert self._workload.model
        return choose_model(f"{TWIN}{self._workload.model.path}", {}, layers, room_on(self._workload.target))

    def _smaller(self, divisor: int) -> Smaller:
        smaller = self._workload.smaller(self._commits.bad, divisor)
        assert smaller
        return smaller

    def _work(self, workload: Workload) -> int:
        """Return the work of a launch, in tokens of a prompt."""
        tokens = workload.tokens(self._commits.bad)
        return max(tokens.get("pp", 0) + _PROMPT_TOKENS_A_GENERATED_ONE * tokens.get("tg", 0), 1)
