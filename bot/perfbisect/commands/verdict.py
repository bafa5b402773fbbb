"""Searches one line of commits, and projects the outcome into the terms of result.json."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Literal

from perfbisect.commands.caveats import describe_doubts, largest_possible, listed, notices, slow_launches
from perfbisect.commands.run import SEARCH, Run
from perfbisect.commands.small_gap import tell_small_gap
from perfbisect.errors import EndBroken, PerfbisectError
from perfbisect.events import Found, Withdrawn
from perfbisect.git.bisect_log import Word, write_bisect_log
from perfbisect.git.history import first_landing
from perfbisect.git.naming import describe
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.observations import Observations
from perfbisect.lab.rounds import log_tail, without_own_folders
from perfbisect.lab.runner import Runner
from perfbisect.options import Backend
from perfbisect.projects.commit_range import CommitRange, could_matter
from perfbisect.result import (
    Change,
    Dip,
    Dismissed,
    Finding,
    Probe,
    ReleaseStep,
    Span,
    Suspect,
    TargetResult,
    holders_of_shared,
    largest_first,
    unnamed,
)
from perfbisect.search.failures import read_failure
from perfbisect.search.outcome import (
    EndFailed,
    Goal,
    HugeGap,
    Level,
    Outcome,
    Shift,
    Step,
    StopKind,
    SuspectedStep,
    by_commit,
)
from perfbisect.search.records import Costs, Variant
from perfbisect.search.search import search
from perfbisect.system.ledger import delete, write_own
from perfbisect.system.secrets import hide, hide_in_bytes

Scale = Mapping[str, float]  # For some metrics, the value that the line's first commit is to read.

_END_NAMES = "GOOD", "BAD"
_TOO_FAST = "over 3 times as fast as both ends, so it cannot be doing the work"
_SAME_BUILD = "Both ends build the same files, so they were not measured against each other."
_MOST_REWRITES = 5
_MOST_SUSPECTS = 10
_MOST_COMMITS_OF_A_SUSPECT = 5
_MOST_SPEEDS_ANNOUNCED = 3
_DRIFT_INTERVALS = 3  # A speed that has moved by more than so many widths of its interval is not just noisy.


class LineSearch:
    """The search of one line. Each step gets a bisect log, which is named `log_name` and a number."""

    def __init__(
        self,
        run: Run,
        runner: Runner,
        commits: CommitRange,
        goal: Goal,
        topic: object,
        log_name: str,
        lab: JournalLab | None = None,
        asked_runner: Runner | None = None,
    ) -> None:
        """`lab` is the experiment's, if it has been opened already.

        `asked_runner` has the user's own workload, if `runner` has a cheaper one.
        """
        self.lab = lab or run.lab(runner, commits, topic, ends=(commits.good, commits.bad))
        self._run = run
        self._runner = runner
        self._asked_runner = asked_runner or runner
        self._commits = commits
        self._goal = goal
        self._log_name = log_name
        self._is_main_search = topic == SEARCH  # Any other follows up a gap that has been seen.
        self._seen = self.lab.seen
        self._name = runner.progress.name
        self._folder = run.folder / self._name
        self._is_published = runner.builder.source.is_published
        self._announced: set[str] = set()
        # A step is reported when it is found and again at the end, often with the same marks.
        self._bisect_log = cache(partial(write_bisect_log, commits.repository, commits.good, commits.bad))

    def search(
        self, on_finding: Callable[[TargetResult], None] = lambda _: None, scale: Scale | None = None
    ) -> Outcome:
        """Return the search's outcome. Raise `PerfbisectError` if an end fails, or cannot be believed."""

        def report(outcome: Outcome) -> None:
            so_far = self.result(outcome, scale)
            self.announce_result(so_far)
            on_finding(so_far)

        with self.explaining_failures():
            return self.outcome(report)

    def outcome(self, on_finding: Callable[[Outcome], None], goal: Goal | None = None) -> Outcome:
        """Search without announcing anything. Raises `EndFailed` and `HugeGap`."""
        self._runner.progress.time_launches_anew()
        return search(
            self.lab,
            self.lab.history,
            self._commits.line,
            goal or self._goal,
            on_finding,
            on_small_gap=self._tell_small_gap,
        )

    def _tell_small_gap(self, shifts: Mapping[str, Shift]) -> None:
        if self._is_main_search:
            tell_small_gap(self._run, self._asked_runner, self._commits, self._seen.changes(shifts))

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn an end that fails, or that cannot be believed, into a `PerfbisectError`."""
        try:
            yield
        except EndFailed as failure:
            role = "GOOD" if failure.variant == self._commits.good else "BAD"
            raise end_failed(self._seen, failure.variant, role, self._folder) from failure
        except HugeGap as gap:
            change = self._seen.change(gap.metric, gap.shift)
            raise PerfbisectError(
                f"{gap.metric} is {change.before:.4g} {change.unit} at GOOD and {change.after:.4g} at BAD, "
                "over 100 times apart, so one end probably does not do its work. "
                "If that is real, add --allow-huge-gap."
            ) from gap

    def announce(self, outcome: Outcome) -> None:
        self.announce_result(self.result(outcome))

    def announce_result(self, so_far: TargetResult) -> None:
        """Tell the listener which commits stand, and which are withdrawn."""
        by_commits = groupby(so_far.findings, key=lambda finding: finding.commits)
        standing = [
            found_event(self._name, self._commits, list(findings), goes_on=not self._goal.first)
            for _, findings in by_commits
        ]
        names = {event.name for event in standing}
        for name in sorted(self._announced - names):
            self._run.listener(Withdrawn(self._name, name))
        for event in standing:
            self._run.listener(event)
        self._announced = names

    def result(self, outcome: Outcome, scale: Scale | None = None) -> TargetResult:
        """Return the outcome as a target's part of result.json, and write the logs that it names."""
        seen = self._seen
        ends = self._commits.good, self._commits.bad
        if scale:
            outcome = _on_scale(outcome, self._offsets(outcome, scale))
        findings = self._all_findings(outcome)
        remarks = notices(seen, ends, _END_NAMES, self._goal.min_effect, outcome.drift)
        if outcome.verdict == "not_reproduced" and not seen.costs:
            remarks.append(_SAME_BUILD)
        # The user has asked for no more, so nothing is left undone.
        is_first = outcome.stop is not None and outcome.stop.kind is StopKind.FIRST
        if is_first:
            outcome = replace(outcome, stop=None, remaining=(), suspects=())
        return TargetResult(
            name=self._name,
            verdict=verdict_of(findings) or outcome.verdict,
            findings=findings,
            remaining=unnamed((Span(good=good, bad=bad) for good, bad in outcome.remaining), findings),
            suspects=self._suspects(outcome) or None,
            metrics=seen.changes(outcome.ends),
            largest_possible=largest_possible(seen, outcome, self._goal.find),
            stopped=outcome.stopped or None,
            stopped_at_first=is_first or None,
            obstacle=outcome.obstacle,
            variation=dict(outcome.variation),
            dismissed=self._dismissed(outcome),
            slow_launches=slow_launches(seen, outcome.slow_launches),
            doubts=describe_doubts(seen, ends, _END_NAMES, outcome.doubts),
            notices=remarks,
            dips=self._dips(outcome),
            probes=self._probes(outcome),
        )

    def _offsets(self, outcome: Outcome, scale: Scale) -> Costs:
        """Return what has to be added to each metric's costs for GOOD to read as `scale` says."""
        good = outcome.levels.get(self._commits.good, {})
        return {
            metric: self._seen.cost(metric, scale[metric]) - level.cost
            for metric, level in good.items()
            if metric in scale
        }

    # Findings

    def _all_findings(self, outcome: Outcome) -> list[Finding]:
        earlier_logs = list(self._folder.glob(f"{self._log_name}-[0-9].log"))
        if earlier_logs:
            delete(*earlier_logs)  # Their steps may have been withdrawn since.
        findings = []
        for number, steps in enumerate(by_commit(outcome.steps), 1):
            log = self._write_bisect_log(outcome, steps[0], number)
            findings += self._findings(steps, log)
        _share_counts(findings, self._seen.changes(outcome.ends))
        return findings

    def _findings(self, steps: Sequence[Step], log: str) -> list[Finding]:
        """Return a finding for each metric that one commit or range has changed."""
        first = steps[0]
        findings = [self._finding(step, log) for step in steps]
        if self._is_published:
            backend = self._runner.workload.target.backend
            for finding, step in zip(findings, steps, strict=True):
                measured = self._seen.change(step.metric, step.shifts[step.metric])
                between_releases(finding, measured, self._commits, self.lab, backend)
        else:
            landing = first_landing(self._commits.repository, first.before, first.commits[-1])
            for finding in findings:
                finding.first_landing = landing
        changes = self._seen.changes(first.shifts)
        for finding in holders_of_shared(findings, len(changes)):
            finding.metrics = list(changes)
        return findings

    def _finding(self, step: Step, log: str) -> Finding:
        return Finding(
            **dict(self._seen.change(step.metric, step.shifts[step.metric])),
            kind="commit" if len(step.commits) == 1 else "range",
            commits=list(step.commits),
            share=step.share,
            bisect_log=log,
            parent=step.before,
            merges=list(step.merges),
            unmeasured_rewrites=list(step.unmeasured_rewrites[:_MOST_REWRITES]),
            revert_failed=step.revert_failed,
        )

    def _write_bisect_log(self, outcome: Outcome, step: Step, number: int) -> str:
        """Take the step's marks through a real `git bisect`, and return the path of its log."""
        if self._is_published:
            # This leaves git with the commits between the two releases.
            text = self._bisect_log(((step.before, "good"), (step.commits[-1], "bad")), ())
        else:
            text = self._bisect_log(tuple(self._marks(outcome, step)), step.commits)
        return write_file(self._folder, f"{self._log_name}-{number}.log", text.encode())

    def _marks(self, outcome: Outcome, step: Step) -> list[tuple[str, Word]]:
        """Return each measured commit, with the side of this step that its speed is on."""
        shift = step.shifts[step.metric]
        middle = shift.before + shift.change / 2
        marks: list[tuple[str, Word]] = []
        for commit in self._seen.commits:
            level = self._levels_of(outcome, commit).get(step.metric)
            if self._why_skipped(outcome, commit):
                marks.append((commit, "skip"))
            elif level:
                marks.append((commit, "bad" if (level.cost - middle) * shift.change > 0 else "good"))
        return marks

    # Changes that are not findings, and the commits that were tried

    def _suspects(self, outcome: Outcome) -> list[Suspect]:
        """Return the likeliest suspects, less those against which the launches say nothing."""
        steps = [
            step
            for step in outcome.suspects
            if not self._seen.change(step.metric, step.shift).could_be_anything
        ]
        return [self._suspect(step) for step in steps[:_MOST_SUSPECTS]]

    def _suspect(self, step: SuspectedStep) -> Suspect:
        line = [step.before, *step.commits]
        if self._is_published:
            line = self._commits.between(line[0], line[-1]).line
        commits = could_matter(self._commits.repository, line, self._runner.workload.target.backend)
        return Suspect(
            **dict(self._seen.change(step.metric, step.shift)),
            good=line[0],
            bad=line[-1],
            commit_count=len(line) - 1,
            commits=(commits or line[1:])[:_MOST_COMMITS_OF_A_SUSPECT],
        )

    def _dismissed(self, outcome: Outcome) -> list[Dismissed]:
        return [
            Dismissed(
                metric=step.metric,
                commit=step.commit,
                change=self._seen.relative_change(step.metric, step.change),
                reason=step.reason,
            )
            for step in outcome.dismissed
        ]

    def _dips(self, outcome: Outcome) -> list[Dip]:
        return [
            Dip(
                metric=dip.metric,
                first_seen=dip.first_seen,
                gone_by=dip.gone_by,
                change=self._seen.relative_change(dip.metric, dip.change),
            )
            for dip in outcome.dips
        ]

    def _probes(self, outcome: Outcome) -> list[Probe]:
        tried = self._seen.commits
        positions = probe_positions(self._commits, tried, is_published=self._is_published)
        return [self._probe(outcome, commit, positions.get(commit)) for commit in tried]

    def _probe(self, outcome: Outcome, commit: str, position: int | None) -> Probe:
        seen = self._seen
        probe = Probe(
            commit=commit,
            position=position,
            launches=seen.launches[commit],
            skipped=self._why_skipped(outcome, commit),
            log=write_failure_log(seen, commit, self._folder),
            patched=self._run.patches.apply(commit)[1],
        )
        if probe.skipped:
            return probe
        for metric, level in self._levels_of(outcome, commit).items():
            probe.values[metric] = seen.level(metric, level.cost)
            is_exact = metric in outcome.ends and outcome.ends[metric].is_exact
            if math.isfinite(level.margin) and not is_exact:
                probe.intervals[metric] = seen.interval(metric, level.cost, level.margin)
        program = self.lab.records().program(commit)
        if probe.values and program != commit and program.isalnum():
            probe.same_build_as = program
        return probe

    def _levels_of(self, outcome: Outcome, commit: str) -> Mapping[str, Level]:
        return outcome.levels.get(commit) or outcome.levels.get(self.lab.records().program(commit), {})

    def _why_skipped(self, outcome: Outcome, commit: str) -> str | None:
        if commit in self._seen.failures:
            return self._seen.failures[commit].reason
        return _TOO_FAST if commit in outcome.too_fast else None


