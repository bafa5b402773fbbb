"""A project that config.toml describes: a build command, the files to keep, and a workload command."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from glob import glob
from pathlib import Path

from perfbisect.builds.isolation import keep_libraries, keep_path, shadowed_folders
from perfbisect.builds.source import Build, BuildContext, BuildInfo, BuildSource
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Broken
from perfbisect.machine.toolchain import TOOLS, Tool
from perfbisect.options import BuildOptions
from perfbisect.projects.project import Project
from perfbisect.search.outputs import CRASHED, FAILED, PASSED
from perfbisect.system import native
from perfbisect.system.shell import Shell
from perfbisect.workloads.command import command_line, launch_command
from perfbisect.workloads.repetitions import RowHistory
from perfbisect.workloads.row_notes import KnownRows, RowNotes
from perfbisect.workloads.timing import Clock, Timing
from perfbisect.workloads.workload import Reading, Workload

_COMPILER = re.compile(r"(?<![\w./-])(?:[gc]c?c|[gc]\+\+|clang(?:\+\+)?|nvcc|hipcc|icp?x|rustc)(?![\w.+/-])")
_MISSING = re.compile(
    r"No such file or directory|: not found$|Library not loaded|is not recognized as an", re.MULTILINE
)
# A script exits with 125 to have git bisect skip a commit, and sh and cmd with the others when they cannot
# start a command.
_NO_VERDICT = (125, 126, 127, 9009)
_SIGNALLED = range(129, 160)  # sh exits so when a signal has ended its command.
_LONGEST_OUTPUT = 1_000_000  # Each launch's is stored.


class CommandBuild(BuildSource):
    """Runs `project.build`, and keeps the files of `project.keep`."""

    kind = "custom"
    is_arbitrary = True

    def settings(self) -> object:
        return [self.table.build, self.table.keep, self.target.table.env]

    def toolchain(self) -> Mapping[str, str]:
        """Return the version of each usual compiler that is here, since the build command may use any."""
        shell = self.target.shell
        usual = [TOOLS["cc"].command(shell), TOOLS["c++"].command(shell), "nvcc", "hipcc"]
        programs = {*usual, *_COMPILER.findall(self.table.build or "")}
        versions = {name: Tool(name).version(shell) for name in programs}
        return {name: version for name, version in versions.items() if version is not None}

    def check(self, commits: Sequence[str]) -> list[str]:
        if not self.table.build:
            raise BadInput("A custom project needs project.build, project.keep and [workload] in its config.")
        for pattern in self.table.keep:
            if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
                raise BadInput(f"project.keep: {pattern!r} is outside the checkout.", "Use a relative path.")
        return []

    def build(self, context: BuildContext) -> BuildInfo:
        project = self.table
        finished = context.shell.run(project.build or "", context.source, timeout=project.build_timeout)
        finished.checked("the build")
        for pattern in project.keep:
            matches = glob(pattern, root_dir=context.source, recursive=True)  # noqa: PTH207 - `**` matches files
            for name in matches:
                keep_path(context.source / name, context.keep / name)
        # One pattern may match nothing: files come and go along a range.
        if not any(context.keep.iterdir()):
            raise Broken(f"the build left nothing that matches project.keep ({', '.join(project.keep)})")
        keep_libraries(context.source, context.keep)
        return BuildInfo()


class CommandWorkload(Workload):
    """Runs `workload.command`, and reads its metrics from what it prints."""

    def check(self, commits: Sequence[str]) -> list[str]:
        options = self.options
        sizes = (options.prompt_tokens, options.gen_tokens, options.prompt_file, options.concurrency)
        if options.workload or any(sizes) or options.replay or self.request_fields:
            raise BadInput(
                "--workload, --prompt-tokens, --gen-tokens, --prompt-file, --concurrency, --replay and "
                "--request are for llama.cpp and KoboldCpp. Pass a custom workload its own arguments after "
                "`--`."
            )
        names = [metric.name for metric in self.config.workload.metrics]
        if options.metric and not options.metric.startswith(tuple(names)):
            raise BadInput(f"There is no metric {options.metric!r}. The config has: {', '.join(names)}.")
        return []

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        words = [*self.options.args, *args]
        shell = _with_own_libraries(shell, build)
        try:
            return launch_command(
                self.config.workload, build.folder, shell, timeout, words, self._row_history, build.identity
            )
        except Broken as failure:
            if _MISSING.search(failure.log):
                reason = f"{failure.reason} (does project.keep lack a file?)"
                raise Broken(reason, failure.log, failure.kind) from failure
            raise

    @property
    def timing(self) -> Timing | None:
        table = self.config.workload
        if not table.take_turns:
            return None
        # Even a command that we time needs the library, as it may pace itself by the clock.
        if all(metric.wall_time for metric in table.metrics):
            return Timing(Clock.C_LIBRARY)
        return Timing(Clock.UNKNOWN)

    def describe(self, commit: str) -> str:
        return command_line(self.config.workload, self.shown_args())

    def known_names(self, metrics: Collection[str], notes: RowNotes) -> Mapping[str, str]:
        return self._known_rows.names(notes)

    @cached_property
    def _row_history(self) -> RowHistory:
        return RowHistory()

    @cached_property
    def _known_rows(self) -> KnownRows:
        return KnownRows()


class CommandCheck(Workload):
    """Runs `workload.check`. Its output and whether it passed are what two commits are compared by."""

    def identity(self, patch_texts: Sequence[bytes]) -> list[object]:
        return [*super().identity(patch_texts), {"check": self.config.workload.check}]

    def describe(self, commit: str) -> str:
        return self.config.workload.check or ""

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        if not self.config.workload.check:
            raise BadInput("there is no check; set `workload.check` to a command that prints a result")
        shell = _with_own_libraries(shell, build)
        finished = shell.run(self.config.workload.check, build.folder, timeout=timeout)
        if finished.status in _NO_VERDICT:
            finished.checked("workload.check")
        verdict = PASSED if finished.status == 0 else FAILED
        if native.abnormal_end(finished.status) or finished.status in _SIGNALLED:
            verdict = CRASHED
        # Some programs print the commit that they were built at, which is no part of what they compute.
        own_hash = re.compile(rf"\bg?{build.commit[:7]}[0-9a-f]*\b")
        printed = own_hash.sub("COMMIT", finished.stdout.strip())
        if len(printed) > _LONGEST_OUTPUT:
            rest = digest(printed[_LONGEST_OUTPUT:])
            printed = f"{printed[:_LONGEST_OUTPUT]}\nThe rest has the digest {rest}."
        return Reading(output=f"{printed}\n{verdict}")


def _with_own_libraries(shell: Shell, build: Build) -> Shell:
    """Return a shell that loads the build's own libraries.

    An installed copy on the library path outranks the rpath, and would stand in for every commit's.
    """
    for folder in sorted(shadowed_folders(build.folder, shell.variable(native.LIBRARY_PATH) or "")):
        shell = shell.loading_from(folder)
    return shell


def _build_source(workload: Workload, _options: BuildOptions) -> CommandBuild:
    return CommandBuild(workload.repository, workload.target, workload.config.project)


CUSTOM = Project(
    "custom",
    lambda _: CommandWorkload,
    lambda _: CommandCheck,
    _build_source,
    needs_model=False,
)
