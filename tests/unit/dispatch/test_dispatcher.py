"""What the history says of a request that ends in an exception."""

import asyncio
import errno

import pytest

from llamasup.backends.base import Discard, Exchange
from llamasup.config.endpoints import CHAT
from llamasup.config.loader import Settings
from llamasup.config.schema import Config, Priority
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import Route
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Trace
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call


class RaisingPicker:
    def __init__(self, error):
        self._error = error

    async def pick(self, route, call, trace, ruled_out):
        raise self._error


@pytest.mark.parametrize(
    ("error", "outcome", "trouble"),
    [
        (OSError(errno.EMFILE, "Too many open files"), "internal_error", "Too many open files"),
        (KeyError("words of the prompt"), "internal_error", "llamasup failed (KeyError)"),
        (ConnectionResetError(), "cancelled", None),
        (asyncio.CancelledError(), "cancelled", None),
    ],
    ids=repr,
)
def test_only_a_client_that_leaves_counts_as_having_cancelled(tmp_path, error, outcome, trouble):
    async def main():
        fleet = Fleet(Settings(Config(state_dir=str(tmp_path)), None, "here"))
        exchange = Exchange(Call(CHAT, Body(b"{}")), Trace(), Discard())
        with pytest.raises(type(error)):
            await Dispatcher(fleet).serve(exchange, Route([], Priority.INTERACTIVE, 0), RaisingPicker(error))
        await fleet.stop()
        return fleet.history.finished

    (trace,) = asyncio.run(main())
    assert (trace.outcome, trace.trouble) == (outcome, trouble)
