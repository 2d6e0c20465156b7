"""Multipart forms, as different clients write them."""

from email.parser import BytesParser

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.errors import Refusal
from llamasup.protocol.forms import MAX_PARTS, MAX_VALUE_BYTES, fields_of, with_field

TYPE = "multipart/form-data; boundary=b"
NAMES_THE_MODEL = b'Content-Disposition: form-data; name="model"'


def form_of(*parts, boundary=b"b"):
    """Joins parts, each of which is a pair of its headers and its value."""
    delimiter = b"--" + boundary
    return b"".join(b"%b\r\n%b\r\n\r\n%b\r\n" % (delimiter, *part) for part in parts) + delimiter + b"--\r\n"


@pytest.mark.parametrize(
    "headers",
    [
        NAMES_THE_MODEL,
        b"Content-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name=model",
        b'content-disposition:\tform-data;NAME="model";',
        b'Content-Disposition: form-data;\r\n name="model"',
        b'Content-Disposition: form-data; filename="blob"; name="model"',
        NAMES_THE_MODEL + b"\r\nX-Note: one of many" * 6,
    ],
)
def test_a_field_is_read_and_replaced_however_its_headers_are_written(headers):
    form = form_of((b'Content-Disposition: form-data; name="file"; filename="model"', b"sound"), (headers, b"small"))
    assert fields_of(form, TYPE) == {"file": b"sound", "model": b"small"}
    assert with_field(form, TYPE, "model", "large") == form.replace(b"small", b"large")


@pytest.mark.parametrize(
    ("content_type", "boundary"),
    [
        ('multipart/form-data; boundary="a b"', b"a b"),
        ("multipart/form-data; charset=utf-8; BOUNDARY=(x)", b"(x)"),
        ("multipart/form-data, boundary=b", b"b"),
    ],
)
@pytest.mark.parametrize("preamble", [b"", b"\r\n", b"Ignore this.\r\n"])
def test_any_boundary_and_preamble_will_do(content_type, boundary, preamble):
    form = preamble + form_of((NAMES_THE_MODEL, b"small"), boundary=boundary)
    assert fields_of(form, content_type) == {"model": b"small"}


def test_a_file_that_quotes_a_field_is_not_taken_for_it():
    quote = b"As in: --b\r\n" + NAMES_THE_MODEL + b"\r\n\r\nquoted"
    form = form_of((b'Content-Disposition: form-data; name="file"', quote), (NAMES_THE_MODEL, b"small"))
    assert with_field(form, TYPE, "model", "large") == form.replace(b"small", b"large")


@given(sound=st.binary(max_size=2 * MAX_VALUE_BYTES), model=st.sampled_from([None, "", "small"]))
def test_another_parser_finds_the_new_model_and_all_else_as_it_was(sound, model):
    fields = {"language": "de"} | ({} if model is None else {"model": model})
    request = httpx.Request("POST", "http://localhost", data=fields, files={"file": ("a.wav", sound)})
    content_type = request.headers["Content-Type"]
    changed = with_field(request.read(), content_type, "model", "large")
    parts = BytesParser().parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + changed).get_payload()
    values = [(part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True)) for part in parts]
    assert sorted(values) == [("file", sound), ("language", b"de"), ("model", b"large")]


@given(st.lists(st.sampled_from([b"--b", b"\r\n", b"--", NAMES_THE_MODEL, b"; name*=x'y'%ff", b"*0", b'"', b"\xff"])))
def test_a_damaged_form_gives_only_values_that_it_holds(pieces):
    form = b"".join(pieces)
    assert all(value in form for value in fields_of(form, TYPE).values())


@pytest.mark.parametrize("parameters", [b"name*=idna''%ff", b"name*=a; name*0=b"])
def test_a_part_with_an_encoded_name_is_passed_over(parameters):
    form = form_of((b"Content-Disposition: form-data; " + parameters, b"x"), (NAMES_THE_MODEL, b"small"))
    assert fields_of(form, TYPE)["model"] == b"small"


def test_a_form_of_very_many_parts_is_refused():
    parts = [(NAMES_THE_MODEL, b"small")] * MAX_PARTS
    assert fields_of(form_of(*parts), TYPE) == {"model": b"small"}
    with pytest.raises(Refusal, match="more than 1,000 parts"):
        fields_of(form_of(*parts, parts[0]), TYPE)


@pytest.mark.parametrize("content_type", ["multipart/form-data", "multipart/form-data; boundary="])
def test_a_form_without_a_boundary_is_refused(content_type):
    with pytest.raises(Refusal, match="must name its boundary"):
        fields_of(form_of(), content_type)
