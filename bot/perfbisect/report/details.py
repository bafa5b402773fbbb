"""What a run tried and what it ran on: the machine, the model, a sweep's cells and the probed commits."""

import re
from collections.abc import Iterator, Mapping, Sequence

from perfbisect.projects.names import VARIABLE_PREFIX
from perfbisect.quantities import format_duration, format_size, plural
from perfbisect.report.cheaper import on_cheaper_workload
from perfbisect.report.document import (
    Block,
    Bullets,
    Folded,
    Grid,
    Paragraph,
    TextLine,
    capped,
    group_by_line,
    in_brackets,
    literal,
    one_line,
    safe_label,
    series,
)
from perfbisect.report.phrases import (
    CommitNames,
    clear_changes,
    contrary_changes,
    figure,
    list_percentages,
    literal_or_as_given,
    size_and_excuse,
)
from perfbisect.report.plots import by_position, changes_worth_showing
from perfbisect.report.symptoms import MOST_SKIPS, share_of_launches, was_confirmed_on_full_builds
from perfbisect.result import (
    Change,
    CheaperTry,
    LookBack,
    Model,
    OlderCommit,
    Probe,
    Result,
    Sweep,
    SweepCell,
    TargetResult,
    largest_first,
    with_upstream,
)
from perfbisect.sought import OPPOSITE

# These explain a conversation's metrics. Each is given if its key is among them.
_MEANINGS = {
    "ttft_first": "`ttft_` is the time to the first token.",
    "reread_later": "`reread_` counts the prompt tokens that the server read again.",
    "ttft_redone": "A `redone` request regenerates or edits a turn.",
}
_MAX_MACHINES = 8
_MAX_SWEEP_CELLS = 80
_MAX_OLDER_COMMITS = 40
_MAX_PROBES = 150
_MAX_METRIC_COLUMNS = 4

_BACKEND_TITLES = {
    "cpu": "CPU",
    "cuda": "CUDA",
    "hip": "HIP",
    "vulkan": "Vulkan",
    "metal": "Metal",
    "sycl": "SYCL",
}
# Only some backends heed these facts and variables. The first pattern that matches counts.
_HEEDED_BY = {
    # These are a container's labels, which no program reads.
    r"(CUDA|CUBLAS|NCCL|HIP)_(\w+_)?VERSION$": (),
    # HIP builds are made from CUDA's sources.
    rf"(GGML|{VARIABLE_PREFIX})_CUDA_|CUDA_VISIBLE_DEVICES|NCCL_": ("cuda", "hip"),
    r"(CUDA|CUBLAS)_|cuda driver": ("cuda",),
    r"(GGML_)?(HIP|HSA|ROCR|ROCM|ROCBLAS)_|GPU_MAX_HW_QUEUES|rocm": ("hip",),
    r"(GGML_)?(VK|VULKAN|RADV)_": ("vulkan",),
    r"(GGML_)?(SYCL|ZES?|UR_L0|ONEAPI)_": ("sycl",),
    r"GGML_METAL_": ("metal",),
    r"(HABANA|PT_HPU)_": ("gaudi",),
    r"toolkit": ("cuda", "hip", "vulkan", "sycl"),
}
_FACTS_OF_COMPILING = {"compiler", "toolkit", "CC", "CXX", "CUDACXX"}


def measured_on(targets: Sequence[TargetResult], *, name_targets: bool) -> Iterator[Paragraph]:
    """Yield the sentence below the answer that names the hardware and the model, if either is known."""
    machines: list[tuple[TextLine, str]] = []
    for target in targets:
        if target.before_target and target.before_machine:
            machines.append((_hardware(target.before_machine), target.before_target))
            name_targets = True
        hardware = _hardware({"backend": target.backend} | target.machine)
        if hardware:
            machines.append((hardware, target.name))
    models = [(_model_phrase(target, target.model), target.name) for target in targets if target.model]

    clauses: list[TextLine] = []
    if machines:
        clauses.append(["on ", _each_once(machines, name_targets=name_targets)])
    if models:
        is_shared = len(models) == len(targets) and len(group_by_line(models)) == 1
        clauses.append(["with ", _each_once(models, name_targets=not is_shared)])
    if clauses:
        verb = "Tried " if all(target.verdict == "error" for target in targets) else "Measured "
        yield Paragraph([verb, series(clauses, "; " if name_targets else ", "), "."])
    metrics = {change.metric for target in targets if target.model for change in target.metrics}
    meanings = [meaning for metric, meaning in _MEANINGS.items() if metric in metrics]
    if meanings:
        yield Paragraph(" ".join(meanings))


