"""KoboldCpp as a project to bisect."""

from perfbisect.projects.koboldcpp.build import make_build_for
from perfbisect.projects.koboldcpp.generated_tokens import GeneratedTokens
from perfbisect.projects.koboldcpp.pasted import PROGRAMS, pasted_options
from perfbisect.projects.koboldcpp.releases import NAMING, KoboldReleases
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.koboldcpp.upstream import merged_llama_cpp
from perfbisect.projects.llama_cpp.architectures import architecture_changes
from perfbisect.projects.llama_cpp.programs import lacked_by
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.projects.project import Project, Upstream

KOBOLDCPP = Project(
    "koboldcpp",
    benchmark=lambda _: KoboldServer,
    output_check=lambda _: GeneratedTokens,
    compiled=make_build_for,
    published=KoboldReleases,
    lacked_by=lacked_by,
    architecture_changes=architecture_changes,
    naming=NAMING,
    programs=PROGRAMS,
    read_pasted=pasted_options,
    upstream=Upstream(LLAMA_CPP, merged_llama_cpp),
)
