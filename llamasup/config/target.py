"""Defines a target, which is one model of one server."""

from typing import NamedTuple


class Target(NamedTuple):
    """Names one model of one server. It is written `server/model`, and the model's name may hold slashes too."""

    server: str
    model: str

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Returns the target that this text spells. Its model is empty if the text has no slash."""
        server, _, model = text.partition("/")
        return cls(server, model)

    def __str__(self) -> str:
        return f"{self.server}/{self.model}"
