"""Files as version 1 wrote them. Every later release must open these whole, so they are never edited."""

from math import inf

import pytest

from llamasup.errors import LlamasupError
from llamasup.fleet.overrides import Overrides, read_overrides
from llamasup.llama.scoped_cache import ScopedCache
from llamasup.supervisor.measurements import Measurements


def test_overrides_1(tmp_path):
    text = '{"version": 1, "paused_until": "resume", "diverts": {"a": "b"}, "maintenance": ["gpu/a"]}'
    (tmp_path / "overrides.json").write_text(text)
    assert read_overrides(tmp_path) == Overrides(inf, {"a": "b"}, frozenset({"gpu/a"}))


def test_measurements_1(tmp_path):
    (tmp_path / "measurements.json").write_text('{"version": 1, "models": {"f0": {"target": "gpu/a", "bytes": 7}}}')
    assert Measurements(tmp_path).bytes_of("f0") == 7


def test_scoped_cache_manifest_1(tmp_path):
    for name in ("ours.gguf", "theirs.gguf"):
        (tmp_path / name).symlink_to("/hub/a.gguf")
    (tmp_path / ".llamasup-links.json").write_text('{"version": 1, "made": {"ours.gguf": "/hub/a.gguf"}}')
    ScopedCache(tmp_path).update({})
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["theirs.gguf"]


def test_a_newer_file_is_refused_and_a_damaged_one_is_kept(tmp_path):
    (tmp_path / "overrides.json").write_text('{"version": 2}')
    with pytest.raises(LlamasupError, match="newer llamasup"):
        read_overrides(tmp_path)
    (tmp_path / "overrides.json").write_text('{"vers')
    assert read_overrides(tmp_path) == Overrides()
    assert (tmp_path / "overrides.damaged").read_text() == '{"vers'


def test_a_newer_manifest_is_refused_and_its_links_stay(tmp_path):
    (tmp_path / "ours.gguf").symlink_to("/hub/a.gguf")
    (tmp_path / ".llamasup-links.json").write_text(text := '{"version": 2, "made": {"ours.gguf": "/hub/a.gguf"}}')
    with pytest.raises(LlamasupError, match="newer llamasup"):
        ScopedCache(tmp_path).update({})
    assert (tmp_path / "ours.gguf").is_symlink()
    assert (tmp_path / ".llamasup-links.json").read_text() == text
