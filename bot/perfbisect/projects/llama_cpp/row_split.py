"""`-sm row`, which still parses where it no longer works."""

from collections.abc import Sequence

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.options import Backend
from perfbisect.workloads.workload import Workload


def can_split_by_row(repository: Repository, tree: str, backend: Backend) -> bool:
    """From b9890 a model fails to load if its backend has no split buffers, and CUDA and HIP have none."""
    if backend == "cpu" or "does not support split buffers" not in (
        repository.read(tree, "src/llama-model.cpp") or ""
    ):
        return True
    name = "ggml-cuda" if backend == "hip" else f"ggml-{backend}"
    sources = (repository.read(tree, f"ggml/src/{name}/{name}.{suffix}") or "" for suffix in ("cu", "cpp"))
    return any('"ggml_backend_split_buffer_type"' in source for source in sources)


def check_row_split(repository: Repository, tree: str, backend: Backend) -> None:
    if not can_split_by_row(repository, tree, backend):
        raise Broken(f"the {backend} backend has no `-sm row` any more, and would fail to load the model")


def rows_are_a_choice(workload: Workload, commits: Sequence[str]) -> bool:
    target, repository = workload.target, workload.repository
    return len(target.gpus) > 1 and all(
        can_split_by_row(repository, commit, target.backend) and not _has_only_other_modes(repository, commit)
        for commit in commits
    )


def _has_only_other_modes(repository: Repository, tree: str) -> bool:
    header = repository.read(tree, "include/llama.h") or ""
    return "LLAMA_SPLIT_MODE_LAYER" in header and "LLAMA_SPLIT_MODE_ROW" not in header