def _each_once(named_lines: Sequence[tuple[TextLine, str]], *, name_targets: bool) -> TextLine:
    items = []
    for line, targets in group_by_line(named_lines):
        if name_targets:
            line = [line, " for ", series(map(literal, targets), " and ", 4)]
        items.append(line)
    return series(items, most=_MAX_MACHINES)


def _hardware(machine: Mapping[str, str]) -> TextLine:
    """Name a machine's device and backend, as far as they are known."""
    backend = machine.get("backend", "")
    device = machine.get("gpus")
    if not device and backend in ("cpu", "metal"):
        device = machine.get("cpu")
    if not backend:
        return literal(device) if device else ""
    title = _BACKEND_TITLES.get(backend, literal(backend))
    if not device:
        return ["the ", title, " backend"]
    return [literal(device), " (", title, " backend)"]


def _model_phrase(target: TargetResult, model: Model) -> TextLine:
    swept = dict.fromkeys(change.model for change in target.metrics if change.model)
    if len(swept) > 1:
        return [f"{len(swept)} models: ", series(map(literal, swept), most=3)]
    facts = [f"architecture {safe_label(model.architecture)}"] if model.architecture else []
    if model.size:
        facts.append(format_size(model.size))
    kind = "the model "
    if model.twin:
        kind = "a twin, "
        facts.append("random weights in the shapes and types of the real model")
    elif model.generated:
        kind = "the generated model "
        facts.append("random weights")
    return [kind, literal(model.name), in_brackets(facts)]


def sweep_summary(sweep: Sweep, result: Result) -> Paragraph:
    """Say how much a sweep tried, and which gap it went on to bisect."""
    measured = [cell for cell in sweep.cells if cell.metrics]
    tried = f"`--sweep` compared the ends under {plural(len(measured), 'choice')} of model and settings"
    if sweep.untried:
        tried += f", and left {sweep.untried} untried"

    chosen = sweep.chosen
    if chosen:
        gap = list_percentages([each for each in chosen.metrics if each.metric == chosen.metric], result)
        options = options_of_cell(chosen)
        where: TextLine = ["with ", literal(options)] if options else "as given"
        bisected = "It bisected the clearest gap, seen again on fresh launches: "
        return Paragraph([f"{tried}. {bisected}", gap, " ", where, "."])

    wanted = "slowdown" if result.find == "slower" else "speed-up"
    text = f"{tried}. None showed a {wanted} that lasted."
    if any(contrary_changes(cell.metrics, result) for cell in measured):
        text += f" Some differ the other way, which `--find {OPPOSITE[result.find]}` looks for."
    return Paragraph(text)


def options_of_cell(cell: SweepCell) -> str:
    """Return the options that select a sweep's cell. The run's own cell needs none."""
    options = []
    if cell.model:
        options.append(f"--model {cell.model}")
    if cell.workload:
        options.append(f"--workload {cell.workload}")
    if cell.setting:
        options.append(f"-- {cell.setting}")
    return " ".join(options)


def look_back_summary(look_back: LookBack, result: Result) -> Iterator[Paragraph]:
    """Yield a paragraph on how far back a run with one version got, if it got anywhere."""
    distance = _how_far_back(look_back.farthest, CommitNames(result))
    if look_back.good:
        yield Paragraph(["Looking back from BAD found a GOOD: ", distance, "."])
        return
    line: list[TextLine] = []
    if look_back.farthest:
        line += ["It looked as far as ", distance, ". "]
    if look_back.limit:
        line.append(f"It can go no further. {one_line(look_back.limit, 400)}")
    if line:
        yield Paragraph(line)


def _how_far_back(farthest: OlderCommit | None, names: CommitNames) -> TextLine:
    if not farthest:
        return "no older commit has been measured yet"
    line: list[TextLine] = [names.name(farthest.commit), f", {plural(farthest.distance, 'commit')} back"]
    date = names.commit(farthest.commit).date
    if date:
        line.append(f" ({one_line(date, 10)})")
    return line


