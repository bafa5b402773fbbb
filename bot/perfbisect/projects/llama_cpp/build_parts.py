"""Which of llama.cpp's host files a lean build does without. A wrong guess costs it one more pass."""

import re
from collections.abc import Collection
from functools import partial

from perfbisect.builds.source import BuildContext
from perfbisect.models.header import Header
from perfbisect.projects.lean import Edit
from perfbisect.projects.lean_kernels import likely_kernels
from perfbisect.projects.llama_cpp.build_edits import (
    architecture_part,
    guarded,
    shows_what_is_timed,
    with_only_architectures,
)
from perfbisect.projects.names import OPS

# A program may never run these files.
_OPTIONAL_FOR_ANY_TOOL = r"(src|tools/mtmd)/models/.*|src/llama-(quant|model-saver)"
_OPTIONAL_FOR_TOOL = {
    "bench": r"common/(?!common\.|log\.|build-info\.).*|vendor/.*|src/llama-(chat|grammar|sampler|sampling)",
    "perplexity": r"common/(chat|json|regex|jinja/|ngram|console).*|vendor/.*|src/llama-grammar",
    # It is linked with all of llama.cpp, and calls only ggml.
    OPS: r"(common|vendor|src)/.*|llama|unicode(-data)?",
}
# Only several GPUs run this file. Its functions return values, so no kernel's placeholder can stand for them.
_FOR_SEVERAL_GPUS = "ggml/src/ggml-cuda/allreduce.cu"
# Beside a GPU these run only for layers that stay on the CPU, and then most of them do.
_CPU_LAYERS = r"ggml/src/ggml-cpu/(amx/mmq|llamafile/sgemm|arch/\w+/repack|(un|bin)ary-ops)"

# llama-bench runs these only to read its arguments, load the model and print. A server times much of that.
_UNTIMED_IN_BENCH = (
    r"(examples|tools)/llama-bench/llama-bench|common/(common|log)|(src/)?unicode|src/llama-model-loader"
    r"|ggml/src/gguf"
)
_WITH_ALL_ARCHITECTURES = r"src/llama-model"


def optional_files(context: BuildContext, files: Collection[str], tool: str, backend: str) -> list[str]:
    """Return those of a tree's `files` that are compiled only if they turn out to run."""
    optional = _matching(files, f"{_OPTIONAL_FOR_ANY_TOOL}|{_OPTIONAL_FOR_TOOL.get(tool, '')}")
    if backend == "cuda" and _FOR_SEVERAL_GPUS in files:
        optional.append(_FOR_SEVERAL_GPUS)
    cpu_layers = _matching(files, _CPU_LAYERS)
    is_one_needed = context.parts and not context.parts.compiled.isdisjoint(cpu_layers)
    if backend == "cpu" or tool == OPS or is_one_needed:
        return optional
    return optional + cpu_layers


def untimed_files(context: BuildContext, files: Collection[str], tool: str) -> set[str]:
    """Return those of a tree's `files` that are optimised only if they turn out to be timed."""
    paths = _matching(files, _UNTIMED_IN_BENCH) if tool == "bench" else []
    texts = ((context.source / path).read_text(errors="replace") for path in paths)
    return set(paths) if shows_what_is_timed(texts) else set()


def host_edits(files: Collection[str], untimed: Collection[str]) -> dict[str, Edit]:
    """Return the edit of each host file that has one."""
    edits: dict[str, Edit] = {path: partial(guarded, path) for path in untimed}
    return edits | dict.fromkeys(_matching(files, _WITH_ALL_ARCHITECTURES), with_only_architectures)


def likely_parts(header: Header) -> set[str]:
    """Return the parts that a model with this header will probably need."""
    parts = {architecture_part(header.architecture), *likely_kernels(header)}
    for name in (header.architecture, header.architecture.replace("_", "-")):
        parts |= {f"src/models/{name}.cpp", f"src/models/{name}-iswa.cpp"}
    if header.text("tokenizer.ggml.model") == "gpt2":
        # Each launch passes such a vocabulary through this file, which is slow unless it is optimised.
        parts |= {"src/unicode.cpp", "unicode.cpp"}
    return parts


def _matching(files: Collection[str], stems: str) -> list[str]:
    pattern = re.compile(rf"({stems})\.cpp")
    return [path for path in files if pattern.fullmatch(path)]
