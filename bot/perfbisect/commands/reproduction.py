"""The command that repeats a run, without this machine's paths or the user's secrets."""

from dataclasses import replace
from pathlib import Path

from perfbisect.git.working_tree import is_snapshot
from perfbisect.machine.facts import HIDDEN, publishable
from perfbisect.models.choice import HUB, TWIN, with_lowercase_prefix
from perfbisect.options import SYNTAX, Options, field_name
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.system.secrets import STARS, shown_command
from perfbisect.workloads.workload import Workload


def command_line(kind: str, request: Request, commits: CommitRange, benchmark: Workload) -> str:
    if request.words[:1] == ("demo",):
        return "perfbisect demo"
    options, model = request.options, request.options.model
    public = {
        "--repo": commits.repository.name if options.repo and commits.repository.clone.url else None,
        "--model": model and _without_folder(model),
        "--devices": ",".join(map(str, options.devices)) or (),
    }
    words = ["perfbisect", *_question(kind, request, commits)]
    for flag, syntax in SYNTAX.items():
        value = public.get(flag, getattr(options, field_name(flag)))
        if "reproduction" in syntax.uses and value != getattr(Options(), field_name(flag)):
            for each in value if isinstance(value, tuple) else [value]:
                given = [flag] if each is True else [flag, each.name if isinstance(each, Path) else str(each)]
                # Attached, since a CMake option may start with a hyphen.
                words += ["=".join(given)] if flag == "--cmake" else given
    args = [f"{name}={STARS if publishable(name, x) == HIDDEN else x}" for name, x in options.variables]
    args += replace(benchmark, options=options).shown_args()
    return shown_command([*words, *["--"] * bool(args), *args])


def _question(kind: str, request: Request, commits: CommitRange) -> list[str]:
    good, bad = commits.good[:12], commits.bad[:12]
    if kind == "check":
        is_files = good == bad or is_snapshot(commits.repository, commits.bad)
        return [kind, *[bad] * (not is_files), "--base", good]
    return [*[kind] * (kind == "compare"), *([bad] if request.looks_back else dict.fromkeys((good, bad)))]


def _without_folder(model: str) -> str:
    if (model := with_lowercase_prefix(model)).startswith(TWIN):
        return TWIN + _without_folder(model.removeprefix(TWIN))
    return model if model.startswith(HUB) else Path(model).name
