"""The evidence for one step, and what was learned about it: its share, its lines and its profile."""

from collections.abc import Iterable, Iterator, Sequence

from perfbisect.projects.names import UPSTREAM
from perfbisect.quantities import plural
from perfbisect.report.answer import StepFindings, identify_step, upstream_steps
from perfbisect.report.cheaper import cheaper_step_facts
from perfbisect.report.document import (
    Block,
    Bullets,
    Folded,
    Grid,
    Listing,
    Paragraph,
    Rank,
    TextLine,
    capped,
    literal,
    series,
    strong,
)
from perfbisect.report.phrases import CommitNames, changes_table, describe_changes, list_percentages
from perfbisect.report.symptoms import step_evidence
from perfbisect.result import (
    Change,
    Check,
    Explanation,
    Finding,
    Kernel,
    Profile,
    ProfilerName,
    ReleaseStep,
    Remedy,
    Result,
    Time,
)

_MAX_EXPLANATIONS = 3
_MAX_HUNKS = 10
_MAX_PROFILES = 2
_MAX_KERNELS = 12
_MAX_PROFILE_NOTES = 3
_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def step_blocks(
    step: StepFindings, names: CommitNames, lead: TextLine, *, is_named_above: bool
) -> Iterator[Block]:
    """Yield all that a report says of one step. `lead` opens its first sentence, and may be empty."""
    yield _step_heading(step, names, lead, is_named_above=is_named_above)
    if step[0].symptom:
        yield from step_evidence(step[0], step[0].symptom, names)
    else:
        yield _step_table(step, names)
    yield from learned_about(step, names)
    if not names.upstream:
        upstream_names = CommitNames(names.result, upstream=True)
        upstream_lead: TextLine = [strong(f"In {UPSTREAM.title}"), ", "]
        for merged in upstream_steps(step):
            yield from step_blocks(merged, upstream_names, upstream_lead, is_named_above=True)


def learned_about(step: StepFindings, names: CommitNames) -> Iterator[Block]:
    """Yield what is known of a step besides its size."""
    yield from profile_blocks([finding.explanation for finding in step], names)
    facts = list(_step_facts(step, names))
    if facts:
        yield Bullets("", capped(facts, 20))
    for explanation in explanations(step):
        if explanation.has_lines:
            yield from _hunk_blocks(explanation, step[0].commits[-1], names)


def explanations(step: StepFindings) -> list[Explanation]:
    """Return what --explain found, without the profiles. What several metrics share is given once."""
    distinct: dict[str, Explanation] = {}
    for finding in step:
        if finding.explanation:
            explanation = finding.explanation.model_copy(update={"profile": None, "kernels": []})
            if explanation != Explanation():
                distinct[repr(explanation)] = explanation
    return list(distinct.values())[:_MAX_EXPLANATIONS]


def _step_heading(step: StepFindings, names: CommitNames, lead: TextLine, *, is_named_above: bool) -> Block:
    first = step[0]
    last_commit = first.commits[-1]
    if first.kind == "commit":
        line = [lead]
        if is_named_above:
            line.append(literal(last_commit[:9]))
        else:
            line.append(identify_step(step, names, link_pull_requests=False))
        date = names.commit(last_commit).date[:10]
        if date:
            line.append(f" ({date})")
        return Paragraph([line, names.subject(last_commit)])

    start: TextLine = [lead, "the step"] if lead else "The step"
    if first.releases and not first.releases.from_source:
        return _commits_between_releases(first, first.releases, names, start)
    *unmeasured, measured = map(names.with_subject, first.commits)
    title = [start, " is in one of these. Only the last could be measured:"]
    return Bullets(title, [*capped(unmeasured), measured])


def _commits_between_releases(
    finding: Finding, releases: ReleaseStep, names: CommitNames, start: TextLine
) -> Bullets:
    count = len(finding.commits)
    if len(releases.could_matter) == count:
        which = f"Their {plural(count, 'commit')}"
    else:
        which = f"Of their {count} commits, {len(releases.could_matter) or 'none'}"
    title = [start, " is between releases ", names.name(releases.good), " and ", names.name(releases.bad)]
    title.append(f". {which} could matter")
    title.append(":" if releases.could_matter else ".")
    return Bullets(title, capped([names.with_subject(sha) for sha in releases.could_matter], 30))


