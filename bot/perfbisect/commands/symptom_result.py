"""Projects the outcome of a search for a failure or a changed output into the terms of result.json."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from perfbisect.commands.run import Run
from perfbisect.commands.verdict import between_releases, probe_positions, write_failure_log, write_file
from perfbisect.errors import OutOfBudget
from perfbisect.git.bisect_log import Word, write_bisect_log
from perfbisect.git.history import first_landing
from perfbisect.git.source_code import definitions
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.rounds import without_own_folders
from perfbisect.lab.runner import Runner
from perfbisect.profiles.moved import function_name
from perfbisect.projects.commit_range import CommitRange
from perfbisect.quantities import plural
from perfbisect.result import Change, Finding, Probe, Sightings, Span, Symptom, TargetResult
from perfbisect.search.failures import Failure
from perfbisect.search.outcome import Goal
from perfbisect.search.outputs import OutputGap, Rounding, gap_between
from perfbisect.search.records import Ending, Variant
from perfbisect.search.sightings import Count
from perfbisect.search.stacks import functions_in, innermost_function
from perfbisect.search.symptom_search import SymptomOutcome, SymptomStep, clean_and_affected
from perfbisect.search.symptoms import Ends, Followed, failures_in

_MOST_REWRITES = 5
_LEAST_PART_TOLD = 0.2  # Of the gap between two outputs.
_Z = 1.96


class Confirmation(NamedTuple):
    """The experiment that holds the launches of a step's two sides."""

    lab: JournalLab
    on_full_builds: bool | None = None


