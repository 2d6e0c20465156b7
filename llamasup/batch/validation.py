"""Checks an input file before any line of it runs, and names its bad lines, up to `MAX_FLAWS`."""

import codecs
import re
from hashlib import blake2b
from typing import Any

import msgspec

from llamasup.batch.lines import LINE_TOO_LONG, BadLine, Line, Request, parse
from llamasup.batch.objects import Flaw
from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.errors import Refusal
from llamasup.protocol.body import read_json

MAX_REQUESTS = 50_000
MAX_LINES = 4 * MAX_REQUESTS  # including blank lines
MAX_FLAWS = 100
MAX_MODEL = 500

_OPENS_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*(?:\{|$)")
_ABSENT = msgspec.Raw(b"null")


class _Body(msgspec.Struct):
    stream: Any = None
    messages: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT


class Validator:
    """Collects the flaws of an input file, which it is given line by line, and finds the model that the lines name."""

    def __init__(self, endpoint: str, max_depth: int) -> None:
        self.flaws: list[Flaw] = []
        self.total = 0
        self.model = ""
        self.model_line: int | None = None
        self.has_given_up = False
        self._endpoint = endpoint
        self._max_depth = max_depth
        self._line_of_id: dict[bytes, int] = {}  # keyed by a digest of the custom_id, so long ids use no more memory

    def on_line(self, line: Line, raw: bytes) -> None:
        if not line.is_blank:
            self.total += 1
        if self.total > MAX_REQUESTS or line.number > MAX_LINES:
            text = f"A batch has at most {MAX_REQUESTS} requests in {MAX_LINES} lines. Split the file."
            self._give_up(Flaw("too_many_requests", text, line=line.number))
        elif line.number == 1 and (raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in raw):
            self._give_up(Flaw("invalid_encoding", "The file is UTF-16, or not text. Save it as UTF-8.", line=1))
        elif self.total == 1 and _OPENS_ARRAY.match(raw):
            text = "The file is one JSON array. Put each request on a line of its own, as `jq -c '.[]'` does."
            self._give_up(Flaw("invalid_json_line", text, line=line.number))
        elif not line.is_blank:
            try:
                self._check(parse(raw), line.number)
            except BadLine as error:
                self._on_flaw(error.at(line.number))

    def on_end(self) -> None:
        if not self.total and not self.flaws:
            self.flaws.append(Flaw("empty_file", "The file holds no request."))

    def _on_flaw(self, flaw: Flaw) -> None:
        if len(self.flaws) >= MAX_FLAWS:
            text = f"This line is bad too. Checking stops after {MAX_FLAWS} errors; correct those first."
            self._give_up(Flaw("too_many_errors", text, line=flaw.line))
        elif flaw.code == LINE_TOO_LONG:  # the line was truncated, so the start of the next is unknown
            self._give_up(flaw)
        else:
            self.flaws.append(flaw)

    def _give_up(self, flaw: Flaw) -> None:
        """Records a flaw after which no more lines are checked."""
        self.flaws.append(flaw)
        self.has_given_up = True

    def _check(self, request: Request, number: int) -> None:
        first = self._line_of_id.setdefault(blake2b(request.custom_id.encode(), digest_size=12).digest(), number)
        if first != number:
            text = f"custom_id '{request.custom_id[:80]}' is also on line {first}. Give each line its own."
            raise BadLine("duplicate_custom_id", text, "custom_id")
        if request.method.upper() != "POST":
            raise BadLine("invalid_method", f"method is '{request.method[:20]}', and must be POST.", "method")
        if request.url != self._endpoint:
            text = f"url is '{request.url[:80]}', but the batch's endpoint is {self._endpoint}. A batch has one."
            raise BadLine("mismatched_url", text, "url")
        model = self._check_body(bytes(request.body))
        if self.model_line is None:
            self.model = model
            self.model_line = number
        elif model != self.model:
            text = f"model is '{model[:80]}', but '{self.model[:80]}' on line {self.model_line}. Make a batch for each."
            raise BadLine("mismatched_model", text, "body.model")

    def _check_body(self, raw: bytes) -> str:
        """Returns the model that a request's body names, or raises BadLine."""
        try:
            model = read_json(raw, self._max_depth).model.strip()
            body = msgspec.json.decode(raw, type=_Body)
        except (Refusal, msgspec.DecodeError) as error:
            raise BadLine("invalid_request", str(error), "body") from None
        if not 0 < len(model) <= MAX_MODEL:
            text = "body.model must name a model or a pool. /v1/models lists them."
            raise BadLine("invalid_request", text, "body.model")
        if body.stream:
            raise BadLine("invalid_request", "A batch cannot stream. Remove body.stream.", "body.stream")
        field = ENDPOINT_AT[self._endpoint].required_field
        if field and getattr(body, field) == _ABSENT:
            raise BadLine("invalid_request", f"{self._endpoint} needs body.{field}.", f"body.{field}")
        return model
