"""What tells one failure of a launch from another, whatever its line numbers, addresses and sizes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perfbisect.errors import Broken, FailureKind
from perfbisect.search.last_words import SEGFAULT, Cause, abort_message, deadly_cause, survivable_cause
from perfbisect.search.log_text import is_harmless, lasting_words, printed_lines, without_folders
from perfbisect.search.stacks import innermost_function, is_part_of_stack, printed_stack
from perfbisect.sought import SymptomKind

STACK_HEADING = "\n[perfbisect took this stack.]\n"  # A log ends with this and the stack, if one was taken.
_LONGEST_LINE = 200
_MOST_LINES = 12
_LINES_BEFORE = 2
_CLOSING_LINES = 40  # What a program said before so many lines did not end it.
_LINES_OF_CLEANING_UP = 8

ABORT = "Aborted"
_KILL = "Killed"
_ILLEGAL = "Illegal instruction"
_ARITHMETIC = "Floating point exception"
_SIGNALS = {
    1: "Hangup",
    2: "Interrupt",
    3: "Quit",
    4: _ILLEGAL,
    5: "Trace/breakpoint trap",
    6: ABORT,
    7: "Bus error",
    8: _ARITHMETIC,
    9: _KILL,
    11: SEGFAULT,
    13: "Broken pipe",
    14: "Alarm clock",
    15: "Terminated",
    24: "CPU time limit exceeded",
    31: "Bad system call",
}
# These are the names on macOS and Windows.
_OTHER_NAMES = {
    "Abort trap": ABORT,
    "Trace/BPT trap": _SIGNALS[5],
    "access violation": SEGFAULT,
    "illegal instruction": _ILLEGAL,
    "0xc00000fd": SEGFAULT,  # The stack overflowed.
    "0xc0000094": _ARITHMETIC,
    "0xc0000409": ABORT,
    "0xc0000017": _KILL,  # There was no memory.
}
_SHELLS_STATUS = 128  # A shell adds this to the number of the signal that ended its child.
_WINDOWS_ABORT_STATUS = 3

_FRAMING = re.compile(r"does not run: |the server never got ready: | \(does project\.keep lack a file\?\)")
_REQUEST = re.compile(r"failed on the request of line \d+: ")
_ENDING = re.compile(r"(?:was ended by a signal|crashed) \((.+?)(?:: \d+)?\)|exited with status (\d+)")
# A shell, make or cargo says this of a child, and may then go on or exit with a status of its own.
_CHILD_CRASHED = re.compile(
    rf"(?:^|\d |\] )({SEGFAULT}|{ABORT}|Abort trap|{_KILL}|{_ILLEGAL}|{_ARITHMETIC}|Bus error)"
    r"(?:: \d++)?(?: ++\(core dumped\)|  |$)|\(signal: (\d++), SIG|died with <Signals\.\w++: (\d++)>"
)

OUT_OF_MEMORY = re.compile(
    r"out[ _-]of[ _-](?:device |host )?memory|OutOf(?:Device|Host)?Memory|bad_alloc|\bMemoryError"
    r"|(?:failed|unable|not able) to allocate|(?:cannot|can't|could not|couldn't) allocate"
    r"|alloc\w{0,20}(?:\(\))? failed|allocation of [\w .]{1,30} failed|(?:insufficient|not enough) memory"
    r"|memory exhausted|ALLOC_FAILED",
    re.IGNORECASE,
)
# Each layer above the one that failed says so again, in these words.
_CONSEQUENCE = re.compile(
    r"(?:failed to|unable to|could not|cannot) (?:(?:load|create|initiali[sz]e|init|reserve) (?:the |a )?"
    r"(?:\w++ )?(?:model|context|buffers?|cache|backend)|decode|eval|run (?:prompt|gen|depth)"
    r"|process|compute)"
    r"|error loading model: (?:failed|unable)|_init\(\) failed|\bexiting\b|^make\S*+ \*\*\*|^exit status \d"
    r"|Load \w++ Model OK: False|compute error|graph_compute\w*+ failed|send_error",
    re.IGNORECASE,
)
# These assertions only notice that an allocation has failed.
_CHECKS_AN_ALLOCATION = re.compile(
    r"^in |cuda error|(?:buf|mem|alloc|ptr|data|ctx|base)\w*+(?:\)?!=NULL|&&.*|$)", re.IGNORECASE
)
_LABELLED_ERROR = re.compile(
    r"(?i:\b(?:fatal|panic)\b|error(?: loading model[\w ]*+)?(?::(?! [\d.]++$)|\]))|\bERROR\b"
)
_COMPLAINT = re.compile(
    r"\b(?:error|fail(?:ed|ure|s)?|cannot|can't|could not|couldn't|unable|invalid|unknown|unsupported|bad"
    r"|unexpected|unrecogni[sz]ed|undefined|missing|mismatch|wrong|corrupt\w*+|illegal|denied|refused|abort\w*+"
    r"|exception|overflow\w*+|exceed\w*+|no such|not (?:found|supported|implemented|enough)|out of|too \w++"
    r"|must|expected|assert\w*+|broken|violat\w++)\b",
    re.IGNORECASE,
)
_VERDICT_WORDS = frozenset(
    {"fail", "failed", "failure", "failures", "error", "errors", "fatal", "passed", "ok", "test", "tests"}
    | {"of", "in", "and", "with", "total", "ran", "done", "finished", "bye", "exiting", "aborting"}
    | {"shutting", "down", "shutdown", "cleaning", "cleanup", "up", "goodbye", "exit", "quitting", "giving"}
    | {"terminating", "stopping", "stopped"}
)
_LOAD_ERROR = re.compile(r"error loading model[\w ]*+: (.+)")


@dataclass(frozen=True)
class Failure:
    """How a launch failed. That of a plain exit or abort has a further line for each of its last words."""

    kind: SymptomKind
    signature: str
    summary: str = field(default="", compare=False)  # This is one line, in the program's own words.
    lines: str = field(default="", compare=False)  # These lines of the log tell of it.
    backtrace: str = field(default="", compare=False)  # It is there if the program printed one.
    function: str | None = None  # It crashed there. This is known only where every launch's stack is taken.

    @property
    def is_bare_signal(self) -> bool:
        """Return whether nothing but its signal is known of it."""
        return self.kind == "signal" and self.signature in _SIGNALS.values()

    def is_like(self, other: "Failure") -> bool:
        """Return whether two launches failed in the same way. One may have had more to say of it."""
        own_ending, *own_words = self.signature.split("\n")
        other_ending, *other_words = other.signature.split("\n")
        if (self.kind, own_ending) != (other.kind, other_ending):
            return False
        if self.function and other.function and self.function != other.function:
            return False
        fewer, more = sorted((set(own_words), set(other_words)), key=len)
        return fewer <= more and bool(fewer) == bool(more)


class _Ending(NamedTuple):
    """How the program ended. It has neither if it was still running, or had succeeded."""

    signal: str | None = None
    status: int | None = None


def read_failure(broken: Broken) -> Failure:
    """Return how a launch failed, from its reason and its log."""
    reason = _FRAMING.sub("", " ".join(broken.reason[:1000].split()))
    log, _, taken_stack = broken.log.partition(STACK_HEADING)
    lines = printed_lines(log)
    closing = _closing_lines(lines)
    if broken.kind is FailureKind.TIME_LIMIT:
        cause = _cause_of_hang(reason, lines)
    else:
        ending = _ending(reason, lines)
        cause = _cause(reason, ending, lines, closing)
        cause = _lack_of_memory(cause, ending, lines, closing) or cause
    function = innermost_function(taken_stack)
    summary = _shown(f"{cause.said} in {function}" if function else cause.said)
    backtrace = taken_stack or _stack(cause, lines)
    return Failure(cause.kind, cause.signature, summary, _telling_lines(cause, lines), backtrace, function)


def _closing_lines(lines: Sequence[str]) -> list[int]:
    """Return the indices of the last lines that are the program's own and no warnings, the last first."""
    indices = []
    for index in reversed(range(len(lines))):
        line = lines[index]
        if not (is_part_of_stack(line) or is_harmless(line) or _CHILD_CRASHED.search(line)):
            indices.append(index)
        if len(indices) == _CLOSING_LINES:
            break
    return indices


