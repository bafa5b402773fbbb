"""Lean builds of ggml's projects: only the code that a workload runs, or more where it is not understood.

A small library defines the symbols of the files that are left out. Each of these placeholders prints its
file's name when a launch reaches it, and the next build then has that file.

C++ and CUDA are read here without compiling them. A wrong answer only costs time, since a placeholder always
reports itself, and a symbol without one fails to link.
"""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from perfbisect.builds.source import MARK, BuildContext, Parts
from perfbisect.digest import digest
from perfbisect.errors import Broken, FailureKind
from perfbisect.machine.toolchain import TOOLS
from perfbisect.options import BuildOptions
from perfbisect.system import host
from perfbisect.workloads.workload import RESOURCE_METRICS, Workload

_LIBRARY = "libperfbisect-placeholders.so"
LINKER_FLAGS = f"-Wl,--push-state,--no-as-needed,{_LIBRARY},--pop-state"

_COMPILE_ERROR = re.compile(r"(:\d+|\(\d+\)): (fatal |catastrophic )?error")
_BUILD_FILES = ("CMakeLists.txt", "*.cmake", "Makefile")
# Their host code, a launcher for each type and shape, costs more than all else in them.
_FILES_WITH_MANY_LAUNCHERS = ("binbcast.cu", "mmvf.cu", "mmvq.cu")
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
static int lacks(const char *files) {{ fprintf(stderr, "{MARK} <%s>\\n", files); return 1; }}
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
        self, context: BuildContext, folder: Path, host_files: Collection[str], backend: str
    ) -> None:
        """`folder` is where the caller compiles and links. `host_files` may be left out."""
        self._context = context
        self._folder = folder
        source = context.source
        self._kernels = _KernelFiles.of(source) if backend in ("cuda", "hip") else _KernelFiles({})
        self._cuda_files = _cuda_files(source) if backend == "cuda" else set()
        self._optional = {*host_files, *self._kernels.functions}
        self._originals = {path: _read(source / path) for path in self._cuda_files | self._optional}
        self._definitions = _Definitions({path: self._originals[path] for path in host_files})
        self._listed_stems = _stems_in_build_files(source)
        self._written: dict[str, str | None] = dict(self._originals)  # None for a file that is deleted
        self.left_out: set[str] = set()

    def run(self, configure: Callable[[], None], compile_and_link: Callable[[], None]) -> bool:
        """Make the build. Return False if the checkout has to be built whole; it is then as it was."""
        parts = self._context.parts
        if parts and not self._cuda_files:
            parts = replace(parts, by_instance=False)
        while parts and (parts.by_instance or self._optional):
            self._edit(parts)
            self._write_placeholders({})
            configure()
            try:
                lacking = self._link(compile_and_link)
            except Broken as failure:
                if _is_link_failure(failure):
                    break
                if failure.kind is FailureKind.TIME_LIMIT or not parts.by_instance:
                    raise
                # The edits within files may be what does not compile.
                parts = replace(parts, by_instance=False)
                continue
            if not lacking:
                shutil.copy(self._folder / _LIBRARY, self._context.keep)
                parts.write(self._context.keep)
                return True
            parts = replace(parts, compiled=parts.compiled | lacking)
        self._edit(Parts(frozenset(self._optional)))
        (self._folder / _LIBRARY).unlink(missing_ok=True)
        return False

    def _link(self, compile_and_link: Callable[[], None]) -> set[str]:
        """Build with placeholders, or return the files that have to be compiled first for their variables."""
        is_linked = True
        try:
            compile_and_link()
        except Broken as failure:
            if not _is_link_failure(failure):
                raise
            is_linked = False
        defining_files = {}
        lacking: set[str] = set()
        for symbol, name in self._undefined_symbols().items():
            if "_" not in symbol:
                continue  # the C library's read or write, of which a file may have a namesake in a namespace
            lacking |= self._definitions.of_data(name) & self.left_out
            if files := (self._kernels.files_for(name) | self._definitions.of_code(name)) & self.left_out:
                defining_files[symbol] = files
        if not lacking:
            self._write_placeholders(defining_files)
            if not is_linked:
                compile_and_link()
        return lacking

    def _edit(self, parts: Parts) -> None:
        """Make the checkout hold only these parts."""
        self.left_out = self._optional - parts.compiled
        for path in self._originals:
            text = self._wanted_text(path, parts)
            if text != self._written[path]:
                self._write(path, text)
                self._written[path] = text

    def _wanted_text(self, path: str, parts: Parts) -> str | None:
        if path in self.left_out:
            # Even an empty file takes nvcc seconds, so one that only a glob finds is deleted.
            return None if path.endswith(".cu") and Path(path).stem not in self._listed_stems else ""
        if parts.by_instance and path in self._cuda_files:
            return _with_only_instances(path, self._originals[path], parts.compiled)
        return self._originals[path]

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

    def _write_placeholders(self, defining_files: Mapping[str, Collection[str]]) -> None:
        """Compile the library, with a placeholder for each symbol that names the files which define it."""
        lines = [_LIBRARY_START]
        for symbol, files in defining_files.items():
            report = f'lacks("{" ".join(sorted(files))}")'
            if all(file in self._kernels.functions for file in files):
                # A kernel's function returns nothing, so the launch can go on and name more of them.
                body = f"static int said; if (!said) said = {report};"
            else:
                body = f"{report}; _exit(1);"
            if symbol.startswith("_ZTV"):
                entries = f"{symbol}_entry, " * _VTABLE_ENTRIES
                lines.append(_VTABLE.format(symbol=symbol, body=body, entries=entries))
            else:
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


