"""The package works outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow(keep=1)
def test_an_installed_copy_bisects_and_renders(repo, tmp_path, source):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repo.path)
    shutil.copytree(ROOT / "bot", repo.path / "bot", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "workflows", repo.path / "workflows")
    repo.commit("Release")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    alone = ["--no-deps", "--no-index", "--no-build-isolation"]
    wanted = f"git+{repo.path.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *alone, repo.path], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *alone, "--target", "site", wanted], check=True)
    shutil.rmtree(repo.path)

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output([sys.executable, "-c", "import perfbisect; print(perfbisect)"], env=env)
    subprocess.run(["site/bin/perfbisect", "demo", "--out", "out"], env=env, check=True)
    subprocess.run(["git", "init", "-q", "adopter"], check=True)
    subprocess.run(["site/bin/perfbisect", "init", "--repo", "adopter"], env=env, check=True)

    assert (tmp_path / "adopter/.github/actions/perfbisect/requirements.txt").stat().st_size
    assert str(tmp_path / "site") in where.decode()
    assert "<svg" in (tmp_path / "out/report.html").read_text()
