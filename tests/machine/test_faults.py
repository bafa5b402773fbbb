import os
import shutil
import threading
from contextlib import nullcontext

import pynvml
import pytest

from perfbisect.errors import Broken, MachineFailure
from perfbisect.machine import faults, nvidia
from perfbisect.machine.faults import check_health, noting_disturbance
from perfbisect.system import processes
from perfbisect.system.home import home
from tests.support.gpus import MIB, Card, Machine, Nvml, target, write_files

OTHER = "another process"
HEAT = "heat"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


def cause(disturbance, gpu="H100"):
    """Return which of the two causes a disturbance gives, and check that it names the GPU."""
    if disturbance.reason is None:
        return None
    assert gpu in disturbance.reason
    [named] = [each for each in (OTHER, HEAT) if each in disturbance.reason]
    return named


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        pytest.param({}, {"load": 95}, None, id="our own load still shows"),
        pytest.param({}, {"reasons": pynvml.nvmlClocksEventReasonSwPowerCap}, None, id="power cap"),
        pytest.param({"processes": {7: MIB}, "used": 900 * MIB}, {}, None, id="idle server"),
        pytest.param({}, {"processes": {7: None}}, None, id="stale pid"),
        pytest.param({"hot_nanoseconds": 10**12}, {}, None, id="hot long ago"),
        pytest.param({}, {"processes": {7: MIB}, "used": 900 * MIB}, OTHER, id="newcomer"),
        pytest.param({"processes": {7: MIB}, "load": 80}, {"processes": {}}, OTHER, id="busy, then left"),
        pytest.param({}, {"used": 900 * MIB, "load": 80}, OTHER, id="hidden by a container"),
        pytest.param({}, {"reasons": pynvml.nvmlClocksEventReasonSwThermalSlowdown}, HEAT, id="hot"),
        pytest.param({}, {"hot_nanoseconds": 10**9}, HEAT, id="cooled since"),
    ],
)
def test_what_counts_as_a_disturbance(machine, before, after, expected):
    card = Card(**before)
    machine.nvidia(card)
    with noting_disturbance(target()) as seen:
        vars(card).update(after)
    assert cause(seen) == expected


@pytest.mark.parametrize(
    "traces",
    [
        {"processes": {7: MIB}, "used": 900 * MIB, "load": 95},
        {"reasons": pynvml.nvmlClocksEventReasonHwSlowdown},
    ],
)
def test_the_traces_of_our_own_launch_are_waited_out(machine, monkeypatch, traces):
    card = Card()
    machine.nvidia(card)
    monkeypatch.setattr(faults, "SETTLE_SECONDS", 30)
    with noting_disturbance(target()) as seen:
        vars(card).update(traces)
        threading.Timer(0.1, vars(card).update, [vars(Card())]).start()
    assert seen.reason is None


def test_only_the_targets_own_cards_count(machine):
    machine.nvidia(Card(), Card(uuid="GPU-b", bus="00000000:2A:00.0", processes={7: MIB}, load=99))
    for devices, expected in (([0], None), ([1], OTHER)):
        with noting_disturbance(target(devices=devices)) as seen:
            pass
        assert cause(seen) == expected


QUERIES = [name for name in vars(Nvml) if name[0].isupper()][1:]


@pytest.mark.parametrize("unsupported", [[name] for name in QUERIES] + [QUERIES[4:]], ids=" ".join)
def test_any_query_may_be_unsupported(machine, unsupported):
    machine.nvidia(Card()).unsupported.update(unsupported)
    found = target(backend="cuda")
    with noting_disturbance(found) as seen:
        check_health(found)
        found.vram_used([1])
    assert seen.reason is None
    assert "None" not in str(nvidia.describe(found.gpus))
    assert len(found.gpus) == (unsupported[0] not in ("Count_v2", "HandleByIndex_v2"))


def test_an_amd_card_is_monitored_through_its_drivers_files(machine):
    [files] = machine.amd("0000:05:00.0")
    found = target()
    changes = [
        ({}, None),
        ({"gpu_busy_percent": 90}, OTHER),
        ({"gpu_busy_percent": 0, "hwmon/hwmon3/temp2_input": 101_000}, HEAT),
    ]
    write_files(files, {"mem_info_vram_used": 2000 * MIB})
    for change, expected in changes:
        write_files(files, change)
        with noting_disturbance(found) as seen:
            pass
        assert cause(seen, "MI300X") == expected
    assert found.vram_used([1]) == 2000 * MIB
    check_health(found)
    shutil.rmtree(files)
    with pytest.raises(MachineFailure, match="MI300X"):
        check_health(found)


def test_a_lost_nvidia_card_is_the_machines_fault(machine):
    card = Card()
    machine.nvidia(card)
    found = target()
    check_health(found)
    card.error = pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(MachineFailure, match="H100"):
        check_health(found)


OURS = os.getpid()
DESKTOP = os.getppid()
UNSEEN = 2**22 + 1


@pytest.mark.parametrize(
    ("host_pids", "state", "expected"),
    [
        pytest.param(True, {"processes": {OURS: 700 * MIB}, "graphics": {DESKTOP: MIB}}, 700, id="ours"),
        pytest.param(True, {"graphics": {DESKTOP: 1000 * MIB}}, 0, id="not started yet"),
        pytest.param(True, {"processes": {OURS: None}}, 1000, id="no figures"),
        pytest.param(True, {"processes": {UNSEEN: 700 * MIB}}, 1000, id="other pids"),
        pytest.param(True, {}, 1000, id="hidden"),
        pytest.param(False, {"processes": {DESKTOP: 700 * MIB}}, 1000, id="container"),
    ],
)
def test_vram_is_by_process_where_pids_can_be_trusted(machine, monkeypatch, host_pids, state, expected):
    machine.nvidia(Card(used=1000 * MIB, **state))
    monkeypatch.setattr(processes, "sees_host_pids", lambda: host_pids)
    assert target().vram_used([OURS]) == expected * MIB


def test_vram_is_summed_over_cards_and_unknown_without_any(machine):
    machine.nvidia(Card(used=3 * MIB), Card(uuid="GPU-b", used=4 * MIB))
    assert target().vram_used([OURS]) == 7 * MIB
    assert target(backend="cpu").vram_used([OURS]) is None


@pytest.mark.parametrize(
    ("backend", "printed", "is_the_machines"),
    [
        ("cuda", "CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("cuda", "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected", True),
        ("cuda", "CUDA error: uncorrectable ECC error encountered", True),
        ("cuda", "CUDA error: an illegal memory access was encountered", False),
        ("cuda", "vk::Queue::submit: ErrorDeviceLost", False),
        ("cpu", "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected", False),
        ("cpu", "error: the GPU has fallen off the bus", True),
        ("cpu", "write: No space left on device", True),
    ],
)
def test_a_gpu_that_cannot_be_used_is_no_commits_failure(machine, backend, printed, is_the_machines):
    machine.nvidia(Card())
    home().mkdir(parents=True, exist_ok=True)
    failure = Broken("it exited with status 1", f"$ sh -c 'true\necho GPU is lost'\n{printed}\n")
    with pytest.raises(MachineFailure) if is_the_machines else nullcontext():
        faults.check_launch_failure(failure, target(backend=backend))
