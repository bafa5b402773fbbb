"""Make a small project with a generated history, which `perfbisect demo` bisects like any other."""

import sys
from dataclasses import replace

from perfbisect.config import Config
from perfbisect.digest import digest
from perfbisect.git.process import Git
from perfbisect.machine.toolchain import required_versions
from perfbisect.options import Options
from perfbisect.request import Request
from perfbisect.system import host, native
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder_like
from perfbisect.system.locks import locked
from perfbisect.system.receipts import GIT_FILES
from perfbisect.system.shell import Shell

_COMMITS = 60
_CULPRIT = 37
_SPEED = {"name": "speed", "pattern": r"speed: (?P<value>[0-9.]+)", "unit": "Mcells/s", "better": "higher"}
_PROGRAM = """#include <stdio.h>
#include <time.h>

#define VERSION {version}
#define SIDE 1024
#define PASSES 64 /* enough for a profiler that samples at each tick of the kernel */

static volatile unsigned grid[SIDE][SIDE];

__attribute__((noinline)) static unsigned sum(void) {{
    unsigned total = 0;
    for (int {outer} = 0; {outer} < SIDE; {outer}++)
        for (int {inner} = 0; {inner} < SIDE; {inner}++)
            total += grid[row][column];
    return total;
}}

int main(void) {{
    for (int cell = 0; cell < SIDE * SIDE; cell++)
        grid[cell / SIDE][cell % SIDE] = cell;
    unsigned total = 0;
    clock_t start = clock();
    for (int pass = 0; pass < PASSES; pass++)
        total += sum();
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    printf("version %d\\ntotal: %u\\n", VERSION, total);
    printf("speed: %.2f\\n", 1e-6 * PASSES * SIDE * SIDE / seconds);
}}
"""


# This takes the program's place on Windows, where few have a C compiler.
_SCRIPT = """import time

VERSION, SIDE = {version}, 2048
grid = bytes(range(256)) * (SIDE * SIDE // 256)


def row(number):
    return grid[number * SIDE : (number + 1) * SIDE]


def column(number):
    return grid[number::SIDE]


start = time.perf_counter()
total = sum(sum({outer}(number)) for number in range(SIDE))
seconds = time.perf_counter() - start
print(f"version {{VERSION}}\\ntotal: {{total}}\\nspeed: {{1e-6 * SIDE * SIDE / seconds:.2f}}")
"""


def demo_request(options: Options, words: tuple[str, ...]) -> Request:
    """Write the demo's repository into the home, and return the request that bisects all of it."""
    if host.IS_WINDOWS:
        history = _history("sum.py", _SCRIPT)
        python = native.join_words([sys.executable, "-I"])
        project = {"kind": "custom", "build": f"{python} -m py_compile sum.py", "keep": ["sum.py"]}
        workload = {"command": f"{python} sum.py", "check": f"{python} sum.py | findstr total"}
    else:
        required_versions(Shell(), ["cc"])
        history = _history("sum.c", _PROGRAM)
        project = {"kind": "custom", "build": "${CC:-cc} -O2 -o sum sum.c", "keep": ["sum"]}
        workload = {"command": "./sum", "check": "./sum | grep total"}
    folder = own_folder_like(home() / "demo" / digest(history) / "demo", GIT_FILES)
    with locked(folder):
        git = Git(folder)
        git.run("init", "--quiet", "--bare", "--initial-branch=main")
        git.run("fast-import", "--quiet", "--force", stdin=history.encode())
    config = Config.model_validate({"project": project, "workload": {**workload, "metrics": [_SPEED]}})
    return Request(f"main~{_COMMITS}", "main", config, replace(options, repo=str(folder)), words)


def _history(file_name: str, program: str) -> str:
    """Return a stream for `git fast-import`. From one commit on, the grid is read against its layout."""
    commits = []
    for number in range(_COMMITS + 1):
        if number < _CULPRIT:
            source = program.format(version=number, outer="row", inner="column")
        else:
            source = program.format(version=number, outer="column", inner="row")
        subject = "Sum the grid column by column" if number == _CULPRIT else f"Release version {number}"
        timestamp = 1_700_000_000 + number * 86400
        commits.append(
            f"commit refs/heads/main\ncommitter perfbisect demo <> {timestamp} +0000\n"
            f"data {len(subject)}\n{subject}\n"
            f"M 644 inline {file_name}\ndata {len(source)}\n{source}\n"
        )
    return "".join(commits)
