"""What all the targets of one command share."""

import os
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.bisection.events import Listener, Notice
from perfbisect.bisection.request import Request
from perfbisect.bisection.scope import Scope, open_scope
from perfbisect.history.trees import check_patch, patched
from perfbisect.lab import locks
from perfbisect.lab.home import home, in_use
from perfbisect.lab.journal import Journal
from perfbisect.lab.shell import Shell
from perfbisect.lab.store import Store, home_store
from perfbisect.lab.survivors import reap_orphans
from perfbisect.lab.targets import Target


@dataclass
class Workshop:
    request: Request
    scope: Scope
    listener: Listener
    journal: Journal
    store: Store
    patches: list[tuple[str, bytes]]
    deadline: float | None
    claims: ExitStack
    cancelled: threading.Event = field(default_factory=threading.Event)
    _patched: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    _said_waiting: bool = False

    def shell(self, target: Target) -> Shell:
        # The cmake and ninja wheels install beside perfbisect, which need not be on PATH.
        path = [target.env.get("PATH", os.environ.get("PATH", os.defpath)), sysconfig.get_path("scripts")]
        env = {**target.env, "PATH": os.pathsep.join(path)}
        return Shell(env, target.table.wrapper, self.deadline, self.cancelled)

    def patch(self, treeish: str) -> tuple[str, list[str]]:
        """The tree to build for this one, and the patches that applied."""
        if treeish not in self._patched:
            tree = self.scope.repository.tree(treeish)
            applied: list[str] = []
            for name, text in self.patches:
                if changed := patched(self.scope.repository, tree, text):
                    tree, applied = changed, [*applied, name]
            self._patched[treeish] = tree, applied
        return self._patched[treeish]

    def machine(self, *, measuring: bool) -> AbstractContextManager[None]:
        return locks.machine(self._waiter(), measuring=measuring)

    def claim(self, owner: str) -> None:
        """The same command in another terminal waits, and then finds the work done."""
        self.claims.enter_context(locks.locked(home() / "claims" / owner, self._waiter()))

    def _waiter(self) -> Callable[[], None]:
        started = time.monotonic()

        def waiting() -> None:
            Shell(deadline=self.deadline).check_budget()
            if not self._said_waiting and time.monotonic() - started > 2:
                self._said_waiting = True
                self.listener(Notice("Waiting for another perfbisect run on this machine."))

        return waiting

    @contextmanager
    def share_of_budget(self, parts: float) -> Iterator[None]:
        """Use only one of `parts` equal parts of the time left."""
        whole = self.deadline
        if whole is not None:
            self.deadline = time.monotonic() + (whole - time.monotonic()) / parts
        try:
            yield
        finally:
            self.deadline = whole


@contextmanager
def open_workshop(request: Request, listener: Listener, *, ordered: bool) -> Iterator[Workshop]:
    deadline = None if request.budget is None else time.monotonic() + request.budget
    scope = open_scope(request, ordered=ordered)
    with in_use(lambda: None), closing(scope.repository), closing(Journal(home())) as journal:
        for text in scope.resolutions + scope.notices:
            listener(Notice(text))
        patches = [(path.name, check_patch(scope.repository, path)) for path in request.patches]
        if orphans := reap_orphans():
            listener(Notice(f"Ended {orphans} processes that a killed run had left behind."))
        store = home_store(request.config.cache.max_size)
        try:
            with ExitStack() as claims:
                yield Workshop(request, scope, listener, journal, store, patches, deadline, claims)
        finally:
            store.release()
            store.trim()


def run_folder(run: str) -> Path:
    """Holds a run's logs, patches and reports."""
    return home() / "runs" / run
