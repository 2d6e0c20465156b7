"""Which of a repository's files a reference chooses."""

import pytest

from llamasup.llama.hub import parse_reference

SHARDS = [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{n}-of-00002.gguf" for n in (1, 2)]


NAMES = [*SHARDS, "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_XL", SHARDS),
        ("ud-q4_k_xl", SHARDS),
        ("F16", ["m-F16.gguf"]),
        ("BF16", ["m-BF16.gguf"]),
        ("", ["m-Q4_K_M.gguf"]),
        ("Q4_K", []),
        ("Q4_XS", []),
    ],
)
def test_a_tag_is_a_whole_word(tag, chosen):
    assert parse_reference(f"org/m:{tag}").choose(NAMES) == chosen
