"""Small models of the kinds that the usual test models are not, with the tiny one's tokenizer."""

import re
import subprocess

import gguf
import numpy as np

from llamasup.demo.models import add_tokenizer, build_once, finish, hub_json, tokens_of
from tests.rig.parts import CHAT, MODELS, SMALL_MODELS, TINY, VOCABULARY, conda_llama_server

WIDTH = 64
INNER = 128
HEADS = 2
HEAD_SIZE = 32
WINDOW = 128
STATE_SIZE = 32
KEY_HEADS = 1
VALUE_HEADS = 2
KERNEL = 4

_EVERY_LAYER = {
    "attn_norm.weight": (WIDTH,),
    "post_attention_norm.weight": (WIDTH,),
    "ffn_gate.weight": (INNER, WIDTH),
    "ffn_up.weight": (INNER, WIDTH),
    "ffn_down.weight": (WIDTH, INNER),
}
_ATTENTION = {
    "attn_q.weight": (HEADS * HEAD_SIZE, WIDTH),
    "attn_k.weight": (HEAD_SIZE, WIDTH),
    "attn_v.weight": (HEAD_SIZE, WIDTH),
    "attn_output.weight": (WIDTH, HEADS * HEAD_SIZE),
    "attn_q_norm.weight": (HEAD_SIZE,),
    "attn_k_norm.weight": (HEAD_SIZE,),
}


def sliding_model():
    """Gemma 3's architecture, with five layers that see a window of 128 tokens and one that sees all."""
    layer = _EVERY_LAYER | _ATTENTION | {"ffn_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
    numbers = {"attention.sliding_window": WINDOW}
    return build_once(SMALL_MODELS / "sliding.gguf", lambda out: _write(out, "gemma3", numbers, [layer] * 6))


def hybrid_model():
    """Qwen 3.5's architecture, with one recurrent layer and one of attention."""
    values = STATE_SIZE * VALUE_HEADS
    mixed = 2 * STATE_SIZE * KEY_HEADS + values
    recurrent = _EVERY_LAYER | {
        "attn_qkv.weight": (mixed, WIDTH),
        "attn_gate.weight": (values, WIDTH),
        "ssm_conv1d.weight": (mixed, KERNEL),
        "ssm_dt.bias": (VALUE_HEADS,),
        "ssm_a": (VALUE_HEADS,),
        "ssm_beta.weight": (VALUE_HEADS, WIDTH),
        "ssm_alpha.weight": (VALUE_HEADS, WIDTH),
        "ssm_norm.weight": (STATE_SIZE,),
        "ssm_out.weight": (WIDTH, values),
    }
    gated = _EVERY_LAYER | _ATTENTION | {"attn_q.weight": (2 * HEADS * HEAD_SIZE, WIDTH)}
    numbers = {
        "ssm.conv_kernel": KERNEL,
        "ssm.inner_size": values,
        "ssm.state_size": STATE_SIZE,
        "ssm.time_step_rank": VALUE_HEADS,
        "ssm.group_count": KEY_HEADS,
        "full_attention_interval": 2,
        "rope.dimension_count": HEAD_SIZE,
        "rope.dimension_sections": [6, 5, 5, 0],
    }
    return build_once(SMALL_MODELS / "hybrid.gguf", lambda out: _write(out, "qwen35", numbers, [recurrent, gated]))


def repacked_model():
    """The chat model in Q4_0, a type that llama.cpp copies into another layout on a CPU with AVX2 or Arm's NEON."""

    def quantize(out):
        command = [conda_llama_server().with_name("llama-quantize"), "--allow-requantize", CHAT, out, "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)

    return build_once(MODELS / "repacked.gguf", quantize)


def without_a_tensor(out):
    """Writes a copy of the tiny model that has its full length, and that only llama.cpp finds fault with."""
    out.write_bytes(TINY.read_bytes().replace(b"output_norm.weight", b"output_nrom.weight"))
    return out


def projector():
    """Gemma 3's architecture, for the models above. It makes four tokens of a picture."""
    return build_once(MODELS / "projector.gguf", _write_projector)


def _write_projector(out):
    side = 32
    patch = 4
    writer = gguf.GGUFWriter(out, "clip")
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    numbers = {"embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": 1, "projection_dim": WIDTH}
    numbers |= {"attention.head_count": HEADS, "image_size": side, "patch_size": patch}
    for key, value in numbers.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    shapes = {f"v.blk.0.attn_{part}.weight": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    shapes |= {
        "v.blk.0.ln1.weight": (WIDTH,),
        "v.blk.0.ln2.weight": (WIDTH,),
        "v.blk.0.ffn_up.weight": (INNER, WIDTH),
        "v.blk.0.ffn_down.weight": (WIDTH, INNER),
        "v.patch_embd.weight": (WIDTH, 3, patch, patch),
        "v.position_embd.weight": ((side // patch) ** 2, WIDTH),
        "mm.input_projection.weight": (WIDTH, WIDTH),
        "mm.soft_emb_norm.weight": (WIDTH,),
    }
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.2, shape).astype(np.float32))
    finish(writer)


def _write(out, architecture, numbers, layers):
    config = hub_json("config.json") | {"vocab_size": VOCABULARY}
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(len(layers))
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in numbers.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    add_tokenizer(writer, config)
    shapes = {"token_embd.weight": (config["vocab_size"], WIDTH), "output_norm.weight": (WIDTH,)}
    shapes["output.weight"] = shapes["token_embd.weight"]
    shapes |= {f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        # ssm_a is the rate at which the state fades: slow, so that a wrong state shows in the answer.
        constant = -0.01 if name.endswith("ssm_a") else 1
        values = np.full(shape, constant) if len(shape) == 1 else random.normal(0, 0.2, shape)
        if name == "output.weight":
            values[_not_words(config)] = 0  # half a character in an answer would make llama.cpp fail the request
        kind = gguf.GGMLQuantizationType.Q8_0 if shape[0] == config["vocab_size"] else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    finish(writer)


def _not_words(config):
    return [number for number, text in enumerate(tokens_of(config)) if not re.fullmatch("Ġ[a-z]+", text)]
