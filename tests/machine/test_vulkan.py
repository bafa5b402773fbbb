import json
from pathlib import Path

import pytest

from perfbisect.config import TargetTable
from perfbisect.errors import BadInput
from perfbisect.machine import amd
from perfbisect.machine.facts import describe_machine
from perfbisect.machine.faults import noting_disturbance
from perfbisect.machine.targets import check_devices, resolve_target
from tests.support.gpus import Card, Machine, target, write_files

H100 = "DISCRETE_GPU", "NVIDIA H100 80GB HBM3", "0x10de", "aaaa1111-0000"
RADEON = (
    "DISCRETE_GPU",
    "AMD Radeon RX 7900 XTX (RADV NAVI31)",
    "0x1002",
    "00000000-0300-0000-0000-000000000000",
)
ARC = "DISCRETE_GPU", "Intel(R) Arc(tm) A770 Graphics", "0x8086", "8680a056-0800"
IRIS = "INTEGRATED_GPU", "Intel(R) Iris(R) Xe Graphics", "0x8086", "8680499a-0100"
LLVMPIPE = "CPU", "llvmpipe (LLVM 15.0.6, 256 bits)", "0x10005", "6d657361-3232"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


def offer(machine, *devices, **tools):
    blocks = (
        f"GPU{index}:\n\tvendorID = {vendor}\n\tdeviceType = PHYSICAL_DEVICE_TYPE_{kind}\n"
        f"\tdeviceName = {name}\n\tdriverName = maker\n\tdriverInfo = 1.2\n\tdeviceUUID = {uuid}\n"
        for index, (kind, name, vendor, uuid) in enumerate(devices)
    )
    machine.program("vulkaninfo", {"--summary": "Devices:\n========\n" + "".join(blocks)})
    for name, is_there in tools.items():
        machine.script(name, "echo 1" if is_there else "exit 1")


@pytest.mark.parametrize(
    ("devices", "tools", "builds", "backend", "gpus"),
    [
        ([IRIS, ARC, ARC, LLVMPIPE], {"glslc": False}, "compiled", "vulkan", [ARC]),
        ([IRIS], {"glslc": True}, "compiled", "vulkan", [IRIS]),
        ([IRIS], {"glslc": False}, "compiled", "cpu", []),
        ([IRIS], {"glslc": False}, "published", "vulkan", [IRIS]),
        ([LLVMPIPE], {"glslc": True}, "published", "cpu", []),
        ([ARC], {"glslc": True}, "own", "cpu", []),
        ([H100], {"glslc": True, "nvcc": True}, "compiled", "cuda", [H100]),
        ([H100], {"glslc": True, "nvcc": False}, "compiled", "vulkan", [H100]),
        ([H100], {"glslc": False, "nvcc": False}, "compiled", "cuda", [H100]),
        ([H100], {"glslc": True, "nvcc": False}, "published", "cuda", [H100]),
    ],
)
def test_it_is_detected_where_it_is_the_only_way(machine, devices, tools, builds, backend, gpus):
    offer(machine, *devices, **tools)
    if H100 in devices:
        machine.nvidia(Card())
    found = resolve_target("local", TargetTable(), builds)
    assert (found.backend, [gpu.name for gpu in found.gpus]) == (backend, [gpu[1] for gpu in gpus])
    assert "GGML_VK_VISIBLE_DEVICES" not in found.env


def test_a_gpu_that_is_hidden_from_cuda_is_left_alone(machine):
    offer(machine, H100, glslc=True)
    machine.nvidia(Card())
    assert target(env={"CUDA_VISIBLE_DEVICES": ""}).backend == "cpu"


def test_an_nvidia_card_is_recorded_and_monitored_as_under_cuda(machine):
    offer(machine, IRIS, H100)
    card = Card()
    machine.nvidia(card)
    found = target(backend="vulkan")
    facts = describe_machine(found)
    assert (facts["gpus"], facts["gpu driver"], facts["gpu power limit"]) == (H100[1], "maker 1.2", "700 W")
    assert facts["gpu memory"] == describe_machine(target())["gpu memory"] and found.arch is None
    with noting_disturbance(found) as seen:
        vars(card).update(processes={7: 1 << 30}, used=1 << 30, load=90)
    assert "another process" in seen.reason and H100[1] in seen.reason


def test_an_amd_card_is_monitored_through_its_drivers_files(machine):
    offer(machine, RADEON)
    files = {"mem_info_vram_total": 24 << 30, "mem_info_vram_used": 5 << 30, "gpu_busy_percent": 80}
    write_files(amd.DRIVER_FILES / "0000:03:00.0", files)
    found = target()
    with noting_disturbance(found) as seen:
        assert found.vram_used([]) == 5 << 30
    assert describe_machine(found)["gpu memory"] == "24 GiB" and "another process" in seen.reason


def test_a_device_that_is_not_there_is_refused(machine):
    offer(machine, IRIS, ARC)
    assert [gpu.name for gpu in target(backend="vulkan", devices=[0]).gpus] == [IRIS[1]]
    with pytest.raises(BadInput, match="0 to 1"):
        check_devices(target(backend="vulkan", devices=[2]))


def test_mesas_real_software_driver_is_taken_only_by_name(tool, cli, monkeypatch):
    program = Path(tool("vulkaninfo"))
    drivers = list(program.parent.parent.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not drivers:
        pytest.skip("lavapipe is not installed")
    Path("bin").mkdir()
    Path("bin/vulkaninfo").symlink_to(program)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    monkeypatch.setenv("VK_DRIVER_FILES", str(drivers[0]))

    def examined(*words):
        return json.loads(cli("doctor", "--releases", "--json", *words).out)["targets"][0]

    assert examined()["machine"]["backend"] != "vulkan"
    checks = examined("--backend", "vulkan")["checks"]
    assert [check["status"] for check in checks if check["topic"] == "devices"] == ["warning"]
    facts = examined("--backend", "vulkan", "--devices", "0")["machine"]
    assert facts["gpus"].startswith("llvmpipe") and "Mesa" in facts["gpu driver"]