def folded_details(result: Result, target: TargetResult) -> Iterator[Folded]:
    """Yield the folded sections that end a target's report."""
    if target.sweep:
        rows = [_sweep_row(cell, result) for cell in target.sweep.cells[:_MAX_SWEEP_CELLS]]
        yield Folded(
            "What the sweep tried", [Grid("", ["Model", "Setting", "Change", "Result"], "llll", rows)]
        )
    if target.look_back and target.look_back.tried:
        rows = [_older_commit_row(older, result) for older in target.look_back.tried[:_MAX_OLDER_COMMITS]]
        last_column = "Launches" if result.seeks_symptom else "Change to BAD"
        yield Folded("Older commits against BAD", [Grid("", ["Back", "Commit", last_column], "rll", rows)])
    if target.cheaper:
        rows = [_cheaper_row(tried, result) for tried in target.cheaper.tried[:_MAX_SWEEP_CELLS]]
        yield Folded("Cheaper workloads", [Grid("", ["Workload", "From GOOD to BAD"], "ll", rows)])
    for view, where in ((on_cheaper_workload(target), " on the cheaper workload"), (target, "")):
        if view and view.probes:
            count = plural(len(view.probes), "release" if target.releases else "commit")
            yield _probes_section(f"{count} probed{where}", view.probes, result, view)
    if target.releases and target.releases.source_probes:
        compiled = target.releases.source_probes
        yield _probes_section(
            f"{plural(len(compiled), 'commit')} built from source", compiled, result, target
        )
    summary = "Machine, model and time" if target.model else "Machine and time"
    facts = [*_run_facts(result, target), *_machine_facts(target)]
    yield Folded(summary, [Bullets("", capped(facts, 60))])


def _sweep_row(cell: SweepCell, result: Result) -> list[TextLine]:
    moved = clear_changes(cell.metrics, result)
    if cell.skipped:
        outcome = one_line(cell.skipped, 160)
    elif cell.chosen:
        outcome = "bisected"
    elif cell.metric:
        outcome = "did not last"
    elif moved:
        outcome = ""
    else:
        outcome = "no clear change"
    shown = _marked_changes(moved or largest_first(cell.metrics)[:1], result, most=2)
    setting = f"--workload {cell.workload}" if cell.workload else cell.setting
    return [literal_or_as_given(cell.model), literal_or_as_given(setting), shown, outcome]


def _cheaper_row(tried: CheaperTry, result: Result) -> list[TextLine]:
    outcome = (
        one_line(tried.skipped, 160) if tried.skipped else _marked_changes(tried.metrics, result, most=4)
    )
    return [literal(one_line(tried.workload, 200)), outcome]


def _older_commit_row(older: OlderCommit, result: Result) -> list[TextLine]:
    outcome: TextLine
    if older.skipped:
        outcome = literal(one_line(older.skipped, 100))
    elif older.sightings:
        outcome = f"like BAD in {share_of_launches(older.sightings)}"
    elif older.metrics:
        outcome = _marked_changes(older.metrics, result, most=4)
    elif result.seeks_symptom:
        outcome = ""
    else:
        outcome = "the same build"
    return [str(older.distance), CommitNames(result).hash_and_label(older.commit), outcome]


def _marked_changes(changes: Sequence[Change], result: Result, most: int) -> TextLine:
    items: list[TextLine] = [[literal(each.metric), " ", size_and_excuse(each, result)] for each in changes]
    return series(items, most=most)


def _probes_section(summary: str, probes: Sequence[Probe], result: Result, target: TargetResult) -> Folded:
    names = CommitNames(result)
    probes = by_position(probes)
    blocks: list[Block] = [_probes_table(probes, result, target)]
    skips = []
    for probe in probes:
        if probe.skipped:
            skip = [names.hash_and_label(probe.commit), ": ", one_line(probe.skipped, 300)]
            if probe.log:
                skip += [" (", literal(probe.log), ")"]
            skips.append(skip)
    if skips:
        summary += f", {len(skips)} skipped"
    if len(skips) > (MOST_SKIPS if result.seeks_symptom else 0):  # A few are listed with the answer.
        blocks.append(Bullets("Skipped:", capped(skips, _MAX_PROBES)))
    return Folded(summary, blocks)


