import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from perfbisect.cli import doctor
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.machine import doctor as timing
from perfbisect.result import Result, TargetResult
from perfbisect.system import host
from perfbisect.system.home import home
from tests.support.gpus import MIB, Card, Machine, target, write_files

CUSTOM = {
    "project": {"build": "make", "keep": ["bench"]},
    "workload": {
        "command": "./bench",
        "metrics": [{"name": "speed", "pattern": "(?P<value>[0-9]+)", "unit": "t/s", "better": "higher"}],
    },
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 0.01)
    monkeypatch.setenv("COLUMNS", "200")
    machine = Machine(tmp_path / "machine", monkeypatch)
    machine.program("ccache", {"--version": "ccache version 4.9\n"})
    return machine


@pytest.fixture
def examine(machine, capsys):
    def run(config=None, against=None, **table):
        code = doctor.run_doctor(
            Config.model_validate(config or {}), [target(**table)], against, as_json=True
        )
        [found] = json.loads(capsys.readouterr().out)["targets"]
        troubles = [check for check in found["checks"] if check["status"] != "ok"]
        assert all(check["fix"] for check in troubles)
        texts = {check["topic"]: "{status}: {found} {fix}".format(**check) for check in troubles}
        return SimpleNamespace(code=code, troubles=texts, **found)

    return run


def install_cuda(machine, release, architectures, compiles=True):
    answers = {
        "--version": f"Cuda compilation tools, release {release}, V{release}.88\n",
        "--list-gpu-arch": "".join(f"compute_{arch}\n" for arch in architectures),
    }
    machine.program("nvcc", answers | ({"-x cu -E /dev/null": "# 1\n"} if compiles else {}))


def test_a_machine_with_no_gpu_is_fine_and_stays_as_it_was(machine, capsys):
    assert doctor.run_doctor(Config(), [target(backend="cpu")], None, as_json=False) == 0
    assert "local" in capsys.readouterr().out
    assert not home().exists()


def test_a_healthy_gpu(machine, examine):
    machine.nvidia(Card())
    install_cuda(machine, "13.0", [75, 90])
    found = examine()
    assert found.code == 0
    assert {"devices", "architecture", "gpu use"} <= {check["topic"] for check in found.checks} - set(
        found.troubles
    )


@pytest.mark.parametrize(
    ("capability", "release", "driver", "compiles", "topic", "advice"),
    [
        ((6, 1), "13.0", 13000, True, "architecture", "CUDA 12"),
        ((12, 0), "12.4", 13000, True, "architecture", "newer CUDA"),
        ((9, 0), "13.0", 12080, True, "driver", "12 toolkit"),
        ((9, 0), "13.0", 13000, False, "host compiler", "older GCC"),
    ],
)
def test_a_toolkit_that_does_not_fit(machine, examine, capability, release, driver, compiles, topic, advice):
    machine.nvidia(Card(capability=capability)).cuda = driver
    install_cuda(machine, release, [75, 90], compiles)
    found = examine()
    assert found.code == 3
    assert advice in found.troubles[topic]


@pytest.mark.parametrize(
    ("table", "config", "broken", "topic"),
    [
        ({"env": {"CXX": "no-such-compiler"}}, {}, None, "c++"),
        ({"wrapper": ["no-such-runner"]}, {}, None, "wrapper"),
        ({"backend": "cuda"}, {}, "nvcc", "devices"),
        ({"backend": "vulkan"}, {}, "glslc", "glslc"),
        ({}, {"project": {"kind": "koboldcpp"}}, "make", "make"),
    ],
)
def test_what_is_missing_is_an_error(machine, examine, table, config, broken, topic):
    if broken:
        machine.script(broken, "exit 127")
    found = examine(config, **table)
    assert found.code == 3
    assert found.troubles[topic].startswith("error")


def test_a_custom_project_needs_none_of_llama_cpps_tools(examine):
    assert examine(CUSTOM, backend="hip", env={"CXX": "no-such-compiler"}).code == 0