def _step_table(step: StepFindings, names: CommitNames) -> Grid:
    measured: dict[str, Change] = {}
    for finding in step:
        measured |= {change.metric: change for change in finding.metrics}
    # Where a metric has both, the confirming launches give the better estimate.
    measured |= {finding.metric: finding for finding in step}

    first = step[0]
    before: list[TextLine] = ["Parent " if first.kind == "commit" else "Before "]
    if first.parent:
        before.append(names.name(first.parent))
    after: TextLine = ["Commit " if first.kind == "commit" else "After ", names.name(first.commits[-1])]
    title = ""
    if first.releases:
        title = "Built from source:" if first.releases.from_source else "As published:"
    return changes_table(title, (before, after), list(measured.values()), names.result)


def _step_facts(step: StepFindings, names: CommitNames) -> Iterator[TextLine]:
    yield from cheaper_step_facts(step, names.result)
    if not names.upstream and names.result.kind != "check" and not step[0].symptom:
        yield _share_of_the_gap(step, names.result)
    yield from _release_facts([finding.releases for finding in step if finding.releases], names)
    yield from _history_facts(step[0], names)
    yield from _remedy_facts(step)

    other_targets: dict[str, list[Change]] = {}
    notes = []
    for finding in step:
        other_targets |= finding.other_targets
        notes += finding.notes
    for name, changes in other_targets.items():
        yield ["On ", literal(name), ": ", list_percentages(changes, names.result) or "not measured", "."]
    yield from dict.fromkeys(notes)
    yield from _explained_facts(step, names)


def _share_of_the_gap(step: StepFindings, result: Result) -> TextLine:
    cheaper = [finding for finding in step if finding.cheaper]
    if cheaper and not any(target.metrics for target in result.targets if step[0] in target.findings):
        share = max(finding.share for finding in cheaper)
        return (
            f"It explains {share:.0%} of the cheaper workload's gap. The ends were not launched at full size."
        )
    if len(step) > 3:
        shares = [finding.share for finding in step]
        ends = dict.fromkeys([f"{min(shares):.0%}", f"{max(shares):.0%}"])
        return f"It explains {' to '.join(ends)} of the gap in each of these metrics."
    parts: list[TextLine] = [[f"{each.share:.0%} of the gap in ", literal(each.metric)] for each in step]
    return ["It explains ", series(parts), "."]


def _release_facts(steps: Sequence[ReleaseStep], names: CommitNames) -> Iterator[TextLine]:
    """Yield what published binaries showed. `steps` are the same step in each metric."""
    if not steps:
        return
    first = steps[0]
    old_asset, new_asset = first.assets
    assets: TextLine = ["from ", literal(old_asset), " to ", literal(new_asset)]
    if first.from_source and names.result.seeks_symptom:
        yield ["Published binaries led to it, ", assets, "."]
        return
    if first.from_source:
        published = describe_changes([step.measured for step in steps], names.result)
        yield ["Published binaries led to it: ", published, " ", assets, "."]
        return

    yield ["Measured ", assets, "."]
    if first.compiled:
        instead: TextLine = "" if names.result.seeks_symptom else ", and are one program"
        if first.in_source:
            compiled = [step.in_source for step in steps if step.in_source]
            instead = [" (", describe_changes(compiled, names.result), ")"]
        yield [
            "Source builds of the same two commits do not show this step",
            instead,
            ". So it comes from how the releases were built, alone or together with one of these commits.",
        ]
    elif not first.packaging:
        old_kind = old_asset.replace(names.brief(first.good), "")
        new_kind = new_asset.replace(names.brief(first.bad), "")
        if old_kind == new_kind:
            yield "Until source builds show it too, the cause may also be in how they were built."
        else:
            yield "The two are of different kinds, so the cause may also be in how they were built."


def _history_facts(finding: Finding, names: CommitNames) -> Iterator[TextLine]:
    if finding.merges:
        merges = series(map(names.hash_and_label, finding.merges), ", through ", 4)
        yield ["It came in with merge ", merges, "."]
    if finding.first_landing:
        yield ["It lands again what first landed in ", names.with_subject(finding.first_landing), "."]
    if finding.unmeasured_rewrites:
        yield [
            "Later commits rewrite its lines and were not measured, so its step may not last: ",
            series(map(names.hash_and_label, finding.unmeasured_rewrites)),
            ".",
        ]
    if finding.revert_failed and finding.symptom:
        yield "It cannot be reverted on BAD, so a brief later fix followed by a new fault is not ruled out."
    elif finding.revert_failed:
        yield (
            "It cannot be reverted on BAD, so it is not proven that its step still counts there: between two "
            "later probes, one commit could have fixed it and another made one as large."
        )


