"""Run builds and workloads: limited in time and output, and always cleaned up."""

import os
import re
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import source_from_cache
from pathlib import Path
from typing import TypeVar

import psutil

from perfbisect.errors import Broken, CannotStart, FailureKind, MachineFailure, OutOfBudget
from perfbisect.system import native, processes
from perfbisect.system.files import remove
from perfbisect.system.home import home
from perfbisect.system.locks import free_slot
from perfbisect.system.secrets import hide, note_secrets, shown_command
from perfbisect.system.turn import Turn

MAX_OUTPUT = 64 * 1024 * 1024
LOG_TAIL = 200_000
CAN_TRACE = sys.platform == "linux"

_PIPE_BYTES = 65536
_POLL_SECONDS = 0.05
_LAST_OUTPUT_SECONDS = 0.1  # A child such as `tee` may outlive the command.
_ASK_SECONDS = 120  # A wrapper may have to start a container first.
# Withholding these is hygiene and no boundary: a hostile build can read its parent's environment.
_CREDENTIAL = re.compile(r"^(GH|GITHUB|GITHUB_ENTERPRISE|GH_ENTERPRISE|HF|ACTIONS_\w+|PERFBISECT_\w+)_TOKEN$")
_COLOUR = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\(B)")
_TRACER = Path(__file__).with_name("tracer.py")
_KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")

T = TypeVar("T")
Command = Sequence[str] | str  # A string goes to sh, or on Windows to cmd.
PidCallback = Callable[[int], None]


class Budget:
    """The time that a command of perfbisect may still take."""

    def __init__(self, seconds: float | None = None, reason: str = "The time budget is spent") -> None:
        self._reason = reason
        self._deadline = float("inf") if seconds is None else time.monotonic() + seconds
        self.ran_out = False  # This is also set when only a share has run out.

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        """Raise `OutOfBudget` if the time is up."""
        if time.monotonic() >= self._deadline:
            self.ran_out = True
            raise OutOfBudget(self._reason)

    @contextmanager
    def share(self, part: float) -> Iterator[None]:
        """Allow only this part of the time left. A part of 0 stops the work of other threads."""
        final_deadline = self._deadline
        now = time.monotonic()
        if part:
            self._deadline = now + (final_deadline - now) * part
        else:
            self._deadline = now  # Zero times an unlimited budget is not a number.
        try:
            yield
        finally:
            self._deadline = final_deadline

    def shared_among(self, items: Sequence[T]) -> Iterator[T]:
        """Yield each item, and allow the work on it an equal share of the time that is left."""
        for done, item in enumerate(items):
            with self.share(1 / (len(items) - done)):
                yield item


@dataclass(frozen=True)
class Finished:
    """A command that has run to its end. `log` has the command and the end of its output, without secrets."""

    status: int
    stdout: str
    stderr: str
    seconds: float
    log: str

    def checked(self, what: str) -> "Finished":
        """Return this if the command succeeded. Otherwise raise `Broken`, which calls it `what`."""
        crash = native.abnormal_end(self.status)
        if crash:
            raise Broken(f"{what} {crash}", self.log)
        if self.status:
            raise Broken(f"{what} exited with status {self.status}", self.log)
        return self