def test_what_spoils_timing_is_a_warning(machine, examine, monkeypatch):
    hot = pynvml.nvmlClocksEventReasonHwThermalSlowdown
    machine.nvidia(Card(processes={7: MIB}, used=900 * MIB, reasons=hot, power_limit=350_000))
    install_cuda(machine, "13.0", [90])
    machine.script("ccache", "exit 127")
    files = {"sys/devices/system/cpu/cpufreq/policy0/scaling_governor": "powersave"}
    write_files(machine.folder, files | {"sys/fs/cgroup/cpu.max": "50000 100000"})
    monkeypatch.setattr(host, "ROOT", machine.folder)
    monkeypatch.setattr(psutil, "cpu_percent", lambda seconds, percpu: [100, 100])
    monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=False))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=5 * 10**9))
    found = examine()
    assert found.code == 0
    on_the_gpu = {"gpu use", "throttling", "power limit"}
    on_the_cpu = {"governor", "cpu quota", "cpu use"}
    assert set(found.troubles) == on_the_gpu | on_the_cpu | {"battery", "ccache", "disk"}
    assert "holding 900 MiB" in found.troubles["gpu use"]


def test_an_idle_mi300x_is_free_though_its_driver_holds_memory(machine, cli):
    [files] = machine.amd("0000:05:00.0")
    assert "MI300X) is free" in cli("doctor").out
    write_files(files, {"mem_info_vram_used": 900 * MIB})
    assert "holding 900 MiB" in cli("doctor").out


def test_a_runner_service_whose_frozen_path_lacks_the_toolkit(machine, cli, monkeypatch):
    machine.nvidia(Card())
    install_cuda(machine, "13.0", [90])
    monkeypatch.setattr(host, "ROOT", machine.folder)
    runner = machine.folder / "gpu-runner"
    unit = "etc/systemd/system/actions.runner.me.gpu.service"
    write_files(machine.folder, {unit: f"[Service]\nWorkingDirectory={runner}"})
    write_files(runner, {".path": machine.folder})
    assert re.search("gpu-runner .*lacks nvcc", cli("doctor", "--json").out)
    write_files(runner, {".path": os.environ["PATH"]})
    mended = cli("doctor", "--json").out
    assert "gpu-runner" in mended and "lacks nvcc" not in mended


def test_a_full_disk_is_an_error(examine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    assert examine().troubles["disk"].startswith("error")


def result_from(**machines):
    targets = [TargetResult(name=name, verdict="culprit", machine=facts) for name, facts in machines.items()]
    return Result(run="1", repo="r", good="a", bad="b", targets=targets).model_dump_json(indent=2)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_against_lists_only_what_differs(examine, encoding, newline):
    here = examine().machine
    there = here | {"cpu": "Xeon", "gpus": "3 × Tesla P40"}
    Path("result.json").write_text(result_from(local=there, other={"cpu": "M2"}), encoding, newline=newline)
    differences = [
        {"fact": "cpu", "here": here["cpu"], "there": "Xeon"},
        {"fact": "gpus", "here": None, "there": "3 × Tesla P40"},
    ]
    assert examine(against=Path()).against == [{"name": "local", "differences": differences}]


def test_against_doctors_own_output(machine, capsys):
    doctor.run_doctor(Config(), [target()], None, as_json=True)
    Path("there.json").write_text(capsys.readouterr().out)
    doctor.run_doctor(Config(), [target()], Path("there.json"), as_json=False)
    assert "there (local)" not in capsys.readouterr().out
    doctor.run_doctor(Config(), [target()], Path("there.json"), as_json=True)
    [examined] = json.loads(capsys.readouterr().out)["targets"]
    assert examined["against"] == [{"name": "local", "differences": []}]


def test_another_machines_text_stays_text(machine, capsys):
    Path("result.json").write_text(result_from(p40={"cpu": "[/bold]Xeon\x1b[2J :fire:"}))
    doctor.run_doctor(Config(), [target()], Path("result.json"), as_json=False)
    printed = capsys.readouterr().out
    assert "there (p40)" in printed
    assert "[/bold]Xeon :fire:" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("# Report", "not a result.json"),
        ("[]", "not a result.json"),
        (result_from(local={"cpu": "Xeon"})[:-9], "not a result.json"),
        (result_from(local={}), "describes no machine"),
        ("huge", "too large"),
    ],
    ids=["missing", "markdown", "other json", "cut short", "no machine", "huge"],
)
def test_a_file_that_cannot_be_compared(machine, content, message):
    if content:
        Path("result.json").write_text(content)
    if content == "huge":
        os.truncate("result.json", 4 * 10**9)
    with pytest.raises(BadInput, match=message):
        doctor.run_doctor(Config(), [target()], Path("result.json"), as_json=False)
