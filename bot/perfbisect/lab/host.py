"""The CPU, the memory and the operating system."""

import os
import platform
import re
from pathlib import Path

import psutil

from perfbisect.lab.ask import ask, read
from perfbisect.lab.shell import Shell

ROOT = Path("/")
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
    if platform.system() == "Darwin":
        return ask(Shell(), "sysctl", "-n", "machdep.cpu.brand_string").strip()
    # On Arm, cpuinfo has only part numbers, and lscpu knows their names.
    text = read(ROOT / "proc/cpuinfo")
    text = text if "model name" in text else ask(Shell({"LC_ALL": "C"}), "lscpu")
    name = re.search(r"^\s*model name\s*:(.+)", text, re.MULTILINE | re.IGNORECASE)
    return " ".join(name[1].split()) if name else platform.machine()


def cpu_threads() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> float | None:
    """How many threads' worth of time the container may use, if it is limited."""
    limit = re.fullmatch(r"(\d+) (\d+)", read(ROOT / "sys/fs/cgroup/cpu.max"))
    return int(limit[1]) / int(limit[2]) if limit else None


def governors() -> list[str]:
    files = ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_governor")
    return sorted(set(map(read, files)) - {""})


def _operating_system(shell: Shell) -> str:
    if platform.system() == "Darwin" and not shell.wrapper:
        return f"macOS {platform.mac_ver()[0]}"
    # Through the shell, since a wrapper's container has a system of its own.
    name = re.search(r'^PRETTY_NAME="?([^"\n]+)', ask(shell, "cat", "/etc/os-release"), re.MULTILINE)
    return name[1] if name else platform.system()


def _container() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Kubernetes"
    return next((kind for mark, kind in _CONTAINER_MARKS.items() if (ROOT / mark).exists()), "none found")
