"""The host files of llama.cpp that a program may never run. A wrong guess costs one more step of a build."""

import re
from collections.abc import Iterable

from perfbisect.projects.names import OPS

_FOR_ANY_PROGRAM = r"(src|tools/mtmd)/models/.*|src/llama-(quant|model-saver)"
_FOR_BENCH = r"common/(?!common\.|log\.|build-info\.).*|vendor/.*|src/llama-(chat|grammar|sampler|sampling)"
# It is linked with all of llama.cpp, and calls only ggml.
_FOR_OPS = r"(common|vendor|src)/.*|llama|unicode(-data)?"
_FOR_TOOL = {"bench": _FOR_BENCH, OPS: _FOR_OPS}


def optional_files(files: Iterable[str], tool: str) -> list[str]:
    pattern = re.compile(rf"({_FOR_ANY_PROGRAM}|{_FOR_TOOL.get(tool, '')})\.cpp")
    return [path for path in files if pattern.fullmatch(path)]


def model_files(architecture: str) -> set[str]:
    """Where the graph of a model of this GGUF architecture probably is."""
    names = {architecture, architecture.replace("_", "-")}
    return {f"src/models/{name}{ending}.cpp" for name in names for ending in ("", "-iswa")}
