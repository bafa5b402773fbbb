"""Which commits could change a launch, going by their files' names alone. Where in doubt, one could."""

import re
from collections.abc import Sequence

from perfbisect.git.history import changes_along
from perfbisect.git.repository import Repository
from perfbisect.options import Backend

_NEVER_MATTERS = re.compile(
    r"(docs|media|tests|benches|pocs|prompts|grammars|models|requirements|gguf-py|ci|\.devops)/.*"
    r"|\.github/(?!workflows/|actions/).*|(examples|tools)/(?!llama-bench/|server/|mtmd/|llava/)[^/]+/.*"
    r"|.*\.(md|png|jpg|svg|embd)|convert[\w-]*\.py|flake\.\w+|LICENSE|AUTHORS|CODEOWNERS|\.gitignore|\.editorconfig"
)
_BACKEND_FILE = re.compile(
    r"(?:^|/)(?:ggml-)(cuda|hip|vulkan|metal|sycl|opencl|kompute|cann|musa|hexagon|webgpu|zdnn|openvino)\b"
)


def could_matter(repository: Repository, commits: Sequence[str], backend: Backend) -> list[str]:
    """Return those of the commits after the first that could change a launch on this backend."""
    changes = changes_along(repository, commits)
    return [commit for commit, paths in changes.items() if any(_matters(path, backend) for path in paths)]


def _matters(path: str, backend: Backend) -> bool:
    if _NEVER_MATTERS.fullmatch(path):
        return False
    found = _BACKEND_FILE.search(path)
    # HIP compiles CUDA's files.
    return not found or found[1] == backend or (found[1], backend) == ("cuda", "hip")
