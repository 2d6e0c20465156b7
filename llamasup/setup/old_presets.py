"""Writes presets that offer, under the same names, all that a hand-made llama-server offered."""

from pathlib import Path

from llamasup.llama import hub
from llamasup.llama.ini import parse_ini
from llamasup.llama.options import Option, OptionTable
from llamasup.llama.presets import RESERVED
from llamasup.llama.values import is_path
from llamasup.setup import survey
from llamasup.system.logs import one_line


def absolute(option: Option, value: str, folder: Path) -> str:
    """Returns an option's value with its relative paths made absolute.

    llama.cpp finds a relative path from its working folder, and llamasup from the file that holds it.
    """
    if not is_path(option) or not value or value.startswith(("/", "~", '"', "'")):
        return value
    return ",".join(str(folder / part) for part in value.split(","))


def copy_of(file: Path, text: str, table: OptionTable, folder: Path) -> str:
    """Returns the text of llamasup's copy of a preset file, with absolute paths and without reserved options.

    The original is kept, so that its owner can return to it.
    """
    lines = text.rstrip("\n").split("\n")
    for section in parse_ini(file, text).sections.values():
        for entry in (entry for entry in section.entries if entry.key in table):
            if table[entry.key].name in RESERVED:  # and the value may be a key
                lines[entry.line - 1] = f"; {entry.key}: left out, because llamasup runs the server"
                continue
            value = absolute(table[entry.key], entry.value, folder)
            if value != entry.value:
                lines[entry.line - 1] = f"{entry.key} = {value}"
    return "\n".join([f"; Copied from {one_line(str(file))}. llamasup reads this file, not that one.", "", *lines, ""])


def for_the_unnamed(presets: str, table: OptionTable, cache: Path, models_dir: Path | None) -> str:
    """Returns presets for the models in a router's cache and --models-dir that have none yet.

    A bare router serves those too, but llamasup serves only presets.
    """
    sections = parse_ini(Path(), presets).sections
    named = {e.value for s in sections.values() for e in s.entries if table.canonical(e.key) == "hf-repo"} | {*sections}
    references = [reference for text in named if (reference := hub.parse_reference(text))]
    added = {}
    for found in survey.in_cache(cache):
        assert found.reference
        repository = found.reference.repository
        names = [file.name for file in found.files]
        if not any(other.repository == repository and other.choose(names) for other in references):
            added[f"{repository}:{found.reference.tag}"] = found.source
    if models_dir:
        for found in survey.in_folder(models_dir, depth=2):
            folder = found.files[0].parent
            projectors = [] if folder == models_dir else sorted(folder.glob("*mmproj*.gguf"))
            name = found.stem if folder == models_dir else folder.name
            added[name] = found.source | ({"mmproj": str(projectors[0])} if projectors else {})
    remark = "The router served this without a preset."
    return "".join(
        f"\n{survey.section(name, source, remark)}" for name, source in added.items() if name not in sections
    )


def for_one_model(options: dict[str, str]) -> str:
    """Returns the preset for a server that was given its model on the command line."""
    name, _, aliases = options.get("alias", "").partition(",")
    source = {key: value for key, value in options.items() if key != "alias"}
    name = name or options.get("hf-repo") or Path(options["model"]).name
    return survey.section(name, source | ({"alias": aliases} if aliases else {}) | {"load-on-startup": "true"})