def _ending(reason: str, lines: Sequence[str]) -> _Ending:
    stated = _ENDING.search(reason)
    if stated and stated[1]:
        return _Ending(signal=_OTHER_NAMES.get(stated[1], stated[1]))
    status = int(stated[2]) if stated else None
    if status and status - _SHELLS_STATUS in _SIGNALS:
        return _Ending(signal=_SIGNALS[status - _SHELLS_STATUS])
    for line in lines[-_CLOSING_LINES:]:
        crash = _CHILD_CRASHED.search(line)
        if crash and not is_harmless(line):
            name = crash[1] or _SIGNALS.get(int(crash[2] or crash[3]))
            return _Ending(signal=_OTHER_NAMES.get(name or "", name))
    return _Ending(status=status)


def _cause_of_hang(reason: str, lines: Sequence[str]) -> Cause:
    # After an assertion ggml attaches a debugger, which may take longer than the time limit.
    cause = deadly_cause(lines)
    if cause and cause.kind == "assertion" and "GGML_ASSERT" in cause.said:
        return cause
    return Cause("hang", "", reason, len(lines), len(lines))


def _cause(reason: str, ending: _Ending, lines: Sequence[str], closing: Sequence[int]) -> Cause:
    """Return the most telling account of a failure: a runtime's report, a message, or only how it ended."""
    deadly = deadly_cause(lines)
    if deadly:
        return deadly
    end = len(lines)
    if ending.signal and ending.signal != ABORT:
        return Cause("signal", ending.signal, ending.signal, end, end)

    complaint = _complaint(lines, closing)
    if ending.signal or ending.status == _WINDOWS_ABORT_STATUS:
        aborted = _abort_with_place(lines, closing)
        if aborted and (complaint is None or complaint <= aborted.last_line or _is_of_ggml(aborted, lines)):
            return aborted
    report = survivable_cause(lines)
    if report and _was_fatal(report, reason, ending, lines, closing):
        return report
    if not (ending.signal or ending.status or "cannot load the model" in reason):
        return Cause("error", lasting_words(_REQUEST.sub("", reason)), reason, end, end)

    kind: SymptomKind = "signal" if ending.signal else "error"
    how = ending.signal or f"status {ending.status}"
    if complaint is not None and (refusal := _LOAD_ERROR.search(lines[complaint])):
        # Each program that loads a model has its own status for this.
        return Cause("error", lasting_words(refusal[1]), refusal[0], complaint, end)
    telling = _last_words(lines, closing, complaint)
    signature = "\n".join([how, *sorted({lasting_words(lines[index]) for index in telling})])
    if complaint is not None and _says_something(lines[complaint]):
        return Cause(kind, signature, lines[complaint], min([complaint, *telling]), end)
    said = ending.signal or reason
    if telling:
        said += f", after: {lines[telling[0]]}"
    return Cause(kind, signature, said, end, end)


