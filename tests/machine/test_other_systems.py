"""What differs on Windows and on an AMD APU, as far as it can be shown with neither."""

import os
import subprocess
import sys
import time

import pytest
import yaml

from perfbisect.config import TargetTable
from perfbisect.machine import amd
from perfbisect.machine.faults import noting_disturbance
from perfbisect.machine.targets import resolve_target
from perfbisect.projects.llama_cpp.build import cmake_options, hip_compilers
from perfbisect.system import host
from tests.support.act import ROOT
from tests.support.gpus import MIB, Machine, target, write_files


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


@pytest.mark.parametrize("vram", [None, 0, 150 * MIB])
def test_an_apus_memory_is_what_its_rocm_processes_hold(machine, vram):
    [card] = machine.amd("0001:05:00.0")
    (card / "mem_info_vram_used").unlink()
    if vram is not None:
        write_files(card, {"mem_info_vram_used": vram})
    # The CPU, two partitions, and another card.
    nodes = {0: (0, 0), 11: (1, 0x500), 12: (1, 0x501), 13: (0, 0x500)}
    for number, (gpu_id, (domain, location)) in enumerate(nodes.items()):
        files = {"gpu_id": gpu_id, "properties": f"simd_count 4\nlocation_id {location}\ndomain {domain}"}
        write_files(amd.KFD_FILES / f"topology/nodes/{number}", files)
    found = target()
    write_files(card, {"gpu_busy_percent": 90})
    with noting_disturbance(found) as idle:
        pass

    held = {"7/vram_11": 3000 * MIB, "8/vram_12": 1000 * MIB, "8/vram_13": 9000 * MIB}
    write_files(amd.KFD_FILES / "proc", held)
    with noting_disturbance(found) as busy:
        pass

    assert found.vram_used(set()) == 4000 * MIB
    assert idle.reason is None and "another process" in busy.reason


@pytest.mark.parametrize(
    ("is_windows", "sycl", "hip"),
    [(True, ["cl", "icx"], "bin/clang++.exe"), (False, ["icx", "icpx"], "bin/clang++")],
)
def test_gpu_compilers_have_the_systems_names(machine, monkeypatch, is_windows, sycl, hip):
    found = resolve_target("local", TargetTable(backend="sycl"))
    monkeypatch.setattr(host, "IS_WINDOWS", is_windows)
    options = cmake_options({"GGML_SYCL"}, found, ccache=False, tool="bench")
    assert [options["CMAKE_C_COMPILER"], options["CMAKE_CXX_COMPILER"]] == sycl
    assert hip_compilers("bin")["CMAKE_CXX_COMPILER"] == hip


def test_the_action_finds_the_programs_of_a_windows_environment(machine, tmp_path):
    """The stand-in for Python makes an environment as Windows does: with Scripts, and no bin."""
    machine.script("python3", "exit 9009")
    machine.script("tool", 'echo "${0##*/} $1"')
    copy = f'cp {machine.folder}/bin/tool "$4/Scripts/$name"'
    machine.script("python", f'mkdir -p "$4/Scripts"; for name in pip python; do {copy}; done')
    env = {"PATH": os.environ["PATH"], "RUNNER_OS": "Windows", "RUNNER_TEMP": str(tmp_path), "SOURCE": "x"}
    steps = yaml.safe_load((ROOT / "workflows/perfbisect/action.yml").read_text())["runs"]["steps"]
    printed = [subprocess.check_output(["bash", "-ec", step["run"]], env=env, text=True) for step in steps]
    assert printed == ["pip install\npip install\n", "python -P\n"]


@pytest.mark.skipif(sys.platform == "win32", reason="the toy's scripts need sh")
def test_wall_time_does_not_come_from_a_coarse_clock(toy, cli, monkeypatch):
    # Before Python 3.13, Windows's `time.monotonic` ticks every 15.6 ms. Here it hardly ticks at all.
    exact = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: exact() // 1000 * 1000)
    metric = '[[workload.metrics]]\nname = "wall"\nwall_time = true\nunit = "s"\nbetter = "lower"\n'
    toy.configure(f"{metric}[search]\nmax_launches = 4\n")
    toy.history(100, 100)
    ran = cli("compare", *toy.ends, "--json")
    (wall,) = (metric for metric in ran.target["metrics"] if metric["metric"] == "wall")
    assert 0 < wall["before"] < 100