def _remedy_facts(step: StepFindings) -> Iterator[TextLine]:
    """Yield a sentence for each other value of a moved default that was tried."""
    tried: dict[tuple[str, str], list[tuple[str, Remedy]]] = {}
    for finding in step:
        for remedy in finding.remedies:
            tried.setdefault((remedy.setting, remedy.args), []).append((finding.metric, remedy))
    for outcomes in tried.values():
        yield _remedy_sentence(outcomes, name_metrics=len(step) > 1)


def _remedy_sentence(outcomes: Sequence[tuple[str, Remedy]], *, name_metrics: bool) -> TextLine:
    recovered = []
    for metric, outcome in outcomes:
        if outcome.recovers is not None:
            part: list[TextLine] = [strong(f"{max(outcome.recovers, 0):.0%}")]
            if name_metrics:
                part += [" of ", literal(metric)]
            recovered.append(part)

    _, remedy = outcomes[0]
    sentence: list[TextLine] = [literal(remedy.args)]
    if recovered:
        sentence += [" recovers ", series(recovered, most=3)]
    else:
        sentence.append(" did not run")
    sentence += [": the default of ", literal(remedy.setting)]
    if remedy.was is None:
        return [sentence, " is new, at ", literal(remedy.now), "."]
    return [sentence, " moved from ", literal(remedy.was), " to ", literal(remedy.now), "."]


def _explained_facts(step: StepFindings, names: CommitNames) -> Iterable[TextLine]:
    """Return the answers to the questions of --explain. Several may give the same reason for having none."""
    by_summary: dict[str, TextLine] = {}
    for explanation in explanations(step):
        output = explanation.same_output
        if output and output.status == "no":
            by_summary[output.summary] = [strong("Warning:"), " ", output.summary]
        elif output:
            by_summary[output.summary] = output.summary
        if explanation.revert:
            by_summary[explanation.revert.summary] = explanation.revert.summary
        if explanation.tip:
            by_summary[explanation.tip.summary] = _tip_sentence(explanation.tip, names)
        if explanation.lines:
            by_summary[explanation.lines.summary] = explanation.lines.summary
    return by_summary.values()


def _tip_sentence(tip: Check, names: CommitNames) -> TextLine:
    """Add its figure to the summary of the branch tip. The other summaries state their own."""
    if not tip.measured:
        return tip.summary
    change = list_percentages([tip.measured], names.result)
    return [tip.summary.removesuffix("."), ": ", change, " against the parent."]


def _hunk_blocks(explanation: Explanation, sha: str, names: CommitNames) -> Iterator[Block]:
    hunks = explanation.hunks
    title: list[TextLine] = ["The lines that carry the step"]
    if explanation.patch:
        title += [" (", literal(explanation.patch), " undoes only these)"]
    yield Bullets([title, ":"], capped([names.hunk(sha, hunk) for hunk in hunks], _MAX_HUNKS), Rank.EVIDENCE)

    diffs = [Listing(literal(hunk.path), hunk.diff, "diff") for hunk in hunks[:_MAX_HUNKS] if hunk.diff]
    if diffs:
        shown = plural(len(hunks), "hunk")
        if len(diffs) < len(hunks):
            shown = f"{len(diffs)} of the {shown}"
        yield Folded(f"The diff of {shown}", diffs)


def profile_blocks(explained: Iterable[Explanation | None], names: CommitNames) -> Iterator[Block]:
    """Yield a sentence and a table for each profile, or the reason why there is none."""
    # Findings may share a profile, and several profiles may be missing for the same reason.
    distinct: dict[str, tuple[Profile, list[Kernel]]] = {}
    for explanation in explained:
        if explanation and explanation.profile:
            profile = explanation.profile
            distinct[profile.missing or profile.metric] = (profile, explanation.kernels[:_MAX_KERNELS])
    for profile, kernels in list(distinct.values())[:_MAX_PROFILES]:
        if profile.missing:
            yield Paragraph(["No profile: ", profile.missing, "."])
            continue
        view = _ProfileView(profile, kernels, names)
        if view.rows:
            yield view.summary()
            yield view.table()


