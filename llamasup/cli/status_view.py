"""Lays out the daemon's status for a terminal."""

from collections.abc import Iterator

from msgspec import UNSET
from msgspec.structs import replace
from rich.console import Console, Group

from llamasup.cli.batch_view import counts, outlook
from llamasup.cli.lend import describe_loan
from llamasup.cli.one_screen import Row, Screen, ScreenSection
from llamasup.cli.output import with_time_left
from llamasup.cli.pause import describe_pause
from llamasup.config.target import Target
from llamasup.config.units import show_count, show_duration, show_number, show_size
from llamasup.policy.hosts import Health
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
    PeerServerView,
    QueueView,
    ServerState,
    ServerView,
    StatusView,
    UrlServerView,
)

_POINTER = "`llamasup status --all` shows everything."

# The top of the screen gives these reasons in full, so the tables shorten them.
_SESSION_CODES = (Why.INTERACTIVE_REQUEST, Why.INTERACTIVE_SESSION)
_SHORT_SESSION_REASON = "an interactive session"

_RESIDENT = (ModelState.LOADING, ModelState.LOADED, ModelState.UNLOADING)


def status_screen(status: StatusView, console: Console, height: int | None) -> Group:
    """Lays out the status in at most `height` lines of the console's width, or in full if `height` is None."""
    problems = ScreenSection([Row([text], "red") for text in _problems(status)], "problem")
    notices = ScreenSection([Row([text], "yellow") for text in _notices(status)], "notice")
    residents = ScreenSection(
        [_model_row(server, model) for server in status.servers for model in server.models if model.state in _RESIDENT],
        "loaded model",
        headings=("MODEL", "STATE", "BUSY", "CONTEXT", "MEMORY", ""),
    )
    idle = ScreenSection([_idle_row(server) for server in status.servers if _idle_models(server)], "unloaded model")
    queues = ScreenSection(
        [_queue_row(queue) for queue in status.queues],
        "waiting request",
        headings=("WAITING FOR", "COUNT", "SINCE", "WHY"),
        total=status.waiting,
    )
    running = ScreenSection(
        [_running_row(request) for request in status.requests],
        "running request",
        headings=("RUNNING", "CLIENT", "SINCE", "TARGET"),
        total=status.running,
    )
    batches = ScreenSection(
        [_batch_row(batch) for batch in status.batches if batch.ended_at is None],
        "batch",
        "batches",
        headings=("BATCH", "DONE", ""),
    )
    servers = ScreenSection(
        [_server_row(server) for server in status.servers], "server", headings=("SERVER", "STATE", "")
    )
    hosts = ScreenSection([_host_row(host) for host in status.hosts], "host", headings=("HOST", "STATE", ""))

    load = f"{show_number(status.running)} running, {show_number(status.waiting)} waiting"
    title = f"llamasup {status.version} on {status.host}: {load}"
    sections = (problems, notices, residents, queues, running, batches, servers, hosts, idle)
    screen = Screen(console, title, sections, _POINTER)
    if height is None:
        return Group(*screen.whole())
    # The first claims are for a few rows each, so that a long list of problems cannot crowd out the loaded models, or
    # the other way round.
    claims = [
        *((problems, 2), (residents, 3), (notices, 2), (problems, 4), (residents, None), (queues, 2), (problems, 6)),
        *((notices, None), (running, 1), (batches, 1), (servers, None), (hosts, None)),
        *((queues, 5), (running, 4), (batches, 5), (idle, None)),
        *((section, None) for section in sections),
    ]
    return Group(*screen.within(height, claims))


def _problems(status: StatusView) -> Iterator[str]:
    """Yields a message for each problem, starting with those that affect the most of the fleet.

    A server on a host that is down gets no message of its own, and neither does a model whose server has a problem.
    """
    for error in status.refused_reload:
        yield f"The last reload was refused. {error}"
    down_hosts = {host.name: host for host in status.hosts if host.state == Health.DOWN}
    for name, host in down_hosts.items():
        yield _about(name, host.reason or "down")
    for server in status.servers:
        is_on_a_down_host = isinstance(server, OwnedServerView) and server.host in down_hosts
        if server.state == ServerState.DOWN and not is_on_a_down_host:
            yield f"{server.name} is down: {server.reason}"
    for target, reason in status.breakers.items():
        yield f"{target}: {reason}"
    yield from (_describe_action(action) for action in status.actions if action.error)
    for server in status.servers:
        for model in server.models:
            if _has_own_problem(server, model):
                yield _about(str(Target(server.name, model.name)), _own_problem(model))


def _has_own_problem(server: ServerView, model: ModelView) -> bool:
    """Tells whether a model has failed or cannot serve, and not because of its server's state.

    It is False for a resident model. It is also False for a model in maintenance, since an admin has asked for that.
    """
    is_about_the_server = server.reason and server.state != ServerState.LENT
    if is_about_the_server or model.in_maintenance or model.state in _RESIDENT:
        return False
    return model.state != ModelState.UNLOADED or bool(model.last_failure)


