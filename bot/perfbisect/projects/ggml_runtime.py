"""Launching a program that runs llama.cpp's library: how it is given its model, and what its log proves.

llama.cpp's own programs and KoboldCpp are alike in this.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.digest import digest
from perfbisect.errors import Broken
from perfbisect.machine.targets import SELECTORS, Target
from perfbisect.options import Backend
from perfbisect.system import native
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder_like
from perfbisect.workloads.workload import Workload

ALL_LAYERS = 999
FIRST_DEVICE: dict[Backend, str] = {
    "cpu": "CPU",
    "cuda": "CUDA0",
    "hip": "ROCm0",
    "vulkan": "Vulkan0",
    "sycl": "SYCL0",
    "metal": "MTL0",
}

# llama-bench takes a comma for the start of another model, and until late 2024 it stopped at a space.
_ENDS_A_PATH = re.compile(r"[\s,]")
_PART_NUMBER = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_LINK_NAMES = ("model.gguf", "model-*-of-*.gguf")

_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_DEVICES_FOUND = re.compile(r"found (\d+) (?:CUDA|ROCm) devices")
# "offloaded" is printed even when no GPU was found, so one of these must be there too.
_GPU_IN_USE = {
    "cuda": r"found [1-9]\d* CUDA devices|CUDA\d+ .*buffer size",
    "hip": r"found [1-9]\d* (CUDA|ROCm) devices|ROCm\d+ .*buffer size",
    "vulkan": r"ggml_vulkan: Using |Vulkan\d* .*buffer size|- device \d+: Vulkan",
    "metal": r"ggml_metal_\w*init: |(Metal|MTL\d+)\w* .*buffer size",
    "sycl": r"SYCL\d* .*buffer size|- device \d+: SYCL",
}
# With no GPU, these two take a driver that runs on the CPU. Drivers also speak up when they are not in use,
# so only ggml's own lines and llama-bench's gpu_info count.
_CPU_AS_GPU = {
    "vulkan": r"ggml_vulkan: Warning: Device type is CPU|"
    r'(ggml_vulkan: (Using|\d+ =) |Vulkan\d+(: | \()|"gpu_info": "([^"]*, )?)(llvmpipe|SwiftShader)',
    "sycl": r'(using device SYCL0 \(|"gpu_info": ")[^",/\n]*(\bCPU\b|Core\(TM\)|Xeon|Processor)',
}
_LOGGED_SETTINGS = ("n_ctx", "n_batch", "n_ubatch", "n_seq_max", "flash_attn", "kv_unified")
_SWITCH_WORDS = {"0": "off", "disabled": "off", "1": "on", "enabled": "on"}


class _Layers(NamedTuple):
    total: int
    on_gpu: int


def backend_of(device: str) -> Backend | None:
    """Return the backend of a device as ggml names it, such as CUDA1, or None if it is not known."""
    stem = device.rstrip("0123456789").lower().replace("metal", "mtl")
    for backend, first_device in FIRST_DEVICE.items():
        if first_device.rstrip("0").lower() == stem:
            return backend
    return None


def program_command(workload: Workload, build: Build, program: str) -> list[str]:
    """Return the command that runs one of llama.cpp's programs on the model, from the build's folder."""
    return [str(build.folder / (program + native.PROGRAM_SUFFIX)), "-m", model_path_for(workload, build)]


def model_path_for(workload: Workload, build: Build) -> str:
    """Return the argument that names the workload's model to a program in the build's folder."""
    assert workload.model
    return model_argument(workload.model.path, build.folder)


def model_argument(path: Path, folder: Path) -> str:
    """Return a model's path in a form that every program can open from that folder."""
    for spelling in native.spellings(path, folder):
        if not _ENDS_A_PATH.search(spelling):
            return spelling
    link = _link_to(path)
    return os.path.relpath(link, folder) if link.exists() else str(path)


def without_folder(word: str) -> str:
    """Return a path's last part, since its folders often hold a person's name. Other words stay whole."""
    return Path(word).name if word.startswith("~/") or Path(word).is_absolute() else word


def _link_to(model: Path) -> Path:
    """Link each part of a model under a plain name. The link is missing where the user may make none."""
    folder = own_folder_like(home() / "work" / "links" / digest(str(model)), _LINK_NAMES)
    for part in model.parent.iterdir():
        if _PART_NUMBER.sub("", part.name) == _PART_NUMBER.sub("", model.name):
            with suppress(OSError):
                (folder / _link_name(part)).symlink_to(part)
    return folder / _link_name(model)


def _link_name(part: Path) -> str:
    number = _PART_NUMBER.search(part.name)
    return f"model{number[0]}" if number else "model.gguf"


def check_offload(log: str, target: Target, layers: int) -> None:
    """Raise `Broken` unless the log shows this many layers on the target's GPUs.

    A fall-back to the CPU must never pass for a slowdown.
    """
    if target.backend == "cpu":
        return
    if layers:
        if not re.search(_GPU_IN_USE[target.backend], log) or "failed to initialize Metal" in log:
            raise Broken(f"it found no {target.backend} device, and ran on the CPU")
        if problem := emulated_gpu(log, target):
            raise Broken(problem)
    found = _DEVICES_FOUND.search(log)
    if found and int(found[1]) < len(target.gpus):
        raise Broken(f"it found {found[1]} of the target's {len(target.gpus)} GPUs")
    logged = _logged_layers(log)
    if logged is None:
        # Before b1843, Metal takes all layers or none, and does not count them.
        if layers and target.backend != "metal":
            raise Broken("it does not say that it offloaded any layer to the GPU")
    # In 2023 the two halves of the KV cache counted as layers, and low-VRAM mode kept them back.
    elif logged.on_gpu < min(layers, logged.total - 2):
        raise Broken(f"it offloaded only {logged.on_gpu} of {logged.total} layers to the GPU")


def emulated_gpu(log: str, target: Target) -> str | None:
    """Return the reason to fail if the device is the CPU in disguise, and the user did not name it."""
    pattern = _CPU_AS_GPU.get(target.backend)
    if not pattern or target.devices_are_named or not re.search(pattern, log):
        return None
    driver = "a software driver such as llvmpipe" if target.backend == "vulkan" else "a software driver"
    return (
        f"its {target.backend} device is the CPU under {driver}, and no GPU. Install the GPU's driver, "
        f"or to measure that device name it in {SELECTORS[target.backend][0]}"
    )


def logged_settings(log: str, target: Target) -> dict[str, str]:
    """Return the settings that the library says it made its context with."""
    settings = {}
    layers = _logged_layers(log)
    # Fitting chooses this. How many layers there are in all has changed, so "all" is one value.
    if layers and target.backend != "cpu":
        settings["n_gpu_layers"] = str(layers.on_gpu if layers.on_gpu < layers.total else ALL_LAYERS)
    for name in _LOGGED_SETTINGS:
        if values := re.findall(rf"llama_(?:context|\w+_model): {name} += (\w+)", log):
            settings[name] = values[-1]
    if settings.get("flash_attn") in _SWITCH_WORDS:
        settings["flash_attn"] = _SWITCH_WORDS[settings["flash_attn"]]
    return settings


def _logged_layers(log: str) -> _Layers | None:
    """Return the layers of the largest model in the log, since a draft model has a line of its own."""
    return max((_Layers(int(total), int(on_gpu)) for on_gpu, total in _OFFLOADED.findall(log)), default=None)
