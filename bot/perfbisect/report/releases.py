"""What published binaries showed, and the commands that take it further."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from perfbisect.options import SYNTAX
from perfbisect.report import changes
from perfbisect.report.document import Block, Bullets, Listing, Rank
from perfbisect.report.names import Names
from perfbisect.report.text import Line, capped, literal, plural
from perfbisect.result import Finding, Result

# The rest describe this machine, or name something that only its config has.
_PORTABLE = (
    *("--repo", "--backend", "--workload", "--prompt-tokens", "--gen-tokens", "--prompt-file"),
    *("--concurrency", "--metric", "--find", "--sweep", "--allow-huge-gap", "--asset"),
)
_THEIR_MODEL, _THEIR_FOLDER = "MODEL.gguf", "perfbisect-report"


def candidates(finding: Finding, names: Names, lead: Line) -> Block:
    step = finding.releases
    assert step
    where: Line = [" between releases ", names.name(step.good), " and ", names.name(step.bad)]
    count, others = len(finding.commits), len(finding.commits) - len(step.could_matter)
    these = (
        f"Of their {count} commits, {len(step.could_matter) or 'none'}"
        if others
        else f"Their {plural(count, 'commit')}"
    )
    title: Line = [lead, "the step is" if lead else "The step is", where, f". {these} could matter"]
    listed: list[Line] = [[names.both(sha), names.subject(sha)] for sha in step.could_matter]
    return Bullets([title, ":" if listed else "."], capped(listed, 30))


def table_title(finding: Finding) -> Line:
    if not finding.releases:
        return ""
    return "Built from source:" if finding.releases.from_source else "As published:"


def facts(step: Sequence[Finding], names: Names) -> Iterator[Line]:
    steps = [finding.releases for finding in step if finding.releases]
    if not steps:
        return
    first, result = steps[0], names.result
    before, after = first.assets
    pair: Line = ["from ", literal(before), " to ", literal(after)]
    if first.from_source:
        yield [
            "Published binaries led to it: ",
            changes.phrase([x.measured for x in steps], result),
            " ",
            pair,
            ".",
        ]
        return
    yield ["Measured ", pair, "."]
    if first.compiled:
        seen = changes.phrase([each.in_source for each in steps if each.in_source], result)
        yield [
            "Source builds of the same two commits do not show this step",
            [" (", seen, ")"] if first.in_source else ", and are one program",
            ". So it comes from how the releases were built, alone or together with one of these commits.",
        ]
    elif not first.packaging:
        is_renamed = before.replace(names.brief(first.good), "") != after.replace(names.brief(first.bad), "")
        doubt = "The two are of different kinds, so" if is_renamed else "Until source builds show it too,"
        yield f"{doubt} the cause may also be in how they were built."


def commands(result: Result) -> Iterator[Block]:
    steps = (finding.releases for target in result.targets for finding in target.findings)
    for command in [*dict.fromkeys(step.command for step in steps if step and step.command)][:5]:
        has_file = re.search(r" --model (?!'?(twin:)?(hf|generated):)", command)
        title = "To finish from source, where there is a compiler" + ", give the model's path in" * bool(
            has_file
        )
        yield Listing(f"{title}:", command, "sh", Rank.CONCLUSION)
    is_missed = result.kind == "bisect" and any(each.verdict == "not_reproduced" for each in result.targets)
    if is_missed and not any(target.findings for target in result.targets):
        with suppress(ValueError):  # a result from elsewhere may hold any text
            yield from _for_the_reporter(result)


def _for_the_reporter(result: Result) -> Iterator[Block]:
    words = shlex.split(result.command)
    if not result.runs_a_model or len(words) < 2:
        return
    own, args = (words[: (cut := words.index("--"))], words[cut:]) if "--" in words else (words, [])
    ends = [result.bad] if any(target.look_back for target in result.targets) else [result.good, result.bad]
    line, model = (
        ["perfbisect", *map(Names(result).brief, ends), "--releases", "--project", result.project],
        "",
    )
    for flag, value in _options(own):
        line += [flag, *[value] * bool(SYNTAX[flag].value)] * (flag in _PORTABLE)
        model = value.removeprefix("twin:") if flag == "--model" else model
    model = model if model.startswith("hf:") else _THEIR_MODEL
    title: Line = [
        "On the machine that showed the change, this needs only perfbisect, Python and git.",
        [" Give the model's path for ", literal(model), "."] if model == _THEIR_MODEL else "",
        [" Send back ", literal(f"{_THEIR_FOLDER}/result.json"), ", which `perfbisect report` renders:"],
    ]
    yield Listing(
        title, shlex.join([*line, "--model", model, "--out", _THEIR_FOLDER, *args]), "sh", Rank.CONCLUSION
    )


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, is_attached, value = word.partition("=")
        if flag in SYNTAX:
            yield flag, value if is_attached else following
