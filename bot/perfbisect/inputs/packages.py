"""Reads the backend and the toolkit from the name of an archive, a container image or an executable."""

import re
from collections.abc import Iterable

from perfbisect.git.naming import Package, Spelling
from perfbisect.options import Backend

# The first that matches counts, so `vulkan_noavx2` is Vulkan.
_BACKENDS: tuple[tuple[str, Backend | None], ...] = (
    (r"cuda[\d.]*|cublas|cu\d+", "cuda"),
    (r"hip|hipblas|rocm[\d.]*", "hip"),
    (r"vulkan", "vulkan"),
    (r"sycl|intel", "sycl"),
    (r"clblast|kompute|opencl|openvino|musa|aclgraph", None),
    (r"mac(os)?-arm64", "metal"),
    (r"cpu|(no)?avx\d*|openblas|failsafe|default|llvm|msvc|(ubuntu|macos|android)-(x64|arm64|s390x)", "cpu"),
)


def package_of(name: str, variant: str, version: str | None = None, *, is_understood: bool = True) -> Package:
    """Return a package. `variant` is the part of its name that says what it is built for."""
    variant = variant.lower().replace("_", "-")
    backend = next((backend for words, backend in _BACKENDS if re.search(rf"\b({words})\b", variant)), None)
    toolkit = re.search(r"\bcu(?:da)?-?(1\d)", variant)
    return Package(name, backend, int(toolkit[1]) if toolkit else None, version, is_understood)


def packages_in(text: str, spellings: Iterable[Spelling]) -> list[Package]:
    return [package for spelling in spellings for package in spelling.packages_in(text)]


def backend_of_packages(text: str, spellings: Iterable[Spelling]) -> Backend | None:
    """Return the backend of the packages that the text names, or None if it names none or they disagree."""
    backends = {package.backend for package in packages_in(text, spellings)} - {None}
    # A package for Metal may hold a library with the CPU one's name.
    if "metal" in backends:
        backends.discard("cpu")
    return backends.pop() if len(backends) == 1 else None
