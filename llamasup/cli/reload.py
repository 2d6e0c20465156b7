"""Defines the `llamasup reload` command."""

from pathlib import Path
from typing import Literal

import typer
from msgspec import Struct

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import print_json, say
from llamasup.errors import Problem


class _ReportedProblem(Struct):
    file: str
    line: int | None
    message: str
    severity: Literal["error", "warning"]


class ReloadResult(Struct):
    applied: bool
    problems: list[_ReportedProblem]

    def as_problems(self) -> list[Problem]:
        return [Problem(Path(each.file), each.line, each.message, each.severity) for each in self.problems]


def reload(url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Apply the edited YAML and presets, and wait until that is done. On an error nothing changes."""
    client = Client(url, config)
    answer = client.post("/admin/reload")
    result = client.convert(answer, ReloadResult)
    if as_json:
        print_json(answer)
    else:
        for problem in result.as_problems():
            say(problem)
        say("Reloaded." if result.applied else "Not reloaded. The daemon goes on as it was.")
    raise typer.Exit(0 if result.applied else 1)
