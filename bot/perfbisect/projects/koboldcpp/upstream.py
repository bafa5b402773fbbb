"""From a KoboldCpp merge to the llama.cpp commits that it brought in, and a workload for those."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from perfbisect.errors import BadInput
from perfbisect.git.repository import Repository
from perfbisect.options import WorkloadOptions
from perfbisect.projects.koboldcpp.bench_settings import WITHOUT_EFFECT, bench_flags
from perfbisect.projects.koboldcpp.defaults import ScriptVersion
from perfbisect.projects.koboldcpp.script import SCRIPT
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.projects.project import Merged
from perfbisect.workloads.resources import RESOURCE_METRICS
from perfbisect.workloads.sizes import Sizes
from perfbisect.workloads.workload import Settings, Workload


def merged_llama_cpp(
    server: Workload, parent: str, commits: Sequence[str], metric: str, ran_with: Settings
) -> Merged | None:
    assert isinstance(server, KoboldServer)
    repository, sizes = server.repository, Sizes.of(server)
    # llama-bench has no counterpart of concurrent requests, or of a prompt of unknown size.
    if sizes.concurrency > 1 or sizes.takes_whole_text:
        return None
    span = _merged_span(repository, parent, commits[-1])
    if not span or not all(LLAMA_CPP.is_own(repository, commit) for commit in span):
        return None
    resource = metric if metric in RESOURCE_METRICS else None
    options = WorkloadOptions(metric=resource, prompt_tokens=sizes.prompt, gen_tokens=sizes.generated)
    benchmark = LLAMA_CPP.benchmark(options)(repository, server.target, server.config, options, server.model)
    version = ScriptVersion.read(repository, commits[-1])
    settings, passed = server.in_effect(commits[-1]) | dict(ran_with), set(WITHOUT_EFFECT)
    for name, flags in bench_flags(settings, version, server.target, for_prompt=metric.startswith("pp")):
        if extended := _with_flags(benchmark, flags, span):
            benchmark = extended
            passed.add(name)
    # KoboldCpp generates after the prompt; llama-bench, unless given a depth, in an empty context.
    if not resource and sizes.prompt and (deep := _with_flags(benchmark, ("-d", str(sizes.prompt)), span)):
        if metric.startswith("pp"):
            benchmark = replace(benchmark, options=replace(benchmark.options, gen_tokens=0))
        else:
            benchmark = replace(deep, options=replace(deep.options, prompt_tokens=0))
            metric += f" @ d{sizes.prompt}"
    return Merged(
        benchmark, *span, metric, tuple(name for name in server.users_settings() if name not in passed)
    )


def _with_flags(benchmark: Workload, flags: Sequence[str], span: Sequence[str]) -> Workload | None:
    """None if llama-bench lacks one of them at an end of the span."""
    tried = replace(benchmark, options=replace(benchmark.options, args=(*benchmark.options.args, *flags)))
    try:
        tried.check(span)
    except BadInput:
        return None
    return tried


def _merged_span(repository: Repository, parent: str, last: str) -> tuple[str, str] | None:
    """The llama.cpp commits that `parent` and `last` are based on, if they differ."""
    is_own = partial(repository.exists, path=SCRIPT)
    merges = map(
        str.split, repository.git("rev-list", "--merges", "--parents", f"{parent}..{last}").splitlines()
    )
    tips = [tip for merge, *parents in merges if is_own(merge) for tip in parents if not is_own(tip)]
    # Later merges contain earlier ones. Against a side branch, the main line brings in more.
    brought = {tip: repository.count(tip, after=parent) for tip in tips}
    tip = max(brought, key=brought.__getitem__, default=None)
    base = repository.merge_base(parent, tip) if tip and brought[tip] else None
    return (base, tip) if base and tip else None
