"""Reading the traces that `bench/run replay` takes."""

import pytest

from bench.sessions import COLUMNS, TURNS, Turn, read_sessions

HEADER = ",".join(COLUMNS)
ROW = "1,0,n,1500,1000,80,tool_use,9,4"
CLEAN = "\n".join([HEADER, *[ROW] * (TURNS + 1)]) + "\n"


def read(tmp_path, text):
    path = tmp_path / "trace.csv"
    path.write_bytes(text.encode())
    return read_sessions(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.replace(",", " , "),
    ],
    ids=["clean", "BOM", "CRLF", "blank lines", "spaces"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [[Turn(seconds=3, gap_after=5, calls_a_tool=True)] * TURNS]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN.replace("gap_s", "gap"), "lacks the columns gap_s"),
        (f"{HEADER}\n\n1,0,n\n", "line 3 lacks a value"),
        (CLEAN.replace("1,0,n", "1,main,n"), "line 2 .* 'main'"),
    ],
    ids=["a column", "a short row", "no number"],
)
def test_a_mistake_in_a_trace_is_named(tmp_path, text, said):
    with pytest.raises(ValueError, match=said):
        read(tmp_path, text)
