"""KoboldCpp as a project to bisect."""

import contextlib
import dataclasses
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence

from perfbisect.errors import BadInput, Broken
from perfbisect.history.repository import Repository
from perfbisect.history.versions import Naming, label
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Alternative, Build, Made, Project, Setup, Site, Upstream
from perfbisect.projects.koboldcpp.api import READY_PATH, RESERVED_FIELDS, KoboldApi
from perfbisect.projects.koboldcpp.build import LIBRARIES, build_library, library_name
from perfbisect.projects.koboldcpp.defaults import Version
from perfbisect.projects.koboldcpp.known import CUDA_ONLY, GPU_ONLY, SWITCHES
from perfbisect.projects.koboldcpp.notices import dropped_notices
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.projects.koboldcpp.spelling import command_line, joined, plainly, spell
from perfbisect.projects.koboldcpp.upstream import bench_flags, merged_span
from perfbisect.projects.koboldcpp.wishes import read_wishes
from perfbisect.projects.llama_cpp.project import LlamaCpp
from perfbisect.projects.tools import compilers, version_of
from perfbisect.workloads.reading import Reading
from perfbisect.workloads.resources import wanted_resources
from perfbisect.workloads.server import Server, serving
from perfbisect.workloads.server_log import ALL_LAYERS, check_offload
from perfbisect.workloads.server_speed import Sizes, check_request, measure_speed

_SMALLEST_DEFAULT_CONTEXT = 2048
_ONLY_FOR_VULKAN = ("/include/vulkan/", "/glslc-linux", "/ggml/src/ggml-vulkan-shaders.cpp")
# The script would take these as its passwords, and print them.
_NO_PASSWORDS = {"KCPP_PASSWORD": "", "KCPP_ADMINPASSWORD": ""}


