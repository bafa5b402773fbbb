"""A project that config.toml describes: a build command, the files to keep, and a workload command."""

import contextlib
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from glob import glob
from pathlib import Path

from perfbisect.errors import BadInput, Broken
from perfbisect.history.versions import Naming
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Build, Made, Project, Site
from perfbisect.projects.tools import variable, version_of
from perfbisect.workloads.command import launch_command
from perfbisect.workloads.reading import Reading

_COMPILER = re.compile(r"(?<![\w./-])(?:[gc]c?c|[gc]\+\+|clang(?:\+\+)?|nvcc|hipcc|icp?x|rustc)(?![\w.+/-])")


class Custom(Project):
    kind = "custom"
    naming = Naming()
    needs_model = False
    output_tolerance = 0.001

    def check_workload(self, commits: Sequence[str]) -> list[str]:
        setup = self.setup
        if not setup.config.project.build:
            raise BadInput(
                "A custom project needs project.build, project.keep and a [workload] in config.toml."
            )
        if setup.workload or setup.prompt_tokens or setup.gen_tokens or setup.request:
            raise BadInput(
                "--workload, --prompt-tokens, --gen-tokens and --request are for llama.cpp and KoboldCpp. "
                "Pass a custom workload its own arguments after `--`."
            )
        for pattern in setup.config.project.keep:
            if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
                raise BadInput(f"project.keep: {pattern!r} is outside the checkout. Use a relative path.")
        names = [metric.name for metric in setup.config.workload.metrics]
        if setup.metric and not setup.metric.startswith(tuple(names)):
            raise BadInput(f"There is no metric {setup.metric!r}. The config has: {', '.join(names)}.")
        return []

    def toolchain(self, shell: Shell) -> Mapping[str, str]:
        """The build command may use any compiler, so note each usual one that is here."""
        usual = [variable(shell, "CC") or "cc", variable(shell, "CXX") or "c++", "nvcc", "hipcc"]
        named = _COMPILER.findall(self.setup.config.project.build or "")
        versions = {}
        for program in dict.fromkeys([*usual, *named]):
            with contextlib.suppress(BadInput):
                versions[program] = version_of(shell, program, fix="")
        return versions

    def build_settings(self) -> object:
        project = self.setup.config.project
        return [project.build, project.keep, self.setup.target.table.env]

    def build(self, site: Site) -> Made:
        project = self.setup.config.project
        site.shell.run(project.build or "", site.source, timeout=project.build_timeout).checked("the build")
        for pattern in project.keep:
            matches = glob(pattern, root_dir=site.source, recursive=True)  # noqa: PTH207 - `**` matches files
            for name in matches:
                source, kept = site.source / name, site.keep / name
                kept.parent.mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, kept, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))
                elif source.exists():
                    shutil.copy2(source, kept)
        # One pattern may match nothing: files come and go along a range.
        if not any(site.keep.iterdir()):
            raise Broken(f"the build left nothing that matches project.keep ({', '.join(project.keep)})")
        return Made()

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        table = self.setup.config.workload
        return launch_command(table, build.folder, shell, timeout, [*self.setup.args, *args])

    def describe(self, commit: str) -> str:
        return f"{self.setup.config.workload.command} {shlex.join(self.setup.args)}".strip()

    def gives_output(self) -> bool:
        return bool(self.setup.config.workload.check)

    def output(self, build: Build, shell: Shell) -> str | None:
        table = self.setup.config.workload
        if not table.check:
            return None
        finished = shell.run(table.check, build.folder, timeout=table.timeout)
        if finished.status in (126, 127):
            finished.checked("workload.check")
        return f"{finished.stdout.strip()}\n{'passed' if finished.status == 0 else 'failed'}"
