"""Stand-in releases of llama.cpp, for a history whose source builds report speeds too."""

import io
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from perfbisect.builds.published import Platform
from perfbisect.system import native
from tests.support import llama_standin as llama
from tests.support.gpus import target

_BENCH = """import json, os, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
open(flags["-m"], "rb").close()
facts = {{"build_commit": {commit!r}, "backends": {backend!r}, "gpu_info": {gpu!r}}}
{more}
tests = (int(flags["-p"]), 0, 1000), (0, int(flags["-n"]), {speed})
rows = [dict(facts, n_prompt=p, n_gen=n, samples_ns=[(p + n) * 1e9 / x]) for p, n, x in tests if p + n]
print(json.dumps(rows))
"""
_NATIVE = {
    "Linux": "ubuntu-{0.processor}",
    "Windows": "win-cpu-{0.processor}",
    "macOS": "macos-{0.processor}",
}


def program(script):
    """A file that this system runs."""
    if sys.platform != "win32":
        return f"#!{sys.executable} -IS\n{script}".encode()
    from distlib.scripts import ScriptMaker

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "a.py").write_text(f"#!python -IS\n{script}", "utf-8")
        return Path(ScriptMaker(folder, str(Path(folder) / "made")).make("a.py")[0]).read_bytes()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files):
    """Text stands for a link to it."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname, data = tarfile.SYMTYPE, data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


class Published:
    """b1 to b20. Generation runs at 100 t/s, and at 50 from `culprit`. `only_docs` change nothing else."""

    def __init__(self, repo, server, culprit=12, only_docs=()):
        self.server, self.commits = server, {}
        self.culprit, self.platform = culprit, Platform.of(target())
        for number in range(1, 21):
            files = {"README.md" if number in only_docs else "src/notes.c": f"// {number}\n"}
            files |= llama.files() if number == 1 else llama.speed(1000, 50) if number == culprit else {}
            self.commits[number] = repo.commit(f"Change {number}", files)
            repo.git("tag", f"b{number}")

    def name(self, number, variant=None):
        return f"llama-b{number}-bin-{variant or _NATIVE[self.platform.system].format(self.platform)}.zip"

    def archive(self, number, *, speed=None, commit=None, backend=None, gpu=None, more=""):
        on_metal = self.platform.backend == "metal"
        script = _BENCH.format(
            commit=self.commits[commit or number][:7],
            backend=backend or ("Metal" if on_metal else "CPU"),
            gpu=gpu or "Apple" * on_metal,
            speed=speed or (50 if self.culprit and number >= self.culprit else 100),
            more=more,
        )
        return zipped({f"build/bin/llama-bench{native.PROGRAM_SUFFIX}": program(script), "LICENSE": b"x"})

    def publish(self, *numbers, variant=None, **facts):
        for number in numbers:
            self.server.publish(f"b{number}", self.name(number, variant), self.archive(number, **facts))

    def shas(self, *numbers):
        return [self.commits[number] for number in numbers]
