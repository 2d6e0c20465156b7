"""Runs a daemon, and notes the routes of each of its ports: `route_spy.py FILE python -m llamasup serve ...`."""

import json
import re
import runpy
import sys
from pathlib import Path

from aiohttp import web


def note_routes(file):
    """Appends a line to the file for each app that is served, with the names of its placeholders left out."""
    set_up = web.AppRunner.setup

    async def note_and_set_up(runner):
        routes = [f"{route.method} {route.resource.canonical}" for route in runner.app.router.routes()]
        with file.open("a") as lines:
            print(json.dumps([re.sub(r"\{\w+\}", "{}", route) for route in routes]), file=lines)
        await set_up(runner)

    web.AppRunner.setup = note_and_set_up


if __name__ == "__main__":
    note_routes(Path(sys.argv[1]))
    sys.argv = sys.argv[sys.argv.index("-m") + 1 :]
    runpy.run_module(sys.argv[0], run_name="__main__")