def _last_words(lines: Sequence[str], closing: Sequence[int], complaint: int | None) -> list[int]:
    """Return the indices of the lines that may tell one failure from another, the last first.

    A message need not read like an error. A line too many only costs a range, and one too few a wrong name.
    """
    telling = [index for index in closing if _says_something(lines[index])]
    causes = [index for index in telling if index == complaint or not _CONSEQUENCE.search(lines[index])]
    labelled = [index for index in causes[:_LINES_OF_CLEANING_UP] if _LABELLED_ERROR.search(lines[index])]
    if labelled:
        return labelled
    if complaint in causes and complaint is not None and _CONSEQUENCE.search(lines[complaint]):
        return [complaint]  # What comes before it is only the log of its work.
    found = causes[:1]
    for index in causes[1:_LINES_OF_CLEANING_UP]:
        if not _COMPLAINT.search(lines[index]):
            break
        found.append(index)
    return found


def _says_something(line: str) -> bool:
    """Tell whether a line has more to it than a verdict or a farewell, such as "1 failed, 9 passed"."""
    return not _VERDICT_WORDS.issuperset(lasting_words(line).split())


def _complaint(lines: Sequence[str], closing: Sequence[int]) -> int | None:
    """Return the index of the line in which a program says why it gives up."""
    consequences = [index for index in closing if _CONSEQUENCE.search(lines[index])]
    others = [index for index in closing if index not in consequences]
    if others and _COMPLAINT.search(lines[others[0]]) and not _LABELLED_ERROR.search(lines[others[0]]):
        # A line that follows an error at once is its detail.
        is_detail = len(others) > 1 and _LABELLED_ERROR.search(lines[others[1]])
        return others[1] if is_detail else others[0]
    for index in others:
        if _LABELLED_ERROR.search(lines[index]):
            return index
    if not consequences:
        return None
    first = consequences[-1]
    return first - 1 if first - 1 in others and _COMPLAINT.search(lines[first - 1]) else first


