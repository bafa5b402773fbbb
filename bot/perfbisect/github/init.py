"""`perfbisect init`: write the files that the bot lacks, overwrite nothing, and say what is left to do."""

import json
import os
import re
import textwrap
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from urllib.parse import quote

from perfbisect.config import CONFIG_FILE, Config, is_our_config, load_config, users_token
from perfbisect.errors import BadInput
from perfbisect.git.clones import is_url
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.repository import open_repository
from perfbisect.github.issues import repository_at
from perfbisect.github_client import ApiError, GitHubClient
from perfbisect.machine.targets import check_devices, resolve_targets
from perfbisect.options import Options
from perfbisect.projects.kinds import KNOWN
from perfbisect.projects.names import DEFAULT_KIND, facts_of
from perfbisect.report.document import printable_lines
from perfbisect.system.files import write_whole
from perfbisect.system.home import home
from perfbisect.system.secrets import without_credentials

# Each file of the repository is a copy of one in perfbisect's folder of workflows.
_COPIES = {
    ".github/workflows/perfbisect.yml": "perfbisect.yml",
    ".github/workflows/perfbisect-watch.yml": "perfbisect-watch.yml",
    ".github/actions/perfbisect/action.yml": "perfbisect/action.yml",
    ".github/actions/perfbisect/requirements.txt": "perfbisect/requirements.txt",
}
_END_OF_CONFIG = """
[github]
pull_requests = false # true lets `/perfbisect check` build a pull request's code on the runners

# What `perfbisect watch` measures on each target. Without any, the default model.
# [watch.workloads.moe]
# model = "generated:moe-q4_k_m"
# args = ["-fa", "1"]
"""
_RISK_IF_PUBLIC = (
    "any pull request can run code on its runners. Keep them in a private repository: "
    "see docs/bot-private-runners.md in perfbisect."
)
_GPU_BRANDS = ("nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "intel")
_PAGE_SIZE = 30  # GitHub lists no more variables than this at once.


@dataclass(frozen=True)
class _Task:
    """Something that the user has to do once. `state` is what GitHub says of it, if it was asked."""

    instruction: str
    state: str = ""
    is_done: bool = False


@dataclass(frozen=True)
class _Remote:
    """A repository on GitHub, of which init only reads the settings."""

    api: GitHubClient
    name: str

    def get(self, path: str) -> dict[str, Any] | None:
        """Return what is at a path below the repository, or None if nothing is."""
        try:
            return self.api.get(f"/repos/{self.name}{path}", attempts=2)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def items(self, path: str, key: str) -> list[dict[str, Any]]:
        """Return a listing. Raise `ApiError` if the token may not read it, which GitHub may tell by a 404."""
        full_path = f"/repos/{self.name}{path}"
        return self.api.call(lambda: self.api.counted_items(full_path, key, _PAGE_SIZE), attempts=2)


def run_init(options: Options) -> int:
    """Set the bot up in the clone that --repo names, or in the one that we are in."""
    git, top = _find_work_tree(options.repo)
    config = _write_files(git, top, options)
    file_names = [*_COPIES, CONFIG_FILE]
    if ignored := git.ask("-C", str(top), "check-ignore", "--", *file_names):
        print(f"\nGit ignores some of them. Add those with:\n  git add --force {' '.join(ignored.split())}")
    if not any(table.runs_on for table in config.targets.values()):
        print(f"\nNo target in it has runs_on. For this machine, add:\n\n{_target_tables(options)}", end="")

    remote = _connect(git)
    tasks = [_push_task(file_names, remote)]
    if not (top / "bot/perfbisect").is_dir():
        tasks.append(_source_task(remote))
    tasks += _runner_tasks(config, remote)
    if remote:
        tasks += _branch_tasks(config, remote)
    tasks.append(_watch_task(remote))
    _print_tasks(tasks)
    if not remote:
        print(f"\nIf this repository is public, {_RISK_IF_PUBLIC}")
    return 0


def _find_work_tree(named: str | None) -> tuple[Git, Path]:
    folder = Path(named or ".").expanduser().absolute()
    if not is_url(named or "") and folder.is_dir():
        with suppress(GitFailed):
            git = Git(folder, bare=False, as_user=True)
            top = git.run("rev-parse", "--show-toplevel").removesuffix(b"\n")
            return git, Path(os.fsdecode(top))
    raise BadInput(
        f"{without_credentials(named or str(folder))} is not in a git clone. "
        "Run init in the repository that is to have the bot."
    )


def _write_files(git: Git, top: Path, options: Options) -> Config:
    """Write the files that are missing, and return the config. A refusal comes before any is written."""
    config_path = top / CONFIG_FILE
    files = _shipped_files()
    kept_config = None
    if os.path.lexists(config_path):
        if not is_our_config(config_path) and config_path.read_bytes().strip():
            raise BadInput(
                f"{config_path} is another program's, and the workflows read perfbisect's from there. "
                "Set the bot up in a repository of its own."
            )
        kept_config = load_config(config_path)
    else:
        files[CONFIG_FILE] = _new_config(_project_url(git, top, options), options)
    for name, text in files.items():
        _write_if_missing(top, name, text)
    if kept_config is None:
        return load_config(config_path)
    print(f"Kept {CONFIG_FILE}.")
    return kept_config


def _shipped_files() -> dict[str, str]:
    """Return the text of each file to copy. A wheel has them in the package, and a checkout at its top."""
    package = Path(__file__).parents[1]
    folder = package / "workflows"
    if not folder.is_dir():
        folder = package.parents[1] / "workflows"
    return {copy: (folder / source).read_text(encoding="utf-8") for copy, source in _COPIES.items()}


def _write_if_missing(top: Path, name: str, text: str) -> None:
    path = top / name
    if not os.path.lexists(path):
        write_whole(path, text.encode())
        print(f"Wrote {name}.")
    elif path.is_file() and path.read_text(encoding="utf-8-sig", errors="replace") == text:
        print(f"{name} is up to date.")
    else:
        print(f"Kept {name}, which differs from this version's. To replace it, delete it and run init again.")


def _project_url(git: Git, top: Path, options: Options) -> str | None:
    """Return the URL of the project to measure, or None if this repository is that project."""
    if options.project == "custom":
        raise BadInput(
            f"Describe a custom project in {CONFIG_FILE} first (docs/custom.md), and run init again."
        )
    if git.ask("rev-parse", "--verify", "--quiet", "HEAD"):
        with closing(open_repository(str(top), home())) as here:
            for project in KNOWN:
                if options.project in (None, project.kind) and project.is_own(here, here.default_tip):
                    return None
    return facts_of(options.project or DEFAULT_KIND).home_url


def _new_config(project_url: str | None, options: Options) -> str:
    text = "# For perfbisect.\n\n"
    if project_url:
        text += f"[project]\nrepo = {json.dumps(project_url)} # leave out to measure this repository\n\n"
    return text + _target_tables(options) + _END_OF_CONFIG


def _target_tables(options: Options) -> str:
    """Return the config's tables for this machine.

    One card of each model is a target, and so are all of that model together. Given devices are one target.
    """
    [target] = resolve_targets(Config(), options)
    check_devices(target, strict=False)
    if options.devices or not target.gpus:
        name = _gpu_model(target.gpus[0].name) if target.gpus else target.backend
        return _target_table(name, target.backend, list(options.devices))
    indices_by_model: dict[str, list[int]] = {}
    for index, gpu in enumerate(target.gpus):
        indices_by_model.setdefault(_gpu_model(gpu.name) or target.backend, []).append(index)
    if target.backend == "vulkan" and not target.visible:
        # Left to itself, ggml's Vulkan takes these cards. Its indices count other devices too.
        return _target_table(next(iter(indices_by_model)), target.backend, [])
    tables = []
    for name, indices in indices_by_model.items():
        tables.append(_target_table(name, target.backend, indices[:1]))
        if len(indices) > 1:
            tables.append(_target_table(name, target.backend, indices))
    return "\n".join(tables)


def _target_table(name: str, backend: str, devices: list[int]) -> str:
    if len(devices) > 1:
        name += f"x{len(devices)}"
    table = f'[targets.{name}]\nbackend = "{backend}"\n'
    if devices:
        table += f"devices = {devices}\n"
    return table + f'runs_on = ["self-hosted", "{name}"] # the labels of its runner\n'


def _gpu_model(full_name: str) -> str:
    """Return the model alone from a GPU's name, such as h100, rtx-4090 or mi300x."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(.*?\)", "", full_name.lower()))
    kept = [word for word in words if word not in _GPU_BRANDS and not re.fullmatch(r"\d+gb|hbm\w*", word)]
    return "-".join(kept)[:40]


def _connect(git: Git) -> _Remote | None:
    """Return the repository that `origin` names, or say why it cannot be asked and return None."""
    name = repository_at(git.ask("config", "--get", "remote.origin.url") or "")
    token = users_token()
    if not token:
        print("\nWith GITHUB_TOKEN set, init also checks which of the steps below are done.")
        return None
    if not name:
        print("\nNothing is checked, since the remote `origin` is not on the server of GITHUB_API_URL.")
        return None
    remote = _Remote(GitHubClient(token), name)
    try:
        settings = remote.get("")
    except ApiError as error:
        print(f"\nNothing is checked: {printable_lines(str(error))} Check GITHUB_TOKEN.")
        return None
    if settings is None:
        print(f"\nNothing is checked, since the token sees no repository {name}.")
        return None
    if settings.get("private") is False:
        print(f"\nWarning: {name} is public, so {_RISK_IF_PUBLIC}")
    return remote


def _unchecked(instruction: str, error: ApiError) -> _Task:
    state = f"Not checked: {error}"
    if error.refused:
        state += " The token may lack the right to read that."
    return _Task(instruction, state)


def _push_task(file_names: list[str], remote: _Remote | None) -> _Task:
    instruction = "Commit these files, and push them to the default branch."
    if not remote:
        return _Task(instruction)
    try:
        missing = [name for name in file_names if not remote.get(f"/contents/{quote(name)}")]
    except ApiError as error:
        return _unchecked(instruction, error)
    if missing:
        return _Task(instruction, f"The default branch lacks {', '.join(missing)}.")
    return _Task(instruction, "The files are on the default branch.", is_done=True)


def _source_task(remote: _Remote | None) -> _Task:
    command = f"gh variable set PERFBISECT_SOURCE --body '{_own_source()}'"
    instruction = f"Say where jobs install perfbisect from:\n  {command}"
    return _variable_task("PERFBISECT_SOURCE", instruction, remote)


def _own_source() -> str:
    """Return where this copy of perfbisect came from if pip has noted a git URL, or else a pattern."""
    origin = json.loads(distribution("perfbisect").read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    if commit and re.fullmatch(r"https://[^\s']+", origin["url"]):
        return f"git+{without_credentials(origin['url'])}@{commit}"
    return "git+https://github.com/OWNER/perfbisect@COMMIT"


def _watch_task(remote: _Remote | None) -> _Task:
    instruction = "To watch the branch every night:\n  gh variable set PERFBISECT_WATCH --body true"
    return _variable_task("PERFBISECT_WATCH", instruction, remote, wanted="true")


def _variable_task(name: str, instruction: str, remote: _Remote | None, wanted: str | None = None) -> _Task:
    if not remote:
        return _Task(instruction)
    try:
        value = _read_variable(name, remote)
    except ApiError as error:
        return _unchecked(instruction, error)
    if not value:
        return _Task(instruction, f"{name} is not set.")
    if wanted and value.lower() != wanted:
        return _Task(instruction, f"{name} is not `{wanted}`.")
    return _Task(instruction, f"{name} is set.", is_done=True)


def _read_variable(name: str, remote: _Remote) -> str | None:
    variables = remote.items("/actions/variables", "variables")
    with suppress(ApiError):  # A person's repository has no organization.
        variables += remote.items("/actions/organization-variables", "variables")
    for variable in variables:
        if variable.get("name", "").upper() == name:
            return variable.get("value")
    return None


def _runner_tasks(config: Config, remote: _Remote | None) -> list[_Task]:
    instructions = {}
    for target, table in config.targets.items():
        if table.runs_on:
            instructions[target] = (
                f"Add a runner for {target}, under Settings > Actions > Runners, "
                f"with the labels {', '.join(table.runs_on)}."
            )
    if not remote:
        return [_Task(instruction) for instruction in instructions.values()]
    try:
        runners = remote.items("/actions/runners", "runners")
    except ApiError as error:
        return [_unchecked(instruction, error) for instruction in instructions.values()]
    tasks = []
    for target, instruction in instructions.items():
        fitting = [runner for runner in runners if _has_labels(runner, config.targets[target].runs_on)]
        if not fitting:
            state = "None of the repository's own has them all. An organisation's are not listed."
            tasks.append(_Task(instruction, state))
        elif all(runner.get("status") == "offline" for runner in fitting):
            state = f"A runner has the labels of {target}, but it is offline."
            tasks.append(_Task(f"Start the runner for {target}.", state))
        else:
            tasks.append(_Task(instruction, f"A runner has the labels of {target}.", is_done=True))
    return tasks


def _has_labels(runner: dict[str, Any], wanted: list[str]) -> bool:
    labels = {label["name"].lower() for label in runner.get("labels") or []}
    return all(label.lower() in labels for label in wanted)


def _branch_tasks(config: Config, remote: _Remote) -> list[_Task]:
    branches = list(dict.fromkeys(filter(None, [*config.github.branches, config.watch.branch])))
    project = repository_at(config.project.repo) if config.project.repo else remote.name
    if project:
        return [_branch_task(branch, _Remote(remote.api, project)) for branch in branches]
    return [
        _Task(f"Make sure that project.repo has the branch {branch}.", "It is on another server.")
        for branch in branches
    ]


def _branch_task(branch: str, project: _Remote) -> _Task:
    instruction = f"Correct the branch {branch} in config.toml, or push it."
    try:
        found = project.get(f"/branches/{quote(branch, safe='')}")
    except ApiError as error:
        return _unchecked(instruction, error)
    if not found:
        return _Task(instruction, f"{project.name} has no branch {branch}.")
    return _Task(instruction, f"{project.name} has the branch {branch}.", is_done=True)


def _print_tasks(tasks: list[_Task]) -> None:
    done = [task for task in tasks if task.is_done]
    if done:
        print("\nDone:")
    for task in done:
        print(printable_lines(f"- {task.state}"))
    left = [f"{task.state} {task.instruction}".strip() for task in tasks if not task.is_done]
    if not left:
        print("\nNothing is left to do.")
        return
    print("\nLeft to do:")
    for number, text in enumerate([*left, "Comment `/perfbisect help` on any issue."], start=1):
        print(printable_lines(f"{number}. {textwrap.indent(text, '   ').lstrip()}"))
