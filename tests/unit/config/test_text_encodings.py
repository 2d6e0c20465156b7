import codecs
from pathlib import Path

import pytest

from llamasup.config.document import read_document
from llamasup.config.text import decode, decode_text, read_text
from llamasup.errors import ConfigError

WESTERN = [
    "",
    "a",
    "listen: 8080\n",
    "é",
    "€5",
    "# €5\n",
    "# ½ … ™\n",
    "# „Gruß“ – naïve\n",
    "model = /models/größe.gguf\n",
    "# -*- coding: latin-1 -*-\nname: café\n",
]
MIXED = "[a]\nmodel = /models/größe.gguf\n".encode() + "; café\n".encode("cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_read_the_same_in_every_encoding(encoding):
    assert [decode_text(text.encode(encoding), Path("a.ini")) for text in WESTERN] == WESTERN


@pytest.mark.parametrize("text", ["# 日本語\n", "привет", "😀", "Ã©"])
def test_unicode_files_are_never_misread(text):
    for raw in (text.encode(), text.encode("utf-16"), codecs.BOM_UTF16_BE + text.encode("utf-16-be")):
        assert decode_text(raw, Path("a.ini")) == text


def test_newlines_become_plain_and_byte_order_marks_go():
    assert decode_text("\ufeffa\r\n\ufeffb\rc".encode(), Path("a.ini")) == "a\nb\nc"


def test_mixed_encodings_are_refused_with_the_file_and_the_line(tmp_path):
    (tmp_path / "gpu.ini").write_bytes(MIXED)
    with pytest.raises(ConfigError, match=r"gpu\.ini:3: error: this line is not UTF-8"):
        read_text(tmp_path / "gpu.ini")


def test_decode_keeps_the_utf8_of_a_mixed_file():
    assert decode(MIXED) == "[a]\nmodel = /models/größe.gguf\n; caf\ufffd\n"


@pytest.mark.parametrize("raw", [b"GGUF\3\0\0\0\xc3\xa9\xff", b"a\x81\xe9", "a: 1".encode("utf-16-le")])
def test_what_is_not_text_is_refused(tmp_path, raw):
    (tmp_path / "a.ini").write_bytes(raw)
    with pytest.raises(ConfigError, match=r"a\.ini: error: expected a text file"):
        read_text(tmp_path / "a.ini")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('a:\n__b:_"x_y"', "x\xa0y"),
        ("a:_{b:_'_x''_y'}_#_it's", "\xa0x'\xa0y"),
        ('a:\n__b:_"x_y\n____z"', "x\xa0y z"),
        ("a:\n__b:_it's_plain", "it's plain"),
    ],
)
def test_no_break_spaces_stay_only_in_quoted_values(tmp_path, text, value):
    (tmp_path / "c.yaml").write_bytes(text.replace("_", "\xa0").encode())
    assert read_document(tmp_path / "c.yaml").data == {"a": {"b": value}}
