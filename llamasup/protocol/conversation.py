"""Tells conversations apart, for keeping each on one target and for saving its prompt cache."""

from dataclasses import dataclass

from llamasup.protocol.body import JSON
from llamasup.protocol.call import Call
from llamasup.protocol.opening import digest_of, digest_with_the_system_prompt


@dataclass(frozen=True, slots=True)
class Conversation:
    """Identifies a conversation by its session, if the client names one, and by its first messages.

    Both are needed: an agent's sub-agents share its session, and two sessions may open with the same words.
    """

    session: str | None
    opening: str  # a hash of the messages up to and including the first user message, or of a plain prompt's start
    has_an_answer: bool  # whether this is a later turn
    former_opening: str | None = None  # what earlier releases had as `opening`
    former_session: str | None = None  # what they had as `session`; they did not forward a session header to a peer
    sub_agent: str | None = None  # set for an agent that the session has started, if the client names it

    @property
    def name(self) -> str:
        """Returns a hash that names the conversation. It is the same for every turn and across restarts.

        It contains no text that the client wrote.
        """
        return _name_of(_name_of(self.opening, self.session), self.sub_agent)

    @property
    def former_name(self) -> str | None:
        """Returns the name under which an earlier release may have saved the conversation, or None if it is `name`."""
        name = _name_of(self.former_opening or self.opening, self.former_session)
        return None if name == self.name else name

    @property
    def group(self) -> str:
        """Returns a key that is shared by the conversations that should stay on one target.

        All conversations of a session form one group, since they tend to begin with the same prompt. Without a session,
        the group is the conversations with the same opening.
        """
        return digest_of(self.session.encode(errors="replace")) if self.session else self.opening

    @property
    def may_be_cached(self) -> bool:
        """Tells whether some target may have served this conversation's group before.

        It is False only for a first turn without a session. Such a request begins a new conversation, even if an
        earlier one opened with the same words.
        """
        return bool(self.session) or self.has_an_answer


def _name_of(opening: str, session: str | None) -> str:
    return digest_of(f"{opening} {session}".encode(errors="replace")) if session else opening


def conversation_of(call: Call) -> Conversation | None:
    """Returns the conversation that a request belongs to, or None if it belongs to none.

    A request belongs to a conversation if it names a session, or if it is a JSON request to an endpoint that has turns,
    such as chat.
    """
    session = call.session or call.body.cache_key
    former_session = call.body.cache_key if call.forwarded_to else session
    if not call.endpoint.has_turns or call.body.content_type != JSON:
        return Conversation(session, "", has_an_answer=False, former_session=session) if session else None
    opening = call.body.opening
    # Within a session, the system prompt is left out, since some clients change its first line at every turn.
    digest = opening.digest if session else digest_with_the_system_prompt(call.body.fields, opening)
    return Conversation(
        session,
        digest,
        opening.has_an_answer,
        former_opening=opening.former_digest or opening.digest,
        former_session=former_session,
        sub_agent=None if call.sub_agent == session else call.sub_agent,
    )
