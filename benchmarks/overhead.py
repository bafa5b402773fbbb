"""perfbisect's own cost, apart from builds and workloads: python -m benchmarks.overhead"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    """Every commit changes the kept file, and the speed halves a third of the way along."""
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


def timed(folder: Path, *words: str) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and stdout."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "perfbisect", *words],
        cwd=folder,
        env=os.environ | {"PERFBISECT_HOME": str(folder / "home")},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        printed = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    return (
        time.perf_counter() - started,
        usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
        printed,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, ends = Path(name), (f"main~{COMMITS}", "main")
        make_history(folder)
        print(f"--help: {statistics.median(timed(folder, '--help')[0] for _ in range(9)):.2f} s")
        seconds, megabytes, printed = timed(folder, "plan", *ends, "--json")
        print(f"plan on {json.loads(printed)['commits']} commits: {seconds:.1f} s, {megabytes:.0f} MB")
        timed(folder, *ends)
        seconds, _, printed = timed(folder, *ends, "--fresh", "--json")
        launches = json.loads(printed)["targets"][0]["launches"]
        print(
            f"a whole run with its builds stored: {1000 * seconds / launches:.0f} ms a launch, of {launches}"
        )


if __name__ == "__main__":
    main()
