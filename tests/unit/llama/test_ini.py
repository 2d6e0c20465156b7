"""The reader of INI text."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from llamasup.llama.ini import parse_ini


@given(st.text(st.sampled_from("[]=;#\\\"' \n\tac*-é"), max_size=60))
def test_any_text_gives_entries_or_problems_on_real_lines(text):
    file = parse_ini(Path("x.ini"), text)
    assert all(1 <= problem.line <= text.count("\n") + 1 for problem in file.problems)
