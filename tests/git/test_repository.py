import functools
import http.server
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perfbisect.errors import BadInput, MachineFailure
from perfbisect.git.checkout import checkout
from perfbisect.git.naming import Naming, describe
from perfbisect.git.repository import changed_files
from perfbisect.inputs.versions import resolve
from tests.support.repos import Repo


def snapshot(folder):
    return {
        file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()
    }


def test_reads_trees_and_commits(repo, opened):
    first = repo.commit("one", {"a.txt": "1\n", "src/b c.txt": "b\n"})
    second = repo.commit("two", {"a.txt": None, "src/b c.txt": "c\n", "new": ""})
    repository = opened(repo)
    assert repository.read(first, "src/b c.txt") == "b\n"
    assert repository.read(repository.tree(second), "new") == ""
    assert [repository.read(second, path) for path in ("a.txt", "src", "new/x")] == [None] * 3
    assert repository.exists(first, "src/") and not repository.exists(second, "a.txt")
    assert repository.files(first) == {
        p: repo.git("rev-parse", f"{first}:{p}") for p in ("a.txt", "src/b c.txt")
    }
    assert repository.changed(first, second) == {"a.txt": "D", "src/b c.txt": "M", "new": "A"}
    assert (repository.parents(first), repository.parents(second)) == ([], [first])
    assert repository.is_ancestor(first, second) and not repository.is_ancestor(second, first)
    assert repository.merge_base(first, second) == first
    assert (repository.name, repository.default_branch, repository.branch_tip("main")) == (
        "repo",
        "main",
        second,
    )
    assert repository.branch_tip("other") is None


@pytest.mark.parametrize("kind", ["subfolder", "worktree", "bare", "alternates", "detached", "git folder"])
def test_every_kind_of_local_clone(repo, opened, tmp_path, kind):
    first = repo.commit("one", {"src/a": "1"})
    head = repo.commit("two", {"src/a": "2"})
    place = tmp_path / "my 'clone' é"
    if kind == "subfolder":
        place = repo.path / "src"
    elif kind == "git folder":
        place = repo.path / ".git"
    elif kind == "worktree":
        repo.git("worktree", "add", "--detach", str(place), head := first)
    elif kind == "detached":
        repo.git("checkout", "-q", "--detach")
        place, head = repo.path, repo.commit("on no branch")
    else:
        repo.git("clone", "-q", "--bare" if kind == "bare" else "--shared", ".", str(place))
    before = snapshot(repo.path), snapshot(place)
    repository = opened(place)
    assert resolve(repository, "HEAD", Naming()).sha == head
    assert repository.default_branch == "main"
    checkout(repository, repository.tree(first), first, tmp_path / "build", ())
    assert (tmp_path / "build/src/a").read_text() == "1"
    assert (snapshot(repo.path), snapshot(place)) == before


def test_a_shallow_clone_until_it_is_deepened(repo, opened, tmp_path):
    first, second = repo.commit("one"), repo.commit("two", {"a": "1\n"})
    repo.git("clone", "-q", "--depth=1", repo.path.as_uri(), str(tmp_path / "shallow"))
    repository = opened(tmp_path / "shallow")
    assert repository.shallow and repository.parents(second) == []
    assert describe(repository, second, Naming(True)).label is None
    repo.git("-C", str(tmp_path / "shallow"), "fetch", "-q", "--unshallow")
    again = opened(tmp_path / "shallow")
    assert (again.key, again.shallow, again.parents(second)) == (repository.key, False, [first])


@pytest.mark.parametrize("left_out", ["blob:none", "tree:0"])
def test_a_partial_clone_fetches_into_our_clone(repo, opened, tmp_path, left_out):
    first = repo.commit("one", {"a": "old a", "b/c": "old c", "big": "old big"})
    repo.commit("two", {"a": "new", "b/c": "new", "big": None})
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("clone", "-q", f"--filter={left_out}", repo.path.as_uri(), str(tmp_path / "partial"))
    before = snapshot(tmp_path / "partial")
    repository = opened(tmp_path / "partial")
    assert repository.read(first, "a") == "old a"
    checkout(repository, repository.tree(first), first, tmp_path / "build", ["big"])
    assert (tmp_path / "build/b/c").read_text() == "old c"
    assert snapshot(tmp_path / "partial").keys() == before.keys()
    repo.path.rename(tmp_path / "unreachable")
    with pytest.raises(MachineFailure, match="partial clone"):
        checkout(repository, repository.tree(first), first, tmp_path / "build", ())


