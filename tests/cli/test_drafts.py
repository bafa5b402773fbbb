"""The draft of a writer that was killed goes, and that of a live one stays."""

import subprocess
import sys
from pathlib import Path

import pytest

from perfbisect.system.home import home
from tests.support import ggufs

MODEL = ["model", "twin:m.gguf", "--backend", "cpu", "--out"]
# Runs argv[1:], and waits for a line of input as a twin's draft is about to get its name.
PAUSED = """
import sys
from perfbisect.cli.main import main
from perfbisect.system import native

def rename(old, new, real=native.rename):
    if new.suffix == ".gguf":
        print(old, file=sys.__stdout__, flush=True)
        input()
    real(old, new)

native.rename = rename
if sys.argv[1] == "store":
    from tests.cli.test_clean import twin
    twin("twin:m.gguf")
else:
    sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def paused(monkeypatch):
    """Gives a writer, and its draft."""
    ggufs.write(Path("m.gguf"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    started = []

    def start(*words):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        writer = subprocess.Popen([sys.executable, "-c", PAUSED, *words], **pipes)
        started.append(writer)
        return writer, Path(next(line for line in writer.stdout if ".draft" in line).strip())

    yield start
    for writer in started:
        kill(writer)


def kill(writer):
    with writer:
        writer.kill()


@pytest.mark.parametrize("words", [[*MODEL, "out/other.gguf"], ["clean"]], ids=["the next write", "clean"])
def test_a_draft_beside_out_goes_only_once_its_writer_is_dead(cli, paused, words):
    writer, draft = paused(*MODEL, "out/twin.gguf")
    Path("out/.mine.draft").touch()
    assert cli(*words).status == 0 and draft.exists()
    kill(writer)
    assert cli(*words).status == 0
    assert [path.name for path in Path("out").glob(".*")] == [".mine.draft"]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("remover", ["a run", "clean --models"])
def test_a_draft_in_the_home_goes(toy, cli, paused, remover):
    toy.history(100, 50)
    writer, draft = paused("store")
    kill(writer)
    assert draft.is_relative_to(home()) and draft.exists()
    assert cli(*(toy.ends if remover == "a run" else remover.split())).status == 0
    assert not draft.exists()
