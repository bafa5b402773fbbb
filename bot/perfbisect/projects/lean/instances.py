"""Edits to CUDA source, so that only the wanted instances of its templates are compiled. No line moves."""

import re
from collections import Counter
from collections.abc import Set
from pathlib import PurePosixPath

from perfbisect.builds.source import MARK
from perfbisect.digest import digest

# Their host code, a launcher for each type and shape, costs more than all else in them.
MANY_LAUNCHERS = ("binbcast.cu", "mmvf.cu", "mmvq.cu")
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


def edited(path: str, text: str, wanted: Set[str]) -> str:
    """Only a .cu file names the wanted instances, so that a new one recompiles no other file."""
    text = _KERNEL.sub(_gated, text)
    name = PurePosixPath(path).name
    if not name.endswith(".cu"):
        return text
    own = {part.removeprefix(f"{name}:") for part in wanted if part.startswith(f"{name}:")}
    if name in MANY_LAUNCHERS:
        text = _without_launchers(text, own)
    unwanted = " && ".join(f"perfbisect_own != {each}ull" for each in sorted(own) if each.isdecimal())
    prelude = _PRELUDE.replace("@MARK@", MARK).replace("@FILE@", name)
    return prelude.replace("@UNWANTED@", unwanted or "true") + text


def _gated(kernel: re.Match[str]) -> str:
    head = kernel.start("body") - kernel.start()
    return f"{kernel[0][:head]} PERFBISECT_IF_WANTED {{{kernel[0][head:]}}}"


def _without_launchers(text: str, wanted: Set[str]) -> str:
    """Only calls from plain functions, since each level of templates would take another build to find."""
    names = "|".join(_LAUNCHER.findall(text))
    call = re.compile(rf"^( +(?:case [\w ]+: +)?)((?:{names})\b(?:<[^;()\n]*>)?)(?=\s*\()", re.MULTILINE)
    seen = Counter[str]()

    def placeholder(found: re.Match[str]) -> str:
        seen[found[2]] += 1
        instance = f"call-{digest(found[2], seen[found[2]])[:8]}"
        return found[0] if instance in wanted else f'{found[1]}PERFBISECT_LAUNCHER("{instance}")'

    return "".join(
        call.sub(placeholder, function)
        if names and not re.search(r"^template\b|__device__|__global__", function, re.MULTILINE)
        else function
        for function in _FUNCTION_END.split(text)
    )