def _abort_with_place(lines: Sequence[str], closing: Sequence[int]) -> Cause | None:
    """Find the message of a GGML_ABORT. A log line may look the same, but has more lines after it."""
    for index in closing:
        cause = abort_message(lines[index], index)
        if cause and (index == closing[0] or _is_of_ggml(cause, lines)):
            return cause
    return None


def _is_of_ggml(cause: Cause, lines: Sequence[str]) -> bool:
    is_followed_by_stack = any(map(is_part_of_stack, lines[cause.last_line + 1 : cause.last_line + 4]))
    return is_followed_by_stack or cause.said.startswith(("ggml", "llama"))


def _was_fatal(
    report: Cause, reason: str, ending: _Ending, lines: Sequence[str], closing: Sequence[int]
) -> bool:
    """Tell whether a panic or an exception is what failed, and not one that the program got over."""
    later = [lines[index] for index in closing if index > report.last_line]
    if "the server answered" in reason or len(later) > _LINES_OF_CLEANING_UP:
        return False
    if ending.signal and report.kind != "assertion":  # Python exits, whereas Rust may abort.
        return False
    return not any(re.match(r"(?i)fatal\b|error: (?!process|test|bench)", line) for line in later)


def _lack_of_memory(
    cause: Cause, ending: _Ending, lines: Sequence[str], closing: Sequence[int]
) -> Cause | None:
    """Return the cause as a lack of memory, if that is what it is or what led to it."""
    is_of_config = cause.said.startswith(("metric `", "the output lacks `"))  # These quote a pattern.
    if cause.signature == _KILL or (OUT_OF_MEMORY.search(cause.said) and not is_of_config):
        return cause._replace(kind="out_of_memory", signature="")
    is_reported = cause.last_line < len(lines)
    if is_reported and not (cause.kind == "assertion" and _CHECKS_AN_ALLOCATION.search(cause.signature)):
        return None
    # A program that exits may clean up first. One that crashes for want of memory does so at once.
    spare_lines = 0 if ending.signal else _LINES_OF_CLEANING_UP
    for index in closing:
        line = lines[index]
        if OUT_OF_MEMORY.search(line):
            return Cause("out_of_memory", "", line, index, len(lines))
        if _CONSEQUENCE.search(line) or (is_reported and index >= cause.first_line):
            continue
        if not spare_lines or _LABELLED_ERROR.search(line) or _COMPLAINT.search(line):
            break
        spare_lines -= 1
    return None


def _telling_lines(cause: Cause, lines: Sequence[str]) -> str:
    nearby = lines[max(0, cause.first_line - 100) : cause.first_line]
    before = [line for line in nearby if not is_part_of_stack(line)][-_LINES_BEFORE:]
    own = [line for line in lines[cause.first_line : cause.last_line + 1] if not is_part_of_stack(line)]
    chosen = before + own
    if len(chosen) > _MOST_LINES:
        chosen = chosen[: _MOST_LINES // 2] + chosen[-_MOST_LINES // 2 :]
    return "\n".join(map(_shown, chosen))


def _stack(cause: Cause, lines: Sequence[str]) -> str:
    """Return the stack that belongs to a cause. gdb prints on stdout, so its stack may come first."""
    if cause.kind == "hang":
        return ""
    following = printed_stack(lines[cause.first_line :])
    if following:
        return following
    is_native = cause.kind != "error" or cause.last_line < len(lines)
    earlier = [line for line in lines[: cause.first_line] if line.startswith("#") or line.endswith("]")]
    return printed_stack(earlier) if is_native else ""


def _shown(line: str) -> str:
    line = without_folders(line).strip()
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 1]}…"
