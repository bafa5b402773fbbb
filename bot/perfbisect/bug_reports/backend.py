"""A report's backend, from the surest source that names one."""

import re
from collections.abc import Iterator, Sequence
from typing import get_args

from perfbisect.bug_reports.reading import OwnWords, Reading
from perfbisect.bug_reports.tables import Table
from perfbisect.bug_reports.text import ReportText
from perfbisect.flags import Flag
from perfbisect.git.packages import named_backend
from perfbisect.options import Backend

_WORDS = {
    "hip": r"hip|hipblas|rocm",
    "vulkan": r"vulkan",
    "sycl": r"sycl",
    "metal": r"metal|mtl",
    "cuda": r"cuda|cublas",
    "OpenCL": r"opencl|clblast",
    **{name: name.lower() for name in ("CANN", "MUSA", "Hexagon", "OpenVINO", "WebGPU", "zDNN", "Kompute")},
}
# What the programs print. ROCm calls itself CUDA in most of its lines.
_PRINTED = {
    "hip": r"found \d+ rocm devices|rocm\d+ .{0,20}buffer|koboldcpp_hipblas",
    "vulkan": r"ggml_vulkan: |vulkan\d+ .{0,20}buffer|koboldcpp_vulkan",
    "sycl": r"found \d+ sycl devices|sycl\d+ .{0,20}buffer",
    "metal": r"ggml_metal_|(metal|mtl\d+)\w* .{0,20}buffer",
    "cuda": r"found \d+ cuda devices|cuda\d+ .{0,20}buffer|koboldcpp_cublas",
    "OpenCL": r"ggml_opencl|koboldcpp_clblast",
    "cpu": r"koboldcpp_(openblas|failsafe)",
}
_CARDS = {
    "NVIDIA": (
        r"nvidia|geforce|[rg]tx ?a?\d{3,4}\w*|(\dx)?[2-5]0[6-9]0 ?(ti|s)?|(\dx)?tesla|[ahv]100|dgx|jetson",
        ["cuda"],
    ),
    "Apple": (r"apple silicon|macbook|mac (studio|mini)|apple m\d|m[1-6] (pro|max|ultra)", ["metal"]),
    "AMD": (
        r"radeon|rx ?\d{3,4}\w*|\d{4} ?xtx?|gfx\d{3,4}|mi\d{2,3}x?|strix halo|rdna ?\d",
        ["hip", "vulkan"],
    ),
    "Intel": (r"arc [ab]\d{3}|intel arc|iris xe", ["sycl", "vulkan"]),
}
_ON_THE_CPU = re.compile(
    r"\bcpu[- ](only|backend|inference|build|mode|performance)|\b(only|pure|on)( the| my)? cpus?\b|\(cpu\)",
    re.I,
)
_SEVERAL_GPUS = re.compile(r"\b(multi(ple)?|dual|two|several|[2-9]x?)[ -](\w+[ -])?gpus?\b", re.I)
_BUILD_OPTION = re.compile(r"\b(?:-?D)?(?:GGML|LLAMA)_([A-Z]+)=(?:ON|on|1)\b")
# A backend in such a clause may be the one that is not meant.
_CLEARS = re.compile(
    r"\b(not|no|\w+n['’]t|unaffected|than(?! (before|\S*\d)))\b|\b(is|works) (fine|ok)", re.I
)
_CLAUSE_END = re.compile(r",|\b(?:and|but|while)\b")
_OF_A_GPU = re.compile(r"\b(i?gpus?|vram)\b", re.I)
_CPU_AT_WORK = re.compile(r"(?=.*\bcpu\b(?!\W*:)).*(speed|slow|perf|t/s|inferenc|generat|\brun)", re.I)
_NO_DEVICE_OF_ITS_OWN = ("CPU", "BLAS", "OPENBLAS", "AMX", "RPC")
_NO_LAYERS = re.compile(r"(ngl|gpu.?layers)[ =]+0\b")
_LAYERS = ("-ngl", "--n-gpu-layers", "--gpu-layers", "--gpulayers")


def read_backend(
    report: ReportText, tables: Sequence[Table], flags: Sequence[Flag], own: OwnWords, reading: Reading
) -> None:
    sources = [backends for backends in _sources(report, tables, flags) if backends]
    backends = _narrowed(sources, _in_title(report))
    if own.options.backend or own.options.target:
        reading.name_unused("backends", (each for each in backends if each != own.options.backend))
        return
    if len(backends) == 1 and backends[0] in get_args(Backend):
        reading.options["--backend"] = backends[0]
        reading.name_unused("backends", (each for each in _named(report.prose) if each != backends[0]))
        return
    if len(backends) == 1:
        reason = f"perfbisect cannot build the report's backend, {backends[0]}."
    elif backends:
        reason = f"The report's backend may be {' or '.join(backends)}."
    elif _layers_of(flags) - {"0"} or _OF_A_GPU.search(report.prose):
        reason = "The report is of a GPU, and does not say of which backend."
    else:
        reading.notices.append("The report names no backend and no GPU, so this machine's is used.")
        return
    reading.doubt_option("--backend", "BACKEND", f"{reason} Give --backend or --target.")


