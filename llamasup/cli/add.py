"""Defines the `llamasup add` command. If the daemon refuses the reload, the preset file is put back.

With --url, the command is sent to that daemon, which runs it on its own host.
"""

from pathlib import Path
from typing import Annotated

import typer

from llamasup.cli.changing import NOT_RUNNING, changing_files, warnings_of_a_reload
from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Host, Url
from llamasup.cli.output import console, print_json, say, table
from llamasup.cli.own_files import OwnFiles
from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.errors import ConfigError, LlamasupError
from llamasup.protocol.views.library import Added


def add(
    source: Annotated[str, typer.Argument(metavar="REPO[:TAG]|PATH", help="Such as unsloth/Qwen3-8B-GGUF.")],
    name: Annotated[str | None, typer.Option(help="What clients will ask for. Default: from its own name.")] = None,
    server: Annotated[str | None, typer.Option(help="Default: the first that it fits, GPUs first.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the choice, and change nothing.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    host: Host = None,
    as_json: AsJson = False,
) -> None:
    """Choose a quant and a context that fit, download the model, append its preset, and reload."""
    if url:
        client = Client(url, config)
        added = client.convert(
            client.post("/admin/add", source=source, name=name, server=server, dry_run=dry_run), Added
        )
        if not as_json:
            _show_choice(added)
    else:
        added = _add_here(OwnFiles(config, host), source, name, server, is_dry_run=dry_run, is_quiet=as_json)
    if as_json:
        print_json(added)
    elif added.is_added:
        say(f"Added {added.target} to {added.file}.{'' if added.reloaded else f' {NOT_RUNNING}'}")
        for warning in added.warnings:
            say(warning)
    else:
        print(f"\n{added.preset}\nThat would go into {added.file}. Nothing is changed.")


def _add_here(
    here: OwnFiles, source: str, name: str | None, server: str | None, *, is_dry_run: bool, is_quiet: bool
) -> Added:
    from llamasup.library.user_file import UserFile

    hub_cache = here.plan.settings.config.hub_cache
    # The user is switched before these imports, because huggingface_hub reads the home folder only once, on import.
    with here.as_the_service():
        from llamasup.library.adding import propose
        from llamasup.llama.download import check_cache, download_all, in_download_order, look_up

        proposal = propose(here.plan, source, name, server)
    added = proposal.view
    if not is_quiet:
        _show_choice(added)
    if is_dry_run:
        return added
    UserFile(Path(added.file)).check_can_change()
    with here.as_the_service():
        files = look_up(proposal.quant.reference) if proposal.quant.reference else []
        check_cache(files, hub_cache)
        download_all(in_download_order(files), hub_cache)
    with changing_files(here.config, added_to=proposal.server):
        _append_and_reload(added, here.config)
    return added


def _append_and_reload(added: Added, config: Path) -> None:
    from llamasup.library.user_file import UserFile
    from llamasup.llama.ini import parse_ini

    presets = UserFile(Path(added.file))  # read again, since it may have been edited during the download
    outcome = f"{added.target} is not added, and {presets.path} is unchanged."
    if Target.parse(added.target).model in parse_ini(presets.path, presets.text).sections:
        raise LlamasupError(f"{outcome} Another preset has taken the name meanwhile. Choose another with --name.")
    try:
        with presets.changed_to(presets.with_text(f"\n{added.preset}")):
            warnings = warnings_of_a_reload(config)
    except ConfigError as error:
        raise ConfigError(map(presets.with_old_line, error.problems), outcome) from None
    added.is_added = True
    added.reloaded = warnings is not None
    added.warnings = [str(each) for each in warnings or () if presets.is_in_appended_text(each)]


def _show_choice(added: Added) -> None:
    rows = [
        (
            each.quant,
            show_size(each.bytes),
            "fits" if each.fits else "too_large",
            "chosen" if each.quant == added.quant else "",
        )
        for each in added.quants
    ]
    console().print(table(("QUANT", "SIZE", f"WITH {added.context} TOKENS", ""), rows))
    say(f"{added.target} gets {added.quant}, {show_size(added.bytes)}, with a context of {added.context} tokens.")
    if added.note:
        say(added.note)
