"""A stored run as `perfbisect runs` prints it."""

import re
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from perfbisect.cli.failures import printable
from perfbisect.cli.run_summary import UNFINISHED, UNREADABLE, NamedCommit, RunSummary, Step, TargetChange
from perfbisect.report.document import MAX_NAME, one_line, plural
from perfbisect.report.phrases import figure, magnitude, percent, unit_of

WIDTH = 80
_MARGIN = 12  # a row's name, with the space around it
_MOST_CHANGES = 3
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")

Row = tuple[str, str]


def run_lines(run: RunSummary) -> Iterator[str]:
    yield from _heading(run)
    for name, text in _rows(run):
        yield from _row(name, _wrapped(text, WIDTH - _MARGIN))
    if run.command:
        yield from _row("command", _command_lines(run.command))
    if run.folder:
        yield from _row("folder", _wrapped(run.folder, WIDTH - _MARGIN))


def _heading(run: RunSummary) -> Iterator[str]:
    """Programs read the first line, so its columns stay. What does not fit of the title goes below it."""
    start, title = f"{run.run}  {run.at}  {run.verdict:14}  ", one_line(run.title)
    heads = title, title.partition(" in ")[0], title.partition(" ")[0]
    head = next((head for head in heads if cell_len(start + head) <= WIDTH), "")
    yield (start + head).rstrip()
    if rest := title.removeprefix(head).strip():
        yield from (f"  {line}" for line in _wrapped(rest, WIDTH - 2))


def _rows(run: RunSummary) -> Iterator[Row]:
    has_several_targets = "," in run.verdict
    for step in run.culprits:
        yield "culprit" if step.kind == "commit" else "range", _who(step)
        yield from (("upstream", _who(inner)) for inner in step.upstream)
        yield from _changes(step.changes, with_target=has_several_targets)
        if step.targets[1:]:
            yield "also on", ", ".join(step.targets[1:])
    if not run.culprits:
        yield from _changes(run.changes, with_target=has_several_targets)
    for span in run.remaining:
        yield "open", f"between {_commit(span.good)} and {_commit(span.bad)}"
    for target, error in run.errors.items():
        yield "error", f"{target}: " * has_several_targets + one_line(error, MAX_NAME)
    for model in run.models:
        yield "model", model.name + (" (twin)" if model.twin else " (generated)" * model.generated)
    if run.verdict in (UNFINISHED, UNREADABLE):
        state = "none yet" if run.verdict == UNFINISHED else "damaged"
        way = f"`perfbisect resume {run.run}`" if run.command else "the same command"
        yield "result", f"{state}; {way} goes on"


def _who(step: Step) -> str:
    first, last = step.commits[0], step.commits[-1]
    if step.kind == "commit":
        return f"{_commit(first)} {one_line(first.subject, MAX_NAME)}"
    return f"one of {plural(len(step.commits), 'commit')}, {_commit(first)} to {_commit(last)}"


def _commit(commit: NamedCommit) -> str:
    return f"{commit.label or ''} {commit.sha[:9]}".lstrip()


def _changes(changes: list[TargetChange], *, with_target: bool) -> Iterator[Row]:
    shown = sorted([each for each in changes if each.clear] or changes, key=magnitude, reverse=True)
    for index, each in enumerate(shown[:_MOST_CHANGES]):
        text = f"{each.metric} {figure(each.before)} → {figure(each.after)}{unit_of(each)}"
        text += f" ({percent(each.change)}{'' if each.clear else ', no clear change'})"
        text += f" on {each.target}" * (with_target or bool(each.before_target))
        text += f" against {each.before_target}" * bool(each.before_target)
        yield "" if index else "change", text + f" with {each.setting}" * bool(each.setting)
    if more := len(shown[_MOST_CHANGES:]):
        yield "", f"and {more} more"


def _row(name: str, lines: list[str]) -> Iterator[str]:
    return (f"  {'' if index else name}".ljust(_MARGIN) + line for index, line in enumerate(lines))


def _wrapped(text: str, width: int) -> list[str]:
    """By rich, which knows that some characters take two columns."""
    return [line.plain.rstrip() for line in Text(one_line(text)).wrap(Console(), width, overflow="fold")]


def _command_lines(command: str) -> list[str]:
    """Broken only between words, so that a shell takes it as it is printed."""
    lines: list[str] = []
    for word in _SHELL_WORD.findall(printable(command.replace("\n", " "))):
        if lines and cell_len(f"{lines[-1]} {word} \\") <= WIDTH - _MARGIN:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]
