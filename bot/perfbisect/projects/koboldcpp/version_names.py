"""How KoboldCpp's releases, packages and programs are named in text that people paste."""

import re

from perfbisect.git.naming import Naming, Package, Spelling, VersionFile
from perfbisect.inputs.packages import package_of
from perfbisect.inputs.pasted_command import Programs
from perfbisect.projects.names import KOBOLDCPP_PROGRAM, SETTINGS_FILES

_PACKAGE = re.compile(r"(?<![\w-])koboldcpp(?P<variant>[_-][\w.-]*\w)", re.I)
_PROGRAM = re.compile(r"koboldcpp(?:[\w-]|\.\d){0,60}(?:\.py|\.exe|\.sh)?$", re.I)


def _packages_in(text: str) -> list[Package]:
    """Return the executables and libraries that the text names. People may add a release to such a name."""
    return [package_of(found[0], found["variant"], is_understood=False) for found in _PACKAGE.finditer(text)]


def _program_named(word: str) -> str:
    return KOBOLDCPP_PROGRAM if _PROGRAM.search(word) else ""


SPELLING = Spelling(
    project_name=r"kobold(?:cpp)?|kcpp",
    packages_in=_packages_in,
    forks=r"croco\S*",
    unversioned_files=r"(?<![\w-])koboldcpp(?![_-]v?\d)[_-][\w.-]*\w|\bkoboldcpp\.exe\b",
)
NAMING = Naming(
    major=1,
    version_file=VersionFile("koboldcpp.py", "KcppVersion", ("concedo_experimental", "concedo")),
    spellings=(SPELLING,),
)
PROGRAMS = Programs(named=_program_named, settings_files=SETTINGS_FILES)
