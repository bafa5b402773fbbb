"""KoboldCpp's releases and their names. Each program is one file, with no version in its name."""

import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from perfbisect.builds.downloads import Asset
from perfbisect.builds.published import Platform, PublishedBuild
from perfbisect.builds.source import BuildContext, BuildInfo
from perfbisect.git.naming import Naming, Package, Spelling, VersionFile
from perfbisect.inputs.packages import package_of
from perfbisect.system import native

_PACKAGE = re.compile(r"(?<![\w-])koboldcpp(?P<variant>[_-][\w.-]*\w)", re.I)

PROGRAM = f"koboldcpp{native.PROGRAM_SUFFIX}"
_NAMES = {
    "Windows x64": "koboldcpp{}.exe",
    "Linux x64": "koboldcpp-linux-x64{}",
    "macOS arm64": "koboldcpp-mac-arm64{}",
}
# Each lists the best variant first.
# The plain one holds CUDA 11 until v1.92, and CUDA 12 since. All hold the CPU and Vulkan.
_WITHOUT_CUDA = ("-nocuda", "_nocuda", "")
_CUDA_12 = ("_cu12", "-cuda1210", "", "-cuda1150")
_CUDA_11 = ("-oldpc", "-cuda1150", "")
_ON_REQUEST = ("_oldcpu",)  # only --asset chooses it


def _packages_in(text: str) -> list[Package]:
    """Return the executables and libraries that the text names. People may add a release to such a name."""
    return [package_of(found[0], found["variant"], is_understood=False) for found in _PACKAGE.finditer(text)]


SPELLING = Spelling(
    project_name=r"kobold(?:cpp)?|kcpp",
    packages_in=_packages_in,
    forks=r"croco\S*",
    unversioned_files=r"(?<![\w-])koboldcpp(?![_-]v?\d)[_-][\w.-]*\w|\bkoboldcpp\.exe\b",
)
NAMING = Naming(
    major=1,
    version_file=VersionFile("koboldcpp.py", "KcppVersion", ("concedo_experimental", "concedo")),
    spellings=(SPELLING,),
)


class KoboldReleases(PublishedBuild):
    kind = "koboldcpp"
    naming = NAMING
    home_url = "https://github.com/LostRuins/koboldcpp"

    def usual_names(self, tag: str) -> list[str]:
        return _named(self.platform, (*_WITHOUT_CUDA, *_CUDA_12, *_CUDA_11, *_ON_REQUEST))

    def suitable(self, tag: str, names: Collection[str], platform: Platform) -> list[str]:
        if self.asset:
            start, _, _ = _NAMES.get(str(platform), "").partition("{}")
            on_windows = platform.system == "Windows"
            for_platform = [x for x in names if x.startswith(start) and x.endswith(".exe") == on_windows]
            return sorted((name for name in for_platform if self.asset.lower() in name.lower()), key=len)
        offered = ("cpu", "metal") if platform.system == "macOS" else ("cpu", "vulkan", "cuda")
        if platform.backend not in offered:
            return []
        variants: Collection[str] = _WITHOUT_CUDA
        if platform.backend == "cuda":
            variants = _CUDA_12 if platform.newest_cuda >= 12 else _CUDA_11
        return [name for name in _named(platform, variants) if name in names]

    def install(self, name: str, file: Path, context: BuildContext, assets: Mapping[str, Asset]) -> BuildInfo:
        shutil.copyfile(file, context.keep / PROGRAM).chmod(0o755)
        return BuildInfo()


def _named(platform: Platform, variants: Collection[str]) -> list[str]:
    """Return the names of these variants on a platform, or none if KoboldCpp publishes nothing for it."""
    form = _NAMES.get(str(platform))
    return [form.format(variant) for variant in dict.fromkeys(variants)] if form else []
