"""Find the stack that a program printed as it failed, and write stacks down without private text."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from perfbisect.search.log_text import without_folders

MOST_FRAMES = 25
_LONGEST_FUNCTION = 120

# The value of an argument may be private text, so only these groups of a frame are kept.
_NUMBERED = re.compile(r" *#(?P<number>\d++) ++(?:0x[0-9a-f]++ ++)?(?:in )?(?P<rest>.+)")  # gdb, sanitizers
_PLACE_AT_END = re.compile(r"(?:(?<= )|(?<= \())(?P<place>[^\s()\"]+?)(?:\+0x[0-9a-f]++\).*)?$")
_FRAMES = [
    # These are of glibc's backtrace_symbols, of that of macOS, and of Python.
    re.compile(r"(?P<place>[^()]++)\((?P<function>[^()+]*+)(?:\+0x[0-9a-f]++)?\) ?\[0x[0-9a-f]++\]$"),
    re.compile(r"\d++ ++(?P<place>\S++) ++0x[0-9a-f]++ (?P<function>\S++) \+ \d++$"),
    re.compile(r' ++File "(?P<place>[^"]++)", line (?P<line>\d++),? in (?P<function>\S++)$'),
]
_RUST_FUNCTION = re.compile(r" ++\d++: ++(?:0x[0-9a-f]++ - )?(\S.*)")
_GO_FUNCTION = re.compile(r"(\S+)\([^()]*+\)$")
_PLACE_BELOW = re.compile(r"(?: ++at |\t)(\S[^:]*+:\d++)(?::\d++| \+0x[0-9a-f]++)?$")
_PYTHON_HEADING = "Traceback (most recent call last)"
_RUST_HEADING = "stack backtrace:"
_FIRST_LINES = (_RUST_HEADING, "#0 ", "goroutine ", "Thread ")
# A debugger or a runtime prints these around a stack.
_AROUND_A_STACK = re.compile(
    r"\[(?:New |Thread |Inferior |Detaching |Switching |Current thread)|Using host libthread|\d++\t"
    r"|0x[0-9a-f]++ in |\S++ \(.*\) at \S++$|\S++ ?\[0x[0-9a-f]++\]$|\s++(?:at |[~^]++$)|\t/"
    r"|goroutine \d|created by |Could not attach|of the target process|again as the root|ptrace: |No stack\."
    r"|The program is not being run|No symbol |Undefined |See: https|\(lldb\)|\s*+\*? ?(?:frame|thread) #"
    r"|This GDB supports|\s*+<https://debuginfod|Enable debuginfod|Debuginfod has|To make this setting"
    r"|.*[Aa]uto-load|To enable execution of|line to your configuration|To completely disable this security"
    r"|For more information about this security|warning: \d++\t"
)
# These frames come after the failure: they report it, or wait for a debugger.
_REPORTING = re.compile(
    r"_*+(?:GI_+)?(?:wait4|waitpid|raise|gsignal|abort|pthread_kill\w*+|assert_fail\w*+|ggml_print_backtrace\w*+"
    r"|ggml_abort|cxa_throw|rust_begin_unwind)$|(?:core|std)::panicking::|std::terminate$"
)


class Frame(NamedTuple):
    function: str  # It is empty if it is unknown.
    place: str  # This is a library, or a file and a line.


def is_part_of_stack(line: str) -> bool:
    return bool(_AROUND_A_STACK.match(line) or _frame_of(line) or _RUST_FUNCTION.match(line))


def printed_stack(lines: Sequence[str]) -> str:
    """Return the first stack in these lines, or an empty string."""
    frames: list[Frame] = []
    is_outermost_first = False
    is_rust = False
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        begins_a_stack = _PYTHON_HEADING in line or line.lstrip().startswith(_FIRST_LINES)
        if frames and begins_a_stack:
            break
        is_outermost_first |= _PYTHON_HEADING in line
        is_rust |= line == _RUST_HEADING
        place = _PLACE_BELOW.match(following)
        if frame := _frame_of(line):
            frames.append(frame)
        elif is_rust and (function := _RUST_FUNCTION.match(line)):
            frames.append(Frame(function[1], place[1] if place else ""))
        elif place and (function := _GO_FUNCTION.match(line)):
            frames.append(Frame(function[1], place[1]))
    return stack_text(frames[::-1] if is_outermost_first else frames)


def stack_text(frames: Sequence[Frame]) -> str:
    """Return a line for each frame, given and written innermost first. Repeated frames are counted."""
    reporting = [index for index, frame in enumerate(frames[:12]) if _REPORTING.match(frame.function)]
    if reporting:
        frames = frames[reporting[-1] + 1 :]
    lines = []
    for frame, repeats in groupby(frames):
        line = without_folders(frame.function)[:_LONGEST_FUNCTION] or "?"
        if frame.place:
            file = re.split(r"[/\\]", frame.place)[-1]
            line += f" ({file})"
        count = len(list(repeats))
        lines.append(f"{line}, {count} frames" if count > 1 else line)
    return "\n".join(lines[:MOST_FRAMES])


def _frame_of(line: str) -> Frame | None:
    if numbered := _NUMBERED.match(line):
        return _numbered_frame(numbered["rest"])
    for pattern in _FRAMES:
        if frame := pattern.match(line):
            number = frame.groupdict().get("line")
            place = f"{frame['place']}:{number}" if number else frame["place"]
            return Frame(_plain_name(frame["function"]), place)
    return None


def _numbered_frame(text: str) -> Frame | None:
    """Read what follows the number and the address in a frame of gdb or of a sanitizer."""
    text = text.replace("(anonymous namespace)::", "")
    found = _PLACE_AT_END.search(f" {text}")
    place = found["place"] if found and re.search(r"[/\\]|\.\w++:\d", found["place"]) else ""
    if not place and "(" not in text:
        return None
    function = text.removesuffix(place).partition("(")[0].strip()
    return Frame(function.strip("?"), place)


def _plain_name(symbol: str) -> str:
    """Return the names in a mangled C++ symbol, without its types."""
    start = re.match(r"_Z(N?)[KL]?(St)?", symbol)
    if not start:
        return symbol
    names = ["std"] if start[2] else []
    rest = symbol[start.end() :]
    while length := re.match(r"\d{1,3}", rest):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:] if start[1] else ""
    if names and re.match(r"[CD]\d", rest):  # This is a constructor or a destructor.
        names.append(f"~{names[-1]}" if rest[0] == "D" else names[-1])
    return "::".join(names) or symbol


def functions_in(stack: str) -> list[str]:
    """Return the functions of a tidy stack that have a name, and are not those of the C and C++ libraries."""
    frames = [frame.strip().rpartition(" (") for frame in stack.splitlines()]
    runtime = ("libc.", "libc-", "libm.", "libstdc++")
    return [name for name, _, place in frames if name not in ("", "?") and not place.startswith(runtime)]


def innermost_function(stack: str) -> str | None:
    return next(iter(functions_in(stack)), None)
