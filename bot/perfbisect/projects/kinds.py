"""The kinds of project, by name."""

from perfbisect.projects.custom import CUSTOM
from perfbisect.projects.koboldcpp.project import KOBOLDCPP
from perfbisect.projects.llama_cpp.project import LLAMA_CPP

# KoboldCpp holds a llama.cpp, so it has to be recognised first.
KNOWN = (KOBOLDCPP, LLAMA_CPP)
KINDS = {project.kind: project for project in (*KNOWN, CUSTOM)}
