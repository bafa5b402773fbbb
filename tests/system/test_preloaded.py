"""The preloaded clock, as programs see it after they have been stopped for an hour."""

import sys
import time
from contextlib import closing

import pytest

from perfbisect.lab.turns import compiled_library
from perfbisect.system.preloaded import SharedClock
from perfbisect.system.shell import Shell

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has turns")

# Each wait has a deadline, which on the real clock passed long ago.
WAITS = """
import threading, time
for wait in time.sleep, threading.Event().wait:
    start = time.monotonic()
    wait(0.05)
    print(time.monotonic() - start)
"""


@pytest.fixture
def run(tool, tmp_path):
    tool("cc")
    with closing(SharedClock()) as clock:
        clock.leave_out(3600)
        shell = clock.given_to(compiled_library(Shell()).loaded_into(Shell(), 24))
        yield lambda command: shell.run(command, tmp_path, timeout=60).checked("it").stdout.split()


def test_a_child_has_the_same_clock(run):
    [seconds] = run("true; date +%s")
    assert time.time() - int(seconds) == pytest.approx(3600, abs=100)


def test_waits_are_not_cut_short(run):
    assert [float(seconds) >= 0.049 for seconds in run([sys.executable, "-c", WAITS])] == [True, True]
