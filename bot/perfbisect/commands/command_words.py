"""Writes the command that repeats a run, and reads it back from a result."""

import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from perfbisect.git.working_tree import is_snapshot
from perfbisect.machine.facts import HIDDEN, publishable
from perfbisect.models.choice import HUB, TWIN, with_lowercase_prefix
from perfbisect.options import SYNTAX, Options, field_name
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.result import (
    Result,
)
from perfbisect.system.secrets import STARS, shown_command
from perfbisect.workloads.workload import Workload


def command_line(kind: str, request: Request, commits: CommitRange, benchmark: Workload) -> str:
    """Return the command that repeats a run, without this machine's paths or the user's secrets."""
    if request.words[:1] == ("demo",):
        return "perfbisect demo"
    words = [
        "perfbisect",
        *_verb_and_versions(kind, request, commits),
        *_option_words(request.options, commits),
    ]
    args = []
    for name, value in request.options.variables:
        shown = STARS if publishable(name, value) == HIDDEN else value
        args.append(f"{name}={shown}")
    args += replace(benchmark, options=request.options).shown_args()
    if args:
        words += ["--", *args]
    return shown_command(words)


def _verb_and_versions(kind: str, request: Request, commits: CommitRange) -> list[str]:
    good = commits.good[:12]
    bad = commits.bad[:12]
    if kind == "check":
        if good == bad or is_snapshot(commits.repository, commits.bad):
            return ["check", "--base", good]  # It is the working tree that is checked.
        return ["check", bad, "--base", good]
    versions = [bad] if request.looks_back or good == bad else [good, bad]
    return ["compare", *versions] if kind == "compare" else versions


def _option_words(options: Options, commits: CommitRange) -> list[str]:
    """Return the options that a reproduction needs, where they are not at their defaults."""
    repository = commits.repository
    public = {
        "--repo": repository.name if options.repo and repository.clone.url else None,
        "--model": _without_folder(options.model) if options.model else options.model,
        "--devices": ",".join(map(str, options.devices)) if options.devices else (),
    }
    defaults = Options()
    words = []
    for flag, syntax in SYNTAX.items():
        value = public.get(flag, getattr(options, field_name(flag)))
        if "reproduction" not in syntax.uses or value == getattr(defaults, field_name(flag)):
            continue
        values = value if isinstance(value, tuple) else (value,)
        for each in values:
            words += _flag_words(flag, each)
    return words


def _flag_words(flag: str, value: object) -> list[str]:
    if value is True:
        return [flag]
    text = value.name if isinstance(value, Path) else str(value)
    if flag == "--cmake":
        return [f"{flag}={text}"]  # It is attached, since a CMake option may start with a hyphen.
    return [flag, text]


def _without_folder(model: str) -> str:
    model = with_lowercase_prefix(model)
    if model.startswith(TWIN):
        return TWIN + _without_folder(model.removeprefix(TWIN))
    return model if model.startswith(HUB) else Path(model).name


def command_options(result: Result) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the options of a result's command, each with its value, and the workload's arguments.

    A switch has an empty value. A result from elsewhere may hold any text, which then gives nothing.
    """
    try:
        words = shlex.split(result.command)
    except ValueError:
        return [], []
    end = words.index("--") if "--" in words else len(words)
    options = []
    for word, following in pairwise([*words[:end], ""]):
        flag, equals, attached = word.partition("=")
        if flag not in SYNTAX:
            continue
        if not SYNTAX[flag].value:
            options.append((flag, ""))
        else:
            options.append((flag, attached if equals else following))
    return options, words[end + 1 :]
