"""koboldcpp.py, started on a build and measured over the HTTP API that every version since v1.41 shares."""

import contextlib
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.git.naming import Naming, label
from perfbisect.git.releases import release_tags
from perfbisect.models.choice import ModelChoice
from perfbisect.projects.ggml_runtime import (
    ALL_LAYERS,
    check_offload,
    emulated_gpu,
    logged_settings,
    model_path_for,
    without_folder,
)
from perfbisect.projects.koboldcpp.build import library_name
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS
from perfbisect.projects.koboldcpp.releases import NAMING, PROGRAM
from perfbisect.projects.koboldcpp.script import SCRIPT, ScriptVersion, join_flags, script_at, usual_spelling
from perfbisect.projects.koboldcpp.server_api import FIXED_FIELDS, GENERATE_ROUTE, KoboldApi, check_takes
from perfbisect.projects.koboldcpp.startup import quickest_script
from perfbisect.projects.koboldcpp.user_settings import (
    UserSettings,
    check_dropped_flags,
    dropped_notices,
    means_something,
    read_settings,
    target_notices,
)
from perfbisect.system import native
from perfbisect.system.shell import Shell
from perfbisect.workloads.replay import Replay
from perfbisect.workloads.server import Server, serving
from perfbisect.workloads.server_workload import ServerWorkload
from perfbisect.workloads.workload import (
    Alternative,
    Reading,
    Settings,
    Variation,
    converses,
    notices_by_commit,
    wanted_resources,
)

_SMALLEST_DEFAULT_CONTEXT = 2048
_GENERATED_SHARE = 0.75  # from v1.93, KoboldCpp cuts a request that would generate 80% of the context
_CHOOSE_KERNELS = ("blasbatchsize", "mmq")
_LIBRARIES_FOR_OLD_PROCESSORS = {
    "koboldcpp_default": ("koboldcpp_noavx2", "koboldcpp_failsafe"),
    "koboldcpp_vulkan": ("koboldcpp_vulkan_noavx2", "koboldcpp_vulkan_failsafe"),
}

_VERSION_ROUTE = "/api/extra/version"


class _Addition(NamedTuple):
    value: str
    reason: str


