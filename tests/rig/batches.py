"""Making batches and reading their results, through the HTTP API."""

import json
import time

from aiohttp import web

from tests.rig.daemon import CHAT_PATH, chat_body
from tests.rig.waiting import eventually


def request(custom_id, model="up/m", url=CHAT_PATH, body=None, **fields):
    body = body or chat_body(model, **{"prompt": custom_id, **fields})
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def requests(count, model="up/m", **fields):
    return [request(f"id-{number}", model, **fields) for number in range(count)]


def jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def ids_of(lines):
    return [line["custom_id"] for line in lines]


def upload(daemon, content, name="input.jsonl"):
    return daemon.http.post("/v1/files", data={"purpose": "batch"}, files={"file": (name, content)})


def create(daemon, file_id, endpoint=CHAT_PATH, **fields):
    fields = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": "24h", **fields}
    return daemon.http.post("/v1/batches", json=fields)


def submit(daemon, lines, **fields):
    file = upload(daemon, lines if isinstance(lines, bytes) else jsonl(lines)).raise_for_status().json()
    return Handle(daemon, create(daemon, file["id"], **fields).raise_for_status().json()["id"])


class Handle:
    def __init__(self, daemon, batch_id):
        self.daemon = daemon
        self.id = batch_id
        self.path = f"/v1/batches/{batch_id}"

    def get(self):
        return self.daemon.http.get(self.path).raise_for_status().json()

    @property
    def summary(self):
        return self.get()["llamasup"]

    @property
    def done(self):
        counts = self.get()["request_counts"]
        return counts["completed"] + counts["failed"]

    def wait(self, status="completed", seconds=90):
        eventually(lambda: self.summary["ended_at"], seconds)
        batch = self.get()
        assert batch["status"] == status, batch
        return batch

    def wait_for_reason(self, code):
        return eventually(lambda: (summary := self.summary)["code"] == code and summary)

    def cancel(self):
        return self.daemon.http.post(f"{self.path}/cancel")

    def outputs(self):
        return self._file("output_file_id")

    def errors(self):
        return self._file("error_file_id")

    def _file(self, field):
        if not (file_id := self.get()[field]):
            return []
        text = self.daemon.http.get(f"/v1/files/{file_id}/content").raise_for_status().text
        return [json.loads(line) for line in text.splitlines()]


def prompt_in(seen):
    return seen.body["messages"][-1]["content"]


async def echo(request, seen):
    choice = {"index": 0, "message": {"role": "assistant", "content": prompt_in(seen)}, "finish_reason": "stop"}
    answer = {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}
    return web.Response(text=json.dumps(answer, indent=2, ensure_ascii=False), content_type="application/json")


def by_prompt(behaviours, otherwise=echo):
    return lambda request, seen: behaviours.get(prompt_in(seen), otherwise)(request, seen)


def answer_in(record):
    return record["response"]["body"]["choices"][0]["message"]["content"]


def hours_that_are_closed_now():
    """A value for `pause.batch_hours` that opens in two to three hours."""
    return "-".join(f"{(time.localtime().tm_hour + hours) % 24:02}:00" for hours in (3, 4))