class KoboldCpp(Project):
    kind = "koboldcpp"
    naming = Naming()
    home_url = "https://github.com/LostRuins/koboldcpp"
    left_out: tuple[str, ...] = ("/models/", "/media/", "*.dll", "*.exe", "*.lib", "*.embd")
    has_upstream = True
    output_tolerance = 0.1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.target.backend != "vulkan":
            self.left_out = (*self.left_out, *_ONLY_FOR_VULKAN)
        self._wishes = read_wishes(setup.args)
        self._sizes = Sizes.of(setup.target, setup.prompt_tokens, setup.gen_tokens)
        self._versions: dict[str, Version] = {}

    @classmethod
    def is_own(cls, repository: Repository, commit: str) -> bool:
        return repository.exists(commit, SCRIPT)

    def check_workload(self, commits: Sequence[str]) -> list[str]:
        setup = self.setup
        if setup.workload not in (None, "server"):
            raise BadInput("KoboldCpp is measured through its server. Leave out --workload.")
        if setup.target.backend not in LIBRARIES:
            raise BadInput(f"KoboldCpp has no {setup.target.backend} backend. Try --backend vulkan.")
        wanted_resources(setup.target, setup.metric, setup.all_metrics)
        check_request(setup.request, RESERVED_FIELDS)
        notices: list[str] = []
        declared: set[str] = set()
        for commit in commits:
            name = label(setup.repository, commit, self.naming) or commit[:9]
            try:
                version, settings = self._version(commit), self._settings()
                command_line(settings, version.options, setup.target)
            except Broken as error:
                raise BadInput(f"At {name}, {error.reason}. Change the arguments or the range.") from error
            declared |= set(version.options)
            split = settings.get("splitmode")
            if split and spell("splitmode", split, version.options) is None and split != version.split:
                notices.append(
                    f"{name} cannot be told to split by {split}: it runs with its {version.split} split."
                )
        return [*dropped_notices(self._wishes, self._users_settings(), declared, setup.target), *notices]

    def toolchain(self, shell: Shell) -> Mapping[str, str]:
        make = version_of(shell, "make", fix="Install GNU make.")
        return {"make": make, **compilers(shell, self.setup.target.backend)}

    def build_settings(self) -> object:
        return {
            "backend": self.setup.target.backend,
            "arch": self.setup.target.arch,
            "make": self._make_args(),
        }

    def build(self, site: Site) -> Made:
        build_library(site, self.setup.target, self._make_args(), self.setup.config.project.build_timeout)
        return Made()

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        settings = self._settings(args)
        resolved = self._version(build.tree).resolve(settings, self.setup.target)
        with self._serving(build, shell, timeout, settings) as server:
            context = int(resolved.get("contextsize", _SMALLEST_DEFAULT_CONTEXT))
            values = measure_speed(KoboldApi(server, context, self.setup.request), self._sizes)
            if threads := re.search(r"Namespace\(.*\bthreads=(\d+)", server.printed()):
                resolved["threads"] = threads[1]
            return Reading(values | server.resources(), resolved, server.process.log())

    def output(self, build: Build, shell: Shell) -> str | None:
        timeout = self.setup.config.workload.timeout
        with self._serving(build, shell, timeout, self._settings(), "--debugmode") as server:
            return KoboldApi(server, _SMALLEST_DEFAULT_CONTEXT, {}).confidence()

    def describe(self, commit: str) -> str:
        model = self.setup.model.name if self.setup.model else "MODEL"
        flags = command_line(self._settings(), self._version(commit).options, self.setup.target)
        fields = f", with {', '.join(self.setup.request)}" if self.setup.request else ""
        command = shlex.join(["python3", SCRIPT, "--model", model, *flags])
        return f"{command}  # POST /api/v1/generate: {self._sizes}{fields}"

    def shown_args(self) -> tuple[str, ...]:
        return tuple(joined([plainly(name, value) for name, value in self._wishes.settings.items()]))

    def alternatives(self, before: Reading, after: Reading, build: Build) -> list[Alternative]:
        options = self._version(build.tree).options
        found = []
        for name, now in after.settings.items():
            was = before.settings.get(name)
            value = was or ("off" if name in SWITCHES else now)
            if value != now and (args := spell(name, value, options)):
                found.append(Alternative(name, was, now, args))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        backend = self.setup.target.backend
        grid = {"flashattention": ("off", "on"), "blasbatchsize": ("64", "512")}
        grid |= {"mmq": ("off", "on")} if backend in ("cuda", "hip") else {}
        grid |= {"splitmode": ("layer", "row")} if len(self.setup.target.gpus) > 1 else {}
        versions = [self._version(commit) for commit in commits]
        return [
            plainly(name, value)
            for name, values in grid.items()
            if all(spell(name, value, each.options) is not None for value in values for each in versions)
            for value in values
        ]

    def upstream(self, parent: str, commits: Sequence[str], metric: str) -> Upstream | None:
        repository = self.setup.repository
        span = merged_span(repository, parent, commits[-1], lambda commit: self.is_own(repository, commit))
        if not span or not all(LlamaCpp.is_own(repository, commit) for commit in span):
            return None
        sizes = self._sizes
        setup = dataclasses.replace(
            self.setup,
            args=(),
            workload=None,
            request={},
            metric=metric,
            prompt_tokens=sizes.prompt,
            gen_tokens=sizes.generated,
        )
        for flag in bench_flags(self._users_settings()):
            tried = dataclasses.replace(setup, args=(*setup.args, *flag))
            # llama-bench lacks some of KoboldCpp's settings in some years; those are left to its default.
            with contextlib.suppress(BadInput):
                LlamaCpp(tried).check_workload(span)
                setup = tried
        return Upstream(LlamaCpp(setup), *span, metric)

    @contextlib.contextmanager
    def _serving(
        self, build: Build, shell: Shell, timeout: float, settings: Mapping[str, str], *extra: str
    ) -> Iterator[Server]:
        """Raises `Broken` unless the right library ran, with its layers where they were meant to be."""
        setup, version = self.setup, self._version(build.tree)
        assert setup.model
        flags = command_line(settings, version.options, setup.target)
        # -u, or the lines that are checked here would sit in Python's buffer.
        script = [sys.executable, "-uB", str(build.folder / SCRIPT)]
        with serving(
            [*script, "--model", str(setup.model.path), *flags, *extra],
            build.folder,
            shell,
            timeout,
            ready_path=READY_PATH,
            target=setup.target,
            resources=wanted_resources(setup.target, setup.metric, setup.all_metrics),
            env=_NO_PASSWORDS,
        ) as server:
            loaded = re.search(r"Initializing dynamic library: (\S+)", server.printed())
            library = f"{library_name(setup.target, version.makefile)}.so"
            if not loaded or loaded[1] != library:
                raise Broken(f"KoboldCpp loaded {loaded[1] if loaded else 'no library'} instead of {library}")
            yield server
            # Only now: a generation flushes the library's own buffer.
            check_offload(server.printed(), setup.target, int(settings.get("gpulayers", 0)))

    def _make_args(self) -> list[str]:
        return [*self.setup.config.project.make, *self.setup.target.table.make]

    def _version(self, tree: str) -> Version:
        if tree not in self._versions:
            self._versions[tree] = Version.read(self.setup.repository, tree)
        return self._versions[tree]

    def _users_settings(self, args: Sequence[str] = ()) -> dict[str, str]:
        """Those that mean something on this target."""
        backend = self.setup.target.backend
        idle = GPU_ONLY if backend == "cpu" else () if backend in ("cuda", "hip") else CUDA_ONLY
        settings = self._wishes.settings | read_wishes(args).settings
        return {name: value for name, value in settings.items() if name not in idle}

    def _settings(self, args: Sequence[str] = ()) -> dict[str, str]:
        """Adds only what the measurement cannot do without, since a moved default may be the cause."""
        settings = self._users_settings(args)
        if self.setup.target.backend != "cpu":
            settings.setdefault("gpulayers", str(ALL_LAYERS))
        if self._sizes.context > _SMALLEST_DEFAULT_CONTEXT:
            settings.setdefault("contextsize", str(self._sizes.roomy_context))
        if int(settings.get("contextsize", _SMALLEST_DEFAULT_CONTEXT)) < self._sizes.context:
            raise Broken(f"--contextsize {settings['contextsize']} cannot hold {self._sizes}")
        return settings
