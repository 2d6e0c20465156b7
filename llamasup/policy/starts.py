"""Tells how much of their start two prompts have in common, and when that start should get a file of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from llamasup.policy.warm import REWIND_TOKENS

FIRST_MARK_BYTES = 64
MARKS = 13  # each at twice the length of the last, so up to 256 KiB


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns how many tokens both begin with."""
    differences = (place for place, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


class Start(msgspec.Struct, frozen=True):
    """Holds checksums of a request's tools, and of ever longer beginnings of its text."""

    tools: int = 0
    tools_bytes: int = 0
    marks: tuple[int, ...] = ()

    def shared_bytes(self, other: "Start") -> int:
        """Returns how many bytes both begin with, at least. Templates put the tools near the start."""
        if self.tools != other.tools:
            return 0
        text_bytes = 0
        for number, (ours, theirs) in enumerate(zip(self.marks, other.marks, strict=False)):
            if ours == theirs:
                text_bytes = FIRST_MARK_BYTES * 2**number
        return self.tools_bytes + text_bytes


class StartPlan(NamedTuple):
    """Says how a new conversation gets its start."""

    file: int | None = None  # the place of the one to restore
    own_file_tokens: int = 0  # so much of the prompt is then computed and saved by itself


def plan_start(
    prompt: Sequence[int], files: Sequence[Sequence[int]], least_tokens: int, *, has_checkpoints: bool
) -> StartPlan:
    """Decides for a cache that cannot go back to any token, given the tokens of the files that may share its start.

    Such a cache gains for certain only by a file that the prompt extends. So a start that the prompt shares with a
    longer file gets one of its own, which costs no computing: this prompt needs those tokens anyway.
    """
    common = [common_length(prompt[:-1], tokens) for tokens in files]
    extended = [place for place, tokens in enumerate(files) if common[place] == len(tokens) > 0]
    longest = max(extended, key=common.__getitem__, default=None)
    nearest = max(range(len(files)), key=common.__getitem__, default=None)
    if nearest is None:
        return StartPlan()
    # The last shared tokens may match only by chance. Without checkpoints the cache cannot go back over them, so they
    # are left out.
    tokens = common[nearest] if has_checkpoints else common[nearest] - REWIND_TOKENS
    covered_tokens = 0 if longest is None else common[longest]
    if tokens - covered_tokens >= least_tokens:
        return StartPlan(nearest if has_checkpoints else longest, tokens)
    return StartPlan(nearest if has_checkpoints and longest is None else longest)
