"""Measures the prefix (the *start*) that two prompts share, and decides when to save it in a file of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from llamasup.policy.warm import REWIND_TOKENS

FIRST_MARK_BYTES = 64
MARKS = 13  # each mark is a checksum of a prefix twice as long as the one before, up to 256 KiB


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns the length of the common prefix of two token sequences."""
    differences = (place for place, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


class Start(msgspec.Struct, frozen=True):
    """Holds a checksum of a request's tools, and checksums of increasingly long prefixes of its text."""

    tools: int = 0
    tools_bytes: int = 0
    marks: tuple[int, ...] = ()

    def shared_bytes(self, other: "Start") -> int:
        """Returns a lower bound on the bytes of the prefix that the two prompts share.

        It is zero if their tools differ, since chat templates put the tools near the start.
        """
        if self.tools != other.tools:
            return 0
        text_bytes = 0
        for number, (ours, theirs) in enumerate(zip(self.marks, other.marks, strict=False)):
            if ours == theirs:
                text_bytes = FIRST_MARK_BYTES * 2**number
        return self.tools_bytes + text_bytes


class StartPlan(NamedTuple):
    """Says which file to restore for a new conversation, and how much of its prompt to save as a shared start."""

    file: int | None = None  # the index of the file to restore
    own_file_tokens: int = 0  # this many tokens of the prompt are then computed and saved in a new file


def plan_start(
    prompt: Sequence[int], files: Sequence[Sequence[int]], least_tokens: int, *, has_checkpoints: bool
) -> StartPlan:
    """Plans how a new conversation reuses a saved start, for a cache that cannot rewind to an arbitrary token.

    `files` has the tokens of each file that may share a start with `prompt`. A file whose tokens are all a prefix of
    `prompt` needs no rewind, so the longest such file is preferred. A file that shares only its beginning with `prompt`
    is restored only if `has_checkpoints`, which says that a restored file can be rewound to a checkpoint.

    Some file may share more tokens with `prompt` than the preferred file has. If it shares at least `least_tokens`
    more, the shared start is saved in a file of its own. This costs no extra computing, since the prompt needs those
    tokens anyway.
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
