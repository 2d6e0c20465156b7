"""A model with random weights that loads, computes and takes memory as a real one of its size does."""

import gguf

from llamasup.demo import models

# The layers of Qwen2.5-Coder-14B. With the test models' smaller vocabulary, that is 7.1 GiB at Q4_0.
SHAPE = {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**21,
}
CACHE_BYTES_PER_TOKEN = 192 * 1024
_SCALE = 0.1  # or the sums of so wide a layer would overflow 16 bits


def write_large_model(out):
    """Every layer has the same weights, since making one takes half a minute."""
    config = models.hub_json("config.json") | SHAPE
    writer = models.new_writer(out, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for their_name, values in models.random_tensors(config | {"num_hidden_layers": 1}, seed=0):
        kind = gguf.GGMLQuantizationType.F32 if values.ndim == 1 else gguf.GGMLQuantizationType.Q4_0
        data = values if values.ndim == 1 else gguf.quantize(values * _SCALE, kind)
        name = names.get_name(their_name, (".weight",))
        for layer in range(config["num_hidden_layers"] if name.startswith("blk.") else 1):
            writer.add_tensor(name.replace("blk.0.", f"blk.{layer}."), data, raw_dtype=kind)
    models.finish(writer)
    return out
