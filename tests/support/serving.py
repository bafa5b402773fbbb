"""Servers' workloads for testing without the rest of a run, and trees that build a stand-in server."""

import sys
from pathlib import Path

from perfbisect.config import Config, TargetTable
from perfbisect.git.repository import open_repository
from perfbisect.machine.targets import Target
from perfbisect.models.storage import ModelFile
from perfbisect.options import WorkloadOptions
from perfbisect.system.home import home

UNREAD_MODEL = ModelFile(Path("/models/tiny.gguf"), "tiny.gguf", "0" * 64, "trained", 1)
SERVER_TREE = {
    "CMakeLists.txt": (
        "cmake_minimum_required(VERSION 3.14)\nproject(standin NONE)\nadd_subdirectory(tools/server)\n"
    ),
    "tools/server/CMakeLists.txt": (
        "set(TARGET llama-server)\n"
        "configure_file(server.py ${CMAKE_BINARY_DIR}/bin/llama-server COPYONLY)\n"
        "add_custom_target(llama-server)\n"
    ),
    "include/llama.h": "",
    "common/arg.cpp": '"-t" "-c" "-md" "--jinja" "--mmproj"',
}


def llama_server(standin, *edits):
    """Return the files of a llama.cpp whose server is that module, with these replacements in its text."""
    text = f"#!{sys.executable} -S\n{Path(standin.__file__).read_text()}"
    for old, new in edits:
        text = text.replace(old, new)
    return SERVER_TREE | {"tools/server/server.py": text}


def workload_for(kind, repo, args="", *, backend="cpu", gpus=(), arch=None, request=None, **options):
    target = Target("local", backend, TargetTable(), {}, tuple(gpus), arch)
    words = tuple(args.split() if isinstance(args, str) else args)
    config = Config(requests={"mine": request or {}})
    asked = WorkloadOptions(args=words, request="mine", **options)
    return kind(open_repository(str(repo.path), home()), target, config, asked, UNREAD_MODEL)
