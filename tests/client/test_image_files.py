"""How a chat in a terminal finds the image files that its user means."""

import base64
import shlex

import pytest

from vsgl import InvalidRequestError
from vsgl.client.commands.image_files import named_image, read_image, split_paths
from vsgl.protocol.limits import MAX_IMAGE_BYTES


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "my cat.JPG").write_bytes(b"pixels")
    return str(path)


def test_a_path_is_read_however_a_terminal_has_written_it(photo):
    for typed in (photo, shlex.quote(photo), f'"{photo}"', photo.replace(" ", "\\ "), "~/my cat.JPG"):
        (path,) = split_paths(typed)
        assert base64.b64decode(read_image(path)["image_url"]["url"].partition(",")[2]) == b"pixels"
    assert split_paths(f"'{photo}' b.png") == [photo, "b.png"] and split_paths("it's.png") == ["it's.png"]


def test_a_file_that_cannot_be_sent_is_named_with_the_cause(tmp_path):
    with open(tmp_path / "huge.png", "wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    for name, cause in {"huge.png": "scale it down", "gone.png": "No such file", "": "directory", "\0": "null"}.items():
        with pytest.raises(InvalidRequestError, match=f"{tmp_path}.*{cause}"):
            read_image(f"{tmp_path}/{name}")


def test_a_message_names_an_image_only_if_the_file_is_there(photo):
    escaped = photo.replace(" ", "\\ ")
    assert named_image(f"What's in '{photo}'?") == named_image(f"What's in {escaped}?") == photo
    assert named_image("Rename gone.png and \0.png, or read /etc/hosts.") is None
