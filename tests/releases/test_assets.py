"""The choice among the assets of each era, with and without a list of them."""

import pytest

from perfbisect.builds.published import Platform
from perfbisect.projects.koboldcpp.releases import KoboldReleases
from perfbisect.projects.llama_cpp.releases import LlamaReleases

ERAS = {
    "b1400": "win-noavx-x64 win-avx-x64 win-avx2-x64 win-avx512-x64 win-openblas-x64 win-clblast-x64 "
    "win-cublas-cu11.7.1-x64 win-cublas-cu12.2.0-x64",
    "b4500": "win-avx2-x64 win-msvc-arm64 win-llvm-arm64 win-cuda-cu11.7-x64 win-cuda-cu12.4-x64 "
    "win-vulkan-x64 win-hip-x64-gfx1030 win-hip-x64-gfx1100 win-sycl-x64 ubuntu-x64 macos-arm64 macos-x64",
    "b5312": "win-cpu-x64 win-cpu-arm64 win--cu11.7-x64 win--cu12.4-x64",
    "b5400": "win-cpu-x64 win-cuda11.7-x64 win-cuda12.4-x64 ubuntu-arm64 ubuntu-x64 ubuntu-vulkan-x64",
    "b5455": "win-cuda-11.7-x64 win-cuda-12.4-x64 win-hip-gfx1100-x64 win-hip-gfx1101-x64",
    "b9700": "win-cuda-12.4-x64 win-cuda-13.3-x64 win-hip-radeon-x64 "
    "ubuntu-sycl-fp16-x64 ubuntu-sycl-fp32-x64",
    "b11429": "win-cuda-13.4-arm64 win-rocm-7.14-x64 ubuntu-cuda-12.8-x64 ubuntu-cuda-13.4-x64",
}


def chosen(kind, tag, names, platform, asset=None):
    source = kind(None, None, None, asset=asset)
    vars(source)["platform"] = platform
    listed = source.suitable(tag, names, platform)
    guessed = source.suitable(tag, source.usual_names(tag), platform)
    assert listed[:1] == [name for name in guessed if name in names][:1]
    return next(iter(listed), None)


