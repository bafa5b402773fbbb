"""llama.cpp as a project to bisect."""

from perfbisect.options import BuildOptions, WorkloadOptions
from perfbisect.projects.llama_cpp.architectures import architecture_changes
from perfbisect.projects.llama_cpp.bench import LlamaBench
from perfbisect.projects.llama_cpp.build import CMakeBuild, cmake_build_for
from perfbisect.projects.llama_cpp.ops import BackendOps, OpsCheck
from perfbisect.projects.llama_cpp.pasted import PROGRAMS, is_served, pasted_options
from perfbisect.projects.llama_cpp.perplexity import BenchPerplexity, ServerPerplexity
from perfbisect.projects.llama_cpp.programs import lacked_by
from perfbisect.projects.llama_cpp.releases import NAMING, LlamaReleases
from perfbisect.projects.llama_cpp.server import LlamaServer
from perfbisect.projects.names import OPS
from perfbisect.projects.project import Project
from perfbisect.workloads.workload import Workload

_TOOL_OF_WORKLOAD: dict[type[Workload], str] = {
    LlamaBench: "bench",
    LlamaServer: "server",
    BenchPerplexity: "perplexity",
    ServerPerplexity: "perplexity",
    BackendOps: OPS,
    OpsCheck: OPS,
}
_CHECK_OF_BENCHMARK: dict[type[Workload], type[Workload]] = {
    LlamaBench: BenchPerplexity,
    LlamaServer: ServerPerplexity,
    BackendOps: OpsCheck,
}


def _benchmark(options: WorkloadOptions) -> type[Workload]:
    if options.workload == "ops":
        return BackendOps
    return LlamaServer if is_served(options) else LlamaBench


def _output_check(benchmark: Workload) -> type[Workload]:
    return _CHECK_OF_BENCHMARK[type(benchmark)]


def _compiled(workload: Workload, options: BuildOptions) -> CMakeBuild:
    return cmake_build_for(workload, options, _TOOL_OF_WORKLOAD[type(workload)])


LLAMA_CPP = Project(
    "llama.cpp",
    benchmark=_benchmark,
    output_check=_output_check,
    compiled=_compiled,
    published=LlamaReleases,
    lacked_by=lacked_by,
    architecture_changes=architecture_changes,
    naming=NAMING,
    programs=PROGRAMS,
    read_pasted=pasted_options,
)
