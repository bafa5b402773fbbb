"""A tiny repository shaped like llama.cpp, whose builds run the installed llama-bench and llama-server.

Its flag parsers are written from the programs' own `--help`. A build is a launcher that passes every
argument on, puts its own commit in place of the one that the program reports, and keeps a copy of the
output outside the repository, so that a test can see what the real program made of the arguments.
"""

import json
import re
import subprocess
import sys

CMAKE = """cmake_minimum_required(VERSION 3.14)
project(launchers NONE)
execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
                OUTPUT_VARIABLE COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE)
file(TOUCH "%s/configured")
add_subdirectory(tools/llama-bench)
add_subdirectory(tools/server)
"""

TARGET = """set(PROGRAM "{program}")
configure_file(${{CMAKE_SOURCE_DIR}}/src/launcher.py ${{CMAKE_BINARY_DIR}}/bin/{name} @ONLY)
add_custom_target({name})
"""

LAUNCHER = """#!{python} -IS
# {subject}
import os, re, signal, subprocess, sys, threading, time

def relay(source, sink):
    with open(f"{records}/{{os.getpid()}}.{{sink.name.strip('<>')}}", "wb", buffering=0) as record:
        for line in source:
            record.write(line)
            for pattern, replacement in {edits}:
                line = re.sub(pattern, replacement, line)
            sink.write(line.replace(b"{real_commit}", b"{reported}"))
            sink.flush()

program = subprocess.Popen(
    ["@PROGRAM@", *sys.argv[1:]], env=os.environ | {env}, stdout=subprocess.PIPE, stderr=subprocess.PIPE
)
for ends in (program.stdout, sys.stdout.buffer), (program.stderr, sys.stderr.buffer):
    threading.Thread(target=relay, args=ends).start()
# Each pause is in proportion to the time just run, so a busy machine does not shrink the effect.
while {slowdown} > 1 and program.poll() is None:
    started = time.monotonic()
    time.sleep(0.002)
    program.send_signal(signal.SIGSTOP)
    time.sleep(({slowdown} - 1) * (time.monotonic() - started))
    program.send_signal(signal.SIGCONT)
sys.exit(program.wait())
"""

_FLAG = r"--?[A-Za-z][\w.-]*"
# A value's name follows after one space, and the description after several.
_HELP_LINE = re.compile(rf"^ {{0,2}}({_FLAG}(?:,? +{_FLAG})*)(?: (\S+))?", re.MULTILINE)


def printed(program, flag):
    done = subprocess.run([program, flag], capture_output=True, text=True, check=True, timeout=120)
    return done.stdout + done.stderr


def options(program):
    """The spellings of each flag in `--help`, and the name of its value, if it takes one."""
    found = _HELP_LINE.findall(printed(program, "--help"))
    return [(re.findall(_FLAG, spellings), value) for spellings, value in found]


def bench_parser(program):
    branches = []
    for spellings, value in options(program):
        condition = " || ".join(f'arg == "{spelling}"' for spelling in spellings)
        body = f"take({json.dumps(value)}, argv[++i]);" if value else ""
        branches.append(f"if ({condition}) {{ {body} }}")
    return " else\n".join(branches)


def server_parser(program):
    rows = []
    for spellings, value in options(program):
        names = ", ".join(map(json.dumps, spellings))
        rows.append(
            f'option({{{names}}}, {json.dumps(value)}, format(""));' if value else f"option({{{names}}});"
        )
    return "\n".join(rows)


class RealLlama:
    def __init__(self, repo, bench, server):
        self.repo = repo
        self.records = repo.path.parent / "records"
        self.records.mkdir()
        # The programs are of one package, and llama-bench has no --version.
        self.real_commit = re.search(r"version: .*?\b([0-9a-f]{7,40})\)", printed(server, "--version"))[1]
        self.files = {
            "CMakeLists.txt": CMAKE % self.records,
            "include/llama.h": "",
            "tools/llama-bench/CMakeLists.txt": TARGET.format(name="llama-bench", program=bench),
            "tools/llama-bench/llama-bench.cpp": bench_parser(bench),
            "tools/server/CMakeLists.txt": TARGET.format(name="llama-server", program=server),
            "common/arg.cpp": server_parser(server),
            # The mark of a server that logs its commit and settings only when asked to.
            "common/log.h": "#define LOG_LEVEL_TRACE\n",
        }

    def commit(self, subject, *, slowdown=1, env=None, own_commit=True, edits=()):
        """`slowdown` lets the program run only one part in that many of the time. `env` moves defaults.

        `edits` are patterns and their replacements in each line of its output.
        """
        launcher = LAUNCHER.format(
            python=sys.executable,
            subject=subject,
            records=self.records,
            real_commit=self.real_commit,
            reported="@COMMIT@" if own_commit else self.real_commit,
            env=env or {},
            slowdown=slowdown,
            edits=list(edits),
        )
        return self.repo.commit(subject, self.files | {"src/launcher.py": launcher})

    @property
    def built(self):
        return (self.records / "configured").exists()

    def bench_rows(self):
        """Every test that llama-bench ran, in its own words."""
        return [row for path in self.records.glob("*.stdout") for row in json.loads(path.read_text())]

    def server_logs(self):
        return [path.read_text(errors="replace") for path in self.records.glob("*.stderr")]
