"""Searches a line on the cheapest workload that shows its gap, and names only what the user's own shows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from perfbisect.commands.cheaper.full_size import FullSize, Pair
from perfbisect.commands.cheaper.ladder import CheaperTerms, Choice, Ladder
from perfbisect.commands.explain.culprit import Culprit, cost_of
from perfbisect.commands.results import model_record
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds, speeds_in
from perfbisect.commands.symptoms import find_symptom
from perfbisect.commands.verdict import LineSearch, Scale, verdict_of
from perfbisect.errors import LongLaunch, OutOfBudget
from perfbisect.events import Notice, Task
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.quantities import format_duration
from perfbisect.result import Change, Cheaper, CheaperStep, Finding, Probe, Span, TargetResult, WentOn
from perfbisect.search.outcome import (
    EndFailed,
    Goal,
    HugeGap,
    Outcome,
    Stop,
    StopKind,
    SuspectedStep,
    by_commit,
)
from perfbisect.search.search import AT_THE_FIRST
from perfbisect.sought import SYMPTOMS

OnFinding = Callable[[TargetResult], None]

_CHEAPER_SHARE = 0.5  # Of `false_blame`. The search at full size has the rest, should it be needed.
_FINISHED = (None, StopKind.FIRST, StopKind.OBSTACLE)


@dataclass(frozen=True)
class _Question:
    """What one search is asked."""

    run: Run
    runner: Runner
    commits: CommitRange
    goal: Goal
    topic: object
    log_name: str
    on_finding: OnFinding
    scale: Scale | None

    def line_search(self) -> LineSearch:
        return LineSearch(self.run, self.runner, self.commits, self.goal, self.topic, self.log_name)

    def answer(self, line_search: LineSearch) -> TargetResult:
        return line_search.result(line_search.search(self.on_finding, self.scale), self.scale)

    def with_share(self, share: float) -> "_Question":
        return replace(self, goal=replace(self.goal, false_blame=self.goal.false_blame * share))


def search_line(
    run: Run,
    runner: Runner,
    commits: CommitRange,
    goal: Goal,
    topic: object,
    log_name: str,
    on_finding: OnFinding = lambda _: None,
    scale: Scale | None = None,
) -> TargetResult:
    """Search the line, and return its result. `on_finding` gets the result so far at each finding."""
    if goal.find in SYMPTOMS:
        return find_symptom(run, runner, commits, goal, topic, log_name)
    question = _Question(run, runner, commits, goal, topic, log_name, on_finding, scale)
    ladder = Ladder(run, runner, commits, goal, topic)
    choice = ladder.stored_choice()
    if not choice:
        found = _unless_launches_are_long(question, ladder)
        if found:
            return found
        seconds = format_duration(ladder.long_launch)
        run.listener(Notice(f"A launch takes over {seconds}, so cheaper workloads are tried first."))
        choice = ladder.climb()

    if not choice.rung:
        found = question.answer(question.line_search())
        found.cheaper = Cheaper(tried=choice.tried) if choice.tried else None
        return found
    question_at_full_size = question.with_share(1 - _CHEAPER_SHARE)
    if run.request.options.full_launches:
        return question_at_full_size.answer(question_at_full_size.line_search())
    return _TwoSizes(question_at_full_size, ladder.terms_of(choice.rung), choice).result()


def _unless_launches_are_long(question: _Question, ladder: Ladder) -> TargetResult | None:
    """Search at full size, but give up at once if a launch is long and there may be something cheaper."""
    line_search = question.line_search()
    if ladder.may_be_climbed():
        if ladder.is_known_to_be_long():
            return None
        line_search.lab.cut_off_first_round(ladder.long_launch)
    try:
        return question.answer(line_search)
    except LongLaunch:
        ladder.note_long_launch()
        return None


class _TwoSizes:
    """A search on a cheaper workload, whose steps count once the user's own workload has shown them."""

    def __init__(self, question: _Question, terms: CheaperTerms, choice: Choice) -> None:
        run = question.run
        self._question = question
        self._terms = terms
        self._choice = choice
        self._progress = question.runner.progress
        self._goal = replace(terms.goal, false_blame=terms.goal.false_blame * _CHEAPER_SHARE)
        log_name = f"{question.log_name}-cheaper"
        self._cheaper = LineSearch(
            run,
            terms.runner,
            question.commits,
            self._goal,
            question.topic,
            log_name,
            terms.lab,
            question.runner,
        )
        self._own = question.line_search()
        self._workload = terms.runner.workload.describe(question.commits.bad)
        # Each step that the user's own workload has judged leads to the metrics that show it, if any do.
        self._judged: dict[Pair, list[str]] = {}
        self._announced: list[Pair] = []
        run.cheaper_runners[question.runner] = terms.runner

    def result(self) -> TargetResult:
        question = self._question
        question.run.listener(Notice(f"The search runs on `{self._workload}`."))
        try:
            # The cheaper launches are checked first, which spares the same pairs a check at full size.
            self._cheaper.lab.records()
            outcome = self._search_cheaper()
        except (EndFailed, HugeGap):
            found = question.answer(self._own)
            found.cheaper = self._summary(None, "failed")
            return found

        try:
            self._judge(outcome)
            if outcome.stop and outcome.stop.spent:
                raise outcome.stop.spent
            went_on = self._why_go_on(outcome)
        except OutOfBudget as spent:
            return self._as_result(outcome, Stop.out_of_budget(spent))
        if went_on:
            return self._search_at_full_size(outcome, went_on)
        return self._as_result(outcome, AT_THE_FIRST if question.goal.first else None)

    # Searching and judging

    def _search_cheaper(self) -> Outcome:
        with self._progress.on_cheaper_workload():
            outcome = self._cheaper.outcome(self._on_cheaper_finding)
            if outcome.stop and outcome.stop.kind is StopKind.FIRST and not self._shown(outcome):
                return self._cheaper.outcome(self._on_cheaper_finding, replace(self._goal, first=False))
        return outcome

    def _on_cheaper_finding(self, outcome: Outcome) -> None:
        self._judge(outcome)
        shown = list(self._shown(outcome))
        if shown != self._announced:
            self._announced = shown
            self._publish(self._as_result(outcome, outcome.stop))

    def _judge(self, outcome: Outcome) -> None:
        """Have the user's own workload judge each new step. Its answer is stored, as it must not flip."""
        question = self._question
        for steps in by_commit(outcome.steps):
            pair = steps[0].before, steps[0].commits[-1]
            if pair in self._judged:
                continue
            stored_as = question.runner, question.topic, f"step {' '.join(pair)}"
            metrics = question.run.recall(*stored_as)
            if metrics is None:
                expected = {step.metric: step.shifts[step.metric].change for step in steps}
                with self._progress.meanwhile(Task.FULL_SIZE):
                    metrics = self._full_size().metrics_that_step(pair, expected)
                if metrics is not None:
                    question.run.remember(*stored_as, metrics)
            self._judged[pair] = metrics or []

    def _why_go_on(self, outcome: Outcome) -> WentOn | None:
        """Return why the search has to go on at full size, or None if the steps that are shown will do."""
        question = self._question
        shown = self._shown(outcome)
        if shown and question.goal.first:
            return None
        stored_as = question.runner, question.topic, "went on"
        went_on: WentOn | None = question.run.recall(*stored_as)
        if went_on:
            return went_on
        if shown:
            with self._progress.meanwhile(Task.FULL_SIZE):
                went_on = self._full_size().why_unexplained(self._ends(outcome), shown)
        else:
            went_on = "not_shown" if outcome.steps else "no_step"
        if went_on and went_on != "failed":
            question.run.remember(*stored_as, went_on)
        return went_on

    def _search_at_full_size(self, cheaper: Outcome, went_on: WentOn) -> TargetResult:
        question = self._question
        question.run.listener(Notice("The search goes on at full size."))

        def result_of(outcome: Outcome) -> TargetResult:
            found = self._own.result(outcome, question.scale)
            earlier = self._as_result(cheaper, None)
            has_finished = (outcome.stop.kind if outcome.stop else None) in _FINISHED
            _add_earlier_findings(found, earlier.findings, question.commits, has_finished=has_finished)
            found.cheaper = earlier.cheaper
            assert found.cheaper
            found.cheaper.went_on = went_on
            return found

        with self._own.explaining_failures():
            found = result_of(self._own.outcome(lambda outcome: self._publish(result_of(outcome))))
        self._own.announce_result(found)
        return found

    def _publish(self, so_far: TargetResult) -> None:
        self._own.announce_result(so_far)
        self._question.on_finding(so_far)

    def _full_size(self) -> FullSize:
        with self._own.explaining_failures():
            records = self._cheaper.lab.records()
            return FullSize(self._own.lab, records, self._terms.smaller.name_of, self._question.goal)

    def _shown(self, outcome: Outcome) -> dict[Pair, list[str]]:
        """Return the steps that the user's own workload shows, each with its metrics."""
        pairs = [(step.before, step.commits[-1]) for step in outcome.steps]
        return {pair: self._judged[pair] for pair in pairs if self._judged.get(pair)}

    def _ends(self, outcome: Outcome) -> Pair:
        """Return the ends, or the two sides of a step if those are the same programs."""
        records = self._cheaper.lab.records()
        commits = self._question.commits
        for before, after in self._shown(outcome):
            if records.is_same(before, commits.good) and records.is_same(after, commits.bad):
                return before, after
        return commits.good, commits.bad

    # The result

    def _as_result(self, outcome: Outcome, stop: Stop | None) -> TargetResult:
        """Return the steps that are shown, in the figures of the user's own workload."""
        question = self._question
        commits = question.commits
        shown = self._shown(outcome)
        steps = [step for step in outcome.steps if (step.before, step.commits[-1]) in shown]
        # A step that the user's own workload has yet to judge is the likeliest suspect.
        suspects = [
            SuspectedStep(step.metric, step.before, step.commits, step.shifts[step.metric])
            for step, *_ in by_commit(outcome.steps)
            if (step.before, step.commits[-1]) not in self._judged
        ]
        suspects += outcome.suspects
        cheaper = self._cheaper.result(replace(outcome, steps=steps, suspects=suspects, stop=stop))
        full_size = self._full_size()
        seen = self._own.lab.seen

        speeds = KnownSpeeds()
        for metric, speed in (question.scale or {}).items():
            speeds.add(commits.good, metric, speed)
        changes = {pair: speeds.on_scale(*pair, seen.changes(full_size.shifts(pair))) for pair in shown}
        ends = self._ends(outcome)
        gaps = speeds.on_scale(commits.good, commits.bad, seen.changes(full_size.shifts(ends)))

        findings = []
        for pair, metrics in shown.items():
            of_step = [each for each in cheaper.findings if (each.parent, each.commits[-1]) == pair]
            for change in changes[pair]:
                if change.metric in metrics:
                    findings.append(self._own_finding(change, changes[pair], of_step))
        _set_shares(findings, gaps)

        found = TargetResult(
            name=cheaper.name,
            verdict=verdict_of(findings) or "inconclusive",
            findings=findings,
            metrics=gaps,
            stopped=cheaper.stopped,
            stopped_at_first=cheaper.stopped_at_first,
            notices=cheaper.notices,
            probes=self._own_probes(cheaper.probes, speeds),
            cheaper=self._summary(cheaper, None),
        )
        if found.stopped:
            pairs = dict.fromkeys((step.before, step.commits[-1]) for step in outcome.steps)
            spans = [pair for pair in pairs if pair not in self._judged] or outcome.remaining
            found.remaining = [
                Span(good=good, bad=bad) for good, bad in spans or [(commits.good, commits.bad)]
            ]
            found.suspects = cheaper.suspects
            for suspect in found.suspects or ():
                suspect.on_cheaper_workload = True
        for metric, cost in full_size.largest_possible(ends, list(shown)).items():
            found.largest_possible[metric] = seen.relative_change(metric, question.goal.sign * cost)
        return found

    def _own_finding(self, change: Change, every: list[Change], cheaper: Sequence[Finding]) -> Finding:
        """Return a finding of the user's own workload. `cheaper` are the other's at the same step."""
        name = self._terms.smaller.name_of(change.metric)
        counterpart = next((each for each in cheaper if each.metric == name), cheaper[0])
        finding = counterpart.model_copy(update={**dict(change), "metrics": list(every)}, deep=True)
        if finding.releases:
            finding.releases.measured = change
        if counterpart.metric == name:
            finding.cheaper = CheaperStep(
                **counterpart.model_dump(include=set(Change.model_fields)),
                metrics=counterpart.metrics,
                workload=self._workload,
                full_size_pairs=self._own.lab.records().count(finding.parent, finding.commits[-1]),
            )
        return finding

    def _own_probes(self, cheaper: Sequence[Probe], speeds: KnownSpeeds) -> list[Probe]:
        """Return the commits that have a speed at full size, and those that could not be used."""
        probes = []
        for probe in cheaper:
            values = dict(speeds.of(probe.commit))
            if values or probe.skipped:
                launches = self._own.lab.seen.launches.get(probe.commit, 0)
                own = {"values": values, "intervals": {}, "launches": launches, "same_build_as": None}
                probes.append(probe.model_copy(update=own))
        return probes

    def _summary(self, found: TargetResult | None, went_on: WentOn | None) -> Cheaper:
        model = self._terms.runner.workload.model
        is_twin = model != self._question.runner.workload.model
        return Cheaper(
            tried=self._choice.tried,
            workload=self._workload,
            model=model_record(model) if model and is_twin else None,
            metrics=found.metrics if found else [],
            probes=found.probes if found else [],
            went_on=went_on,
        )


