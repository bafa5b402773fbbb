"""llama-bench cuts a model's path at a comma, and old ones at a space."""

import pytest

from perfbisect.projects.ggml_runtime import model_argument
from perfbisect.system.home import home


def test_a_plain_path_stays(tmp_path):
    assert model_argument(tmp_path / "big.gguf", tmp_path) == str(tmp_path / "big.gguf")


@pytest.mark.parametrize("name", ["My models/big", "big, new"])
def test_every_part_is_found_under_a_name_that_is_not_cut(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / "Application Support"))
    (build := home() / "builds" / "files").mkdir(parents=True)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for part in "12":
        (tmp_path / f"{name}-0000{part}-of-00002.gguf").write_text(part)
    given = model_argument(tmp_path / f"{name}-00001-of-00002.gguf", build)
    assert " " not in given and "," not in given
    assert [(build / given.replace("00001-of", f"0000{part}-of")).read_text() for part in "12"] == ["1", "2"]
