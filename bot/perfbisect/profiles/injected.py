"""The profilers of the CPU and of CUDA, which each compile a small C library and inject it into a launch.

The libraries are sampler.c and cupti.c. Each process leaves two files, which events.h describes.
"""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from perfbisect.builds.source import Build
from perfbisect.errors import Broken, MachineFailure
from perfbisect.machine.toolchain import TOOLS
from perfbisect.profiles.profiler import Launch, NoProfiler, Profiler, Trace, without_parameters
from perfbisect.profiles.symbols import demangled, is_compiled, mappings_at, symbol_at
from perfbisect.result import ProfilerName
from perfbisect.system import host
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading

LIBRARY = "libperfbisect-profiler.so"
_COMPILE_SECONDS = 120
_FLUSH_SECONDS = 0.5  # A server lives for several of cupti.c's periods before it is killed.

_MOST_PARAMETERS = 3
_LONGEST_NAME = 80
_OPERATOR = re.compile(r"\boperator ?(?:\(\)|[^\w\s(]+|new|delete)")
_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]|<unnamed>::|_INTERNAL_\w+::")
_TILE_SIZES = re.compile(r"(?<=_)(?:tilesize)?\d\d+x\d+\w*")  # cuBLAS has a kernel for each size.

# From the text of a process's keys file and some of its keys, it returns the symbol of each.
_FindSymbols = Callable[[str, list[int]], list[str]]


@dataclass(frozen=True)
class Sampler(Profiler):
    """The CPU's profiler, which samples each thread's address and puts it down to a function."""

    name = ProfilerName.SAMPLING
    samples = True

    def prepare(self, build: Build) -> None:
        files = filter(Path.is_file, build.folder.rglob("*"))
        if not any(map(is_compiled, files)):
            raise Broken("the build holds no compiled program to sample")
        compile_library(self.shell, self.folder, "sampler.c", ["-ldl", "-lrt"])

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        # The library goes by its bare name, as its folder's may hold a space.
        reading = launch(shell.loading_from(self.folder).preloading(LIBRARY))
        trace, maps = _take_trace(self, self._symbols)
        if f" {build.folder.resolve()}{os.sep}" not in maps:
            raise Broken(
                "no program of the build was seen, as happens if it is static or does not get LD_PRELOAD"
            )
        return reading, trace

    def _symbols(self, maps: str, addresses: list[int]) -> list[str]:
        return [
            symbol_at(self.shell, mapping, address) if mapping else "[generated code]"
            for mapping, address in zip(mappings_at(maps, addresses), addresses, strict=True)
        ]


class Cupti(Profiler):
    """CUDA's profiler, which changes nothing in how kernels and graphs are launched."""

    name = ProfilerName.CUPTI

    def prepare(self, build: Build) -> None:
        toolkit, cupti = self._find_cupti()
        flags = [f"-I{cupti}/include", f"-I{toolkit}/include"]
        for folder in (f"{cupti}/lib64", f"{cupti}/lib"):
            flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
        compile_library(self.shell, self.folder, "cupti.c", [*flags, "-lcupti"])

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        injecting = shell.with_variables(CUDA_INJECTION64_PATH=str(self.folder / LIBRARY))
        reading = launch(replace(injecting, linger=_FLUSH_SECONDS))
        trace, keys_text = _take_trace(self, _kernel_symbols)
        if len(trace.name) == 0:
            error = re.search(r"CUPTI_ERROR_\w+", keys_text)
            raise Broken(f"CUPTI gave {error[0]}" if error else "no kernel was seen")
        return reading, trace

    def _find_cupti(self) -> tuple[Path, Path]:
        """Return the folder of a CUDA toolkit, and that of the CUPTI within it."""
        toolkits = []
        if nvcc := shutil.which(TOOLS["cuda"].command(self.shell), path=self.shell.variable("PATH")):
            toolkits.append(Path(nvcc).resolve().parents[1])
        for variable in ("CUDA_HOME", "CUDA_PATH"):
            if folder := self.shell.variable(variable):
                toolkits.append(Path(folder))
        toolkits.append(Path("/usr/local/cuda"))
        for toolkit in toolkits:
            for cupti in (toolkit, toolkit / "extras" / "CUPTI"):
                if (cupti / "include" / "cupti.h").exists():
                    return toolkit, cupti
        raise NoProfiler("CUPTI, which comes with the CUDA toolkit, was not found")


def _kernel_symbols(keys_text: str, keys: list[int]) -> list[str]:
    symbols = dict(re.findall(r"^(\d+) (.+)$", keys_text, re.MULTILINE))
    return [symbols.get(str(key), "?") for key in keys]


