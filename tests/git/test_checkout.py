import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from perfbisect.errors import Broken
from perfbisect.git.checkout import checkout
from tests.support.repos import Repo


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts)
    return {str(file.relative_to(folder)): file.read_text() for file in files}


@pytest.fixture
def build(tmp_path):
    return tmp_path / "build folder"


def put(repository, commit, folder, left_out=()):
    checkout(repository, repository.tree(commit), commit, folder, left_out)
    return contents(folder)


def test_holds_the_tree_with_head_at_the_commit(repo, opened, build):
    first = repo.commit("one", {"a": "1"})
    second = repo.commit("two", {"a": "2", "run": "#!/bin/sh\n"})
    repo.git("tag", "v1", first)
    repository = opened(repo)
    checkout(repository, repository.tree(second), first, build, ())
    assert contents(build) == {"a": "2", "run": "#!/bin/sh\n"} and os.access(build / "run", os.X_OK)
    assert repo.git("-C", str(build), "rev-parse", "HEAD") == first
    assert repo.git("-C", str(build), "rev-list", "--count", "HEAD") == "1"
    assert repo.git("-C", str(build), "describe", "--tags") == "v1"


def test_nothing_of_an_earlier_build_stays(repo, opened, build, tmp_path):
    files = {".gitignore": "*.o\n", "same": "s", "edited": "e", "deleted": "d", "src/a": "1", "lib/b": "b"}
    first = repo.commit("one", files | {"old/x": "x", "turns": "file", "replaced": "r"})
    repo.commit("two", {"old/x": None, "turns": None})
    second = repo.commit("three", {"src/a": "2", "turns/into": "folder"})
    repository = opened(repo)
    put(repository, first, build)
    untouched = (build / "same").stat()
    repo.git("-C", str(build), "update-index", "--assume-unchanged", "edited")
    repo.git("-C", str(build / "src"), "init", "-q")
    for name in ("edited", "src/a.o", "untracked"):
        (build / name).write_text("X")
    for name in ("deleted", "replaced"):
        (build / name).unlink()
    (build / "replaced/cache").mkdir(parents=True)
    (build / "cache/deep").mkdir(parents=True)
    (build / "cache").chmod(0o500)
    (build / "lib").rename(tmp_path / "outside")
    (build / "lib").symlink_to(tmp_path / "outside")
    (tmp_path / "outside/precious").write_text("kept")

    assert put(repository, second, build) == files | {"src/a": "2", "turns/into": "folder", "replaced": "r"}
    assert not any((build / name).exists() for name in ("old", "cache", "src/.git"))
    assert not (build / "lib").is_symlink() and (tmp_path / "outside/precious").exists()
    assert (build / "same").stat().st_mtime_ns == untouched.st_mtime_ns


def test_left_out_files_need_not_be_in_the_clone(repo, opened, build, lose):
    commit = repo.commit("one", {"models/m": "big", "x/y.dll": "dll", "src/models/m.c": "c"})
    lose("HEAD:models/m")
    lose("HEAD:x/y.dll")
    repository = opened(repo)
    for _ in range(2):
        assert put(repository, commit, build, ["/models/", "*.dll"]) == {"src/models/m.c": "c"}
        assert repo.git("-C", str(build), "status", "--porcelain") == ""
        (build / "models").mkdir()
        (build / "models/m").write_text("downloaded by the build")
    with pytest.raises(Broken, match="models/m"):
        put(repository, commit, build)


@pytest.mark.parametrize("damage", ["lock", "torn index", "no git folder"])
def test_a_folder_left_by_a_kill_heals(repo, opened, build, damage):
    first, second = repo.commit("one", {"a": "1", "b": "b"}), repo.commit("two", {"a": "2"})
    repository = opened(repo)
    put(repository, first, build)
    (build / "b").write_text("")
    for index in list((build / ".git").glob("*index")):
        (index.with_suffix(".lock") if damage == "lock" else index).write_text("half")
    if damage == "no git folder":
        shutil.rmtree(build / ".git")
    assert put(repository, second, build) == {"a": "2", "b": "b"}


def test_threads_use_a_folder_each(repo, opened, tmp_path):
    commits = [repo.commit(str(n), {"a": str(n), "skip": str(n)}) for n in range(4)]
    repository = opened(repo)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda sha: put(repository, sha, tmp_path / sha, ["skip"]), commits)
        assert list(found) == [{"a": str(n)} for n in range(4)]


def pin(repo, url, sha, path="deps/lib"):
    (repo.path / path).mkdir(parents=True, exist_ok=True)
    repo.git("update-index", "--add", "--cacheinfo", "160000", sha, path)
    return repo.commit("pin", {".gitmodules": f'[submodule "the.lib"]\npath = {path}\nurl = {url}\n'})


@pytest.mark.parametrize("url", ["../lib", "{path}", "file://{path}"])
def test_submodules_follow_the_tree(repo, opened, build, tmp_path, url):
    inner, lib = Repo(tmp_path / "inner"), Repo(tmp_path / "lib")
    old = lib.commit("old", {"v": "1"})
    lib.commit("new", {"v": "2"})
    new = pin(lib, "../inner", inner.commit("inner", {"w": "w"}), "inner")
    without = repo.commit("none", {"deps/lib/own": "o"})
    repo.commit("gone", {"deps/lib/own": None})
    first, second = (pin(repo, url.format(path=lib.path), sha) for sha in (old, new))
    repository = opened(repo)
    assert put(repository, second, build)["deps/lib/inner/w"] == "w"
    (build / "deps/lib/v.o").write_text("built")
    assert put(repository, first, build).items() - {(".gitmodules", contents(repo.path)[".gitmodules"])} == {
        ("deps/lib/v", "1")
    }
    assert put(repository, without, build) == {"deps/lib/own": "o"}
    assert not (build / "deps/lib/.git").exists()


def test_a_submodule_that_the_user_has_needs_no_remote(repo, opened, build, tmp_path):
    lib = Repo(tmp_path / "lib")
    lib.commit("lib", {"v": "1"})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(lib.path), "lib")
    commit = repo.commit("add")
    shutil.rmtree(lib.path)
    assert put(opened(repo), commit, build)["lib/v"] == "1"


def test_a_submodule_that_cannot_be_had_breaks_the_commit_unless_left_out(repo, opened, build):
    commit = pin(repo, "../nowhere", "1" * 40, "kompute")
    with pytest.raises(Broken, match="submodule kompute"):
        put(opened(repo), commit, build)
    assert list(put(opened(repo), commit, build, ["kompute/"])) == [".gitmodules"]
