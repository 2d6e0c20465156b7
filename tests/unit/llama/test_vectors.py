"""Which vector instructions a build leaves unused."""

import pytest

from llamasup.llama.vectors import unused_vector_sets


@pytest.mark.parametrize(
    ("features", "unused"),
    [
        ("CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | OPENMP = 1 |", []),
        ("CPU : SSE3 = 1 | AVX = 1 | OPENMP = 1 |", ["AVX2"]),
        ("", []),
    ],
)
def test_only_what_the_cpu_has_and_the_build_lacks_is_unused(features, unused):
    assert unused_vector_sets(f"n_threads = 1 / 2 | {features}", {"avx", "avx2"}) == unused
