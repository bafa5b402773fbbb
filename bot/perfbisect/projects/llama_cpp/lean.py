"""Build ggml-cuda with only some of its kernel files."""

import re
from collections.abc import Mapping, Set
from pathlib import Path

from perfbisect.builds.lean import KernelList
from perfbisect.errors import Broken
from perfbisect.projects.llama_cpp.kernels import CUDA_FOLDER, Kernels
from perfbisect.projects.llama_cpp.ninja import NinjaBuild

_LINKER_FLAGS = {
    "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined -Wl,-z,lazy",
    "CMAKE_SHARED_LINKER_FLAGS": "-Wl,-z,lazy",
}


def build_lean(ninja: NinjaBuild, options: Mapping[str, str], wanted: Set[str]) -> bool:
    """False: the tree has to be built whole."""
    source, keep = ninja.context.source, ninja.context.keep
    kernels = Kernels.of(source)
    if not kernels.cases:
        return False
    removed = _remove(source, [source / CUDA_FOLDER / name for name in kernels.cases if name not in wanted])
    lazy = {name: f"{options.get(name, '')} {flags}".strip() for name, flags in _LINKER_FLAGS.items()}
    try:
        ninja.build({**options, **lazy})
    except Broken as failure:
        if not re.search(r"undefined (reference|symbol)|hidden symbol", failure.log):
            raise
        for path, text in removed.items():
            path.write_bytes(text)
        return False
    libraries = [str(path) for path in keep.glob("libggml*.so*") if not path.is_symlink()]
    listing = ninja.run("nm", "-D", "--undefined-only", *libraries) if libraries else ""
    symbols = sorted(set(re.findall(r" U (_Z\w+)$", listing, re.MULTILINE)))
    demangled = ninja.run("c++filt", *symbols).splitlines() if symbols else []
    files = zip(symbols, map(kernels.files_for, demangled), strict=True)
    KernelList(wanted, {symbol: names for symbol, names in files if names}).write(keep)
    return True


def _remove(source: Path, paths: list[Path]) -> dict[Path, bytes]:
    """Returns what they held."""
    lists = "".join(path.read_text(errors="replace") for path in source.glob("ggml/**/*.txt"))
    texts = {path: path.read_bytes() for path in paths}
    for path in paths:
        path.unlink()
        # CMake wants the files that it names; an empty one costs little.
        if path.name in lists:
            path.touch()
    return texts
