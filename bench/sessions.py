"""Agents' sessions for a replay: read from a trace, or drawn from the figures that are published about one.

The figures are of 710 public sessions of Claude Code. A model is taken to write 40 tokens a second and to read 500.
"""

import csv
import gzip
import random
from collections import defaultdict
from itertools import pairwise
from math import exp, log1p
from typing import NamedTuple

TURNS = 40
LONGEST_GAP = 300
COLUMNS = (
    "session",
    "agent",
    "kind",
    "input_tokens",
    "shared_with_previous",
    "output_tokens",
    "stop",
    "gap_s",
    "api_s",
)

# Each maps a share of the turns to the value that so many stay within.
GAP_AFTER_A_TOOL_CALL = {0: 0, 0.1: 0, 0.47: 1, 0.65: 3, 0.79: 10, 0.86: 30, 0.9: 61, 0.99: 601, 1: 3600}
GAP_AFTER_AN_ANSWER = {0: 0, 0.1: 0.5, 0.13: 1, 0.16: 3, 0.17: 10, 0.21: 30, 0.27: 60, 0.5: 201, 0.9: 3661, 1: 41100}
ANSWER_TOKENS = {0: 20, 0.1: 105, 0.5: 216, 0.9: 898, 0.99: 3687, 1: 8000}
NEW_PROMPT_TOKENS = {0: 30, 0.1: 184, 0.5: 646, 0.9: 3511, 0.99: 16390, 1: 50000}
SHARE_OF_TOOL_CALLS = 0.95


class Turn(NamedTuple):
    seconds: float
    gap_after: float
    calls_a_tool: bool


class _Row(NamedTuple):
    session: str
    is_of_the_main_agent: bool
    seconds: float
    gap_before: float
    calls_a_tool: bool


def seconds_of(new_prompt_tokens, answer_tokens):
    return min(answer_tokens, 2000) / 40 + min(new_prompt_tokens, 4000) / 500


def read_sessions(path):
    """Returns the first turns of each main agent that has enough. The file is CSV, plain or compressed with gzip.

    It raises a ValueError that names the line, if a column is missing or a value is no number.
    """
    rows_of = defaultdict(list)
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        lines = ([cell.strip() for cell in line] for line in reader if any(map(str.strip, line)))
        header = next(lines, [])
        missing = [name for name in COLUMNS if name not in header]
        if missing:
            raise ValueError(f"its first line lacks the columns {', '.join(missing)}")
        for line in lines:
            try:
                row = _read_row(dict(zip(header, line, strict=False)))
            except (KeyError, ValueError) as error:
                raise ValueError(f"line {reader.line_num} lacks a value, or has a wrong one: {error}") from None
            if row.is_of_the_main_agent:
                rows_of[row.session].append(row)
    return [list(map(_turn_of, rows[:TURNS], rows[1:])) for rows in rows_of.values() if len(rows) > TURNS]


def draw_sessions(count, seed=0):
    dice = random.Random(seed)
    return [[_draw_turn(dice) for _ in range(TURNS)] for _ in range(count)]


def _read_row(values):
    new_tokens = max(int(values["input_tokens"]) - int(values["shared_with_previous"] or 0), 0)
    # The recording proxy made the client send each request twice, and a plain one's gap contains its dropped twin.
    twin_seconds = float(values["api_s"] or 0) if values["kind"] == "n" else 0
    return _Row(
        session=values["session"],
        is_of_the_main_agent=int(values["agent"]) == 0,
        seconds=seconds_of(new_tokens, max(int(values["output_tokens"]), 0)),
        gap_before=min(LONGEST_GAP, max(0, float(values["gap_s"] or 0) - twin_seconds)),
        calls_a_tool=values["stop"] != "end_turn",
    )


def _turn_of(row, following):
    return Turn(row.seconds, following.gap_before, row.calls_a_tool)


def _draw_turn(dice):
    calls_a_tool = dice.random() < SHARE_OF_TOOL_CALLS
    gap = _draw(dice, GAP_AFTER_A_TOOL_CALL if calls_a_tool else GAP_AFTER_AN_ANSWER)
    seconds = seconds_of(_draw(dice, NEW_PROMPT_TOKENS), _draw(dice, ANSWER_TOKENS))
    return Turn(seconds, min(gap, LONGEST_GAP), calls_a_tool)


def _draw(dice, quantiles):
    """Draws a value, interpolating between the quantiles on a logarithmic scale."""
    share = dice.random()
    (start, low), (end, high) = next(pair for pair in pairwise(quantiles.items()) if share <= pair[1][0])
    return exp(log1p(low) + (log1p(high) - log1p(low)) * (share - start) / (end - start)) - 1
