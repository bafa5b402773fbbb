"""How llama.cpp is built, and which workload it gets."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from perfbisect.errors import BadInput, Broken
from perfbisect.history.repository import Repository
from perfbisect.history.versions import Naming
from perfbisect.lab.home import digest, home
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Alternative, Build, Made, Project, Setup, Site
from perfbisect.projects.llama_cpp.bench import SOURCE_FOLDERS, BenchWorkload
from perfbisect.projects.llama_cpp.cmake_options import (
    backend_option,
    cmake_options,
    declared_options,
    user_options,
)
from perfbisect.projects.llama_cpp.kernels import CUDA_FOLDER
from perfbisect.projects.llama_cpp.lean import LeanBuild, raise_if_incomplete
from perfbisect.projects.llama_cpp.ninja import NinjaBuild
from perfbisect.projects.llama_cpp.perplexity import perplexity, perplexity_program
from perfbisect.projects.llama_cpp.server import ServerWorkload
from perfbisect.projects.tools import compilers, variable, version_of
from perfbisect.workloads.reading import Reading
from perfbisect.workloads.resources import RESOURCE_METRICS

T = TypeVar("T")


class LlamaCpp(Project):
    kind = "llama.cpp"
    naming = Naming(build_numbers=True)
    home_url = "https://github.com/ggml-org/llama.cpp"
    benchmark_paths = SOURCE_FOLDERS

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        target = setup.target
        self._server = setup.workload == "server" or setup.metric == "load_time"
        self._workload = ServerWorkload(setup) if self._server else BenchWorkload(setup)
        self._cmake = [*setup.config.project.cmake, *target.table.cmake]
        self.left_out = ("/models/", "/media/", "/docs/", "/benches/", "kompute")
        if target.backend != "vulkan":
            self.left_out += ("ggml-vulkan-shaders.hpp",)
        if not self._server:
            self.left_out += ("/tools/server/public/bundle.js",)
        asked = target.backend == "cuda" if target.table.lean is None else target.table.lean
        # Leaving kernels out may change load time and memory.
        self._lean = (
            asked
            and target.backend in ("cuda", "hip")
            and not setup.full_builds
            and setup.metric not in RESOURCE_METRICS
        )

    @classmethod
    def is_own(cls, repository: Repository, commit: str) -> bool:
        return any(repository.exists(commit, path) for path in ("include/llama.h", "llama.h"))

    def check_workload(self, commits: Sequence[str]) -> list[str]:
        for commit in commits:
            declared = declared_options(self.setup.repository, commit)
            try:
                backend_option(declared, self.setup.target)
                user_options(declared, self._cmake)
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error.reason}.") from error
        return self._workload.check_workload(commits)

    def toolchain(self, shell: Shell) -> Mapping[str, str]:
        backend = self.setup.target.backend
        tools = ["cmake", "ninja", *["glslc"] * (backend == "vulkan")]
        found = {tool: version_of(shell, tool, fix="Install it and put it on PATH.") for tool in tools}
        return compilers(shell, backend) | found

    def build_settings(self) -> object:
        target = self.setup.target
        program = "perplexity" if self.setup.for_output else "server" if self._server else "bench"
        return [target.backend, target.arch, self._cmake, program, self._lean, platform.machine()]

    def build(self, site: Site) -> Made:
        setup = self.setup
        declared = declared_options(setup.repository, site.tree)
        options = cmake_options(declared, setup.target, site.ccache, server=self._server)
        if setup.target.backend == "hip":
            options |= _rocm_compilers(site)
        options |= user_options(declared, self._cmake)
        program = (
            perplexity_program(setup, site.tree)
            if setup.for_output
            else self._workload.cmake_target(site.tree)
        )
        ninja = NinjaBuild(site, program, setup.config.project.build_timeout)
        use = [setup.model and setup.model.sha256, setup.args, setup.prompt_tokens, setup.gen_tokens]
        memory = home() / "kernels" / digest(self.build_settings(), use)
        if not (self._lean and LeanBuild(ninja, options, memory).run(self._exercise)):
            ninja.configure(options)
            ninja.compile()
            ninja.keep()
        files = setup.repository.files(site.tree)
        inputs = {*ninja.inputs() & files.keys()}
        if self._lean:
            # A kernel that was left out may be added later, and then its source counts.
            inputs |= {path for path in files if path.startswith(f"{CUDA_FOLDER}/")}
        return Made(digest([(path, files[path]) for path in sorted(inputs)]), frozenset(inputs))

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        return _run_own(build, shell, args, lambda own: self._workload.launch(build, own, timeout, args))

    def output(self, build: Build, shell: Shell) -> str | None:
        return _run_own(build, shell, (), lambda own: perplexity(self.setup, build, own))

    def describe(self, commit: str) -> str:
        return self._workload.describe(commit)

    def leaves_cores_idle(self) -> bool:
        return self._lean

    def more_metrics(self) -> bool:
        return not self._lean

    def alternatives(self, before: Reading, after: Reading, build: Build) -> list[Alternative]:
        return self._workload.alternatives(before, after, build)

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        return self._workload.sweep(commits)

    def _exercise(self, build: Build, shell: Shell, args: Sequence[str]) -> object:
        if self.setup.for_output:
            return self.output(build, shell)
        return self.launch(build, shell, self.setup.config.workload.timeout, args)


def _run_own(build: Build, shell: Shell, args: Sequence[str], run: Callable[[Shell], T]) -> T:
    # LD_LIBRARY_PATH outranks the rpath, and may hold an installed llama.cpp. Lean builds bind lazily.
    paths = filter(None, (str(build.folder), variable(shell, "LD_LIBRARY_PATH")))
    own = replace(shell, env={**shell.env, "LD_LIBRARY_PATH": ":".join(paths), "LD_BIND_NOW": ""})
    try:
        return run(own)
    except Broken as failure:
        raise_if_incomplete(failure, build, args)
        raise


def _rocm_compilers(site: Site) -> dict[str, str]:
    """Trees before b2917 compile HIP as C++, so all of it needs ROCm's clang."""
    folder = (
        site.shell.run(["hipconfig", "-l"], site.scratch, timeout=120).checked("hipconfig").stdout.strip()
    )
    names = {"C": "clang", "CXX": "clang++", "HIP": "clang++"}
    return {f"CMAKE_{language}_COMPILER": f"{folder}/{name}" for language, name in names.items()}
