"""Work out a target: one backend, on some of this machine's GPUs, with its own environment."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from perfbisect.config import Config, TargetTable
from perfbisect.errors import BadInput
from perfbisect.machine import amd, nvidia, vulkan
from perfbisect.machine.gpus import Gpu
from perfbisect.machine.toolchain import TOOLS
from perfbisect.options import Backend, Options
from perfbisect.system import host, processes
from perfbisect.system.shell import Shell

# These variables select a backend's devices. The first that is set counts, and perfbisect sets the first.
SELECTORS: dict[Backend, tuple[str, ...]] = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "hip": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "vulkan": ("GGML_VK_VISIBLE_DEVICES",),
    "sycl": ("ONEAPI_DEVICE_SELECTOR",),
}
_ROCM_SELECTOR = "ROCR_VISIBLE_DEVICES"  # This one hides cards before HIP sees them.
_LISTED_BY = {"cuda": "nvidia-smi", "hip": "rocminfo"}

# This says where a run gets its builds. A custom project's own command makes the last kind.
BuildOrigin = Literal["compiled", "published", "own"]


@dataclass(frozen=True)
class Target:
    """Where a workload is built and measured."""

    name: str
    backend: Backend
    table: TargetTable
    # These are the table's variables, and those that select the devices.
    env: Mapping[str, str]
    # The workload will see these. There are none on the CPU, or if they cannot be listed.
    gpus: tuple[Gpu, ...]
    # This is what to compile for, such as 61;75 or gfx942.
    arch: str | None
    # `table.devices` chooses from this many GPUs, if that is known.
    offered: int | None = None
    # These are the devices as the backend's variable spells them. There are none if the backend is to pick.
    visible: tuple[str, ...] = ()

    @property
    def shell(self) -> Shell:
        shell = Shell(self.env, self.table.wrapper).with_own_programs()
        if self.backend == "vulkan" and self.visible:
            # Until early 2024, ggml used one device and read only this.
            return shell.with_variables(GGML_VULKAN_DEVICE=self.visible[0])
        return shell

    @property
    def devices_are_named(self) -> bool:
        """Tell whether the user chose the devices, by --devices or by the backend's own variable."""
        shell = Shell(self.env)
        return any(shell.variable(name) for name in SELECTORS.get(self.backend, ()))

    def vram_used(self, pids: Collection[int]) -> int | None:
        """Return the bytes that these processes hold on the GPUs, or all in use if that cannot be told."""
        if not self.gpus:
            return None
        # A wrapper such as docker starts the workload outside our process tree.
        knows_pids = not self.table.wrapper and processes.sees_host_pids()
        total = 0
        for gpu in self.gpus:
            used = gpu.memory_used(pids if knows_pids else None)
            if used is None:
                return None
            total += used
        return total


def resolve_targets(config: Config, options: Options) -> list[Target]:
    """Return the targets that the options name, or the local one, with what the options override."""
    tables = {"local": TargetTable(), **config.targets}
    builds: BuildOrigin = "compiled"
    if config.project.build:
        builds = "own"
    elif options.releases:
        builds = "published"
    targets = []
    for name in dict.fromkeys(options.target or ["local"]):
        if name not in tables:
            raise BadInput(f"There is no target {name!r}. The targets are: {', '.join(tables)}.")
        targets.append(resolve_target(name, _overridden(tables[name], options), builds))
    return targets


