import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamasup.cli.batch_view import batch_table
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
SHOWN_WAITERS = 8
SHOWN_BATCHES = 8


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
    return Group(plain(title, "bold"), *(part for section in _sections(state) for part in ("", section)))


def _sections(state: Json) -> Iterator["RenderableType"]:
    if state["hosts"]:
        yield table(("HOST", "STATE", ""), map(_host_row, state["hosts"]))
    if state["servers"]:
        yield table(("SERVER", "STATE", "WHERE", ""), map(_server_row, state["servers"]))
    if rows := [_model_row(server, model) for server in state["servers"] for model in server["models"]]:
        yield table(("MODEL", "STATE", "BUSY", "CONTEXT", "MEMORY", ""), rows)
    if waiters := state["queue"][:SHOWN_WAITERS]:
        yield table(("WAITING", "FOR", "PRIORITY", "SINCE", "WHY"), map(_waiter_row, waiters))
    if batches := [batch for batch in state.get("batches", ()) if batch["ended_at"] is None]:
        yield batch_table(batches[:SHOWN_BATCHES])
        if len(batches) > SHOWN_BATCHES:
            yield plain(f"And {len(batches) - SHOWN_BATCHES} more batches; see `llamasup batch list`.")
    yield plain(describe_pause(state["pause"]))
    for pool, to in state["diverts"].items():
        yield plain(f"{pool} is diverted to {to}.", "yellow")
    if state["maintenance"]:
        yield plain(f"Out for maintenance: {', '.join(state['maintenance'])}.", "yellow")


def _host_row(host: Json) -> tuple[object, ...]:
    notes = (host["reason"], host["config_differs"] and "its config differs from ours")
    return host["name"], host["state"], "; ".join(filter(None, notes)) or host["url"]


def _server_row(server: Json) -> tuple[object, ...]:
    if server["kind"] == "url":
        keys = server["keys"]
        good = f", {sum(not key['rejected'] for key in keys)} of {len(keys)} keys good" if keys else ""
        return server["name"], server["state"], server["url"], server["reason"] or f"{server['in_flight']} calls{good}"
    where = f"{server['host']} {server['device']}" + (f" :{server['port']}" if server["port"] else "")
    notes = (
        server["standby_for"] and f"standby for {server['standby_for']}",
        server["reason"],
        _memory(server["memory"]),
    )
    return server["name"], server["state"], where, "; ".join(filter(None, notes))


def _memory(memory: Json | None) -> str:
    if not memory:
        return ""
    text = f"{memory['device']}: models {show_size(memory['models_bytes'])} of {show_size(memory['total_bytes'])}"
    others = f", other programs {show_size(memory['others_bytes'])}" if memory["others_bytes"] else ""
    return text + others + (" (suspended)" if memory["suspended"] else "")


def _model_row(server: Json, model: Json) -> tuple[object, ...]:
    return (
        f"{server['name']}/{model['name']}",
        "frozen" if model.get("frozen") else model["state"],
        f"{model['running']}/{model['slots']}" if "running" in model else "",
        model["context_length"],
        show_size(model["memory_bytes"]) if "memory_bytes" in model else "",
        "; ".join(model.get("notes", ())) or (None if server["reason"] else model["reason"]),
    )


def _waiter_row(waiter: Json) -> tuple[object, ...]:
    return waiter["id"], waiter["model"], waiter["priority"], show_duration(waiter["seconds"]), waiter["reason"]