def check_gpus(report: ReportText, own: OwnWords, reading: Reading) -> None:
    several = _SEVERAL_GPUS.search(report.conditions)
    if several and not (own.options.devices or own.options.target):
        reason = (
            f'The report speaks of "{several[0]}", which one GPU cannot show. Give --devices or --target.'
        )
        reading.doubt_option("--devices", "GPUS", reason)


def _narrowed(sources: list[list[str]], in_title: list[str]) -> list[str]:
    """The title says which of several is meant. If it names another one, both are candidates."""
    if not sources:
        return []
    surest = sources[0]
    if in_title:
        return [each for each in surest if each in in_title] or [*surest, *in_title]
    return surest


def _sources(report: ReportText, tables: Sequence[Table], flags: Sequence[Flag]) -> Iterator[list[str]]:
    """Yield what each source names, the surest source first."""
    whole = report.whole.lower()
    printed = [backend for backend, lines in _PRINTED.items() if re.search(lines, whole)]
    makers = [maker for maker, (words, _) in _CARDS.items() if re.search(rf"\b({words})\b", whole)]
    is_rocm = "hip" in printed or ("AMD" in makers and "NVIDIA" not in makers)

    def real(backends: list[str]) -> list[str]:
        return list(dict.fromkeys("hip" if each == "cuda" and is_rocm else each for each in backends))

    yield real(_of_flags(flags))
    columns = [row["backend"] for table in tables for row in table.rows if "backend" in row]
    for stated in (dict.fromkeys(columns), [report.field("backend")]):
        yield real([backend for text in stated for backend in _stated(text)])
    yield real(printed)
    yield _named(" ".join(_BUILD_OPTION.findall(report.whole)))
    packaged = named_backend(report.whole)
    # KoboldCpp's Metal library has the CPU one's name.
    if packaged and not (packaged == "cpu" and "Apple" in makers):
        yield [packaged]
    yield real(_in_title(report))
    # "CUDA Version: 12.4" is a line of nvidia-smi's.
    in_prose = _named(re.sub(r"(?i)cuda version", "", report.prose))
    if _ON_THE_CPU.search(report.prose):
        in_prose.append("cpu")
    clauses = (clause for sentence in report.sentences for clause in _CLAUSE_END.split(sentence))
    if len(in_prose) == 1 and any(_named(clause) and _CLEARS.search(clause) for clause in clauses):
        in_prose.append("another")
    yield real(in_prose)
    of_cards = [backend for maker in makers for backend in _CARDS[maker][1]]
    # A card that is only owned proves little against a report that speaks of the CPU alone.
    is_of_the_cpu = any(map(_CPU_AT_WORK.match, report.sentences)) and not _OF_A_GPU.search(report.prose)
    if of_cards and (_NO_LAYERS.search(whole) or (is_of_the_cpu and not _layers_of(flags))):
        of_cards.append("cpu")
    yield list(dict.fromkeys(of_cards))


def _of_flags(flags: Sequence[Flag]) -> list[str]:
    backends = []
    for flag in flags:
        if flag.name == "--usecpu" or (flag.name in ("-dev", "--device") and flag.values == ["none"]):
            backends.append("cpu")
        elif flag.name in ("-dev", "--device"):
            backends += _named(" ".join(flag.values))
        elif flag.name.startswith("--use"):
            backends += _named(flag.name.removeprefix("--use"))
    return backends


def _stated(text: str) -> list[str]:
    """Every build has the CPU's backend too, so it counts only alone."""
    entries = [entry.strip() for entry in text.split(",")]
    # Backends are added all the time, so an entry that we do not know is one too.
    unknown = [x for x in entries if x.isalpha() and not _named(x) and x.upper() not in _NO_DEVICE_OF_ITS_OWN]
    if named := _named(text) + unknown:
        return named
    return ["cpu"] if re.search(r"\b(CPU|BLAS|AMX)\b", text) else []


def _in_title(report: ReportText) -> list[str]:
    named = _named(report.title)
    if _ON_THE_CPU.search(report.title):
        named.append("cpu")
    return named


def _named(text: str) -> list[str]:
    words = re.findall("[a-z]+", text.lower())
    return list(dict.fromkeys(name for word in words for name in _WORDS if word in _WORDS[name].split("|")))


def _layers_of(flags: Sequence[Flag]) -> set[str]:
    return {value for flag in flags if flag.name in _LAYERS for value in flag.values[:1]}
