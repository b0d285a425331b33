import os

import pytest

from openvlharness.base.errors import InputError
from openvlharness.base.files import check_writable, read_text, write_atomically


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]
)
def test_text_reads_the_same_in_any_editors_encoding(tmp_path, encoding):
    (tmp_path / "a").write_bytes("name: café\r\n".encode(encoding))
    assert read_text(tmp_path / "a") == "name: café\n"


def test_failed_atomic_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="space"):
        write_atomically(tmp_path / "a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_check_writable(tmp_path):
    (tmp_path / "file").touch()
    check_writable(tmp_path / "new" / "folder" / "a.html")
    for path in (tmp_path, tmp_path / "file" / "a.html"):
        with pytest.raises(InputError, match=str(path)):
            check_writable(path)
