import getpass
import platform

import pytest

from perfbisect.machine.facts import describe_machine, fingerprint
from perfbisect.system import host
from tests.support.gpus import Card, Machine, target, write_files


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)


def record(**table):
    return describe_machine(target(**table))


def test_a_machine_with_no_gpu(machine):
    facts = record(backend="cpu")
    assert {"os", "kernel", "cpu", "cpu threads", "memory", "compiler"} <= set(facts)
    assert not [name for name in facts if name.startswith("gpu")]


@pytest.mark.skipif(platform.system() != "Linux", reason="reads Linux's files")
def test_the_hosts_settings(machine, monkeypatch):
    monkeypatch.setattr(host, "ROOT", machine.folder)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    files = {
        "proc/cpuinfo": "processor\t: 0\nmodel name\t: Xeon(R)   E5-2680\n",
        "sys/kernel/mm/transparent_hugepage/enabled": "always [madvise] never",
        "sys/devices/system/cpu/cpufreq/policy0/scaling_governor": "schedutil",
        "sys/fs/cgroup/cpu.max": "150000 100000",
        "run/.containerenv": "",
    }
    write_files(machine.folder, files)
    expected = {"cpu": "Xeon(R) E5-2680", "huge pages": "madvise", "governor": "schedutil"}
    assert record().items() >= (expected | {"cpu quota": "1.5", "container": "Podman"}).items()


def test_nvidia(machine):
    machine.nvidia(Card(), Card(uuid="GPU-b"))
    machine.program("nvcc", {"--version": "Cuda compilation tools, release 12.4, V12.4.131\n"})
    expected = {
        "gpus": "2 × NVIDIA H100 80GB HBM3",
        "gpu architecture": "90",
        "gpu memory": "2 × 80 GiB",
        "gpu driver": "580.65.06",
        "cuda driver": "13.0",
        "gpu links": "2 × PCIe 5.0 x16 and 18 NVLinks",
        "gpu power limit": "2 × 700 W",
        "toolkit": "CUDA 12.4",
    }
    assert record().items() >= expected.items()


def test_amd(machine):
    machine.amd("0000:05:00.0")
    machine.program("hipconfig", {"--version": "6.3.42133-1b9c17779"})
    expected = {
        "gpus": "AMD Instinct MI300X",
        "gpu architecture": "gfx942",
        "gpu memory": "192 GiB",
        "gpu driver": "6.10.5",
        "rocm": "6.3.1",
        "gpu links": "32.0 GT/s PCIe x16 and XGMI",
        "gpu power limit": "750 W",
        "toolkit": "HIP 6.3.42133-1b9c17779",
    }
    assert record().items() >= expected.items()


VULKAN = """Devices:
========
GPU0:
\tdeviceType         = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
\tdeviceName         = AMD Radeon RX 7900 XTX (RADV NAVI31)
\tdriverName         = radv
\tdriverInfo         = Mesa 24.2.8
GPU1:
\tdeviceType         = PHYSICAL_DEVICE_TYPE_CPU
\tdeviceName         = llvmpipe (LLVM 19.1.1, 256 bits)
"""
SYCL = """[level_zero:gpu][level_zero:0] Intel(R) Level-Zero, Intel(R) Arc(TM) A770 Graphics 12.55.8 [1.3]
[opencl:gpu][opencl:0] Intel(R) OpenCL Graphics, Intel(R) Arc(TM) A770 Graphics OpenCL 3.0 NEO [24.39]
"""
GAUDI = "HL-225, 98304 MiB, 1.19.0-2427ed8\n" * 8
GAUDI_QUERY = "--query-aip=name,memory.total,driver_version --format=csv,noheader"


@pytest.mark.parametrize(
    ("backend", "program", "answers", "names", "driver"),
    [
        (
            "vulkan",
            "vulkaninfo",
            {"--summary": VULKAN},
            "AMD Radeon RX 7900 XTX (RADV NAVI31)",
            "radv Mesa 24.2.8",
        ),
        ("sycl", "sycl-ls", {"": SYCL}, "Intel(R) Arc(TM) A770 Graphics", "1.3"),
        ("cpu", "hl-smi", {GAUDI_QUERY: GAUDI}, "8 × Gaudi HL-225", "1.19.0-2427ed8"),
    ],
    ids=["vulkan", "sycl", "gaudi"],
)
def test_other_accelerators(machine, backend, program, answers, names, driver):
    machine.program(program, answers)
    facts = record(backend=backend)
    assert (facts["gpus"], facts["gpu driver"]) == (names, driver)


def test_tools_are_asked_through_the_wrapper_with_the_targets_variables(machine):
    machine.script("enter", 'INSIDE=boxed exec "$@"')
    machine.script("my-c++", 'echo "$INSIDE 14.2"')
    facts = record(wrapper=["enter"], env={"CXX": "my-c++"})
    assert (facts["compiler"], facts["wrapper"]) == ("boxed 14.2", "enter")


def test_settings_are_shown_and_nothing_private_is(machine, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "someuser")
    monkeypatch.setattr(platform, "node", lambda: "somehost.example.org")
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-somehost")
    machine.script("c++", "echo 'clang 19 (https://someuser:hunter2@example.org/llvm) /home/someuser/llvm'")
    shown = {
        "GGML_CUDA_DISABLE_GRAPHS": "1",
        "HSA_OVERRIDE_GFX_VERSION": "11.0.0",
        "OMP_PROC_BIND": "spread",
        "GOMP_CPU_AFFINITY": "0-15",
        "ONEAPI_DEVICE_SELECTOR": "level_zero:0",
    }
    hidden = {
        "LLAMA_API_KEY": "1234",
        "LLAMA_ARG_HOST": "otherhost",
        "LLAMA_ARG_MODEL": "/data/hunter2/model.gguf",
        "LLAMA_ARG_ALIAS": "someuser",
        "GGML_PEER": "192.0.2.1",
        "NCCL_PEER": "otherhost:5000",
        "CUDA_VISIBLE_DEVICES": "GPU-aaaa1111-0000",
    }
    for name, value in {**shown, **hidden, "UNRELATED": "1"}.items():
        monkeypatch.setenv(name, value)
    facts = record(env={"MY_LOGIN_WORD": "hunter2", "MY_WORD": "hunter2", "MY_SIZE": "4096"})
    assert facts.items() >= {**shown, **dict.fromkeys(hidden, "(set)"), "MY_SIZE": "4096"}.items()
    assert "UNRELATED" not in facts
    assert not [word for word in ("someuser", "somehost", "hunter2") if word in str(facts)]


def test_the_fingerprint_moves_with_the_machine_and_not_with_its_load(machine, monkeypatch):
    card = Card()
    machine.nvidia(card)
    first = fingerprint(target())
    card.used = 2**30
    card.load = 90
    monkeypatch.setenv("UNRELATED", "1")
    assert fingerprint(target()) == first
    moved = [fingerprint(target(env={"CUDA_HOME": path})) for path in ("/a", "/b")]
    assert first != moved[0] != moved[1]
    machine.nvidia(Card("Tesla P40"))
    assert fingerprint(target()) != first
