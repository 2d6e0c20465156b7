import re
from dataclasses import asdict
from math import ceil
from typing import Annotated, Any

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
        typer.Option(metavar="NAME", help="The one to start with. Default: the first pool or model at home."),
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
    from llamasup.cli.recipes.offer import Offer, choose_main, usable_models
    from llamasup.cli.recipes.snippets import render

    choices = f"Name one of: {', '.join(RECIPES)}."
    if client is None:
        report({"clients": list(RECIPES)}, choices, as_json=as_json)
        return
    if not (name := client_named(client)):
        hint = did_you_mean(client, RECIPES) or f" {choices}"
        raise typer.BadParameter(one_line(f"there are no settings for '{client[:200]}'.{hint}"))
    recipe, seconds, address = (
        RECIPES[name],
        ceil(read_timeout(timeout, LONGEST_TIMEOUT)),
        address and _base_url(address),
    )

    daemon = Client(url, config)
    listed, survey, status = map(daemon.get, ("/v1/models", "/admin/probe", "/admin/status"))
    models = recipe.usable(usable_models(listed["data"], survey, status["servers"], context))
    wanted = model and _listed_name(model, listed["data"])
    main = choose_main(models, wanted, completes=recipe.completes, least_context=recipe.least_context)
    offer = Offer(address or _base_url(daemon.url), _needs_key(daemon), seconds, main, models)
    snippets, notes = recipe.write(offer), recipe.notes(offer)
    if as_json:
        print_json({"client": name, "model": main.name, "notes": notes, "snippets": list(map(asdict, snippets))})
    else:
        typer.echo(render(snippets, notes).encode(), nl=False)  # clients read UTF-8, whatever the locale


def _base_url(address: str) -> str:
    """Without /v1, which only some clients want, and without a password, which may well be a key."""
    if not (found := _ADDRESS.fullmatch(address.strip())):
        raise typer.BadParameter("write it as http://HOST:PORT", param_hint="--address")
    return (found[1] or "http://") + found[2] + (found[3] or "") + found[4]


def _listed_name(name: str, listed: list[dict[str, Any]]) -> str:
    """A model may be named by an alias or as a target, too."""
    if any(entry["id"] == name for entry in listed):
        return name
    models = (entry for entry in listed if entry["kind"] == "model")
    return next((entry["id"] for entry in models if name in (*entry["aliases"], *entry["targets"])), name)


def _needs_key(daemon: Client) -> bool:
    """Commands on the daemon's machine always have a key, so only asking without it tells."""
    request = daemon.http.build_request("GET", "/v1/models", timeout=READ_SECONDS)
    request.headers.pop("Authorization", None)
    with daemon.reaching():
        return bool(request.url.userinfo) or daemon.http.send(request).status_code == 401
