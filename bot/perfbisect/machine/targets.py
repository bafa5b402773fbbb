"""A target: one backend, on some of this machine's GPUs, with its own environment."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from perfbisect.config import Config, TargetTable
from perfbisect.errors import BadInput
from perfbisect.machine.gpus import amd, nvidia, vram_used_on, vulkan
from perfbisect.machine.gpus.device import Gpu
from perfbisect.machine.toolchain import TOOLS
from perfbisect.options import Backend, Options
from perfbisect.system import host, processes
from perfbisect.system.shell import Shell

# The variables that select a backend's devices. The first that is set counts; perfbisect sets the first.
SELECTORS: dict[Backend, tuple[str, ...]] = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "hip": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "vulkan": ("GGML_VK_VISIBLE_DEVICES",),
    "sycl": ("ONEAPI_DEVICE_SELECTOR",),
}
_LISTED_BY = {"cuda": "nvidia-smi", "hip": "rocminfo"}
Builds = Literal["compiled", "published", "own"]  # the last by a custom project's command


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend
    table: TargetTable
    env: Mapping[str, str]  # the table's, and the variables that select the devices
    gpus: tuple[Gpu, ...]  # what the workload will see; empty on the CPU, or if they cannot be listed
    arch: str | None  # 61;75 or gfx942
    offered: int | None = None  # how many GPUs `table.devices` chooses from, if that is known
    visible: tuple[
        str, ...
    ] = ()  # the devices, as the backend's variable spells them; empty if it is to pick

    @property
    def shell(self) -> Shell:
        shell = Shell(self.env, self.table.wrapper).with_own_programs()
        if self.backend == "vulkan" and self.visible:
            # Before b2090, ggml uses one device and reads only this.
            return shell.with_variables(GGML_VULKAN_DEVICE=self.visible[0])
        return shell

    @property
    def devices_are_named(self) -> bool:
        """Whether the user chose them, by --devices or by the backend's own variable."""
        return any(map(Shell(self.env).variable, SELECTORS.get(self.backend, ())))

    def vram_used(self, pids: Collection[int]) -> int | None:
        """Bytes that these processes hold on the GPUs; all that is in use, where that cannot be told."""
        # A wrapper such as docker starts the workload outside our process tree.
        by_process = not self.table.wrapper and processes.sees_host_pids()
        figures = [vram_used_on(gpu, pids, by_process) for gpu in self.gpus]
        return None if not figures or None in figures else sum(filter(None, figures))


def resolve_targets(config: Config, options: Options) -> list[Target]:
    tables = {"local": TargetTable(), **config.targets}
    overrides = {"backend": options.backend, "devices": list(options.devices)}
    given = {key: value for key, value in overrides.items() if value}
    targets = []
    for name in dict.fromkeys(options.target or ["local"]):
        if name not in tables:
            raise BadInput(f"There is no target {name!r}. The targets are: {', '.join(tables)}.")
        env = {"env": tables[name].env | dict(options.variables)}
        table = tables[name].model_copy(update=given | env)
        targets.append(
            resolve_target(
                name,
                table,
                "own" if config.project.build else "published" if options.releases else "compiled",
            )
        )
    return targets


def resolve_target(name: str, table: TargetTable, builds: Builds = "compiled") -> Target:
    """Does not fail for lack of a GPU, so that a run can be planned anywhere: see `check_devices`."""
    inherited = {**os.environ, **table.env}
    backend, installed = _detect(table, inherited, builds)
    _check_choice(name, backend, table.devices)
    allowed = _allowed(backend, inherited, installed)
    env = dict(table.env)
    if backend == "cuda":
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # nvidia-smi's numbering; CUDA's own is fastest first
    chosen = allowed or []
    if table.devices and backend in SELECTORS:
        if allowed is None:
            chosen = [f"level_zero:{index}" if backend == "sycl" else str(index) for index in table.devices]
        else:
            chosen = [allowed[index] for index in table.devices if index < len(allowed)]
        env[SELECTORS[backend][0]] = (";" if backend == "sycl" else ",").join(chosen)
    gpus = tuple(gpu for entry in chosen if (gpu := _find(entry, installed)))
    if backend == "vulkan" and allowed is None and not table.devices:
        gpus = tuple(vulkan.taken_by_default(installed))
    detected = ";".join(sorted({gpu.arch for gpu in gpus if gpu.arch}, key=lambda arch: (len(arch), arch)))
    offered = (len(installed) or None) if allowed is None else len(allowed)
    return Target(name, backend, table, env, gpus, table.arch or detected or None, offered, tuple(chosen))


