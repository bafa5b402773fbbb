import sys
import tarfile

import pytest

from tests.release.scene import HERE, Scene


@pytest.fixture(params=[path.parent for path in HERE.glob("*/home.tar.gz")], ids=lambda path: path.name)
def release(request):
    """The folder of what one release wrote."""
    return request.param


@pytest.fixture
def scene(release, tmp_path):
    """The project, with the home as that release left it."""
    if sys.platform != "linux":
        pytest.skip("the stored runs are those of a Linux machine")
    scene = Scene(tmp_path)
    with tarfile.open(release / "home.tar.gz") as archive:
        archive.extractall(scene.home, filter="data")
    return scene
