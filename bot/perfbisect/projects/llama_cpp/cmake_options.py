"""CMake options, named as each tree declares them. A name that a tree lacks is ignored without an error."""

import re
from collections.abc import Sequence

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.names import OPS
from perfbisect.system import host

# Newest first: old names linger as deprecated ones.
_BACKEND_OPTIONS = {
    "cuda": ("GGML_CUDA", "LLAMA_CUDA", "LLAMA_CUBLAS"),
    "hip": ("GGML_HIP", "GGML_HIPBLAS", "LLAMA_HIPBLAS"),
    "vulkan": ("GGML_VULKAN", "LLAMA_VULKAN"),
    "metal": ("GGML_METAL", "LLAMA_METAL"),
    "sycl": ("GGML_SYCL", "LLAMA_SYCL"),
}
_ALWAYS_OFF = (
    *("LLAMA_CCACHE", "GGML_CCACHE"),  # CMake's own launchers cover every era and language
    *("LLAMA_CURL", "LLAMA_OPENSSL", "LLAMA_BUILD_APP"),
    *("LLAMA_BUILD_WEBUI", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_WEBUI", "LLAMA_USE_PREBUILT_UI"),
)
_ONLY_FOR = {"LLAMA_BUILD_SERVER": "server", "LLAMA_BUILD_TESTS": OPS}
_DECLARATION = re.compile(
    r"^\s*(?:option\s*\(\s*(\w+)|set\s*\(\s*(\w+)\s[^)\n]*\bCACHE\b)", re.MULTILINE | re.IGNORECASE
)


def declared_options(repository: Repository, treeish: str) -> set[str]:
    texts = (repository.read(treeish, path) or "" for path in ("CMakeLists.txt", "ggml/CMakeLists.txt"))
    return {option or cached for text in texts for option, cached in _DECLARATION.findall(text)}


def consulted_options(repository: Repository, treeish: str) -> set[str]:
    """Every name that any of the tree's CMake files declares, tests or expands. Some are never declared."""
    paths = (path for path in repository.files(treeish) if path.endswith(("CMakeLists.txt", ".cmake")))
    text = re.sub(r"(?m)^\s*#.*", "", "\n".join(repository.read(treeish, path) or "" for path in paths))
    uses = re.findall(r"\b(?:else)?if\s*\([^)]*|\$\{\w+", text, re.IGNORECASE)
    declared = {option or cached for option, cached in _DECLARATION.findall(text)}
    return declared | set(re.findall(r"\w+", " ".join(uses)))


def _backend_option(declared: set[str], target: Target) -> dict[str, str]:
    if target.backend == "cpu":
        return {name: "OFF" for name in _BACKEND_OPTIONS["metal"] if name in declared}
    name = next((name for name in _BACKEND_OPTIONS[target.backend] if name in declared), None)
    if name is None:
        raise Broken(f"llama.cpp has no {target.backend} backend yet")
    return {name: "ON"}


def user_options(
    declared: set[str], consulted: set[str], given: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """`-DNAME=VALUE` words, by the names that this tree has for them. Also the names that it lacks."""
    options, lacked = {}, []
    for word in given:
        match = re.fullmatch(r"(?:-D)?(\w+)(?::\w+)?=(.*)", word)
        if not match:
            raise Broken(f"{word!r} is not a CMake option; write -DNAME=VALUE")
        name, value = match.groups()
        if stem := re.fullmatch(r"(?:GGML|LLAMA)_(\w+)", name):
            renamed = next((names for names in _BACKEND_OPTIONS.values() if name in names), ())
            spellings = renamed or (name, f"GGML_{stem[1]}", f"LLAMA_{stem[1]}")
            known = [each for names in (declared, consulted) for each in spellings if each in names]
            if not known:
                lacked.append(name)
                continue
            name = known[0]
        options[name] = value
    return options, lacked


def cmake_options(declared: set[str], target: Target, *, ccache: bool, tool: str) -> dict[str, str]:
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # A stored build must load the libraries beside it, not the ones last built in the scratch folder.
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": "$ORIGIN;@loader_path",
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
    }
    wanted = dict.fromkeys(_ALWAYS_OFF, "OFF")
    wanted |= {name: "ON" if tool == own else "OFF" for name, own in _ONLY_FOR.items()}
    if target.backend == "metal":
        wanted |= {"GGML_METAL_EMBED_LIBRARY": "ON", "LLAMA_METAL_EMBED_LIBRARY": "ON"}
    options |= {name: value for name, value in wanted.items() if name in declared}
    options |= _backend_option(declared, target)
    if ccache:
        options |= {
            f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("C", "CXX", "CUDA", "HIP")
        }
    if target.backend == "cuda":
        # The CUB in CUDA 13 needs C++17, which trees before b4265 do not ask for.
        options |= {"CMAKE_CUDA_ARCHITECTURES": target.arch or "native", "CMAKE_CUDA_STANDARD": "17"}
    if target.backend == "hip" and target.arch:
        options |= dict.fromkeys(("AMDGPU_TARGETS", "GPU_TARGETS", "CMAKE_HIP_ARCHITECTURES"), target.arch)
    if target.backend == "sycl":
        # On Windows, CMake passes Microsoft's options, which icpx does not take.
        for_c, for_cxx = ("cl", "icx") if host.IS_WINDOWS else ("icx", "icpx")
        options |= {"CMAKE_C_COMPILER": for_c, "CMAKE_CXX_COMPILER": for_cxx}
    return options


def hip_compilers(folder: str) -> dict[str, str]:
    """Return the options that choose ROCm's clang, which is in `folder`, for every language.

    Trees before b2917, and all trees on Windows, compile HIP as C++. CMake takes a full path as it is, and
    adds no `.exe` to it.
    """
    suffix = ".exe" if host.IS_WINDOWS else ""
    names = {"C": "clang", "CXX": "clang++", "HIP": "clang++"}
    return {f"CMAKE_{language}_COMPILER": f"{folder}/{name}{suffix}" for language, name in names.items()}
