"""Defines the commands `llamasup key add`, `list` and `remove`. With --url, they are sent to that daemon."""

from pathlib import Path
from typing import Annotated

import typer

from llamasup.cli.changing import ask_first, changing_files, reload_if_running
from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url, Yes
from llamasup.cli.output import console, print_json, say, table
from llamasup.config.locations import default_config
from llamasup.protocol.views.library import KeyChange, Keys
from llamasup.system.logs import one_line

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Add, list and remove named keys.")

_NOT_IN_FORCE = "That holds from the daemon's next start: sudo systemctl restart llamasup"

Name = Annotated[str, typer.Argument(help="Whose key it is. `clients` in the config gives that name its rights.")]


@app.command()
def add(name: Name, yes: Yes = False, url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Make a key, add it to api_keys_file under this name, reload, and print it."""
    if url:
        client = Client(url, config)
        # `yes` goes in the query, since a daemon of an earlier release refuses a body field that it does not know.
        route = "/admin/keys/add?yes=true" if yes else "/admin/keys/add"
        change = client.convert(client.post(route, name=name), KeyChange)
    else:
        from llamasup.library.keys import adding_key, question_before_adding

        path = config or default_config()
        question = question_before_adding(path, name)
        if question:
            ask_first(question, is_given=yes)
        with changing_files(path), adding_key(path, name) as added:
            new_keys_file = str(added.new_keys_file) if added.new_keys_file else None
            change = KeyChange(name=name, key=added.key, new_keys_file=new_keys_file, reloaded=_put_in_force(path))
    if as_json:
        print_json(change)
        return
    print(change.key)
    typer.echo(f"That is the key of {name}.{'' if change.reloaded else f' {_NOT_IN_FORCE}'}", err=True)
    if change.new_keys_file:
        place = f"{change.new_keys_file} on the daemon's machine" if url else change.new_keys_file
        typer.echo(one_line(f"Wrote {place}, with a key for you too: the one with no name."), err=True)
        typer.echo(
            "The config now sets api_keys_file, so every client needs a key. Give your clients your key.", err=True
        )


@app.command()
def remove(name: Name, url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Take every key of this name out of the key files, and reload."""
    if url:
        client = Client(url, config)
        change = client.convert(client.post("/admin/keys/remove", name=name), KeyChange)
    else:
        from llamasup.library.keys import removing_key

        path = config or default_config()
        with changing_files(path), removing_key(path, name):
            change = KeyChange(name=name, reloaded=_put_in_force(path))
    if as_json:
        print_json(change)
    else:
        say(f"Removed the key of {name}.{'' if change.reloaded else f' {_NOT_IN_FORCE}'}")


@app.command("list")
def list_keys(url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the keys by name, with their rights. The keys themselves are not shown."""
    if url:
        client = Client(url, config)
        keys = client.convert(client.get("/admin/keys"), Keys)
    else:
        from llamasup.config.loader import load_settings
        from llamasup.reports.keys import key_views

        keys = Keys(keys=key_views(load_settings(config or default_config())))
    if as_json:
        print_json(keys)
        return
    rows = [
        (
            each.name or "(no name)",
            "yes" if each.admin else "no",
            "(all)" if each.models is None else ", ".join(each.models) or "(none)",
            each.priority,
            "yes" if each.may_swap else "no",
        )
        for each in keys.keys
    ]
    console().print(table(("NAME", "ADMIN", "MODELS", "PRIORITY", "MAY SWAP"), rows) if rows else "There are no keys.")


def _put_in_force(config: Path) -> bool:
    from llamasup.library.keys import is_a_credential

    return not is_a_credential(config) and reload_if_running(config)