@dataclass(frozen=True)
class Shell:
    """Runs commands for one target."""

    env: Mapping[str, str] = field(default_factory=dict)
    wrapper: Sequence[str] = ()
    budget: Budget = field(default_factory=Budget)
    # This gets all the lines that a command prints, once a second.
    on_lines: Callable[[str], None] | None = None
    # Commands do not get these variables.
    unset: Collection[str] = ()
    # This gets what a command prints at once, on another thread, after the name of the stream.
    on_chunk: Callable[[str, bytes], None] | None = None
    # A command that has done its work may go on for these seconds, before it is killed.
    linger: float = 0
    # Commands share the machine as this says, and are timed by its clock.
    turn: Turn = field(default_factory=Turn)
    # Nothing is timed and a failure is an answer, so a program should be asked to say why it fails.
    expects_failures: bool = False

    def variable(self, name: str) -> str | None:
        """Return the value that a variable has in this shell."""
        return self.env.get(name, os.environ.get(name))

    def with_variables(self, **variables: str) -> "Shell":
        return replace(self, env={**self.env, **variables})

    def with_own_programs(self) -> "Shell":
        """Return a shell that also finds the cmake and ninja that are installed beside perfbisect."""
        path = self.variable("PATH") or os.defpath
        return self.with_variables(PATH=path + os.pathsep + sysconfig.get_path("scripts"))

    def loading_from(self, folder: Path) -> "Shell":
        """Return a shell whose programs look for their libraries in `folder` first."""
        # This variable outranks the rpath, and may hold an installed copy of the same libraries.
        folders = str(folder)
        inherited = self.variable(native.LIBRARY_PATH)
        if inherited:
            folders += os.pathsep + inherited
        return self.with_variables(**{native.LIBRARY_PATH: folders})

    def preloading(self, library: str) -> "Shell":
        """Return a shell whose programs load this library before any other. Its path can hold no space."""
        others = self.variable("LD_PRELOAD")
        return self.with_variables(LD_PRELOAD=f"{library} {others}" if others else library)

    @contextmanager
    def with_temporary_folder(self) -> Iterator["Shell"]:
        """Give a shell for a program that would leave its temporary files behind when it is killed."""
        with temporary_folder() as folder:
            yield self.with_variables(TMPDIR=str(folder), TMP=str(folder), TEMP=str(folder))

    def ask(self, *command: str) -> str | None:
        """Return what a tool prints, or None if it is missing, fails or hangs."""
        try:
            finished = self.run(command, Path(tempfile.gettempdir()), timeout=_ASK_SECONDS)
        except (Broken, MachineFailure):
            return None
        if finished.status:
            return None
        return (finished.stdout or finished.stderr).strip()

    def run(
        self,
        command: Command,
        cwd: Path,
        *,
        timeout: float,
        on_poll: PidCallback | None = None,
    ) -> Finished:
        """Run a command to its end, and raise `Broken` if it passes a limit.

        `on_poll` is called with its pid 20 times a second.
        """
        with self.start(command, cwd, timeout=timeout) as process:
            while not process.wait(_POLL_SECONDS):
                if on_poll:
                    on_poll(process.pid)
            return process.finished()

    @contextmanager
    def start(self, command: Command, cwd: Path, *, timeout: float) -> Iterator["Process"]:
        """Start a command. Leaving the block ends it, and all that it started."""
        self.budget.check()
        if isinstance(command, str):
            command = native.shell_words(command)
        words = [*self.wrapper, *command]
        mark = processes.new_mark()
        environment = self._environment(cwd, mark)
        note_secrets([words, self.env], environment)
        earlier_pids = set(psutil.pids())
        process = Process(self, words, cwd, environment, timeout)
        try:
            with self.turn.running(process.pid, mark):
                yield process
                process.ended.wait(self.linger)
        finally:
            if not process.ended.is_set():
                processes.count_orphans_of(process.pid)
            native.kill_tree(process.pid)
            processes.kill_marked(set(psutil.pids()) - earlier_pids, lambda found: found == mark)
            process.close()

    def _environment(self, cwd: Path, mark: str) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not _CREDENTIAL.match(name)}
        environment = {**inherited, **self.env, "PWD": str(cwd), processes.MARK: mark}
        return {name: value for name, value in environment.items() if name not in self.unset}


