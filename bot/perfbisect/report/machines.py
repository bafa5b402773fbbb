"""What was measured on: in a sentence below the answer, and in the details."""

import re
from collections.abc import Iterator, Mapping, Sequence

from perfbisect.report.document import Paragraph
from perfbisect.report.escape import one_line
from perfbisect.report.models import model_phrase
from perfbisect.report.text import Line, literal, series
from perfbisect.result import TargetResult

MAX_NAMED = 8
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "hip": "HIP", "vulkan": "Vulkan", "metal": "Metal", "sycl": "SYCL"}
# Facts and variables that only some backends heed. The first match counts.
_HEEDED_BY = {
    r"(CUDA|CUBLAS|NCCL|HIP)_(\w+_)?VERSION$": (),  # a container's labels, which no program reads
    r"(GGML|LLAMA)_CUDA_|CUDA_VISIBLE_DEVICES|NCCL_": ("cuda", "hip"),  # HIP builds are of CUDA's sources
    r"(CUDA|CUBLAS)_|cuda driver": ("cuda",),
    r"(GGML_)?(HIP|HSA|ROCR|ROCM|ROCBLAS)_|GPU_MAX_HW_QUEUES|rocm": ("hip",),
    r"(GGML_)?(VK|VULKAN|RADV)_": ("vulkan",),
    r"(GGML_)?(SYCL|ZES?|UR_L0|ONEAPI)_": ("sycl",),
    r"GGML_METAL_": ("metal",),
    r"(HABANA|PT_HPU)_": ("gaudi",),
    r"toolkit": ("cuda", "hip", "vulkan", "sycl"),
}


def measured_on(targets: Sequence[TargetResult], *, named: bool) -> Iterator[Paragraph]:
    """`named`: there are other targets, so say which is which."""
    machines: list[tuple[Line, str]] = []
    for target in targets:
        if target.before_target and target.before_machine:
            machines.append((_hardware(target.before_machine), target.before_target))
            named = True
        if hardware := _hardware({"backend": target.backend} | target.machine):
            machines.append((hardware, target.name))
    models = [(model_phrase(t, t.model), t.name) for t in targets if t.model]
    is_shared = len(models) == len(targets) and len({repr(line) for line, _ in models}) == 1
    parts = [
        ["on ", _grouped(machines, named=named)] if machines else "",
        ["with ", _grouped(models, named=not is_shared)] if models else "",
    ]
    verb = "Measured " if any(target.verdict != "error" for target in targets) else "Tried "
    if any(parts):
        yield Paragraph([verb, series(filter(None, parts), "; " if named else ", "), "."])


def facts(target: TargetResult) -> Iterator[Line]:
    """Those that can matter to this run. result.json has all, for `doctor --against`."""
    kind = "gaudi" if target.backend == "cpu" and "gpus" in target.machine else target.backend
    left_out = {"backend"}  # the first lines have it
    if target.releases and not target.releases.source_probes:
        left_out |= {"compiler", "toolkit", "CC", "CXX", "CUDACXX"}
    for name, value in target.machine.items():
        heeded_by = next((them for pattern, them in _HEEDED_BY.items() if re.match(pattern, name)), [kind])
        if value and name not in left_out and (kind in heeded_by or not kind):
            yield f"{one_line(name, 60)}: ", literal(value)


def _hardware(machine: Mapping[str, str]) -> Line:
    backend = machine.get("backend", "")
    device = machine.get("gpus") or (machine.get("cpu") if backend in ("cpu", "metal") else None)
    spoken: Line = [_BACKENDS.get(backend) or literal(backend), " backend"] if backend else ""
    if not device:
        return spoken and ["the ", spoken]
    return [literal(device), [" (", spoken, ")"] if spoken else ""]


def _grouped(said: Sequence[tuple[Line, str]], *, named: bool) -> Line:
    lines: dict[str, tuple[Line, dict[str, None]]] = {}
    for line, name in said:
        lines.setdefault(repr(line), (line, {}))[1][name] = None
    each = (
        [line, [" for ", series(map(literal, names), " and ", 4)] if named else ""]
        for line, names in lines.values()
    )
    return series(each, most=MAX_NAMED)
