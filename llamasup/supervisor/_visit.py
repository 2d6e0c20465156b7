"""Holds what must be known about a request in order to save and restore its conversation."""

from dataclasses import dataclass, field

from llamasup.config.units import BYTES_PER_TOKEN
from llamasup.history.trace import Trace
from llamasup.policy.kept import KeptConversation
from llamasup.policy.reuse import CachedAtStart
from llamasup.policy.starts import Start
from llamasup.protocol.call import Call
from llamasup.protocol.conversation import conversation_of
from llamasup.supervisor.saved_slots import SlotSnapshot


@dataclass(slots=True, eq=False)
class Visit:
    """Holds what is known about one request while it uses one instance."""

    call: Call
    trace: Trace
    name: str | None = None  # the name under which its conversation is saved
    start: Start | None = None  # None if saving is off, or the body is not JSON or too short to be worth saving
    launch: int = 0  # its sequence number on the instance; zero until it may start
    offer: CachedAtStart = field(default_factory=CachedAtStart)
    restored: SlotSnapshot | None = None
    given_up: set[KeptConversation] = field(default_factory=set)  # conversations whose save for it timed out
    likely_slot: int | None = None  # the slot that holds most of its prompt
    slot: int | None = None  # the slot that it must use, if the engine's own choice might harm another conversation
    swap_seconds: float = 0  # how long its restore took, if that was the first restore since the load

    @property
    def former_name(self) -> str | None:
        """Returns the name under which the first release saved the request's conversation, if that is not `name`."""
        conversation = conversation_of(self.call) if self.name else None
        return conversation.former_name if conversation else None

    @property
    def parents_name(self) -> str | None:
        """Returns the name of the conversation that the request may be a fork of."""
        conversation = conversation_of(self.call) if self.name else None
        return conversation.parents_name if conversation else None

    @property
    def guessed_tokens(self) -> int:
        return self.call.body.text_bytes // BYTES_PER_TOKEN


def name_of_conversation(call: Call) -> str | None:
    """Returns the name that a request's cache is saved under, or None if no next turn can follow, as in a batch."""
    if call.is_batch or not call.endpoint.has_turns:
        return None
    conversation = conversation_of(call)
    return conversation.name if conversation else None


def name_of_aside(trace: Trace) -> str:
    return f"aside-{trace.id}"
