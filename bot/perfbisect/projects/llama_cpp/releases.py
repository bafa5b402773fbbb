"""llama.cpp's published archives and container images, and their names through every renaming."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from pathlib import Path

from perfbisect.builds.downloads import Asset, fetched
from perfbisect.builds.published import Platform, PublishedBuild, unpack
from perfbisect.builds.source import Build, BuildContext, BuildInfo
from perfbisect.git.naming import Naming, Package, Spelling
from perfbisect.inputs.packages import package_of

_ARCHIVE = re.compile(
    r"(?<![\w-])(?:cudart-)?llama-(?:(?:(?P<build>b\d{1,6})|(?:[\w.]+-){1,4}?(?P<hash>[0-9a-f]{7,40}))-)?"
    r"bin-(?P<variant>[\w.-]*\w)",
    re.I,
)
_IMAGE_TAG = re.compile(
    r"(?<![\w./-])(?P<image>[\w./-]*llama[.-]?cpp:|:)?(?:full|light|server)"
    r"(?P<variant>-(?:cuda[\d.]*\d|cuda|vulkan|rocm|intel|musa|openvino|s390x))?"
    # For a time the tags ended in a wrong number and the right hash: `server--b1-1c5eba6`.
    r"(?:-{1,2}(?:b\d{1,6}-)?(?P<hash>[0-9a-f]{7,40})|-(?P<build>b\d{1,6}))?"
    r"(?:-(?:amd64|arm64))?(?:@sha256:[0-9a-f]+)?(?![\w-])",
    re.I,
)
# The plain `-cuda` tags have held this since before there was a choice.
_DEFAULT_CUDA = "cuda12"

# These follow `llama-bN-bin-`, the newest first. Each has the versions that are known to stand for its `*`.
_VARIANTS: dict[tuple[str, str], dict[str, str]] = {
    ("Windows", "cpu"): {"win-cpu-{cpu}": "", "win-{instructions}-{cpu}": "", "win-llvm-{cpu}": ""},
    ("Windows", "cuda"): {
        "win-cuda-cu*-{cpu}": "12.4 12.2.0 11.7 11.7.1",
        "win-cuda-*-{cpu}": "12.4 13.1 13.3 13.4 11.7",
        "win-cuda*-{cpu}": "12.4 11.7",
        "win--cu*-{cpu}": "12.4 11.7",
        "win-cublas-cu*-{cpu}": "12.2.0 12.1.0 11.7.1",
    },
    ("Windows", "hip"): {
        "win-rocm-*-{cpu}": "7.14",
        "win-hip-radeon-{cpu}": "",
        "win-hip-{gpu}-{cpu}": "",
        "win-hip-{cpu}-{gpu}": "",
    },
    ("Windows", "vulkan"): {"win-vulkan-{cpu}": ""},
    ("Windows", "sycl"): {"win-sycl-{cpu}": ""},
    ("Linux", "cpu"): {"ubuntu-{cpu}": ""},
    ("Linux", "cuda"): {"ubuntu-cuda-*-{cpu}": "12.8 13.4 13.5"},
    ("Linux", "hip"): {"ubuntu-rocm-*-{cpu}": "7.2 7.14"},
    ("Linux", "vulkan"): {"ubuntu-vulkan-{cpu}": ""},
    ("Linux", "sycl"): {"ubuntu-sycl-fp32-{cpu}": ""},
    # The one for Apple silicon always takes the GPU, and the other has no Metal.
    ("macOS arm64", "metal"): {"macos-arm64": ""},
    ("macOS x64", "cpu"): {"macos-x64": ""},
}
# Only --asset chooses one of these builds for the CPU on Windows.
_ON_REQUEST = ("avx512", "avx2", "avx", "noavx", "openblas", "msvc")
_PREFIXES = {"Windows": "win-", "Linux": "ubuntu-", "macOS": "macos-"}
_PROGRAM = re.compile(r"(llama-bench|llama-server|server)(\.exe)?")
_CUDA_LIBRARY = re.compile(r"(lib)?(cudart|cublas).*")


def llama_packages_in(text: str) -> list[Package]:
    """Return the archives and the container images that the text names."""
    packages = []
    for archive in _ARCHIVE.finditer(text):
        packages.append(package_of(archive[0], archive["variant"], archive["build"] or archive["hash"]))
    for image in _IMAGE_TAG.finditer(text):
        version = image["build"] or image["hash"]
        is_a_plain_word = not (image["image"] or image["variant"] or version)
        if is_a_plain_word:
            continue
        variant = (image["variant"] or "cpu").lower()
        if variant == "-cuda":
            variant = _DEFAULT_CUDA
        packages.append(package_of(image[0], variant, version))
    return packages


SPELLING = Spelling(
    project_name=r"llama(?:[.-]?cpp)?",
    packages_in=llama_packages_in,
    forks=r"ik[_-]llama\S*|ollama|llamafile|lemonade\S*",
)
NAMING = Naming(
    build_numbers=True,
    printed_version="build that `llama-server --version` prints in it, such as b9144",
    spellings=(SPELLING,),
)


class LlamaReleases(PublishedBuild):
    kind = "llama.cpp"
    naming = NAMING
    home_url = "https://github.com/ggml-org/llama.cpp"

    def usual_names(self, tag: str) -> list[str]:
        variants = []
        for pattern, versions in _patterns(self.platform).items():
            variants += [pattern.replace("*", version) for version in versions.split() or [""]]
        if self.asset:
            variants += [f"win-{kind}-{self.platform.processor}" for kind in _ON_REQUEST]
        endings = (".zip",) if self.platform.system == "Windows" else (".tar.gz", ".zip")
        archives = [f"llama-{tag}-bin-{variant}{ending}" for variant, ending in product(variants, endings)]
        runtimes = []
        for archive in archives:
            runtimes += _runtime_names(archive)
        return list(dict.fromkeys(archives + runtimes))

    def suitable(self, tag: str, names: Collection[str], platform: Platform) -> list[str]:
        ranked = []
        for name in names:
            found = re.fullmatch(rf"llama-{tag}-bin-([\w.-]+?)\.(zip|tar\.gz)", name)
            rank = self._rank(name, found[1], platform) if found else None
            if rank is not None:
                ranked.append((rank, name))
        return [name for _, name in sorted(ranked)]

    def _rank(self, name: str, variant: str, platform: Platform) -> tuple[int, ...] | None:
        """Return a key that sorts the best archive first, or None if this one will not do."""
        package = llama_packages_in(name)[0]
        fits = [fnmatchcase(variant, pattern) for pattern in _patterns(platform)]
        if self.asset:
            is_native = variant.startswith(_PREFIXES[platform.system]) and platform.processor in variant
            if is_native and self.asset.lower() in variant and package.backend in (platform.backend, None):
                return (0,) if any(fits) else (1,)
            return None
        if not any(fits):
            return None
        toolkit_rank = platform.cuda_rank(package.cuda) if package.cuda else 0
        return None if toolkit_rank is None else (toolkit_rank, fits.index(True))

    def install(self, name: str, file: Path, context: BuildContext, assets: Mapping[str, Asset]) -> BuildInfo:
        unpack(file, name, context.keep, _PROGRAM)
        toolkit = _toolkit(name)
        if not toolkit:
            return BuildInfo()
        listed = [assets[runtime] for runtime in _runtime_names(name) if runtime in assets]
        # If there is none, an installed toolkit may serve. A launch that ends up on the CPU fails.
        runtime = f"cudart {self.platform} {toolkit}"
        return BuildInfo(libraries=context.share(runtime, partial(_install_runtime, listed, context)))

    def is_outdated(self, build: Build, *, fresh: bool) -> bool:
        """Count a build as outdated also if its CUDA runtime was missing then, and is there now."""
        tag = self.tags.get(build.commit, "")
        lacked = () if build.libraries else _runtime_names(build.asset)
        has_come = any(self.host.revision(tag, name) is not None for name in lacked)
        return has_come or super().is_outdated(build, fresh=fresh)


def _patterns(platform: Platform) -> dict[str, str]:
    """Return the patterns of the platform's variants, each with the versions that its `*` has stood for."""
    system = str(platform) if platform.system == "macOS" else platform.system
    variants = _VARIANTS.get((system, platform.backend), {})
    fields = {"cpu": platform.processor, "instructions": platform.instructions, "gpu": platform.gpu_arch}
    return {pattern.format_map(fields): versions for pattern, versions in variants.items()}


def _toolkit(name: str) -> str | None:
    found = re.search(r"-cu(?:da)?-?(\d[\d.]*)-", name)
    return found[1] if found else None


def _runtime_names(archive: str) -> list[str]:
    """Return the names that the CUDA libraries for an archive have had."""
    toolkit = _toolkit(archive)
    if not toolkit:
        return []
    names = [f"cudart-{archive}"]
    if windows := re.search(r"-bin-win-.*-(\w+\.zip)", archive):
        names += [f"cudart-llama-bin-win-{cuda}{toolkit}-{windows[1]}" for cuda in ("cuda-", "cuda", "cu")]
    return names


def _install_runtime(assets: Collection[Asset], context: BuildContext, folder: Path) -> None:
    for asset in assets:
        with fetched(asset, context.shell.budget, context.watcher.count) as file:
            if file:
                unpack(file, asset.name, folder, _CUDA_LIBRARY)
                return
