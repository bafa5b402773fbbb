"""A launch reaches its own build, as it was built, and nothing of any other."""

import json
import tarfile
from contextlib import closing

import pytest

from perfbisect.builds.store import Stamp, Store
from perfbisect.system.home import home
from tests.release.scene import HERE

CONFIG = """[project]
repo = "repo"
build = '''{build}'''
keep = {keep}
[workload]
command = '''{command}'''
[[workload.metrics]]
name = "speed"
pattern = 'speed: (?P<value>\\d+)'
better = "higher"
"""
MAIN = '#include <stdio.h>\nint speed(void);\nint main(void) { printf("speed: %d\\n", speed()); }\n'
LIBRARY = (
    "mkdir -p $out && cc -shared -fPIC -Wl,-soname,libs.so.1 -o $out/libs.so.1.0 s.c && "
    "ln -sf libs.so.1.0 $out/libs.so.1 && ln -sf libs.so.1 $out/libs.so && "
    "cc main.c -L$out -ls -Wl,-rpath,$out -o bench"
)


@pytest.fixture
def bisect(repo, cli, tmp_path):
    """Of two commits, the second slower."""
    for speed in (100, 80):
        library = f"int speed(void) {{ return {speed}; }}\n"
        repo.commit("Next", {"main.c": MAIN, "s.c": library, "said": f"speed: {speed}\n"})

    def run(build, keep, command):
        text = CONFIG.format(build=build, keep=json.dumps(keep.split()), command=command)
        (tmp_path / "config.toml").write_text(text)
        return cli("main~1", "main", "--json")

    return run


def speeds(ran):
    (metric,) = ran.target["metrics"]
    return round(metric["before"]), round(metric["after"])


@pytest.mark.parametrize(
    ("build", "keep", "command"),
    [
        (f"out=$PWD/out; {LIBRARY}", "bench out/*.so", "./bench"),
        ('echo "cat $PWD/said" > run', "run said", "sh run"),
        ("mkdir o; ln -s $PWD/said o/a; ln -s gone o/b; ln -s . o/c; ln said o/d", "o", "cat o/a o/d"),
        ("true", "said", "cat said; echo speed: 1 > said"),
        ("true", "said", "cat said >> all; cat all; echo speed: 1 >> all"),
        ("mkdir o; cp said o/$(printf 'caf\\351')", "o", "cat o/*"),
    ],
    ids=["rpath", "script", "links", "overwrites", "leaves a file", "Latin-1 name"],
)
@pytest.mark.slow(keep=2)
def test_each_launch_reads_its_own_build(bisect, tool, build, keep, command):
    tool("cc")
    ran = bisect(build, keep, command)
    assert (ran.status, speeds(ran)) == (0, (100, 80))


@pytest.mark.parametrize("place", ["$PWD", "$PWD/../build", "$PWD/.."])
def test_a_file_that_was_not_kept_is_missed(bisect, place):
    ran = bisect(f'cp said {place}/data; echo "cat {place}/data" > run', "run s.c", "sh run")
    assert ran.status == 3 and "project.keep" in ran.target["error"]


def test_a_library_that_each_build_overwrites_elsewhere_stops_the_run(bisect, tool, tmp_path):
    tool("cc")
    ran = bisect(f"out={tmp_path}/shared; {LIBRARY}", "bench", "./bench")
    assert ran.status == 3 and "shared/libs.so" in ran.target["error"]


def test_builds_of_another_key_version_are_freed_and_made_again(bisect):
    project = "true", "said", "cat said"
    first = bisect(*project)
    for path in home().glob("builds/*/*/stamp.json"):
        stamp = json.loads(path.read_text())
        del stamp["key_version"]
        path.write_text(json.dumps(stamp))
        (path.parent / "files/said").write_text("speed: 111\n"[: stamp["sizes"]["said"]])
    second = bisect(*project)
    assert (second.result["run"], speeds(second)) == (first.result["run"], (100, 80))
    assert len(list(home().glob("builds/*/*"))) == 2


@pytest.mark.parametrize("release", ["66031b0", "6fc568c"])
def test_the_builds_of_an_earlier_release_are_evicted(bisect, release):
    with tarfile.open(HERE / release / "home.tar.gz") as archive:
        archive.extractall(home(), filter="data")
    earlier = list(home().glob("builds/*/*"))
    assert bisect("true", "said", "cat said").status == 0
    assert earlier and not any(entry.exists() for entry in earlier)


def test_a_home_that_has_moved_writes_nothing_where_it_was(bisect, tmp_path, monkeypatch):
    project = 'echo "cat $PWD/said" > run', "run said", "sh run"
    bisect(*project)
    old_home = home()
    monkeypatch.setenv("PERFBISECT_HOME", str(old_home.rename(tmp_path / "moved")))
    assert speeds(bisect(*project)) == (100, 80)
    assert not old_home.exists()


def test_a_build_that_is_replaced_stays_for_the_run_that_has_it():
    def put(store, text):
        (home() / "staging/files").mkdir(parents=True)
        (home() / "staging/files/kernels").write_text(text)
        store.put("key", home() / "staging", Stamp(tree="tree", commit="c", identity=text))
        return store.take("key", "tree")

    with closing(Store(10**6)) as other:
        lean = put(other, "lean")
        with closing(Store(10**6)) as store:
            store.retire(store.take("key", "tree").folder)
            whole = put(store, "whole")
        assert [(build.folder / "kernels").read_text() for build in (lean, whole)] == ["lean", "whole"]
    assert not lean.folder.exists() and whole.folder.exists()
