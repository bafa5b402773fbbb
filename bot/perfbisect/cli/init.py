"""perfbisect init: writes what is missing, overwrites nothing, and says what is left."""

import os
import textwrap
from contextlib import closing, suppress
from pathlib import Path

from perfbisect.cli.failures import printable
from perfbisect.config import Config, is_our_config, load_config, users_token
from perfbisect.errors import BadInput
from perfbisect.git.clones import is_url
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.repository import open_repository
from perfbisect.github.api import ApiError, GitHubClient
from perfbisect.github.issues import repository_at
from perfbisect.options import Options
from perfbisect.projects.kinds import KINDS, KNOWN
from perfbisect.setup.files import new_config, shipped_files, target_tables
from perfbisect.setup.steps import Server, steps
from perfbisect.system.files import write_whole
from perfbisect.system.home import home
from perfbisect.system.secrets import without_credentials

_CONFIG = "config.toml"
_PUBLIC = (
    "any pull request can run code on its runners. Keep them in a private repository: "
    "see docs/bot-private-runners.md in perfbisect."
)


def run_init(options: Options) -> int:
    git, top = _work_tree(options.repo)
    files, has_config = shipped_files(), os.path.lexists(top / _CONFIG)
    names = [*files, _CONFIG]
    if has_config and not is_our_config(top / _CONFIG) and (top / _CONFIG).read_bytes().strip():
        raise BadInput(
            f"{top / _CONFIG} is another program's, and the workflows read perfbisect's from there. "
            "Set the bot up in a repository of its own."
        )
    config = load_config(top / _CONFIG) if has_config else None
    if not config:
        files[_CONFIG] = new_config(_project_url(git, top, options), options)
    for name, text in files.items():
        print(_write(top, name, text))
    if config:
        print(f"Kept {_CONFIG}.")
    config = config or load_config(top / _CONFIG)
    if ignored := git.ask("-C", str(top), "check-ignore", "--", *names):
        print(f"\nGit ignores some of them. Add those with:\n  git add --force {' '.join(ignored.split())}")
    if not any(table.runs_on for table in config.targets.values()):
        print(f"\nNo target in it has runs_on. For this machine, add:\n\n{target_tables(options)}", end="")
    _print_steps(config, names, _server(git), holds_perfbisect=(top / "bot/perfbisect").is_dir())
    return 0


def _work_tree(given: str | None) -> tuple[Git, Path]:
    folder = Path(given or ".").expanduser().absolute()
    if not is_url(given or "") and folder.is_dir():
        with suppress(GitFailed):
            git = Git(folder, bare=False, as_user=True)
            return git, Path(os.fsdecode(git.run("rev-parse", "--show-toplevel")[:-1]))
    raise BadInput(
        f"{without_credentials(given or str(folder))} is not in a git clone. "
        "Run init in the repository that is to have the bot."
    )


def _project_url(git: Git, top: Path, options: Options) -> str | None:
    """None if the repository is the project."""
    if options.project == "custom":
        raise BadInput(f"Describe a custom project in {_CONFIG} first (docs/custom.md), and run init again.")
    if git.ask("rev-parse", "--verify", "--quiet", "HEAD"):
        with closing(open_repository(str(top), home())) as here:
            own = (project for project in KNOWN if project.is_own(here, here.default_tip))
            if any(options.project in (None, project.kind) for project in own):
                return None
    return KINDS[options.project or "llama.cpp"].home_url


def _write(top: Path, name: str, text: str) -> str:
    path = top / name
    if not os.path.lexists(path):
        write_whole(path, text.encode())
        return f"Wrote {name}."
    if path.is_file() and path.read_text(encoding="utf-8-sig", errors="replace") == text:
        return f"{name} is up to date."
    return f"Kept {name}, which differs from this version's. To replace it, delete it and run init again."


def _server(git: Git) -> Server | None:
    name = repository_at(git.ask("config", "--get", "remote.origin.url") or "")
    if not (token := users_token()):
        print("\nWith GITHUB_TOKEN set, init also checks which of the steps below are done.")
        return None
    if not name:
        print("\nNothing is checked, since the remote `origin` is not on the server of GITHUB_API_URL.")
        return None
    server = Server(GitHubClient(token), name)
    try:
        facts = server.get("")
    except ApiError as error:
        print(printable(f"\nNothing is checked: {error} Check GITHUB_TOKEN."))
        return None
    if facts is None:
        print(f"\nNothing is checked, since the token sees no repository {name}.")
    elif facts.get("private") is False:
        print(f"\nWarning: {name} is public, so {_PUBLIC}")
    return None if facts is None else server


def _print_steps(config: Config, files: list[str], server: Server | None, *, holds_perfbisect: bool) -> None:
    found = list(steps(config, files, server, holds_perfbisect=holds_perfbisect))
    if done := [f"- {step.state}" for step in found if step.is_done]:
        print(printable("\n".join(["\nDone:", *done])))
    left = [f"{step.state} {step.todo}".strip() for step in found if not step.is_done]
    print("\nLeft to do:" if left else "\nNothing is left to do.")
    for number, text in enumerate([*left, "Comment `/perfbisect help` on any issue."] if left else [], 1):
        print(printable(f"{number}. {textwrap.indent(text, '   ').lstrip()}"))
    if not server:
        print(f"\nIf this repository is public, {_PUBLIC}")
