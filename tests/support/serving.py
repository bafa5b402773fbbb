"""Setups and builds for testing a server workload without the rest of a run."""

from pathlib import Path

from perfbisect.config.tables import Config, TargetTable
from perfbisect.history.repository import open_repository
from perfbisect.lab.home import home
from perfbisect.lab.models import ModelFile
from perfbisect.lab.targets import Target
from perfbisect.projects.base import Setup

UNREAD_MODEL = ModelFile(Path("/models/tiny.gguf"), "tiny.gguf", "0" * 64, False, 1)


def setup_for(repo, args="", *, backend="cpu", gpus=(), arch=None, model=UNREAD_MODEL, **fields):
    target = Target("local", backend, TargetTable(), {}, tuple(gpus), arch)
    words = tuple(args.split() if isinstance(args, str) else args)
    return Setup(Config(), open_repository(str(repo.path), home()), target, model, words, **fields)