@pytest.mark.parametrize(
    ("tag", "platform", "asset", "variant"),
    [
        ("b1400", Platform("Windows", "x64", "cpu"), None, "win-avx2-x64"),
        ("b1400", Platform("Windows", "x64", "cpu", "avx"), None, "win-avx-x64"),
        ("b1400", Platform("Windows", "x64", "cpu"), "AVX512", "win-avx512-x64"),
        ("b1400", Platform("Windows", "x64", "cuda"), None, "win-cublas-cu12.2.0-x64"),
        ("b1400", Platform("Windows", "x64", "cuda", newest_cuda=11), None, "win-cublas-cu11.7.1-x64"),
        ("b1400", Platform("Windows", "x64", "cpu"), "cublas", None),
        ("b1400", Platform("Linux", "x64", "cpu"), None, None),
        ("b4500", Platform("Windows", "arm64", "cpu", "noavx"), None, "win-llvm-arm64"),
        ("b4500", Platform("Windows", "x64", "cuda"), None, "win-cuda-cu12.4-x64"),
        ("b4500", Platform("Windows", "x64", "hip", gpu_arch="gfx1100"), None, "win-hip-x64-gfx1100"),
        ("b4500", Platform("Windows", "x64", "vulkan"), None, "win-vulkan-x64"),
        ("b4500", Platform("Windows", "x64", "sycl"), None, "win-sycl-x64"),
        ("b4500", Platform("macOS", "arm64", "metal"), None, "macos-arm64"),
        ("b4500", Platform("macOS", "arm64", "cpu"), None, None),
        ("b4500", Platform("macOS", "x64", "cpu"), None, "macos-x64"),
        ("b5312", Platform("Windows", "x64", "cpu"), None, "win-cpu-x64"),
        ("b5312", Platform("Windows", "x64", "cuda"), None, "win--cu12.4-x64"),
        ("b5400", Platform("Windows", "x64", "cuda"), None, "win-cuda12.4-x64"),
        ("b5400", Platform("Linux", "x64", "cpu"), None, "ubuntu-x64"),
        ("b5400", Platform("Linux", "arm64", "cpu"), None, "ubuntu-arm64"),
        ("b5400", Platform("Linux", "x64", "vulkan"), None, "ubuntu-vulkan-x64"),
        ("b5455", Platform("Windows", "x64", "hip", gpu_arch="gfx1101"), None, "win-hip-gfx1101-x64"),
        ("b9700", Platform("Windows", "x64", "cuda", newest_cuda=13), None, "win-cuda-12.4-x64"),
        ("b9700", Platform("Windows", "x64", "cuda"), "cuda-13", "win-cuda-13.3-x64"),
        ("b9700", Platform("Windows", "x64", "cuda", newest_cuda=11), None, None),
        ("b9700", Platform("Windows", "x64", "hip"), None, "win-hip-radeon-x64"),
        ("b9700", Platform("Linux", "x64", "sycl"), None, "ubuntu-sycl-fp32-x64"),
        ("b11429", Platform("Windows", "arm64", "cuda"), None, "win-cuda-13.4-arm64"),
        ("b11429", Platform("Windows", "x64", "hip"), None, "win-rocm-7.14-x64"),
        ("b11429", Platform("Linux", "x64", "cuda"), None, "ubuntu-cuda-12.8-x64"),
    ],
)
def test_llama_cpp(tag, platform, asset, variant):
    def name(each):
        return f"llama-{tag}-bin-{each}" + (
            ".zip" if each.startswith("win") or int(tag[1:]) < 7224 else ".tar.gz"
        )

    names = [
        *map(name, ERAS[tag].split()),
        "cudart-llama-bin-win-cuda-12.4-x64.zip",
        f"llama-{tag}-xcframework.zip",
    ]
    assert chosen(LlamaReleases, tag, names, platform, asset) == (variant and name(variant))


@pytest.mark.parametrize("runtime", ["cu12.2.0", "cu12.4", "cuda12.4", "cuda-12.4", "cuda-13.3"])
def test_every_name_of_windowss_runtime_is_tried(runtime):
    source = LlamaReleases(None, None, None)
    vars(source)["platform"] = Platform("Windows", "x64", "cuda")
    assert f"cudart-llama-bin-win-{runtime}-x64.zip" in source.usual_names("b5000")


OLD = ".exe _nocuda.exe _cu12.exe _oldcpu.exe -linux-x64-cuda1150 -linux-x64-cuda1210"
OLD += " -linux-x64-nocuda -mac-arm64"
NEW = ".exe -nocuda.exe -oldpc.exe -linux-x64 -linux-x64-nocuda -linux-x64-oldpc -mac-arm64"


@pytest.mark.parametrize(
    ("platform", "old", "new"),
    [
        (Platform("Windows", "x64", "cuda"), "_cu12.exe", ".exe"),
        (Platform("Windows", "x64", "cuda", newest_cuda=11), ".exe", "-oldpc.exe"),
        (Platform("Windows", "x64", "vulkan"), "_nocuda.exe", "-nocuda.exe"),
        (Platform("Linux", "x64", "cuda"), "-linux-x64-cuda1210", "-linux-x64"),
        (Platform("Linux", "x64", "cpu"), "-linux-x64-nocuda", "-linux-x64-nocuda"),
        (Platform("macOS", "arm64", "metal"), "-mac-arm64", "-mac-arm64"),
        (Platform("Linux", "arm64", "cpu"), None, None),
    ],
)
def test_koboldcpp(platform, old, new):
    for endings, ending in ((OLD, old), (NEW, new)):
        names = [f"koboldcpp{each}" for each in endings.split()]
        assert chosen(KoboldReleases, "v1.90", names, platform) == (ending and f"koboldcpp{ending}")
