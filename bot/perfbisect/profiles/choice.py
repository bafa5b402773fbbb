"""Which profiler serves each backend."""

from perfbisect.profiles.injected import Cupti, Sampler
from perfbisect.profiles.profiler import NoProfiler, Profiler
from perfbisect.profiles.vulkan import TimingLog

_PROFILERS: dict[str, type[Profiler]] = {"cpu": Sampler, "cuda": Cupti, "vulkan": TimingLog}


def profiler_for(backend: str) -> type[Profiler]:
    """Return the backend's profiler, or raise `NoProfiler`."""
    if backend not in _PROFILERS:
        raise NoProfiler(f"there is no profiler for the {backend} backend")
    return _PROFILERS[backend]
