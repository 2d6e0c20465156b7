from pathlib import Path

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import print_json, say
from llamasup.errors import Problem


def reload(url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Apply the edited YAML and presets, and wait until that is done. On an error nothing changes."""
    result = Client(url, config).post("/admin/reload")
    if as_json:
        print_json(result)
    else:
        for problem in result["problems"]:
            say(Problem(Path(problem["file"]), problem["line"], problem["message"], problem["severity"]))
        say("Reloaded." if result["applied"] else "Not reloaded. The daemon goes on as it was.")
    raise typer.Exit(0 if result["applied"] else 1)
