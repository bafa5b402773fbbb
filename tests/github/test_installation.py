"""What the action installs."""

import hashlib
import os
import re
import subprocess
import tomllib
import zipfile

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.act import ROOT

ACTION = ROOT / "workflows/perfbisect"
INSTALL = yaml.safe_load((ACTION / "action.yml").read_text())["runs"]["steps"][0]


def test_the_pins_have_hashes_and_no_address_and_meet_pyproject():
    # If this fails after a change of dependencies, run .ci/pin.
    text = re.sub("#.*\n", "", (ACTION / "requirements.txt").read_text()).replace("\\\n", "")
    pins = [
        re.fullmatch(r"([\w.-]+)==(\S+)[^/]*?( +--hash=sha256:\w{64})+", line) for line in text.splitlines()
    ]
    assert all(pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for needed in map(Requirement, project["project"]["dependencies"] + project["build-system"]["requires"]):
        versions = [pin[2] for pin in pins if pin[1] == canonicalize_name(needed.name)]
        assert versions and all(version in needed.specifier for version in versions), needed


def test_it_is_handed_no_token():
    workflows = "".join(path.read_text() for path in ROOT.glob("workflows/*.yml"))
    assert {INSTALL["env"][name] for name in re.findall(r"^ +(\w+_TOKEN):", workflows, re.MULTILINE)} == {""}


def wheel(folder, name, needs=""):
    path = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        info = f"{name}-1.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.mark.slow
def test_a_package_that_differs_from_its_pin_is_not_installed(tmp_path):
    pinned = hashlib.sha256(wheel(tmp_path, "library").read_bytes()).hexdigest()
    (tmp_path / "requirements.txt").write_text(f"library==1 --hash=sha256:{pinned}\n")
    wheel(tmp_path, "library", "Summary: replaced\n")
    env = dict.fromkeys(("RUNNER_TEMP", "GITHUB_ACTION_PATH", "PIP_FIND_LINKS"), str(tmp_path))
    env |= {"PATH": os.environ["PATH"], "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
    env["SOURCE"] = str(wheel(tmp_path, "program", "Requires-Dist: library\n"))

    done = subprocess.run(["bash", "-ec", INSTALL["run"]], env=env, capture_output=True, text=True)

    assert done.returncode != 0 and "DO NOT MATCH THE HASHES" in done.stderr
    assert not list(tmp_path.glob("perfbisect-venv/**/*-1.dist-info"))
