"""perfbisect init."""

import pytest

from perfbisect.config import load_config
from tests.support import llama_standin as llama
from tests.support.act import ROOT


@pytest.fixture
def init(repo, cli, monkeypatch):
    monkeypatch.chdir(repo.path)
    return lambda *words: cli("init", *words)


def written(repo):
    paths = [repo.path / "config.toml", *repo.path.glob(".github/**/*.*")]
    return {
        path.relative_to(repo.path).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns) for path in paths
    }


def test_a_second_run_changes_nothing_and_edits_stay(init, repo):
    ran = init()
    assert (
        ran.status == 0 and "gh variable set PERFBISECT_SOURCE" in ran.out and "self-hosted, cpu" in ran.out
    )
    workflow = repo.path / ".github/workflows/perfbisect.yml"
    assert workflow.read_bytes() == (ROOT / "workflows/perfbisect.yml").read_bytes()
    assert load_config(repo.path / "config.toml").project.repo.endswith("/llama.cpp")
    workflow.write_text("# mine\n")
    (repo.path / "config.toml").write_text("[search]\nmin_effect = 0.05\n")
    before = written(repo)
    ran = init()
    assert (len(before), written(repo)) == (5, before)
    assert "Kept .github/workflows/perfbisect.yml" in ran.out and "[targets.cpu]" in ran.out


def test_in_a_subfolder_of_the_project_itself(init, repo, monkeypatch):
    llama.start(repo)
    monkeypatch.chdir(next(path for path in repo.path.iterdir() if path.is_dir() and path.name != ".git"))
    init()
    assert load_config(repo.path / "config.toml").project.repo is None


def test_refusals_write_nothing(init, repo, tmp_path):
    assert init("--repo", tmp_path / "tmp").status == 2
    (repo.path / "config.toml").write_text('baseURL = "/"\n')
    ran = init()
    assert ran.status == 2 and "another program's" in ran.err and not (repo.path / ".github").exists()


def test_a_token_checks_labels_variables_and_branches(init, repo, github):
    repo.git("remote", "add", "origin", f"{github.url}/org/project.git")
    labels = '[targets.a]\nruns_on = ["self-hosted", "A100"]\n[targets.b]\nruns_on = ["self-hosted", "p40"]\n'
    (repo.path / "config.toml").write_text(f'{labels}[github]\nbranches = ["main", "relaese"]\n')
    runner = {"status": "online", "labels": [{"name": "self-hosted"}, {"name": "a100"}]}
    github.settings = {
        "": {"private": False},
        "/branches/main": {"name": "main"},
        "/actions/runners": {"total_count": 1, "runners": [runner]},
        "/actions/variables": {"total_count": 1, "variables": [{"name": "PERFBISECT_SOURCE", "value": "."}]},
    }
    done, left = init().out.split("Left to do:")
    assert all(
        text in done for text in ("is public", "labels of a", "PERFBISECT_SOURCE is set", "the branch main")
    )
    assert all(
        text in left
        for text in ("self-hosted, p40", "no branch relaese", "lacks .github", "PERFBISECT_WATCH")
    )
    assert {request.method for request in github.requests} == {"GET"}
    github.fail("GET", "/runners", 403)
    assert "Not checked" in init().out


def test_files_that_git_ignores_are_named(init, repo):
    (repo.path / ".gitignore").write_text("*.txt\n")
    assert "git add --force .github/actions/perfbisect/requirements.txt\n" in init().out
