"""KoboldCpp as a project to bisect."""

from perfbisect.options import BuildOptions
from perfbisect.projects.koboldcpp.build import MakeBuild
from perfbisect.projects.koboldcpp.pasted import pasted_options
from perfbisect.projects.koboldcpp.releases import KoboldReleases
from perfbisect.projects.koboldcpp.server import KoboldServer, TokenProbabilities
from perfbisect.projects.koboldcpp.upstream import merged_llama_cpp
from perfbisect.projects.koboldcpp.version_names import NAMING, PROGRAMS
from perfbisect.projects.llama_cpp.model_support import lacked_by
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.projects.project import Project, Upstream, is_lean
from perfbisect.workloads.workload import Workload

_NEVER_NEEDED = ("/models/", "/media/", "*.dll", "*.exe", "*.lib", "*.embd")
_ONLY_FOR_VULKAN = ("/include/vulkan/", "/glslc-linux", "/ggml/src/ggml-vulkan-shaders.cpp")


def _build_source(workload: Workload, options: BuildOptions) -> MakeBuild:
    left_out = _NEVER_NEEDED + _ONLY_FOR_VULKAN * (workload.target.backend != "vulkan")
    lean = is_lean(workload, options, ("cuda",))
    return MakeBuild(workload.repository, workload.target, workload.config.project, lean, left_out)


KOBOLDCPP = Project(
    "koboldcpp",
    benchmark=lambda _: KoboldServer,
    output_check=lambda _: TokenProbabilities,
    compiled=_build_source,
    published=KoboldReleases,
    tolerance=0.1,
    lacked_by=lacked_by,
    naming=NAMING,
    programs=PROGRAMS,
    read_pasted=pasted_options,
    upstream=Upstream(LLAMA_CPP, merged_llama_cpp),
)
