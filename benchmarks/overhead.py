"""perfbisect's own cost, apart from builds and workloads: python -m benchmarks.overhead"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

COMMITS = 10_000
CONFIG = """[project]
kind = "custom"
build = "true"
keep = ["speed"]
[workload]
command = "cat speed"
metrics = [{ name = "speed", pattern = '(?P<value>[0-9]+)', better = "higher" }]
"""


def make_history(folder: Path) -> None:
    """Make a repository in which every commit changes the kept file, and the speed halves a third along."""
    stream = []
    for number in range(COMMITS + 1):
        text = f"{100 if number < COMMITS // 3 else 50} v{'x' * (number % 97)}{'y' * (number // 97)}"
        stream.append(
            f"commit refs/heads/main\ncommitter benchmark <> {1_700_000_000 + number} +0000\n"
            f"data 6\nChange\nM 644 inline speed\ndata {len(text)}\n{text}\n"
        )
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main"], cwd=folder, check=True)
    subprocess.run(["git", "fast-import", "--quiet"], cwd=folder, input="".join(stream).encode(), check=True)
    (folder / "config.toml").write_text(CONFIG)


class Timed(NamedTuple):
    seconds: float
    peak_megabytes: float
    printed: bytes


def timed(folder: Path, *words: str) -> Timed:
    """Run perfbisect with these arguments in the folder."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "perfbisect", *words],
        cwd=folder,
        env=os.environ | {"PERFBISECT_HOME": str(folder / "home")},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, _, usage = os.wait4(process.pid, 0)
    units_per_megabyte = 1e6 if sys.platform == "darwin" else 1e3
    return Timed(time.perf_counter() - started, usage.ru_maxrss / units_per_megabyte, printed)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_history(folder)
        ends = f"main~{COMMITS}", "main"

        print(f"--help: {statistics.median(timed(folder, '--help').seconds for _ in range(9)):.2f} s")

        plan = timed(folder, "plan", *ends, "--json")
        commits = json.loads(plan.printed)["commits"]
        print(f"plan on {commits} commits: {plan.seconds:.1f} s, {plan.peak_megabytes:.0f} MB")

        timed(folder, *ends)  # This makes the builds.
        run = timed(folder, *ends, "--fresh", "--json")
        launches = json.loads(run.printed)["targets"][0]["launches"]
        milliseconds = 1000 * run.seconds / launches
        print(f"a whole run with its builds stored: {milliseconds:.0f} ms a launch, of {launches}")


if __name__ == "__main__":
    main()
