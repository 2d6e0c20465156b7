"""Defines the `llamasup remove` command.

If the daemon refuses the reload, the preset file is put back. The exception is a section with an error, which can be
removed while other errors remain. Otherwise two such sections would each prevent the removal of the other.

With --url, the command is sent to that daemon, which runs it on its own host.
"""

from typing import Annotated

import typer

from llamasup.cli.changing import NOT_RUNNING, ask_first, changing_files, reload_if_running
from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Host, Url, Yes
from llamasup.cli.output import print_json, say
from llamasup.cli.own_files import OwnFiles
from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.errors import ConfigError, LlamasupError
from llamasup.protocol.views.library import Removed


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
        removed = _remove_here(OwnFiles(config, host), name, with_weights=weights, is_agreed=yes)
    if as_json:
        print_json(removed)
        return
    done = f"Removed {removed.target} from {removed.file}."
    if removed.errors:
        say(f"{done} The daemon keeps its old config until a reload finds these errors gone:")
        for error in removed.errors:
            say(error)
    else:
        say(done if removed.reloaded else f"{done} {NOT_RUNNING}")
    if removed.freed_bytes:
        say(f"Deleted {show_size(removed.freed_bytes)} of weights.")
    elif removed.deleted:
        say("Only links were deleted, so no room was freed.")
    if removed.note:
        say(removed.note)
    for path, why in removed.kept.items():
        say(f"{path} stays: {why}.")


def _remove_here(here: OwnFiles, name: str, *, with_weights: bool, is_agreed: bool) -> Removed:
    from llamasup.library import removing
    from llamasup.library.user_file import UserFile

    plan = here.plan
    target = removing.find_removable(plan, name)
    UserFile(plan.catalogs[target.server].server.presets).check_can_change()
    with here.as_the_service():
        weights = removing.weights_of(plan, target) if with_weights else removing.WeightsToDelete([], {})
        removing.check_can_delete(weights)
    if weights.doomed:
        names = ", ".join(dict.fromkeys(file.name for file in weights.doomed))
        ask_first(f"Delete {names} ({show_size(weights.size_bytes)})?", is_given=is_agreed)
    with changing_files(here.config):
        removed = _take_section_out(here, target, will_delete_files=bool(weights.doomed))
    try:
        with here.as_the_service():
            removing.delete(weights, plan.settings.config.hub_cache)
    except OSError as error:
        raise LlamasupError(f"{target} is removed, but {error.filename} cannot be deleted: {error.strerror}") from None
    removed.deleted = [str(file.link) for file in weights.doomed]
    removed.freed_bytes = weights.freed_bytes
    removed.kept = weights.kept
    removed.note = weights.note
    return removed


def _take_section_out(here: OwnFiles, target: Target, *, will_delete_files: bool) -> Removed:
    from llamasup.library import removing
    from llamasup.library.user_file import UserFile

    plan = here.plan
    presets = UserFile(plan.catalogs[target.server].server.presets)
    removed = Removed(target=str(target), file=str(presets.path))
    section = removing.lines_of_section(presets.path, presets.text, target.model)
    with presets.changed_to(presets.without_lines(section)):
        try:
            removed.reloaded = reload_if_running(here.config, emptied=target.server)
        except ConfigError as error:
            left = [presets.with_old_line(problem, section) for problem in error.problems]
            # The daemon may go on serving the model, so its weights must not be deleted.
            if will_delete_files or not removing.only_takes_errors_out(plan, presets.path, section, left):
                fix = "Correct these errors first, or take the sections out by hand."
                raise ConfigError(left, f"{target} is not removed, and {presets.path} is unchanged. {fix}") from None
            removed.errors = [str(problem) for problem in error.problems]
    return removed