@dataclass
class SymptomReport:
    run: Run
    runner: Runner
    commits: CommitRange
    goal: Goal
    lab: JournalLab
    outcome: SymptomOutcome
    confirmation: Confirmation

    def result(self, log_name: str) -> TargetResult:
        """Return the outcome as a target's part of result.json, and write the logs that it names."""
        outcome = self.outcome
        found = TargetResult(
            name=self.runner.progress.name,
            verdict=outcome.verdict,
            lean=self.runner.builder.source.lean,
            stopped=outcome.stop.advice if outcome.stop else None,
            notices=[self._undone_notice(*each) for each in outcome.undone],
        )
        if outcome.remaining:
            found.remaining = [Span(good=outcome.remaining[0], bad=outcome.remaining[1])]
        if not outcome.ends:
            return found
        found.probes = self._probes()
        if outcome.followed:
            found.symptom = self._symptom(self.lab, self.commits.good, self.commits.bad)
        if outcome.step:
            found.findings = [self._finding(outcome.step, log_name)]
            found.stopped_at_first = self.goal.first or None
        if outcome.verdict == "not_reproduced":
            ends = clean_and_affected(self.commits.good, self.commits.bad, self.goal)
            found.instead = what_the_ends_do(self.lab, self.commits, self.goal, outcome.ends, *ends)
            found.next_command = self._next_command(outcome.ends)
        return found

    def crashes_elsewhere(self) -> bool:
        """Return whether the step and the end crash in different functions, with only a signal in common."""
        step = self.outcome.step
        if not step or not isinstance(self._followed.symptom, Failure):
            return False
        _, affected = clean_and_affected(step.before, step.after, self.goal)
        _, end = clean_and_affected(self.commits.good, self.commits.bad, self.goal)
        if not self._followed.symptom.is_bare_signal or affected == end:
            return False
        of_step = self._backtrace(self.confirmation.lab, step.before, step.after)
        of_end = self._backtrace(self.lab, self.commits.good, self.commits.bad)
        here = innermost_function(of_step)
        there = innermost_function(of_end)
        if not (here and there) or here in functions_in(of_end) or there in functions_in(of_step):
            return False  # One build may have inlined what the other has not.
        name = function_name(here)
        return bool(definitions(self.commits.repository, end, [name])[name])  # Otherwise it was renamed.

    @property
    def _folder(self) -> Path:
        return self.run.folder / self.runner.progress.name

    @property
    def _followed(self) -> Followed:
        assert self.outcome.followed
        return self.outcome.followed

    def _next_command(self, ends: Ends) -> str | None:
        """Return the command for the question that these ends raise."""
        find = self.goal.find
        if ends is Ends.REVERSED:
            return self.run.command_to_find("fix" if find == "failure" else "failure", self.commits)
        if ends is Ends.BOTH and find == "failure":
            return self.run.command_to_find(find, self.commits.along([self.commits.good]))
        if ends is Ends.NEITHER and find != "output" and self.runner.workload.model:
            return self.run.command_to_find("output", self.commits)
        return None

    # The finding

    def _finding(self, step: SymptomStep, log_name: str) -> Finding:
        lab = self.confirmation.lab
        symptom = self._symptom(lab, step.before, step.after)
        symptom.on_full_builds = self.confirmation.on_full_builds
        failure = self._followed.symptom
        if isinstance(failure, Failure):
            symptom.backtrace = self._backtrace(lab, step.before, step.after) or None

        change = _as_change(symptom)
        finding = Finding(
            **dict(change),
            kind="commit" if len(step.commits) == 1 else "range",
            commits=list(step.commits),
            share=1,
            bisect_log=self._write_bisect_log(step, log_name),
            parent=step.before,
            merges=list(step.merges),
            revert_failed=step.revert_failed,
            unmeasured_rewrites=list(step.unvisited_rewrites[:_MOST_REWRITES]),
            symptom=symptom,
        )
        if isinstance(failure, OutputGap):
            self._add_share_of_the_gap(finding, step)
        if self.runner.builder.source.is_published:
            between_releases(finding, change, self.commits, self.lab, self.runner.workload.target.backend)
        else:
            finding.first_landing = first_landing(self.commits.repository, step.before, step.after)
        return finding

    def _backtrace(self, lab: JournalLab, before: Variant, after: Variant) -> str:
        """Return the stack of the side that fails, or nothing if there is none or no time for one."""
        _, affected = clean_and_affected(before, after, self.goal)
        failure = _first_with(self._followed, lab.records().endings[affected], shown=True)
        assert isinstance(failure, Failure)
        try:
            return without_own_folders(lab.backtrace(affected, failure))
        except OutOfBudget:
            return ""

    def _add_share_of_the_gap(self, finding: Finding, step: SymptomStep) -> None:
        endings = self.lab.records().endings
        before = self._followed.usual_share(endings[step.before], shown=False)
        after = self._followed.usual_share(endings[step.after], shown=True)
        finding.share = after - before
        finding.notes += self._notes_on_other_lines(step)
        label = self.commits.label
        others = (
            (before, "before", self.commits.good, step.before),
            (1 - after, "after", step.after, self.commits.bad),
        )
        for part, when, first, last in others:
            if part >= _LEAST_PART_TOLD:
                finding.notes.append(
                    f"{part:.0%} of the gap between the outputs comes {when} it. To find that, give "
                    f"{label(first)} and {label(last)} as the ends."
                )

    def _notes_on_other_lines(self, step: SymptomStep) -> list[str]:
        """Name a line in which the ends differ too, and which this step leaves as it was."""
        gap = self._followed.symptom
        assert isinstance(gap, OutputGap)
        endings = self.lab.records().endings
        before = _first_with(self._followed, endings[step.before], shown=False)
        after = _first_with(self._followed, endings[step.after], shown=True)
        line = gap.other_line(str(before), str(after))
        if not line:
            return []
        quoted = line.replace("`", "'")
        return [f"The ends also differ in the line `{quoted}`, which another commit changes."]

    def _symptom(self, lab: JournalLab, before: Variant, after: Variant) -> Symptom:
        followed = self._followed
        endings = lab.records().endings
        earlier = sightings(followed.count(endings[before]))
        later = sightings(followed.count(endings[after]))
        _, affected = clean_and_affected(before, after, self.goal)
        shown = _first_with(followed, endings[affected], shown=True)
        if isinstance(followed.symptom, OutputGap):
            absent = _first_with(followed, endings[before], shown=False)
            outputs = followed.symptom.lines_of(str(absent)), followed.symptom.lines_of(str(shown))
            return Symptom(
                kind="output", summary="the output differs", before=earlier, after=later, outputs=outputs
            )
        assert isinstance(shown, Failure)
        return Symptom(
            kind=shown.kind,
            signature=shown.signature if followed.steady_words is None else None,
            summary=without_own_folders(shown.summary),
            before=earlier,
            after=later,
            lines=without_own_folders(shown.lines),
            log=write_file(
                self._folder, f"logs/{affected[:12]}.txt", lab.seen.logs[affected, shown].encode()
            ),
        )

    def _write_bisect_log(self, step: SymptomStep, log_name: str) -> str:
        """Take the marks through a real `git bisect`, for which "good" is whatever the first end does."""
        commits = self.commits
        if self.runner.builder.source.is_published:
            marks: list[tuple[str, Word]] = [(step.before, "good"), (step.after, "bad")]
            answer: Sequence[str] = ()
        else:
            marks = [
                (commit, self._mark(commit)) for commit in self.lab.seen.commits if self._is_judged(commit)
            ]
            answer = step.commits
        text = write_bisect_log(commits.repository, commits.good, commits.bad, marks, answer)
        return write_file(self._folder, f"{log_name}-1.log", text.encode())

    def _is_judged(self, commit: Variant) -> bool:
        records = self.lab.records()
        return records.programs[commit] is None or bool(records.endings[commit])

    def _mark(self, commit: Variant) -> Word:
        count = self._followed.count(self.lab.records().endings[commit])
        if not count.launches:
            return "skip"
        return "bad" if bool(count.shown) != (self.goal.find == "fix") else "good"

    def _undone_notice(self, step: SymptomStep, undone_by: Variant) -> str:
        label = self.commits.label
        return f"The same step came earlier, at {label(step.after)}, and was undone by {label(undone_by)}."

    # The commits that were tried

    def _probes(self) -> list[Probe]:
        tried = self.lab.seen.commits
        positions = probe_positions(self.commits, tried, is_published=self.runner.builder.source.is_published)
        return [self._probe(commit, positions.get(commit)) for commit in tried]

    def _probe(self, commit: Variant, position: int | None) -> Probe:
        records = self.lab.records()
        endings = records.endings[commit]
        followed = self.outcome.followed
        count = (
            followed.count(endings) if followed else Count(absent=len(endings) - len(failures_in(endings)))
        )
        probe = Probe(
            commit=commit,
            position=position,
            launches=count.launches,
            shown=count.shown,
            patched=self.run.patches.apply(commit)[1],
        )
        if records.programs[commit] is None or (endings and not count.launches):
            probe.launches = len(endings)
            probe.skipped = why_skipped(self.lab, commit, self.goal)
            probe.log = write_failure_log(self.lab.seen, commit, self._folder)
        else:
            probe.failed_launches = len(endings) - count.launches
        if not endings and records.program(commit) != commit and records.program(commit).isalnum():
            probe.same_build_as = records.program(commit)
        return probe