def resolve_target(name: str, table: TargetTable, builds: BuildOrigin = "compiled") -> Target:
    """Find a target's backend and GPUs.

    A missing GPU is no error here, so that a run can be planned anywhere. `check_devices` refuses that.
    """
    inherited = {**os.environ, **table.env}
    backend, installed = _detect_backend(table, inherited, builds)
    _check_choice(name, backend, table.devices)
    allowed = _allowed_devices(backend, inherited, installed)

    env = dict(table.env)
    if backend == "cuda":
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # This is nvidia-smi's order. CUDA's own is fastest first.
    visible = allowed or []
    if table.devices and backend in SELECTORS:
        visible = _chosen_devices(backend, table.devices, allowed)
        separator = ";" if backend == "sycl" else ","
        env[SELECTORS[backend][0]] = separator.join(visible)

    if backend == "vulkan" and allowed is None and not table.devices:
        gpus = vulkan.taken_by_default(installed)
    else:
        found = [_find_gpu(entry, installed) for entry in visible]
        gpus = [gpu for gpu in found if gpu]
    offered = None
    if allowed is not None:
        offered = len(allowed)
    elif installed:
        offered = len(installed)
    arch = table.arch or _architectures(gpus)
    return Target(name, backend, table, env, tuple(gpus), arch, offered, tuple(visible))


def check_devices(target: Target, *, strict: bool = True) -> None:
    """Refuse a target whose GPUs are not there. Unless `strict`, refuse only an index known to be wrong."""
    within = _limiting_variables(target)
    highest = max(target.table.devices, default=-1)
    if target.offered is not None and highest >= target.offered:
        raise BadInput(
            f"Target {target.name} asks for device {highest}, but the number of GPUs{within} is "
            f"{target.offered}.",
            fix=f"Choose from 0 to {target.offered - 1}." if target.offered else "Unset or correct that.",
        )
    if not strict or target.table.wrapper:
        return
    if target.backend == "metal" and not host.IS_MACOS:
        raise BadInput(
            f"Target {target.name} uses Metal, which needs macOS.", fix="Choose another --backend."
        )
    can_be_listed = target.backend in _LISTED_BY and not (target.backend == "hip" and host.IS_WINDOWS)
    if can_be_listed and not target.gpus:
        raise BadInput(
            f"Target {target.name} uses {target.backend}, but no such GPU was found{within}.",
            fix=f"Check that {_LISTED_BY[target.backend]} lists it, or use --backend cpu.",
        )


def _limiting_variables(target: Target) -> str:
    """Return a phrase such as ` within NAME='0'` for the variables that hide GPUs, or "" if none is set."""
    inherited = {**os.environ, **target.table.env}
    names = list(SELECTORS.get(target.backend, ()))
    if target.backend == "hip":
        names.append(_ROCM_SELECTOR)
    settings = [f"{name}={inherited[name]!r}" for name in names if name in inherited]
    if not settings:
        return ""
    return f" within {' and '.join(settings)}"


def _overridden(table: TargetTable, options: Options) -> TargetTable:
    changes: dict[str, object] = {"env": table.env | dict(options.variables)}
    if options.backend:
        changes["backend"] = options.backend
    if options.devices:
        changes["devices"] = list(options.devices)
    return table.model_copy(update=changes)


def _detect_backend(
    table: TargetTable, inherited: Mapping[str, str], builds: BuildOrigin
) -> tuple[Backend, list[Gpu]]:
    """Return the backend to use, and all the devices that it has on this machine."""
    shell = Shell(table.env, table.wrapper)
    if table.backend:
        return table.backend, _installed_devices(table.backend, shell)
    backend, installed = _makers_backend(inherited, shell)
    if builds == "own" or backend == "metal":
        return backend, installed

    def has_compiler(name: str) -> bool:
        return builds == "published" or TOOLS[name].version(shell) is not None

    if installed:
        if has_compiler(backend) or not has_compiler("glslc"):
            return backend, installed
    elif any(name in inherited for name in (*SELECTORS["hip"], _ROCM_SELECTOR)):
        # Whoever hides a GPU from CUDA or HIP does not mean Vulkan to take it.
        return backend, installed
    vulkan_devices = vulkan.list_devices(shell)
    taken = vulkan.taken_by_default(vulkan_devices)
    # Nearly every machine has an integrated GPU, and most of them have never built for it.
    if taken and (taken[0].kind == "discrete" or has_compiler("glslc")):
        return "vulkan", vulkan_devices
    return backend, installed


