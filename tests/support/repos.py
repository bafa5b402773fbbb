"""Real git repositories for tests."""

import os
import subprocess
from pathlib import Path


class Repo:
    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.clock = 1_700_000_000
        self.git("init", "-q", "-b", "main")

    def git(self, *args):
        """Run git with a fixed identity, and a clock that moves an hour a call."""
        self.clock += 3600
        identity = {"NAME": "Test", "EMAIL": "test@example.invalid", "DATE": f"{self.clock} +0000"}
        env = {f"GIT_{role}_{key}": v for role in ("AUTHOR", "COMMITTER") for key, v in identity.items()}
        done = subprocess.run(
            ["git", *args], cwd=self.path, env=os.environ | env, capture_output=True, encoding="utf-8"
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, subject, files=None):
        """Commit `files` (None deletes one; a script that starts with #! is executable). Returns the SHA."""
        for name, text in (files or {}).items():
            file = self.path / name
            if text is None:
                file.unlink()
                continue
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8", newline="")
            file.chmod(0o755 if text.startswith("#!") else 0o644)
        self.git("add", "-A")
        self.git("-c", "maintenance.auto=false", "commit", "-q", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def merge(self, branch, subject="Merge"):
        self.git("merge", "-q", "--no-ff", "-m", subject, branch)
        return self.git("rev-parse", "HEAD")