def _own_problem(model: ModelView) -> str:
    """Returns what is wrong with a model. An unloaded model's `reason` is left out, since it is about a loan."""
    reason = None if model.state == ModelState.UNLOADED else model.reason
    return reason or model.last_failure or model.state


def _about(name: str, reason: str) -> str:
    return reason if name in reason else f"{name}: {reason}"


def _notices(status: StatusView) -> Iterator[str]:
    if status.loan and status.loan.lent:
        yield describe_loan(status.loan)
    if status.pause.paused:
        yield describe_pause(status.pause)
    yield from (_describe_action(action) for action in status.actions if not action.error)
    for target in status.winding_down:
        yield f"{target} stays in memory until its answers have ended: a reload removed or replaced its server."
    for pool, to in status.diverts.items():
        yield f"{pool} is diverted to {to}."
    for pool, to in status.suspended_diverts.items():
        yield f"The divert of {pool} to {to} is not in force, until the config allows it again."
    if status.maintenance:
        yield f"Out for maintenance: {', '.join(status.maintenance)}."
    for server in status.servers:
        names = sorted(str(Target(server.name, model.name)) for model in server.models if model.in_maintenance)
        if names and isinstance(server, PeerServerView):
            yield f"Out for maintenance on {server.host}: {', '.join(names)}."
    for host in status.hosts:
        if host.config_differs:
            yield f"{host.name}: its config differs from ours."
    warnings = [server.build_warning for server in status.servers if isinstance(server, OwnedServerView)]
    yield from dict.fromkeys(filter(None, warnings))


def _describe_action(action: ActionView) -> str:
    subject = f"The {action.action} of {action.target} ({action.id})"
    if action.error:
        return f"{subject} failed: {action.error}"
    return _joined(f"{subject} has taken {show_duration(action.seconds)} so far", action.reason)


def _host_row(host: HostView) -> Row:
    reason = None if host.state == Health.DOWN else host.reason
    return Row((host.name, host.state, reason or host.url))


def _server_row(server: ServerView) -> Row:
    notes = _url_server_notes(server) if isinstance(server, UrlServerView) else _owned_server_notes(server)
    reason = None if server.state in (ServerState.DOWN, ServerState.LENT) else server.reason
    return Row((server.name, server.state, _joined(reason, notes)))


def _url_server_notes(server: UrlServerView) -> str:
    calls = show_count(server.in_flight, "call")
    if server.keys:
        good_keys = [key for key in server.keys if not (key.rejected or key.no_credit)]
        calls += f", {len(good_keys)} of {len(server.keys)} keys good"
    return f"{server.url}; {calls}"


def _owned_server_notes(server: OwnedServerView) -> str:
    where = f"{server.host} {server.device}"
    if server.port:
        where += f" :{server.port}"
    return _joined(
        where,
        f"standby for {server.standby_for}" if server.standby_for else None,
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


def _idle_models(server: ServerView) -> list[ModelView]:
    return [model for model in server.models if model.state not in _RESIDENT and not _has_own_problem(server, model)]


def _idle_row(server: ServerView) -> Row:
    names = [model.name for model in _idle_models(server)]
    return Row([f"Not loaded on {server.name} ({show_number(len(names))}): {', '.join(names)}"], "dim", len(names))


def _model_row(server: ServerView, model: ModelView) -> Row:
    notes = _joined(
        "stays loaded" if model.kept is True and model.state == ModelState.LOADED else None,
        *(model.notes or ()),
        f"draining: {model.draining}" if model.draining else None,
        f"{model.successor} is next" if model.successor else None,
    )
    own_reason = None if server.reason else model.reason or model.last_failure
    cells = (
        Target(server.name, model.name),
        "frozen" if model.frozen is True else model.state,
        "-" if model.running is UNSET else f"{model.running}/{model.slots}",
        model.context_length or "-",
        "-" if model.memory_bytes is UNSET else show_size(model.memory_bytes),
        notes or own_reason,
    )
    return Row(cells)


def _running_row(request: RunningView) -> Row:
    progress = _joined(
        request.target or request.model,
        "held" if request.held else None,
        f"{show_number(request.prompt_read)} read" if request.prompt_read else None,
        f"{show_number(request.tokens)} written" if request.tokens else None,
    )
    return Row((request.id, request.caller or "-", show_duration(request.seconds), progress))


def _queue_row(queue: QueueView) -> Row:
    oldest = queue.oldest
    why = _SHORT_SESSION_REASON if oldest.code in _SESSION_CODES else oldest.reason
    # The id goes first, where a long reason cannot push it off the screen.
    notes = ": ".join(filter(None, (oldest.id, with_time_left(why, oldest.expected_wait))))
    return Row((oldest.model, show_number(queue.count), show_duration(oldest.seconds), notes), things=queue.count)


def _batch_row(batch: BatchView) -> Row:
    if batch.code in _SESSION_CODES:
        batch = replace(batch, reason=_SHORT_SESSION_REASON)
    return Row((batch.id, counts(batch), _joined(batch.model, outlook(batch))))


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