def between_releases(
    finding: Finding, measured: Change, commits: CommitRange, lab: JournalLab, backend: Backend
) -> None:
    """Make the finding of a step between two releases name the commits between those."""
    good = finding.parent
    bad = finding.commits[-1]
    line = commits.between(good, bad).line
    suspects = could_matter(commits.repository, line, backend)
    finding.commits = line[1:]
    finding.kind = "commit" if len(line) == 2 and suspects else "range"
    finding.releases = ReleaseStep(
        good=good,
        bad=bad,
        assets=(lab.asset(good), lab.asset(bad)),
        measured=measured,
        could_matter=suspects,
        packaging=not suspects,
    )


def found_event(target: str, commits: CommitRange, findings: Sequence[Finding], *, goes_on: bool) -> Found:
    """Return the event for the findings of one commit or range."""
    shas = findings[0].commits
    if len(shas) == 1:
        name = commits.label(shas[0])
        subject = hide(describe(commits.repository, shas[0], commits.project.naming).subject)
    else:
        name = f"{commits.label(shas[0])} to {commits.label(shas[-1])}"
        subject = "one of these"
    largest = largest_first(finding for finding in findings if not finding.symptom)
    speeds = [change.speed() for change in largest[:_MOST_SPEEDS_ANNOUNCED]]
    return Found(target, name, subject, speeds, goes_on)