def _probes_table(probes: Sequence[Probe], result: Result, target: TargetResult) -> Grid:
    names = CommitNames(result)
    metrics = _metric_columns(probes, result, target)
    roles = {finding.parent: "before the step" for finding in target.findings}
    roles |= {finding.commits[-1]: "after the step" for finding in target.findings if finding.commits}
    roles |= {probe.commit: "skipped" for probe in probes if probe.skipped}

    rows: list[list[TextLine]] = []
    for probe in probes[:_MAX_PROBES]:
        position = "side" if probe.position is None else str(probe.position)
        values = [figure(probe.values[metric]) if metric in probe.values else "" for metric in metrics]
        if result.seeks_symptom:
            values = [str(probe.shown or 0)]
        notes = _probe_notes(probe, roles.get(probe.commit), names)
        rows.append([position, names.hash_and_label(probe.commit), *values, str(probe.launches), notes])

    title = f"These are the first {_MAX_PROBES}; result.json has all." if len(probes) > _MAX_PROBES else ""
    columns: list[TextLine] = ["Showed it"] if result.seeks_symptom else list(map(literal, metrics))
    if was_confirmed_on_full_builds(target):
        title = f"These launches are of lean builds. {title}".strip()
    header: list[TextLine] = ["Position", "Commit", *columns, "Launches", "Note"]
    return Grid(title, header, f"rl{'r' * len(columns)}rl", rows)


def _metric_columns(probes: Sequence[Probe], result: Result, target: TargetResult) -> list[str]:
    """Return all the probes' metrics if they are few, and otherwise some that moved."""
    measured: dict[str, float] = {}
    for probe in probes:
        measured |= probe.values
    if len(measured) <= _MAX_METRIC_COLUMNS:
        return list(measured)
    moved = [change.metric for change in changes_worth_showing(result, target) if change.metric in measured]
    return list(dict.fromkeys(moved or measured))[:_MAX_METRIC_COLUMNS]


def _probe_notes(probe: Probe, role: str | None, names: CommitNames) -> TextLine:
    notes: list[TextLine] = []
    if role:
        notes.append(role)
    if probe.same_build_as:
        notes.append(["pooled with ", names.name(probe.same_build_as)])
    if probe.failed_launches:
        notes.append(f"{plural(probe.failed_launches, 'more launch')} failed")
    if probe.patched:
        notes.append(["patched with ", series(map(literal, probe.patched), most=3)])
    return series(notes)


def _run_facts(result: Result, target: TargetResult) -> Iterator[TextLine]:
    yield ["Run: ", literal(result.run), " of ", literal(result.repo)]

    work: list[TextLine] = [f"Work: {plural(target.builds, 'build')} and {plural(target.launches, 'launch')}"]
    spent = [f"{one_line(what, 40)} {format_duration(seconds)}" for what, seconds in target.seconds.items()]
    if spent:
        work += ["; ", series(spent)]
    yield work

    if was_confirmed_on_full_builds(target):
        yield "The probes were lean builds, without code that does not run. Two full ones confirmed it."
    elif target.lean:
        yield "Builds were lean: code that the workload does not run was left out. `--full-builds` keeps it."
    logs = [finding.bisect_log for finding in with_upstream(target.findings) if finding.bisect_log]
    if logs:
        yield ["For `git bisect replay`: ", series(map(literal, dict.fromkeys(logs)), most=4)]
    if target.model:
        yield ["Model: ", literal(target.model.name), ", SHA-256 ", literal(target.model.sha256)]


def _machine_facts(target: TargetResult) -> Iterator[TextLine]:
    """Yield the facts that can matter to this run. result.json has all, for `doctor --against`."""
    backend = target.backend
    if backend == "cpu" and "gpus" in target.machine:
        backend = "gaudi"  # These accelerators have no backend of their own.
    left_out = {"backend"}  # The first lines of the report have it.
    if target.releases and not target.releases.source_probes:
        left_out |= _FACTS_OF_COMPILING
    for name, value in target.machine.items():
        if value and name not in left_out and _is_heeded(name, backend):
            yield [f"{one_line(name, 60)}: ", literal(value)]


def _is_heeded(fact: str, backend: str) -> bool:
    if not backend:
        return True
    for pattern, backends in _HEEDED_BY.items():
        if re.match(pattern, fact):
            return backend in backends
    return True
