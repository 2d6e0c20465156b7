"""The routes that take a model. Only these ever reach a llama.cpp child or a `url` server."""

_OTHER_SPELLINGS = {
    "/v1/chat/completions": ("/chat/completions",),
    "/v1/completions": (),
    "/v1/responses": ("/responses",),
    "/v1/messages": (),
    "/v1/messages/count_tokens": (),
    "/v1/embeddings": (),
    "/v1/rerank": ("/rerank", "/reranking", "/v1/reranking"),
    "/v1/audio/transcriptions": ("/audio/transcriptions",),
    "/completion": ("/completions",),
    "/embedding": ("/embeddings",),
    "/infill": (),
    "/tokenize": (),
    "/detokenize": (),
    "/apply-template": (),
}
CANONICAL_PATHS = {spelling: path for path, others in _OTHER_SPELLINGS.items() for spelling in (path, *others)}

# These need the model's vocabulary, but none of its slots.
SLOTLESS_PATHS = frozenset({"/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens"})
