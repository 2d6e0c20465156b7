"""Defines the `llamasup explain` command."""

from typing import Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url, bare_request_id
from llamasup.cli.output import console, print_json


def explain(
    name: Annotated[str, typer.Argument(help="A pool, a model, server/model, or a request's X-Request-Id.")],
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say where a request would go now and why, or what happened to a past request. Exits 1 if something is wrong."""
    from llamasup.cli.explain_view import explanation_screen, shows_a_problem
    from llamasup.protocol.views.explain import Explanation

    client = Client(url, config)
    answer = client.get("/admin/explain", name=bare_request_id(name))
    explanation: Explanation = client.convert(answer, Explanation)
    if as_json:
        print_json(answer)
    else:
        console().print(explanation_screen(explanation))
    if shows_a_problem(explanation):
        raise typer.Exit(1)
