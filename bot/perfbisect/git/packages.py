"""What the name of an archive, a container image or an executable says: its version and its backend."""

import re
from dataclasses import dataclass

from perfbisect.options import Backend

_ARCHIVE = re.compile(
    r"(?<![\w-])(?:cudart-)?llama-(?:(?:(?P<build>b\d{1,6})|(?:[\w.]+-){1,4}?(?P<hash>[0-9a-f]{7,40}))-)?"
    r"bin-(?P<variant>[\w.-]*\w)",
    re.I,
)
_IMAGE = re.compile(
    r"(?<![\w./-])(?P<image>[\w./-]*llama[.-]?cpp:|:)?(?:full|light|server)"
    r"(?P<variant>-(?:cuda[\d.]*\d|cuda|vulkan|rocm|intel|musa|openvino|s390x))?"
    # For a time the tags ended in a wrong number and the right hash: `server--b1-1c5eba6`.
    r"(?:-{1,2}(?:b\d{1,6}-)?(?P<hash>[0-9a-f]{7,40})|-(?P<build>b\d{1,6}))?"
    r"(?:-(?:amd64|arm64))?(?:@sha256:[0-9a-f]+)?(?![\w-])",
    re.I,
)
_KOBOLDCPP = re.compile(r"(?<![\w-])koboldcpp(?P<variant>[_-][\w.-]*\w)", re.I)
_CUDA_IMAGE = "cuda12"  # what the plain `-cuda` tags have held since before there was a choice
# The first that matches counts: `koboldcpp_vulkan_noavx2` is Vulkan.
_BACKENDS: tuple[tuple[str, Backend | None], ...] = (
    (r"cuda[\d.]*|cublas|cu\d+", "cuda"),
    (r"hip|hipblas|rocm[\d.]*", "hip"),
    (r"vulkan", "vulkan"),
    (r"sycl|intel", "sycl"),
    (r"clblast|kompute|opencl|openvino|musa|aclgraph", None),
    (r"mac(os)?-arm64", "metal"),
    (r"cpu|(no)?avx\d*|openblas|failsafe|default|llvm|msvc|(ubuntu|macos|android)-(x64|arm64|s390x)", "cpu"),
)


@dataclass(frozen=True)
class Package:
    name: str  # as it stands in the text
    version: str | None  # a build or a hash, if the name holds one
    backend: Backend | None
    cuda: int | None  # the toolkit's major version


def named_backend(text: str) -> Backend | None:
    """The backend of the packages that `text` names, unless they disagree."""
    backends = {package.backend for package in packages_in(text)} - {None}
    if "metal" in backends:  # KoboldCpp's Metal library has the CPU one's name
        backends.discard("cpu")
    return backends.pop() if len(backends) == 1 else None


def packages_in(text: str) -> list[Package]:
    """llama.cpp's archives and images, and KoboldCpp's executables and libraries."""
    return [
        *llama_packages_in(text),
        *(_package(m[0], None, m["variant"]) for m in _KOBOLDCPP.finditer(text)),
    ]


def llama_packages_in(text: str) -> list[Package]:
    found = [_package(m[0], m["build"] or m["hash"], m["variant"]) for m in _ARCHIVE.finditer(text)]
    for image in _IMAGE.finditer(text):
        version = image["build"] or image["hash"]
        if image["image"] or image["variant"] or version:  # or else it is the plain word
            variant = (image["variant"] or "cpu").lower()
            found.append(_package(image[0], version, _CUDA_IMAGE if variant == "-cuda" else variant))
    return found


def _package(name: str, version: str | None, variant: str) -> Package:
    variant = variant.lower().replace("_", "-")
    backend = next((to for words, to in _BACKENDS if re.search(rf"\b({words})\b", variant)), None)
    toolkit = re.search(r"\bcu(?:da)?-?(1\d)", variant)
    return Package(name, version, backend, int(toolkit[1]) if toolkit else None)
