"""A target: one model of one server."""

from typing import NamedTuple


class Target(NamedTuple):
    """It is written `server/model`. The model's name may hold slashes of its own."""

    server: str
    model: str

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Returns the target that this text spells. Its model is empty if the text has no slash."""
        server, _, model = text.partition("/")
        return cls(server, model)

    def __str__(self) -> str:
        return f"{self.server}/{self.model}"
