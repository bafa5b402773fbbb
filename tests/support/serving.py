"""Workloads for testing without the rest of a run."""

from pathlib import Path

from perfbisect.config import Config, TargetTable
from perfbisect.git.repository import open_repository
from perfbisect.machine.targets import Target
from perfbisect.models.storage import ModelFile
from perfbisect.options import WorkloadOptions
from perfbisect.system.home import home

UNREAD_MODEL = ModelFile(Path("/models/tiny.gguf"), "tiny.gguf", "0" * 64, "trained", 1)


def workload_for(kind, repo, args="", *, backend="cpu", gpus=(), arch=None, request=None, **options):
    target = Target("local", backend, TargetTable(), {}, tuple(gpus), arch)
    words = tuple(args.split() if isinstance(args, str) else args)
    config = Config(requests={"mine": request or {}})
    asked = WorkloadOptions(args=words, request="mine", **options)
    return kind(open_repository(str(repo.path), home()), target, config, asked, UNREAD_MODEL)