def _cuda_files(source: Path) -> set[str]:
    return {str(path.relative_to(source)) for path in source.rglob("*.cu*") if path.suffix in (".cu", ".cuh")}


def _stems_in_build_files(source: Path) -> set[str]:
    """Return the stems of the CUDA files and objects that the build's own files name."""
    stems: set[str] = set()
    for pattern in _BUILD_FILES:
        for path in source.rglob(pattern):
            stems.update(re.findall(r"[\w.-]+(?=\.(?:cu|o)\b)", _read(path)))
    return stems


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


# Host files are left out whole. What they define is read from the lines that are not indented.

_DEFINITION = re.compile(
    r"^(?!static |using |typedef |namespace |(?:struct|class|enum) [\w :]+[{;])(?=\w)[^;(){}=\n]*?"
    r"((?:\w+::)*(?:~?\w+|operator\W+?)) *(\(|=|;|\[|\{)",
    re.MULTILINE,
)
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>\n]*>|\[abi:\w+\]")
_CLASS_SYMBOL = re.compile(r"(vtable|VTT|typeinfo|typeinfo name) for (.*)")


class _Definitions:
    """Which host files define a symbol."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        """`texts` holds the source of each file, by its path."""
        self._functions: dict[str, set[str]] = defaultdict(set)
        self._variables: dict[str, set[str]] = defaultdict(set)
        self._classes: dict[str, set[str]] = defaultdict(set)
        for path, text in texts.items():
            namespaces = re.findall(r"^namespace ([\w:]+)", text, re.MULTILINE)
            unindented = "\n".join(re.findall(r"^\w.*", text, re.MULTILINE))
            for name, following in _DEFINITION.findall(_without_template_arguments(unindented)):
                definitions = self._functions if following == "(" else self._variables
                for full_name in [name, *(f"{namespace}::{name}" for namespace in namespaces)]:
                    definitions[full_name].add(path)
                    self._classes[full_name.rpartition("::")[0]].add(path)

    def of_code(self, demangled: str) -> set[str]:
        """Return the files that define this function or vtable."""
        if symbol := _CLASS_SYMBOL.fullmatch(_without_template_arguments(demangled)):
            return self._classes[symbol[2]] if symbol[1] == "vtable" else set()
        return self._functions[_bare_name(demangled)]

    def of_data(self, demangled: str) -> set[str]:
        """Return the files that define this variable. No placeholder could notice that it is read."""
        if symbol := _CLASS_SYMBOL.fullmatch(_without_template_arguments(demangled)):
            return set() if symbol[1] == "vtable" else self._classes[symbol[2]]
        return self._variables[_bare_name(demangled)]


def _without_template_arguments(text: str) -> str:
    while _TEMPLATE_ARGUMENTS.search(text):
        text = _TEMPLATE_ARGUMENTS.sub("", text)
    return text


def _bare_name(demangled: str) -> str:
    """Return a symbol's name without its return type and its arguments."""
    return _without_template_arguments(demangled).partition("(")[0].rpartition(" ")[2]