def _makers_backend(inherited: Mapping[str, str], shell: Shell) -> tuple[Backend, list[Gpu]]:
    """Return the backend that the maker of this machine's GPUs offers, and its devices."""
    candidates: tuple[Backend, ...] = ("cuda", "hip")
    for backend in candidates:
        installed = _installed_devices(backend, shell)
        if installed and _allowed_devices(backend, inherited, installed):
            return backend, installed
    if host.IS_MACOS and host.ARCHITECTURE == "arm64":
        return "metal", []
    return "cpu", []


def _installed_devices(backend: Backend, shell: Shell) -> list[Gpu]:
    match backend:
        case "cuda":
            return nvidia.list_gpus(shell)
        case "hip":
            return amd.list_gpus(shell)
        case "vulkan":
            return vulkan.list_devices(shell)
        case _:
            return []


def _check_choice(name: str, backend: Backend, devices: Sequence[int]) -> None:
    if devices and backend == "cpu":
        raise BadInput(
            f"Target {name} runs on the CPU, so it has no devices to choose from. "
            "Leave the devices out, or name a GPU backend such as --backend cuda."
        )
    if backend == "metal" and any(index != 0 for index in devices):
        raise BadInput(f"Target {name} uses Metal, which has only device 0. Leave the devices out.")
    if len(set(devices)) < len(devices):
        raise BadInput(f"Target {name} names a device twice. List each one once.")


def _allowed_devices(
    backend: Backend, inherited: Mapping[str, str], installed: Sequence[Gpu]
) -> list[str] | None:
    """Return the devices on offer, as the backend's variable spells them, or None if that cannot be told."""
    selections = [inherited[name] for name in SELECTORS.get(backend, ()) if name in inherited]
    if not selections:
        if backend == "vulkan" or not installed:  # Among Vulkan's devices, ggml makes its own choice.
            return None
        return [str(index) for index in range(len(installed))]
    if backend == "sycl":
        return _sycl_devices(selections[0])
    allowed = []
    for entry in selections[0].replace(",", " ").split():
        if not _names_a_gpu(entry, installed):
            break  # CUDA and HIP ignore all that follows such an entry.
        allowed.append(entry)
    return allowed


def _sycl_devices(selection: str) -> list[str] | None:
    """Split a selection such as `level_zero:0,1` into its devices. Return None for any other form."""
    devices = []
    for term in selection.split(";"):
        match = re.fullmatch(r"(\w+):(\d+(?:,\d+)*)", term)
        if not match:
            return None
        devices += [f"{match[1]}:{index}" for index in match[2].split(",")]
    return devices


def _chosen_devices(backend: Backend, indices: Sequence[int], allowed: Sequence[str] | None) -> list[str]:
    """Return the devices that the user's indices stand for, as the backend's variable spells them."""
    if allowed is not None:
        return [allowed[index] for index in indices if index < len(allowed)]
    if backend == "sycl":
        return [f"level_zero:{index}" for index in indices]
    return [str(index) for index in indices]


def _names_a_gpu(entry: str, installed: Sequence[Gpu]) -> bool:
    if entry.startswith("MIG-"):
        return True  # A MIG slice is not among the cards, so it has to be taken on trust.
    if installed:
        return _find_gpu(entry, installed) is not None
    return bool(re.match(r"\d|GPU-", entry))


def _find_gpu(entry: str, installed: Sequence[Gpu]) -> Gpu | None:
    """Return the GPU that an index, a MIG slice's UUID or the start of a card's UUID names."""
    if entry.isdecimal():
        index = int(entry)
        return installed[index] if index < len(installed) else None
    if entry.startswith("MIG-"):
        return nvidia.find_slice(entry)
    matches = [gpu for gpu in installed if gpu.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _architectures(gpus: Sequence[Gpu]) -> str | None:
    """Return the architectures of the GPUs as CMake takes them, the oldest first."""
    names = {gpu.arch for gpu in gpus if gpu.arch}
    if not names:
        return None
    return ";".join(sorted(names, key=lambda name: (len(name), name)))
