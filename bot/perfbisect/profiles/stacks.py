"""Our side of stacks.c, which notes where a launch crashed or is stuck, and needs no debugger."""

import math
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from perfbisect.profiles.injected import LIBRARY, compile_library, short_name
from perfbisect.profiles.symbols import MappedFile, demangled, mappings_at, sources_at, symbol_at
from perfbisect.search.stacks import MOST_FRAMES, Frame, stack_text
from perfbisect.system.home import home
from perfbisect.system.shell import Shell

_EVENT = struct.Struct("QQQ")
_MOST_THREADS = 3
_WAITS_FOR_A_CHILD = re.compile(r"_*(wait(3|4|id|pid)?|sigsuspend|system|pclose)")
_C_RUNTIME = re.compile(r"/lib(c|pthread|stdc\+\+)[.-][^/]*$")


class _Stack(NamedTuple):
    noted_at: int
    cpu_time: int
    places: tuple[tuple[MappedFile | None, int], ...]  # These are files and addresses, innermost first.

    @property
    def is_in_build(self) -> bool:
        return any(mapping and _is_of_build(mapping) for mapping, _ in self.places)


@dataclass(frozen=True)
class StackRecorder:
    shell: Shell
    folder: Path

    def prepare(self) -> None:
        """Compile the library, or raise `NoProfiler`."""
        compile_library(self.shell, self.folder, "stacks.c", ["-funwind-tables", "-lrt"])

    def loaded_into(self, shell: Shell, stuck_at: float | None = None) -> Shell:
        """Return a shell for one launch. At `stuck_at`, by `time.monotonic`, its programs stop for good."""
        for file in [*self.folder.glob("*.events"), *self.folder.glob("*.keys")]:
            file.unlink()
        if stuck_at is not None:
            shell = shell.with_variables(PERFBISECT_STUCK_AT=str(math.ceil(stuck_at)))
        # The library goes by its bare name, as its folder's may hold a space.
        return shell.loading_from(self.folder).preloading(LIBRARY)

    def crash(self) -> str:
        """Return the stack of the last crash, preferring the build's programs to those that started them."""
        stack = max(self._stacks(), key=lambda stack: (stack.is_in_build, stack.noted_at), default=None)
        return stack_text(self._frames(stack)) if stack else ""

    def hang(self) -> str:
        """Return the stacks of the threads that run the build's code, the busiest first."""
        stacks = [stack for stack in self._stacks() if stack.is_in_build]
        stacks.sort(key=lambda stack: -stack.cpu_time)
        texts = []
        for stack in {stack.places: stack for stack in stacks}.values():
            frames = self._frames(stack)
            waits_for_child = any(_WAITS_FOR_A_CHILD.fullmatch(frame.function) for frame in frames[:4])
            text = stack_text(frames)
            if text and text not in texts and not (waits_for_child and len(stacks) > 1):
                texts.append(text)
            if len(texts) == _MOST_THREADS:
                break
        if len(texts) < 2:
            return "".join(texts)
        lines = []
        for number, text in enumerate(texts, 1):
            lines.append(f"Thread {number}:")
            lines += [f"  {line}" for line in text.splitlines()[: MOST_FRAMES // len(texts)]]
        return "\n".join(lines)

    def _stacks(self) -> list[_Stack]:
        stacks = []
        for events_file in self.folder.glob("*.events"):
            maps = events_file.with_suffix(".keys").read_text(errors="surrogateescape")
            events = events_file.read_bytes()
            whole = len(events) - len(events) % _EVENT.size
            threads = defaultdict(list)
            for noted_at, cpu_time, address in _EVENT.iter_unpack(events[:whole]):
                threads[noted_at, cpu_time].append(address)
            for (noted_at, cpu_time), addresses in threads.items():
                places = zip(mappings_at(maps, addresses), addresses, strict=True)
                stacks.append(_Stack(noted_at, cpu_time, tuple(places)))
        return stacks

    def _frames(self, stack: _Stack) -> list[Frame]:
        frames_at = cache(partial(_frames_at, self.shell))  # A recursion repeats its addresses.
        frames = [frame for mapping, address in stack.places for frame in frames_at(mapping, address)]
        symbols = demangled(self.shell, [frame.function for frame in frames])
        frames = [
            Frame(short_name(symbol), frame.place) for symbol, frame in zip(symbols, frames, strict=True)
        ]
        if len(frames) > 1 and frames[-2].function.startswith("__libc_start"):
            frames.pop()  # This is the program's entry point.
        while len(frames) > 1 and _C_RUNTIME.search(frames[-1].place):
            frames.pop()
        return frames


def _frames_at(shell: Shell, mapping: MappedFile | None, address: int) -> list[Frame]:
    """Return the frames at an address, with their symbols still mangled."""
    if mapping is None:
        return [Frame("", "")]
    sources = sources_at(shell, mapping, address) if _is_of_build(mapping) else []
    if sources:
        return [Frame(symbol, line) for symbol, line in sources]
    symbol = symbol_at(shell, mapping, address)
    return [Frame("" if symbol.startswith("[") else symbol, mapping.path)]


def _is_of_build(mapping: MappedFile) -> bool:
    return Path(mapping.path).is_relative_to(home())
