"""What a lean build knows of C++ and CUDA source without compiling it, and how it edits that source.

A wrong answer only costs time: a placeholder always reports itself, and a symbol without one fails to link.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from perfbisect.builds.source import MARK
from perfbisect.digest import digest

# Their host code, a launcher for each type and shape, costs more than all else in them.
_FILES_WITH_MANY_LAUNCHERS = ("binbcast.cu", "mmvf.cu", "mmvq.cu")

# Host files are left out whole. What they define is read from the lines that are not indented.

_DEFINITION = re.compile(
    r"^(?!static |using |typedef |namespace |(?:struct|class|enum) [\w :]+[{;])(?=\w)[^;(){}=\n]*?"
    r"((?:\w+::)*(?:~?\w+|operator\W+?)) *(\(|=|;|\[|\{)",
    re.MULTILINE,
)
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>\n]*>|\[abi:\w+\]")
_CLASS_SYMBOL = re.compile(r"(vtable|VTT|typeinfo|typeinfo name) for (.*)")


class Definitions:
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
class KernelFiles:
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


def with_only_instances(path: str, text: str, wanted: Set[str]) -> str:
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
