"""Describes the conversations that an instance holds, and the slots that hold them. slot_plans.py has the rules."""

from dataclasses import dataclass
from typing import NamedTuple

from llamasup.policy.starts import Start
from llamasup.policy.warm import Ledger, Turn

UNSAVED_SHARE_IF_LOST = 0.01
UNSAVED_SHARE_IF_SURE = 0.25


class Slot(NamedTuple):
    """Holds what an engine reports about one slot.

    Depending on the build, `tokens` or `answer_tokens` may be missing once a request has ended.
    """

    last_task: int  # the id of its last task; ids grow with each request, and are -1 before the first
    number: int
    is_busy: bool
    tokens: int | None = None  # all the tokens that the slot holds
    answer_tokens: int | None = None  # the tokens that its last request generated

    @property
    def is_empty(self) -> bool:
        return self.last_task < 0 or self.tokens == 0

    @property
    def holds_no_answer(self) -> bool:
        """Tells whether the slot is known to hold nothing beyond its prompt. An answer's last token is never cached."""
        return self.answer_tokens is not None and self.answer_tokens <= 1

    def could_hold(self, turn: Turn) -> bool:
        if self.tokens is not None:
            return turn.could_fill(self.tokens)
        return turn.answer_tokens is not None and self.answer_tokens == turn.answer_tokens


@dataclass(eq=False)
class KeptConversation:
    """Describes one conversation, as its last turn left it."""

    turn: Turn
    start: Start
    launch: int  # the sequence number of `turn` among the instance's requests
    saved_tokens: int = 0  # how many of its tokens are in its saved file
    is_in_a_slot: bool = True
    slot: Slot | None = None  # None until it has been seen in a slot
    likely_slot: int | None = None  # breaks the tie when several slots hold the same number of tokens
    is_lost: bool = False  # its slot was emptied, so it never reached RAM
    is_running: bool = False  # its next turn has started
    has_siblings: bool = False  # others share its start
    # How many tokens of untracked requests the instance had seen when this turn ended.
    untracked_tokens_before: int = 0
    # How many requests had started when this turn was broken off. It is None for a turn that was not broken off, and
    # becomes None once the slots have been read.
    launches_at_cut: int | None = None

    @property
    def tokens(self) -> int:
        return self.turn.prompt_tokens + (self.turn.answer_tokens or 0)

    @property
    def is_cut(self) -> bool:
        """Tells whether the last turn was broken off, and no reading of the slots has looked for its slot since."""
        return self.launches_at_cut is not None and not self.slot

    def is_worth_saving(self, ledger: Ledger, *, may_be_lost: bool) -> bool:
        unsaved_tokens = self.tokens - self.saved_tokens
        share = UNSAVED_SHARE_IF_LOST if may_be_lost else UNSAVED_SHARE_IF_SURE
        return unsaved_tokens > share * self.tokens and ledger.is_saving_cheaper(self.tokens, unsaved_tokens)
