"""What ran because a launch is long, and which figures are of the cheaper workload."""

from collections.abc import Iterator

from perfbisect.quantities import plural
from perfbisect.report.document import Paragraph, TextLine, literal
from perfbisect.report.phrases import describe_changes
from perfbisect.result import Cheaper, Finding, Result, TargetResult, WentOn

_WHY_IT_WENT_ON: dict[WentOn, str] = {
    "no_step": "no commit could be confirmed there",
    "not_shown": "the workload as given did not show the step that was found there",
    "no_gap": "the ends did not differ at full size",
    "leftover": "what was found there left a part of the gap unexplained",
    "failed": "a launch failed, or could not be believed",
}


def on_cheaper_workload(target: TargetResult) -> TargetResult | None:
    """Return the target as its cheaper workload showed it, or None if that was not searched."""
    if not (target.cheaper and target.cheaper.probes):
        return None
    findings = []
    for finding in target.findings:
        if finding.cheaper:
            figures = {name: value for name, value in finding.cheaper if name in Finding.model_fields}
            findings.append(finding.model_copy(update=figures))
    shown = {"findings": findings, "metrics": target.cheaper.metrics, "probes": target.cheaper.probes}
    return target.model_copy(update={**shown, "cheaper": None})


def cheaper_summary(cheaper: Cheaper) -> Paragraph:
    """Say where the search ran, and why."""
    if not cheaper.workload:
        tried = plural(len(cheaper.tried), "cheaper workload")
        return Paragraph(f"A launch is long, but {tried} showed no gap, so the search ran at full size.")
    line: list[TextLine] = ["A launch is long, so the search ran on a cheaper workload"]
    if cheaper.model:
        line += [", with random weights in fewer layers (", literal(cheaper.model.name), ")"]
    if cheaper.went_on:
        line.append(f". It went on at full size, since {_WHY_IT_WENT_ON[cheaper.went_on]}")
    line.append(". Figures are of the workload as given, unless they say otherwise.")
    return Paragraph(line)


def cheaper_step_facts(step: list[Finding], result: Result) -> Iterator[TextLine]:
    """Yield what the cheaper workload showed of a step, and how much the table's figures rest on."""
    steps = {finding.cheaper.metric: finding.cheaper for finding in step if finding.cheaper}
    if not steps:
        return
    first, *_ = steps.values()
    line: list[TextLine] = [
        ["It was confirmed on a cheaper workload, ", literal(first.workload), ": "],
        describe_changes(list(steps.values()), result),
        f". The table is from {plural(first.full_size_pairs, 'launch')} of each side at full size",
    ]
    if first.full_size_pairs == 1:
        line.append(", and its intervals assume the noise of the cheaper launches")
    line.append(".")
    if any(finding.explanation or finding.remedies for finding in step):
        line.append(" All else about this step was measured on the cheaper workload.")
    yield line
