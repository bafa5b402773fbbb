"""Where the time moved: a profile as a sentence and a table."""

from collections.abc import Iterable, Iterator

from perfbisect.report.document import Block, Grid, Paragraph
from perfbisect.report.names import Names
from perfbisect.report.text import Line, literal, series, strong
from perfbisect.result import Explanation, Kernel, Profile, Time

MAX_PROFILES, MAX_KERNELS, MAX_NOTES = 2, 12, 3
_UNITS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def blocks(explanations: Iterable[Explanation | None], names: Names) -> Iterator[Block]:
    """Findings may share a profile, and several profiles the reason that they are missing."""
    distinct = {
        each.profile.missing or each.profile.metric: (each.profile, each.kernels[:MAX_KERNELS])
        for each in explanations
        if each and each.profile
    }
    for profile, kernels in list(distinct.values())[:MAX_PROFILES]:
        if profile.missing:
            yield Paragraph(["No profile: ", profile.missing, "."])
        else:
            yield from _profile(profile, kernels, names)


def _profile(profile: Profile, kernels: list[Kernel], names: Names) -> Iterator[Block]:
    noun = {"sampling": "Function", "ggml's timing log": "Operation"}.get(profile.profiler or "", "Kernel")
    rows: list[tuple[Line, Time]] = [(_linked(kernel, names), kernel) for kernel in kernels]
    outside = "Waiting" if profile.profiler == "sampling" else f"Outside any {noun.lower()}"
    rest = {f"Other {noun.lower()}s": profile.others, outside: profile.outside}
    rows += [(label, time) for label, time in rest.items() if time and (time.before or time.after)]
    if not rows:
        return
    label, lead = max(rows, key=lambda row: row[1].share)
    work = profile.work or 1
    unit = next((x for x, size in _UNITS.items() if max(lead.before, lead.after) / work >= size), "ns")
    per = f"{unit} a {profile.work_unit or 'launch'}"

    def amount(seconds: float) -> str:
        value = seconds / work / _UNITS[unit]
        return f"{value:.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f}"

    is_slower = sum(time.after - time.before for _, time in rows) > 0
    yield Paragraph(
        [
            [strong("Where the time moved"), " in ", literal(profile.metric)],
            [" with ", literal(profile.setting)] if profile.setting else "",
            [": ", label.lower() if isinstance(label, str) else label],
            f" {amount(lead.before)} → {amount(lead.after)} {per}, ",
            f"{lead.share:z.0%} of the {'slowdown' if is_slower else 'speed-up'}.",
            _came_and_went(kernels, " in the samples" * (profile.profiler == "sampling")),
            [[" ", note] for note in (profile.notes or ())[:MAX_NOTES]],
        ]
    )
    counted = any(kernel.calls_before is not None for kernel in kernels)
    cells: list[list[Line]] = [
        [label, amount(time.before), amount(time.after), f"{time.share:z.0%}", *[_calls(time)] * counted]
        for label, time in rows
    ]
    header: list[Line] = [noun, "Before", "After", "Share", *["Calls"] * counted]
    over = f", with the calls for {work} {profile.work_unit}s" * bool(counted and profile.work)
    title = ["In ", per, ", by ", profile.profiler or "a profiler", over, ":"]
    yield Grid(title, header, "lrrr" + "r" * counted, cells)


def _came_and_went(kernels: list[Kernel], where: str) -> Line:
    groups = {
        f" Appeared{where}: ": [literal(kernel.name) for kernel in kernels if not kernel.before],
        " Vanished: ": [literal(kernel.name) for kernel in kernels if not kernel.after],
    }
    return [[word, series(listed), "."] for word, listed in groups.items() if listed]


def _linked(kernel: Kernel, names: Names) -> Line:
    source = kernel.source
    return literal(kernel.name, names.permalink(source.commit, source) if source else None)


def _calls(time: Time) -> str:
    if not isinstance(time, Kernel):
        return ""
    return " → ".join(dict.fromkeys(map(str, (time.calls_before, time.calls_after))))
