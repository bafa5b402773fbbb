"""From a KoboldCpp merge to the llama.cpp commits that it brought in, and a workload for those."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from perfbisect.errors import BadInput
from perfbisect.history.repository import Repository
from perfbisect.options import WorkloadOptions
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.projects.project import Merged
from perfbisect.workloads.server_speed import Sizes
from perfbisect.workloads.workload import Workload

_SAME_MEANING = {"threads": "-t", "gpulayers": "-ngl", "maingpu": "-mg", "splitmode": "-sm"}
_SAME_MEANING |= {"moecpu": "-ncmoe", "overridetensors": "-ot"}
_SWITCHES = {"mmq": "-mmq", "flashattention": "-fa", "mmap": "-mmp", "lowvram": "-nkvo"}
_CACHE_TYPES = {"1": "q8_0", "2": "q4_0", "3": "bf16"}


def merged_llama_cpp(server: Workload, parent: str, commits: Sequence[str], metric: str) -> Merged | None:
    assert isinstance(server, KoboldServer)
    repository, sizes = server.repository, Sizes.of(server)
    span = _merged_span(repository, parent, commits[-1])
    if not span or not all(LLAMA_CPP.is_own(repository, commit) for commit in span):
        return None
    options = WorkloadOptions(metric=metric, prompt_tokens=sizes.prompt, gen_tokens=sizes.generated)
    benchmark = LLAMA_CPP.benchmark(options)(repository, server.target, server.config, options, server.model)
    for flag in _bench_flags(server.users_settings()):
        tried = replace(benchmark, options=replace(options, args=(*benchmark.options.args, *flag)))
        # llama-bench lacks some of KoboldCpp's settings in some years; those are left to its default.
        with suppress(BadInput):
            tried.check(span)
            benchmark = tried
    return Merged(benchmark, *span)


def _merged_span(repository: Repository, parent: str, last: str) -> tuple[str, str] | None:
    """The llama.cpp commits that `parent` and `last` are based on, if they differ."""
    is_own = partial(repository.exists, path=SCRIPT)
    merges = map(
        str.split, repository.git("rev-list", "--merges", "--parents", f"{parent}..{last}").splitlines()
    )
    tips = [tip for merge, *parents in merges if is_own(merge) for tip in parents if not is_own(tip)]
    # Later merges contain earlier ones. Against a side branch, the main line brings in more.
    brought = {tip: int(repository.git("rev-list", "--count", f"{parent}..{tip}")) for tip in tips}
    tip = max(brought, key=brought.__getitem__, default=None)
    base = repository.merge_base(parent, tip) if tip and brought[tip] else None
    return (base, tip) if base and tip else None


def _bench_flags(settings: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The user's settings as llama-bench spells them."""
    for name, value in settings.items():
        if name in _SAME_MEANING:
            yield _SAME_MEANING[name], value.replace(",", ";")
        elif name in _SWITCHES:
            yield _SWITCHES[name], "1" if value == "on" else "0"
        elif name == "tensor_split":
            yield "-ts", value.replace(" ", "/")
        elif name == "blasbatchsize" and int(value) > 0:
            yield from (("-b", value), ("-ub", value))
        elif name == "quantkv":
            flags = ("-ctk", "-ctv") if settings.get("flashattention") == "on" else ("-ctk",)
            yield from ((flag, _CACHE_TYPES.get(value, value)) for flag in flags)
