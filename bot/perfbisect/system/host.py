"""Describe the CPU, the memory and the operating system."""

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
_WINDOWS_FEATURES = {"avx": 39, "avx2": 40}  # These are IsProcessorFeaturePresent's numbers.
# Both have the names of version 2 of control groups, and then those of version 1.
_MEMORY_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
_HELD_MEMORY = re.compile(r"^(?:anon|total_rss|shmem) (\d+)", re.MULTILINE)
_CONTAINER_MARKS = {".dockerenv": "Docker", "run/.containerenv": "Podman", ".singularity.d": "Apptainer"}


def describe_host(shell: Shell) -> dict[str, str]:
    """Return the facts for a machine record. Those that cannot be found are empty."""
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

        first_processor = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, first_processor) as key:
            return " ".join(winreg.QueryValueEx(key, "ProcessorNameString")[0].split())
    if IS_MACOS:
        return Shell().ask("sysctl", "-n", "machdep.cpu.brand_string") or ""
    text = read(ROOT / "proc/cpuinfo")
    if "model name" not in text:
        # On Arm, cpuinfo has only part numbers, and lscpu knows their names.
        text = Shell({"LC_ALL": "C"}).ask("lscpu") or ""
    name = re.search(r"^\s*model name\s*:(.+)", text, re.MULTILINE | re.IGNORECASE)
    return " ".join(name[1].split()) if name else platform.machine()


def has_instructions(extension: str) -> bool:
    """Tell whether the CPU has "avx" or "avx2". On macOS, where no release depends on it, say no."""
    if sys.platform == "win32":
        import ctypes

        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_FEATURES[extension]))
    return extension in read(ROOT / "proc/cpuinfo").split()


def cpu_threads() -> int:
    """Return the number of CPU threads that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_quota() -> float | None:
    """Return how many threads' worth of time the container may use, or None if it has no limit."""
    limit = re.fullmatch(r"(\d+) (\d+)", read(ROOT / "sys/fs/cgroup/cpu.max"))
    return int(limit[1]) / int(limit[2]) if limit else None


def memory() -> int:
    """Return the bytes of memory that this process may use."""
    return min([psutil.virtual_memory().total, *_memory_limits().values()])


def available_memory() -> int:
    """Return the bytes that this process could still get, if cached files made way."""
    available = psutil.virtual_memory().available
    for group, limit in _memory_limits().items():
        held = _HELD_MEMORY.findall(read(group / "memory.stat"))
        available = min(available, limit - sum(map(int, held)))
    return available


def _memory_limits() -> dict[Path, int]:
    """Return the limit of each control group that has one and holds this process, by the group's folder."""
    memberships = read(ROOT / "proc/self/cgroup")
    limits = {}
    for controller, name in _MEMORY_LIMIT_FILES.items():
        own = re.search(rf"^\d+:{controller}:/(.*)$", memberships, re.MULTILINE)
        path = Path(own[1] if own else "")
        for level in (path, *path.parents):
            group = ROOT / "sys/fs/cgroup" / controller / level
            limit = read(group / name)
            if limit.isdecimal():
                limits[group] = int(limit)
    return limits


def governors() -> list[str]:
    """Return the names of the frequency governors that are in use."""
    files = ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_governor")
    return sorted({read(file) for file in files} - {""})


def busy_threads(seconds: float) -> float:
    """Measure for this long how many CPU threads are kept busy."""
    return sum(psutil.cpu_percent(seconds, percpu=True)) / 100


def on_battery() -> bool:
    battery = psutil.sensors_battery()
    return battery is not None and battery.power_plugged is False


def private_names() -> set[str]:
    """Return the names of the machine and of the user, which a result must not show."""
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names - {""}


def read(path: Path) -> str:
    """Return the text of a small system file, or "" if it is missing or its driver declines to answer."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _operating_system(shell: Shell) -> str:
    if IS_WINDOWS:
        return f"Windows {platform.version()}"
    if IS_MACOS and not shell.wrapper:
        return f"macOS {platform.mac_ver()[0]}"
    # This is asked through the shell, since a wrapper's container has a system of its own.
    name = re.search(r'^PRETTY_NAME="?([^"\n]+)', shell.ask("cat", "/etc/os-release") or "", re.MULTILINE)
    return name[1] if name else platform.system()


def _container() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Kubernetes"
    for mark, kind in _CONTAINER_MARKS.items():
        if (ROOT / mark).exists():
            return kind
    return "none found"
