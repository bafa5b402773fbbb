"""Where real programs crash or are stuck, found without a debugger."""

import sys

import pytest

from perfbisect.errors import Broken, PerfbisectError
from perfbisect.lab.backtrace import backtrace_of
from perfbisect.lab.runner import Runner
from perfbisect.search.failures import read_failure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stacks are noted on Linux only")

SOURCE = """#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
int *volatile nowhere;
void (*volatile no_function)(void);
void *inner(void *unused) { FAULT; return 0; }
void outer(void) { inner(0); }
void *worker(void *unused) { outer(); return 0; }
void threaded(void) { pthread_t thread; pthread_create(&thread, 0, worker, 0); pthread_join(thread, 0); }
int main(int count, char **words) { if (count > 1) threaded(); else outer(); }
"""
SEGFAULT = "*nowhere = 1"


@pytest.fixture
def stack_of(toy, cli, tool, monkeypatch):
    """Return what builds a program, lets it fail once, and then asks for the stack of that failure."""

    def stack_of(fault, launch="out/program", flags="", timeout=20):
        build = f"{tool('cc')} {flags} -pthread program.c -o program; mkdir out; cp program bench.sh out"
        files = {"program.c": SOURCE.replace("FAULT", fault), "build.sh": build}
        toy.add(1, launch=f"{launch} || exit", files=files)
        toy.add(2, launch=f"{launch} || exit", files=files)
        obtain = Runner.obtain
        stacks = []

        def obtain_and_trace(runner, commits, **options):
            [build] = obtain(runner, dict([next(iter(commits.items()))]), **options)
            with pytest.raises(Broken) as raised:
                runner.launch(build, timeout)
            stacks.append(backtrace_of(runner, build, read_failure(raised.value), timeout))
            raise PerfbisectError("The stack has been taken.")

        monkeypatch.setattr(Runner, "obtain", obtain_and_trace)
        cli("compare", *toy.ends)
        [stack] = stacks
        return stack

    return stack_of


def test_a_crash_in_a_child_of_the_shell_has_its_lines(stack_of):
    assert stack_of(SEGFAULT, flags="-g") == "inner (program.c:7)\nouter (program.c:8)\nmain (program.c:11)"


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("fault", "flags"),
    [("assert(nowhere)", ""), ("no_function()", ""), (SEGFAULT, "-no-pie"), ("abort()", "")],
)
def test_the_stack_is_that_of_the_thread_which_fails(stack_of, fault, flags):
    stack = stack_of(fault, "out/program threaded", flags)
    assert stack == "inner (program)\nouter (program)\nworker (program)"


def test_an_overflowed_stack_is_counted(stack_of):
    assert stack_of("inner(0)") == "inner (program), 256 frames"


def test_a_library_inside_python_has_its_names(stack_of):
    launch = f"{sys.executable} -c 'import ctypes; ctypes.CDLL(\"out/program\").outer()'"
    stack = stack_of(SEGFAULT, launch, "-shared -fPIC")
    assert stack.startswith("inner (program)\nouter (program)\n") and "/" not in stack


def test_a_hang_gives_the_busy_thread_first(stack_of):
    stack = stack_of("for (;;) {}", "out/program threaded", timeout=1)
    assert stack.startswith("Thread 1:\n  inner (program)\n  outer (program)\n  worker (program)\nThread 2:")
    assert "threaded (program)" in stack


@pytest.mark.slow
def test_a_hang_in_the_sleep_of_a_fork_is_not_woken(stack_of):
    stack = stack_of("int waitpid(int, int *, int); if (fork()) waitpid(-1, 0, 0); else sleep(99)", timeout=1)
    assert "sleep (libc" in stack and "inner (program)" in stack and "wait" not in stack


def test_launches_that_work_or_fail_otherwise_are_passed_over(stack_of, tmp_path):
    count = f"echo >> {tmp_path}/count; n=$(wc -l < {tmp_path}/count)"
    launch = f"{count}; case $n in 2) true;; 3) kill -ABRT $$;; *) out/program;; esac"
    assert stack_of(SEGFAULT, launch).startswith("inner (program)")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("fault", "launch"), [("exit(1)", "out/program"), (SEGFAULT, "env -i out/program")])
def test_there_is_none_of_an_exit_or_without_the_library(stack_of, fault, launch):
    assert stack_of(fault, launch) is None
