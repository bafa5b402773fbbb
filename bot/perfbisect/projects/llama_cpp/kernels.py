"""Which file of ggml-cuda/template-instances defines which function, read without compiling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

CUDA_FOLDER = "ggml/src/ggml-cuda"
INSTANCES = f"{CUDA_FOLDER}/template-instances"

_Case = tuple[str, tuple[str, ...]]  # a function template, and the last of its arguments


@dataclass(frozen=True)
class Kernels:
    cases: Mapping[str, list[_Case]]  # by file name; only files that hold nothing but known instantiations

    @classmethod
    def of(cls, source: Path) -> "Kernels":
        if not (source / INSTANCES).is_dir():
            return cls({})
        headers = "\n".join(_code(path) for path in sorted((source / CUDA_FOLDER).glob("*.cuh")))
        macros: dict[str, str] = {}
        for name, body in re.findall(r"#define (DECL_\w+)\(.*?\)(.*)", headers.replace("\\\n", " ")):
            macros[name] = macros.get(name, "") + body
        types = dict(re.findall(r"(GGML_TYPE_\w+)\s*=\s*(\d+)", _code(source / "ggml/include/ggml.h")))
        files = {path.name: _cases(_code(path), macros, types) for path in (source / INSTANCES).glob("*.cu")}
        return cls({name: cases for name, cases in files.items() if cases})

    def files_for(self, demangled: str) -> set[str]:
        match = re.match(r"void (\w+)<(.*?)>\(", demangled)
        if not match:
            return set()
        arguments = tuple(re.sub(r"^\(\w+\)|^__", "", each.strip()) for each in match[2].split(","))
        return {
            name
            for name, cases in self.cases.items()
            if any(function == match[1] and arguments[-len(last) :] == last for function, last in cases)
        }


def _code(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text(errors="replace")) if path.is_file() else ""


def _cases(code: str, macros: Mapping[str, str], types: Mapping[str, str]) -> list[_Case]:
    cases = []
    for line in filter(None, map(str.strip, code.splitlines())):
        if line.startswith("#include"):
            continue
        call = re.fullmatch(r"(DECL_\w+)\((.*)\);?", line)
        function = call and _function(call[1], macros)
        if not call or not function:
            return []
        cases.append((function, tuple(types.get(each.strip(), each.strip()) for each in call[2].split(","))))
    return cases


def _function(macro: str, macros: Mapping[str, str]) -> str | None:
    body = macros.get(macro, "")
    if helper := re.search(r"DECL_\w+", body):
        body = macros.get(helper[0], "")
    match = re.search(r"template\s+void\s+(\w+)", body)
    return match[1] if match else None
