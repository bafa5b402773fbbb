"""From a KoboldCpp merge to the llama.cpp commits that it brought in, and a workload for those.

The two programs' defaults differ, so llama-bench is given all the settings that KoboldCpp ran with.
"""

from collections.abc import Sequence
from dataclasses import replace

from perfbisect.errors import BadInput
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.options import WorkloadOptions
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS, QUANTKV_NUMBERS, SwitchFlag
from perfbisect.projects.koboldcpp.script import SCRIPT, ScriptVersion, script_at
from perfbisect.projects.koboldcpp.server import KoboldServer
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.projects.project import Merged
from perfbisect.sought import SYMPTOMS
from perfbisect.workloads.workload import RESOURCE_METRICS, Settings, Workload, converses

_CACHE_TYPES = {number: name for name, number in QUANTKV_NUMBERS.items()}


def merged_llama_cpp(
    server: Workload, parent: str, commits: Sequence[str], metric: str, ran_with: Settings
) -> Merged | None:
    """Return the llama.cpp commits that came in after `parent`, with a benchmark that is like the server's.

    Return None if the commits brought none in, or if llama-bench cannot do the same work.
    """
    assert isinstance(server, KoboldServer)
    repository = server.repository
    sizes = server.requests
    # llama-bench has no counterpart of concurrent requests, of a prompt of unknown size, or of a later turn.
    is_like_a_plain_prompt = not converses(server.options) or metric.startswith("tg")
    is_other_work = sizes.concurrency > 1 or sizes.is_upper_bound or not is_like_a_plain_prompt
    # Other work may well have the same symptom, and is not blamed unless it has.
    is_symptom = metric in SYMPTOMS
    if is_other_work and not is_symptom:
        return None
    ends = _merged_ends(repository, parent, commits[-1])
    if not ends or not all(LLAMA_CPP.is_own(repository, commit) for commit in ends):
        return None
    resource = metric if metric in RESOURCE_METRICS else None
    options = WorkloadOptions(metric=resource, prompt_tokens=sizes.prompt, gen_tokens=sizes.generated)
    benchmark = LLAMA_CPP.benchmark(options)(repository, server.target, server.config, options, server.model)

    version = script_at(repository, commits[-1])
    settings = server.in_effect(commits[-1]) | dict(ran_with)
    for_prompt = metric.startswith("pp")
    passed = set()
    for name in settings:
        flags = _bench_flags(name, settings, version, server.target, for_prompt=for_prompt)
        extended = None if flags is None else _with_flags(benchmark, flags, ends)
        if extended:
            benchmark = extended
            passed.add(name)
    if "use_direct_io = false" in version.adapter:
        benchmark = _with_flags(benchmark, ("-dio", "0"), ends) or benchmark

    # KoboldCpp generates after the prompt. llama-bench does so in an empty context, unless given a depth.
    deep = _with_flags(benchmark, ("-d", str(sizes.prompt)), ends) if sizes.prompt and not resource else None
    if deep and for_prompt:
        benchmark = replace(benchmark, options=replace(benchmark.options, gen_tokens=0))
    elif deep:
        benchmark = replace(deep, options=replace(deep.options, prompt_tokens=0))
        if not is_symptom:
            metric += f" @ d{sizes.prompt}"
    unpassed = [name for name in server.users_settings() if name not in passed]
    left_out = tuple(name for name in unpassed if KOBOLDCPP_FLAGS.setting(name).affects_bench)
    return Merged(benchmark, *ends, metric, left_out)


def _bench_flags(
    name: str, settings: Settings, version: ScriptVersion, target: Target, *, for_prompt: bool
) -> tuple[str, ...] | None:
    """Return llama-bench's flags for one of the settings, or None if it has never had any."""
    value = settings[name]
    if name == "tensor_split":
        return ("-ts", value.replace(" ", "/"))
    if name == "blasbatchsize":
        return _batch_flags(version.batch_in_effect(int(value), target), settings, version)
    if name == "quantkv":
        cache_type = _CACHE_TYPES.get(value, value)
        # A quantised V cache needs flash attention.
        if settings.get("flashattention") == "on" or cache_type == "bf16":
            return ("-ctk", cache_type, "-ctv", cache_type)
        return ("-ctk", cache_type)
    if name in ("threads", "blasthreads"):
        # llama-bench has one count for both phases.
        counted = "blasthreads" if for_prompt and "blasthreads" in settings else "threads"
        return ("-t", value) if name == counted else ()
    row = KOBOLDCPP_FLAGS.setting(name)
    if not row.bench_flag:
        return None
    if isinstance(row, SwitchFlag):
        return (row.bench_flag, "1" if value == "on" else "0")
    return (row.bench_flag, value.replace(",", ";"))  # a comma would start another test


def _batch_flags(batch: int, settings: Settings, version: ScriptVersion) -> tuple[str, ...]:
    # From v1.110, a pipeline gets two physical batches at a time.
    is_doubled = settings.get("pipelineparallel") == "on" and "n_batch *= 2" in version.adapter
    logical = ("-b", str(batch * 2 if is_doubled else batch))
    # Before v1.69, it left llama.cpp's own physical batch.
    if "ctx_params.n_ubatch" not in version.adapter:
        return logical
    return (*logical, "-ub", str(batch))


def _with_flags(benchmark: Workload, flags: Sequence[str], ends: Sequence[str]) -> Workload | None:
    """Return the benchmark with more flags, or None if llama-bench lacks one of them at either end."""
    extended = replace(benchmark, options=replace(benchmark.options, args=(*benchmark.options.args, *flags)))
    try:
        extended.check(ends)
    except BadInput:
        return None
    return extended


def _merged_ends(repository: Repository, parent: str, last: str) -> tuple[str, str] | None:
    """Return the llama.cpp commits that `parent` and `last` are based on, or None if they are the same."""
    commits_brought = {}
    for line in repository.git("rev-list", "--merges", "--parents", f"{parent}..{last}").splitlines():
        merge, *parents = line.split()
        if not repository.exists(merge, SCRIPT):
            continue
        for tip in parents:
            if not repository.exists(tip, SCRIPT):
                commits_brought[tip] = repository.count(tip, after=parent)
    if not any(commits_brought.values()):
        return None
    # Later merges contain earlier ones. Against a side branch, the main line brings in more.
    newest = max(commits_brought, key=lambda tip: commits_brought[tip])
    base = repository.merge_base(parent, newest)
    return (base, newest) if base else None
