"""One project on one target: where things are built and launched, and how that is going."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from perfbisect.bisection.builder import Builder
from perfbisect.bisection.events import Progress
from perfbisect.bisection.workshop import Workshop
from perfbisect.errors import Broken
from perfbisect.lab.home import digest
from perfbisect.lab.machine import fingerprint
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Build, Incomplete, Project
from perfbisect.stats.protocol import Stage

T = TypeVar("T")

# Typical of a clear step; they only feed forecasts.
LAUNCHES_A_PROBE = 8
LAUNCHES_BESIDES = 40


@dataclass
class Account:
    """The work of one target of one run, on any number of stations."""

    name: str
    owner: str = ""
    step: str | None = None  # overrides the search's own name for what it does
    stage: Stage | None = None
    launches: int = 0
    new_launches: int = 0
    launch_seconds: list[float] = field(default_factory=list)
    build_seconds: list[float] = field(default_factory=list)

    def seconds_left(self) -> float | None:
        if not (self.stage and self.launch_seconds) or self.step or self.stage.for_more:
            return None
        probes = math.log2(max(self.stage.commits_left, 1))
        build = self.build_seconds[-4:] or [0]
        launch = self.launch_seconds[-20:]
        launches = probes * LAUNCHES_A_PROBE + LAUNCHES_BESIDES / 2
        return probes * sum(build) / len(build) + launches * sum(launch) / len(launch)


class Station:
    def __init__(self, workshop: Workshop, project: Project, account: Account) -> None:
        self.workshop, self.project, self.account = workshop, project, account
        self.target = project.setup.target
        self.builder = Builder(workshop, project)
        setup = project.setup
        # All that could change a launch.
        self.key = digest(
            self.builder.family,
            fingerprint(self.target),
            self.target.env,
            setup.config.workload.model_dump(exclude={"check", "timeout"}, exclude_defaults=True),
            setup.model and setup.model.sha256,
            [setup.args, project.shown_args(), setup.workload, setup.prompt_tokens, setup.gen_tokens],
            [setup.request, setup.metric, setup.all_metrics],
            [text for _, text in workshop.patches],
        )

    def variant(self, **changes: Any) -> "Station":
        """The same, with some fields of the setup changed."""
        return Station(
            self.workshop, type(self.project)(replace(self.project.setup, **changes)), self.account
        )

    def shell(self) -> Shell:
        return self.workshop.shell(self.target)

    def obtain(self, commits: Mapping[str, str], *, retry_failure: bool = False) -> list[Build | Broken]:
        """The build of each tree, made at its commit where there is none yet."""
        find = self.builder.find
        missing = {tree: sha for tree, sha in commits.items() if not find(tree, retry_failure=retry_failure)}
        if missing:
            scope = self.workshop.scope
            names = (
                scope.label(sha) + " (modified)" * (tree != scope.repository.tree(sha))
                for tree, sha in missing.items()
            )
            self.say(f"building {', '.join(names)}")
            started = time.monotonic()
            with self.spending("building"):
                self.builder.compile(missing, self.account.owner)
            self.account.build_seconds += [(time.monotonic() - started) / len(missing)] * len(missing)
        return [find(tree) or Broken("it was not built") for tree in commits]

    def complete(self, build: Build, lack: Incomplete) -> None:
        self.say(f"adding kernels to {self.workshop.scope.label(build.commit)}")
        with self.spending("building"):
            self.builder.complete(build, lack, self.account.owner)

    def using(self, tree: str, commit: str, use: Callable[[Build], T]) -> T:
        """Do something unmeasured with a build. Raises `Broken`."""
        while True:
            [build] = self.obtain({tree: commit})
            if isinstance(build, Broken):
                raise build
            try:
                with self.workshop.machine(measuring=False):
                    return use(build)
            except Incomplete as lack:
                self.complete(build, lack)

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            name = (
                f"{self.account.step}: {activity}"
                if self.account.step in ("upstream", "explain")
                else activity
            )
            self.workshop.journal.tally(self.account.owner, "seconds", name, time.monotonic() - started)

    def say(self, doing: str) -> None:
        account, scope = self.account, self.workshop.scope
        stage = account.stage or Stage("reproduce", scope.good, scope.bad, len(scope.line) - 1)
        self.workshop.listener(
            Progress(
                target=account.name,
                step=account.step or ("look for more" if stage.for_more else stage.purpose),
                doing=doing,
                low=scope.label(stage.low),
                high=scope.label(stage.high),
                commits_left=stage.commits_left,
                builds=self.workshop.journal.builds_of(account.owner),
                launches=account.launches,
                seconds_left=account.seconds_left(),
            )
        )
