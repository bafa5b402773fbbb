"""Which commits could change a launch, going by their files' names alone. Where in doubt, one could."""

import re
from collections.abc import Sequence

from perfbisect.git.history import changes_along
from perfbisect.git.repository import Repository
from perfbisect.options import Backend

_NEVER = re.compile(
    r"(docs|media|tests|benches|pocs|prompts|grammars|models|requirements|gguf-py|ci|\.devops)/.*"
    r"|\.github/(?!workflows/|actions/).*|(examples|tools)/(?!llama-bench/|server/|mtmd/|llava/)[^/]+/.*"
    r"|.*\.(md|png|jpg|svg|embd)|convert[\w-]*\.py|flake\.\w+|LICENSE|AUTHORS|CODEOWNERS|\.gitignore|\.editorconfig"
)
_OF_A_BACKEND = re.compile(
    r"(?:^|/)(?:ggml-)(cuda|hip|vulkan|metal|sycl|opencl|kompute|cann|musa|hexagon|webgpu|zdnn|openvino)\b"
)


def could_matter(repository: Repository, line: Sequence[str], backend: Backend) -> list[str]:
    """Of all but the first of `line`."""
    own = {backend, *["cuda"] * (backend == "hip")}

    def matters(path: str) -> bool:
        other = _OF_A_BACKEND.search(path)
        return not (_NEVER.fullmatch(path) or (other and other[1] not in own))

    return [commit for commit, paths in changes_along(repository, line).items() if any(map(matters, paths))]
