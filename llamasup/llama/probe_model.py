"""Makes a model of a few kilobytes, for probing the behaviour that llama.cpp shows only when it is given a model."""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path

CONTEXT_TOKENS = 256

_WIDTH = 32
_ALIGNMENT = 32
_GGUF_VERSION = 3
# These three are GGUF's types of values.
_UINT32 = 4
_FLOAT32 = 6
_STRING = 8
_FLOAT32_TENSOR = 0
_VALUES: dict[str, str | int | float] = {
    "general.architecture": "llama",
    "llama.context_length": CONTEXT_TOKENS,
    "llama.embedding_length": _WIDTH,
    "llama.feed_forward_length": _WIDTH,
    "llama.block_count": 1,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.vocab_size": _WIDTH,
    "tokenizer.ggml.model": "none",
}
_VECTORS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
_MATRICES = (
    *("token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.attn_output"),
    *("blk.0.ffn_gate", "blk.0.ffn_up", "blk.0.ffn_down"),
)


@contextmanager
def probe_model() -> Iterator[Path]:
    """Yields the path of a one-layer model whose weights are all zero, and deletes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="llamasup-") as folder:
        path = Path(folder, "probe.gguf")
        path.write_bytes(_contents())
        yield path


def _contents() -> bytes:
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_VECTORS, (_WIDTH,))
    shapes |= dict.fromkeys(_MATRICES, (_WIDTH, _WIDTH))
    head = struct.pack("<4sIQQ", b"GGUF", _GGUF_VERSION, len(shapes), len(_VALUES))
    for key, value in _VALUES.items():
        head += _string(key) + _typed(value)
    offset = 0
    for name, shape in shapes.items():
        head += _string(f"{name}.weight")
        head += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, _FLOAT32_TENSOR, offset)
        offset += 4 * prod(shape)
    padding = -len(head) % _ALIGNMENT
    return head + bytes(padding + offset)


def _typed(value: str | int | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, int):
        return struct.pack("<II", _UINT32, value)
    return struct.pack("<If", _FLOAT32, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()
