"""Reading files within a limit."""

import io

import pytest

from perfbisect.errors import BadInput
from perfbisect.system.files import TooLarge, read_input, read_input_text, read_limited


def test_a_stream_is_read_up_to_the_limit_and_hardly_further():
    assert read_limited(io.BytesIO(b"1234"), 4) == b"1234"
    stream = io.BytesIO(bytes(1000))
    with pytest.raises(TooLarge):
        read_limited(stream, 4)
    assert stream.tell() == 5


@pytest.mark.parametrize("name", ["large", "missing", "folder"])
def test_a_users_file_that_cannot_be_taken_is_named(tmp_path, name):
    (tmp_path / "large").write_bytes(bytes(5))
    (tmp_path / "folder").mkdir()
    with pytest.raises(BadInput) as raised:
        read_input(tmp_path / name, "patch", 4)
    assert str(tmp_path / name) in str(raised.value)


def test_text_is_utf_8_as_any_editor_saves_it(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("é\r\nb\n".encode("utf-8-sig"))
    assert read_input_text(path, "config", 100) == "é\nb\n"
    path.write_bytes("é".encode("utf-16"))
    with pytest.raises(BadInput, match="UTF-8"):
        read_input_text(path, "config", 100)
