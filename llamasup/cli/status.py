import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamasup.cli.batch_view import counts, outlook
from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import console, plain, print_json, table
from llamasup.cli.pause import describe_pause
from llamasup.config.units import show_duration, show_size
from llamasup.errors import LlamasupError

if TYPE_CHECKING:
    from rich.console import RenderableType

Json = dict[str, Any]
WATCH_SECONDS = 1
SHOWN_QUEUES = 5
SHOWN_BATCHES = 5
SHOWN_IDLE_NAMES = 12

_SESSION = ("interactive_request", "interactive_session")  # told in full once, at the top


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep the screen up to date, until Ctrl-C.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show hosts, servers, models, memory, batches, and why each request waits."""
    if watch and as_json:
        raise typer.BadParameter("--watch draws a screen, so it does not go with --json")
    client = Client(url, config)
    if watch:
        _watch(client)
    elif as_json:
        print_json(client.get("/admin/status"))
    else:
        console().print(_screen(client.get("/admin/status")))


def _watch(client: Client) -> None:
    from rich.live import Live

    with suppress(KeyboardInterrupt), Live(console=console(), auto_refresh=False, screen=True) as live:
        while True:
            try:
                live.update(_screen(client.get("/admin/status")), refresh=True)
            except LlamasupError as error:
                live.update(plain(error, "red"), refresh=True)
            time.sleep(WATCH_SECONDS)


def _screen(state: Json) -> "RenderableType":
    from rich.console import Group

    title = f"llamasup {state['version']} on {state['host']}: {state['running']} running, {state['waiting']} waiting"
    return Group(plain(title, "bold"), *_notices(state), *(part for each in _sections(state) for part in ("", each)))


def _notices(state: Json) -> Iterator["RenderableType"]:
    """These come first, since --watch cuts off what does not fit."""
    yield plain(describe_pause(state["pause"]), "yellow" if state["pause"]["paused"] else "")
    for warning in dict.fromkeys(filter(None, (server.get("build_warning") for server in state["servers"]))):
        yield plain(warning, "yellow")
    for target, reason in state["breakers"].items():
        yield plain(f"{target}: {reason}.", "red")
    for pool, to in state["diverts"].items():
        yield plain(f"{pool} is diverted to {to}.", "yellow")
    if state["maintenance"]:
        yield plain(f"Out for maintenance: {', '.join(state['maintenance'])}.", "yellow")


def _sections(state: Json) -> Iterator["RenderableType"]:
    if state["hosts"]:
        yield _table(("HOST", "STATE", ""), map(_host_row, state["hosts"]))
    if state["servers"]:
        yield _table(("SERVER", "STATE", ""), map(_server_row, state["servers"]))
    yield from _models(state["servers"])
    if queues := state["queues"][:SHOWN_QUEUES]:
        more = state["waiting"] - sum(queue["count"] for queue in queues)
        yield _table(("WAITING FOR", "COUNT", "SINCE", "WHY"), map(_queue_row, queues), more and f"And {more} more.")
    if batches := [batch for batch in state["batches"] if batch["ended_at"] is None]:
        rest = len(batches) > SHOWN_BATCHES and f"And {len(batches) - SHOWN_BATCHES} more; see `llamasup batch list`."
        yield _table(("BATCH", "DONE", ""), map(_batch_row, batches[:SHOWN_BATCHES]), rest)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], note: object = None) -> "RenderableType":
    """On a narrow screen the last column wraps, and names stay whole."""
    from rich.console import Group

    grid = table(headings, rows)
    grid.columns[0].no_wrap = True
    return Group(grid, plain(note, "dim")) if note else grid


def _models(servers: list[Json]) -> Iterator["RenderableType"]:
    idle = " ".join(filter(None, map(_not_loaded, servers)))
    note = idle and f"Not loaded. {idle}"
    if rows := [row for server in servers for row in _model_rows(server)]:
        yield _table(("MODEL", "STATE", "BUSY", "CONTEXT", "MEMORY", ""), rows, note)
    elif note:
        yield plain(note, "dim")


def _host_row(host: Json) -> tuple[object, ...]:
    notes = (host["reason"], host["config_differs"] and "its config differs from ours")
    return host["name"], host["state"], "; ".join(filter(None, notes)) or host["url"]


def _server_row(server: Json) -> tuple[object, ...]:
    if server["kind"] == "url":
        keys = server["keys"]
        good = f", {sum(not key['rejected'] for key in keys)} of {len(keys)} keys good" if keys else ""
        calls = f"{server['in_flight']} calls{good}"
        return server["name"], server["state"], f"{server['url']}; {server['reason'] or calls}"
    where = f"{server['host']} {server['device']}" + (f" :{server['port']}" if server["port"] else "")
    notes = (
        where,
        server["standby_for"] and f"standby for {server['standby_for']}",
        server["reason"],
        _memory(server["memory"]),
        server.get("build") and f"llama.cpp {server['build']}",
    )
    return server["name"], server["state"], "; ".join(filter(None, notes))


def _memory(memory: Json | None) -> str:
    if not memory:
        return ""
    text = f"{memory['device']}: models {show_size(memory['models_bytes'])} of {show_size(memory['total_bytes'])}"
    others = f", other programs {show_size(memory['others_bytes'])}" if memory["others_bytes"] else ""
    return text + others + (" (suspended)" if memory["suspended"] else "")


def _model_rows(server: Json) -> list[tuple[object, ...]]:
    """For those that are resident, or in trouble of their own."""
    quiet = ("unloaded", "down") if server["state"] == "down" else ("unloaded",)
    return [_model_row(server, model) for model in server["models"] if model["state"] not in quiet]


def _not_loaded(server: Json) -> str:
    names = [model["name"] for model in server["models"] if model["state"] == "unloaded"]
    more = f" and {len(names) - SHOWN_IDLE_NAMES} more" if len(names) > SHOWN_IDLE_NAMES else ""
    return f"{server['name']}: {', '.join(names[:SHOWN_IDLE_NAMES])}{more}." if names else ""


def _model_row(server: Json, model: Json) -> tuple[object, ...]:
    return (
        f"{server['name']}/{model['name']}",
        "frozen" if model.get("frozen") else model["state"],
        f"{model['running']}/{model['slots']}" if "running" in model else "",
        model["context_length"],
        show_size(model["memory_bytes"]) if "memory_bytes" in model else "",
        "; ".join(model.get("notes", ())) or (None if server["reason"] else model["reason"]),
    )


def _queue_row(queue: Json) -> tuple[object, ...]:
    oldest = queue["oldest"]
    why = "an interactive session" if oldest["code"] in _SESSION else oldest["reason"]
    return oldest["model"][:40], queue["count"], show_duration(oldest["seconds"]), f"{why} ({oldest['id']})"


def _batch_row(batch: Json) -> tuple[object, ...]:
    brief = batch | {"reason": "an interactive session"} if batch["code"] in _SESSION else batch
    return batch["id"], counts(batch), "; ".join(filter(None, (batch["model"], outlook(brief))))
