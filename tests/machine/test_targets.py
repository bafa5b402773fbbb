import pynvml
import pytest

from perfbisect.errors import BadInput
from perfbisect.machine.targets import check_devices
from perfbisect.system import host
from tests.support.gpus import Card, Machine, target


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


@pytest.fixture
def three_cards(machine):
    """NVML lists them in another order than the bus does."""
    return machine.nvidia(
        Card("RTX 5090", (12, 0), "GPU-cccc", "00000000:C1:00.0"),
        Card("Tesla P40", (6, 1), "GPU-aaaa", "00000000:03:00.0"),
        Card("Tesla T4", (7, 5), "GPU-abbb", "00000000:41:00.0"),
    )


def names(resolved):
    return [gpu.name for gpu in resolved.gpus]


@pytest.mark.parametrize(
    ("system", "processor", "backend"),
    [("Linux", "x86_64", "cpu"), ("Darwin", "arm64", "metal"), ("Darwin", "x86_64", "cpu")],
)
def test_without_a_card_the_system_decides(machine, monkeypatch, system, processor, backend):
    monkeypatch.setattr(host, "IS_MACOS", system == "Darwin")
    monkeypatch.setattr(host, "ARCHITECTURE", processor)
    found = target()
    assert (found.backend, found.gpus, found.arch, found.env) == (backend, (), None, {})


def test_nvidia_cards_are_found_in_bus_order(three_cards):
    found = target(env={"GGML_CUDA_FORCE_MMQ": "1"})
    assert (found.backend, found.arch) == ("cuda", "61;75;120")
    assert names(found) == ["Tesla P40", "Tesla T4", "RTX 5090"]
    assert found.env == {"GGML_CUDA_FORCE_MMQ": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_the_table_overrides_what_is_detected(three_cards):
    assert target(arch="90").arch == "90"
    assert target(backend="cpu").gpus == ()


@pytest.mark.parametrize(
    ("visible", "devices", "selected", "expected"),
    [
        (None, [2, 0], "2,0", ["RTX 5090", "Tesla P40"]),
        ("2,1", [1], "1", ["Tesla T4"]),
        ("2, 1", [], None, ["RTX 5090", "Tesla T4"]),
        ("GPU-cccc,GPU-ab", [1], "GPU-ab", ["Tesla T4"]),
        ("1,-1,0", [], None, ["Tesla T4"]),
        ("1,7,0", [], None, ["Tesla T4"]),
        ("0,GPU-a", [], None, ["Tesla P40"]),
    ],
)
def test_devices_count_within_what_is_allowed(three_cards, monkeypatch, visible, devices, selected, expected):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = target(devices=devices)
    check_devices(found)
    assert (found.env.get("CUDA_VISIBLE_DEVICES"), names(found)) == (selected, expected)


def test_the_targets_own_variable_comes_before_the_users(three_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert names(target(env={"CUDA_VISIBLE_DEVICES": "1,2"}, devices=[1])) == ["RTX 5090"]


@pytest.mark.parametrize("strict", [True, False])
def test_an_index_past_the_allowed_cards_is_refused(three_cards, monkeypatch, strict):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    found = target(devices=[2])
    assert found.env["CUDA_VISIBLE_DEVICES"] == ""
    with pytest.raises(BadInput, match=r"device 2.*CUDA_VISIBLE_DEVICES='0,1'") as raised:
        check_devices(found, strict=strict)
    assert "0 to 1" in raised.value.fix


def test_an_empty_variable_hides_every_card(three_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert target().backend != "cuda"
    with pytest.raises(BadInput, match="CUDA_VISIBLE_DEVICES=''"):
        check_devices(target(backend="cuda"))


def test_a_card_that_the_user_may_not_open_is_not_numbered(three_cards):
    three_cards.cards[1].error = pynvml.NVML_ERROR_NO_PERMISSION
    assert names(target(devices=[0])) == ["Tesla T4"]


def test_a_mig_slice_has_its_cards_architecture(machine):
    card = Card()
    machine.nvidia(card, Card("H100 MIG 1g.10gb", (0, 0), "MIG-5555", parent=card))
    found = target(env={"CUDA_VISIBLE_DEVICES": "MIG-5555"})
    assert (names(found), found.arch) == (["H100 MIG 1g.10gb"], "90")


def test_a_wrapper_numbers_the_cards_that_it_was_given(three_cards, machine):
    machine.program("nvidia-smi", {"-L": "GPU 0: RTX 5090 (UUID: GPU-cccc)\n"})
    assert names(target(wrapper=["env"], devices=[0])) == ["RTX 5090"]


@pytest.mark.parametrize("backend", ["cuda", "hip"])
def test_missing_gpus_stop_a_run_but_not_a_plan(machine, backend):
    found = target(backend=backend, devices=[1])
    assert found.env[f"{backend.upper()}_VISIBLE_DEVICES"] == "1"
    check_devices(found, strict=False)
    check_devices(target(backend=backend, wrapper=["env"]))
    with pytest.raises(BadInput, match="--backend cpu"):
        check_devices(found)


def test_amd_cards_are_found(machine, monkeypatch):
    machine.amd("0000:05:00.0", "0000:26:00.0", "0000:46:00.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")  # HIP obeys it too
    found = target(devices=[1])
    assert (found.backend, found.arch, found.env) == ("hip", "gfx942", {"HIP_VISIBLE_DEVICES": "2"})
    assert [(gpu.name, gpu.bus) for gpu in found.gpus] == [("AMD Instinct MI300X", "0000:46:00.0")]


def test_amd_cards_that_differ_only_in_their_pci_domain(machine):
    machine.amd("0002:00:00.0", "0003:00:00.0")
    assert [gpu.bus for gpu in target().gpus] == ["0002:00:00.0", "0003:00:00.0"]


def test_rocm_is_found_off_the_path(machine):
    machine.amd("0000:05:00.0")
    assert target(env={"PATH": "/nowhere"}).backend == "hip"


@pytest.mark.parametrize(
    ("backend", "variable", "before", "after"),
    [
        ("vulkan", "GGML_VK_VISIBLE_DEVICES", None, "1,0"),
        ("vulkan", "GGML_VK_VISIBLE_DEVICES", "4,5", "5,4"),
        ("sycl", "ONEAPI_DEVICE_SELECTOR", None, "level_zero:1;level_zero:0"),
        ("sycl", "ONEAPI_DEVICE_SELECTOR", "level_zero:*", "level_zero:1;level_zero:0"),
        ("sycl", "ONEAPI_DEVICE_SELECTOR", "opencl:2,3", "opencl:3;opencl:2"),
    ],
)
def test_vulkan_and_sycl_devices_need_not_be_listed(machine, backend, variable, before, after):
    found = target(backend=backend, devices=[1, 0], env={variable: before} if before else {})
    check_devices(found)
    assert found.env == {variable: after}


@pytest.mark.parametrize(
    ("backend", "devices", "message"),
    [("cpu", [0], "CPU"), ("metal", [1], "device 0"), ("cuda", [0, 0], "twice")],
)
def test_a_choice_that_makes_no_sense_is_refused(machine, backend, devices, message):
    with pytest.raises(BadInput, match=message):
        target(backend=backend, devices=devices)


@pytest.mark.parametrize(("devices", "visible"), [([], ("1", "2")), ([1], ("2",))])
def test_exported_vulkan_devices_hold_in_every_era(monkeypatch, devices, visible):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "1,2")
    found = target(backend="vulkan", devices=devices)
    assert (found.visible, found.shell.variable("GGML_VULKAN_DEVICE")) == (visible, visible[0])
