"""A custom project of shell scripts, and the command line around it.

Each commit has `build.sh` and `bench.sh`. Builds and launches note their version in `journal`, outside the
repository, so that a test can see what really ran.
"""

import json
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from perfbisect.cli.main import main

CONFIG = """[project]
kind = "custom"
repo = "repo"
build = "sh build.sh"
keep = ["out"]
[workload]
command = "sh out/bench.sh"
{workload}
[[workload.metrics]]
name = "speed"
pattern = 'speed: (?P<value>\\S+)'
unit = "t/s"
better = "higher"
"""


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def result(self):
        return json.loads(self.out)

    @property
    def target(self):
        return self.result["targets"][0]

    @property
    def blamed(self):
        return [finding["commits"] for finding in self.target["findings"]]


def run_cli(capsys, *words):
    capsys.readouterr()
    status = main([str(word) for word in words])
    ran = Ran(status, *capsys.readouterr())
    assert "Traceback" not in ran.err, ran.err
    return ran


def spawn(*words, **options):
    command = [sys.executable, "-m", "perfbisect", *map(str, words)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace", **options
    )


def finish(process):
    out, err = process.communicate(timeout=120)
    return Ran(process.returncode, out, err)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def lives(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Toy:
    def __init__(self, repo):
        self.repo = repo
        self.folder = repo.path.parent
        self.journal = self.folder / "journal"
        self.journal.touch()
        self.commits = []
        self.configure()

    def configure(self, more="", *, workload=""):
        (self.folder / "config.toml").write_text(CONFIG.format(workload=workload) + more)

    def add(self, speed, *, build="", launch="", subject=None, files=None):
        """`speed` is a shell word. `build` and `launch` are shell commands that run first."""
        version = len(self.commits)
        note = f'echo "%s {version}" >> {self.journal}'
        scripts = {
            "build.sh": f"set -e\n{build}\nmkdir out\ncp *.sh out\n{note % 'built'}\n",
            "bench.sh": f"{launch}\n{note % 'launched'}\necho speed: {speed}\n",
        }
        self.commits.append(self.repo.commit(subject or f"Version {version}", scripts | (files or {})))
        return self.commits[-1]

    def history(self, *speeds):
        """Add a commit for each speed. One of None does not build."""
        for speed in speeds:
            self.add(speed, build="echo no such header >&2; exit 1" if speed is None else "")
        return self.commits

    @property
    def ends(self):
        return self.commits[0], self.commits[-1]

    def noted(self, verb):
        rows = map(str.split, self.journal.read_text().splitlines())
        return [int(version) for what, version in rows if what == verb]