def probe_positions(commits: CommitRange, tried: Sequence[str], *, is_published: bool) -> dict[str, int]:
    """Return how many commits lie between GOOD and each that was tried, unless it is off their line."""
    if is_published:
        return {commit: commits.repository.count(commit, after=commits.good) for commit in tried}
    return {commit: position for position, commit in enumerate(commits.line)}


def _share_counts(findings: Sequence[Finding], gaps: Sequence[Change]) -> None:
    """Make a counter's shares those of amounts. On a log scale, a harmless 2 to 8 would outweigh 20 to 66."""
    for gap in gaps:
        own = [finding for finding in findings if finding.metric == gap.metric and gap.is_count]
        amounts = [abs(finding.after - finding.before) for finding in own]
        for finding, amount in zip(own, amounts, strict=True):
            finding.share = amount / max(sum(amounts), abs(gap.after - gap.before))


def _on_scale(outcome: Outcome, offsets: Costs) -> Outcome:
    """Return the outcome with each metric's costs moved by its offset. No change is affected."""

    def moved(shifts: Mapping[str, Shift]) -> dict[str, Shift]:
        return {
            metric: replace(shift, before=shift.before + offsets.get(metric, 0))
            for metric, shift in shifts.items()
        }

    levels = {}
    for variant, own in outcome.levels.items():
        levels[variant] = {
            metric: replace(level, cost=level.cost + offsets.get(metric, 0)) for metric, level in own.items()
        }
    # If GOOD has read very differently at another time, then the machine drifted in between.
    drift = dict(outcome.drift)
    for metric, shift in outcome.ends.items():
        size = abs(offsets.get(metric, 0))
        if size > _DRIFT_INTERVALS * (shift.high - shift.low):
            drift[metric] = max(size, drift.get(metric, 0))
    steps = [replace(step, shifts=moved(step.shifts)) for step in outcome.steps]
    suspects = [
        replace(step, shift=moved({step.metric: step.shift})[step.metric]) for step in outcome.suspects
    ]
    return replace(
        outcome, ends=moved(outcome.ends), steps=steps, suspects=suspects, levels=levels, drift=drift
    )


