"""Lays out the daemon's status for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec import UNSET
from msgspec.structs import replace
from rich.console import Group, RenderableType

from llamasup.cli.batch_view import counts, outlook
from llamasup.cli.lend import describe_loan
from llamasup.cli.output import plain, table, with_time_left
from llamasup.cli.pause import describe_pause
from llamasup.config.target import Target
from llamasup.config.units import show_duration, show_size
from llamasup.policy.reason import Why
from llamasup.protocol.views.requests import RunningView
from llamasup.protocol.views.status import (
    ActionView,
    BatchView,
    HostView,
    MemoryView,
    ModelState,
    ModelView,
    OwnedServerView,
    QueueView,
    ServerState,
    ServerView,
    StatusView,
    UrlServerView,
)

SHOWN_ACTIONS = 3
SHOWN_RUNNING = 4
SHOWN_QUEUES = 5
SHOWN_BATCHES = 5
SHOWN_TROUBLED_MODELS = 4
IDLE_NAMES_CHARACTERS = 100  # for each server

# The top of the screen gives these reasons in full, so the tables shorten them.
_SESSION_CODES = (Why.INTERACTIVE_REQUEST, Why.INTERACTIVE_SESSION)
_SHORT_SESSION_REASON = "an interactive session"

_RESIDENT = (ModelState.LOADING, ModelState.LOADED, ModelState.UNLOADING)

Row = tuple[object, ...]


def status_screen(status: StatusView) -> RenderableType:
    title = f"llamasup {status.version} on {status.host}: {status.running} running, {status.waiting} waiting"
    parts = [plain(title, "bold"), *_notices(status)]
    for section in _sections(status):
        parts += ["", section]
    return Group(*parts)


def _notices(status: StatusView) -> Iterator[RenderableType]:
    """Yields the warnings. They go above the tables, since --watch cuts off what does not fit."""
    yield plain(describe_pause(status.pause), "yellow" if status.pause.paused else "")
    if status.refused_reload:
        yield plain(f"The last reload was refused. {status.refused_reload[0]}", "red")
    for action in status.actions[:SHOWN_ACTIONS]:
        yield plain(_describe_action(action), "red" if action.error else "yellow")
    if status.loan and status.loan.lent:
        yield plain(describe_loan(status.loan), "yellow")
    warnings = [server.build_warning for server in status.servers if isinstance(server, OwnedServerView)]
    for warning in dict.fromkeys(filter(None, warnings)):
        yield plain(warning, "yellow")
    for target, reason in status.breakers.items():
        yield plain(f"{target}: {reason}.", "red")
    for pool, to in status.diverts.items():
        yield plain(f"{pool} is diverted to {to}.", "yellow")
    if status.maintenance:
        yield plain(f"Out for maintenance: {', '.join(status.maintenance)}.", "yellow")


def _describe_action(action: ActionView) -> str:
    subject = f"The {action.action} of {action.target} ({action.id})"
    if action.error:
        return f"{subject} failed: {action.error}"
    return _joined(f"{subject} has taken {show_duration(action.seconds)} so far", action.reason)


def _sections(status: StatusView) -> Iterator[RenderableType]:
    if status.hosts:
        yield _table(("HOST", "STATE", ""), map(_host_row, status.hosts))
    if status.servers:
        yield _table(("SERVER", "STATE", ""), map(_server_row, status.servers))
    yield from _models(status.servers)
    if status.requests:
        hidden = status.running - min(len(status.requests), SHOWN_RUNNING)
        note = f"And {hidden} more." if hidden > 0 else ""
        yield _table(
            ("RUNNING", "CLIENT", "TARGET", "SINCE", ""), map(_running_row, status.requests[:SHOWN_RUNNING]), note
        )
    if status.queues:
        queues = status.queues[:SHOWN_QUEUES]
        hidden = status.waiting - sum(queue.count for queue in queues)
        note = f"And {hidden} more." if hidden else ""
        yield _table(("WAITING FOR", "COUNT", "SINCE", "WHY"), map(_queue_row, queues), note)
    batches = [batch for batch in status.batches if batch.ended_at is None]
    if batches:
        hidden = len(batches) - SHOWN_BATCHES
        note = f"And {hidden} more; see `llamasup batch list`." if hidden > 0 else ""
        yield _table(("BATCH", "DONE", ""), map(_batch_row, batches[:SHOWN_BATCHES]), note)


def _table(headings: Sequence[str], rows: Iterable[Row], note: str = "") -> RenderableType:
    """Returns a table with the note below it. The names in its first column stay whole on a narrow screen."""
    grid = table(headings, rows)
    grid.columns[0].no_wrap = True
    return Group(grid, plain(note, "dim")) if note else grid


def _models(servers: list[ServerView]) -> Iterator[RenderableType]:
    idle = " ".join(filter(None, map(_not_loaded, servers)))
    note = f"Not loaded. {idle}" if idle else ""
    shown = [(server, model) for server in servers for model in _worth_a_row(server)]
    troubled = [(server, model) for server, model in shown if model.state not in _RESIDENT]
    if len(troubled) > SHOWN_TROUBLED_MODELS:
        note = f"{len(troubled) - SHOWN_TROUBLED_MODELS} more have a problem; see `llamasup check`. {note}"
    resident = [(server, model) for server, model in shown if model.state in _RESIDENT]
    rows = [_model_row(server, model) for server, model in (*resident, *troubled[:SHOWN_TROUBLED_MODELS])]
    if rows:
        yield _table(("MODEL", "STATE", "BUSY", "CONTEXT", "MEMORY", ""), rows, note)
    elif note:
        yield plain(note, "dim")


def _host_row(host: HostView) -> Row:
    difference = "its config differs from ours" if host.config_differs else None
    return host.name, host.state, _joined(host.reason, difference) or host.url


def _server_row(server: ServerView) -> Row:
    notes = _url_server_notes(server) if isinstance(server, UrlServerView) else _owned_server_notes(server)
    return server.name, server.state, notes


def _url_server_notes(server: UrlServerView) -> str:
    calls = f"{server.in_flight} calls"
    if server.keys:
        good_keys = [key for key in server.keys if not key.rejected]
        calls += f", {len(good_keys)} of {len(server.keys)} keys good"
    return f"{server.url}; {server.reason or calls}"


def _owned_server_notes(server: OwnedServerView) -> str:
    where = f"{server.host} {server.device}"
    if server.port:
        where += f" :{server.port}"
    return _joined(
        where,
        f"standby for {server.standby_for}" if server.standby_for else None,
        server.reason,
        _memory(server.memory) if server.memory else None,
        f"llama.cpp {server.build}" if server.build else None,
    )


def _memory(memory: MemoryView) -> str:
    text = f"{memory.device}: models {show_size(memory.models_bytes)}"
    if memory.total_bytes:
        text += f" of {show_size(memory.total_bytes)}"
    if memory.others_bytes:
        text += f", other programs {show_size(memory.others_bytes)}"
    if memory.suspended:
        text += " (suspended)"
    return text


def _worth_a_row(server: ServerView) -> list[ModelView]:
    """Returns the models that are in memory, or have a problem that is not just their server's."""
    hidden_states = [ModelState.UNLOADED]
    if server.state == ServerState.DOWN:
        hidden_states.append(ModelState.DOWN)
    return [model for model in server.models if model.state not in hidden_states or model.last_failure]


