"""Progress on stderr, within 80 columns: live lines on a terminal, plain ones when piped."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.live import Live
from rich.text import Text

from perfbisect.events import Event, Found, Listener, Notice, Progress, Started, Withdrawn, Writing
from perfbisect.quantities import format_clock, format_forecast, format_size
from perfbisect.report.document import plural
from perfbisect.report.phrases import speeds_text
from perfbisect.report.terminal import CODE, wrap

_WIDTH, _BAR = 80, 10
_INDENT = " " * 8
_SECONDS_BETWEEN_LINES = 20  # when piped, and only the counts have moved
_WITHOUT_SPAN = ("check", "compare", "explain", "find releases", "look back", "look for more", "sweep")


@contextmanager
def showing_progress() -> Iterator[Listener]:
    display = _Display(console := Console(stderr=True, highlight=False, soft_wrap=True))
    # Slow, because drawing takes processor time from the workload.
    live = Live(display, console=console, transient=True, refresh_per_second=1, redirect_stdout=False)
    with live if console.is_terminal else nullcontext():
        yield display.show


class _Display:
    def __init__(self, console: Console) -> None:
        self._console, self._began = console, time.monotonic()
        self._now: Progress | Writing | None = None
        self._names_targets = False
        self._found: set[tuple[str, str]] = set()
        self._printed: tuple[object, float, list[str]] = None, 0, []

    def __rich__(self) -> Text:
        return Text("\n".join(self._lines(self._now)) if self._now else f"{self._clock()}  starting")

    def show(self, event: Event) -> None:
        match event:
            case Started():
                self._names_targets = len(event.targets) > 1
                self._print(f"Run {event.run}, on {', '.join(event.targets)}.")
            case Notice():
                self._print(event.text)
            case Found() if (event.target, event.name) not in self._found:
                self._found.add((event.target, event.name))
                where = f" on {event.target}" * self._names_targets
                self._print(_fitted(f"{self._clock()}  Confirmed{where}: {event.name}, {event.subject}"))
                for speed in event.speeds:
                    self._print(_fitted(_INDENT + speeds_text([speed], with_change=True)))
                self._print(f"{_INDENT}Checking that it lasts, and looking for more. Ctrl-C reports it now.")
            case Withdrawn():
                self._found.discard((event.target, event.name))
                where = f" on {event.target}" * self._names_targets
                self._print(_fitted(f"{self._clock()}  Withdrawn{where}: {event.name} does not explain BAD"))
            case Progress() | Writing():
                self._now = event
                if not self._console.is_terminal:
                    self._print_news(event)

    def _print_news(self, now: Progress | Writing) -> None:
        state, printed_at, printed = self._printed
        if isinstance(now, Writing):
            news: tuple[object, ...] = now.name, now.done == now.total
        else:
            news = now.target, now.step, now.doing, now.low, now.high, now.seconds_left is None
            news += (bool(now.compiler) and now.doing.startswith("downloading"),)  # shows its size at once
        if news != state or time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            first, *others = lines = self._lines(now)
            for line in (first, *(line for line in others if line not in printed)):
                self._print(line)
            self._printed = news, time.monotonic(), lines

    def _lines(self, now: Progress | Writing) -> list[str]:
        if isinstance(now, Writing):
            bar = ("#" * (_BAR * now.done // now.total)).ljust(_BAR, ".")
            ending = f" [{bar}] {now.done / now.total:.0%} of {format_size(now.total)}"
            return [_fitted(f"{self._clock()}  writing {now.name}", ending)]
        doing = f"{self._clock()}  {f'{now.target}: ' * self._names_targets}{now.step}, {now.doing}"
        ending = f" [{now.compiler}]" * bool(now.compiler)
        ending += "" if now.seconds_left is None else f" | about {format_forecast(now.seconds_left)} to go"
        span = f"{now.low}..{now.high}, {now.commits_left} left | " * (not now.step.startswith(_WITHOUT_SPAN))
        lines = [
            _fitted(doing, ending),
            _fitted(f"{_INDENT}{span}{plural(now.builds, 'build')}, {plural(now.launches, 'launch')}"),
        ]
        return lines + [_fitted(_INDENT + speeds_text(now.speeds))] * bool(now.speeds)

    def _clock(self) -> str:
        return format_clock(time.monotonic() - self._began).rjust(len(_INDENT) - 2)

    def _print(self, text: str) -> None:
        line = Text(_printable(text))
        line.highlight_regex("(?<=`)(perfbisect|git) [^`]+", CODE)
        for part in wrap(line, self._console.width, _INDENT) if self._console.is_terminal else [line]:
            self._console.print(part.plain, markup=False, emoji=False)


def _fitted(text: str, ending: str = "") -> str:
    line = Text(_printable(text))
    if line.cell_len > (room := _WIDTH - len(ending)):
        line.truncate(room - 3)
        line = Text(re.sub(r"[-+]?[\d.]+$", "", line.plain) + "...")  # half a number would be a wrong one
    return line.plain + ending


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
