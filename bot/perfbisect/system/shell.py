"""The one seam for running builds and workloads: limited in time and output, and always cleaned up."""

import itertools
import os
import re
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from perfbisect.errors import Broken, CannotStart, FailureKind, MachineFailure
from perfbisect.system import output, processes
from perfbisect.system.budget import Budget
from perfbisect.system.files import remove
from perfbisect.system.home import home
from perfbisect.system.locks import free_slot
from perfbisect.system.native import native
from perfbisect.system.secrets import hide, note_secrets, shown_command

MAX_OUTPUT = output.MAX_OUTPUT
LOG_TAIL = 200_000
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 0.1  # for a child that outlives the command, such as a `tee`
# Hygiene, not a boundary: a hostile build can read its parent's environment.
_CREDENTIAL = re.compile(r"^(GH|GITHUB|GITHUB_ENTERPRISE|GH_ENTERPRISE|HF|ACTIONS_\w+|PERFBISECT_\w+)_TOKEN$")
_COLOUR = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\(B)")
_QUESTION_SECONDS = 120  # a wrapper may have to start a container first
_serials = itertools.count()

CommandLine = Sequence[str] | str  # a string goes to sh, or on Windows to cmd
Watch = Callable[[int], None]


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: str
    stderr: str
    seconds: float
    log: str

    def checked(self, what: str) -> "Finished":
        if end := native.abnormal_end(self.status):
            raise Broken(f"{what} {end}", self.log)
        if self.status:
            raise Broken(f"{what} exited with status {self.status}", self.log)
        return self


@dataclass(frozen=True)
class Shell:
    """Runs commands for one target."""

    env: Mapping[str, str] = field(default_factory=dict)
    wrapper: Sequence[str] = ()
    budget: Budget = field(default_factory=Budget)
    hear: Callable[[str], None] | None = None  # gets all the lines that a command prints, once a second
    unset: Collection[str] = ()  # variables that commands do not get
    tap: Callable[[bytes], None] | None = None  # gets what they print at once, on another thread
    linger: float = 0  # seconds that one which has done its work may go on, before it is killed

    def variable(self, name: str) -> str | None:
        return self.env.get(name, os.environ.get(name))

    def with_variables(self, **variables: str) -> "Shell":
        return replace(self, env={**self.env, **variables})

    def with_own_programs(self) -> "Shell":
        """The cmake and ninja wheels install beside perfbisect, which need not be on PATH."""
        folders = (self.variable("PATH") or os.defpath, sysconfig.get_path("scripts"))
        return self.with_variables(PATH=os.pathsep.join(folders))

    def loading_from(self, folder: Path) -> "Shell":
        """Programs find their libraries in `folder` first."""
        # This variable outranks the rpath, and may hold an installed copy of the same libraries.
        folders = filter(None, (str(folder), self.variable(native.LIBRARY_PATH)))
        return self.with_variables(**{native.LIBRARY_PATH: os.pathsep.join(folders)})

    @contextmanager
    def with_temporary_folder(self) -> Iterator["Shell"]:
        """For a program that would leave its temporary files behind when it is killed."""
        with temporary_folder() as folder:
            yield self.with_variables(**dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(folder)))

    def ask(self, *command: str) -> str | None:
        """What a tool prints. None if it is missing, fails or hangs."""
        try:
            finished = self.run(command, Path(tempfile.gettempdir()), timeout=_QUESTION_SECONDS)
        except (Broken, MachineFailure):
            return None
        return None if finished.status else (finished.stdout or finished.stderr).strip()

    def run(
        self,
        command: CommandLine,
        cwd: Path,
        *,
        timeout: float,
        on_poll: Watch | None = None,
        watch: Watch | None = None,
    ) -> Finished:
        """Run to the end, calling `watch` with the pid 20 times a second. Raises `Broken` past a limit."""
        watch = watch or on_poll
        with self.start(command, cwd, timeout=timeout) as process:
            while not process.wait(_POLL_SECONDS):
                if watch:
                    watch(process.pid)
            return process.finished()

    @contextmanager
    def start(self, command: CommandLine, cwd: Path, *, timeout: float) -> Iterator["Process"]:
        """Leaving the block ends the process and all that it started."""
        self.budget.check()
        words = [*self.wrapper, *(native.shell_words(command) if isinstance(command, str) else command)]
        mark = f"{processes.owner()}:{next(_serials)}"
        inherited = {name: value for name, value in os.environ.items() if not _CREDENTIAL.match(name)}
        environment = {**inherited, **self.env, "PWD": str(cwd), processes.MARK: mark}
        environment = {name: value for name, value in environment.items() if name not in self.unset}
        note_secrets([words, self.env], environment)
        earlier = set(psutil.pids())
        process = Process(self, words, cwd, environment, timeout)
        try:
            yield process
            process.ended.wait(self.linger)
        finally:
            native.kill_tree(process.pid)
            processes.kill_marked(set(psutil.pids()) - earlier, mark.__eq__)
            process.close()


