"""llama.cpp as a project to bisect."""

from perfbisect.flags import split_flags
from perfbisect.options import BuildOptions, WorkloadOptions
from perfbisect.projects.llama_cpp.bench import LlamaBench
from perfbisect.projects.llama_cpp.build import CMakeBuild
from perfbisect.projects.llama_cpp.model_support import lacked_by
from perfbisect.projects.llama_cpp.ops import BackendOps, OpsCheck
from perfbisect.projects.llama_cpp.pasted import is_served, pasted_options
from perfbisect.projects.llama_cpp.perplexity import Perplexity
from perfbisect.projects.llama_cpp.releases import LlamaReleases
from perfbisect.projects.llama_cpp.server import LlamaServer
from perfbisect.projects.llama_cpp.version_names import NAMING, PROGRAMS
from perfbisect.projects.names import OPS
from perfbisect.projects.project import Project, is_lean
from perfbisect.workloads.workload import Workload

_TOOLS: dict[type[Workload], str] = {LlamaBench: "bench", LlamaServer: "server", Perplexity: "perplexity"}
_TOOLS |= {BackendOps: OPS, OpsCheck: OPS}


def _benchmark(options: WorkloadOptions) -> type[Workload]:
    if options.workload == "ops":
        return BackendOps
    return LlamaServer if is_served(options) else LlamaBench


def _build_source(workload: Workload, options: BuildOptions) -> CMakeBuild:
    target, table, tool = workload.target, workload.config.project, _TOOLS[type(workload)]
    left_out = ["/models/", "/media/", "/docs/", "/benches/", "kompute"]
    left_out += ["ggml-vulkan-shaders.hpp"] * (target.backend != "vulkan")
    left_out += ["/tools/server/public/bundle.js"] * (tool != "server")
    lean = is_lean(workload, options, ("cuda", "cpu", "vulkan"))
    # Without this option, --rpc is refused from b3905, and ignored before.
    remote = any(flag.name in ("-rpc", "--rpc") for flag in split_flags(workload.options.args))
    cmake = (*["GGML_RPC=ON"] * remote, *table.cmake, *options.cmake, *target.table.cmake)
    return CMakeBuild(workload.repository, target, table, lean, tuple(left_out), tool, cmake)


LLAMA_CPP = Project(
    "llama.cpp",
    benchmark=_benchmark,
    output_check=lambda benchmark: OpsCheck if isinstance(benchmark, BackendOps) else Perplexity,
    compiled=_build_source,
    published=LlamaReleases,
    lacked_by=lacked_by,
    naming=NAMING,
    programs=PROGRAMS,
    read_pasted=pasted_options,
)