def sightings(count: Count) -> Sightings:
    return Sightings(shown=count.shown, launches=count.launches)


def why_skipped(lab: JournalLab, variant: Variant, goal: Goal) -> str:
    """Return why no launch of a variant could be judged, as the predicate of a sentence about it."""
    endings = lab.records().endings[variant]
    if not endings:
        return lab.seen.why_unusable(variant)
    latest = endings[-1]
    if isinstance(latest, str):
        return f"has another verdict than either end: its check {latest.splitlines()[-1]}"
    how = "fails" if goal.find == "output" else "fails in another way"
    return f"{how}: {without_own_folders(latest.summary)}"


def what_the_ends_do(
    lab: JournalLab, commits: CommitRange, goal: Goal, ends: Ends, clean: Variant, affected: Variant
) -> str:
    """Return in whole sentences why there is no step to find between two ends."""
    endings = lab.records().endings
    one = f"`{commits.label(clean)}`"
    other = f"`{commits.label(affected)}`"
    if ends is Ends.SAME_BUILD:
        return "Both ends build the same files, so they were not launched against each other."
    if ends is Ends.REVERSED:
        return f"It is {one} that fails, and {other} runs."
    if goal.find == "output":
        if ends is Ends.BOTH:
            return f"The output of {one} changes from launch to launch, and is at times that of {other}."
        return _how_outputs_agree(endings[clean], endings[affected], f"{one} and {other}")
    if ends is Ends.BOTH:
        if goal.find == "fix":
            return f"It is not fixed: {one} still fails as {other} does."
        return f"{one} already fails as {other} does."

    count = len(endings[affected])
    failures = failures_in(endings[affected])
    if failures:
        how = "but not in the way that was sought" if goal.failure else "never twice in the same way"
        latest = without_own_folders(failures[-1].summary).replace("`", "'")
        launches = plural(count, "launch")
        return f"{other} failed in {len(failures)} of {launches}, {how}. The last was: `{latest}`."
    rarest = 1 - 0.05 ** (1 / count)
    return (
        f"{other} did not fail in {plural(count, 'launch')}. "
        f"A failure that comes in over {math.ceil(100 * rarest)}% of them would very likely have shown."
    )


