"""Builds small real GGUF models from SmolLM2-135M-Instruct (Hugging Face, Apache 2.0)."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing
from huggingface_hub import hf_hub_download

from llamasup.protocol.json import Json
from llamasup.system.files import alone_with, draft_of

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
Array = np.typing.NDArray[Any]
Tensors = Iterator[tuple[str, Array]]


def hub_json(name: str) -> Any:
    return json.loads(Path(hf_hub_download(REPO, name)).read_text(encoding="utf-8"))


def trained_tensors() -> Tensors:
    """Yields the tensors of the bfloat16 checkpoint as float32. A bfloat16 is the upper 16 bits of a float32."""
    raw = np.memmap(hf_hub_download(REPO, "model.safetensors"), mode="r")
    (size,) = struct.unpack("<Q", raw[:8].tobytes())
    index = json.loads(raw[8 : 8 + size].tobytes())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        start, end = (8 + size + offset for offset in entry["data_offsets"])
        halves = np.frombuffer(raw[start:end].tobytes(), dtype="<u2")
        yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def random_tensors(config: Json, seed: int) -> Tensors:
    rng = np.random.default_rng(seed)
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{part}": shape for part, shape in layer.items()}
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else rng.normal(0, 0.1, shape)
        # The embeddings are also the output layer. Zeroing the non-ASCII tokens keeps the model from generating half of
        # a UTF-8 character, for which llama.cpp would fail the answer.
        if name == "model.embed_tokens":
            values[tokens_beyond_ascii(config)] = 0
        yield f"{name}.weight", values.astype(np.float32)


def tokens_of(config: Json) -> list[str]:
    """Returns the first `vocab_size` tokens, in the order of their ids. The commonest come first."""
    ids = hub_json("tokenizer.json")["model"]["vocab"]
    return sorted(ids, key=ids.get)[: config["vocab_size"]]


def tokens_beyond_ascii(config: Json) -> list[int]:
    """Returns the ids of the tokens that hold DEL, or a byte outside ASCII.

    The vocabulary writes the ASCII bytes 0 to 32 as U+0100 to U+0120, so those characters count as ASCII here.
    """
    return [number for number, text in enumerate(tokens_of(config)) if re.search("[^!-~\u0100-\u0120]", text)]


def interleave_rope_halves(weights: Array, heads: int) -> Array:
    """Reorders each head's rotary weights from two separate halves into the interleaved pairs that GGUF expects."""
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weights.shape)


def add_tokenizer(writer: gguf.GGUFWriter, config: Json) -> None:
    tokenizer = hub_json("tokenizer.json")
    tokens = tokens_of(config)
    known = set(tokens)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([merge for merge in merges if merge.replace(" ", "") in known])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(hub_json("tokenizer_config.json")["chat_template"])


def new_writer(out: Path, config: Json) -> gguf.GGUFWriter:
    """Returns a GGUF writer with the metadata and the tokenizer for `config`. The caller adds the tensors."""
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name(out.name.lstrip(".").partition(".")[0])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, config)
    return writer


def write(out: Path, config: Json, tensors: Tensors) -> None:
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    writer = new_writer(out, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in tensors:
        if "q_proj" in name or "k_proj" in name:
            values = interleave_rope_halves(values, heads if "q_proj" in name else kv_heads)
        kind = gguf.GGMLQuantizationType.F32 if values.ndim == 1 else gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(str(names.get_name(name, (".weight",))), gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def chat_model(folder: Path) -> Path:
    """Returns the path of the trained Q8_0 model, and builds it if needed. It takes 145 MB, and answers sensibly."""
    return build_once(folder / "chat.gguf", lambda out: write(out, hub_json("config.json"), trained_tensors()))


def tiny_model(folder: Path, *, seed: int = 0, **changes: int) -> Path:
    """Returns the path of a model of two random layers, and builds it if needed. It loads at once.

    `changes` replace fields of the model's configuration, such as `vocab_size`. Each seed and each set of changes
    needs a folder of its own, since a model that is already in `folder` is reused.
    """

    def build(out: Path) -> None:
        config = hub_json("config.json") | TINY_SHAPE | changes
        write(out, config, random_tensors(config, seed))

    return build_once(folder / "tiny.gguf", build)


def build_once(path: Path, build: Callable[[Path], None]) -> Path:
    """Builds the file unless it exists, and returns its path.

    A second process waits for the first. If it replaced the file, a daemon would take that for new weights.
    """
    if path.exists():
        return path
    with alone_with(path):
        if not path.exists():
            with draft_of(path) as draft:
                build(draft)
    return path
