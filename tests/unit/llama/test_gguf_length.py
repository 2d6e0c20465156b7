"""Files that end too soon, as an interrupted copy leaves them."""

import os

import gguf
import numpy as np
import pytest

from llamasup.llama.gguf_length import why_incomplete, why_not_gguf

KINDS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
ELEMENTS = 256 * 32  # so that a tensor of any type needs no padding


def write_model(path, kind_name, alignment=32):
    """Writes a file whose last tensor has this type, and returns the size of that tensor."""
    kind = gguf.GGMLQuantizationType[kind_name]
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    last = np.zeros((1, ELEMENTS // block_elements * block_bytes), np.uint8)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    writer.add_token_list(["a", "few", "words"])
    writer.add_token_scores([1.0, 2.0, 3.0])
    writer.add_tensor("first", np.zeros((4, 64), np.float32))
    writer.add_tensor("last", last, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return last.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_one_missing_byte_is_noticed(tmp_path, kind):
    path = tmp_path / "m.gguf"
    write_model(path, kind, alignment=64)
    assert why_incomplete(path) is None
    size = path.stat().st_size
    os.truncate(path, size - 1)
    assert why_incomplete(path) == f"it has {size - 1:,} bytes, and its tensors need at least {size:,}"


def test_a_last_tensor_of_an_unknown_type_need_only_begin(tmp_path):
    path = tmp_path / "m.gguf"
    last_bytes = write_model(path, "IQ1_S")
    last_offset = path.stat().st_size - last_bytes
    os.truncate(path, last_offset + 1)
    assert why_incomplete(path) is None
    for size in reversed(range(last_offset + 1)):
        os.truncate(path, size)
        assert why_incomplete(path), size


def test_what_is_no_gguf_file_is_not_called_incomplete(tmp_path):
    for name, data in {"empty.jinja": b"", "zeros.gguf": bytes(100), "other.gguf": b"GGUF, it says"}.items():
        (tmp_path / name).write_bytes(data)
        assert why_incomplete(tmp_path / name) is None
    os.mkfifo(tmp_path / "pipe.gguf")
    assert why_incomplete(tmp_path / "pipe.gguf") is None
    assert why_not_gguf(tmp_path / "pipe.gguf") is None
