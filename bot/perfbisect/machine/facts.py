"""The machine record: what a result says of where it was measured. It is made to be published."""

import re
from collections.abc import Mapping
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.errors import MachineFailure
from perfbisect.machine import gpus
from perfbisect.machine.targets import Target
from perfbisect.machine.toolchain import short_version, toolkit
from perfbisect.machine.variables import HIDDEN, publishable, steering_variables
from perfbisect.system import host

_STABLE_GPU_FACTS = ("gpus", "gpu driver", "gpu memory", "rocm")


def describe_machine(target: Target) -> dict[str, str]:
    """Facts that cannot be found are left out. Variables go by their own, upper-case names."""
    private, shell = _private_names(), target.shell
    facts = {
        "backend": target.backend,
        **gpus.describe(target.backend, target.gpus, shell),
        "toolkit": short_version(shell, toolkit(target.backend)),
        "compiler": short_version(shell, "c++"),
        **host.describe_host(shell),
        "wrapper": Path(target.table.wrapper[0]).name if target.table.wrapper else "",
    }
    # What people build or name themselves may carry their name. Elsewhere a match is chance: a
    # user called ubuntu, a host called h100.
    for name in ("kernel", "wrapper"):
        facts[name] = private.sub("…", facts[name])
    for name in ("compiler", "toolkit"):
        facts[name] = re.sub(r"\S*[/@]\S*/\S*|\S*@\S*", "…", facts[name])
    for name, value in steering_variables(target).items():
        facts[name] = HIDDEN if private.search(value) else publishable(name, value)
    return {name: value for name, value in facts.items() if value}


def fingerprint(target: Target) -> dict[str, str]:
    """The facts that, once they change, make earlier launches those of another machine."""
    described = gpus.describe(target.backend, target.gpus, target.shell)
    return {
        "cpu": host.cpu_name(),
        "cpu threads": str(host.cpu_threads()),
        **{name: described[name] for name in _STABLE_GPU_FACTS if described.get(name)},
        "variables": digest(steering_variables(target)),
    }


def machine_key(facts: Mapping[str, str]) -> str:
    """Names the hardware and drivers, from a fingerprint or from a result's machine record."""
    return digest([facts.get(name) for name in ("cpu", "cpu threads", *_STABLE_GPU_FACTS)])


def check_health(target: Target) -> None:
    """Call this when a launch fails, so that a dead GPU is not held against a commit."""
    for gpu in target.gpus:
        if gpus.is_lost(gpu):
            raise MachineFailure(
                f"The driver has lost the {gpu.name}. Reset it or restart the machine; "
                "the same command then goes on from here."
            )


def _private_names() -> re.Pattern[str]:
    known = "|".join(map(re.escape, sorted(host.private_names(), key=len, reverse=True)))
    return re.compile(rf"(?<![a-z0-9])(?:{known or '(?!)'})(?![a-z0-9])", re.IGNORECASE)
