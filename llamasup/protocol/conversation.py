"""Tells conversations apart, for keeping each on one target and for saving its prompt cache."""

from dataclasses import dataclass

from llamasup.protocol.body import JSON
from llamasup.protocol.call import Call
from llamasup.protocol.opening import digest_of


@dataclass(frozen=True, slots=True)
class Conversation:
    """Identifies a conversation by its session, if the client names one, and by its first messages.

    Both are needed: an agent's sub-agents share its session, and two sessions may open with the same words.
    """

    session: str | None
    opening: str  # a hash of the messages up to and including the first user message, or of a plain prompt's start
    has_an_answer: bool  # whether this is a later turn
    former_opening: str | None = None  # what the first release had as `opening`, if that differs
    sub_agent: str | None = None  # set for an agent that the session has started, if the client names it
    system_prompt: str | None = None  # a hash of a system prompt outside the messages; only set without a session

    @property
    def name(self) -> str:
        """Returns a hash that names the conversation. It is the same for every turn and across restarts.

        It contains no text that the client wrote.
        """
        return _name_of(self._name_without_a_sub_agent, self.sub_agent)

    @property
    def parents_name(self) -> str | None:
        """Returns the name of the conversation that this one may be a fork of, or None if it cannot be a fork.

        A fork is a sub-agent that begins with a copy of its parent's history.
        """
        return self._name_without_a_sub_agent if self.sub_agent and self.has_an_answer else None

    @property
    def former_name(self) -> str | None:
        """Returns the name under which the first release saved the conversation, or None if that is `name`."""
        name = self.former_opening or self.opening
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

    @property
    def _name_without_a_sub_agent(self) -> str:
        return _name_of(self.opening, self.session or self.system_prompt)


def _name_of(name: str, qualifier: str | None) -> str:
    return digest_of(f"{name} {qualifier}".encode(errors="replace")) if qualifier else name


def conversation_of(call: Call) -> Conversation | None:
    """Returns the conversation that a request belongs to, or None if it belongs to none.

    A request belongs to a conversation if it names a session, or if it is a JSON request to an endpoint that has turns,
    such as chat.
    """
    session = call.session or call.body.cache_key
    if not call.endpoint.has_turns or call.body.content_type != JSON:
        return Conversation(session, "", has_an_answer=False) if session else None
    opening = call.body.opening
    return Conversation(
        session,
        opening.digest,
        opening.has_an_answer,
        former_opening=opening.former_digest,
        sub_agent=None if call.sub_agent == session else call.sub_agent,
        # A session is the better sign, since a system prompt may change between turns.
        system_prompt=None if session else call.body.system_prompt_digest,
    )
