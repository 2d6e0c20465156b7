"""How `batch submit` reads a file of prompts or requests."""

import io
import json

import pytest

from llamasup.cli.batch_input import Converter
from llamasup.errors import ConfigError
from tests.rig.batches import ids_of, jsonl, requests


def converted(path, content, **options):
    path.write_bytes(content)
    (converter := Converter(path, **options)).write(out := io.BytesIO())
    return [json.loads(line) for line in out.getvalue().splitlines() if line], converter.warnings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    lines, warnings = converted(tmp_path / "a.txt", newline.join(["Tea", "", "Café “x” "]).encode(encoding), model="m")
    assert ids_of(lines) == ["line-1", "line-3"]
    assert [line["body"]["messages"][0]["content"] for line in lines] == ["Tea", "Café “x”"]
    assert [warning.line for warning in warnings] == ([3] if encoding == "cp1252" else [])


def test_a_file_joined_from_two_encodings_is_read_line_by_line(tmp_path):
    lines, _ = converted(tmp_path / "a.txt", "Café\n".encode("cp1252") + "Größe\n".encode(), model="m")
    assert [line["body"]["messages"][0]["content"] for line in lines] == ["Café", "Größe"]


def test_a_line_that_mixes_two_encodings_is_read_as_windows_1252_with_a_warning(tmp_path):
    lines, warnings = converted(tmp_path / "a.txt", "Café ".encode("cp1252") + "Größe".encode(), model="m")
    assert lines[0]["body"]["messages"][0]["content"].startswith("Café Gr")
    assert [warning.line for warning in warnings] == [1]


def test_model_replaces_that_of_each_request_and_nothing_else(tmp_path):
    lines, _ = converted(tmp_path / "a.txt", jsonl(requests(2, "old")), model="new")
    assert lines == requests(2, "new")


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (b"Hello", {}, "needs --model"),
        (b"\n \n", {}, "no request"),
        (b"PK\3\4\0", {"model": "m"}, "not text"),
        (jsonl(requests(1)), {"system": "Be brief."}, "--prompts"),
    ],
)
def test_a_file_that_cannot_be_meant_is_refused(tmp_path, content, options, words):
    with pytest.raises(ConfigError, match=words):
        converted(tmp_path / "a.txt", content, **options)