# Files of ggml-cuda are left out whole if a function that does nothing can stand for all that they offer.

_GGML_HEADERS = {"ggml/src/ggml-cuda": "ggml/include/ggml.h", "ggml-cuda": "ggml.h"}  # by each era's folder
_INSTANCES_FOLDER = "template-instances"
_OFFERED_FUNCTION = re.compile(
    r"^(?!static|template|constexpr|inline|.*__(?:global|device)__)(\w[\w:<>*& ]*?)[ *&]+(\w+) *\([^;{]*\{",
    re.MULTILINE,
)


class _Function(NamedTuple):
    name: str
    last_arguments: tuple[str, ...] = ("",)  # of its template; the default stands for a plain function


@dataclass(frozen=True)
class _KernelFiles:
    """The files of ggml-cuda that can be left out."""

    functions: Mapping[str, list[_Function]]  # those that each file defines, by its path

    @classmethod
    def of(cls, source: Path) -> Self:
        """Read a checkout."""
        top = next((name for name in _GGML_HEADERS if (source / name).is_dir()), None)
        if top is None:
            return cls({})
        folder = source / top
        code = {path.name: _code_of(path) for path in sorted(folder.glob("*.cu*"))}
        macros: dict[str, str] = {}
        for name, body in re.findall(r"#define (DECL_\w+)\(.*?\)(.*)", "\n".join(code.values())):
            macros[name] = macros.get(name, "") + body
        types = dict(re.findall(r"(GGML_TYPE_\w+)\s*=\s*(\d+)", _code_of(source / _GGML_HEADERS[top])))
        files = _operation_files(code)
        for path in (folder / _INSTANCES_FOLDER).glob("*.cu"):
            files[f"{_INSTANCES_FOLDER}/{path.name}"] = _instantiations(_code_of(path), macros, types)
        return cls({f"{top}/{name}": functions for name, functions in files.items() if functions})

    def files_for(self, demangled: str) -> set[str]:
        """Return the files that define this function."""
        match = re.match(r"void (\w+)<(.*?)>\(|(\w+)\(", demangled)
        if not match:
            return set()
        called = match[1] or match[3]
        listed = (match[2] or "").split(",")
        arguments = tuple(re.sub(r"^\(\w+\)|^__", "", argument.strip()) for argument in listed)
        return {
            path
            for path, functions in self.functions.items()
            if any(name == called and arguments[-len(last) :] == last for name, last in functions)
        }


def _code_of(path: Path) -> str:
    """Return a file without comments and continued lines, or nothing if it is missing."""
    text = path.read_text(errors="replace") if path.is_file() else ""
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL).replace("\\\n", " ")


def _operation_files(code: Mapping[str, str]) -> dict[str, list[_Function]]:
    """Return the files that no other includes, and whose functions all return nothing."""
    everything = "\n".join(code.values())
    files = {}
    for name, text in code.items():
        if not name.endswith(".cu") or name in _FILES_WITH_MANY_LAUNCHERS or f'{name}"' in everything:
            continue
        offered = _OFFERED_FUNCTION.findall(text)
        if all(return_type == "void" for return_type, _ in offered):
            files[name] = [_Function(function) for _, function in offered]
    return files


def _instantiations(code: str, macros: Mapping[str, str], types: Mapping[str, str]) -> list[_Function]:
    """Return the instances of templates that a file declares, or none if it holds anything else."""
    functions = []
    for line in map(str.strip, code.splitlines()):
        if not line or line.startswith("#include"):
            continue
        call = re.fullmatch(r"(DECL_\w+)\((.*)\);?", line)
        name = _instantiated_by(call[1], macros) if call else None
        if not call or not name:
            return []
        arguments = [argument.strip() for argument in call[2].split(",")]
        functions.append(_Function(name, tuple(types.get(argument, argument) for argument in arguments)))
    return functions


def _instantiated_by(macro: str, macros: Mapping[str, str]) -> str | None:
    body = macros.get(macro, "")
    if inner_macro := re.search(r"DECL_\w+", body):
        body = macros.get(inner_macro[0], "")
    match = re.search(r"template\s+void\s+(\w+)", body)
    return match[1] if match else None


# The other CUDA files are edited, so that only the wanted instances of their templates are compiled.

