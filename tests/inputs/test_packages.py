import pytest

from perfbisect.projects.kinds import named_backend

IMAGE = "ghcr.io/ggml-org/llama.cpp"


@pytest.mark.parametrize(
    ("backend", "texts"),
    [
        (
            "cuda",
            ["llama-b9234-bin-win-cuda-12.4-x64.zip", "llama-master-0a1b2c3-bin-win-cublas-cu11.7.1-x64"],
        ),
        ("cuda", ["llama-b5310-bin-win--cu12.4-x64.zip", f"I run {IMAGE}:server-cuda13.", "full-cuda-b4"]),
        ("cuda", ["koboldcpp_cu12.exe", "./koboldcpp-linux-x64-cuda1210", "Loading koboldcpp_cublas.dll"]),
        ("hip", ["llama-b1-bin-win-hip-radeon-x64.zip", f"{IMAGE}:full-rocm", "koboldcpp_hipblas.so"]),
        ("vulkan", ["llama-b1-bin-ubuntu-vulkan-x64.tar.gz", "koboldcpp_vulkan_noavx2.dll"]),
        ("sycl", ["server-intel-b9144", "llama-b1-bin-ubuntu-sycl-fp16-x64.tar.gz"]),
        ("metal", ["llama-b1-bin-macos-arm64.zip", "koboldcpp-mac-arm64 loads koboldcpp_default.so"]),
        (
            "cpu",
            ["llama-b1-bin-win-avx2-x64.zip", "llama-b1-bin-ubuntu-x64.zip", f"{IMAGE}:server", "light-b4"],
        ),
        (None, ["the server is full", "CUDA is slow", "b9144", "koboldcpp.exe", "koboldcpp_nocuda.exe"]),
        (None, ["llama-b1-bin-win-clblast-x64.zip", "server-musa-b1", "server-cuda-b1 or server-vulkan-b1"]),
    ],
)
def test_the_backend_that_a_name_tells(backend, texts):
    assert {text: named_backend(text) for text in texts} == dict.fromkeys(texts, backend)
