"""The routes that take a model. Only these ever reach a llama.cpp child or a `url` server."""

_OTHER_SPELLINGS = {
    "/v1/chat/completions": ("/chat/completions",),
    "/v1/chat/completions/input_tokens": ("/chat/completions/input_tokens",),
    "/v1/chat/completions/control": (),
    "/v1/completions": (),
    "/v1/responses": ("/responses",),
    "/v1/responses/input_tokens": ("/responses/input_tokens",),
    "/v1/messages": (),
    "/v1/messages/count_tokens": (),
    "/v1/embeddings": (),
    "/v1/rerank": ("/rerank", "/reranking", "/v1/reranking"),
    "/v1/audio/transcriptions": ("/audio/transcriptions",),
    "/v1/audio/speech": ("/audio/speech",),
    "/v1/systemone": (),
    "/tts": (),
    "/completion": ("/completions",),
    "/embedding": ("/embeddings",),
    "/infill": (),
    "/tokenize": (),
    "/detokenize": (),
    "/apply-template": (),
}
CANONICAL_PATHS = {spelling: path for path, others in _OTHER_SPELLINGS.items() for spelling in (path, *others)}

CONTROL_PATH = "/v1/chat/completions/control"  # steers an answer that is running
SPEECH_PATHS = frozenset({"/v1/audio/speech", "/tts"})
FORM_PATHS = SPEECH_PATHS | {"/v1/audio/transcriptions"}  # which take a multipart form as well as JSON

# These need the model's vocabulary, but none of its slots.
SLOTLESS_PATHS = frozenset(
    {"/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens", CONTROL_PATH}
    | {"/v1/chat/completions/input_tokens", "/v1/responses/input_tokens"}
)