def _not_loaded(server: ServerView) -> str:
    names = [model.name for model in server.models if model.state == ModelState.UNLOADED and not model.last_failure]
    lengths = accumulate(len(name) + 2 for name in names)
    shown = names[: max(1, sum(length <= IDLE_NAMES_CHARACTERS for length in lengths))]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"{server.name}: {', '.join(shown)}{more}." if names else ""


def _model_row(server: ServerView, model: ModelView) -> Row:
    notes = [] if model.notes is UNSET else model.notes
    notes = ["stays loaded", *notes] if model.kept is True and model.state == ModelState.LOADED else notes
    if model.draining:
        notes = [*notes, f"draining: {model.draining}"]
    if model.successor:
        notes = [*notes, f"{model.successor} is next"]
    own_reason = None if server.reason else model.reason or model.last_failure
    return (
        Target(server.name, model.name),
        "frozen" if model.frozen is True else model.state,
        "" if model.running is UNSET else f"{model.running}/{model.slots}",
        model.context_length,
        "" if model.memory_bytes is UNSET else show_size(model.memory_bytes),
        "; ".join(notes) or own_reason,
    )


def _running_row(request: RunningView) -> Row:
    read = f"{request.prompt_read:,} read" if request.prompt_read else None
    written = f"{request.tokens:,} written" if request.tokens else None
    return (
        request.id,
        request.caller,
        request.target or request.model[:40],
        show_duration(request.seconds),
        _joined("held" if request.held else None, read, written),
    )


def _queue_row(queue: QueueView) -> Row:
    oldest = queue.oldest
    why = _SHORT_SESSION_REASON if oldest.code in _SESSION_CODES else oldest.reason
    return (
        oldest.model[:40],
        queue.count,
        show_duration(oldest.seconds),
        f"{with_time_left(why, oldest.expected_wait)} ({oldest.id})",
    )


def _batch_row(batch: BatchView) -> Row:
    if batch.code in _SESSION_CODES:
        batch = replace(batch, reason=_SHORT_SESSION_REASON)
    return batch.id, counts(batch), _joined(batch.model, outlook(batch))


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
