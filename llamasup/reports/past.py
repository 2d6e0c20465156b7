"""Reports from the stored history: the requests and events of a period, and usage totals."""

from collections import defaultdict
from dataclasses import asdict

from llamasup.fleet.fleet import Fleet
from llamasup.history.database import Ended, Group, HistoryDatabase, Search, Sums
from llamasup.history.history import Became, Event, Topic
from llamasup.policy.rights import Rights
from llamasup.protocol.views.explain import EventView
from llamasup.protocol.views.history import By, HistoryView, UsageRow, UsageView
from llamasup.reports.requests import request_view

_SHOWN_KINDS = [kind for kind in Topic if kind is not Topic.WARM]
_ROUTINE_STATES = (Became.LOADING, Became.RUNNING, Became.SESSION)
_BAD_STATES = [
    *(Became.FAILED, Became.OVERFLOWED, Became.DOWN, Became.RESTARTING),
    *(Became.REJECTED, Became.NO_CREDIT, Became.OPEN, Became.REFUSED),
]


async def history_view(fleet: Fleet, search: Search, limit: int) -> HistoryView:
    """Returns the latest requests and events that match `search`, at most `limit` in all.

    A search for one client returns no events, since events belong to no client.
    """
    states = _BAD_STATES if search.only_failed else [state for state in Became if state not in _ROUTINE_STATES]

    def read(database: HistoryDatabase) -> list[Ended | Event]:
        events = database.events(search.since, _SHOWN_KINDS, states, limit + 1) if search.client is None else []
        return [*database.requests(search, limit + 1), *events]

    found = sorted(await fleet.records.ask(read), key=lambda each: each.at)
    shown = found[-limit:]
    return HistoryView(
        host=fleet.settings.host,
        requests=[request_view(fleet, each.trace) for each in shown if isinstance(each, Ended)],
        events=[EventView(**asdict(each)) for each in shown if isinstance(each, Event)],
        has_more=len(found) > limit,
    )


async def usage_view(fleet: Fleet, by: By, since: float, rights: Rights) -> UsageView:
    def read(database: HistoryDatabase) -> dict[tuple[str, bool], Sums]:
        totals: defaultdict[tuple[str, bool], Sums] = defaultdict(Sums)
        for group, sums in database.sums(since):
            if rights.may_see(group.client if group.is_named else None):
                totals[_row_of(group, by)].add(sums)
        return totals

    rows = [
        UsageRow(
            name=name,
            is_key=is_key,
            requests=sums.requests,
            failed=sums.failed,
            input_tokens=sums.input,
            cached_tokens=sums.cached,
            output_tokens=sums.output,
            gpu_seconds=round(sums.gpu_seconds, 3),
            cost=sums.cost,
            last_at=sums.last_at,
        )
        for (name, is_key), sums in sorted((await fleet.records.ask(read)).items())
    ]
    if by is not By.DAY:
        rows.sort(key=lambda row: -row.requests)
    return UsageView(host=fleet.settings.host, by=by, rows=rows)


def _row_of(group: Group, by: By) -> tuple[str, bool]:
    if by is By.CLIENT:
        return group.client, group.is_named
    return group.target if by is By.MODEL else group.day, False
