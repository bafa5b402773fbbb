"""KoboldCpp's published programs: one file each, with no version in its name."""

import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from perfbisect.builds.downloads import Asset
from perfbisect.builds.published import Platform, PublishedBuild
from perfbisect.builds.source import Build, BuildContext, BuildInfo
from perfbisect.errors import Broken
from perfbisect.git.naming import Naming, VersionFile
from perfbisect.git.releases import release_tags
from perfbisect.git.repository import Repository
from perfbisect.projects.koboldcpp.api import READY_PATH
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.system import native
from perfbisect.workloads.server import Server

PROGRAM = f"koboldcpp{native.PROGRAM_SUFFIX}"
NAMING = Naming(major=1, version_file=VersionFile(SCRIPT, "KcppVersion", ("concedo_experimental", "concedo")))
_NAMES = {
    "Windows x64": "koboldcpp{}.exe",
    "Linux x64": "koboldcpp-linux-x64{}",
    "macOS arm64": "koboldcpp-mac-arm64{}",
}
# The best first. The plain one holds CUDA 11 until v1.92, and CUDA 12 since. All hold the CPU and Vulkan.
_WITHOUT_CUDA = ("-nocuda", "_nocuda", "")
_CUDA_12 = ("_cu12", "-cuda1210", "", "-cuda1150")
_CUDA_11 = ("-oldpc", "-cuda1150", "")
_ON_REQUEST = ("_oldcpu",)


class KoboldReleases(PublishedBuild):
    kind = "koboldcpp"
    naming = NAMING
    home_url = "https://github.com/LostRuins/koboldcpp"

    def usual_names(self, tag: str) -> list[str]:
        return _named(self.platform, (*_WITHOUT_CUDA, *_CUDA_12, *_CUDA_11, *_ON_REQUEST))

    def suitable(self, tag: str, names: Collection[str], platform: Platform) -> list[str]:
        if self.asset:
            start = _NAMES.get(str(platform), "").partition("{}")[0]
            own = (
                x
                for x in names
                if x.startswith(start) and x.endswith(".exe") == (platform.system == "Windows")
            )
            return sorted((name for name in own if self.asset.lower() in name.lower()), key=len)
        offered = ("cpu", "metal") if platform.system == "macOS" else ("cpu", "vulkan", "cuda")
        cuda = _CUDA_12 if platform.newest_cuda >= 12 else _CUDA_11
        wanted = _named(platform, cuda if platform.backend == "cuda" else _WITHOUT_CUDA)
        return [name for name in wanted if name in names and platform.backend in offered]

    def install(self, name: str, file: Path, context: BuildContext, assets: Mapping[str, Asset]) -> BuildInfo:
        shutil.copyfile(file, context.keep / PROGRAM).chmod(0o755)
        return BuildInfo()


def _named(platform: Platform, variants: Collection[str]) -> list[str]:
    form = _NAMES.get(str(platform))
    return [form.format(variant) for variant in dict.fromkeys(variants)] if form else []


def check_version(server: Server, repository: Repository, build: Build) -> None:
    """The nearest that a published program comes to naming its commit."""
    stated = re.search(r"^KcppVersion *= *[\"']([^\"'\n]+)", repository.read(build.tree, SCRIPT) or "", re.M)
    tag = release_tags(repository, NAMING).get(build.commit, "")
    # Up to v1.56, its greeting may still be in its buffer.
    greeting = re.search(r"Welcome to KoboldCpp - Version (\S+)", server.printed())
    said = greeting[1] if greeting else server.ask(READY_PATH).get("version", "unknown")
    if said not in (stated and stated[1], tag.removeprefix("v")):
        raise Broken(f"KoboldCpp says that it is version {said}, not {tag}")
