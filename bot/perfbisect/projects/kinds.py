"""The kinds of project, by name."""

from perfbisect.projects.base import Project
from perfbisect.projects.custom import Custom
from perfbisect.projects.koboldcpp.project import KoboldCpp
from perfbisect.projects.llama_cpp.project import LlamaCpp

# KoboldCpp holds a llama.cpp, so it has to be recognised first.
KNOWN: tuple[type[Project], ...] = (KoboldCpp, LlamaCpp)
_ALL: tuple[type[Project], ...] = (*KNOWN, Custom)
KINDS = {project.kind: project for project in _ALL}