def test_follows_the_users_refs_even_after_a_prune(repo, opened, tmp_path):
    first = repo.commit("one", {"a": "1"})
    gone = repo.commit("two", {"a": "2"})
    repo.git("tag", "v2")
    repository = opened(repo)
    checkout(repository, repository.tree(gone), gone, tmp_path / "build", ())
    repo.git("tag", "-d", "v2")
    repo.git("reset", "-q", "--hard", first)
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "-q", "--prune=now")
    repository = opened(repo)
    assert repository.refs == {"refs/heads/main": first} and not repository.find_commit(gone)
    checkout(repository, repository.tree(first), first, tmp_path / "build", ())
    assert (tmp_path / "build/a").read_text() == "1"


def test_a_file_without_its_content_still_exists(repo, opened, lose):
    commit = repo.commit("one", {"big": "weights", "a": "1\n"})
    lose("HEAD:big")
    repository = opened(repo)
    assert repository.exists(commit, "big") and repository.read(commit, "big") is None
    assert repository.read(commit, "a") == "1\n"
    assert describe(repository, commit, Naming()).files == 2


def test_a_url_is_fetched_on_each_open_and_works_offline(repo, opened):
    repo.commit("one")
    repo.git("branch", "topic")
    url = repo.path.as_uri()
    assert opened(url).default_branch == "main"
    second = repo.commit("two")
    repo.git("tag", "-a", "-m", "release", "v1")
    repo.git("branch", "-m", "topic", "topic/renamed")
    repository = opened(url)
    assert (
        resolve(repository, "v1", Naming()).sha == resolve(repository, "origin/main", Naming()).sha == second
    )
    assert repository.branch_tip("topic/renamed") and not repository.branch_tip("topic")
    assert repository.notices == []
    repo.path.rename(repo.path.with_name("moved"))
    offline = opened(url)
    assert offline.branch_tip("main") == second and offline.name in offline.notices[0]


def test_a_full_sha_that_no_branch_has_is_fetched(repo, opened):
    first, head = repo.commit("one"), repo.commit("proposed")
    repo.git("update-ref", "refs/pull/1/head", head)
    repo.git("reset", "-q", "--hard", first)
    assert resolve(opened(repo.path.as_uri()), head, Naming()).sha == head


def test_a_clone_that_was_killed_heals(repo, opened):
    repo.commit("one")
    git_dir = opened(repo.path.as_uri()).git_dir
    (git_dir / "refs/heads").mkdir(exist_ok=True)
    for left in ("refs/heads/main.lock", "packed-refs.lock", "packed-refs.new", "objects/pack/tmp_pack_x"):
        (git_dir / left).write_text("half")
    (git_dir / "HEAD").unlink()
    second = repo.commit("two")
    repository = opened(repo.path.as_uri())
    assert (repository.branch_tip("main"), repository.notices) == (second, [])
    assert not (git_dir / "objects/pack/tmp_pack_x").exists()


def test_several_processes_open_at_once(repo, tmp_path):
    commit = repo.commit("one")
    program = (
        "import sys, pathlib; from perfbisect.git.repository import open_repository\n"
        "for source in sys.argv[1:] * 3:\n"
        "    r = open_repository(source, pathlib.Path('home')); print(r.branch_tip('main'), *r.notices)"
    )
    command = [sys.executable, "-c", program, repo.path.as_uri(), str(repo.path)]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [child.communicate(timeout=120)[0].split() for child in children] == [[commit] * 6] * 3


def test_threads_share_a_repository(repo, opened):
    commits = [repo.commit(str(n), {"a": str(n)}) for n in range(5)]
    repository = opened(repo)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda sha: repository.read(sha, "a"), commits * 40)) == list("01234") * 40


