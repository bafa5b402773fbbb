"""Lean builds of ggml's projects: only the code that a workload runs, or more where it is not understood.

A small library defines the symbols of the files that are left out. Each of these placeholders prints its
part's name when a launch reaches it, and the next build then has that part.

C++ and CUDA are read here without compiling them. A wrong answer only costs time, since a placeholder always
reports itself, and a symbol without one fails to link.
"""

import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from perfbisect.builds.source import MARK, BuildContext
from perfbisect.errors import Broken, FailureKind
from perfbisect.machine.toolchain import TOOLS
from perfbisect.options import BuildOptions
from perfbisect.projects.lean_host import Definitions
from perfbisect.projects.lean_kernels import KernelFiles
from perfbisect.system import host
from perfbisect.workloads.workload import RESOURCE_METRICS, Workload

Edit = Callable[[str, Set[str]], str]  # It is given a file's text and the parts that are wanted.

_LIBRARY = "libperfbisect-placeholders.so"
LINKER_FLAGS = f"-Wl,--push-state,--no-as-needed,{_LIBRARY},--pop-state"

_COMPILE_ERROR = re.compile(r"(:\d+|\(\d+\)): (fatal |catastrophic )?error")
_BUILD_FILES = ("CMakeLists.txt", ".cmake", "Makefile")  # by how their names end
_NAMED_STEM = re.compile(r"(?<![\w.-])[\w.-]+(?=\.(?:c|cpp|cu|o)\b)")
_IMPLEMENTED_HEADER = re.compile(r'^#define \w+_IMPLEMENTATION\s+#include "(.+?)"', re.MULTILINE)
# These are the C library's, such as read, and the C++ library's. A file may have a namesake in a namespace.
_STANDARD_SYMBOL = re.compile(r"[^_]*$|_Z(T[VIST])?N?K?S[tabsiod]")
_TOOL_SECONDS = 600
_VTABLE_ENTRIES = 64
# Its type information is an object with the same entries, so that a dynamic_cast reports it too.
_VTABLE = """static void {symbol}_entry(void) {{ {body} }}
extern void *{symbol}[];
static const void *{symbol}_type[] = {{{symbol} + 2, "placeholder"}};
void *{symbol}[] = {{0, {symbol}_type, {entries}}};"""
# What a kernel prints passes through stdout's buffer, which is lost when a server is killed.
_LIBRARY_START = f"""#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) static void unbuffer(void) {{ setvbuf(stdout, 0, _IOLBF, 0); }}
static int lacks(const char *parts) {{ fprintf(stderr, "{MARK} <%s>\\n", parts); return 1; }}
void perfbisect_cannot_go_on(const char *parts) {{ lacks(parts); _exit(1); }}
int perfbisect_is_timing;
"""


def wants_lean_builds(workload: Workload, options: BuildOptions, backends: Collection[str]) -> bool:
    """Return whether builds are lean: by default on these backends, and on HIP if the target asks for it."""
    if options.full_builds or workload.options.metric in RESOURCE_METRICS:
        return False  # leaving code out may change load time and memory
    if host.IS_MACOS or host.IS_WINDOWS:
        return False  # placeholders need an ELF linker
    asked = workload.target.table.lean
    if workload.target.backend in backends:
        return asked is not False
    return workload.target.backend == "hip" and bool(asked)