def _how_outputs_agree(firsts: Sequence[Ending], seconds: Sequence[Ending], names: str) -> str:
    goods = [ending for ending in firsts if isinstance(ending, str)]
    bads = [ending for ending in seconds if isinstance(ending, str)]
    if len({*goods, *bads}) == 1:
        return f"{names} give the same output."
    gap = gap_between(goods, bads[0], Rounding(0, 0))
    if not gap or len(set(bads)) > 1:
        return f"The outputs of {names} change from launch to launch, and show no lasting difference."
    if not gap_between(goods, bads[0], Rounding(numbers=sys.float_info.min)):
        return f"The outputs of {names} differ only in a version, or in a number that is as good as zero."
    return (
        f"The outputs of {names} differ by {100 * gap.size:.2g}%, which harmless rounding can do. "
        "To find the commit all the same, add `--rounding 0`."
    )


def _first_with(followed: Followed, endings: Sequence[Ending], *, shown: bool) -> Ending:
    """Return the first launch that shows the symptom, or that does not. Failing that, any first one."""
    return next((ending for ending in endings if followed.is_in(ending) is shown), endings[0])


def _as_change(symptom: Symptom) -> Change:
    """Return the shares of launches that show it, with Newcombe's interval for their difference."""
    before, before_low, before_high = _share_and_interval(symptom.before)
    after, after_low, after_high = _share_and_interval(symptom.after)
    change = after - before
    low = change - math.hypot(after - after_low, before_high - before)
    high = change + math.hypot(after_high - after, before - before_low)
    return Change(
        metric="output" if symptom.kind == "output" else "failure",
        unit="of launches",
        better="lower",
        before=before,
        after=after,
        change=change,
        interval=(max(low, -1), min(high, 1)),
    )


def _share_and_interval(seen: Sightings) -> tuple[float, float, float]:
    """Return the share of launches that show it, and Wilson's 95% interval."""
    weight = seen.launches + _Z**2
    middle = (seen.shown + _Z**2 / 2) / weight
    margin = _Z * math.sqrt(seen.shown * (1 - seen.shown / seen.launches) + _Z**2 / 4) / weight
    return seen.shown / seen.launches, middle - margin, middle + margin
