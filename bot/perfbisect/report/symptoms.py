"""The words and the evidence for a failure or a changed output, in place of speeds."""

from collections.abc import Iterator

from perfbisect.quantities import plural
from perfbisect.report.document import (
    Block,
    Bullets,
    Fragment,
    Listing,
    Paragraph,
    Rank,
    TextLine,
    capped,
    literal,
    one_line,
    strong,
)
from perfbisect.report.phrases import CommitNames
from perfbisect.result import Finding, Result, Sightings, Symptom, TargetResult
from perfbisect.sought import SymptomKind

_LONGEST_SUMMARY = 200
MOST_SKIPS = 8
_NOUNS: dict[SymptomKind, str] = {
    "assertion": "an assertion",
    "signal": "a crash",
    "out_of_memory": "a lack of memory",
    "hang": "a hang",
    "error": "an error",
    "output": "another output",
}
_SLOW_OR_HUNG = (
    "A hang is a launch that passed its time limit, which by default is 15 times the slowest that ran. "
    "If it may only be very slow, raise `timeout` under `[workload]` in the config."
)
_RANDOM_WEIGHTS = (
    "Random weights show a fault in the arithmetic, if it is large. They cannot show one of the tokenizer, "
    "the chat template or the sampling, nor one that needs a real model's values. Give the real `--model`."
)


def what_it_did(symptom: Symptom, result: Result) -> str:
    """Return what a commit did, as the predicate of a sentence about it."""
    if symptom.kind == "output":
        return "changed the output"
    verb = "ended" if result.find == "fix" else "brought in"
    return f"{verb} {_NOUNS[symptom.kind]}"


def answer_without_commit(result: Result, target: TargetResult) -> TextLine:
    """Return the answer of a target whose ends are alike, or whose outputs drift apart."""
    if target.verdict == "gradual":
        return [
            strong("Gradual:"),
            " the output drifts over several commits, with no large step.",
        ]
    lead = "No commit is named"
    if target.model and (target.model.generated or target.model.twin) and not target.symptom:
        lead = "Not reproduced on random weights"
    elif not target.symptom:
        lead = "Not reproduced"
    return [strong(f"{lead}:"), " ", one_line(target.instead or "the ends are alike.", 600)]


def step_evidence(finding: Finding, symptom: Symptom, names: CommitNames) -> Iterator[Block]:
    """Yield how often the two sides of a step showed it, and what it looks like."""
    yield _sightings_sentence(symptom, names, finding.parent, finding.commits[-1])
    yield from _listings(symptom, names, finding.parent, finding.commits[-1])


def ends_evidence(result: Result, target: TargetResult) -> Iterator[Block]:
    """Yield what the ends showed, unless a step says more, and the commits that had to be skipped."""
    names = CommitNames(result)
    if target.symptom and not target.findings:
        if target.symptom.kind != "output":
            yield Paragraph([f"The failure is {_NOUNS[target.symptom.kind]}: ", in_its_words(target.symptom)])
        yield _sightings_sentence(target.symptom, names, result.good, result.bad)
        yield from _listings(target.symptom, names, result.good, result.bad)
    probes = [*target.probes, *(target.releases.source_probes if target.releases else ())]
    skips: list[TextLine] = []
    for probe in probes:
        if probe.skipped:
            log: TextLine = [" (", literal(probe.log), ")"] if probe.log else ""
            skips.append([names.hash_and_label(probe.commit), ": ", literal(probe.skipped), log])
    if skips:
        yield Bullets("Skipped:", capped(skips, MOST_SKIPS), Rank.EVIDENCE)


def share_of_launches(seen: Sightings) -> str:
    return f"{seen.shown} of {plural(seen.launches, 'launch')}"


def was_confirmed_on_full_builds(target: TargetResult) -> bool:
    return any(finding.symptom and finding.symptom.on_full_builds for finding in target.findings)


def caveats(target: TargetResult) -> Iterator[TextLine]:
    if target.symptom and target.symptom.kind == "hang":
        yield _SLOW_OR_HUNG


def advice_after_no_commit(result: Result, target: TargetResult) -> Iterator[TextLine]:
    """Yield what to try where the ends were alike."""
    if target.symptom or not result.runs_a_model:
        return
    has_random_weights = bool(target.model and (target.model.generated or target.model.twin))
    if result.find == "output" and has_random_weights:
        yield _RANDOM_WEIGHTS
    elif result.find == "output":
        yield "The check has a fixed text, so it shows no fault of a chat template or a reused cache."
    elif has_random_weights:
        yield "Most failures need one model. Give that as `--model`, or its shape as `--model twin:MODEL`."
    yield "Paste the very command that shows it after `--`, since most faults need particular flags."


def in_its_words(symptom: Symptom) -> Fragment:
    return Fragment(one_line(symptom.summary, _LONGEST_SUMMARY), code=True)


def _sightings_sentence(symptom: Symptom, names: CommitNames, before: str, after: str) -> Paragraph:
    start = "The other output came" if symptom.kind == "output" else "It failed so"
    if symptom.on_full_builds:
        start = f"On full builds, {start.lower()}"
    return Paragraph(
        [
            [f"{start} in {share_of_launches(symptom.before)} at ", names.name(before)],
            [f", and in {share_of_launches(symptom.after)} at ", names.name(after), "."],
        ]
    )


def _listings(symptom: Symptom, names: CommitNames, before: str, after: str) -> Iterator[Block]:
    if symptom.outputs:
        for commit, lines in zip((before, after), symptom.outputs, strict=True):
            yield Listing(
                [names.name(commit), " gives, where they differ most:"],
                lines or "(nothing)",
                rank=Rank.CONCLUSION,
            )
    if symptom.lines:
        title: TextLine = ["From ", literal(symptom.log), ":"] if symptom.log else ""
        yield Listing(title, symptom.lines, rank=Rank.CONCLUSION)
    if symptom.backtrace:
        yield Listing("Backtrace:", symptom.backtrace)
