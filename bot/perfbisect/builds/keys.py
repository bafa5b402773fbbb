"""What sets builds apart. Each key comes with a twin that also names the clone.

Runs and failed builds go by the twins. So did all builds of journal 1, which are renamed when first needed.
"""

from perfbisect.builds.source import BuildSource
from perfbisect.digest import digest
from perfbisect.journal.journal import Journal
from perfbisect.system import host

_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "HIPFLAGS", "LDFLAGS", "SOURCE_DATE_EPOCH")


def settings_key(source: BuildSource, journal: Journal) -> str:
    """Names the builds that cost about the same, without asking any compiler."""
    project = source.kind
    if project == "custom":  # told apart by their first commit
        tip = source.repository.default_tip
        project = source.repository.git("rev-list", "--max-parents=0", "--first-parent", tip, "--")
    key = digest(project, source.settings())
    journal.rename_key(_clone_settings_key(source), key)
    return key


def build_keys(source: BuildSource) -> tuple[str, str]:
    """Names the builds that differ only in their tree."""
    shell = source.target.shell
    tools = source.toolchain(), [*map(shell.variable, _VARIABLES)], shell.wrapper, host.cpu_name()
    return digest(source.kind, source.settings(), *tools), digest(_clone_settings_key(source), *tools)


def _clone_settings_key(source: BuildSource) -> str:
    return digest(source.repository.key, source.kind, source.settings())
