"""The CPU, the memory and the operating system."""

import contextlib
import getpass
import os
import platform
import re
import sys
from pathlib import Path

import psutil

from perfbisect.system.shell import Shell

ROOT = Path("/")
PCI_DRIVERS = Path("/sys/bus/pci/drivers")
IS_MACOS = platform.system() == "Darwin"
IS_WINDOWS = platform.system() == "Windows"
ARCHITECTURE = platform.machine()
_WINDOWS_FEATURES = {"avx": 39, "avx2": 40}  # as IsProcessorFeaturePresent numbers them
_CONTAINER_MARKS = {".dockerenv": "Docker", "run/.containerenv": "Podman", ".singularity.d": "Apptainer"}


def describe_host(shell: Shell) -> dict[str, str]:
    huge_pages = re.search(r"\[(\w+)\]", read(ROOT / "sys/kernel/mm/transparent_hugepage/enabled"))
    reserved = read(ROOT / "proc/sys/vm/nr_hugepages")
    quota = cpu_quota()
    return {
        "os": _operating_system(shell),
        "kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
        "container": _container(),
        "cpu": cpu_name(),
        "cpu threads": str(cpu_threads()),
        "cpu quota": f"{quota:g}" if quota else "",
        "governor": ", ".join(governors()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "huge pages": huge_pages[1] if huge_pages else "",
        "reserved huge pages": reserved if reserved != "0" else "",
    }


def cpu_name() -> str:
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(
            winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        ) as key:
            return " ".join(winreg.QueryValueEx(key, "ProcessorNameString")[0].split())
    if IS_MACOS:
        return Shell().ask("sysctl", "-n", "machdep.cpu.brand_string") or ""
    # On Arm, cpuinfo has only part numbers, and lscpu knows their names.
    text = read(ROOT / "proc/cpuinfo")
    text = text if "model name" in text else Shell({"LC_ALL": "C"}).ask("lscpu") or ""
    name = re.search(r"^\s*model name\s*:(.+)", text, re.MULTILINE | re.IGNORECASE)
    return " ".join(name[1].split()) if name else platform.machine()


def has_instructions(extension: str) -> bool:
    """avx or avx2. Never on macOS, whose releases come in one kind for each processor."""
    if sys.platform == "win32":
        import ctypes

        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_FEATURES[extension]))
    return extension in read(ROOT / "proc/cpuinfo").split()


def cpu_threads() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> float | None:
    """How many threads' worth of time the container may use, if it is limited."""
    limit = re.fullmatch(r"(\d+) (\d+)", read(ROOT / "sys/fs/cgroup/cpu.max"))
    return int(limit[1]) / int(limit[2]) if limit else None


def memory() -> int:
    """Bytes that this process may use."""
    limit = read(ROOT / "sys/fs/cgroup/memory.max")
    return min([psutil.virtual_memory().total, *([int(limit)] if limit.isdecimal() else [])])


def governors() -> list[str]:
    files = ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_governor")
    return sorted(set(map(read, files)) - {""})


def busy_threads(seconds: float) -> float:
    return sum(psutil.cpu_percent(seconds, percpu=True)) / 100


def on_battery() -> bool:
    battery = psutil.sensors_battery()
    return battery is not None and battery.power_plugged is False


def private_names() -> set[str]:
    """Of the machine and the user."""
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names - {""}


def read(path: Path) -> str:
    """A small file of the kernel's. Empty if it is missing, or its driver declines to answer."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _operating_system(shell: Shell) -> str:
    if IS_WINDOWS:
        return f"Windows {platform.version()}"
    if IS_MACOS and not shell.wrapper:
        return f"macOS {platform.mac_ver()[0]}"
    # Through the shell, since a wrapper's container has a system of its own.
    name = re.search(r'^PRETTY_NAME="?([^"\n]+)', shell.ask("cat", "/etc/os-release") or "", re.MULTILINE)
    return name[1] if name else platform.system()


def _container() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Kubernetes"
    return next((kind for mark, kind in _CONTAINER_MARKS.items() if (ROOT / mark).exists()), "none found")
