"""Defines the `llamasup connect` command."""

import re
from dataclasses import asdict
from math import ceil
from typing import Annotated

import typer

from llamasup.cli.client import READ_SECONDS, Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import print_json, report
from llamasup.cli.timeouts import read_timeout
from llamasup.errors import did_you_mean
from llamasup.system.logs import one_line

LONGEST_TIMEOUT = 24 * 3600
_ADDRESS = re.compile(r"(https?://)?(?:[^/]*@)?([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?((?:/[\w.~%-]+)*?)(?:/v1)?/?")


def connect(
    client: Annotated[str | None, typer.Argument(help="Leave it out to list the clients.", show_default=False)] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The one to start with. Default: the best local fit for this client."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The daemon as the client reaches it. Default: as this command does."),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=256, max=2**24, metavar="N", help="For models whose context size is not known.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long the client should wait.")] = "30m",
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the settings that point a client at this daemon. No file is changed, and no key is shown."""
    from llamasup.cli.recipes.book import RECIPES, client_named
    from llamasup.cli.recipes.offer import ModelListing, Offer, choose_main, usable_models
    from llamasup.cli.recipes.snippets import render

    choices = f"Name one of: {', '.join(RECIPES)}."
    if client is None:
        report({"clients": list(RECIPES)}, choices, as_json=as_json)
        return
    name = client_named(client)
    if not name:
        hint = did_you_mean(client, RECIPES) or f" {choices}"
        raise typer.BadParameter(one_line(f"there are no settings for '{client[:200]}'.{hint}"))
    recipe = RECIPES[name]
    seconds = ceil(read_timeout(timeout, LONGEST_TIMEOUT))
    if address:
        address = _base_url(address)

    daemon = Client(url, config)
    listing = daemon.convert(daemon.get("/v1/models"), ModelListing)
    models = recipe.usable(usable_models(listing, context))
    wanted = None if model is None else listing.id_of(model)
    main = choose_main(models, wanted, recipe.route, completes=recipe.completes, least_context=recipe.least_context)
    offer = Offer(address or _base_url(daemon.url), _needs_key(daemon), seconds, main, models, recipe.route)
    snippets = recipe.write(offer)
    notes = recipe.notes(offer)
    if as_json:
        print_json({"client": name, "model": main.name, "notes": notes, "snippets": list(map(asdict, snippets))})
    else:
        typer.echo(render(snippets, notes).encode(), nl=False)  # clients read UTF-8, whatever the locale


def _base_url(address: str) -> str:
    """Returns `address` without a trailing /v1 and without a user name or password.

    Only some clients want the /v1, and the password may be an API key, which must not be printed.
    """
    found = _ADDRESS.fullmatch(address.strip())
    if not found:
        raise typer.BadParameter("write it as http://HOST:PORT", param_hint="--address")
    scheme, host, port, path = found.groups(default="")
    return f"{scheme or 'http://'}{host}{port}{path}"


def _needs_key(daemon: Client) -> bool:
    """Tells whether clients need a key, by sending the daemon a request without one.

    On the daemon's own machine, `daemon` may have found a key by itself, so the key is removed from this request. If
    the daemon's URL has a user name or a password, the result is True, and no request is sent.
    """
    request = daemon.http.build_request("GET", "/v1/models", timeout=READ_SECONDS)
    request.headers.pop("Authorization", None)
    with daemon.reaching():
        return bool(request.url.userinfo) or daemon.http.send(request).status_code == 401
