"""A small C library that goes into a launch, and the files that it leaves. See events.h."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from perfbisect.errors import Broken, MachineFailure
from perfbisect.machine.toolchain import TOOLS
from perfbisect.profiles.profiler import NoProfiler, Trace
from perfbisect.system import host
from perfbisect.system.shell import Shell

LIBRARY = "libperfbisect-profiler.so"
_SECONDS = 120
_NAMES_A_COMMAND = 100  # a mangled name can have thousands of characters

# From the text of a process's keys file, the name of each key.
Naming = Callable[[str, list[int]], Sequence[str]]


def compile_library(shell: Shell, folder: Path, source: str, *flags: str) -> None:
    if host.IS_WINDOWS or host.IS_MACOS:
        raise NoProfiler("this backend has a profiler on Linux only")
    if TOOLS["cc"].version(shell) is None or not all(shell.ask(x, "--version") for x in ("nm", "c++filt")):
        raise NoProfiler("the profiler needs a C compiler and binutils")
    for name in (source, "events.h"):  # a wrapper's container may not see the installed package
        shutil.copy(Path(__file__).with_name(name), folder)
    path = "".join(f"\\{byte:03o}" for byte in bytes(folder))
    command = [*TOOLS["cc"].command(shell).split(), "-O2", "-shared", "-fPIC", f'-DFOLDER="{path}"', source]
    try:
        shell.run([*command, "-o", LIBRARY, "-pthread", *flags], folder, timeout=_SECONDS).checked("cc")
    except (Broken, MachineFailure) as failure:
        errors = [line for line in getattr(failure, "log", "").splitlines() if "error" in line]
        cause = errors[0].rpartition("error")[2].strip(": ") if errors else failure
        raise NoProfiler(f"the profiler does not compile here ({cause})") from failure


def take_trace(folder: Path, naming: Naming) -> tuple[Trace, str]:
    """Also gives all the keys' text, and leaves the folder ready for another launch."""
    names: list[str] = []
    texts, tables = [], [np.empty((0, 3), np.uint64)]
    for keys in sorted(folder.glob("*.keys")):
        texts.append(keys.read_text(errors="surrogateescape"))
        events = keys.with_suffix(".events")
        numbers = np.fromfile(events, np.uint64) if events.exists() else np.empty(0, np.uint64)
        table = numbers[: len(numbers) // 3 * 3].reshape(-1, 3)
        distinct, places = np.unique(table[:, 2], return_inverse=True)
        table[:, 2] = places + len(names)
        names += naming(texts[-1], distinct.tolist())
        tables.append(table[table[:, 0] <= table[:, 1]])
        keys.unlink()
        events.unlink(missing_ok=True)
    start, end, name = np.concatenate(tables).T
    return Trace.of_spans(names, name.astype(np.intp), start / 1e9, end / 1e9), "\n".join(texts)


def demangled(shell: Shell, symbols: Sequence[str]) -> list[str]:
    mangled = sorted({symbol for symbol in symbols if symbol.startswith("_Z")})
    plain: dict[str, str] = {}
    for first in range(0, len(mangled), _NAMES_A_COMMAND):
        batch = mangled[first : first + _NAMES_A_COMMAND]
        plain.update(zip(batch, (shell.ask("c++filt", *batch) or "").splitlines(), strict=False))
    return [plain.get(symbol, symbol) for symbol in symbols]