class KoboldServer(ServerWorkload):
    flag_table = KOBOLDCPP_FLAGS
    revision = 2
    source_folders = (SCRIPT, "gpttype_adapter.cpp", "expose.cpp")

    @property
    def reserved_fields(self) -> Collection[str]:
        return ("prompt", "memory", "quiet", "max_length", "max_context_length", *FIXED_FIELDS)

    @property
    def room(self) -> int:
        return int(self._given.settings.get("contextsize", 0)) // self._concurrency

    @property
    def speculates(self) -> bool:
        return self._given.settings.get("usemtp") == "on" or "draftmodel" in self._given.settings

    def check(self, commits: Sequence[str]) -> list[str]:
        if self.options.workload not in (None, "server", "chat"):
            raise BadInput("KoboldCpp is measured through its server. Leave out --workload, or choose chat.")
        wanted_resources(self)
        notices = self.check_requests()
        if isinstance(self.requests, Replay) and "mmproj" not in self._given.settings:
            self.requests.refuse_media()
        changes = {}
        versions = {}
        declared: set[str] = set()
        for commit in commits:
            name = label(self.repository, commit, Naming()) or commit[:9]
            version = self._checked_version(commit, name)
            versions[name] = version
            changes[commit] = self._changes(version)
            declared.update(version.options)
            split = self.users_settings().get("splitmode")
            if split and split != version.split and not version.can_set("splitmode", split):
                notices.append(
                    f"{name} cannot be told to split by {split}: it runs with its {version.split} split."
                )
        check_dropped_flags(self._given, declared)
        return [
            *dropped_notices(self._given),
            *target_notices(self._given, self.target),
            *notices_by_commit(changes),
            *notices,
            *self._vulkan_notices(versions),
        ]

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        given = self.users_settings()
        on_experts = [f"--{name}" for name in ("moecpu", "moeexperts") if name in given]
        if "exps" in given.get("overridetensors", ""):
            on_experts.append("--overridetensors")
        notices = model.notices_on_experts(on_experts)
        if given.get("usemtp") == "on" and model.lacks_mtp_layers:
            notices.append(f"{model.name} has no MTP layers, so this run cannot show what --usemtp does.")
        return self, notices

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        requests, args = self.requests_and_flags(args)
        check_takes(self._script_text(build.tree), requests.examples)
        with self._serving(build, shell, timeout, self._settings(build.tree, args)) as server:
            values = requests.measure(self._api(server, build.tree, args, self.request_fields))
            return Reading(values | server.resources(), self._ran_with(server, build.tree, args))

    def describe(self, commit: str) -> str:
        route = self.requests.routes or GENERATE_ROUTE
        return f"{self._shown_command(commit)}  # POST {route}: {self.requests.describe(self.request_fields)}"

    def shown_args(self) -> tuple[str, ...]:
        return tuple(map(without_folder, super().shown_args()))

    def expanded_args(self) -> tuple[str, ...]:
        return tuple(join_flags(usual_spelling(name, value) for name, value in self._given.settings.items()))

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        version = script_at(self.repository, tree)
        found = []
        for name, now in after.items():
            was = before.get(name)
            # A version from before a switch had it off. Of any other new setting, no earlier value is known.
            earlier = "off" if not was and KOBOLDCPP_FLAGS.is_switch(name) else was
            if not earlier or earlier == now:
                continue
            if args := version.spell(name, earlier):
                found.append(Alternative(name, was, now, args))
        return found

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        return [usual_spelling(name, value) for name, value in self._cells(commits, with_cache_types=False)]

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        given = self._given.settings
        found = []
        for name, value in self._cells(commits, with_cache_types=True):
            if name in given:
                continue
            args = usual_spelling(name, value)
            if name == "quantkv" and "flashattention" not in given:
                args += usual_spelling("flashattention", "on")  # a quantised cache needs it
            found.append(Variation(args, concerns_weights=name in _CHOOSE_KERNELS))
        return found

    def users_settings(self, args: Sequence[str] = ()) -> dict[str, str]:
        """Return the user's settings, overridden by `args`, that mean something on this target."""
        settings = self._given.settings | read_settings(args).settings
        return {name: value for name, value in settings.items() if means_something(name, self.target)}

    def in_effect(self, tree: str, args: Sequence[str] = ()) -> dict[str, str]:
        """Return the settings of a launch, with the defaults that can be read from the source."""
        return script_at(self.repository, tree).in_effect(self._settings(tree, args), self.target)

    @cached_property
    def _given(self) -> UserSettings:
        return read_settings(self.options.args, converses=converses(self.options))

    def _shown_command(self, commit: str) -> str:
        flags = script_at(self.repository, commit).command_line(self._settings(commit), self.target)
        program = [PROGRAM] if self.options.releases else ["python3", SCRIPT]
        return shlex.join([*program, "--model", self.model_name, *map(without_folder, flags)])

    def _api(self, server: Server, tree: str, args: Sequence[str], fields: Mapping[str, object]) -> KoboldApi:
        context = int(self.in_effect(tree, args).get("contextsize", _SMALLEST_DEFAULT_CONTEXT))
        return KoboldApi(server, self._script_text(tree), context, fields)

    def _ran_with(self, server: Server, tree: str, args: Sequence[str]) -> dict[str, str]:
        """Return the settings of a launch, with those that KoboldCpp chose as it started."""
        ran_with = self.in_effect(tree, args)
        printed = server.printed()
        if threads := re.search(r"Namespace\(.*\bthreads=(\d+)", printed):
            ran_with["threads"] = threads[1]
        if layers := logged_settings(printed, self.target).get("n_gpu_layers"):
            ran_with["gpulayers"] = layers
        return ran_with

    def _script_text(self, tree: str) -> str:
        return self.repository.read(tree, SCRIPT) or ""

    @property
    def _concurrency(self) -> int:
        return self.options.concurrency or 1

    def _checked_version(self, commit: str, name: str) -> ScriptVersion:
        """Return a commit's version of the script. Raise `BadInput` if it cannot run as asked."""
        try:
            version = script_at(self.repository, commit)
            slots = version.options.get("--parallelrequests")
            most = slots.largest if slots else None
            if most and self._concurrency > most and "parallelrequests" not in self.users_settings():
                raise BadInput(f"At {name}, KoboldCpp batches at most {most} requests. Lower --concurrency.")
            version.command_line(self._settings(commit), self.target)
            check_takes(self._script_text(commit), self.requests.examples)
        except Broken as error:
            raise BadInput(f"At {name}, {error.reason}. Leave that out.") from error
        return version

    def _changes(self, version: ScriptVersion) -> list[str]:
        """Return how this version's launch differs from what was asked, each as a sentence's start."""
        changes = []
        for name, (value, reason) in self._additions(version, self.users_settings()).items():
            changes.append(f"`{' '.join(usual_spelling(name, value))}` is added, {reason}")
        if version.http_threads and self._concurrency > version.http_threads:
            changes.append(
                f"KoboldCpp has {version.http_threads} threads for requests, so the rest of the "
                f"{self._concurrency} wait their turn"
            )
        return changes

    def _vulkan_notices(self, versions: Mapping[str, ScriptVersion]) -> list[str]:
        """Return a notice if these versions, by their names, would choose different Vulkan devices."""
        if self.target.backend != "vulkan" or self.target.visible:
            return []
        on_first = [name for name, version in versions.items() if version.ignores_vulkan_variable]
        on_all = [name for name in versions if name not in on_first]
        if not (on_first and on_all):
            return []
        return [
            f"{on_first[-1]} runs on Vulkan device 0, and {on_all[-1]} on every discrete GPU. "
            "If those differ on this machine, choose with --devices."
        ]

    def _cells(self, commits: Sequence[str], *, with_cache_types: bool) -> list[tuple[str, str]]:
        """Return the settings worth varying that all these commits can vary, each with each of its values."""
        grid = {"flashattention": ("off", "on"), "blasbatchsize": ("64", "512")}
        if with_cache_types:
            grid["quantkv"] = ("1", "2")
        if self.target.backend in ("cuda", "hip"):
            grid["mmq"] = ("off", "on")
        if len(self.target.gpus) > 1:
            grid["splitmode"] = ("layer", "row")
        versions = [script_at(self.repository, commit) for commit in commits]
        cells = []
        for name, values in grid.items():
            if all(version.can_set(name, value) for version in versions for value in values):
                cells += [(name, value) for value in values]
        return cells

    def _settings(self, tree: str, args: Sequence[str] = ()) -> dict[str, str]:
        """Return the settings that a launch is given."""
        settings = self.users_settings(args)
        additions = self._additions(script_at(self.repository, tree), settings)
        return settings | {name: addition.value for name, addition in additions.items()}

    def _additions(self, version: ScriptVersion, given: Settings) -> dict[str, _Addition]:
        """Return the settings to add where the default will not do. Any other default may be the cause."""
        added = {}
        requests = self.requests
        layers = given.get("gpulayers")
        leaves_layers_open = self.target.backend != "cpu" and layers in (None, "-1")
        if leaves_layers_open and not version.offloads(layers, self.target):
            added["gpulayers"] = _Addition(str(ALL_LAYERS), "or the model might stay on the CPU")
        needed = max(requests.context, int(requests.generated / _GENERATED_SHARE)) * requests.concurrency
        default_context = int(version.default("contextsize") or _SMALLEST_DEFAULT_CONTEXT)
        if "contextsize" not in given and needed > default_context:
            power_of_two = 1 << (needed - 1).bit_length()  # old versions take no other size
            added["contextsize"] = _Addition(str(power_of_two), f"as the default cannot hold {requests}")
        if requests.concurrency > 1 and "parallelrequests" not in given:
            added["parallelrequests"] = _Addition(
                str(requests.concurrency), "so that requests are served together"
            )
        return added

    @contextlib.contextmanager
    def _serving(self, build: Build, shell: Shell, timeout: float, settings: Settings) -> Iterator[Server]:
        """Yield a running server. Raise `Broken` unless the right library ran, with its layers as meant."""
        version = script_at(self.repository, build.tree)
        if build.asset:
            command = [str(build.folder / PROGRAM)]
        else:
            script = build.folder / SCRIPT if wanted_resources(self) else quickest_script(build.folder)
            # Without -u, the lines that are checked here would sit in Python's buffer.
            command = [sys.executable, "-uB", str(script)]
        flags = version.command_line(settings, self.target)
        command += ["--model", model_path_for(self, build), *flags]
        if self.options.concurrency and "--multiuser" in version.options:
            # Its queue would turn requests away, and asking again takes time.
            command += ["--multiuser", str(self.options.concurrency + 1)]
        # The script would take its passwords from these, and print them with its other arguments.
        emptied = {option.variable: "" for option in version.options.values() if option.variable}
        shell = shell.with_variables(**emptied)
        # Where KoboldCpp chooses, any layer will do.
        layers = 0 if self.target.backend == "cpu" else abs(int(settings.get("gpulayers", 1)))
        with contextlib.ExitStack() as held:
            if build.asset:
                shell = held.enter_context(shell.with_temporary_folder())  # it unpacks itself at every start
            server = held.enter_context(serving(command, build.folder, shell, timeout, self, _VERSION_ROUTE))
            if build.asset:
                self._check_published_version(server, build)
            self._check_library(server.printed(), build, version)
            # This cannot wait, since llvmpipe takes minutes over a prompt.
            problem = emulated_gpu(server.printed(), self.target)
            if problem and layers:
                raise Broken(problem)
            yield server
            # These have to wait, since only a generation flushes the library's own buffer.
            self._check_library(server.printed(), build, version)
            check_offload(server.printed(), self.target, layers)

    def _check_published_version(self, server: Server, build: Build) -> None:
        """Check the version that a published program states, the nearest that it comes to naming a commit."""
        tag = release_tags(self.repository, NAMING).get(build.commit, "")
        expected = [tag.removeprefix("v")]
        script = self._script_text(build.tree)
        if in_script := re.search(r"^KcppVersion *= *[\"']([^\"'\n]+)", script, re.MULTILINE):
            expected.append(in_script[1])
        # Up to v1.56, its greeting may still be in its buffer.
        greeting = re.search(r"Welcome to KoboldCpp - Version (\S+)", server.printed())
        stated = greeting[1] if greeting else server.ask(_VERSION_ROUTE).get("version", "unknown")
        if stated not in expected:
            raise Broken(f"KoboldCpp says that it is version {stated}, not {tag}")

    def _check_library(self, printed: str, build: Build, version: ScriptVersion) -> None:
        loaded = re.search(r"Initializing dynamic library: (\S+)", printed)
        # A published program may keep the line in its buffer. Then the offload alone proves the backend.
        if build.asset and not loaded:
            return
        library = library_name(self.target, version.makefile)
        acceptable = [library, *_LIBRARIES_FOR_OLD_PROCESSORS.get(library, ())]
        if not loaded or loaded[1].removesuffix(native.LIBRARY_SUFFIX) not in acceptable:
            name = loaded[1] if loaded else "no library"
            raise Broken(f"KoboldCpp loaded {name} instead of {library}{native.LIBRARY_SUFFIX}")
