import codecs
import os

import pytest

from steadycrew import errors
from steadycrew.core.errors import BY_NAME
from steadycrew.core.text_files import decode_text, read_text
from steadycrew.errors import CrewError

TEXT = "café\n你好 🙂\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "mark, encoding",
    [("", "utf-8")] + [("\ufeff", e) for e in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
)
def test_unicode_files_read_the_same(mark, encoding, newline):
    assert decode_text((mark + TEXT.replace("\n", newline)).encode(encoding), "a.md") == TEXT


@pytest.mark.parametrize(
    "data, message",
    [
        ("one\r\ntwo\r\ncafé\r\n".encode("latin-1"), "a.md:3: byte 0xe9"),
        ("one\r“two”".encode("cp1252"), "a.md:2: byte 0x93"),
        ("名字".encode("gbk"), "a.md:1: .*GBK"),
        ("hello".encode("utf-16-le"), "a.md: .*no byte-order mark"),
        (b"\x89PNG\r\n\x1a\n\0\0", "a.md: .*binary"),
        ("a\nb".encode("utf-16")[:-1], "a.md:2: .*cut short"),
        (codecs.BOM_UTF8 + b"a\n\0", "a.md:2: .*binary"),
    ],
)
def test_other_encodings_are_refused_with_line_and_remedy(data, message):
    with pytest.raises(CrewError, match=f"{message}.*Save it as UTF-8"):
        decode_text(data, "a.md")


def test_the_limit_is_in_bytes_and_inclusive(tmp_path):
    path = tmp_path / "a.md"
    path.write_bytes("éé".encode())
    assert read_text(path, 4) == "éé"
    with pytest.raises(CrewError, match="a.md: is larger than the limit of 3 bytes"):
        read_text(path, 3)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda path: None, "no such file"),
        (os.mkdir, "is a folder"),
        (os.mkfifo, "is a pipe"),
        (lambda path: path.symlink_to(path), "can't be read"),
    ],
)
def test_what_is_not_a_readable_file_is_explained(tmp_path, make, message):
    make(tmp_path / "a.md")
    with pytest.raises(CrewError, match=f"a.md: {message}"):
        read_text(tmp_path / "a.md", 100)


def test_every_error_is_public():
    assert {name: getattr(errors, name) for name in errors.__all__} == BY_NAME
