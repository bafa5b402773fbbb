"""Have a release write its fixtures: python -m tests.release.record CHECKOUT NAME"""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.release.scene import FINISHED, HERE, JSON_COMMANDS, KILLED, KILLED_WHILE_BUILDING, Scene
from tests.support import llama_standin as llama
from tests.support.kobold_standin import kobold_files
from tests.support.repos import Repo
from tests.support.toy import wait_for


def record(source, fixtures, folder):
    scene = Scene(folder, source)
    fixtures.mkdir()
    for name, words in JSON_COMMANDS.items():
        (fixtures / f"{name}.json").write_text(scene.json(*words).out)
    scene.run(*FINISHED, "--out", "out")
    shutil.copy(folder / "out/launches.csv", fixtures)
    shutil.copy(source / "config.toml", fixtures)
    process = scene.start(*KILLED, HANG_AT=str(KILLED_WHILE_BUILDING))
    wait_for(lambda: KILLED_WHILE_BUILDING in scene.noted("built"))
    process.kill()
    process.wait()
    with tarfile.open(fixtures / "home.tar.gz", "w:gz") as archive:
        # The clone and the work folders hold absolute paths, and are made again when missing.
        for path in sorted(scene.home.iterdir()):
            if path.name not in ("clones", "work"):
                archive.add(path, path.name)
    (fixtures / "koboldcpp.json").write_text(merged_slowdown(scene))


def merged_slowdown(scene):
    """A result with the fields that a custom project lacks: a model, an upstream finding and remedies."""
    repo, generation = Repo(scene.folder / "koboldcpp"), 'strcmp(split, "row") ? 60 : 100'
    repo.commit("Start", llama.files(tg=generation))
    repo.git("branch", "upstream")
    good = repo.commit("Fork", kobold_files(cost=100))
    repo.git("checkout", "-q", "upstream")
    repo.commit("Split by layer", llama.speed(1000, generation, split="layer"))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "--no-commit", "upstream")
    repo.commit("Merge upstream", kobold_files(cost=160))
    (scene.folder / "config.toml").unlink()
    scene.env["PATH"] = os.environ["PATH"]
    return scene.json(good, "main", "--repo", repo.path, "--model", llama.model(scene.folder)).out


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]).resolve(), HERE / sys.argv[2], Path(temporary))