class Process:
    """A command that `Shell.start` has started."""

    def __init__(
        self,
        shell: Shell,
        words: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        timeout: float,
    ) -> None:
        self._shell = shell
        self._words = words
        self._timeout = timeout
        self.turn = shell.turn
        self.started = self.turn.clock()
        self._ended_at = self.started
        self._lines_sent_at = time.perf_counter()
        self._stdout = _Output("stdout", shell.on_chunk)
        self._stderr = _Output("stderr", shell.on_chunk)
        self._outputs = (self._stdout, self._stderr)
        try:
            self._child = native.start(
                words, cwd, environment, self._stdout.write_end, self._stderr.write_end
            )
        except OSError as error:
            raise CannotStart(words[0], error) from error
        finally:
            os.close(self._stdout.write_end)
            os.close(self._stderr.write_end)
        self.pid = self._child.pid
        self.ended = threading.Event()
        threading.Thread(target=self._await_end, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Wait at most this long, and tell whether it has ended. Call this often: it enforces the limits."""
        has_ended = self.ended.wait(seconds)
        if self._stdout.size + self._stderr.size > MAX_OUTPUT:
            raise Broken(f"it printed more than {MAX_OUTPUT >> 20} MiB", self.log())
        if has_ended:
            return True
        self._shell.budget.check()
        self.turn.check()
        if time.perf_counter() - self._lines_sent_at >= 1:
            self._send_lines()
        if self.turn.clock() - self.started > self._timeout:
            reason = f"it passed its time limit of {self._timeout:.0f} s"
            raise Broken(reason, self.log(), FailureKind.TIME_LIMIT)
        return False

    def log(self) -> str:
        """Return the command and the end of what it has printed so far, without secrets."""
        log = f"$ {shown_command(self._words)}\n"
        for output in self._outputs:
            # Secrets are hidden before the text is cut, or half of one could be left.
            log += hide(plain_text(output.tail(2 * LOG_TAIL)))[-LOG_TAIL:]
        return log

    def output_sizes(self) -> list[int]:
        """Return the bytes so far of stdout and of stderr."""
        return [len(output.tail(MAX_OUTPUT)) for output in self._outputs]

    def printed(self, since: Sequence[int] = (0, 0)) -> str:
        """Return its output after those sizes, also a line that has no end yet."""
        texts = []
        for output, size in zip(self._outputs, since, strict=True):
            texts.append(plain_text(output.tail(MAX_OUTPUT)[size:]))
        return "\n".join(texts)

    def finished(self) -> Finished:
        """Return the outcome of a process that has ended."""
        return Finished(
            status=self._child.returncode,
            stdout=self._stdout.whole_lines(),
            stderr=self._stderr.whole_lines(),
            seconds=self._ended_at - self.started,
            log=self.log(),
        )

    def close(self) -> None:
        self.ended.wait(2)
        self._send_lines()
        for output in self._outputs:
            output.close()

    def _send_lines(self) -> None:
        self._lines_sent_at = time.perf_counter()
        if self._shell.on_lines:
            lines = self._stdout.new_lines() + self._stderr.new_lines()
            self._shell.on_lines(lines.decode(errors="replace"))

    def _await_end(self) -> None:
        self._child.wait()
        self._ended_at = self.turn.clock()
        deadline = time.perf_counter() + _LAST_OUTPUT_SECONDS
        for output in self._outputs:
            output.is_whole.wait(deadline - time.perf_counter())
        self.ended.set()


class _Output:
    """What a process prints to one stream. The caller closes `write_end` once the process has it.

    It is held in memory, since a file would lose some of it unseen: to a full disk, to a size limit, or
    to `> /dev/stdout`, which empties it. Nothing blocks on the pipe, which a child may hold open for ever.
    """

    def __init__(self, name: str, on_chunk: Callable[[str, bytes], None] | None) -> None:
        self._name = name
        self._read_end, self.write_end = native.pipe()
        self._on_chunk = on_chunk
        self._lock = threading.Lock()
        self._is_closing = False
        self._is_open = True
        self._content = bytearray()
        self._new_lines_start = 0
        self.is_whole = threading.Event()  # This is set when every writer has closed its end.
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def size(self) -> int:
        return len(self._content)

    def tail(self, limit: int) -> bytes:
        self._drain()
        with self._lock:
            return bytes(self._content[-limit:])

    def whole_lines(self) -> str:
        """Return all the text, except for a line that something is still writing."""
        is_whole = self.is_whole.is_set()
        text = plain_text(self.tail(MAX_OUTPUT))
        if is_whole:
            return text
        return text[: text.rfind("\n") + 1]

    def new_lines(self) -> bytes:
        """Return the whole lines that have come since the last call."""
        self._drain()
        with self._lock:
            start = self._new_lines_start
            end = max(start, self._content.rfind(b"\n", start) + 1)
            self._new_lines_start = end
            return bytes(self._content[start:end])

    def close(self) -> None:
        self._is_closing = True

    def _follow(self) -> None:
        while not (self._is_closing or self.is_whole.is_set()):
            native.await_pipe(self._read_end)
            if self._drain() < _PIPE_BYTES // 4:
                time.sleep(0.001)  # Waking for each line would take time from the workload.
        with self._lock:
            self._is_open = False
            os.close(self._read_end)

    def _drain(self) -> int:
        """Take what waits in the pipe, and return how many bytes that was."""
        with self._lock:
            size_before = self.size
            while self._is_open and self.size <= MAX_OUTPUT:
                chunk = native.read_pipe(self._read_end, _PIPE_BYTES)
                if chunk is None:
                    break
                if not chunk:
                    self.is_whole.set()
                    break
                self._content += chunk
                if self._on_chunk:
                    self._on_chunk(self._name, chunk)
            return self.size - size_before


def plain_text(raw: bytes) -> str:
    """Return a program's output as text, without colour codes and with plain line ends."""
    return re.sub(r"\r+\n?", "\n", _COLOUR.sub("", raw.decode(errors="replace")))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Give an empty folder in the home. If perfbisect is killed, the next one to ask empties it."""
    with free_slot(home() / "work" / "temporary", ["files"]) as slot:
        folder = slot / "files"
        remove(folder)
        folder.mkdir()
        try:
            yield folder
        finally:
            remove(folder)


@dataclass
class OpenedFiles:
    """The plain files that a command has opened, by their real paths."""

    read: set[Path] = field(default_factory=set)  # These were read or run, and never written.
    written: set[Path] = field(default_factory=set)


@contextmanager
def tracing(shell: Shell, opened: OpenedFiles) -> Iterator[Shell]:
    """Give a shell for one command, and afterwards add the files that it opened to `opened`.

    This needs `CAN_TRACE`. A traced command is too slow to be timed.
    """
    with temporary_folder() as folder:
        listing = folder / "opened"
        listing.touch()
        tracer = [sys.executable, "-I", "-S", str(_TRACER), str(listing)]
        try:
            yield replace(shell, wrapper=[*tracer, *shell.wrapper])
        finally:
            _add_listed_files(listing, opened)


def _add_listed_files(listing: Path, opened: OpenedFiles) -> None:
    """Read a list in the format that `tracer.py` describes."""
    read = set()
    for entry in os.fsdecode(listing.read_bytes()).split("\0"):
        name = entry[1:]
        if entry.startswith("w"):
            opened.written.add(Path(name))
        elif name and not name.startswith(_KERNEL_FOLDERS):
            read.add(Path(name))
    for path in read - opened.written:
        source = _source_of(path)
        if os.path.isfile(source):  # noqa: PTH113 - Path.is_file raises for a folder that we may not enter
            opened.read.add(source)


def _source_of(path: Path) -> Path:
    """Return the source of a compiled Python module, since Python opens only the compiled copy."""
    try:
        return Path(source_from_cache(str(path))).resolve()
    except ValueError:
        return path
