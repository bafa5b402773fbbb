"""The one seam for running builds and workloads: limited in time and output, and always cleaned up."""

import itertools
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from perfbisect.errors import Broken, MachineFailure, OutOfBudget
from perfbisect.lab import survivors

MAX_OUTPUT = 64 * 1024 * 1024
LOG_TAIL = 200_000
_POLL_SECONDS = 0.05
# Hygiene, not a boundary: a hostile build can read its parent's environment.
_CREDENTIAL = re.compile(r"^(GH|GITHUB|GITHUB_ENTERPRISE|GH_ENTERPRISE|HF|ACTIONS_\w+|PERFBISECT_\w+)_TOKEN$")
_COLOUR = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\(B)")
_serials = itertools.count()

Command = Sequence[str] | str  # a string goes to `sh -c`


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: str
    stderr: str
    seconds: float
    log: str

    def checked(self, what: str) -> "Finished":
        if self.status < 0:
            raise Broken(f"{what} was ended by a signal ({signal.strsignal(-self.status)})", self.log)
        if self.status:
            raise Broken(f"{what} exited with status {self.status}", self.log)
        return self


@dataclass(frozen=True)
class Shell:
    """Runs commands for one target."""

    env: Mapping[str, str] = field(default_factory=dict)
    wrapper: Sequence[str] = ()
    deadline: float | None = None  # on time.monotonic()
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(
        self,
        command: Command,
        cwd: Path,
        *,
        timeout: float,
        env: Mapping[str, str] | None = None,
        watch: Callable[[int], None] | None = None,
    ) -> Finished:
        """Run to the end, calling `watch` with the pid 20 times a second. Raises `Broken` past a limit."""
        with self.start(command, cwd, timeout=timeout, env=env) as process:
            while not process.wait(_POLL_SECONDS):
                if watch:
                    watch(process.pid)
            return process.finished()

    @contextmanager
    def start(
        self, command: Command, cwd: Path, *, timeout: float, env: Mapping[str, str] | None = None
    ) -> Iterator["Process"]:
        """Leaving the block ends the process and all that it started."""
        self.check_budget()
        words = [*self.wrapper, *(["sh", "-c", command] if isinstance(command, str) else command)]
        mark = f"{survivors.owner()}:{next(_serials)}"
        inherited = {name: value for name, value in os.environ.items() if not _CREDENTIAL.match(name)}
        environment = {**inherited, **self.env, **(env or {}), "PWD": str(cwd), survivors.MARK: mark}
        earlier = set(psutil.pids())
        # Files, not pipes: a forked child that holds a pipe open would hang the reader.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = Process(self, words, cwd, environment, (stdout, stderr), timeout)
            try:
                yield process
            finally:
                survivors.kill_group(process.pid)
                survivors.kill_marked(set(psutil.pids()) - earlier, mark.__eq__)
                process.ended.wait(2)

    def check_budget(self) -> None:
        if self.cancelled.is_set():
            raise OutOfBudget("The work was cancelled")
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutOfBudget("The time budget is spent")


class Process:
    def __init__(
        self,
        shell: Shell,
        words: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        files: tuple[IO[bytes], IO[bytes]],
        timeout: float,
    ) -> None:
        self._shell, self._words, self._files, self._timeout = shell, words, files, timeout
        self.started = self._ended_at = time.monotonic()
        try:
            self._child = subprocess.Popen(
                words,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=files[0],
                stderr=files[1],
                start_new_session=True,
            )
        except OSError as error:
            raise MachineFailure(f"Cannot start {words[0]}: {error.strerror}.") from error
        self.pid = self._child.pid
        self.ended = threading.Event()
        threading.Thread(target=self._note_end, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended. Call this often: it is where the limits are enforced."""
        ended = self.ended.wait(seconds)
        if sum(os.fstat(file.fileno()).st_size for file in self._files) > MAX_OUTPUT:
            raise Broken(f"it printed more than {MAX_OUTPUT >> 20} MiB", self.log())
        if not ended:
            self._shell.check_budget()
            if time.monotonic() - self.started > self._timeout:
                raise Broken(f"it passed its time limit of {self._timeout:.0f} s", self.log())
        return ended

    def log(self) -> str:
        """The command, and the end of what it has printed so far."""
        return f"$ {shlex.join(self._words)}\n" + "".join(_text(file, LOG_TAIL) for file in self._files)

    def finished(self) -> Finished:
        stdout, stderr = (_text(file, MAX_OUTPUT) for file in self._files)
        return Finished(self._child.returncode, stdout, stderr, self._ended_at - self.started, self.log())

    def _note_end(self) -> None:
        self._child.wait()
        self._ended_at = time.monotonic()
        self.ended.set()


def plain_text(raw: bytes) -> str:
    """Output without colour codes, and with plain line ends."""
    return re.sub(r"\r+\n?", "\n", _COLOUR.sub("", raw.decode(errors="replace")))


def _text(file: IO[bytes], limit: int) -> str:
    size = os.fstat(file.fileno()).st_size
    return plain_text(os.pread(file.fileno(), min(size, limit), max(0, size - limit)))
