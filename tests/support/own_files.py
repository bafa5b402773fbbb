"""Files of a user's own, for a home that perfbisect shares with them."""

import re

FORMS = [("--run", "last"), ("--models",), (), ("--all",)]
DIGEST, TREE = "0123456789abcdef0123", "0123456789" * 4
LOOKALIKES = [
    *("builds/cuda/bin/llama-server", "builds/notes.txt", f"builds/{DIGEST}/{TREE}/files/main"),
    *("models/mine.gguf", "models/random/mine.gguf", "models/random-llama-8x8-q4_0-v1.gguf"),
    *("models/random/twin-mine-2layers-01234567.gguf", "models/hf/models--me--x/snapshots/1/mine.gguf"),
    *("work/thesis.tex", "work/copies/a.tex", "work/mine-0123456789ab/0/source/a.c", "claims/2026/a.pdf"),
    *("runs/0123456789/report.md", "runs/monday/result.json", "clones/mine-0123456789ab/HEAD"),
    *("downloads/mine.iso", f"downloads/{DIGEST}/file", f"shown/{DIGEST}/report.md", "kernels/mine.cu"),
    *("ccache/ccache.conf", "copied/mine", "models/.mine.draft"),
]
_SCRATCH = re.compile(r"perfbisect-ledger|work/[^/]+/\d+|clones/[^/]+/|ccache/")


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def plant_everywhere(home, size=4):
    """Put a file in each folder but those that git and the compilers fill. Return the files."""
    folders = [path for path in home.rglob("*") if path.is_dir()]
    files = [path / "mine.gguf" for path in folders if not _SCRATCH.match(str(path.relative_to(home)))]
    for file in files:
        file.write_bytes(bytes(size))
    return files


def contents(folder):
    """Return the bytes of each file by its name, and none for a folder."""
    paths = folder.rglob("*")
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else b"" for path in paths}
