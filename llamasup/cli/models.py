"""Defines the commands `llamasup add`, `llamasup remove` and `llamasup models`.

With --url, a command is sent to that daemon, which runs it on its own host.
"""

import shlex
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.changing import NOT_RUNNING, ask_first, reload_if_running
from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Host, Url, Yes
from llamasup.cli.output import clock_time, console, print_json, say, table
from llamasup.config.locations import default_config
from llamasup.config.units import show_size
from llamasup.errors import ConfigError, LlamasupError
from llamasup.protocol.views.library import Added, Inventory, Removed

if TYPE_CHECKING:
    from llamasup.fleet.plan import Plan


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
        added = _add_here(_Here(config, host), source, name, server, is_dry_run=dry_run, is_quiet=as_json)
    if as_json:
        print_json(added)
    elif added.is_added:
        say(f"Added {added.target} to {added.file}.{'' if added.reloaded else f' {NOT_RUNNING}'}")
    else:
        print(f"\n{added.preset}\nThat would go into {added.file}. Nothing is changed.")


def remove(
    name: Annotated[str, typer.Argument(help="A preset's name, or server/name.")],
    weights: Annotated[
        bool, typer.Option("--weights", help="Also delete the cached files that only it needs.")
    ] = False,
    yes: Yes = False,
    url: Url = None,
    config: ConfigFile = None,
    host: Host = None,
    as_json: AsJson = False,
) -> None:
    """Take a model's section out of its preset file, and reload."""
    if url:
        ask_first(f"Delete the cached files that only {name} needs?", is_given=yes or not weights)
        client = Client(url, config)
        removed = client.convert(client.post("/admin/remove", name=name, weights=weights), Removed)
    else:
        removed = _remove_here(_Here(config, host), name, with_weights=weights, is_agreed=yes)
    if as_json:
        print_json(removed)
        return
    say(f"Removed {removed.target} from {removed.file}.{'' if removed.reloaded else f' {NOT_RUNNING}'}")
    if removed.freed_bytes:
        say(f"Deleted {show_size(removed.freed_bytes)} of weights.")
    elif removed.deleted:
        say("Only links were deleted, so no room was freed.")
    if removed.note:
        say(removed.note)
    for path, why in removed.kept.items():
        say(f"{path} stays: {why}.")


def models(url: Url = None, config: ConfigFile = None, host: Host = None, as_json: AsJson = False) -> None:
    """List this host's models with their size, fit, context and last use, and the weights that none of them uses."""
    if url:
        client = Client(url, config)
        inventory = client.convert(client.get_slowly("/admin/models"), Inventory)
    else:
        from llamasup.library.inventory import inventory_of

        here = _Here(config, host)
        last_used = _last_uses(here.config)
        with here.as_the_service():
            inventory = inventory_of(here.plan, last_used)
    if as_json:
        print_json(inventory)
        return
    rows = [
        (
            each.target,
            each.bytes and show_size(each.bytes),
            each.fit,
            each.context,
            each.last_used and clock_time(each.last_used),
        )
        for each in inventory.models
    ]
    console().print(table(("MODEL", "ON DISK", "FIT", "CONTEXT", "LAST USED"), rows))
    if inventory.unused:
        unused = [(each.repository, each.file, show_size(each.bytes)) for each in inventory.unused]
        console().print("", table(("NO PRESET USES", "FILE", "ON DISK"), unused))
    if inventory.note:
        say(inventory.note)
    elif inventory.unused:
        say("If no other program needs these files, delete them on their host with:")
        for each in inventory.unused:
            say(shlex.join(["rm", each.path, each.blob] if each.blob else ["rm", each.path]))


class _Here:
    """Holds this host's config, as the service reads it."""

    def __init__(self, config: Path | None, host: str | None) -> None:
        from llamasup.library.owner import account_for
        from llamasup.setup.inspection import check_config

        self.config = config or default_config()
        self._account = account_for(self.config)
        self.plan: Plan = check_config(self.config, self._account, host)

    def as_the_service(self) -> AbstractContextManager[None]:
        """Returns a context manager that runs its block as the service's user, for work in the Hugging Face cache."""
        from llamasup.library.owner import with_the_hub_as

        return with_the_hub_as(self._account)


def _add_here(
    here: _Here, source: str, name: str | None, server: str | None, *, is_dry_run: bool, is_quiet: bool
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
    presets = UserFile(Path(added.file))  # read again, since it may have been edited during the download
    try:
        with presets.changed_to(presets.with_text(f"\n{added.preset}")):
            added.reloaded = reload_if_running(here.config)
    except ConfigError as error:
        outcome = f"{added.target} is not added, and {presets.path} is unchanged."
        raise ConfigError(map(presets.with_old_line, error.problems), outcome) from None
    added.is_added = True
    return added


def _remove_here(here: _Here, name: str, *, with_weights: bool, is_agreed: bool) -> Removed:
    from llamasup.library import removing
    from llamasup.library.user_file import UserFile

    plan = here.plan
    target = removing.find_model(plan, name)
    presets = UserFile(plan.catalogs[target.server].server.presets)
    presets.check_can_change()
    with here.as_the_service():
        weights = removing.weights_of(plan, target) if with_weights else removing.WeightsToDelete([], {})
        removing.check_can_delete(weights)
    if weights.doomed:
        names = ", ".join(dict.fromkeys(file.name for file in weights.doomed))
        ask_first(f"Delete {names} ({show_size(weights.size_bytes)})?", is_given=is_agreed)
    removed = Removed(target=str(target), file=str(presets.path), kept=weights.kept)
    section = removing.lines_of_section(presets.path, presets.text, target.model)
    try:
        with presets.changed_to(presets.without_lines(section)):
            removed.reloaded = reload_if_running(here.config, emptied=target.server)
    except ConfigError as error:
        fix = "Correct these errors first, or take the sections out by hand."
        outcome = f"{target} is not removed, and {presets.path} is unchanged. {fix}"
        raise ConfigError((presets.with_old_line(each, section) for each in error.problems), outcome) from None
    try:
        with here.as_the_service():
            removing.delete(weights, plan.settings.config.hub_cache)
    except OSError as error:
        raise LlamasupError(f"{target} is removed, but {error.filename} cannot be deleted: {error.strerror}") from None
    removed.deleted = [str(file.link) for file in weights.doomed]
    removed.freed_bytes = weights.freed_bytes
    removed.note = weights.note
    return removed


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


def _last_uses(config: Path) -> dict[str, float]:
    """Returns when each target was last used, from the daemon's history. It is empty if the daemon cannot be asked."""
    from llamasup.protocol.views.history import UsageView

    with suppress(LlamasupError):
        client = Client(None, config)
        return {row.name: row.last_at for row in client.convert(client.get("/admin/usage", by="model"), UsageView).rows}
    return {}
