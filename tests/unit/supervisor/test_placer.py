"""A turn that ends while a file is being checked. No file here is large enough for a real turn to hit that moment."""

import asyncio
from math import inf
from unittest.mock import AsyncMock, Mock

from llamasup.config.schema import WarmReturn
from llamasup.config.target import Target
from llamasup.engine.slots import SavedSlot
from llamasup.policy.kept import Slot
from llamasup.policy.shelf import SlotLayout
from llamasup.policy.starts import Start
from llamasup.policy.warm import CacheKind, Turn
from llamasup.supervisor._archive import Archive
from llamasup.supervisor._holdings import Holdings
from llamasup.supervisor._placer import Placer
from llamasup.supervisor.saved_slots import Store
from llamasup.system.tasks import Tasks

START = Start(tools=1, tools_bytes=60_000)
EMPTY = Slot(-1, 1, is_busy=False)


def fake_saver(new_file, *_):
    """Returns a saver whose files hold the number of their tokens, as text."""
    saver = Mock(saved={}, written_bytes=0, computed_tokens=0, writing_seconds=0)

    async def run(turns, *_, **__):
        for turn in turns:
            path = new_file(0)
            saver.saved[turn.conversation] = SavedSlot(
                path, turn.prompt_tokens, path.write_text(str(turn.prompt_tokens))
            )

    saver.run = run
    return saver


def make_holdings(folder):
    slot_files = AsyncMock(layout=SlotLayout(True, inf, True), batch_tokens=2048, may_sleep=False, saver=fake_saver)
    slot_files.must_rewind = Mock(return_value=False)
    slot_files.restores_only_when_idle = Mock(return_value=False)
    model = Mock(cache_kind=CacheKind.FULL, is_for_search=False, why_not_saved=lambda: None)
    archive = Archive(Target("gpu", "a"), model, Store(folder, WarmReturn()), Mock(), Tasks())
    holdings = Holdings(Mock(is_frozen=False), slot_files, archive, Tasks(), Mock(), lambda: Mock(stall_timeout=120))
    holdings.restorer.identity = "weights"
    return holdings


def test_a_newcomer_gets_the_file_that_has_replaced_the_one_chosen_for_it(tmp_path):
    restored = []

    async def scene():
        holdings = make_holdings(tmp_path)
        shelf = holdings.shelf

        async def end_the_siblings_turn(*_):
            shelf.on_turn(Turn("sibling", 30_000, 1, "", b"{}"), START, launch, 20_000)
            holdings.slot_files.read.return_value = [Slot(8, 0, is_busy=False, tokens=30_000), EMPTY]
            holdings.is_view_fresh = False

        kept = shelf.on_turn(Turn("sibling", 20_000, 1, "", b"{}"), START, shelf.on_launch("sibling", START), 0)
        await holdings.save([kept], is_urgent=False, may_compute=True)
        launch = shelf.on_launch("sibling", START)
        holdings.slot_files.read.return_value = [Slot(8, 0, is_busy=True, tokens=25_000), EMPTY]
        holdings.slot_files.inspect = end_the_siblings_turn
        holdings.slot_files.restore.side_effect = lambda _, path: restored.append(path.read_text())
        visit = Mock(former_name=None, parents_name=None, guessed_tokens=20_000, given_up=set(), restored=None)
        visit.trace = Mock(queued=0, swapping=0)
        visit.name = "newcomer"
        await Placer(holdings).prepare(visit, START, may_compute=True)

    asyncio.run(scene())
    assert restored == ["30000"]
