"""Tells conversations apart, for keeping each on one target and for saving its prompt cache."""

from dataclasses import dataclass

from llamasup.protocol.body import JSON
from llamasup.protocol.call import Call
from llamasup.protocol.opening import digest_of


@dataclass(frozen=True, slots=True)
class Conversation:
    """A conversation is known by its session, if the client names one, and by how it opens.

    It takes both, since an agent's sub-agents share its session, and two sessions may open with the same words.
    """

    session: str | None
    opening: str  # a hash of the messages up to the user's first, or of the start of a plain prompt
    has_an_answer: bool  # whether this is a later turn

    @property
    def name(self) -> str:
        """Stays the same from turn to turn and across restarts, and holds nothing that the client wrote."""
        if not self.session:
            return self.opening
        return digest_of(f"{self.opening} {self.session}".encode(errors="replace"))

    @property
    def group(self) -> str:
        """Names the conversations that should stay on one target. Those of a session begin with the same prompt."""
        return digest_of(self.session.encode(errors="replace")) if self.session else self.opening

    @property
    def may_be_cached(self) -> bool:
        """Tells whether some target may have served its group before. Equal first turns are not one conversation."""
        return bool(self.session) or self.has_an_answer


def conversation_of(call: Call) -> Conversation | None:
    """Returns the conversation that a request belongs to. It has none if it has neither turns nor a session."""
    session = call.session or call.body.cache_key
    if not call.endpoint.has_turns or call.body.content_type != JSON:
        return Conversation(session, "", has_an_answer=False) if session else None
    opening = call.body.opening
    return Conversation(session, opening.digest, opening.has_an_answer)
