import codecs

import pytest

from llamasup.config.document import read_document
from llamasup.config.text import decode, encoding_warnings, read_text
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_read_the_same_in_every_encoding(encoding):
    assert [decode(text.encode(encoding)) for text in WESTERN] == WESTERN


@pytest.mark.parametrize("text", ["# 日本語\n", "привет", "😀", "Ã©"])
def test_unicode_files_are_never_misread(text):
    for raw in (text.encode(), text.encode("utf-16"), codecs.BOM_UTF16_BE + text.encode("utf-16-be")):
        assert decode(raw) == text


def test_newlines_become_plain_and_byte_order_marks_go():
    assert decode("\ufeffa\r\n\ufeffb\rc".encode()) == "a\nb\nc"


@pytest.mark.parametrize("name", ["größe", "blå", "Győző", "są", "à", "€5", "Łódź", "привет", "日本語", "한", "😀"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_line_of_windows_1252_does_not_garble_the_rest_of_a_utf8_file(name, encoding):
    preset = f"[a]\nmodel = /models/{name}.gguf\n"
    assert decode(preset.encode(encoding) + "; café\n".encode("cp1252")) == preset + "; café\n"


def test_a_byte_that_windows_1252_lacks_does_not_keep_a_file_from_opening(tmp_path):
    (tmp_path / "a.ini").write_bytes(b"; \x81\n[caf\xe9]\n")
    assert read_text(tmp_path / "a.ini").splitlines()[1] == "[café]"


def test_damaged_utf16_is_refused_with_the_fix(tmp_path):
    (tmp_path / "a.ini").write_bytes("[a]".encode("utf-16") + b"\n")
    with pytest.raises(ConfigError, match=r"a\.ini: error: this is not valid UTF-16; save the file as UTF-8"):
        read_text(tmp_path / "a.ini")


@pytest.mark.parametrize("raw", [b"GGUF\3\0\0\0\xc3\xa9\xff", "a: 1".encode("utf-16-le")])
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_only_the_first_line_of_windows_1252_gives_a_warning(tmp_path, encoding, newline):
    path = tmp_path / "gpu.ini"
    path.write_bytes(newline.join(["[a]", "", "model = größe.gguf", "; café"]).encode(encoding))
    assert [warning.line for warning in encoding_warnings(path)] == ([3] if encoding == "cp1252" else [])
