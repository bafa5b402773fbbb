"""The machine record: what a result says of where it was measured. It is made to be published."""

import contextlib
import getpass
import platform
import re
from pathlib import Path

from perfbisect.errors import MachineFailure
from perfbisect.lab import gpus, host
from perfbisect.lab.home import digest
from perfbisect.lab.shell import Shell
from perfbisect.lab.targets import Target
from perfbisect.lab.toolkits import ask_compiler, first_line, toolkit_version
from perfbisect.lab.variables import HIDDEN, publishable, steering_variables

_STABLE_GPU_FACTS = ("gpus", "gpu driver", "gpu memory", "rocm")


def describe_machine(target: Target, shell: Shell) -> dict[str, str]:
    """Facts that cannot be found are left out. Variables go by their own, upper-case names."""
    private = _private_names()
    facts = {
        "backend": target.backend,
        **gpus.describe(target, shell),
        "toolkit": toolkit_version(target.backend, shell),
        "compiler": first_line(ask_compiler(shell, "CXX", "c++", "--version")),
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
    described = gpus.describe(target, Shell(target.env, target.table.wrapper))
    return {
        "cpu": host.cpu_name(),
        "cpu threads": str(host.cpu_threads()),
        **{name: described[name] for name in _STABLE_GPU_FACTS if described.get(name)},
        "variables": digest(steering_variables(target)),
    }


def check_health(target: Target) -> None:
    """Call this when a launch fails, so that a dead GPU is not held against a commit."""
    for gpu in target.gpus:
        if gpus.is_lost(gpu):
            raise MachineFailure(
                f"The driver has lost the {gpu.name}. Reset it or restart the machine; "
                "the same command then goes on from here."
            )


def _private_names() -> re.Pattern[str]:
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    known = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True) if name)
    return re.compile(rf"(?<![a-z0-9])(?:{known or '(?!)'})(?![a-z0-9])", re.IGNORECASE)
