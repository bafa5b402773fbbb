"""What ggml calls each backend's devices."""

from perfbisect.options import Backend

FIRST_DEVICE: dict[Backend, str] = {
    "cpu": "CPU",
    "cuda": "CUDA0",
    "hip": "ROCm0",
    "vulkan": "Vulkan0",
    "sycl": "SYCL0",
    "metal": "MTL0",
}


def backend_of(device: str) -> Backend | None:
    stem = device.rstrip("0123456789").lower().replace("metal", "mtl")
    return next((name for name, first in FIRST_DEVICE.items() if first.rstrip("0").lower() == stem), None)