def _set_shares(findings: Sequence[Finding], gaps: Sequence[Change]) -> None:
    """Make each share one of the ends' gap at full size, or of the sum of the steps if that is larger."""
    for gap in gaps:
        own = [finding for finding in findings if finding.metric == gap.metric]
        steps = sum(map(cost_of, own))
        whole = max(abs(steps), math.copysign(1, steps) * cost_of(gap))
        for finding in own:
            finding.share = abs(cost_of(finding)) / whole


def _add_earlier_findings(
    found: TargetResult, earlier: Sequence[Finding], commits: CommitRange, *, has_finished: bool
) -> None:
    """Add to the search at full size what was found before it. Once it has finished, it has the last word."""
    speeds = speeds_in(found)
    own = {(finding.commits[-1], finding.metric): finding for finding in found.findings}
    for finding in earlier:
        same = own.get((finding.commits[-1], finding.metric))
        if same:
            same.cheaper = finding.cheaper
        elif not has_finished:
            [scaled] = speeds.on_scale(finding.parent, finding.commits[-1], [finding])
            found.findings.append(finding.model_copy(update=dict(scaled)))
    positions = {commit: position for position, commit in enumerate(commits.line)}
    found.findings.sort(key=lambda finding: positions.get((finding.merges or finding.commits)[0], 0))
    found.verdict = verdict_of(found.findings) or found.verdict


@contextmanager
def on_cheaper_workload(run: Run, culprit: Culprit) -> Iterator[Culprit]:
    """Yield the culprit as it was found on a cheaper workload, if it was. What is learned is kept for it."""
    runner = run.cheaper_runners.get(culprit.runner)
    pairs = []
    speeds = KnownSpeeds()
    for finding in culprit.findings:
        if finding.cheaper:
            figures = {name: getattr(finding.cheaper, name) for name in (*Change.model_fields, "metrics")}
            # The copy is shallow, so the two share their notes and remedies.
            pairs.append((finding, finding.model_copy(update=figures)))
            speeds.on_scale(finding.parent, finding.commits[-1], [finding.cheaper])
    if not (runner and pairs):
        yield culprit
        return
    findings = [cheaper for _, cheaper in pairs]
    try:
        yield replace(culprit, runner=runner, findings=findings, metrics=set(), speeds=speeds)
    finally:
        for finding, cheaper in pairs:
            finding.explanation = cheaper.explanation