class LeanBuild:
    """Edits a checkout, and has the caller build it. The caller links with `LINKER_FLAGS`."""

    def __init__(
        self,
        context: BuildContext,
        folder: Path,
        host_files: Collection[str],
        backend: str,
        edits: Mapping[str, Edit] | None = None,
    ) -> None:
        """`folder` is where the caller compiles and links. `host_files` may be left out.

        `edits` cut down further files, by their paths. They may call `perfbisect_cannot_go_on`.
        """
        self._context = context
        self._folder = folder
        source = context.source
        self._kernels = KernelFiles.of(source) if backend in ("cuda", "hip") else KernelFiles({})
        names = _files_in(source)
        cuda_files = [path for path in names if backend == "cuda" and path.endswith((".cu", ".cuh"))]
        self._kernel_edits: Mapping[str, Edit] = {
            path: partial(self._kernels.cut_down, path) for path in cuda_files
        }
        self.edits: Mapping[str, Edit] = {**(edits or {}), **self._kernel_edits}  # those that are still made
        self._host_files = set(host_files) - self._kernels.functions.keys()
        paths = {*host_files, *self._kernels.functions, *self.edits}
        self._originals = {path: _read(source / path) for path in paths}
        self._definitions = Definitions({path: self._with_implementations(path) for path in host_files})
        self._listed_stems = _stems_in_build_files(source, names)
        self._written: dict[str, str | None] = dict(self._originals)  # None for a file that is deleted
        self.left_out: set[str] = set()

    def run(self, configure: Callable[[], None], compile_and_link: Callable[[], None]) -> bool:
        """Make the build. Return False if the checkout has to be built whole; it is then as it was."""
        parts = self._context.parts
        if parts and not parts.edits_files:
            self.edits = {}
        while parts and (self.edits or self._host_files or self._kernels.functions):
            self._edit(parts.compiled)
            self._write_placeholders({}, {})
            try:
                configure()
                lacking = self._link(compile_and_link)
            except Broken as failure:
                if failure.kind is FailureKind.TIME_LIMIT:
                    raise
                if self.edits:
                    # An edit may be what does not build. Those of kernels save the most, and so go last.
                    self.edits = self._kernel_edits if self.edits != self._kernel_edits else {}
                    continue
                if _is_link_failure(failure):
                    break
                raise
            if not lacking:
                shutil.copy(self._folder / _LIBRARY, self._context.keep)
                replace(parts, edits_files=bool(self.edits)).write(self._context.keep)
                return True
            parts = replace(parts, compiled=parts.compiled | lacking)
        self.left_out = set()
        self._write_all(self._originals)
        (self._folder / _LIBRARY).unlink(missing_ok=True)
        return False

    def _with_implementations(self, path: str) -> str:
        """Return a host file's source, and that of the single-header libraries which it implements."""
        texts = [self._originals[path]]
        for name in _IMPLEMENTED_HEADER.findall(texts[0]):
            texts += [_read(header) for header in self._context.source.rglob(PurePosixPath(name).name)]
        return "\n".join(texts)

    def _link(self, compile_and_link: Callable[[], None]) -> set[str]:
        """Build with placeholders, or return the files that have to be compiled first for their variables."""
        is_linked = True
        try:
            compile_and_link()
        except Broken as failure:
            if not _is_link_failure(failure):
                raise
            is_linked = False
        kernel_parts = {}
        host_parts = {}
        lacking: set[str] = set()
        for symbol, name in self._undefined_symbols().items():
            if _STANDARD_SYMBOL.match(symbol):
                continue
            lacking |= self._definitions.of_data(name) & self.left_out
            if files := self._definitions.of_code(name) & self.left_out:
                host_parts[symbol] = files
            elif parts := self._kernels.parts_for(name):
                kernel_parts[symbol] = parts
        if not lacking:
            self._write_placeholders(host_parts, kernel_parts)
            if not is_linked:
                compile_and_link()
        return lacking

    def _edit(self, wanted: Set[str]) -> None:
        """Make the checkout hold only these parts."""
        self.left_out = (self._host_files - wanted) | self._kernels.left_out(wanted)
        self._write_all({path: self._wanted_text(path, wanted) for path in self._originals})

    def _wanted_text(self, path: str, wanted: Set[str]) -> str | None:
        text = self._originals[path]
        if path in self.left_out:
            # Even an empty file takes time, and nvcc seconds, so one that only a glob finds is deleted.
            may_delete = self.edits or path.endswith(".cu")
            return None if may_delete and PurePosixPath(path).stem not in self._listed_stems else ""
        if path in self.edits:
            # An edit puts lines first, and a byte order mark is allowed nowhere else.
            return self.edits[path](text.removeprefix("\ufeff"), wanted)
        return text

    def _write_all(self, texts: Mapping[str, str | None]) -> None:
        for path, text in texts.items():
            if text != self._written[path]:
                self._write(path, text)
                self._written[path] = text

    def _write(self, path: str, text: str | None) -> None:
        file = self._context.source / path
        file.unlink(missing_ok=True)
        if text is None:
            return
        # The copy keeps its time, so that adding a part recompiles only the files that change.
        copy = self._context.scratch / "edited" / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists() or _read(copy) != text:
            copy.write_bytes(text.encode(errors="surrogateescape"))
        shutil.copy2(copy, file)

    def _undefined_symbols(self) -> dict[str, str]:
        """Return the symbols that the objects use and none of them defines, each with its demangled name."""
        objects = [str(path.relative_to(self._folder)) for path in self._folder.rglob("*.o")]
        if not objects:
            return {}
        used = set()
        defined = set()
        for line in self._run_tool("nm", "--extern-only", "--portability", *objects).splitlines():
            if line.endswith(":") or " " not in line:
                continue
            symbol, kind = line.split()[:2]
            if kind == "U":
                used.add(symbol)
            else:
                defined.add(symbol)
        symbols = sorted(used - defined)
        if not symbols:
            return {}
        return dict(zip(symbols, self._run_tool("c++filt", *symbols).splitlines(), strict=True))

    def _write_placeholders(
        self, host_parts: Mapping[str, Set[str]], kernel_parts: Mapping[str, Set[str]]
    ) -> None:
        """Compile the library, with a placeholder for each symbol that names the parts which define it."""
        lines = [_LIBRARY_START]
        for symbol, parts in host_parts.items():
            body = f'perfbisect_cannot_go_on("{" ".join(sorted(parts))}");'
            if symbol.startswith("_ZTV"):
                entries = f"{symbol}_entry, " * _VTABLE_ENTRIES
                lines.append(_VTABLE.format(symbol=symbol, body=body, entries=entries))
            else:
                lines.append(f"void {symbol}(void) {{ {body} }}")
        for symbol, parts in kernel_parts.items():
            # A kernel's function returns nothing, so the launch can go on and name more of them.
            body = f'static int said; if (!said) said = lacks("{" ".join(sorted(parts))}");'
            lines.append(f"void {symbol}(void) {{ {body} }}")
        code = self._context.scratch / "placeholders.c"
        code.write_text("\n".join(lines))
        compiler = TOOLS["cc"].command(self._context.shell).split()
        self._run_tool(*compiler, "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}", "-o", _LIBRARY, str(code))

    def _run_tool(self, *command: str) -> str:
        finished = self._context.shell.run(command, self._folder, timeout=_TOOL_SECONDS)
        return finished.checked(command[0]).stdout


def _is_link_failure(failure: Broken) -> bool:
    return failure.kind is not FailureKind.TIME_LIMIT and not _COMPILE_ERROR.search(failure.log)


def _files_in(source: Path) -> list[str]:
    """Return the paths of a checkout's files, within it."""
    paths = []
    for folder, _, names in os.walk(source):
        start = f"{folder}/".removeprefix(f"{source}/")
        paths += [start + name for name in names]
    return paths


def _stems_in_build_files(source: Path, paths: Collection[str]) -> set[str]:
    """Return the stems of the source files and objects that the build's own files name."""
    stems: set[str] = set()
    for path in paths:
        if path.endswith(_BUILD_FILES):
            stems.update(_NAMED_STEM.findall(_read(source / path)))
    return stems


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")
