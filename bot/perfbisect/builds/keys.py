"""What sets builds apart."""

from dataclasses import dataclass

from perfbisect.builds.source import BuildSource
from perfbisect.digest import digest
from perfbisect.system import host

_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "HIPFLAGS", "LDFLAGS", "SOURCE_DATE_EPOCH")


@dataclass(frozen=True)
class BuildKeys:
    """Each key has a twin that also names the clone. Runs go by those, as builds did in journal 1."""

    settings_key: str  # builds that cost about the same; known without a compiler
    clone_settings_key: str
    build_key: str = ""  # builds that differ only in their tree
    clone_build_key: str = ""


def build_keys(source: BuildSource, kind: str, commit: str, *, ask_toolchain: bool = True) -> BuildKeys:
    repository, settings, shell = source.repository, source.settings(), source.target.shell
    # Custom projects are told apart by their first commit.
    project = (
        repository.git("rev-list", "--max-parents=0", "--first-parent", commit, "--")
        if kind == "custom"
        else kind
    )
    settings_key, clone_key = digest(project, settings), digest(repository.key, kind, settings)
    if not ask_toolchain:
        return BuildKeys(settings_key, clone_key)
    tools = source.toolchain(), [*map(shell.variable, _VARIABLES)], shell.wrapper, host.cpu_name()
    return BuildKeys(settings_key, clone_key, digest(kind, settings, *tools), digest(clone_key, *tools))
