"""The command that repeats a run, without this machine's paths or the user's secrets."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from perfbisect.bisection.request import Request
from perfbisect.bisection.scope import Scope
from perfbisect.projects.base import Project


def command_line(kind: str, request: Request, scope: Scope, project: Project) -> str:
    if request.command:
        return request.command
    model = request.model
    valued: dict[str, Sequence[object]] = {
        "--repo": [scope.repository.name] if request.repo and scope.repository.clone.url else [],
        "--project": [request.project],
        "--config": [request.config_name],
        "--target": request.targets,
        "--backend": [request.backend],
        "--devices": [",".join(map(str, request.devices)) or None],
        "--model": [model if not model or model.startswith("hf:") else Path(model).name],
        "--workload": [request.workload],
        "--prompt-tokens": [request.prompt_tokens],
        "--gen-tokens": [request.gen_tokens],
        "--request": [request.request],
        "--metric": [request.metric],
        "--find": ["faster"] if request.find == "faster" else [],
        "--patch": [path.name for path in request.patches],
    }
    switches = {
        "--explain": request.explain,
        "--sweep": request.sweep,
        "--full-builds": request.full_builds,
        "--allow-huge-gap": request.allow_huge_gap,
    }
    words = ["perfbisect", *[kind] * (kind != "bisect"), *dict.fromkeys((scope.good[:12], scope.bad[:12]))]
    words += [str(word) for flag, each in valued.items() for x in each if x is not None for word in (flag, x)]
    words += [f"--cmake={option}" for option in request.cmake]
    words += [flag for flag, given in switches.items() if given]
    if args := type(project)(replace(project.setup, args=request.args)).shown_args():
        words += ["--", *args]
    return shlex.join(words)
