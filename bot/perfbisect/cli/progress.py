"""Progress on stderr: one live line on a terminal, plain lines when piped."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from perfbisect.events import Event, Listener, Notice, Progress
from perfbisect.quantities import format_duration


@contextmanager
def showing_progress() -> Iterator[Listener]:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    spinner = Spinner("dots", Text("starting"))
    shown: object = None

    def show(event: Event) -> None:
        nonlocal shown
        if isinstance(event, Progress):
            state = (event.target, event.step, event.doing, event.low, event.high)
            spinner.update(text=_line(event))
            if not console.is_terminal and state != shown:
                console.print(_line(event))
            shown = state
        elif isinstance(event, Notice):
            console.print(Text("".join(filter(str.isprintable, event.text))))
        else:
            console.print(Text(f"Run {event.run}, on {', '.join(event.targets)}."))

    # Slow, because drawing takes processor time from the workload.
    live = Live(spinner, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
    with live if console.is_terminal else nullcontext():
        yield show


def _line(now: Progress) -> Text:
    parts = [f"{now.target}: {now.step}, {now.doing}"]
    if now.step not in ("compare", "explain", "look for more"):
        parts.append(f"{now.low}..{now.high}, {now.commits_left} left")
    parts.append(f"{now.builds} builds, {now.launches} launches")
    if now.seconds_left is not None:
        parts.append(f"about {format_duration(now.seconds_left)} to go")
    return Text(" | ".join(parts))
