"""What init writes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from perfbisect.config import Config
from perfbisect.machine.targets import check_devices, resolve_targets
from perfbisect.options import Options

COPIES = {
    ".github/workflows/perfbisect.yml": "perfbisect.yml",
    ".github/workflows/perfbisect-watch.yml": "perfbisect-watch.yml",
    ".github/actions/perfbisect/action.yml": "perfbisect/action.yml",
    ".github/actions/perfbisect/requirements.txt": "perfbisect/requirements.txt",
}
_PACKAGE = Path(__file__).parents[1]
_REST = """
[github]
pull_requests = false # true lets `/perfbisect check` build a pull request's code on the runners

# What `perfbisect watch` measures on each target. Without any, the default model.
# [watch.workloads.moe]
# model = "generated:moe-q4_k_m"
# args = ["-fa", "1"]
"""


def shipped_files() -> dict[str, str]:
    """A wheel has them in the package, and a checkout at its top."""
    folder = next(
        path for path in (_PACKAGE / "workflows", _PACKAGE.parents[1] / "workflows") if path.is_dir()
    )
    return {copy: (folder / source).read_text(encoding="utf-8") for copy, source in COPIES.items()}


def new_config(repo: str | None, options: Options) -> str:
    """`repo` is None for the repository that holds the config."""
    project = (
        f"[project]\nrepo = {json.dumps(repo)} # leave out to measure this repository\n\n" if repo else ""
    )
    return f"# For perfbisect.\n\n{project}{target_tables(options)}{_REST}"


def target_tables(options: Options) -> str:
    return "\n".join(
        f'[targets.{name}]\nbackend = "{backend}"\n'
        + f"devices = {devices}\n" * bool(devices)
        + f'runs_on = ["self-hosted", "{name}"] # the labels of its runner\n'
        for name, backend, devices in _targets(options)
    )


def _targets(options: Options) -> Iterator[tuple[str, str, list[int]]]:
    """One card of each model, and all of that model together. Given devices are one target."""
    [target] = resolve_targets(Config(), options)
    check_devices(target, strict=False)
    if options.devices or not target.gpus:
        name = _slug(target.gpus[0].name) if target.gpus else target.backend
        yield (
            name + f"x{len(options.devices)}" * (len(options.devices) > 1),
            target.backend,
            list(options.devices),
        )
        return
    indices: dict[str, list[int]] = {}
    for index, gpu in enumerate(target.gpus):
        indices.setdefault(_slug(gpu.name) or target.backend, []).append(index)
    for name, devices in indices.items():
        # Left to itself, ggml's Vulkan takes these cards. Their indices count others too.
        if target.backend == "vulkan" and not target.visible:
            yield name, target.backend, []
            return
        yield name, target.backend, devices[:1]
        if devices[1:]:
            yield f"{name}x{len(devices)}", target.backend, devices


def _slug(name: str) -> str:
    """The model alone: h100, rtx-4090, mi300x."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(.*?\)", "", name.lower()))
    brands = ("nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "intel")
    return "-".join(x for x in words if x not in brands and not re.fullmatch(r"\d+gb|hbm\w*", x))[:40]