class _ProfileView:
    """One profile, with its times in the unit that suits the row which moved most."""

    def __init__(self, profile: Profile, kernels: Sequence[Kernel], names: CommitNames) -> None:
        self._profile = profile
        self._kernels = kernels
        self._work = profile.work or 1
        if profile.profiler == ProfilerName.SAMPLING:
            self._noun = "function"
        elif profile.profiler == ProfilerName.VULKAN_LOG:
            self._noun = "operation"
        else:
            self._noun = "kernel"

        self.rows: list[tuple[TextLine, Time]] = []
        for kernel in kernels:
            url = names.permalink(kernel.source.commit, kernel.source) if kernel.source else None
            self.rows.append((literal(kernel.name, url), kernel))
        outside = "Waiting" if profile.profiler == ProfilerName.SAMPLING else f"Outside any {self._noun}"
        for label, time in [(f"Other {self._noun}s", profile.others), (outside, profile.outside)]:
            if time and (time.before or time.after):
                self.rows.append((label, time))

    def summary(self) -> Paragraph:
        """Return a sentence on the row that moved most, and on the kernels that came or went."""
        profile = self._profile
        line: list[TextLine] = [strong("Where the time moved"), " in ", literal(profile.metric)]
        if profile.setting:
            line += [" with ", literal(profile.setting)]

        label, time = self._largest_row()
        if isinstance(label, str):
            label = label.lower()
        is_slower = sum(each.after - each.before for _, each in self.rows) > 0
        direction = "slowdown" if is_slower else "speed-up"
        line += [": ", label, f" {self._amount(time.before)} → {self._amount(time.after)} "]
        line.append(f"{self._unit_per_work()}, {time.share:z.0%} of the {direction}.")

        appeared = [literal(kernel.name) for kernel in self._kernels if not kernel.before]
        if appeared:
            verb = "Appeared in the samples" if profile.profiler == ProfilerName.SAMPLING else "Appeared"
            line += [f" {verb}: ", series(appeared), "."]
        vanished = [literal(kernel.name) for kernel in self._kernels if not kernel.after]
        if vanished:
            line += [" Vanished: ", series(vanished), "."]
        for note in (profile.notes or [])[:_MAX_PROFILE_NOTES]:
            line += [" ", note]
        return Paragraph(line)

    def table(self) -> Grid:
        """Return the times of all rows, with their calls if the profiler counted those."""
        profile = self._profile
        title = ["In ", self._unit_per_work(), ", by ", profile.profiler or "a profiler"]
        header = [self._noun.capitalize(), "Before", "After", "Share"]
        has_calls = any(kernel.calls_before is not None for kernel in self._kernels)
        if has_calls:
            header.append("Calls")
            if profile.work:
                title.append(f", with the calls for {profile.work} {profile.work_unit}s")
        rows = []
        for label, time in self.rows:
            row = [label, self._amount(time.before), self._amount(time.after), f"{time.share:z.0%}"]
            if has_calls:
                row.append(_calls(time))
            rows.append(row)
        return Grid([title, ":"], header, "l".ljust(len(header), "r"), rows)

    def _largest_row(self) -> tuple[TextLine, Time]:
        return max(self.rows, key=lambda row: row[1].share)

    def _unit(self) -> str:
        _, time = self._largest_row()
        seconds = max(time.before, time.after) / self._work
        return next((unit for unit, size in _SECONDS_IN.items() if seconds >= size), "ns")

    def _unit_per_work(self) -> str:
        return f"{self._unit()} a {self._profile.work_unit or 'launch'}"

    def _amount(self, seconds: float) -> str:
        value = seconds / self._work / _SECONDS_IN[self._unit()]
        if value >= 100 or value == 0:
            return f"{value:.0f}"
        if value >= 10:
            return f"{value:.1f}"
        return f"{value:.2f}"


def _calls(time: Time) -> str:
    if not isinstance(time, Kernel):
        return ""
    if time.calls_before == time.calls_after:
        return str(time.calls_before)
    return f"{time.calls_before} → {time.calls_after}"
