import pytest

from perfbisect.git.repository import open_repository


@pytest.fixture
def opened(tmp_path):
    """Open a folder, a URL or a test repository, and close it after the test."""
    repositories = []

    def open_one(source):
        repositories.append(open_repository(str(getattr(source, "path", source)), tmp_path / "home"))
        return repositories[-1]

    yield open_one
    for repository in repositories:
        repository.close()


@pytest.fixture
def lose(repo):
    """Delete one object from the test repository, as in a copy that left out big files."""

    def lose_one(name):
        sha = repo.git("rev-parse", name)
        (repo.path / ".git/objects" / sha[:2] / sha[2:]).unlink()

    return lose_one


@pytest.fixture
def odd_settings(tmp_path, monkeypatch):
    """Call it to give the user a config and an environment that would each break a careless tool."""

    def apply():
        hook = tmp_path / "hooks/reference-transaction"
        hook.parent.mkdir()
        hook.write_text("#!/bin/sh\nexit 1\n")
        hook.chmod(0o755)
        (tmp_path / "config/git").mkdir(parents=True)
        (tmp_path / "config/git/attributes").write_text("* text eol=crlf\n")
        (tmp_path / "gitconfig").write_text(
            f"[core]\nautocrlf = true\nhooksPath = {hook.parent}\n[diff]\nnoprefix = true\ncontext = 20\n"
            "[color]\nui = always\n[log]\nshowSignature = true\n[commit]\ngpgsign = true\n"
            "[apply]\nwhitespace = error\n[i18n]\nlogOutputEncoding = UTF-16\n"
        )
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
        for name in ("DIR", "WORK_TREE", "INDEX_FILE", "OBJECT_DIRECTORY", "COMMON_DIR", "EXTERNAL_DIFF"):
            monkeypatch.setenv(f"GIT_{name}", str(tmp_path / "elsewhere"))

    return apply
