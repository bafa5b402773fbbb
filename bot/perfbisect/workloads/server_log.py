"""What llama.cpp's library says as it loads a model, in llama-server and KoboldCpp alike."""

import re

from perfbisect.errors import Broken
from perfbisect.machine.targets import SELECTORS, Target

ALL_LAYERS = 999
_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_FOUND = re.compile(r"found (\d+) (?:CUDA|ROCm) devices")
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
_SETTINGS = ("n_ctx", "n_batch", "n_ubatch", "n_seq_max", "flash_attn", "kv_unified")
_SWITCH_WORDS = {"0": "off", "disabled": "off", "1": "on", "enabled": "on"}


def check_offload(log: str, target: Target, layers: int) -> None:
    """A fall-back to the CPU must never pass for a slowdown."""
    if target.backend == "cpu":
        return
    in_use = re.search(_GPU_IN_USE[target.backend], log) and "failed to initialize Metal" not in log
    if layers and not in_use:
        raise Broken(f"it found no {target.backend} device, and ran on the CPU")
    if layers and (problem := emulated_gpu(log, target)):
        raise Broken(problem)
    if (found := _FOUND.search(log)) and int(found[1]) < len(target.gpus):
        raise Broken(f"it found {found[1]} of the target's {len(target.gpus)} GPUs")
    counts = offloaded_layers(log)
    # Before b1843, Metal takes all layers or none, and does not count them.
    if layers and not counts and target.backend != "metal":
        raise Broken("it does not say that it offloaded any layer to the GPU")
    total, offloaded = counts or (0, 0)
    # In 2023 the two halves of the KV cache counted as layers, and low-VRAM mode kept them back.
    if offloaded < min(layers, total - 2):
        raise Broken(f"it offloaded only {offloaded} of {total} layers to the GPU")


def emulated_gpu(log: str, target: Target) -> str | None:
    """The reason to fail, if the device is the CPU in disguise and the user did not name it."""
    pattern = _CPU_AS_GPU.get(target.backend)
    if not pattern or target.devices_are_named or not re.search(pattern, log):
        return None
    return (
        f"its {target.backend} device is the CPU under a software driver"
        f"{' such as llvmpipe' * (target.backend == 'vulkan')}, and no GPU. Install the GPU's driver, "
        f"or to measure that device name it in {SELECTORS[target.backend][0]}"
    )


def offloaded_layers(log: str) -> tuple[int, int] | None:
    """The model's, and those on the GPU. A draft model has a line of its own, so the largest model counts."""
    return max(((int(total), int(offloaded)) for offloaded, total in _OFFLOADED.findall(log)), default=None)


def logged_settings(log: str, target: Target) -> dict[str, str]:
    settings = {}
    # Fitting chooses this. How many layers there are in all has changed, so "all" is one value.
    if target.backend != "cpu" and (layers := offloaded_layers(log)):
        settings["n_gpu_layers"] = str(layers[1] if layers[1] < layers[0] else ALL_LAYERS)
    for name in _SETTINGS:
        if found := re.findall(rf"llama_(?:context|\w+_model): {name} += (\w+)", log):
            settings[name] = _SWITCH_WORDS.get(found[-1], found[-1]) if name == "flash_attn" else found[-1]
    return settings