def check_devices(target: Target, *, strict: bool = True) -> None:
    """Refuse a target whose GPUs are not there. Unless `strict`, only an index known to be wrong."""
    inherited = {**os.environ, **target.table.env}
    names = (*SELECTORS.get(target.backend, ()), *["ROCR_VISIBLE_DEVICES"] * (target.backend == "hip"))
    limits = " and ".join(f"{name}={inherited[name]!r}" for name in names if name in inherited)
    within = f" within {limits}" if limits else ""
    wanted = max(target.table.devices, default=-1)
    if target.offered is not None and wanted >= target.offered:
        fix = f"Choose from 0 to {target.offered - 1}" if target.offered else "Unset or correct that"
        raise BadInput(
            f"Target {target.name} asks for device {wanted}, but the number of GPUs{within} is "
            f"{target.offered}. {fix}."
        )
    if not strict or target.table.wrapper:
        return
    if target.backend == "metal" and not host.IS_MACOS:
        raise BadInput(f"Target {target.name} uses Metal, which needs macOS. Choose another --backend.")
    can_be_listed = target.backend in _LISTED_BY and not (target.backend == "hip" and host.IS_WINDOWS)
    if can_be_listed and not target.gpus:
        raise BadInput(
            f"Target {target.name} uses {target.backend}, but no such GPU was found{within}. "
            f"Check that {_LISTED_BY[target.backend]} lists it, or use --backend cpu."
        )


def _detect(table: TargetTable, inherited: Mapping[str, str], builds: Builds) -> tuple[Backend, list[Gpu]]:
    shell = Shell(table.env, table.wrapper)
    backend, installed = _own_backend(table, inherited, shell)
    if table.backend or builds == "own" or backend == "metal":
        return backend, vulkan.list_devices(shell) if backend == "vulkan" else installed

    def is_missing(tool: str) -> bool:
        return builds == "compiled" and TOOLS[tool].version(shell) is None

    # Whoever hides a GPU from CUDA or HIP does not mean Vulkan to take it.
    is_hidden = not installed and any(
        name in inherited for name in (*SELECTORS["hip"], "ROCR_VISIBLE_DEVICES")
    )
    if is_hidden or (installed and (not is_missing(backend) or is_missing("glslc"))):
        return backend, installed
    gpus = vulkan.taken_by_default(devices := vulkan.list_devices(shell))
    # Nearly every machine has an integrated one, and most of them have never built for it.
    if gpus and (gpus[0].kind == "discrete" or not is_missing("glslc")):
        return "vulkan", devices
    return backend, installed


def _own_backend(table: TargetTable, inherited: Mapping[str, str], shell: Shell) -> tuple[Backend, list[Gpu]]:
    """The one that was asked for, or else that of the GPU's maker."""
    backend: Backend
    for backend, vendor in (("cuda", nvidia), ("hip", amd)):
        if table.backend in (backend, None):
            installed = vendor.list_gpus(shell)
            if table.backend or (installed and _allowed(backend, inherited, installed)):
                return backend, installed
    apple_silicon = host.IS_MACOS and host.ARCHITECTURE == "arm64"
    return table.backend or ("metal" if apple_silicon else "cpu"), []


def _check_choice(name: str, backend: Backend, devices: Sequence[int]) -> None:
    if devices and backend == "cpu":
        raise BadInput(
            f"Target {name} runs on the CPU, so it has no devices to choose from. "
            "Leave the devices out, or name a GPU backend such as --backend cuda."
        )
    if any(devices) and backend == "metal":
        raise BadInput(f"Target {name} uses Metal, which has only device 0. Leave the devices out.")
    if len(set(devices)) < len(devices):
        raise BadInput(f"Target {name} names a device twice. List each one once.")


def _allowed(backend: Backend, inherited: Mapping[str, str], installed: Sequence[Gpu]) -> list[str] | None:
    """The devices on offer, as the backend's variable spells them. None if that cannot be told."""
    value = next((inherited[name] for name in SELECTORS.get(backend, ()) if name in inherited), None)
    if value is None and backend == "vulkan":
        return None  # ggml chooses, and not all
    if value is None:
        return [str(index) for index in range(len(installed))] or None
    if backend == "sycl":
        terms = [re.fullmatch(r"(\w+):(\d+(?:,\d+)*)", term) for term in value.split(";")]
        entries = [f"{term[1]}:{index}" for term in terms if term for index in term[2].split(",")]
        return entries if all(terms) else None
    allowed = []
    for entry in value.replace(",", " ").split():
        # A MIG slice is not among the cards, so it has to be taken on trust.
        known = _find(entry, installed) if installed else re.match(r"\d|GPU-", entry)
        if not known and not entry.startswith("MIG-"):
            break  # CUDA and HIP ignore all that follows an entry that names no GPU
        allowed.append(entry)
    return allowed


def _find(entry: str, installed: Sequence[Gpu]) -> Gpu | None:
    if entry.isdecimal():
        return installed[int(entry)] if int(entry) < len(installed) else None
    if entry.startswith("MIG-"):
        return nvidia.find_slice(entry)
    matches = [gpu for gpu in installed if gpu.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
