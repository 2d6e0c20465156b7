"""What the saving and restoring of conversations knows of one request."""

from dataclasses import dataclass, field

from llamasup.history.trace import Trace
from llamasup.policy.reuse import Offer
from llamasup.policy.starts import Start
from llamasup.protocol.body import BYTES_PER_TOKEN
from llamasup.protocol.call import Call
from llamasup.protocol.conversation import conversation_of
from llamasup.supervisor.saved_slots import Snapshot


@dataclass(slots=True, eq=False)
class Visit:
    """Follows one request on one instance."""

    call: Call
    trace: Trace
    name: str | None = None  # of the file that would help it
    start: Start | None = None  # unless it is too short to matter
    launch: int = 0  # once it may start
    offer: Offer = field(default_factory=Offer)
    restored: Snapshot | None = None
    likely_slot: int | None = None  # that holds most of its prompt
    slot: int | None = None  # that it must take, where the engine's own choice might harm another conversation
    swap_seconds: float = 0  # that its restore took, if that was the first since the load

    @property
    def guessed_tokens(self) -> int:
        return self.call.body.text_bytes // BYTES_PER_TOKEN


def name_of_conversation(call: Call) -> str | None:
    """Returns the name that a request's cache is saved under. A batch line has none, since it has no next turn."""
    if call.is_batch or not call.endpoint.has_turns:
        return None
    conversation = conversation_of(call)
    return conversation.name if conversation else None


def name_of_aside(trace: Trace) -> str:
    return f"aside-{trace.id}"