class Process:
    def __init__(
        self,
        shell: Shell,
        words: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        timeout: float,
    ) -> None:
        self._shell, self._words, self._timeout = shell, words, timeout
        self.started = self._ended_at = self._heard_at = time.perf_counter()
        self._outputs = out, err = output.Output(shell.tap), output.Output(shell.tap)
        try:
            self._child = native.start(words, cwd, environment, out.writing, err.writing)
        except OSError as error:
            raise CannotStart(words[0], error) from error
        finally:
            os.close(out.writing)
            os.close(err.writing)
        self.pid = self._child.pid
        self.ended = threading.Event()
        threading.Thread(target=self._note_end, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended. Call this often: it is where the limits are enforced."""
        ended = self.ended.wait(seconds)
        if sum(each.size for each in self._outputs) > MAX_OUTPUT:
            raise Broken(f"it printed more than {MAX_OUTPUT >> 20} MiB", self.log())
        if not ended:
            self._shell.budget.check()
            if time.perf_counter() - self._heard_at >= 1:
                self._pass_on()
            if time.perf_counter() - self.started > self._timeout:
                reason = f"it passed its time limit of {self._timeout:.0f} s"
                raise Broken(reason, self.log(), FailureKind.TIME_LIMIT)
        return ended

    def log(self) -> str:
        """The command, and the end of what it has printed so far."""
        # Hidden before it is cut, or half a secret could be left.
        tails = (hide(plain_text(each.tail(2 * LOG_TAIL)))[-LOG_TAIL:] for each in self._outputs)
        return f"$ {shown_command(self._words)}\n{''.join(tails)}"

    def output_sizes(self) -> list[int]:
        """Return the bytes so far of stdout and of stderr."""
        return [len(each.tail(MAX_OUTPUT)) for each in self._outputs]

    def printed(self, since: Sequence[int] = (0, 0)) -> str:
        """Return its output after those sizes, also a line that has no end yet."""
        streams = [each.tail(MAX_OUTPUT)[size:] for each, size in zip(self._outputs, since, strict=True)]
        return "\n".join(map(plain_text, streams))

    def finished(self) -> Finished:
        stdout, stderr = map(_whole_lines, self._outputs)
        return Finished(self._child.returncode, stdout, stderr, self._ended_at - self.started, self.log())

    def close(self) -> None:
        self.ended.wait(2)
        self._pass_on()
        for each in self._outputs:
            each.close()

    def _pass_on(self) -> None:
        self._heard_at = time.perf_counter()
        if self._shell.hear:
            self._shell.hear(b"".join(each.new_lines() for each in self._outputs).decode(errors="replace"))

    def _note_end(self) -> None:
        self._child.wait()
        self._ended_at = time.perf_counter()
        for each in self._outputs:
            each.is_whole.wait(self._ended_at + _LAST_WORDS_SECONDS - time.perf_counter())
        self.ended.set()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """If perfbisect is killed, the next one to ask empties it."""
    with free_slot(home() / "work" / "temporary", ["files"]) as slot:
        remove(folder := slot / "files")
        folder.mkdir()
        try:
            yield folder
        finally:
            remove(folder)


def plain_text(raw: bytes) -> str:
    """Output without colour codes, and with plain line ends."""
    return re.sub(r"\r+\n?", "\n", _COLOUR.sub("", raw.decode(errors="replace")))


def _whole_lines(printed: output.Output) -> str:
    """Without a line that something is still writing."""
    is_whole = printed.is_whole.is_set()
    text = plain_text(printed.tail(MAX_OUTPUT))
    return text if is_whole else text[: text.rfind("\n") + 1]
