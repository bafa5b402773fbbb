"""Read the reports with which runtimes and libraries end a program, in the formats of every era."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from perfbisect.search.log_text import is_harmless, lasting_words
from perfbisect.sought import SymptomKind

SEGFAULT = "Segmentation fault"

_PLACE = re.compile(r"(?<![\w+-])(?P<stem>[\w+-]++)\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|inl|m|mm|rs|py)\b")
_PLACE_AND_LINE = re.compile(rf"{_PLACE.pattern}:\d++: ")
_ASSERTIONS = [
    re.compile(r"\b[A-Z_]*ASSERT\((.+?)\) failed"),
    re.compile(r"[A-Z]_ASSERT: .+?:\d++: (.+?)(?=[A-Z]++_ASSERT: |$)"),
    re.compile(r"Assertion [`'](.+?)' failed"),  # glibc and libstdc++
    re.compile(r"Assertion failed: (.+?)(?:, function |, file | \(\S++: \S++: \d++\)$)"),  # other C libraries
]
_ALWAYS_FALSE = re.compile(r'(?:(?:false|0) ?&& ?|!)"(.*)"')
# These say nothing of what went wrong, so the file has to.
_GENERIC = re.compile(r"|false|0|fatal error|unreachable|not implemented|explicit panic|left [=!]= right")
_GPU_ERROR = re.compile(r"\b(?:CUDA|ROCm|HIP|MUSA|cuBLAS) error(?: (\d++) at .+?:\d++(?:: |$)|: )(.*)")
_VULKAN_ERROR = re.compile(r"(?:vk::|ggml_vulkan: ).*?\b(Error[A-Z]\w++)")
_SANITIZER = re.compile(r"(?:ERROR|SUMMARY): \w+Sanitizer: ([A-Za-z -]+?)(?= on | \(|:| 0x| \S*[/.\d]|$)")
# Which of these a damaged heap leads to depends on its layout.
DAMAGED_HEAP = re.compile(
    r"\b(?:free|malloc|realloc|munmap_chunk|malloc_consolidate|mremap_chunk)\(\): "
    r"(?:invalid|double|corrupted|unaligned|unsorted|smallbin|largebin|memory corruption|mismatching|too )"
    r"|double free or corruption|corrupted (?:size vs\. prev_size|double-linked list)"
    r"|Fatal glibc error: malloc|sysmalloc: Assertion|pointer being freed was not allocated"
)
OVERRUN = re.compile(r"\*\*\* (?:stack smashing|buffer overflow) detected \*\*\*")
_TERMINATE = re.compile(
    r"terminate called (?:after throwing an instance of '(.+?)'|without an active exception)"
    r"|terminating (?:due to|with) uncaught exception of type (\S+?)(?:: (.*)|$)"
)
_RUST_PANIC = re.compile(r"thread '.*?' (?:\(\d++\) )?panicked at (?:'(.*?)(?:', \S++)?$)?")
_ECHO_OF_A_PANIC = re.compile(r"Any \{|PoisonError|cannot unwind|scoped thread panicked|during cleanup")
_GO_PANIC = re.compile(r"(?:panic|fatal error): (.+?)(?: \[recovered.*)?$")
_PYTHON_EXCEPTION = re.compile(r"(?:[\w<>]++\.)*+(\w++)(?:: (.*)|$)")


class Cause(NamedTuple):
    """What a program said as it failed, and where in its log."""

    kind: SymptomKind
    signature: str
    said: str
    first_line: int
    last_line: int


_Reader = Callable[[Sequence[str]], Iterator[Cause]]


def deadly_cause(lines: Sequence[str]) -> Cause | None:
    """Return the report after which no program goes on, if there is one."""
    readers: list[_Reader] = [_gpu_errors, _damaged_memory, _assertions, _uncaught_exceptions]
    for reader in readers:
        # Threads that fail together print in any order.
        cause = min(reader(lines), key=lambda cause: cause.signature, default=None)
        if cause:
            return cause
    return None


def survivable_cause(lines: Sequence[str]) -> Cause | None:
    """Return the last report of a kind that a program may also print and go on."""
    causes = [*_rust_panics(lines), *_go_panics(lines), *_python_exceptions(lines), *_sanitizer_notes(lines)]
    return max(causes, key=lambda cause: cause.last_line, default=None)


def abort_message(line: str, index: int) -> Cause | None:
    """Read a line as GGML_ABORT writes it, which is a place and a message."""
    places = list(_PLACE_AND_LINE.finditer(line))
    if not places or is_harmless(line):
        return None
    # Two threads may each write the place, and then each the message.
    message = line[places[-1].end() :]
    message = message[: (message * 2).find(message, 1)]
    return Cause("assertion", _of_message(message, line), _from_place(line), index, index)


def _gpu_errors(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        if "rror" not in line or is_harmless(line):
            continue
        if error := _GPU_ERROR.search(line):
            signature = lasting_words(error[2]) or error[1]
            yield Cause("error", f"GPU: {signature}", error[0], index, index + 2)
            return  # The errors that follow are those of a context that the first has spoiled.
        if error := _VULKAN_ERROR.search(line):
            yield Cause("error", f"GPU: {error[1]}", error[0], index, index)
            return


def _damaged_memory(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        if "ERROR: " in line and "LeakSanitizer" not in line and (report := _SANITIZER.search(line)):
            if report[1] == "SEGV":
                yield Cause("signal", SEGFAULT, report[0], index, index + 1)
            else:
                yield Cause("error", report[1], report[0], index, index + 1)
        elif DAMAGED_HEAP.search(line):
            yield Cause("signal", "damaged heap", line, index, index)
        elif report := OVERRUN.search(line):
            yield Cause("signal", report[0], line, index, index)


def _sanitizer_notes(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        if "Sanitizer: " in line and (report := _SANITIZER.search(line)):
            yield Cause("error", report[1], report[0], index, index)


def _assertions(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        if "ASSERT" not in line and "Assertion " not in line:
            continue
        for pattern in _ASSERTIONS:
            assertion = pattern.search(line)
            if assertion and not is_harmless(line[: assertion.start()]):
                # Threads that fail together write their places and their words into one line.
                places = list(_PLACE_AND_LINE.finditer(line, 0, assertion.start()))
                said = line[places[-1].start() if places else assertion.start() : assertion.end()]
                yield Cause("assertion", _of_condition(assertion[1], line), said, index, index)
                break


def _uncaught_exceptions(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        report = _TERMINATE.search(line)
        if not report:
            continue
        message = report[3] or ""
        last = index
        for later, following in enumerate(lines[index : index + 5], index):
            if "what():" in following:
                message = following.partition("what():")[2].strip()
                last = later
                break
        name = report[1] or report[2] or report[0]
        said = f"{name}: {message}" if message else report[0]
        yield Cause("error", f"{name}: {lasting_words(message)}", said, index, last)


def _rust_panics(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        panic = "panicked at" in line and _RUST_PANIC.search(line)
        if not panic:
            continue
        # Before Rust 1.73, the message came first, and its last line had the place.
        report = "\n".join(lines[index : index + 3])
        message = panic[1] or "".join(lines[index + 1 : index + 2])
        if _ECHO_OF_A_PANIC.search(message):
            continue
        if comparison := re.match(r"assertion (?:failed: )?`\(?(left [=!]= right)", message):
            signature = _of_condition(comparison[1], report)
        elif message.startswith("assertion failed: "):
            signature = _of_condition(message.partition(": ")[2], report)
        else:
            signature = _of_message(message, report)
        yield Cause("assertion", signature, message, index, index + 1)


def _go_panics(lines: Sequence[str]) -> Iterator[Cause]:
    for index, line in enumerate(lines):
        panic = _GO_PANIC.match(line)
        if panic and any(
            later.startswith(("goroutine ", "runtime stack")) for later in lines[index : index + 5]
        ):
            yield Cause("assertion", lasting_words(panic[1]), line, index, index)


def _python_exceptions(lines: Sequence[str]) -> Iterator[Cause]:
    start = None
    for index, line in enumerate(lines):
        if "Traceback (most recent call last)" in line:
            is_ignored = index > 0 and lines[index - 1].startswith("Exception ignored")
            start = None if is_ignored else index
        elif start is not None and (exception := _PYTHON_EXCEPTION.match(line)):
            name = exception[1]
            message = exception[2] or ""
            if name == "AssertionError":
                signature = _of_python_assertion(message, lines[start:index])
                yield Cause("assertion", signature, line if message else f"{name}: {signature}", start, index)
            else:
                yield Cause("error", f"{name}: {lasting_words(message)}", line, start, index)
            start = None


def _of_python_assertion(message: str, traceback: Sequence[str]) -> str:
    """Go by the condition where the traceback has its source, since a message may hold values."""
    place = ""
    condition = ""
    for line in traceback:
        if line.lstrip().startswith("File "):
            place = line
            condition = ""
        elif call := re.search(r"\b(assert[A-Z_]\w*+\(.+)", line):
            condition = call[1]  # A test library's message holds little but the values.
        elif statement := re.match(r"""\s++assert\b ?(.+?)(?:, f?["'].*)?$""", line):
            condition = statement[1]
    if condition in ("", "(", "False", "0"):
        return _of_message(message, place)
    return _of_condition(condition, place)


def _of_condition(condition: str, report: str) -> str:
    """Return the signature of a condition, in which numbers count."""
    if message := _ALWAYS_FALSE.fullmatch(condition):
        return _of_message(message[1], report)
    if _GENERIC.fullmatch(condition):
        return _of_file(report)
    return re.sub(r"\bnullptr\b", "NULL", condition).replace(" ", "")


def _of_message(message: str, report: str) -> str:
    words = lasting_words(message)
    return _of_file(report) if _GENERIC.fullmatch(words) else words


def _of_file(report: str) -> str:
    place = _PLACE.search(report)
    return f"in {place['stem']}" if place else ""


def _from_place(line: str) -> str:
    """Return a line without what stands before its place, such as progress that had no line end."""
    place = _PLACE_AND_LINE.search(line)
    return line[place.start() :] if place else line
