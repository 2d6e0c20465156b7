"""Lists the endpoints that take a model. No other request body is forwarded to a model's process or a `url` server.

The table is in the config package because the settings `default_for` and `redirect` name endpoints.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class DialectName(Enum):
    """Names the way in which an endpoint streams and reports errors. protocol/dialects.py has each of them."""

    OPENAI = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    NATIVE = auto()
    TRANSCRIPTION = auto()
    SPEECH = auto()
    IMAGES = auto()


class ModelKind(StrEnum):
    """Says what a model is for."""

    CHAT = "chat"
    EMBEDDINGS = "embeddings"
    RERANK = "rerank"
    TRANSCRIPTION = "transcription"
    SPEECH = "speech"
    IMAGES = "images"


@dataclass(frozen=True, eq=False)
class Endpoint:
    """Describes one endpoint that takes a model, and how its requests must be handled."""

    path: str
    other_paths: tuple[str, ...] = ()
    dialect: DialectName = DialectName.OPENAI
    kind: ModelKind = ModelKind.CHAT
    needs_slot: bool = True  # False where, as in counting tokens, the model must be loaded but no slot is used
    generates: bool = True  # if it takes a slot, its answer needs room in the KV cache beside the prompt
    has_turns: bool = False  # a later request may continue this one's prompt
    steers_an_answer: bool = False  # it acts on a request that is running, and so must not queue behind it
    takes_forms: bool = False  # it takes a multipart form as well as JSON
    answers_with_sound: bool = False  # it answers with audio, into which no keep-alive can be inserted
    prompt_lists: tuple[str, ...] = ()  # the fields that may hold several prompts, each of which takes a slot
    counted_at: str | None = None  # the path of the endpoint that counts this one's prompt tokens
    reads_a_prompt: bool = False  # it only counts or renders the prompt of a chat or a completion
    may_be_batched: bool = False
    required_field: str | None = None  # a batch line that lacks this field is refused before the batch starts

    @property
    def takes_pool_fields(self) -> bool:
        """Tells whether a pool's `set` and `defaults` apply to requests for this endpoint.

        They apply to the chat and completion endpoints. They also apply to the endpoints that only count the tokens of
        such a request's prompt, or only render that prompt.
        """
        return self.has_turns or self.reads_a_prompt


CHAT = Endpoint(
    "/v1/chat/completions",
    ("/chat/completions",),
    has_turns=True,
    counted_at="/v1/chat/completions/input_tokens",
    may_be_batched=True,
    required_field="messages",
)
COMPLETIONS = Endpoint(
    "/v1/completions", has_turns=True, prompt_lists=("prompt",), may_be_batched=True, required_field="prompt"
)
MESSAGES = Endpoint(
    "/v1/messages", dialect=DialectName.MESSAGES, has_turns=True, counted_at="/v1/messages/count_tokens"
)
RESPONSES = Endpoint(
    "/v1/responses",
    ("/responses",),
    DialectName.RESPONSES,
    has_turns=True,
    counted_at="/v1/responses/input_tokens",
    may_be_batched=True,
)
EMBEDDINGS = Endpoint(
    "/v1/embeddings",
    kind=ModelKind.EMBEDDINGS,
    generates=False,
    prompt_lists=("input", "content"),
    may_be_batched=True,
    required_field="input",
)
RERANK = Endpoint(
    "/v1/rerank",
    ("/rerank", "/reranking", "/v1/reranking"),
    kind=ModelKind.RERANK,
    generates=False,
    prompt_lists=("documents", "texts"),
)
TRANSCRIPTIONS = Endpoint(
    "/v1/audio/transcriptions",
    ("/audio/transcriptions",),
    DialectName.TRANSCRIPTION,
    ModelKind.TRANSCRIPTION,
    takes_forms=True,
)
SPEECH = Endpoint(
    "/v1/audio/speech",
    ("/audio/speech",),
    DialectName.SPEECH,
    ModelKind.SPEECH,
    takes_forms=True,
    answers_with_sound=True,
)
IMAGES = Endpoint("/v1/images/generations", (), DialectName.IMAGES, ModelKind.IMAGES)

ENDPOINTS = (
    CHAT,
    Endpoint(
        "/v1/chat/completions/input_tokens", ("/chat/completions/input_tokens",), needs_slot=False, reads_a_prompt=True
    ),
    Endpoint("/v1/chat/completions/control", needs_slot=False, steers_an_answer=True),
    COMPLETIONS,
    RESPONSES,
    Endpoint("/v1/responses/input_tokens", ("/responses/input_tokens",), needs_slot=False, reads_a_prompt=True),
    MESSAGES,
    Endpoint("/v1/messages/count_tokens", dialect=DialectName.MESSAGES, needs_slot=False, reads_a_prompt=True),
    EMBEDDINGS,
    RERANK,
    TRANSCRIPTIONS,
    Endpoint("/v1/audio/translations", (), DialectName.TRANSCRIPTION, ModelKind.TRANSCRIPTION, takes_forms=True),
    SPEECH,
    IMAGES,
    Endpoint("/v1/images/edits", (), DialectName.IMAGES, ModelKind.IMAGES, takes_forms=True),
    Endpoint("/v1/images/variations", (), DialectName.IMAGES, ModelKind.IMAGES, takes_forms=True),
    Endpoint("/v1/systemone", generates=False),
    Endpoint("/tts", kind=ModelKind.SPEECH, takes_forms=True, answers_with_sound=True),
    Endpoint("/completion", ("/completions",), DialectName.NATIVE, has_turns=True, prompt_lists=("prompt",)),
    Endpoint(
        "/embedding", ("/embeddings",), kind=ModelKind.EMBEDDINGS, generates=False, prompt_lists=("input", "content")
    ),
    Endpoint("/infill", dialect=DialectName.NATIVE, has_turns=True),
    Endpoint("/tokenize", needs_slot=False),
    Endpoint("/detokenize", needs_slot=False),
    Endpoint("/apply-template", needs_slot=False, reads_a_prompt=True),
)

# Maps every path, including each endpoint's `other_paths`, to its endpoint.
ENDPOINT_AT = {path: endpoint for endpoint in ENDPOINTS for path in (endpoint.path, *endpoint.other_paths)}
# The endpoint on which a model of each kind is probed.
ENDPOINT_FOR = {endpoint.kind: endpoint for endpoint in (CHAT, EMBEDDINGS, RERANK, TRANSCRIPTIONS, SPEECH, IMAGES)}
