"""Two more trained models, converted from their publishers' checkpoints, and whisper.cpp to run one of them."""

import json
import re
import struct
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from llamasup.config.locations import download_cache
from llamasup.demo.models import build_once
from llamasup.llama.install import install_once
from tests.rig.parts import MODELS

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
# A LibriVox volunteer reads Jane Austen. Debian's pocketsphinx-testdata has the file.
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0930.wav")
SPOKEN = "he might even have been made"

# From the checkpoint's names to whisper.cpp's, applied in this order.
_WHISPER_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
}
_WHISPER_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins"),
)


def embedding_model():
    return build_once(MODELS / "minilm.gguf", _write_embedder)


def whisper_model():
    return build_once(MODELS / "whisper-tiny.bin", _write_whisper)


def whisper_server():
    prefix = download_cache() / "whisper.cpp"
    install_once("whisper.cpp 1.8.*", prefix)
    return prefix / "bin/whisper-server"


def _json(repo, name):
    return json.loads(Path(hf_hub_download(repo, name)).read_text(encoding="utf-8"))


def _tensors(repo):
    raw = Path(hf_hub_download(repo, "model.safetensors")).read_bytes()
    (size,) = struct.unpack("<Q", raw[:8])
    data = memoryview(raw)[8 + size :]
    for name, entry in json.loads(raw[8 : 8 + size]).items():
        if entry.get("dtype") == "F32":
            yield name, np.frombuffer(data[slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])


def _write_embedder(out):
    config = _json(EMBEDDER, "config.json")
    vocabulary = _json(EMBEDDER, "tokenizer.json")["model"]["vocab"]
    pieces = sorted(vocabulary, key=vocabulary.get)
    writer = gguf.GGUFWriter(out, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    writer.add_token_list([_with_word_start(piece) for piece in pieces])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if _is_special(piece) else gguf.TokenType.NORMAL for piece in pieces]
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in _tensors(EMBEDDER):
        if not name.startswith("pooler."):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_special(piece):
    return len(piece) > 2 and piece.startswith("[")


def _with_word_start(piece):
    """WordPiece marks the pieces that go on with a word, and llama.cpp those that start one."""
    if _is_special(piece):
        return piece
    return piece.removeprefix("##") if piece.startswith("##") else f"\u2581{piece}"


def _write_whisper(out):
    """The file has the sizes, the mel filters, the vocabulary, and then each tensor behind its shape and name."""
    config = _json(WHISPER, "config.json")
    filters = np.array(_json(WHISPER, "preprocessor_config.json")["mel_filters"], "<f4")
    vocabulary = _json(WHISPER, "vocab.json")
    byte_of = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    with out.open("wb") as file:
        file.write(b"lmgg" + _numbers(*(config[name] for name in _WHISPER_SIZES), 1))
        file.write(_numbers(*filters.shape) + filters.tobytes() + _numbers(len(vocabulary)))
        for piece in sorted(vocabulary, key=vocabulary.get):
            file.write(_numbers(len(piece)) + bytes(byte_of[letter] for letter in piece))
        for name, values in _tensors(WHISPER):
            for pattern, replacement in _WHISPER_NAMES.items():
                name = re.sub(pattern, replacement, name)
            is_half = values.ndim > 1 and "positional" not in name
            shape = (*values.shape, 1) if re.fullmatch(r"encoder\.conv\d\.bias", name) else values.shape
            file.write(_numbers(len(shape), len(name), is_half, *reversed(shape)) + name.encode())
            file.write(values.astype("<f2" if is_half else "<f4").tobytes())


def _numbers(*values):
    return struct.pack(f"<{len(values)}i", *values)
