"""The Files and Batch API, as the official SDK and plain HTTP clients use it."""

import codecs
import json
import socket
import threading

import openai
import pytest
from openai.types import Batch, FileObject

from tests.rig.batches import (
    Handle,
    answer_in,
    by_prompt,
    create,
    echo,
    ids_of,
    jsonl,
    request,
    requests,
    submit,
    upload,
)
from tests.rig.daemon import CHAT_PATH, error_of
from tests.rig.upstream import hold_until, refuse, stay_silent
from tests.rig.waiting import eventually

FORM = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FORM += b'--b\r\nContent-Disposition: form-data; name="file"; filename="a\xff.jsonl"\r\n\r\n{}\n'
FORM_TYPE = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.fixture
def sdk(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def begin_upload(daemon, length):
    client = socket.create_connection(("127.0.0.1", daemon.port), timeout=30)
    head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
    client.sendall(f"{head}Content-Type: {FORM_TYPE['Content-Type']}\r\n\r\n".encode() + FORM + b"x" * 1000)
    return client


def uploads_of(daemon):
    return {path.name for path in (daemon.state / "batches/uploads").iterdir()}


def test_the_sdk_runs_a_batch_from_upload_to_output(daemon, up, sdk):
    up.behaviour = by_prompt({"id-3": refuse(400, "too long")})
    content = jsonl(requests(20))
    hour = {"anchor": "created_at", "seconds": 3600}
    file = sdk.files.create(file=("night.jsonl", content), purpose="batch", expires_after=hour)
    assert (file.filename, file.bytes, file.expires_at) == ("night.jsonl", len(content), file.created_at + 3600)
    assert sdk.files.content(file.id).content == content
    created = sdk.batches.create(
        input_file_id=file.id,
        endpoint=CHAT_PATH,
        completion_window="24h",
        metadata={"a": "b"},
        output_expires_after=hour,
    )
    batch = Batch.model_validate(Handle(daemon, created.id).wait())
    assert batch.request_counts.to_dict() == {"total": 20, "completed": 19, "failed": 1}
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.total_tokens) == (57, 19, 76)
    assert (batch.model, batch.metadata, batch.expires_at) == ("up/m", {"a": "b"}, batch.created_at + 86400)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    output = FileObject.model_validate(sdk.files.retrieve(batch.output_file_id).to_dict())
    text = sdk.files.content(output.id).text
    assert (output.purpose, output.bytes, output.expires_at) == ("batch_output", len(text), batch.completed_at + 3600)
    records = [json.loads(line) for line in text.splitlines()]
    assert ids_of(records) == list(map(answer_in, records)) == [f"id-{n}" for n in range(20) if n != 3]
    error = json.loads(sdk.files.content(batch.error_file_id).text)
    assert (error["custom_id"], error["response"]["status_code"]) == ("id-3", 400)
    assert error["response"]["body"]["error"]["message"] == "too long"


def test_lists_page_even_while_their_items_are_deleted(daemon, sdk):
    batch_ids = [submit(daemon, requests(1)).wait()["id"] for _ in range(5)]
    assert [batch.id for batch in sdk.batches.list(limit=2)][:5] == batch_ids[::-1]
    newest_first = [file.id for file in sdk.files.list(limit=3)]
    assert [file.id for file in sdk.files.list(limit=4, order="asc")] == newest_first[::-1]
    assert {file.purpose for file in sdk.files.list(purpose="batch_output")} == {"batch_output"}
    assert [sdk.files.delete(file.id).id for file in sdk.files.list(limit=3)] == newest_first
    assert (list(sdk.files.list()), uploads_of(daemon)) == ([], set())
    with pytest.raises(openai.NotFoundError):
        sdk.files.content(newest_first[0])
    assert error_of(daemon.http.get(f"/v1/batches/{batch_ids[0]}/results")) == (404, "not_found")


def test_cancel_stops_the_lines_in_flight_and_keeps_the_answers(daemon, up, sdk):
    up.behaviour = by_prompt({"id-0": echo, "id-2": echo}, stay_silent)
    batch = submit(daemon, requests(50))
    eventually(lambda: batch.done == 2 and up.in_flight == 4)
    assert sdk.batches.cancel(batch.id).status == "cancelling"
    assert batch.wait("cancelled")["cancelling_at"]
    assert ids_of(batch.outputs()) == ["id-0", "id-2"]
    eventually(lambda: up.in_flight == 0)
    assert sdk.batches.cancel(batch.id).status == "cancelled"


def test_a_completed_batch_cannot_be_cancelled(daemon):
    batch = submit(daemon, requests(1))
    batch.wait()
    assert error_of(batch.cancel()) == (400, "bad_request")


def test_a_batch_outlives_the_deletion_of_its_input(daemon, up):
    up.behaviour = hold_until(go := threading.Event(), echo)
    batch = submit(daemon, requests(300))
    file_id = batch.get()["input_file_id"]
    assert daemon.http.delete(f"/v1/files/{file_id}").json()["deleted"]
    assert daemon.http.get(f"/v1/files/{file_id}").status_code == 404
    go.set()
    assert batch.wait()["request_counts"]["completed"] == 300
    eventually(lambda: file_id not in uploads_of(daemon))


