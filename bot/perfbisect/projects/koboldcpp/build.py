"""One library and its script, from a clean tree: the Makefile's dependencies cannot be trusted."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from perfbisect.errors import Broken
from perfbisect.lab.targets import Target
from perfbisect.projects.base import Site
from perfbisect.projects.koboldcpp.script import SCRIPT

# The make target, and the variable without which its recipe is empty.
LIBRARIES = {
    "cpu": ("koboldcpp_default", None),
    "metal": ("koboldcpp_default", "LLAMA_METAL"),
    "cuda": ("koboldcpp_cublas", "LLAMA_CUBLAS"),
    "hip": ("koboldcpp_hipblas", "LLAMA_HIPBLAS"),
    "vulkan": ("koboldcpp_vulkan", "LLAMA_VULKAN"),
}
# Not the web pages: a commit that changes only those gives the same build.
_ALSO_LOADED = ("*.metal", "ggml-common.h", "json_to_gbnf.py", "kcpp_adapters/*.json")
# Every version asks for -arch=native, which needs a GPU; not every version has a variable for another.
_NVCC = """#!/bin/sh
for word do
    shift
    [ "$word" = -arch=native ] || set -- "$@" "$word"
done
exec {compiler} "$@"
"""


def library_name(target: Target, makefile: str) -> str:
    name, _ = LIBRARIES[target.backend]
    # Before v1.44, HIP was built under CUDA's name.
    return "koboldcpp_cublas" if target.backend == "hip" and f"\n{name}:" not in makefile else name


def build_library(site: Site, target: Target, extra: Sequence[str], timeout: float) -> None:
    makefile = site.source / "Makefile"
    if not makefile.is_file() or not (site.source / SCRIPT).is_file():
        raise Broken(f"the tree has no Makefile or no {SCRIPT}")
    name = library_name(target, makefile.read_text(errors="replace"))
    variables = [f"{variable}={value}" for variable, value in _variables(site, target).items()]
    command = ["make", f"-j{site.jobs}", name, *variables, *extra]
    done = site.shell.run(command, site.source, timeout=timeout).checked("make")
    if not (site.source / f"{name}.so").is_file():
        raise Broken(f"make wrote no {name}.so", done.log)
    for pattern in (SCRIPT, f"{name}.so", *_ALSO_LOADED):
        for file in site.source.glob(pattern):
            if file.name != "ggml-common.h" or target.backend == "metal":
                kept = site.keep / file.relative_to(site.source)
                kept.parent.mkdir(exist_ok=True)
                shutil.copy(file, kept)


def _variables(site: Site, target: Target) -> dict[str, str]:
    """As make's arguments: the Makefile assigns some of them, so the environment would lose."""
    env = {**os.environ, **site.shell.env}
    ccache = f"{shlex.quote(site.ccache)} " if site.ccache else ""
    variables = {"CC": ccache + env.get("CC", "cc"), "CXX": ccache + env.get("CXX", "c++")}
    if switch := LIBRARIES[target.backend][1]:
        variables[switch] = "1"
    architectures = re.findall(r"[\w:+-]+", target.arch or "")
    if target.backend == "cuda":
        variables |= _cuda_variables(site, env, ccache, architectures)
    if target.backend == "hip":
        rocm = Path(env.get("ROCM_PATH", "/opt/rocm"))
        for variable, clang in (("HCC", "clang"), ("HCXX", "clang++")):
            compiler = rocm / "llvm/bin" / clang
            variables[variable] = ccache + (shlex.quote(str(compiler)) if compiler.exists() else "hipcc")
        if architectures:
            variables["GPU_TARGETS"] = " ".join(architectures)
    return variables


def _cuda_variables(
    site: Site, env: Mapping[str, str], ccache: str, architectures: Sequence[str]
) -> dict[str, str]:
    nvcc = shutil.which(env.get("CUDACXX", "nvcc"), path=env.get("PATH")) or "nvcc"
    # nvcc knows its toolkit even when it is reached through a link or a script.
    plan = site.shell.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], site.scratch, timeout=60)
    top = re.search(r"^#\$ TOP=(.+)", plan.stderr, re.MULTILINE)
    toolkit = Path(top[1]).resolve() if top else Path("/usr/local/cuda")
    # The driver's library is needed to link, and is often only among the toolkit's stubs.
    stubs = [str(folder) for folder in sorted(toolkit.glob("targets/*/lib/stubs"))]
    variables = {
        "CUDA_PATH": str(toolkit),
        "LIBRARY_PATH": os.pathsep.join(filter(None, [env.get("LIBRARY_PATH"), *stubs])),
        "LD_RUN_PATH": os.pathsep.join(str(folder) for folder in sorted(toolkit.glob("targets/*/lib"))),
        "NVCC": ccache + shlex.quote(nvcc),
    }
    if architectures:
        numbers = [re.sub(r"^sm_|-real$|-virtual$", "", name) for name in architectures]
        codes = "".join(f" -gencode=arch=compute_{number},code=sm_{number}" for number in numbers)
        wrapper = site.scratch / "nvcc"
        wrapper.write_text(_NVCC.format(compiler=variables["NVCC"] + codes))
        variables["NVCC"] = f"sh {shlex.quote(str(wrapper))}"
    return variables