def compile_library(shell: Shell, folder: Path, source: str, flags: Sequence[str]) -> None:
    """Compile one of this package's C files into `LIBRARY` in a folder. Raise `NoProfiler` if that fails."""
    if host.IS_WINDOWS or host.IS_MACOS:
        raise NoProfiler("this backend has a profiler on Linux only")
    has_compiler = TOOLS["cc"].version(shell) is not None
    if not (has_compiler and all(shell.ask(tool, "--version") for tool in ("nm", "c++filt"))):
        raise NoProfiler("the profiler needs a C compiler and binutils")
    for name in (source, "events.h"):  # A wrapper's container may not see the installed package.
        shutil.copy(Path(__file__).with_name(name), folder)
    escaped_folder = "".join(f"\\{byte:03o}" for byte in bytes(folder))
    command = [*TOOLS["cc"].command(shell).split(), "-O2", "-shared", "-fPIC", f'-DFOLDER="{escaped_folder}"']
    command += [source, "-o", LIBRARY, "-pthread", *flags]
    try:
        shell.run(command, folder, timeout=_COMPILE_SECONDS).checked("cc")
    except (Broken, MachineFailure) as failure:
        raise NoProfiler(f"the profiler does not compile here ({_first_error(failure)})") from failure


def _first_error(failure: Broken | MachineFailure) -> str:
    """Return the compiler's first error, or else the failure's own message."""
    if isinstance(failure, Broken):
        for line in failure.log.splitlines():
            if "error" in line:
                return line.rpartition("error")[2].strip(": ")
    return str(failure)


def _take_trace(profiler: Profiler, find_symbols: _FindSymbols) -> tuple[Trace, str]:
    """Read and remove the files that a launch left. Return its trace, and the text of all its keys files."""
    names: list[str] = []
    keys_texts = []
    tables = [np.empty((0, 3), np.uint64)]
    for keys_file in sorted(profiler.folder.glob("*.keys")):
        events_file = keys_file.with_suffix(".events")
        keys_text = keys_file.read_text(errors="surrogateescape")
        numbers = np.fromfile(events_file, np.uint64) if events_file.exists() else np.empty(0, np.uint64)
        # An event is a start, an end and a key. A process that was killed may have left half of one.
        events = numbers[: len(numbers) // 3 * 3].reshape(-1, 3)
        keys, key_indices = np.unique(events[:, 2], return_inverse=True)
        events[:, 2] = key_indices + len(names)
        symbols = demangled(profiler.shell, find_symbols(keys_text, keys.tolist()))
        names += map(short_name, symbols)
        keys_texts.append(keys_text)
        tables.append(events[events[:, 0] <= events[:, 1]])
        keys_file.unlink()
        events_file.unlink(missing_ok=True)
    start_ns, end_ns, name = np.concatenate(tables).T
    trace = Trace.of_intervals(names, name.astype(np.intp), start_ns / 1e9, end_ns / 1e9)
    return trace, "\n".join(keys_texts)


def short_name(symbol: str) -> str:
    """Return a name for a function or kernel that stays the same when its signature changes.

    `void mul_mat_q<(ggml_type)12, 64, false>(char const*, int)` becomes `mul_mat_q<Q4_K>`. Lambdas and the
    compiler's clones count as the function that they come from.
    """
    if symbol.startswith("["):
        return symbol
    declaration, parameters = _split_symbol(_OPERATOR.sub("operator", _NOISE.sub("", symbol)))
    name = declaration.strip().rpartition(" ")[2].lstrip("*&") or symbol
    telling = []
    for parameter in map(_short_parameter, parameters):
        if parameter and parameter not in telling:
            telling.append(parameter)
    if telling:
        name += f"<{', '.join(telling[:_MOST_PARAMETERS])}>"
    return _TILE_SIZES.sub("*", name)[:_LONGEST_NAME]


def _split_symbol(symbol: str) -> tuple[str, list[str]]:
    """Return a symbol's return type and name without any brackets, and its own template parameters."""
    declaration = ""
    parameters = [""]
    depth = 0
    for char in symbol:
        if depth == 0 and char in "(.":  # The arguments or a clone's suffix begin here.
            break
        if char in ">)":
            depth -= 1
        if depth == 1 and char == ",":
            parameters.append("")
        elif depth != 0:
            parameters[-1] += char
        elif char not in "<>":
            declaration += char
            if char != " ":  # The name goes on, so the parameters so far were a class's.
                parameters = [""]
        if char in "<(":
            depth += 1
    return declaration, parameters


def _short_parameter(parameter: str) -> str:
    """Return a template parameter that says what is computed, or an empty string for a size or a switch."""
    if tensor_type := re.fullmatch(r" ?\(ggml_type\)(\d+)", parameter):
        return _tensor_type_name(int(tensor_type[1]))
    if function := re.match(r" ?&\(?(.+)", parameter):
        return without_parameters(short_name(function[1]))
    plain_type = re.fullmatch(r" ?(?:__nv_|__)?([A-Za-z]\w*) ?", parameter)
    if plain_type and plain_type[1] not in ("true", "false"):
        return plain_type[1]
    return ""


def _tensor_type_name(number: int) -> str:
    from gguf import GGMLQuantizationType  # It is slow to import, and most runs profile nothing.

    try:
        return GGMLQuantizationType(number).name
    except ValueError:
        return f"type {number}"