def test_files_as_editors_save_them_run(daemon):
    a, b, c = (json.dumps(request(name), ensure_ascii=False).encode() for name in ("é", "x\u2028y", "c\n"))
    batch = submit(daemon, codecs.BOM_UTF8 + b"\r\n" + a + b"\r\n \t\r\n" + codecs.BOM_UTF8 + b + b"\n\n" + c)
    batch.wait()
    assert list(map(answer_in, batch.outputs())) == ["é", "x\u2028y", "c\n"]


def test_a_bad_file_names_each_line_and_runs_none(daemon, up):
    batch = submit(daemon, jsonl([request("a", "up"), request("a", "up")]) + b"\n{oops\n").wait("failed")
    errors = Batch.model_validate(batch).errors.data
    assert [(e.line, e.code) for e in errors] == [
        (1, "model_not_found"),
        (2, "duplicate_custom_id"),
        (4, "invalid_json_line"),
    ]
    assert not up.seen


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"input_file_id": "../../lock"}, 404, "no file"),
        ({"endpoint": "/v1/images"}, 400, "/v1/embeddings"),
        ({"completion_window": "1h"}, 400, "24h"),
        ({"metadata": {str(n): "" for n in range(17)}}, 400, "metadata"),
        ({"metadata": {"a": "x" * 513}}, 400, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 5}}, 400, "seconds"),
    ],
)
def test_a_wrong_field_is_named(daemon, fields, status, named):
    reply = create(daemon, upload(daemon, b"").json()["id"], **fields)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("files?limit=0", 400),
        ("files?order=up", 400),
        ("batches?limit=²", 400),
        ("batches/%ff'", 404),
        ("files/%00", 404),
    ],
)
def test_a_wrong_query_is_refused(daemon, path, status):
    assert daemon.http.get(f"/v1/{path}").status_code == status


@pytest.mark.parametrize(
    "options",
    [
        {"json": {"purpose": "batch"}},
        {"files": {"file": b"{}"}, "data": {"purpose": "fine-tune"}},
        {"files": {"other": b"{}" * 500}, "data": {"purpose": "batch"}},
        {"files": [("file", b"{}"), ("file", b"{}")], "data": {"purpose": "batch"}},
        {"files": {"file": b"{}"}, "data": {"purpose": "batch", "expires_after[seconds]": "soon"}},
        {"content": FORM, "headers": FORM_TYPE},
        {"content": b"no form", "headers": FORM_TYPE},
        {"content": FORM, "headers": {"Content-Type": "multipart/form-data"}},
    ],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(daemon, options):
    before = uploads_of(daemon)
    assert error_of(daemon.http.post("/v1/files", **options)) == (400, "bad_request")
    assert uploads_of(daemon) <= before


def test_a_file_name_is_only_text(daemon):
    odd = daemon.http.post("/v1/files", content=FORM + b"\r\n--b--\r\n", headers=FORM_TYPE).json()
    climbing = upload(daemon, b"{}", "../../lock").json()
    assert (odd["filename"], odd["bytes"]) == ("a?.jsonl", 3)
    assert {odd["id"], climbing["id"]} <= uploads_of(daemon)


@pytest.mark.parametrize("name", ["a; b; c.jsonl", "a; name=b; filename=c.jsonl", "Grüße (1).jsonl", "<a>"])
def test_a_file_keeps_its_name_whatever_is_in_it(daemon, sdk, name):
    assert sdk.files.create(file=(name, b"{}"), purpose="batch").filename == name
    assert name not in daemon.log


@pytest.mark.parametrize(
    ("parameters", "status", "said"),
    [
        (b"filename=\"G.jsonl\"; filename*=utf-8''Gr%C3%BC%C3%9Fe.jsonl", 200, "Grüße.jsonl"),
        (b"filename=\"a;b;c\"; filename*=utf-8''a; filename*0=b", 400, "The form is malformed"),
    ],
)
def test_a_file_name_may_be_encoded(daemon, parameters, status, said):
    form = FORM.replace(b'filename="a\xff.jsonl"', parameters) + b"\r\n--b--\r\n"
    reply = daemon.http.post("/v1/files", content=form, headers=FORM_TYPE)
    assert (reply.status_code, said in reply.text) == (status, True)


def test_a_file_past_the_limit_is_refused_before_it_is_sent(daemon):
    with begin_upload(daemon, 201 * 2**20) as client:
        assert b" 413 " in client.recv(4096)


def test_an_upload_that_stalls_or_is_abandoned_leaves_nothing(start):
    daemon = start(limits={"client_timeout": "10m"})
    with begin_upload(daemon, 10**6) as client:
        client.sendall(b"x" * 600_000)
        eventually(lambda: uploads_of(daemon))
    eventually(lambda: not uploads_of(daemon))
    daemon.reload(limits={"client_timeout": "500ms"})
    with begin_upload(daemon, 10**6) as client:
        client.sendall(b"x" * 600_000)
        assert b" 408 " in client.recv(4096)
    eventually(lambda: not uploads_of(daemon))
