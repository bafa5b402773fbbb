"""The project, machine and commands behind the stored homes. A change here orphans them.

Launches are reused only for the same repository, compilers and CPU, so all three are fixed.
"""

import os
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from tests.support.repos import Repo
from tests.support.toy import finish

HERE = Path(__file__).parent
URL = "https://example.invalid/toy"
CONFIG = f"""[project]
kind = "custom"
repo = "{URL}"
build = "sh build.sh"
keep = ["bench.sh"]

[workload]
command = "sh bench.sh"
check = "echo 42"

[[workload.metrics]]
name = "speed"
pattern = 'speed: (?P<value>\\S+)'
unit = "t/s"
better = "higher"

[targets.local]
backend = "cpu"

[targets.boxed]
backend = "cpu"
wrapper = ["env", "COST=2"]
"""
SPEEDS = (100, 100, None, 100, 70, 70, 70, 70, 70, 70, 70, 70, 70, 50, 50, 50, 50)  # None does not build
FINISHED = ("v0", "v8", "--explain")
KILLED = ("v8", "v16", "--", "--size", "3")
KILLED_WHILE_BUILDING = 13
JSON_COMMANDS = {
    "bisect": FINISHED,
    "compare": ("compare", "v0", "--target", "local", "--target", "boxed"),
    "plan": ("plan", "v0", "v8"),
    "check": ("check", "v8", "--base", "v0", "--target", "local"),
    "watch": ("watch", "nightly", "--base", "v0", "--target", "local"),
    "runs": ("runs",),
    "doctor": ("doctor",),
}


def recorded(*names):
    """Test cases of a release's folder and a name, for each of these JSON files that the release wrote."""
    files = sorted(file for name in names for file in HERE.glob(f"*/{name}.json"))
    return [pytest.param(file.parent, file.stem, id=f"{file.parent.name}-{file.stem}") for file in files]


class Scene:
    def __init__(self, folder, source=None):
        """`source` is the checkout of perfbisect to run; by default, the installed one."""
        self.folder, self.home, self.notes = folder, folder / "home", folder / "notes"
        repo = Repo(folder / "toy")
        self.commits = [self._commit(repo, version, speed) for version, speed in enumerate(SPEEDS)]
        repo.git("branch", "nightly", "v8")
        (folder / "bin").mkdir()
        tools = {name: f"echo {name} 1.0" for name in ("cc", "c++", "nvcc", "hipcc")} | {"ccache": "exit 127"}
        for name, script in tools.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / name).chmod(0o755)
        (folder / "config.toml").write_text(CONFIG)
        self.notes.touch()
        self.env = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": ":".join(map(str, [HERE / "machine", *([source / "bot"] if source else [])])),
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "PERFBISECT_HOME": str(self.home),
            "NOTES": str(self.notes),
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{repo.path}.insteadOf",
            "GIT_CONFIG_VALUE_0": URL,
        }

    @staticmethod
    def _commit(repo, version, speed):
        build = f'echo built {version} >> "$NOTES"\n[ "$HANG_AT" != {version} ] || sleep 60\n'
        files = {
            "build.sh": build + "echo no such header; exit 1\n" * (speed is None),
            "bench.sh": f'echo launched {version} >> "$NOTES"\necho speed: $(({speed} / ${{COST:-1}})).$$\n',
        }
        commit = repo.commit(f"Version {version} (#{version + 100})", files)
        repo.git("tag", f"v{version}")
        return commit

    def start(self, *words, **env):
        command = [sys.executable, "-m", "perfbisect", *map(str, words)]
        return Popen(command, cwd=self.folder, env=self.env | env, stdout=PIPE, stderr=PIPE, text=True)

    def run(self, *words):
        return finish(self.start(*words))

    def json(self, *words):
        cut = words.index("--") if "--" in words else len(words)
        return self.run(*words[:cut], "--json", *words[cut:])

    def noted(self, verb):
        rows = map(str.split, self.notes.read_text().splitlines())
        return [int(version) for what, version in rows if what == verb]
