"""Show progress on stderr, within 80 columns: as live lines on a terminal, and as plain ones when piped."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from perfbisect.cli.console import WIDTH
from perfbisect.events import Event, Found, Listener, Notice, Progress, SmallGap, Started, Withdrawn, Writing
from perfbisect.quantities import format_clock, format_forecast, format_size, plural
from perfbisect.report.advice import small_gap_line, suggestion_line
from perfbisect.report.document import TextLine, fragments
from perfbisect.report.phrases import speeds_text
from perfbisect.report.terminal import CODE, wrap

_BAR_WIDTH = 10
_INDENT = " " * 8
_SECONDS_BETWEEN_LINES = 20  # A pipe gets a line this often while only the counts move.


@contextmanager
def showing_progress() -> Iterator[Listener]:
    """Give a listener that shows each event of a run."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    display = _Display(console)
    if not console.is_terminal:
        yield display.show
        return
    # It is redrawn seldom, because drawing takes processor time from the workload.
    with Live(display, console=console, transient=True, refresh_per_second=1, redirect_stdout=False):
        yield display.show


class _Display:
    """Prints the events that stay on the screen, and keeps the status that a terminal redraws below them."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._began = time.monotonic()
        self._status: Progress | Writing | None = None
        self._has_several_targets = False
        self._confirmed: set[tuple[str, str]] = set()
        # These are what a pipe was last told, and when.
        self._printed_activity: object = None
        self._printed_lines: list[str] = []
        self._printed_at = 0.0

    def __rich__(self) -> Text:
        if self._status is None:
            return Text(f"{self._clock()}  starting")
        return Text("\n".join(self._status_lines(self._status)))

    def show(self, event: Event) -> None:
        match event:
            case Started():
                self._has_several_targets = len(event.targets) > 1
                self._print(f"Run {event.run}, on {', '.join(event.targets)}.")
            case Notice():
                self._print(event.text)
            case Found():
                self._show_confirmed(event)
            case Withdrawn():
                self._confirmed.discard((event.target, event.name))
                self._print_headline("Withdrawn", event.target, f"{event.name} does not explain BAD")
            case SmallGap():
                self._show_small_gap(event)
            case Progress() | Writing():
                self._status = event
                if not self._console.is_terminal:
                    self._print_status_if_due(event)

    def _show_confirmed(self, found: Found) -> None:
        if (found.target, found.name) in self._confirmed:
            return
        self._confirmed.add((found.target, found.name))
        self._print_headline("Confirmed", found.target, f"{found.name}, {found.subject}")
        for speed in found.speeds:
            self._print(_fitted(_INDENT + speeds_text([speed], with_change=True)))
        if found.goes_on:
            self._print(f"{_INDENT}Checking that it lasts, and looking for more. Ctrl-C reports it now.")

    def _show_small_gap(self, gap: SmallGap) -> None:
        label = f"Small gap on {gap.target}" if self._has_several_targets else "Small gap"
        self._print_wrapped(f"{self._clock()}  {label}: ", small_gap_line(gap), _INDENT)
        for suggestion in gap.suggestions:
            self._print_wrapped(f"{_INDENT}- ", suggestion_line(suggestion), f"{_INDENT}  ")

    def _print_wrapped(self, start: str, line: TextLine, indent: str) -> None:
        text = Text(_without_control_codes(start))
        for part in fragments(line):
            is_command = part.code and part.text.startswith(("perfbisect ", "--"))
            text.append(part.text, CODE if is_command else "")
        for row in wrap(text, min(self._console.width, WIDTH), indent):
            self._console.print(row.plain, markup=False, emoji=False)

    def _print_headline(self, label: str, target: str, text: str) -> None:
        if self._has_several_targets:
            label += f" on {target}"
        self._print(_fitted(f"{self._clock()}  {label}: {text}"))

    def _print_status_if_due(self, status: Progress | Writing) -> None:
        activity = _activity_of(status)
        is_recent = time.monotonic() - self._printed_at < _SECONDS_BETWEEN_LINES
        if activity == self._printed_activity and is_recent:
            return
        lines = self._status_lines(status)
        self._print(lines[0])
        for line in lines[1:]:
            if line not in self._printed_lines:
                self._print(line)
        self._printed_activity = activity
        self._printed_lines = lines
        self._printed_at = time.monotonic()

    def _status_lines(self, status: Progress | Writing) -> list[str]:
        if isinstance(status, Writing):
            return [self._writing_line(status)]
        lines = [self._activity_line(status), _counts_line(status)]
        if status.speeds:
            lines.append(_fitted(_INDENT + speeds_text(status.speeds)))
        return lines

    def _writing_line(self, writing: Writing) -> str:
        filled = _BAR_WIDTH * writing.done // writing.total
        bar = "".ljust(filled, "#").ljust(_BAR_WIDTH, ".")
        ending = f" [{bar}] {writing.done / writing.total:.0%} of {format_size(writing.total)}"
        return _fitted(f"{self._clock()}  writing {writing.name}", ending)

    def _activity_line(self, progress: Progress) -> str:
        activity = f"{progress.task}, {progress.doing}"
        if self._has_several_targets:
            activity = f"{progress.target}: {activity}"
        ending = ""
        if progress.compiler:
            ending += f" [{progress.compiler}]"
        if progress.seconds_left is not None:
            ending += f" | about {format_forecast(progress.seconds_left)} to go"
        return _fitted(f"{self._clock()}  {activity}", ending)

    def _clock(self) -> str:
        return format_clock(time.monotonic() - self._began).rjust(len(_INDENT) - 2)

    def _print(self, text: str) -> None:
        line = Text(_without_control_codes(text))
        parts = [line]
        if self._console.is_terminal:
            # A command is marked as code, so that it is not broken and can be copied.
            line.highlight_regex("(?<=`)(perfbisect|git) [^`]+", CODE)
            parts = list(wrap(line, self._console.width, _INDENT))
        for part in parts:
            self._console.print(part.plain, markup=False, emoji=False)


def _activity_of(status: Progress | Writing) -> object:
    """Return the part of a status whose change is worth a line at once."""
    if isinstance(status, Writing):
        return status.name, status.done == status.total
    has_forecast = status.seconds_left is not None
    has_download_size = status.is_downloading and bool(status.compiler)
    return status.target, status.task, status.doing, status.low, status.high, has_forecast, has_download_size


def _counts_line(progress: Progress) -> str:
    counts = f"{plural(progress.builds, 'build')}, {plural(progress.launches, 'launch')}"
    if progress.is_narrowing:
        counts = f"{progress.low}..{progress.high}, {progress.commits_left} left | {counts}"
    return _fitted(_INDENT + counts)


def _fitted(text: str, ending: str = "") -> str:
    """Return one line of the text and its ending. If that is too wide, the text is cut short."""
    line = Text(_without_control_codes(text))
    room = WIDTH - len(ending)
    if line.cell_len <= room:
        return line.plain + ending
    line.truncate(room - 3)
    start = re.sub(r"[-+]?[\d.]+$", "", line.plain)  # Half a number would be a wrong one.
    return f"{start}...{ending}"


def _without_control_codes(text: str) -> str:
    return "".join(filter(str.isprintable, text))
