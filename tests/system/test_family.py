"""All the processes of a launch are stopped, however they were started."""

import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from perfbisect.system import family
from perfbisect.system.family import Family, Guard
from perfbisect.system.processes import MARK
from tests.support.toy import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has turns")


def test_a_process_that_was_loading_its_program_at_the_first_look_is_stopped_later(monkeypatch):
    monkeypatch.setattr(family, "_STARTING_SECONDS", 60)
    earlier_pids = psutil.pids()
    marked = {"env": os.environ | {MARK: "ours"}, "start_new_session": True}
    with (
        subprocess.Popen(["sleep", "60"], **marked) as first,
        subprocess.Popen(["sleep", "60"], **marked) as stray,
        closing(Guard()) as guard,
    ):
        try:
            launch = Family(first.pid, "ours", earlier_pids, guard)
            with monkeypatch.context() as while_loading:
                while_loading.setattr(family, "mark_of", lambda _: None)
                launch.stop()
            launch.go_on()
            launch.stop()
            assert wait_for(lambda: psutil.Process(stray.pid).status() == psutil.STATUS_STOPPED)
        finally:
            first.kill()
            stray.kill()
