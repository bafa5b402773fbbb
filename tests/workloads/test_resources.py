import os
import sys

import pytest

from perfbisect.config import TargetTable
from perfbisect.machine.targets import Target
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import RESOURCE_METRICS, MemoryWatch


def target(backend):
    return Target("local", backend, TargetTable(), {}, (), None)


def test_a_childs_brief_spike_counts(tmp_path):
    watch = MemoryWatch(target("cpu"), RESOURCE_METRICS)
    spike = "import time; len(b'x' * (150 << 20)); time.sleep(0.4)"

    Shell().run(f'{sys.executable} -c "{spike}"; true', tmp_path, timeout=30, on_poll=watch)

    assert list(watch.values()) == ["peak_ram"]
    assert 150 < watch.values()["peak_ram"].amount < 200


@pytest.mark.parametrize(
    ("program", "mebibytes"),
    [
        pytest.param("held = b'x' * (100 << 20); os.fork()", 100, id="inherited"),
        pytest.param("held = b'x' * ((100 if os.fork() else 80) << 20)", 180, id="its own"),
    ],
)
def test_a_child_adds_only_memory_of_its_own(tmp_path, program, mebibytes):
    watch = MemoryWatch(target("cpu"), ["peak_ram"])
    command = [sys.executable, "-c", f"import os, time; {program}; time.sleep(1)"]

    Shell().run(command, tmp_path, timeout=30, on_poll=watch)

    assert mebibytes < watch.values()["peak_ram"].amount < mebibytes + 50


def test_vram_is_the_peak_of_what_the_driver_reports(monkeypatch):
    looks = [None, 3 << 30, 1 << 30]
    monkeypatch.setattr(Target, "vram_used", lambda target, pids: looks.pop(0))
    watch = MemoryWatch(target("cuda"), ["peak_vram"])

    watch(os.getpid())
    assert watch.values() == {}
    watch(os.getpid())
    watch(os.getpid())
    assert watch.values()["peak_vram"].amount == 3072
