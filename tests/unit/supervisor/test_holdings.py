"""Saves that run out of time, which no model here is slow enough to cause on a fetch from RAM."""

import asyncio
from math import inf
from unittest.mock import AsyncMock, Mock

import pytest

from llamasup.config.schema import WarmReturn
from llamasup.policy.shelf import SlotLayout
from llamasup.policy.starts import Start
from llamasup.policy.warm import Ledger, Turn
from llamasup.supervisor._holdings import Holdings


@pytest.mark.parametrize("is_last", [False, True])
def test_a_fetch_from_ram_that_is_given_up_beside_a_busy_slot_is_logged_and_not_tried_again(is_last):
    saver = Mock(run=AsyncMock(side_effect=TimeoutError), saved={})
    slot_files = Mock(layout=SlotLayout(True, inf, True), batch_tokens=2048, saver=Mock(return_value=saver))
    archive = Mock(ledger=Ledger(), settings=WarmReturn(), make_room=AsyncMock())
    holdings = Holdings(Mock(is_frozen=False), slot_files, archive, Mock(), Mock(), lambda: Mock(stall_timeout=120))
    holdings.running.add(Mock())
    kept = holdings.shelf.on_turn(Turn("a", 20_000, 100, "/v1/chat/completions", b"{}"), Start(), 1, 0)
    assert kept.is_worth_saving(archive.ledger, may_be_lost=True)

    with pytest.raises(TimeoutError):
        asyncio.run(holdings.save([kept], is_urgent=False, may_compute=True, is_last=is_last))
    assert not kept.is_worth_saving(archive.ledger, may_be_lost=True)
    assert "from RAM was given up" in archive.record.call_args.args[1]
