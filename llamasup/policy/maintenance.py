"""Describes the state of a server or a target after its maintenance has been ended.

It may still be partly or wholly out, since a server and each of its targets are put into maintenance separately.
"""

from collections.abc import Collection

from llamasup.config.target import Target


def state_after_undo(name: str, still_out: Collection[str]) -> str:
    """Returns the state of the server or target `name` in words, such as "back in", to follow "`name` is".

    `still_out` names the servers and targets that are still out for maintenance.
    """
    server = Target.parse(name).server
    if server in still_out:
        return f"still out, since all of {server} is out"
    own_targets = sorted(each for each in still_out if Target.parse(each).server == name)
    if own_targets:
        return f"in, except for what is out by its own name: {', '.join(own_targets)}"
    return "back in"
