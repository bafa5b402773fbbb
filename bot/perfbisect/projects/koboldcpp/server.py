"""koboldcpp.py, started on a build and measured over HTTP."""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.git.naming import Naming, label
from perfbisect.models import traits
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.koboldcpp.api import READY_PATH, RESERVED_FIELDS, KoboldApi
from perfbisect.projects.koboldcpp.build import library_name
from perfbisect.projects.koboldcpp.defaults import ScriptVersion
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS
from perfbisect.projects.koboldcpp.known import CUDA_ONLY, GPU_ONLY, SWITCHES
from perfbisect.projects.koboldcpp.notices import dropped_notices
from perfbisect.projects.koboldcpp.releases import PROGRAM, check_version
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.projects.koboldcpp.spelling import joined, plainly, spell
from perfbisect.projects.koboldcpp.user_settings import UserSettings, read_settings
from perfbisect.system import native
from perfbisect.system.shell import Shell
from perfbisect.workloads.resources import wanted_resources
from perfbisect.workloads.server import Server, serving
from perfbisect.workloads.server_log import ALL_LAYERS, check_offload, emulated_gpu, logged_settings
from perfbisect.workloads.server_speed import check_request, measure_speed
from perfbisect.workloads.sizes import Sizes, check_sizes
from perfbisect.workloads.workload import Alternative, Reading, Settings, Variation, Workload, at_which

_SMALLEST_DEFAULT_CONTEXT = 2048
_CHOOSE_KERNELS = ("blasbatchsize", "mmq")
_FOR_OLD_PROCESSORS = {
    "koboldcpp_default": ("koboldcpp_noavx2", "koboldcpp_failsafe"),
    "koboldcpp_vulkan": ("koboldcpp_vulkan_noavx2", "koboldcpp_vulkan_failsafe"),
}
_GENERATED_SHARE = 0.75  # from v1.93, KoboldCpp cuts a request that would generate 80% of the context


