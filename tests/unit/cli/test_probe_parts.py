"""The prompts file, the percentiles and the agreement, which need no daemon."""

import pytest

from llamasup.cli.probes.agreement import Outlook, propose
from llamasup.cli.probes.figures import percentiles
from llamasup.cli.probes.prompts import MAX_PROMPTS, read_prompts
from llamasup.errors import ConfigError

PROMPTS = ["Où est le café?", '"Quoted", with a comma', "# not a comment"]
TEXT = "\n".join(PROMPTS)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("cp1252"),
        TEXT.replace("\n", " \n\n\t\n").encode("utf-16"),
    ],
)
def test_prompts_read_the_same_however_they_were_saved(tmp_path, saved):
    (path := tmp_path / "prompts.txt").write_bytes(saved)
    assert read_prompts(path) == PROMPTS


def test_json_lines_can_hold_line_breaks(tmp_path):
    (path := tmp_path / "prompts").write_text('{"prompt": "one\\ntwo"}\n\n{"id": 2, "prompt": "three"}\n')
    assert read_prompts(path) == ["one\ntwo", "three"]


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        ("\n \n", None, "no prompt"),
        ('{"prompt": "fine"}\n{"question": "?"}', 2, "one object a line"),
        ('[\n  {"prompt": "in a list"}\n]', 1, "one object a line"),
        ("why?\n" * (MAX_PROMPTS + 1), MAX_PROMPTS + 1, "at most"),
        ("short\n" + "x" * 300_000, 2, "shorten"),
    ],
    ids=["empty", "wrong field", "array", "too many", "too long"],
)
def test_a_bad_prompts_file_names_its_line(tmp_path, text, line, hint):
    (path := tmp_path / "prompts").write_text(text)
    with pytest.raises(ConfigError, match=hint) as error:
        read_prompts(path)
    assert error.value.problems[0].line == line


def test_percentiles_are_values_that_were_seen():
    assert percentiles([None, *range(100, 0, -1)]) == {"min": 1, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    assert percentiles([1, 9]) == {"min": 1, "p50": 1, "p90": 9, "p99": 9, "max": 9}
    assert percentiles([None]) is None


def test_two_loads_on_one_server_need_a_yes_for_the_second():
    outlooks = [Outlook(target, effects=frozenset({"load"})) for target in ("gpu/a", "gpu/b", "cpu/c")]
    agreement = propose(outlooks, named=(), may_load=True)
    assert list(agreement.terms) == ["gpu/a", "cpu/c"]
    assert "evict gpu/a" in agreement.left_out["gpu/b"]
