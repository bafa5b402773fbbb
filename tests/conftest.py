import gc
import os
import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import cmake
import pytest

from perfbisect.system import other_work
from perfbisect.workloads.server import Server
from tests.support.ggufs import small_shapes  # noqa: F401
from tests.support.repos import Repo
from tests.support.toy import Toy, run_cli

TOOLS = Path(os.environ.get("PERFBISECT_TEST_TOOLS", Path(__file__).parent.parent / ".tools")) / "bin"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow"):
        return
    cases, kept, left_out = Counter(), [], []
    for item in items:
        cases[item.function] += 1
        mark = item.get_closest_marker("slow")
        is_left_out = mark and cases[item.function] > mark.kwargs.get("keep", 0)
        (left_out if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # or each collection walks through all that was imported


def pytest_xdist_auto_num_workers():
    return os.cpu_count() + 1  # the tests often wait for another process


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """Keep fixtures that outlive a test out of the developer's own home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFBISECT_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test its own home, config folder and measuring lock, and no token."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("PATH", cmake.CMAKE_BIN_DIR, prepend=os.pathsep)  # its wrapper starts a Python
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("VK_DRIVER_FILES", os.devnull)  # or a developer's GPU would become the target
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setattr(other_work, "_LONGEST_BURST_SECONDS", 0)  # the other tests are not worth waiting for
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "GH_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "repo")


@pytest.fixture
def toy(repo):
    return Toy(repo)


@pytest.fixture
def cli(capsys):
    return partial(run_cli, capsys)


@pytest.fixture(scope="session")
def tool():
    """Find an outside program. Its tests are skipped without it, except under .ci/run."""

    def find(name):
        path = shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
        if not path:
            stop = pytest.fail if os.environ.get("PERFBISECT_TEST_ALL") else pytest.skip
            stop(f"{name} is not installed")
        return path

    return find


@pytest.fixture
def cxx_and_make(tool):
    tool("c++")
    tool("make")


@pytest.fixture
def server_output(monkeypatch):
    """Gives all that the last server printed."""
    seen, printed = [], Server.printed
    monkeypatch.setattr(Server, "printed", lambda server: seen.append(printed(server)) or seen[-1])
    return lambda: seen[-1]
