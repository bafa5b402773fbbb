"""The CUDA files of a lean build: those that are left out, and the kernels that the others are cut down to.

Each pass that finds a part costs a build, so a part is only as fine as its cost calls for:

- `norm.cu:whole` is a cheap file with all its kernels.
- `FILE:case-...` is one of a file's explicit instances, or one call of a launcher, with all its kernels.
- `mmq-instance-q4_0.cu` and `mmvq.cu:call-...` are a costly file and a call in one, with no kernel yet.
- `FILE:NUMBER` is one kernel of a costly file.
"""

import re
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from perfbisect.builds.source import CALL, MARK
from perfbisect.models.header import Header
from perfbisect.models.tensor_types import TYPES

# Their host code, a launcher for each type and shape, costs more than all else in them.
_FILES_WITH_MANY_LAUNCHERS = ("binbcast.cu", "mmvf.cu", "mmvq.cu")
# Matrix products and attention have a kernel for each type and shape. The rest cost little but their headers.
_COSTLY = re.compile(r"mm|attn")
_WHOLE = "whole"
_CASE = "case-"


def likely_kernels(header: Header) -> set[str]:
    """Return the costly parts that a model's weights call for, so that the first pass names their kernels."""
    parts = set()
    for tensor in header.tensors:
        if tensor.type in TYPES:
            name = TYPES[tensor.type].name
            parts.add(f"mmvq.cu:{CALL}GGML_TYPE_{name}")
            if tensor.name.startswith("blk."):  # Only the layers multiply a whole prompt.
                parts.add(f"mmq-instance-{name.lower()}.cu")
    return parts


# Files of ggml-cuda are left out whole if a function that does nothing can stand for all that they offer.

_GGML_HEADERS = {"ggml/src/ggml-cuda": "ggml/include/ggml.h", "ggml-cuda": "ggml.h"}  # by each era's folder
_INSTANCES_FOLDER = "template-instances"
_OFFERED_FUNCTION = re.compile(
    r"^(?!static|template|constexpr|inline|.*__(?:global|device)__)(\w[\w:<>*& ]*?)[ *&]+(\w+) *\([^;{]*\{",
    re.MULTILINE,
)
_DECLARED_CASE = re.compile(r"^ *(DECL_\w+)\((.*)\);? *$", re.MULTILINE)


class _Function(NamedTuple):
    name: str
    last_arguments: tuple[str, ...] = ("",)  # of its template; the default stands for a plain function
    case: str = ""  # the name of the line that makes it, if that is an explicit instance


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

    def left_out(self, wanted: Set[str]) -> set[str]:
        """Return the files of which no part is wanted."""
        names = {part.partition(":")[0] for part in wanted}
        return {path for path in self.functions if PurePosixPath(path).name not in names}

    def parts_for(self, demangled: str) -> set[str]:
        """Return the parts that define this function."""
        match = re.match(r"void (\w+)<(.*?)>\(|(\w+)\(", demangled)
        if not match:
            return set()
        called = match[1] or match[3]
        listed = (match[2] or "").split(",")
        arguments = tuple(re.sub(r"^\(\w+\)|^__", "", argument.strip()) for argument in listed)
        parts = set()
        for path, functions in self.functions.items():
            for function in functions:
                last = function.last_arguments
                if function.name == called and arguments[-len(last) :] == last:
                    parts.add(self._part_of(path, function))
        return parts

    def cut_down(self, path: str, text: str, wanted: Set[str]) -> str:
        """Return CUDA source in which what is not among the `wanted` parts only reports itself.

        No line moves. Only a .cu file names its wanted kernels, so that a new one recompiles no other file.
        """
        text = _KERNEL.sub(_with_body_if_wanted, text)
        name = PurePosixPath(path).name
        if not name.endswith(".cu"):
            return text
        own = {part.removeprefix(f"{name}:") for part in wanted if part.startswith(f"{name}:")}
        has_all_kernels = self._is_cheap(path)
        if self._goes_by_case(path):
            text = _DECLARED_CASE.sub(lambda line: line[0] if _case_name(line[2]) in own else "", text)
            has_all_kernels = True
        if name in _FILES_WITH_MANY_LAUNCHERS:
            has_all_kernels = not _COSTLY.search(name)
            text = _with_only_launchers(text, own, _CASE if has_all_kernels else CALL)
        tests = [f"perfbisect_own != {each}ull" for each in sorted(own) if each.isdecimal()]
        unwanted = "false" if has_all_kernels else " && ".join(tests) or "true"
        return _PRELUDE.replace("@MARK@", MARK).replace("@FILE@", name).replace("@UNWANTED@", unwanted) + text

    def _part_of(self, path: str, function: _Function) -> str:
        name = PurePosixPath(path).name
        if self._goes_by_case(path):
            return f"{name}:{function.case}"
        return f"{name}:{_WHOLE}" if self._is_cheap(path) else name

    def _is_cheap(self, path: str) -> bool:
        return path in self.functions and not _COSTLY.search(PurePosixPath(path).name)

    def _goes_by_case(self, path: str) -> bool:
        """Return whether the file lists several explicit instances, each of which then has few kernels."""
        return sum(bool(function.case) for function in self.functions.get(path, ())) > 1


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
        call = _DECLARED_CASE.fullmatch(line)
        name = _instantiated_by(call[1], macros) if call else None
        if not call or not name:
            return []
        arguments = [argument.strip() for argument in call[2].split(",")]
        values = tuple(types.get(argument, argument) for argument in arguments)
        functions.append(_Function(name, values, _case_name(call[2])))
    return functions


def _case_name(arguments: str) -> str:
    return _CASE + _words_of(arguments)


def _words_of(code: str) -> str:
    return "-".join(re.findall(r"\w+", code))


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
# Such a kernel may work out addresses for cuBLAS, which would then crash before any placeholder is heard of.
_POINTER_TO_POINTERS = re.compile(r"\* ?\*")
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


def _with_body_if_wanted(kernel: re.Match[str]) -> str:
    body_start = kernel.start("body") - kernel.start()
    if _POINTER_TO_POINTERS.search(kernel[0][:body_start]):
        return kernel[0]
    return f"{kernel[0][:body_start]} PERFBISECT_IF_WANTED {{{kernel[0][body_start:]}}}"


def _with_only_launchers(text: str, wanted: Set[str], prefix: str) -> str:
    """Replace the calls of launchers that are not wanted by placeholders, whose names start with `prefix`."""
    names = "|".join(_LAUNCHER.findall(text))
    if not names:
        return text
    call = re.compile(rf"^( +(?:case [\w ]+: +)?)((?:{names})\b(?:<[^;()\n]*>)?)(?=\s*\()", re.MULTILINE)
    seen = Counter[str]()

    def call_or_placeholder(found: re.Match[str]) -> str:
        # A call goes by its template's arguments, which outlast the launcher's name and can be guessed.
        launcher, _, arguments = found[2].partition("<")
        instance = prefix + _words_of(arguments or launcher)
        seen[instance] += 1
        if seen[instance] > 1:
            instance += f".{seen[instance]}"
        return found[0] if instance in wanted else f'{found[1]}PERFBISECT_LAUNCHER("{instance}")'

    functions = []
    for function in _FUNCTION_END.split(text):
        # Only plain functions are edited, since each level of templates would take another build to find.
        is_plain = not re.search(r"^template\b|__device__|__global__", function, re.MULTILINE)
        functions.append(call.sub(call_or_placeholder, function) if is_plain else function)
    return "".join(functions)
