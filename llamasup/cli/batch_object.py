"""Defines the parts of OpenAI's batch object that the batch commands read."""

from msgspec import Struct, field
from msgspec.structs import replace

from llamasup.batch.objects import Flaw
from llamasup.cli.client import Client
from llamasup.protocol.json import Json
from llamasup.protocol.views.status import BatchView


class BatchUsage(Struct):
    input_tokens: int
    output_tokens: int


class BatchErrors(Struct):
    data: list[Flaw]


class BatchObject(Struct, kw_only=True):
    id: str
    endpoint: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    expires_at: int
    usage: BatchUsage
    errors: BatchErrors | None
    summary: BatchView = field(name="llamasup")
    raw: Json = {}  # the whole object as the daemon sent it, for --json

    @property
    def has_ended(self) -> bool:
        return self.summary.ended_at is not None


def read_batch(client: Client, raw: Json) -> BatchObject:
    return replace(client.convert(raw, BatchObject), raw=raw)
