"""The edits that make llama.cpp's host files quicker to compile in a lean build. No line moves."""

import re
from collections.abc import Iterable, Set

_PLACEHOLDER = 'extern "C" __attribute__((noreturn)) void perfbisect_cannot_go_on(const char *parts);\n'

# Until each model got a file, these functions had a case for every architecture.
_FUNCTION_OF_ALL_ARCHITECTURES = re.compile(
    r"^\w[^\n;(]*(?:load_hparams|load_tensors|build_graph)\([^;{]*\{(?s:.*?)^\}", re.MULTILINE
)
_ARCHITECTURE_CASES = re.compile(r"(?:^ *case LLM_ARCH_\w+:\s*?(?://.*\s*?)?)+ *\{", re.MULTILINE)
_ARCHITECTURE = re.compile(r"case (LLM_ARCH_\w+)")


def architecture_part(architecture: str) -> str:
    """Return the part that holds the cases of a GGUF architecture, if its name follows the custom."""
    return "LLM_ARCH_" + architecture.upper().replace("-", "_")


def with_only_architectures(text: str, wanted: Set[str]) -> str:
    """Start the case of each other architecture with a placeholder, which makes the rest of it dead code."""

    def case_or_placeholder(cases: re.Match[str]) -> str:
        names = _ARCHITECTURE.findall(cases[0])
        if wanted.isdisjoint(names):
            return f'{cases[0]} perfbisect_cannot_go_on("{" ".join(names)}");'
        return cases[0]

    def edited(function: re.Match[str]) -> str:
        return _ARCHITECTURE_CASES.sub(case_or_placeholder, function[0])

    return f"{_PLACEHOLDER}#line 1\n{_FUNCTION_OF_ALL_ARCHITECTURES.sub(edited, text)}"


# A file that runs only outside the timed work compiles in half the time without optimisation. Each of
# its functions then acts as a placeholder while the clock runs, so that timed work can never be slowed by it.

UNOPTIMISED_FLAGS = (  # for GCC
    "-O0 -w -fno-lto"
    # Its copies of inline functions and templates stay its own, so no linker gives them to an optimised file.
    # The macro keeps the standard library's headers as they are for the other files.
    " -fno-weak -D__GXX_WEAK__=1"
    # The standard library's code needs no guard, since only the file's own code leads to it.
    " -finstrument-functions"
    " -finstrument-functions-exclude-file-list=/include/c++/,/bits/c++config.h,/bits/gthr"
    # llama-bench discards the log with an empty function.
    " -finstrument-functions-exclude-function-list=llama_null_log_callback"
)
_UNTIMED_PRELUDE = """extern "C" int perfbisect_is_timing;
#define PERFBISECT_HOOK __attribute__((unused, no_instrument_function))
struct perfbisect_timed {
    PERFBISECT_HOOK perfbisect_timed() { perfbisect_is_timing++; }
    PERFBISECT_HOOK ~perfbisect_timed() { perfbisect_is_timing--; }
};
#ifndef __OPTIMIZE__
PERFBISECT_HOOK static void perfbisect_enter(void *, void *) __asm__("__cyg_profile_func_enter");
PERFBISECT_HOOK static void perfbisect_exit(void *, void *) __asm__("__cyg_profile_func_exit");
__attribute__((used)) static void perfbisect_enter(void *, void *) {
    if (perfbisect_is_timing) perfbisect_cannot_go_on("@FILE@");
}
__attribute__((used)) static void perfbisect_exit(void *, void *) {}
#endif
#line 1
"""


# All that llama-bench times is within these functions.
_TIMED_STARTS = [
    re.compile(rf"^\w[\w :<>*&]*\b{name}\([^;{{}}]*\{{", re.MULTILINE) for name in ("test_prompt", "test_gen")
]


def shows_what_is_timed(texts: Iterable[str]) -> bool:
    """Return whether these files tell when the clock runs. If not, any file may be timed."""
    everything = "\n".join(texts)
    return all(start.search(everything) for start in _TIMED_STARTS)


def guarded(path: str, text: str, _wanted: Set[str]) -> str:
    """Return a file that notes when the clock runs, and reports itself then unless it is optimised."""
    for start in _TIMED_STARTS:
        text = start.sub(r"\g<0> perfbisect_timed perfbisect_clock;", text)
    return _PLACEHOLDER + _UNTIMED_PRELUDE.replace("@FILE@", path) + text
