"""Write the machine record: what a result says of where it was measured. It is made to be published."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.machine import amd, nvidia, vulkan
from perfbisect.machine.gpus import tally
from perfbisect.machine.targets import Target
from perfbisect.machine.toolchain import short_version, toolkit
from perfbisect.projects.names import VARIABLE_PREFIX
from perfbisect.system import host
from perfbisect.system.secrets import without_secrets
from perfbisect.system.shell import Shell

HIDDEN = "(set)"  # This stands for a variable's value that may not be published.
_STABLE_GPU_FACTS = ("gpus", "gpu driver", "gpu memory", "rocm")
_PATH_OR_ADDRESS = re.compile(r"\S*[/@]\S*/\S*|\S*@\S*")

# These variables steer a benchmark.
_STEERING = re.compile(
    rf"(GGML|{VARIABLE_PREFIX}|CUDA|CUBLAS|NCCL|HIP|HSA|ROCR|ROCBLAS|RADV|SYCL|ZES?|UR_L0|HABANA|PT_HPU"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC)_\w+|GPU_MAX_HW_QUEUES|ONEAPI_DEVICE_SELECTOR|LD_PRELOAD|GLIBC_TUNABLES"
)
_PRIVATE_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|AUTH|CRED|PIN$|USER|LOGIN|HOST|ADDR|SERVER|RPC|NODE|ENDPOINT|URL|REPO|COMM_ID",
    re.IGNORECASE,
)
_NUMBER = r"-?\d{1,12}(\.\d{1,6}){0,2}"  # It matches a version too, but never an IP address.
_WORD = r"[A-Za-z][A-Za-z_]{0,23}\d{0,2}"
_SWITCH = re.compile(rf"({_NUMBER}([, -]{_NUMBER})*|on|off|true|false|yes|no)?", re.IGNORECASE)
_SETTING = re.compile(rf"({_NUMBER}|{_WORD}(:[\d*])?)([,;= ]({_NUMBER}|{_WORD}(:[\d*])?))*")


def describe_machine(target: Target) -> dict[str, str]:
    """Return a target's machine record.

    Facts that cannot be found are left out. Variables go by their own, upper-case names.
    """
    shell = target.shell
    gpu_compiler = toolkit(target.backend)
    facts = {
        "backend": target.backend,
        **_gpu_facts(target),
        "toolkit": short_version(shell, gpu_compiler) if gpu_compiler else "",
        "compiler": short_version(shell, "c++"),
        **host.describe_host(shell),
        "wrapper": Path(target.table.wrapper[0]).name if target.table.wrapper else "",
    }
    # What people build or name themselves may carry their name. Elsewhere a match is chance: a
    # user may be called ubuntu, or a host h100.
    private_names = _pattern_of_private_names()
    for name in ("kernel", "wrapper"):
        facts[name] = private_names.sub("…", facts[name])
    for name in ("compiler", "toolkit"):
        facts[name] = _PATH_OR_ADDRESS.sub("…", facts[name])
    for name, value in _steering_variables(target).items():
        facts[name] = HIDDEN if private_names.search(value) else publishable(name, value)
    return {name: value for name, value in facts.items() if value}


def fingerprint(target: Target) -> dict[str, str]:
    """Return the facts that, once they change, make earlier launches those of another machine."""
    gpu_facts = _gpu_facts(target)
    return {
        "cpu": host.cpu_name(),
        "cpu threads": str(host.cpu_threads()),
        **{name: gpu_facts[name] for name in _STABLE_GPU_FACTS if gpu_facts.get(name)},
        "variables": digest(_steering_variables(target)),
    }


def machine_key(facts: Mapping[str, str]) -> str:
    """Return a name for the hardware and drivers, from a fingerprint or from a result's machine record."""
    return digest([facts.get(name) for name in ("cpu", "cpu threads", *_STABLE_GPU_FACTS)])


def holds_a_secret(name: str, value: str) -> bool:
    """Tell whether an environment variable holds a secret."""
    word = f"{name}={value}"
    return without_secrets([word]) != [word]


def publishable(name: str, value: str) -> str:
    """Return a variable's value if it is plainly a setting, and `HIDDEN` if it could identify anyone."""
    if _PRIVATE_NAME.search(name) or len(value) > 80:
        return HIDDEN
    if not value:
        return "(empty)"
    if _SWITCH.fullmatch(value):
        return value
    # A word in a variable that we do not know could be anything.
    if _STEERING.fullmatch(name) and _SETTING.fullmatch(value):
        return value
    return HIDDEN


def _steering_variables(target: Target) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if _STEERING.fullmatch(name)}
    return dict(sorted({**inherited, **target.env}.items()))


def _pattern_of_private_names() -> re.Pattern[str]:
    names = sorted(host.private_names(), key=len, reverse=True)
    if not names:
        return re.compile("(?!)")  # This matches nothing.
    any_name = "|".join(re.escape(name) for name in names)
    return re.compile(rf"(?<![a-z0-9])(?:{any_name})(?![a-z0-9])", re.IGNORECASE)


def _gpu_facts(target: Target) -> dict[str, str]:
    match target.backend:
        case "cuda":
            return nvidia.describe(target.gpus)
        case "hip":
            return amd.describe(target.gpus, target.shell)
        case "vulkan":
            return vulkan.describe(target.gpus)
        case "sycl":
            return _sycl_facts(target.shell)
        case _:
            return _gaudi_facts(target.shell)


def _sycl_facts(shell: Shell) -> dict[str, str]:
    """Describe all of SYCL's GPUs. ggml numbers them its own way, so the target's cannot be told."""
    # A line reads: [level_zero:gpu][level_zero:0] PLATFORM, DEVICE VERSION [DRIVER]
    gpus = re.findall(r"level_zero:gpu.*?, (.+) [\d.]+ \[(.+)\]", shell.ask("sycl-ls") or "")
    drivers = {driver for _, driver in gpus}
    return {"gpus": tally(name for name, _ in gpus), "gpu driver": ", ".join(sorted(drivers))}


def _gaudi_facts(shell: Shell) -> dict[str, str]:
    """Describe any Gaudi cards. They have no backend, but a custom project may use them."""
    table = shell.ask("hl-smi", "--query-aip=name,memory.total,driver_version", "--format=csv,noheader") or ""
    cards = []
    for row in table.splitlines():
        cells = [cell.strip() for cell in row.split(",")]
        if len(cells) == 3:
            cards.append(cells)
    return {
        "gpus": tally(f"Gaudi {name}" for name, _, _ in cards),
        "gpu memory": tally(memory for _, memory, _ in cards),
        "gpu driver": ", ".join(sorted({driver for _, _, driver in cards})),
    }
