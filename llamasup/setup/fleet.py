"""Adapts the shipped two-host example config and its presets to this machine."""

from pathlib import Path

from llamasup.config.loader import read_config, this_host
from llamasup.config.schema import OwnedServer
from llamasup.setup.draft import Draft, with_setting
from llamasup.setup.layout import SHIPPED_PRESETS

_FILE = SHIPPED_PRESETS / "fleet.yaml"


def fleet_files(draft: Draft, home: Path, hostname: str) -> tuple[str, dict[str, str], list[str]]:
    """Returns the text of the YAML file, a mapping from each preset file's name to its text, and notes for the admin.

    The files are those of the shipped two-host example. Each server in `draft` replaces the example's server that is on
    this host and has the same device. If the example has no such server, the draft's is left out, with a note.
    """
    config, _ = read_config(_FILE)
    host = this_host(config, hostname)
    text = _FILE.read_text(encoding="utf-8")
    owned = {name: server for name, server in config.servers.items() if isinstance(server, OwnedServer)}
    presets = {server.presets.name: server.presets.read_text(encoding="utf-8") for server in owned.values()}
    settings = {"api_keys_file": None} | draft.settings()
    if draft.hub_cache == home / ".cache/huggingface/hub":
        # The shipped file already gives this path, written with a `~` that also works on the other hosts.
        del settings["hub_cache"]
    for key, value in settings.items():
        text = with_setting(text, [key], value)

    notes = [f"Give every host the same YAML and keys. They call each other by the names {' and '.join(config.hosts)}."]
    if host not in config.hosts:
        notes.append(f"This machine, {host}, is not under `hosts`, and runs no servers until you put its name there.")
    vacant = {str(server.device): name for name, server in owned.items() if server.host == host}
    for server in draft.servers:
        shipped = vacant.pop(str(server.settings["device"]), None)
        if shipped:
            presets[owned[shipped].presets.name] = server.presets
            for key, value in ({"hf_cache": None} | server.settings).items():
                text = with_setting(text, ["servers", shipped, key], value)
            notes.append(f"The server {shipped} is {server.remark}.")
        else:
            notes.append(f"The fleet has no place on {host} for the server {server.remark}, so it is left out.")
    return text, presets, notes
