"""A library of the same name on the loader's path does not stand in for a build's own."""

import io
import subprocess
import sys
import zipfile

import pytest

from perfbisect.system import native
from tests.builds.test_isolation import LIBRARY, bisect, speeds  # noqa: F401
from tests.releases.conftest import history, run, server  # noqa: F401
from tests.support import llama_standin as llama
from tests.support.published import zipped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its libraries are ELF files")
SPEED_OF_THE_STANDIN = llama.speed(1000, 7)["src/speed.c"].replace('#include "llama.h"', "")


def compile_library(source, path):
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


@pytest.fixture
def install(tmp_path, monkeypatch, tool):
    tool("cc")
    monkeypatch.setenv(native.LIBRARY_PATH, f"/nowhere:{tmp_path / 'installed'}")
    return lambda name, source: compile_library(source, tmp_path / "installed" / name)


def generation(ran):
    (metric,) = (each for each in ran.target["metrics"] if each["metric"] == "tg32")
    return round(metric["before"]), round(metric["after"])


def test_a_compiled_llama_cpp_loads_its_own(repo, cli, install, tmp_path):
    install("libllama.so", SPEED_OF_THE_STANDIN)
    good = llama.start(repo)
    bad = repo.commit("Slow down", llama.speed(1000, 70))
    ran = cli("compare", good, bad, "--repo", repo.path, "--model", llama.model(tmp_path), "--json")
    assert generation(ran) == (100, 70)


def test_a_published_llama_cpp_loads_its_own(history, run, server, install, tmp_path):  # noqa: F811
    install("libggml.so", "int speed(void) { return 7; }")
    for number, speed in ((1, 100), (20, 70)):
        own = compile_library(f"int speed(void) {{ return {speed}; }}", tmp_path / "own" / "libggml.so")
        archive = history.archive(number, speed='__import__("ctypes").CDLL("libggml.so").speed()')
        with zipfile.ZipFile(io.BytesIO(archive)) as listed:
            files = {name: listed.read(name) for name in listed.namelist()}
        files["build/bin/libggml.so"] = own.read_bytes()
        server.publish(f"b{number}", history.name(number), zipped(files))
    assert generation(run("compare", "b1", "b20")) == (100, 70)


def test_a_custom_build_loads_its_own(bisect, install):  # noqa: F811
    install("libs.so.1", "int speed(void) { return 7; }")
    ran = bisect(f"out=$PWD/out; {LIBRARY}", "bench out/*.so", "./bench")
    assert (ran.status, speeds(ran)) == (0, (100, 80))