class Files(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/private"):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            self.end_headers()
        else:
            super().do_GET()

    def log_message(self, *args):
        pass


def test_credentials_stay_out_and_nothing_prompts(repo, opened, tmp_path, monkeypatch):
    repo.commit("one")
    repo.git("update-server-info")
    asker = tmp_path / "ask"
    asker.write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    asker.chmod(0o755)
    monkeypatch.setenv("GIT_ASKPASS", str(asker))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        repository = opened(f"http://me:s3cret@{host}/repo/.git")
        for url in (f"http://me:s3cret@{host}/private", f"http://s3cret@{host}/private"):
            with pytest.raises(BadInput, match="--repo") as refusal:
                opened(url)
            assert "s3cret" not in str(refusal.value)
        server.shutdown()
    assert repository.name == f"http://{host}/repo"
    assert not any(b"s3cret" in content for content, _ in snapshot(tmp_path / "home").values())
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("remotes", "page"),
    [
        ({"origin": "git@github.com:me/llama.cpp.git"}, "https://github.com/me/llama.cpp"),
        ({"origin": "https://x:token@github.com/me/a/"}, "https://github.com/me/a"),
        (
            {"origin": "ssh://git@github.com/me/a", "upstream": "https://github.com/org/a"},
            "https://github.com/org/a",
        ),
        (
            {"origin": "https://github.com/me/b", "upstream": "https://github.com/org/a"},
            "https://github.com/me/b",
        ),
        ({"origin": "https://example.invalid/github.com/me/a"}, None),
    ],
)
def test_the_web_page_comes_from_the_remotes(repo, opened, remotes, page):
    repo.commit("one")
    for name, url in remotes.items():
        repo.git("remote", "add", name, url)
    assert opened(repo).web_url == page


def test_the_tip_of_a_branch_is_the_remotes_when_that_is_ahead(repo, opened):
    first, second = repo.commit("one"), repo.commit("two")
    repo.git("update-ref", "refs/remotes/origin/main", second)
    repo.git("reset", "-q", "--hard", first)
    assert opened(repo).branch_tip("main") == second


@pytest.mark.parametrize("as_url", [False, True])
def test_the_users_settings_change_nothing(repo, opened, odd_settings, tmp_path, as_url):
    commit = repo.commit("Café", {"a": "1\n"})
    odd_settings()
    repository = opened(repo.path.as_uri() if as_url else repo)
    checkout(repository, repository.tree(commit), commit, tmp_path / "build", ())
    assert (tmp_path / "build/a").read_bytes() == b"1\n"
    assert describe(repository, commit, Naming()).subject == "Café"
    assert not (tmp_path / "elsewhere").exists()


def test_names_that_are_not_utf8(repo, opened):
    first = repo.commit("one", {"a": "1"})
    blob = repo.git("rev-parse", "HEAD:a")
    repo.git("update-index", "--add", "--cacheinfo", "100644", blob, os.fsdecode(b"caf\xe9"))
    who = "Test <test@example.invalid> 1700000000 +0000"
    header = f"tree {repo.git('write-tree')}\nparent {first}\nauthor {who}\ncommitter {who}\n\n"
    (repo.path / "commit").write_bytes(header.encode() + b"caf\xe9\n")
    commit = repo.git("hash-object", "-w", "-t", "commit", "commit")
    repository = opened(repo)
    assert "caf" in describe(repository, commit, Naming()).model_dump_json()
    (path,) = repository.changed(first, commit)
    assert path.encode() and repository.read(commit, path) == "1"


def test_what_is_no_repository(opened, tmp_path):
    (tmp_path / "plain").mkdir()
    empty = Repo(tmp_path / "empty").path
    for source, message in (
        (tmp_path / "missing", "not a folder"),
        (tmp_path / "plain", "--repo PATH_OR_URL"),
        (empty, "no commits"),
        (empty.as_uri(), "no commits"),
        ((tmp_path / "missing").as_uri(), "--repo"),
        ("htps://example.invalid/a", "https://"),
    ):
        with pytest.raises(BadInput, match=message):
            opened(source)


def test_files_are_counted_as_git_does_against_the_parent_that_was_measured(repo, opened):
    first = repo.commit("one", {"old": "a\nb\nc\n"})
    second = repo.commit("two", {"old": None, "new\tname": "a\nb\nc\n", "binary": "\0", "text": "1\n"})
    third = repo.commit("three", {"more": "1\n"})
    repository = opened(repo)
    paths = [sorted(each.paths) for each in changed_files(repository, first, second)]
    assert paths == [["binary"], ["new\tname", "old"], ["text"]]
    described = describe(repository, third, Naming(), first)
    assert (described.files, described.added, described.removed) == (4, 2, 0)


def test_many_files_read_as_each_does_alone(repo, opened, lose):
    commit = repo.commit("one", {"a": "text\n", "folder/b": "", "two\nlines": "odd", "big": "weights"})
    lose("HEAD:big")
    repository = opened(repo)
    files = [(commit, path) for path in ("folder", "a", "big", "two\nlines", "absent", "folder/b")]
    assert list(repository.read_many(files)) == [None, "text\n", None, "odd", None, ""]
