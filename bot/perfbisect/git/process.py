"""Runs git so that neither the user's settings nor their environment change what it does."""

import errno
import functools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from perfbisect.errors import BadInput, MachineFailure, PerfbisectError
from perfbisect.system import native
from perfbisect.system.secrets import without_credentials

# Without git, importing GitPython would raise. `_git_version` gives a better message.
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
import git

Settings = Sequence[tuple[str, str]]  # keys and values of git's config

OLDEST_GIT = (2, 30)
_FIRST_WITH_GIT_CONFIG_GLOBAL = (2, 32)
_NO_FILE = "/dev/null"  # git knows it by this name on Windows too
_SETTINGS = (
    *native.GIT_SETTINGS,
    ("core.hooksPath", _NO_FILE),
    ("core.fsmonitor", ""),
    ("core.attributesFile", _NO_FILE),
    ("core.excludesFile", _NO_FILE),
    ("core.logAllRefUpdates", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("fetch.unpackLimit", "1"),  # a pack arrives whole or not at all
    ("http.lowSpeedLimit", "1"),
    ("http.lowSpeedTime", "120"),
)
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS": "false",
    "SSH_ASKPASS_REQUIRE": "force",
}
_NO_USER_CONFIG = {
    "GIT_CONFIG_GLOBAL": _NO_FILE,
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
}
# These variables say how to find git, the user's settings or a server, so git may inherit them.
_INHERITED = re.compile(r"GIT_(SSH|SSL|PROXY|HTTP|EXEC_PATH|CONFIG_|ALLOW_PROTOCOL|PYTHON_)")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


class GitFailed(PerfbisectError):
    """A git command exited with a status other than 0."""

    def __init__(self, command: str, status: int, stderr: str) -> None:
        self.status = status
        self.stderr = without_credentials(stderr.strip())
        super().__init__(f"git {command} failed: {self.reason}")

    @property
    def reason(self) -> str:
        """Return git's first complaint."""
        if complaint := re.search(r"^(?:fatal|error): (.*)", self.stderr, re.MULTILINE):
            return complaint[1]
        if self.stderr:
            return self.stderr.partition("\n")[0]
        return f"status {self.status}"


class Git(git.Git):
    """GitPython's command runner, sealed off from the user's settings.

    `folder` is a git folder, or with `bare=False` any folder of a clone. `as_user` lets the user's own
    config in, with their credentials and proxies.
    """

    def __init__(
        self, folder: Path, *, bare: bool = True, as_user: bool = False, settings: Settings = ()
    ) -> None:
        super().__init__(folder)
        version = _git_version()
        parameters = [_quoted(f"{key}={value}") for key, value in (*_SETTINGS, *settings)]
        env = dict(_NO_PROMPTS)
        if bare:
            env["GIT_DIR"] = str(folder)
        if as_user:
            if inherited := os.environ.get("GIT_CONFIG_PARAMETERS", "").strip():
                parameters.insert(0, inherited)
        else:
            env |= _NO_USER_CONFIG
            if version < _FIRST_WITH_GIT_CONFIG_GLOBAL:
                env |= {"HOME": _NO_FILE, "XDG_CONFIG_HOME": _NO_FILE}
        self.update_environment(**env, GIT_CONFIG_PARAMETERS=" ".join(parameters))

    def execute(self, command: Any, **options: Any) -> Any:  # type: ignore[override]
        """Start a command as GitPython does, but without the user's `GIT_*` variables."""
        set_by_us = self.environment().keys() | options.get("env", {}).keys()
        unwanted = [
            name
            for name in os.environ
            if name.startswith("GIT_") and not _INHERITED.match(name) and name not in set_by_us
        ]
        if options.get("as_process"):
            options["start_new_session"] = True  # The object reader outlives Ctrl-C, for the last report.
        return super().execute(native.without_variables(command, unwanted), **options)

    def run(self, *args: str, stdin: bytes | None = None, env: Mapping[str, str] | None = None) -> bytes:
        """Return a command's output. Raise `GitFailed`, or `MachineFailure` if the machine is at fault."""
        with _as_file(stdin or b"") as input_file:
            status, stdout, stderr = self.execute(
                ["git", *args],
                istream=input_file,
                env=env or {},
                with_extended_output=True,
                with_exceptions=False,
                stdout_as_string=False,
                strip_newline_in_stdout=False,
            )
        if status == 0:
            return bytes(stdout)
        failure = GitFailed(args[0], status, as_text(os.fsencode(stderr)))
        was_killed = status < 0
        # Git has no exit code for an error of the disk, but it prints the system's own text for it.
        if was_killed or any(os.strerror(number) in stderr for number in _DISK_ERRORS):
            raise MachineFailure(f"{failure}. Check the disk and the memory, and run the command again.")
        raise failure

    def text(self, *args: str, stdin: bytes | None = None, env: Mapping[str, str] | None = None) -> str:
        """Return a command's output as text, without its last newline."""
        return as_text(self.run(*args, stdin=stdin, env=env)).removesuffix("\n")

    def ask(self, *args: str) -> str | None:
        """Return a command's output as text, or None if the command says no by exiting with status 1."""
        try:
            return self.text(*args)
        except GitFailed as failure:
            if failure.status != 1:
                raise
            return None

    @contextmanager
    def stream(self, *args: str, stdin: bytes) -> Iterator[IO[bytes]]:
        """Yield a command's output while it runs. A failure shows only as an early end of the output."""
        with _as_file(stdin) as input_file:
            running = self.execute(["git", *args], istream=input_file, as_process=True)
            with running.proc as process:
                process.stderr.close()  # Nobody reads it, and a full pipe would block the command.
                yield process.stdout


def as_text(data: bytes) -> str:
    """Decode what git printed. Bytes that are not UTF-8 become backslash escapes."""
    return data.decode(errors="backslashreplace")


def split_at_nuls(output: bytes) -> list[bytes]:
    """Return the fields of a command's output with `-z`, each of which ends in a NUL."""
    return output.split(b"\0")[:-1]


def parse_setting(entry: str) -> tuple[str, str]:
    """Return the key and the value of one entry of `git config --list -z`."""
    key, _, value = entry.partition("\n")
    return key, value


@contextmanager
def _as_file(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


def _quoted(text: str) -> str:
    """Quote the text as `GIT_CONFIG_PARAMETERS` needs it, which is always in single quotes."""
    return "'" + text.replace("'", "'\\''") + "'"


@functools.cache
def _git_version() -> tuple[int, ...]:
    """Return git's major and minor version. Raise `BadInput` if git is missing or too old."""
    try:
        printed = str(git.Git().execute(["git", "version"]))
    except git.CommandError:
        raise BadInput("git is not installed, or does not start. Install git 2.30 or later.") from None
    version = tuple(int(number) for number in re.findall(r"\d+", printed)[:2])
    if version < OLDEST_GIT:
        raise BadInput(f"This is {printed}. Install git 2.30 or later.")
    return version
