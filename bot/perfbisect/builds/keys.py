"""What sets builds apart. Each key comes with a twin that also names the clone.

Runs and failed builds go by the twins. So did all builds of journal 1, which are renamed when first needed.
"""

import os
import re

from perfbisect.builds.source import BuildSource
from perfbisect.builds.surroundings import Surroundings
from perfbisect.digest import digest
from perfbisect.journal.journal import Journal
from perfbisect.machine.targets import Target
from perfbisect.system import host

_FLAGS = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "HIPFLAGS", "LDFLAGS", "SOURCE_DATE_EPOCH")
# What compilers and CMake take from the environment as options.
_OPTIONS = re.compile(
    r"(?!MAKEFLAGS|MFLAGS)(CGO_)?[A-Z]+FLAGS|(NVCC|HIPCC|CCC|CARGO_PROFILE|CARGO_BUILD)_(?!JOBS)\w+|CUDAARCHS"
    r"|CMAKE_(?!BUILD_PARALLEL_LEVEL|\w*PATH$)\w+|(AMD)?GPU_TARGETS|HIP_PLATFORM|TORCH_CUDA_ARCH_LIST|LDLIBS"
)
_KOBOLDCPP_OPTIONS = re.compile(
    r"LLAMA_(?!ARG_|LOG_|API_KEY|CACHE)\w+|GGML_(NO_|HIP_)\w+|KCPP_(DEBUG|SANITIZE)|NO_VULKAN_EXTENSIONS"
    r"|USE_LLGUIDANCE|CUDA_DOCKER_ARCH"
)
# And as the places of tools, headers and libraries.
_PLACES = re.compile(
    r"CC|CXX|CPP|FC|AR|AS|LD|HCC|HCXX|NVCC|CUDACXX|CUDAHOSTCXX|HIPCXX|RUSTC|RUSTUP_TOOLCHAIN|CPATH|SDKROOT"
    r"|(C_INCLUDE|CPLUS_INCLUDE|LIBRARY|LD_RUN|PKG_CONFIG|COMPILER|CUDA|HIP|HIP_CLANG|HIP_DEVICE_LIB|ROCM)_PATH"
    r"|CMAKE_\w*PATH|NCCL_ROOT"
    r"|CUDA_HOME|CUDAToolkit_ROOT|VULKAN_SDK|ONEAPI_ROOT|MKLROOT|GCC_EXEC_PREFIX|MACOSX_DEPLOYMENT_TARGET"
)
# Of a target's `env`, only these are known to reach no build.
_AT_RUN_TIME = re.compile(r"\w+_VISIBLE_DEVICES|(OMP|GOMP|KMP|MALLOC|RADV|LLAMA_ARG|GGML|NCCL)_(?!ROOT)\w+")


def settings_key(source: BuildSource, journal: Journal) -> str:
    """Names the builds that cost about the same, without asking any compiler."""
    project = source.kind
    if project == "custom":  # told apart by their first commit
        tip = source.repository.default_tip
        project = source.repository.git("rev-list", "--max-parents=0", "--first-parent", tip, "--")
    key = digest(project, source.settings(), *_leanness(source))
    journal.rename_key(_clone_settings_key(source), key)
    return key


def build_surroundings(source: BuildSource, journal: Journal) -> Surroundings:
    target = source.target
    if source.is_published:
        return Surroundings([], {}, target, journal)
    texts = [source.settings(), target.table.wrapper, _own_variables(target), compiler_options(target)]
    return Surroundings(texts, _exported(target, _PLACES), target, journal)


def build_keys(source: BuildSource, surroundings: Surroundings) -> tuple[str, str]:
    """Names the builds that differ only in their tree."""
    target, shell = source.target, source.target.shell
    if source.is_published:  # nothing on this machine has a part in making them
        return digest(source.kind, source.settings()), _clone_settings_key(source)
    tools = [source.toolchain(), [*map(shell.variable, _FLAGS)], shell.wrapper, host.cpu_name()]
    # Only where there are any, so that other builds keep the keys of earlier releases.
    variables = compiler_options(target)
    if source.kind != "custom":  # whose settings hold all of the target's
        variables |= _own_variables(target)
    if source.kind == "koboldcpp":  # make reads the environment as it reads its arguments
        variables |= _exported(target, _KOBOLDCPP_OPTIONS)
    tools += [*[variables] * bool(variables), *surroundings.key]
    key = digest(source.kind, source.settings(), *tools, *_leanness(source))
    return key, digest(_clone_settings_key(source), *tools)


def compiler_options(target: Target) -> dict[str, str]:
    return {name: value for name, value in _exported(target, _OPTIONS).items() if name not in _FLAGS}


def _leanness(source: BuildSource) -> list[str]:
    return ["lean"] * (source.lean and not source.settings_tell_lean)


def _exported(target: Target, names: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **target.env}.items() if names.fullmatch(name)}


def _own_variables(target: Target) -> dict[str, str]:
    env = target.table.env
    return {name: env[name] for name in env if not _AT_RUN_TIME.fullmatch(name) and name not in _FLAGS}


def _clone_settings_key(source: BuildSource) -> str:
    return digest(source.repository.key, source.kind, source.settings())