# A body ends where its indentation does. Counting braces fails on #if arms that each open one.
_KERNEL = re.compile(
    r"^( *)(?=[^\s/#])[^\n/]*\b__global__\b[^{;]*\{(?= *(?://.*)?$)(?s:(?P<body>.*?))^\1\}", re.MULTILINE
)
_LAUNCHER = re.compile(r"^template\s*<[^{};]*?>\s*(?:static\s+)?void\s+(\w+)\s*\(", re.MULTILINE)
_FUNCTION_END = re.compile(r"(?<=\n\})")
# An instance goes by its name and template arguments, so that it stays the same when its parameters change.
_PRELUDE = r"""#ifndef PERFBISECT_IF_WANTED
#include <stdio.h>
template <class... Arguments> static void perfbisect_drop(const Arguments &...) {}
#define PERFBISECT_LAUNCHER(name) \
    ([] { static int said = printf("@MARK@ <@FILE@:" name ">\n"); (void) said; }(), 0), perfbisect_drop
#if __cplusplus >= 201703L
static __host__ __device__ constexpr unsigned long long perfbisect_instance(const char *text) {
    unsigned long long hash = 0;
    for (; *text && *text != '('; text++) hash = hash * 1099511628211ull + *text;
    while (*text && !(text[0] == '[' && text[1] == 'w')) text++;
    for (; *text; text++) hash = hash * 1099511628211ull + *text;
    return hash;
}
static __device__ __attribute__((noinline, unused)) void perfbisect_kernel(unsigned long long instance) {
    static __device__ unsigned long long said[1021];
#ifdef __CUDA_ARCH__
    if (threadIdx.x | threadIdx.y | threadIdx.z | blockIdx.x | blockIdx.y | blockIdx.z) return;
#endif
    if (said[instance % 1021] != instance) printf("@MARK@ <@FILE@:%llu>\n", instance);
    said[instance % 1021] = instance;
}
#define PERFBISECT_IF_WANTED \
    constexpr auto perfbisect_own = perfbisect_instance(__PRETTY_FUNCTION__); \
    if constexpr (@UNWANTED@) { perfbisect_kernel(perfbisect_own); } else
#else
#define PERFBISECT_IF_WANTED
#endif
#endif
#line 1
"""


def _with_only_instances(path: str, text: str, wanted: Set[str]) -> str:
    """Return CUDA source in which the kernels that are not among the `wanted` parts only report themselves.

    No line moves. Only a .cu file names its wanted instances, so that a new one recompiles no other file.
    """
    text = _KERNEL.sub(_with_body_if_wanted, text)
    name = PurePosixPath(path).name
    if not name.endswith(".cu"):
        return text
    instances = {part.removeprefix(f"{name}:") for part in wanted if part.startswith(f"{name}:")}
    if name in _FILES_WITH_MANY_LAUNCHERS:
        text = _with_only_launchers(text, instances)
    unwanted = " && ".join(f"perfbisect_own != {each}ull" for each in sorted(instances) if each.isdecimal())
    prelude = _PRELUDE.replace("@MARK@", MARK).replace("@FILE@", name)
    return prelude.replace("@UNWANTED@", unwanted or "true") + text


def _with_body_if_wanted(kernel: re.Match[str]) -> str:
    body_start = kernel.start("body") - kernel.start()
    return f"{kernel[0][:body_start]} PERFBISECT_IF_WANTED {{{kernel[0][body_start:]}}}"


def _with_only_launchers(text: str, wanted: Set[str]) -> str:
    """Replace the calls of launchers that are not wanted by placeholders."""
    names = "|".join(_LAUNCHER.findall(text))
    if not names:
        return text
    call = re.compile(rf"^( +(?:case [\w ]+: +)?)((?:{names})\b(?:<[^;()\n]*>)?)(?=\s*\()", re.MULTILINE)
    seen = Counter[str]()

    def call_or_placeholder(found: re.Match[str]) -> str:
        seen[found[2]] += 1
        instance = f"call-{digest(found[2], seen[found[2]])[:8]}"
        return found[0] if instance in wanted else f'{found[1]}PERFBISECT_LAUNCHER("{instance}")'

    functions = []
    for function in _FUNCTION_END.split(text):
        # Only plain functions are edited, since each level of templates would take another build to find.
        is_plain = not re.search(r"^template\b|__device__|__global__", function, re.MULTILINE)
        functions.append(call.sub(call_or_placeholder, function) if is_plain else function)
    return "".join(functions)
