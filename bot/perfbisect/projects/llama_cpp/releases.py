"""llama.cpp's published archives, through every renaming."""

import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from perfbisect.builds.downloads import Asset, fetched
from perfbisect.builds.published import Platform, PublishedBuild, unpack
from perfbisect.builds.source import Build, BuildContext, BuildInfo
from perfbisect.git.naming import Naming
from perfbisect.git.packages import llama_packages_in

# What follows `llama-bN-bin-`, the newest first, with the versions that are known to stand for `*`.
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
_ON_REQUEST = ("avx512", "avx2", "avx", "noavx", "openblas", "msvc")  # of Windows's builds for the CPU
_PREFIXES = {"Windows": "win-", "Linux": "ubuntu-", "macOS": "macos-"}
_PROGRAM = re.compile(r"(llama-bench|llama-server|server)(\.exe)?")
_CUDA_LIBRARY = re.compile(r"(lib)?(cudart|cublas).*")


class LlamaReleases(PublishedBuild):
    kind = "llama.cpp"
    naming = Naming(build_numbers=True)
    home_url = "https://github.com/ggml-org/llama.cpp"

    def usual_names(self, tag: str) -> list[str]:
        variants = [
            pattern.replace("*", version)
            for pattern, versions in _patterns(self.platform).items()
            for version in versions.split() or [""]
        ]
        variants += [f"win-{kind}-{self.platform.processor}" for kind in _ON_REQUEST if self.asset]
        endings = (".zip",) if self.platform.system == "Windows" else (".tar.gz", ".zip")
        programs = [f"llama-{tag}-bin-{variant}{ending}" for variant in variants for ending in endings]
        return [*dict.fromkeys([*programs, *(name for each in programs for name in _runtimes(each))])]

    def suitable(self, tag: str, names: Collection[str], platform: Platform) -> list[str]:
        ranks: dict[str, tuple[int, int, str]] = {}
        for name in names:
            if not (found := re.fullmatch(rf"llama-{tag}-bin-([\w.-]+?)\.(zip|tar\.gz)", name)):
                continue
            package, fits = (
                llama_packages_in(name)[0],
                [fnmatchcase(found[1], x) for x in _patterns(platform)],
            )
            if self.asset:
                is_native = found[1].startswith(_PREFIXES[platform.system]) and platform.processor in found[1]
                if (
                    is_native
                    and self.asset.lower() in found[1]
                    and package.backend in (platform.backend, None)
                ):
                    ranks[name] = not any(fits), 0, name
            elif (
                any(fits) and (toolkit := platform.cuda_rank(package.cuda) if package.cuda else 0) is not None
            ):
                ranks[name] = toolkit, fits.index(True), name
        return sorted(ranks, key=ranks.__getitem__)

    def install(self, name: str, file: Path, context: BuildContext, assets: Mapping[str, Asset]) -> BuildInfo:
        unpack(file, name, context.keep, _PROGRAM)
        if not (toolkit := _toolkit(name)):
            return BuildInfo()
        listed = [assets[each] for each in _runtimes(name) if each in assets]
        # If there is none, an installed toolkit may serve. A launch that ends up on the CPU fails.
        runtime = f"cudart {self.platform} {toolkit}"
        return BuildInfo(libraries=context.share(runtime, partial(_install_runtime, listed, context)))

    def is_outdated(self, build: Build, *, fresh: bool) -> bool:
        """So is one whose CUDA runtime was missing then, and is there now."""
        tag = self.tags.get(build.commit, "")
        lacked = () if build.libraries else _runtimes(build.asset)
        has_come = any(self.host.revision(tag, name) is not None for name in lacked)
        return has_come or super().is_outdated(build, fresh=fresh)


def _patterns(platform: Platform) -> dict[str, str]:
    variants = _VARIANTS.get((platform.system, platform.backend)) or _VARIANTS.get(
        (str(platform), platform.backend), {}
    )
    fields = {"cpu": platform.processor, "instructions": platform.instructions, "gpu": platform.gpu_arch}
    return {pattern.format_map(fields): versions for pattern, versions in variants.items()}


def _toolkit(name: str) -> str | None:
    found = re.search(r"-cu(?:da)?-?(\d[\d.]*)-", name)
    return found[1] if found else None


def _runtimes(name: str) -> Iterator[str]:
    """The names that the CUDA libraries for this archive have had."""
    if toolkit := _toolkit(name):
        yield f"cudart-{name}"
        if windows := re.search(r"-bin-win-.*-(\w+\.zip)", name):
            yield from (
                f"cudart-llama-bin-win-{cuda}{toolkit}-{windows[1]}" for cuda in ("cuda-", "cuda", "cu")
            )


def _install_runtime(assets: Collection[Asset], context: BuildContext, folder: Path) -> None:
    for asset in assets:
        with fetched(asset, context.shell.budget, context.watcher.count) as file:
            if file:
                unpack(file, asset.name, folder, _CUDA_LIBRARY)
                return
