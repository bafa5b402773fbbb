"""What llama.cpp's library says as it loads a model, in llama-server and KoboldCpp alike."""

import re

from perfbisect.errors import Broken
from perfbisect.machine.targets import Target

ALL_LAYERS = 999
_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_FOUND = re.compile(r"found (\d+) (?:CUDA|ROCm) devices")
# "offloaded" is printed even when no GPU was found, so one of these must be there too.
_GPU_IN_USE = {
    "cuda": r"found [1-9]\d* CUDA devices|CUDA\d+ .*buffer size",
    "hip": r"found [1-9]\d* (CUDA|ROCm) devices|ROCm\d+ .*buffer size",
    "vulkan": r"ggml_vulkan: Using |Vulkan\d* .*buffer size",
    "metal": r"ggml_metal_\w*init: |(Metal|MTL\d+)\w* .*buffer size",
    "sycl": r"SYCL\d* .*buffer size",
}
_SETTINGS = ("n_ctx", "n_batch", "n_ubatch", "n_seq_max", "flash_attn", "kv_unified")
_SWITCH_WORDS = {"0": "off", "disabled": "off", "1": "on", "enabled": "on"}


def check_offload(log: str, target: Target, layers: int) -> None:
    """A fall-back to the CPU must never pass for a slowdown."""
    if target.backend == "cpu":
        return
    if layers and not re.search(_GPU_IN_USE[target.backend], log):
        raise Broken(f"it found no {target.backend} device, and ran on the CPU")
    if (found := _FOUND.search(log)) and int(found[1]) < len(target.gpus):
        raise Broken(f"it found {found[1]} of the target's {len(target.gpus)} GPUs")
    # A draft model has a line of its own, so the largest model counts.
    counts = [(int(total), int(offloaded)) for offloaded, total in _OFFLOADED.findall(log)]
    if layers and not counts:
        raise Broken("it does not say that it offloaded any layer to the GPU")
    total, offloaded = max(counts, default=(0, 0))
    # In 2023 the two halves of the KV cache counted as layers, and low-VRAM mode kept them back.
    if offloaded < min(layers, total - 2):
        raise Broken(f"it offloaded only {offloaded} of {total} layers to the GPU")


def logged_settings(log: str) -> dict[str, str]:
    settings = {}
    for name in _SETTINGS:
        if found := re.findall(rf"llama_(?:context|\w+_model): {name} += (\w+)", log):
            settings[name] = _SWITCH_WORDS.get(found[-1], found[-1]) if name == "flash_attn" else found[-1]
    return settings
