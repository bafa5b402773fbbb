"""Runs git so that neither the user's settings nor their environment change what it does."""

import errno
import functools
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfbisect.errors import BadInput, MachineFailure, PerfbisectError
from perfbisect.system.native import native
from perfbisect.system.secrets import without_credentials

# Without git, importing GitPython would raise; `_version` gives the better message.
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
import git

OLDEST_GIT = (2, 30)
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
# The inherited variables that say how to find git, the user's settings or a server.
_KEPT = re.compile(r"GIT_(SSH|SSL|PROXY|HTTP|EXEC_PATH|CONFIG_|ALLOW_PROTOCOL|PYTHON_)")


class GitFailed(PerfbisectError):
    def __init__(self, command: str, status: int, stdout: bytes, stderr: str) -> None:
        self.status = status
        self.stdout = stdout
        self.stderr = without_credentials(stderr.strip())
        super().__init__(f"git {command} failed: {self.reason}")

    @property
    def reason(self) -> str:
        """Git's first complaint."""
        found = re.search(r"^(?:fatal|error): (.*)", self.stderr, re.MULTILINE)
        return found[1] if found else self.stderr.partition("\n")[0] or f"status {self.status}"


class Git(git.Git):
    """GitPython's command runner, sealed off. `as_user` lets the user's credentials and proxies in."""

    def __init__(
        self,
        folder: Path,
        *,
        bare: bool = True,
        as_user: bool = False,
        settings: Sequence[tuple[str, str]] = (),
    ) -> None:
        super().__init__(folder)
        parameters = " ".join(_quoted(f"{key}={value}") for key, value in (*_SETTINGS, *settings))
        env = _NO_PROMPTS | ({"GIT_DIR": str(folder)} if bare else {})
        version = _version()
        if as_user:
            parameters = f"{os.environ.get('GIT_CONFIG_PARAMETERS', '')} {parameters}".lstrip()
        else:
            env |= {"GIT_CONFIG_GLOBAL": _NO_FILE, "GIT_CONFIG_COUNT": "0"}
            env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
            if version < (2, 32):  # which brought GIT_CONFIG_GLOBAL
                env |= {"HOME": _NO_FILE, "XDG_CONFIG_HOME": _NO_FILE}
        self.update_environment(**env, GIT_CONFIG_PARAMETERS=parameters)

    def execute(self, command: Any, **options: Any) -> Any:  # type: ignore[override]
        ours = self.environment().keys() | options.get("env", {}).keys()
        unset = [n for n in os.environ if n.startswith("GIT_") and not _KEPT.match(n) and n not in ours]
        if options.get("as_process"):
            options["start_new_session"] = True  # the object reader outlives Ctrl-C, for the last report
        return super().execute(native.without_variables(command, unset), **options)

    def run(self, *args: str, stdin: bytes | None = None, env: Mapping[str, str] | None = None) -> bytes:
        with tempfile.TemporaryFile() as stream:
            stream.write(stdin or b"")
            stream.seek(0)
            status, stdout, stderr = self.execute(
                ["git", *args],
                istream=stream,
                env=env or {},
                with_extended_output=True,
                with_exceptions=False,
                stdout_as_string=False,
                strip_newline_in_stdout=False,
            )
        if status == 0:
            return bytes(stdout)
        failure = GitFailed(args[0], status, stdout, as_text(os.fsencode(stderr)))
        if status < 0 or any(os.strerror(n) in stderr for n in (errno.ENOSPC, errno.EDQUOT, errno.EIO)):
            raise MachineFailure(f"{failure}. Check the disk and the memory, and run the command again.")
        raise failure

    def text(self, *args: str, stdin: bytes | None = None, env: Mapping[str, str] | None = None) -> str:
        return as_text(self.run(*args, stdin=stdin, env=env)).removesuffix("\n")

    def ask(self, *args: str) -> str | None:
        """For the commands that say no with status 1."""
        try:
            return self.text(*args)
        except GitFailed as failure:
            if failure.status != 1:
                raise
            return None


def as_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


@functools.cache
def _version() -> tuple[int, ...]:
    try:
        printed = str(git.Git().execute(["git", "version"]))
    except git.CommandError:
        raise BadInput("git is not installed, or does not start. Install git 2.30 or later.") from None
    version = tuple(int(number) for number in re.findall(r"\d+", printed)[:2])
    if version < OLDEST_GIT:
        raise BadInput(f"This is {printed}. Install git 2.30 or later.")
    return version
