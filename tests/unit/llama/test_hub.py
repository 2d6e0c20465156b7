"""Which of a repository's files a reference chooses."""

from pathlib import Path

import pytest

from llamasup.llama.hub import Snapshot, parse_reference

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


@pytest.mark.parametrize(
    ("tag", "newer", "older", "winner"),
    [
        ("", "m-IQ1_S.gguf", "m-Q4_K_M.gguf", "older"),
        ("", "m-Q6_K.gguf", "m-Q5_K_M.gguf", "older"),
        ("", "m-Q4_K_M-00001-of-00002.gguf", "m-Q8_0.gguf", "older"),
        ("", "m-Q4_K_M.gguf", "m-Q4_K_M.gguf", "newer"),
        ("", "renamed-Q6_K.gguf", "m-Q6_K.gguf", "newer"),
        ("Q8_0", "m-Q8_0-v2.gguf", "m-Q8_0-v1.gguf", "newer"),
    ],
)
def test_a_newer_snapshot_wins_only_with_the_quant_that_is_preferred(tag, newer, older, winner):
    files = {"newer": newer, "older": older}
    snapshots = [Snapshot(Path(), Path(folder), frozenset([name])) for folder, name in files.items()]
    snapshot, shards = parse_reference(f"org/m:{tag}").choose_cached(snapshots)
    assert (snapshot.folder.name, shards) == (winner, [files[winner]])