def verdict_of(findings: Sequence[Finding]) -> Literal["culprit", "range"] | None:
    """Return the verdict that these findings make, or None if there are none."""
    if not findings:
        return None
    return "culprit" if any(finding.kind == "commit" for finding in findings) else "range"


def end_failed(seen: Observations, variant: Variant, role: str, folder: Path) -> PerfbisectError:
    """Return the error for an end that cannot be measured. `role` is its name at the start of a sentence."""
    failure = seen.failures.get(variant)
    if failure:
        fault = f"{role} ({variant[:9]}) {failure.reason}"
        was_built = bool(seen.failed_launches[variant])
        cause = read_failure(failure)
        if was_built and cause.kind in ("assertion", "out_of_memory") and cause.summary not in fault:
            fault += f": {without_own_folders(cause.summary)}"
        return EndBroken(
            fault,
            write_failure_log(seen, variant, folder),
            log_tail(failure.log),
            variant,
            was_built=was_built,
            failed=set(seen.failures),
        )
    own = set(seen.costs.get(variant, ()))
    lacked = set().union(*seen.costs.values()) - own
    return PerfbisectError(
        f"{role} ({variant[:9]}) gives none of the metrics that the other end gives. "
        f"It gives {listed(sorted(own)) or 'none'}, and lacks {listed(sorted(lacked)) or 'none'}. "
        "Have both print the same rows, each with a name."
    )


def write_file(folder: Path, name: str, content: bytes) -> str:
    """Write a file into a target's folder, without secrets, and return its path within --out."""
    write_own(folder / name, hide_in_bytes(content))
    return f"{folder.name}/{name}"


def write_failure_log(seen: Observations, variant: Variant, folder: Path) -> str | None:
    failure = seen.failures.get(variant)
    if not (failure and failure.log):
        return None
    return write_file(folder, f"logs/{variant[:12]}.txt", failure.log.encode())