class KoboldServer(Workload):
    flag_table = KOBOLDCPP_FLAGS
    revision = 2
    source_folders = (SCRIPT, "gpttype_adapter.cpp", "expose.cpp")

    @property
    def room(self) -> int:
        return int(self._given.settings.get("contextsize", 0)) // (self.options.concurrency or 1)

    @property
    def speculates(self) -> bool:
        return self._given.settings.get("usemtp") == "on"

    def check(self, commits: Sequence[str]) -> list[str]:
        if self.options.workload not in (None, "server"):
            raise BadInput("KoboldCpp is measured through its server. Leave out --workload.")
        wanted_resources(self)
        check_request(self.request_fields, RESERVED_FIELDS)
        notices, changes = check_sizes(self), dict[str, list[str]]()
        declared: set[str] = set()
        takes_device_0: dict[bool, str] = {}
        for commit in commits:
            name = label(self.repository, commit, Naming()) or commit[:9]
            try:
                self._check_concurrency(commit, name)
                version, settings = ScriptVersion.read(self.repository, commit), self._settings(commit)
                added = self._added(version, self.users_settings())
                changes[commit] = [
                    f"`{' '.join(plainly(x, y))}` is added, {why}" for x, (y, why) in added.items()
                ]
                version.flags(settings, self.target)
            except Broken as error:
                raise BadInput(f"At {name}, {error.reason}. Leave that out.") from error
            declared |= set(version.options)
            if version.http_threads and (self.options.concurrency or 1) > version.http_threads:
                changes[commit].append(
                    f"KoboldCpp has {version.http_threads} threads for requests, so the rest of the "
                    f"{self.options.concurrency} wait their turn"
                )
            takes_device_0[version.ignores_vulkan_variable] = name
            split = settings.get("splitmode")
            if split and spell("splitmode", split, version.options) is None and split != version.split:
                notices.append(
                    f"{name} cannot be told to split by {split}: it runs with its {version.split} split."
                )
        if self.target.backend == "vulkan" and not self.target.visible and len(takes_device_0) > 1:
            notices.append(
                f"{takes_device_0[True]} runs on Vulkan device 0, and {takes_device_0[False]} on every "
                "discrete GPU. If those differ on this machine, choose with --devices."
            )
        dropped = dropped_notices(self._given, self.users_settings(), declared, self.target)
        return [*dropped, *at_which(changes), *notices]

    def _check_concurrency(self, commit: str, name: str) -> None:
        slots = ScriptVersion.read(self.repository, commit).options.get("--parallelrequests")
        if not (slots and slots.largest) or "parallelrequests" in self.users_settings():
            return
        if (self.options.concurrency or 1) > slots.largest:
            raise BadInput(
                f"At {name}, KoboldCpp batches at most {slots.largest} requests. Lower --concurrency."
            )

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        given = self.users_settings()
        flags = [f"--{name}" for name in ("moecpu", "moeexperts") if name in given]
        flags += ["--overridetensors"] * ("exps" in given.get("overridetensors", ""))
        notices = traits.without_experts(model, flags)
        if self.speculates and traits.lacks_mtp_layers(model):
            notices.append(f"{model.name} has no MTP layers, so this run cannot show what --usemtp does.")
        return self, notices

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        settings = self._settings(build.tree, args)
        resolved = self.in_effect(build.tree, args)
        with self._serving(build, shell, timeout, settings) as server:
            context = int(resolved.get("contextsize", _SMALLEST_DEFAULT_CONTEXT))
            values = measure_speed(KoboldApi(server, context, self.request_fields), Sizes.of(self))
            if threads := re.search(r"Namespace\(.*\bthreads=(\d+)", server.printed()):
                resolved["threads"] = threads[1]
            if layers := logged_settings(server.printed(), self.target).get("n_gpu_layers"):
                resolved["gpulayers"] = layers
            return Reading(values | server.resources(), resolved)

    def tokens(self, commit: str) -> dict[str, int]:
        return Sizes.of(self).tokens

    def describe(self, commit: str) -> str:
        flags = ScriptVersion.read(self.repository, commit).flags(self._settings(commit), self.target)
        program = [PROGRAM] if self.options.releases else ["python3", SCRIPT]
        command = shlex.join([*program, "--model", self.model_name, *flags])
        return f"{command}  # POST /api/v1/generate: {Sizes.of(self).describe(self.request_fields)}"

    def expanded_args(self) -> tuple[str, ...]:
        return tuple(joined([plainly(name, value) for name, value in self._given.settings.items()]))

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        options = ScriptVersion.read(self.repository, tree).options
        found = []
        for name, now in after.items():
            was = before.get(name)
            value = was or ("off" if name in SWITCHES else now)
            if value != now and (args := spell(name, value, options)):
                found.append(Alternative(name, was, now, args))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        return [plainly(name, value) for name, value in self._cells(commits)]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        given, found = self._given.settings, []
        for name, value in self._cells(commits, quantkv=("1", "2")):
            # A quantised cache needs flash attention.
            more = plainly("flashattention", "on") * (name == "quantkv" and "flashattention" not in given)
            found += [Variation((*plainly(name, value), *more), name in _CHOOSE_KERNELS)] * (
                name not in given
            )
        return found

    def _cells(self, commits: Sequence[str], **more: tuple[str, str]) -> list[tuple[str, str]]:
        backend = self.target.backend
        grid = {"flashattention": ("off", "on"), "blasbatchsize": ("64", "512"), **more}
        grid |= {"mmq": ("off", "on")} if backend in ("cuda", "hip") else {}
        grid |= {"splitmode": ("layer", "row")} if len(self.target.gpus) > 1 else {}
        versions = [ScriptVersion.read(self.repository, commit) for commit in commits]
        return [
            (name, value)
            for name, values in grid.items()
            if all(spell(name, value, each.options) is not None for value in values for each in versions)
            for value in values
        ]

    @contextlib.contextmanager
    def _serving(
        self, build: Build, shell: Shell, timeout: float, settings: Settings, *extra: str
    ) -> Iterator[Server]:
        """Raises `Broken` unless the right library ran, with its layers where they were meant to be."""
        version = ScriptVersion.read(self.repository, build.tree)
        flags = version.flags(settings, self.target)
        # -u, or the lines that are checked here would sit in Python's buffer.
        script = [sys.executable, "-uB", str(build.folder / SCRIPT)]
        program = [str(build.folder / PROGRAM)] if build.asset else script
        command = [*program, "--model", self.model_for(build), *flags, *extra]
        if self.options.concurrency and "--multiuser" in version.options:
            # Its queue would turn requests away, and asking again takes time.
            command += ["--multiuser", str(self.options.concurrency + 1)]
        # The script would take its passwords from these, and print them with its other arguments.
        shell = shell.with_variables(
            **{each.variable: "" for each in version.options.values() if each.variable}
        )
        with contextlib.ExitStack() as held:
            if build.asset:
                shell = held.enter_context(shell.with_temporary_folder())  # it unpacks itself at every start
            server = held.enter_context(serving(command, build.folder, shell, timeout, self, READY_PATH))
            if build.asset:
                check_version(server, self.repository, build)
            self._check_library(server.printed(), build, version)
            # Where KoboldCpp chooses, any layer will do.
            layers = abs(int(settings.get("gpulayers", self.target.backend != "cpu")))
            # At once, since llvmpipe takes minutes over a prompt.
            if layers and (problem := emulated_gpu(server.printed(), self.target)):
                raise Broken(problem)
            yield server
            # Only now: a generation flushes the library's own buffer.
            self._check_library(server.printed(), build, version)
            check_offload(server.printed(), self.target, layers)

    def _check_library(self, printed: str, build: Build, version: ScriptVersion) -> None:
        loaded = re.search(r"Initializing dynamic library: (\S+)", printed)
        # A published program may keep the line in its buffer. Then the offload alone proves the backend.
        if build.asset and not loaded:
            return
        library = library_name(self.target, version.makefile)
        builds = [library, *_FOR_OLD_PROCESSORS.get(library, ())]
        if not loaded or loaded[1].removesuffix(native.LIBRARY_SUFFIX) not in builds:
            name = loaded[1] if loaded else "no library"
            raise Broken(f"KoboldCpp loaded {name} instead of {library}{native.LIBRARY_SUFFIX}")

    @cached_property
    def _given(self) -> UserSettings:
        return read_settings(self.options.args)

    def users_settings(self, args: Sequence[str] = ()) -> dict[str, str]:
        """Those that mean something on this target."""
        backend = self.target.backend
        idle = GPU_ONLY if backend == "cpu" else () if backend in ("cuda", "hip") else CUDA_ONLY
        settings = self._given.settings | read_settings(args).settings
        return {name: value for name, value in settings.items() if name not in idle}

    def in_effect(self, tree: str, args: Sequence[str] = ()) -> dict[str, str]:
        """The settings of a launch, with the defaults that can be read from the source."""
        return ScriptVersion.read(self.repository, tree).resolve(self._settings(tree, args), self.target)

    def _settings(self, tree: str, args: Sequence[str] = ()) -> dict[str, str]:
        settings = self.users_settings(args)
        added = self._added(ScriptVersion.read(self.repository, tree), settings)
        return settings | {name: value for name, (value, _) in added.items()}

    def _added(self, version: ScriptVersion, given: Settings) -> dict[str, tuple[str, str]]:
        """Each with its reason. Only where its default will not do: a moved one may be the cause."""
        added, sizes, layers = {}, Sizes.of(self), given.get("gpulayers")
        if (
            self.target.backend != "cpu"
            and layers in (None, "-1")
            and not version.offloads(layers, self.target)
        ):
            added["gpulayers"] = str(ALL_LAYERS), "or the model might stay on the CPU"
        needed = max(sizes.context, int(sizes.generated / _GENERATED_SHARE)) * sizes.concurrency
        if "contextsize" not in given and needed > int(
            version.default("contextsize") or _SMALLEST_DEFAULT_CONTEXT
        ):
            # A power of two, which is all that old versions take.
            added["contextsize"] = str(1 << (needed - 1).bit_length()), f"as the default cannot hold {sizes}"
        if sizes.concurrency > 1 and "parallelrequests" not in given:
            added["parallelrequests"] = str(sizes.concurrency), "so that requests are served together"
        return added


class TokenProbabilities(KoboldServer):
    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        # Continuous batching prints no probabilities.
        settings = {name: x for name, x in self._settings(build.tree).items() if name != "parallelrequests"}
        with self._serving(build, shell, timeout, settings, "--debugmode") as server:
            return Reading(output=KoboldApi(server, _SMALLEST_DEFAULT_CONTEXT, {}).confidence())
