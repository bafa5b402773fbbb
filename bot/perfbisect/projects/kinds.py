"""The kinds of project, and the readers of text that know all of them."""

from collections.abc import Sequence
from dataclasses import replace

from perfbisect.git.repository import Repository
from perfbisect.inputs.packages import backend_of_packages
from perfbisect.inputs.pasted_command import CommandReader, PastedCommand
from perfbisect.options import Backend
from perfbisect.projects.custom import CUSTOM
from perfbisect.projects.koboldcpp.project import KOBOLDCPP
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.projects.names import facts_of
from perfbisect.projects.project import Project

# A repository of any kind may be a fork of a built-in project, so the names of all are read everywhere.
_BUILT_IN = (LLAMA_CPP, KOBOLDCPP)
_SPELLINGS = tuple(spelling for project in _BUILT_IN for spelling in project.naming.spellings)
COMMAND_READER = CommandReader([project.programs for project in _BUILT_IN if project.programs], _SPELLINGS)


def _with_every_spelling(project: Project) -> Project:
    return replace(project, naming=replace(project.naming, spellings=_SPELLINGS))


KINDS = {project.kind: _with_every_spelling(project) for project in (KOBOLDCPP, LLAMA_CPP, CUSTOM)}
# KoboldCpp holds a llama.cpp, so it has to be recognised first.
KNOWN = (KINDS["koboldcpp"], KINDS["llama.cpp"])


def detect_project(repository: Repository, commit: str) -> Project | None:
    """Return the built-in project that a commit holds, or None if it holds none."""
    return next((project for project in KNOWN if project.is_own(repository, commit)), None)


def development_branches(repository: Repository, tip: str) -> list[str]:
    """Return the branches, besides the default one, that the project at `tip` makes its changes on."""
    project = detect_project(repository, tip)
    return list(facts_of(project.kind).development_branches) if project else []


def read_command(given: Sequence[str]) -> PastedCommand:
    """Read the words after `--` as a command of any built-in project."""
    return COMMAND_READER.read(given)


def named_backend(text: str) -> Backend | None:
    """Return the backend of the archives, images and executables that the text names, if they agree."""
    return backend_of_packages(text, _SPELLINGS)
