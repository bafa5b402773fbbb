"""A report's backend, model and complaint."""

import re
from collections.abc import Sequence

from perfbisect.bug_reports.roles import PRAISE
from perfbisect.bug_reports.tables import Table
from perfbisect.bug_reports.text import ReportText
from perfbisect.history.packages import named_backend
from perfbisect.models.lookalike import lookalike
from perfbisect.projects.pasted import file_name

_WORDS = {
    "hip": r"hip|hipblas|rocm",
    "vulkan": r"vulkan",
    "sycl": r"sycl",
    "metal": r"metal|mtl",
    "cuda": r"cuda|cublas",
    "OpenCL": r"opencl|clblast",
    "another": r"cann|musa|hexagon|openvino|webgpu|zdnn",
}
# What the programs print, and KoboldCpp's flags. ROCm calls itself CUDA in most of its lines.
_PRINTED = {
    "hip": r"found \d+ rocm devices|rocm\d+ .{0,20}buffer|koboldcpp_hipblas|--usehipblas",
    "vulkan": r"ggml_vulkan: |vulkan\d+ .{0,20}buffer|koboldcpp_vulkan|--usevulkan|usevulkan.?[=:] ?\[",
    "sycl": r"found \d+ sycl devices|sycl\d+ .{0,20}buffer",
    "metal": r"ggml_metal_|(metal|mtl\d+)\w* .{0,20}buffer",
    "cuda": r"found \d+ cuda devices|cuda\d+ .{0,20}buffer|koboldcpp_cublas|--usecu|usecu\w+.?[=:] ?\[",
    "OpenCL": r"ggml_opencl|koboldcpp_clblast|--useclblast",
    "cpu": r"--usecpu|usecpu.?[=:] ?true|koboldcpp_(openblas|failsafe)",
}
_GGUF = re.compile(r"(?<![\w.+-])[\w.+-]{1,150}\.gguf\b", re.I)
# On its own, q8_0 is more often the type of a cache.
_NAME_WITH_QUANT = re.compile(r"\W*[a-z][\w./-]{2,}[-.]i?q\d_\w", re.I)
_ON_THE_HUB = re.compile(
    r"huggingface\.co/(\w[\w.-]{0,60}/\w[\w.-]{0,100})/(?:blob|resolve)/main/([\w./-]{1,150}\.gguf)"
)
_OF_SPEED = re.compile(
    r"t/s|tps|tok\w*(/| per )|generat|prompt proc|prefill|decod|infer|\b(tg|pp)\b|throughput"
)
_SLOWER = re.compile(r"slow|speed|perf|regress|degrad|drop|latency|fast")
_COMPLAINTS = {
    "peak_vram": r".*\b(vram|(gpu|video|device) mem|compute buffer)",
    "peak_ram": r".*\b((more|high(er)?|increased?|excessive|doubles?|out of) (\w+ )?(ram|memory)"
    r"|(ram|memory) (us|consum|incr|leak|footprint|regress|error)|oom\b)",
    "load_time": r"(?=.*\b(load(ing|s)?|initiali[sz]\w+|start-?up)\b).*\b(slow|long|speed|time|minutes)",
}
_BUILD_OPTION = re.compile(r"-D((?:GGML|LLAMA)_\w{1,40}=\w{1,20})\b")
_CHOOSES_NO_CODE = re.compile(
    r"\w+?_(CUDA|CUBLAS|HIP|HIPBLAS|VULKAN|METAL|SYCL|CURL|OPENSSL|CCACHE|BUILD_\w+)="
)


def backends_in(report: ReportText, tables: Sequence[Table]) -> list[str]:
    """Those of the surest source that names any. Some may be ones that perfbisect lacks."""
    whole, columns = report.whole.lower(), " ".join(row.get("backend", "") for x in tables for row in x.rows)
    printed = [backend for backend, lines in _PRINTED.items() if re.search(lines, whole)]
    for stated in (report.field("backend"), columns):
        if found := _named(stated) or ["cpu"] * bool(re.search(r"\b(CPU|BLAS|AMX)\b", stated)):
            found = list(dict.fromkeys("hip" if x == "cuda" and "hip" in printed else x for x in found))
            in_the_title = [each for each in found if each in _named(report.field("title"))]
            return in_the_title or found
    packaged = named_backend(report.whole)
    # KoboldCpp's Metal library has the CPU one's name.
    packaged = "metal" if packaged == "cpu" and re.search(r"\b(macos|macbook|apple)\b", whole) else packaged
    blamed = " ".join(each for each in re.split(r"[.;,]\s|\n|\bbut\b", whole) if not re.search(PRAISE, each))
    return (
        _named(report.field("title"))
        or printed
        or [*filter(None, [packaged])]
        or _named(blamed)
        or _named(whole)
    )


def model_in(report: ReportText, of_command: Sequence[str], tables: Sequence[Table]) -> str:
    """Its name, made safe to show. Empty if the report has none."""
    in_the_field = [line for line in report.field("model").split("\n") if "no response" not in line.lower()]
    files = [*_GGUF.findall(report.field("model")), *_GGUF.findall(report.whole)]
    names = [*map(file_name, of_command), *(each for each in files if "mmproj" not in each.lower())]
    names += [row["model"] for table in tables for row in table.rows[:1] if "model" in row]
    names += in_the_field
    names = [*filter(None, names)] or [
        word for word in report.whole.split() if _NAME_WITH_QUANT.match(word[:150])
    ]
    shown = [
        re.sub(r"[^\w .:+-]", "", name, flags=re.ASCII).strip()[:100] for name in names if "$" not in name
    ]
    if of_command and shown and shown[0].endswith(".gguf"):
        return shown[0]
    return next(filter(lookalike, shown[:50]), next(filter(None, shown), ""))


def hub_model_in(report: ReportText, of_command: Sequence[str]) -> str | None:
    """For the user to choose, if they will."""
    named = (each for each in of_command if re.fullmatch(r"hf:\w[\w.-]*/\w[\w./:-]{0,200}", each, re.ASCII))
    return next(named, None) or next((f"hf:{x}/{y}" for x, y in _ON_THE_HUB.findall(report.whole)), None)


def metric_in(report: ReportText) -> str | None:
    """Where the title complains of something other than speed."""
    title = report.field("title").lower()[:300]
    found = (metric for metric, words in _COMPLAINTS.items() if re.match(words, title))
    metric = None if _OF_SPEED.search(title) else next(found, None)
    # A slowdown "when the model exceeds VRAM" is still one of speed.
    return None if metric != "load_time" and re.search("slow|speed|perf", title) else metric


def is_about_speed(report: ReportText) -> bool:
    title = report.field("title").lower()
    return bool(_OF_SPEED.search(title) or _SLOWER.search(title))


def build_options_in(report: ReportText) -> list[str]:
    return list(
        dict.fromkeys(x for x in _BUILD_OPTION.findall(report.whole) if not _CHOOSES_NO_CODE.match(x))
    )


def _named(text: str) -> list[str]:
    """In their order."""
    words = re.findall("[a-z]+", text.lower())
    return list(dict.fromkeys(name for word in words for name in _WORDS if word in _WORDS[name].split("|")))
