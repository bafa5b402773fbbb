"""Builds that read alike because they all run one copy from elsewhere are refused, and no others."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what a launch reads")

CONFIG = """[project]
repo = "repo"
build = '''{build}'''
keep = ["{keep}"]
[workload]
command = '''{command}'''
[[workload.metrics]]
name = "speed"
pattern = 'speed: (?P<value>[0-9.]+)'
better = "higher"
"""
PYTHON = f"{sys.executable} -S"


def sources(speed, note=""):
    return {
        "bench.sh": f"echo speed: {speed}.00 # {note}\n",
        "bench.c": f'#include <stdio.h>\nint main(void) {{ puts("speed: {speed}.00"); }} // {note}\n',
        "lib/work.py": f"print('speed: {speed}.00') # {note}\n",
    }


@pytest.fixture
def project(repo, tmp_path, monkeypatch):
    """Makes a config, and a base whose files are edited in the clone. `$OUT` is a folder outside of it."""
    (tmp_path / "outside").mkdir()
    monkeypatch.setenv("OUT", str(tmp_path / "outside"))
    monkeypatch.setenv("CLONE", str(repo.path))
    monkeypatch.setenv("PATH", str(tmp_path / "outside"), prepend=":")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def make(build, command, keep="*", change=None):
        (tmp_path / "config.toml").write_text(CONFIG.format(build=build, keep=keep, command=command))
        unchanged = {"driver.sh": 'sh "$1"\n', "main.py": "import work\n", "data": "1\n"}
        repo.commit("Base", sources(100) | unchanged)
        for name, text in (change or sources(50)).items():
            (repo.path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("build", "command", "keep"),
    [
        ("cp lib/work.py $OUT", f"PYTHONPATH=$OUT {PYTHON} main.py", "*"),
        ("cc bench.c -o $OUT/installed", "installed", "data"),
        ("sed s/echo/'env echo'/ bench.sh > $OUT/made", "sh driver.sh $OUT/made", "*"),
        ("d=$(mktemp -dp $OUT); cp bench.sh $d/a; ln -sfn $d $OUT/now", "cd $OUT/now; sh a", "data"),
        ("test -e $OUT/bench.sh || cp bench.sh $OUT", "cd $OUT; sh bench.sh", "*"),
    ],
    ids=["a module", "a program on PATH", "a generated file", "a link to the latest", "only if missing"],
)
@pytest.mark.slow(keep=2)
def test_a_build_that_installs_elsewhere_is_refused_each_time(project, repo, cli, tool, build, command, keep):
    tool("cc")
    project(build, command, keep)
    repo.commit("Slower", sources(50))
    for words in (["main~1", "main"], ["main~1", "main"], ["compare", "main~1", "main"]):
        ran = cli(*words)
        assert (ran.status, ran.out) == (2, "") and "/outside/" in ran.err


@pytest.mark.parametrize(
    ("build", "command", "cause"),
    [
        ("true", "sh $CLONE/bench.sh", "own bench.sh"),
        ("true", f"PYTHONPATH=$CLONE/lib {PYTHON} main.py", "own lib/work.py"),
        ("true", "cd $CLONE && sh driver.sh bench.sh", "own bench.sh"),
        ("true", f"cat bench.c > /dev/null; PYTHONPATH=$CLONE/lib {PYTHON} main.py", "own lib/work.py"),
        ("cc bench.c -o bench", "$CLONE/bench", "own bench"),
        ("cc $CLONE/bench.c -o bench", "./bench", "project.build"),
    ],
    ids=["a script", "an editable install", "cd", "beside its own", "a program built there", "the build"],
)
@pytest.mark.slow(keep=2)
def test_a_check_that_runs_the_working_copy_is_refused(project, repo, cli, tool, build, command, cause):
    project(build, command)
    (repo.path / ".git/info/exclude").write_text("bench\n__pycache__\n")
    subprocess.run([tool("cc"), "bench.c", "-o", "bench"], cwd=repo.path, check=True)
    ran = cli("check", "--repo", repo.path)
    assert (ran.status, ran.out) == (2, "") and cause in ran.err


@pytest.mark.parametrize(
    ("build", "command", "change"),
    [
        ("true", "cat $CLONE/data; sh $CLONE/driver.sh bench.sh", sources(100, "tidied")),
        ("cp data $OUT; date +%N >> $OUT/log", "cat $OUT/data; sh bench.sh", sources(100, "tidied")),
        ("true", "sh $CLONE/driver.sh bench.sh", sources(100, "tidied") | {"driver.sh": "sh $1\n"}),
        ("true", "sh $CLONE/new.sh", {"new.sh": "sh bench.sh\n"}),
        ("cp $CLONE/data more", "sh $CLONE/driver.sh bench.sh", {"notes": "", "bench.c": ""}),
        ("ln -sf $PWD/bench.sh $OUT/linked", "sh $OUT/linked", sources(100, "tidied")),
    ],
    ids=["driver and data", "the same data", "a changed driver", "a new driver", "unrelated", "a link back"],
)
@pytest.mark.slow(keep=2)
def test_a_healthy_project_passes(project, repo, cli, build, command, change):
    project(build, command, change=change)
    ran = cli("check", "--repo", repo.path)
    assert ran.status == 0, ran.err


@pytest.mark.parametrize(
    ("changed", "installed", "module", "status"),
    [
        ("pkg/__init__.py", "pkg/__init__.py", "pkg", 2),
        ("tools/random.py", "other.py", "random", 0),
        ("src/pkg/new.py", "pkg/__init__.py", "pkg", 2),
        ("src/single.py", "single.py", "single", 2),
        ("spaced/core.py", "spaced/core.py", "spaced.core", 2),
        ("utils/__init__.py", "other/utils/__init__.py", "other.utils", 0),
        ("pkg/unused.py", "other/__init__.py", "other", 0),
    ],
)
@pytest.mark.slow(keep=2)
def test_an_installed_release_is_told_from_a_namesake(
    project, repo, cli, tmp_path, changed, installed, module, status
):
    packages = {"pkg/__init__.py": "", "src/pkg/__init__.py": ""} if "pkg" in changed else {}
    benchmark = f"import {module}\nprint('speed: 100.00')\n"
    repo.commit("Add a benchmark", packages | {changed: "size = 1\n", "benchmarks/b.py": benchmark})
    for name in (installed, "other/__init__.py"):
        (tmp_path / "outside" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "outside" / name).write_text("release = 0.9\n")
    project("true", f"PYTHONPATH=$OUT {PYTHON} benchmarks/b.py", change={changed: "size = 2\n"})
    ran = cli("check", "--repo", repo.path)
    assert ran.status == status, ran.err
    assert (f"own {changed}" in ran.err) == (status == 2)


def test_an_earlier_release_of_any_file_is_refused(project, repo, cli, tmp_path):
    repo.commit("Release", sources(90))
    (tmp_path / "outside/bench.sh").write_text(sources(90)["bench.sh"])
    project("true", "cd $OUT; sh bench.sh")
    ran = cli("check", "--repo", repo.path)
    assert ran.status == 2 and "own bench.sh" in ran.err
