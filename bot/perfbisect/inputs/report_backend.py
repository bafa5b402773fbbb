"""Takes a report's backend from the surest source in it that names one."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import get_args

from perfbisect.flags import Flag, FlagTopic
from perfbisect.git.naming import Spelling
from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.packages import backend_of_packages
from perfbisect.inputs.report_figures import ReportedTable
from perfbisect.inputs.report_reading import OwnWords, ReportReading
from perfbisect.inputs.report_text import Field, ReportText
from perfbisect.options import Backend

# A name with a capital letter is of a backend that perfbisect cannot build.
_BACKEND_OF_WORD = {
    **dict.fromkeys(("hip", "hipblas", "rocm"), "hip"),
    **dict.fromkeys(("metal", "mtl"), "metal"),
    **dict.fromkeys(("cuda", "cublas"), "cuda"),
    **dict.fromkeys(("opencl", "clblast"), "OpenCL"),
    "vulkan": "vulkan",
    "sycl": "sycl",
    **{name.lower(): name for name in ("CANN", "MUSA", "Hexagon", "OpenVINO", "WebGPU", "zDNN", "Kompute")},
}
# ggml prints these. ROCm calls itself CUDA in most of its lines.
_PRINTED_BY_GGML = {
    "hip": r"found \d+ rocm devices|rocm\d+ .{0,20}buffer",
    "vulkan": r"ggml_vulkan: |vulkan\d+ .{0,20}buffer",
    "sycl": r"found \d+ sycl devices|sycl\d+ .{0,20}buffer",
    "metal": r"ggml_metal_|(metal|mtl\d+)\w* .{0,20}buffer",
    "cuda": r"found \d+ cuda devices|cuda\d+ .{0,20}buffer",
    "OpenCL": r"ggml_opencl",
    "cpu": "",
}
_CARDS_OF_MAKER = {
    "NVIDIA": (
        r"nvidia|geforce|[rg]tx ?a?\d{3,4}\w*|(\dx)?[2-5]0[6-9]0 ?(ti|s)?|(\dx)?tesla|[ahv]100|dgx|jetson"
    ),
    "Apple": r"apple silicon|macbook|mac (studio|mini)|apple m\d|m[1-6] (pro|max|ultra)",
    "AMD": r"radeon|rx ?\d{3,4}\w*|\d{4} ?xtx?|gfx\d{3,4}|mi\d{2,3}x?|strix halo|rdna ?\d",
    "Intel": r"arc [ab]\d{3}|intel arc|iris xe",
}
_BACKENDS_OF_MAKER = {
    "NVIDIA": ["cuda"],
    "Apple": ["metal"],
    "AMD": ["hip", "vulkan"],
    "Intel": ["sycl", "vulkan"],
}
_ON_THE_CPU = re.compile(
    r"\bcpu[- ](only|backend|inference|build|mode|performance)|\b(only|pure|on)( the| my)? cpus?\b|\(cpu\)",
    re.I,
)
_SEVERAL_GPUS = re.compile(r"\b(multi(ple)?|dual|two|several|[2-9]x?)[ -](\w+[ -])?gpus?\b", re.I)
# A backend in such a clause may be the one that is not meant.
_EXONERATES = re.compile(
    r"\b(not|no|\w+n['’]t|unaffected|than(?! (before|\S*\d)))\b|\b(is|works) (fine|ok)", re.I
)
_CLAUSE_END = re.compile(r",|\b(?:and|but|while)\b")
_OF_A_GPU = re.compile(r"\b(i?gpus?|vram)\b", re.I)
_CPU_AT_WORK = re.compile(r"(?=.*\bcpu\b(?!\W*:)).*(speed|slow|perf|t/s|inferenc|generat|\brun)", re.I)
_WITHOUT_A_DEVICE = ("CPU", "BLAS", "OPENBLAS", "AMX", "RPC")
_NO_LAYERS = re.compile(r"(ngl|gpu.?layers)[ =]+0\b")


def read_backend(
    report: ReportText,
    tables: Sequence[ReportedTable],
    flags: Sequence[Flag],
    spellings: Sequence[Spelling],
    own: OwnWords,
    reading: ReportReading,
) -> None:
    """Set --backend if the report leaves one that perfbisect can build, and doubt it if it may need a GPU."""
    sources = _Sources(report, tables, flags, spellings)
    backends = sources.candidates()
    if own.options.backend or own.options.target:
        reading.name_unused("backends", [backend for backend in backends if backend != own.options.backend])
        return
    if len(backends) == 1 and backends[0] in get_args(Backend):
        reading.options["--backend"] = backends[0]
        others = [backend for backend in _named_in(report.prose) if backend != backends[0]]
        reading.name_unused("backends", others)
        return
    if len(backends) == 1:
        reason = f"perfbisect cannot build the report's backend, {backends[0]}."
    elif backends:
        reason = f"The report's backend may be {' or '.join(backends)}."
    elif sources.gpu_layers - {"0"} or _OF_A_GPU.search(report.prose):
        reason = "The report is of a GPU, and does not say of which backend."
    else:
        reading.notices.append("The report names no backend and no GPU, so this machine's is used.")
        return
    reading.doubt_option("--backend", "BACKEND", f"{reason} Give --backend or --target.")


def check_gpus(report: ReportText, own: OwnWords, reading: ReportReading) -> None:
    """Doubt the devices if the report says that it takes several GPUs."""
    several = _SEVERAL_GPUS.search(report.conditions)
    if several and not own.options.devices and not own.options.target:
        reason = (
            f'The report speaks of "{several[0]}", which one GPU cannot show. Give --devices or --target.'
        )
        reading.doubt_option("--devices", "GPUS", reason)


class _Sources:
    """The places in a report that may name a backend."""

    def __init__(
        self,
        report: ReportText,
        tables: Sequence[ReportedTable],
        flags: Sequence[Flag],
        spellings: Sequence[Spelling],
    ) -> None:
        self._report = report
        self._tables = tables
        self._flags = flags
        self._spellings = spellings
        self._whole = report.whole.lower()
        self._makers = [
            maker for maker, cards in _CARDS_OF_MAKER.items() if re.search(rf"\b({cards})\b", self._whole)
        ]

    def candidates(self) -> list[str]:
        """Return the backends of the surest source. The title chooses among them, or else adds its own."""
        surest_first = [
            self._corrected(self._in_flags()),
            self._corrected(self._in_tables()),
            self._corrected(_in_list(self._report.field(Field.BACKEND))),
            self._corrected(self._in_logs),
            self._in_build_options(),
            self._in_packages(),
            self._corrected(self._in_title()),
            self._corrected(self._in_prose()),
            self._of_cards(),
        ]
        surest: list[str] = next(filter(None, surest_first), [])
        in_title = self._in_title()
        if agreed := [backend for backend in surest if backend in in_title]:
            return agreed
        return [*surest, *in_title]

    @cached_property
    def gpu_layers(self) -> set[str]:
        """Return the numbers of layers that the flags put on a GPU."""
        tables = self._report.vocabulary.flag_tables
        counts = set()
        for flag in self._flags:
            if flag.values and any(table.is_about(flag.name, FlagTopic.GPU_LAYERS) for table in tables):
                counts.add(flag.values[0])
        return counts

    def _corrected(self, backends: Iterable[str]) -> list[str]:
        """Return each backend once, and HIP in place of CUDA on a machine with ROCm."""
        has_only_amd = "AMD" in self._makers and "NVIDIA" not in self._makers
        if has_only_amd or "hip" in self._in_logs:
            backends = ["hip" if backend == "cuda" else backend for backend in backends]
        return list(dict.fromkeys(backends))

    def _in_flags(self) -> list[str]:
        vocabulary = self._report.vocabulary
        backends = []
        for flag in self._flags:
            if flag.name in vocabulary.device_flags:
                backends += ["cpu"] if flag.values == ["none"] else _named_in(" ".join(flag.values))
            elif by_name := re.fullmatch(any_of(vocabulary.backend_flags), flag.name):
                name = by_name[by_name.lastindex or 0]
                backends += ["cpu"] if name == "cpu" else _named_in(name)
        return backends

    def _in_tables(self) -> list[str]:
        cells = dict.fromkeys(row.backend for table in self._tables for row in table.rows)
        backends = []
        for cell in filter(None, cells):
            backends += _in_list(cell)
        return backends

    @cached_property
    def _in_logs(self) -> list[str]:
        backends = []
        for backend, lines in _PRINTED_BY_GGML.items():
            libraries = [name for of, name in self._report.vocabulary.backend_libraries if of == backend]
            if re.search(any_of([lines, *libraries]), self._whole):
                backends.append(backend)
        return backends

    def _in_build_options(self) -> list[str]:
        prefix = any_of(self._report.vocabulary.variable_prefixes)
        switched_on = re.findall(rf"\b(?:-?D)?{prefix}_([A-Z]+)=(?:ON|on|1)\b", self._report.whole)
        return _named_in(" ".join(switched_on))

    def _in_packages(self) -> list[str]:
        backend = backend_of_packages(self._report.whole, self._spellings)
        # A library for Metal may have the CPU one's name.
        if not backend or (backend == "cpu" and "Apple" in self._makers):
            return []
        return [backend]

    def _in_title(self) -> list[str]:
        backends = _named_in(self._report.title)
        if _ON_THE_CPU.search(self._report.title):
            backends.append("cpu")
        return backends

    def _in_prose(self) -> list[str]:
        report = self._report
        # "CUDA Version: 12.4" is a line of nvidia-smi's.
        backends = _named_in(re.sub(r"(?i)cuda version", "", report.prose))
        if _ON_THE_CPU.search(report.prose):
            backends.append("cpu")
        clauses = [clause for sentence in report.sentences for clause in _CLAUSE_END.split(sentence)]
        if len(backends) == 1 and any(_named_in(clause) and _EXONERATES.search(clause) for clause in clauses):
            backends.append("another")
        return backends

    def _of_cards(self) -> list[str]:
        report = self._report
        backends = [backend for maker in self._makers for backend in _BACKENDS_OF_MAKER[maker]]
        # A card that is only owned proves little against a report that speaks of the CPU alone.
        is_of_the_cpu = any(map(_CPU_AT_WORK.match, report.sentences)) and not _OF_A_GPU.search(report.prose)
        if backends and (_NO_LAYERS.search(self._whole) or (is_of_the_cpu and not self.gpu_layers)):
            backends.append("cpu")
        return list(dict.fromkeys(backends))


def _in_list(text: str) -> list[str]:
    """Return the backends in a list with commas. Every build has the CPU's too, so it counts only alone."""
    backends = _named_in(text)
    for entry in map(str.strip, text.split(",")):
        # Backends are added all the time, so an entry that we do not know is one too.
        if entry.isalpha() and not _named_in(entry) and entry.upper() not in _WITHOUT_A_DEVICE:
            backends.append(entry)
    if not backends and re.search(r"\b(CPU|BLAS|AMX)\b", text):
        return ["cpu"]
    return backends


def _named_in(text: str) -> list[str]:
    words = re.findall("[a-z]+", text.lower())
    return list(dict.fromkeys(_BACKEND_OF_WORD[word] for word in words if word in _BACKEND_OF_WORD))
