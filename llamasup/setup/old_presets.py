"""Writes presets for all the models that a hand-made llama-server offered, under the same names."""

from dataclasses import dataclass, field
from pathlib import Path

from llamasup.llama import hub
from llamasup.llama.ini import parse_ini
from llamasup.llama.options import Option, OptionTable
from llamasup.llama.presets import RESERVED
from llamasup.llama.values import is_path
from llamasup.setup import survey
from llamasup.system.logs import one_line

_DRAFTS_IN_A_FOLDER = ("mtp-", "dspark-", "dflash-")  # the prefixes by which llama.cpp 1.0 finds a folder's draft


@dataclass
class Unnamed:
    """Holds the models that a router serves even without a preset."""

    cached: list[survey.Found] = field(default_factory=list)
    in_models_dir: dict[str, dict[str, str]] = field(default_factory=dict)  # each model's preset options, by its name

    def look_in(self, cache: Path | None, models_dir: Path | None, table: OptionTable) -> None:
        """Adds the models that this process can see in a router's `cache` and `models_dir`."""
        if cache:
            self.cached += [found for found in survey.in_cache(cache) if found not in self.cached]
        if models_dir:
            self.in_models_dir |= _in_models_dir(models_dir, table)


def absolute(option: Option, value: str, folder: Path) -> str:
    """Returns an option's value with its relative paths made absolute, starting from `folder`.

    A relative path would change its meaning in a takeover. llama.cpp resolves it from the process's working folder,
    while llamasup resolves it from the folder of the file in which the path is written.
    """
    if not is_path(option) or not value or value.startswith(("/", "~", '"', "'")):
        return value
    return ",".join(str(folder / part) for part in value.split(","))


def copy_of(file: Path, text: str, table: OptionTable, folder: Path) -> str:
    """Returns the text for llamasup's copy of the preset file `file`, whose content is `text`.

    In the copy, relative paths are made absolute from `folder`, and the options that llamasup reserves for itself are
    left out. The original file is not changed, so that the admin can go back to the old setup.
    """
    lines = text.rstrip("\n").split("\n")
    for section in parse_ini(file, text).sections.values():
        for entry in (entry for entry in section.entries if entry.key in table):
            if table[entry.key].name in RESERVED:  # the value is dropped too, since it may be an API key
                lines[entry.line - 1] = f"; {entry.key}: left out, because llamasup runs the server"
                continue
            value = absolute(table[entry.key], entry.value, folder)
            if value != entry.value:
                lines[entry.line - 1] = f"{entry.key} = {value}"
    return "\n".join([f"; Copied from {one_line(str(file))}. llamasup reads this file, not that one.", "", *lines, ""])


def with_the_unnamed(presets: str, table: OptionTable, unnamed: Unnamed) -> str:
    """Returns the text `presets` with sections added for the models in a router's cache and `--models-dir`.

    A plain llama.cpp router serves those models even without a preset. It also finds the weights for a section that is
    named after one of them. llamasup needs every section to name its weights, so such a section gets the options that
    name them.
    """
    sections = parse_ini(Path(), presets).sections
    references = [reference for name in sections if (reference := hub.parse_reference(name))]
    added = {}
    for found in unnamed.cached:
        assert found.reference
        repository = found.reference.repository
        names = [file.name for file in found.files]
        if not any(other.repository == repository and other.choose(names) for other in references):
            added[f"{repository}:{found.reference.tag}"] = found.source
    added |= unnamed.in_models_dir
    lines = presets.split("\n")
    for name, section in sections.items():
        own = {table.canonical(entry.key) for entry in section.entries}
        lacking = {key: value for key, value in added.pop(name, {}).items() if key not in own}
        if section.line and "hf-repo" not in own:
            lines[section.line - 1] += "".join(f"\n{key} = {value}" for key, value in lacking.items())
    remark = "The router served this without a preset."
    return "\n".join(lines) + "".join(f"\n{survey.section(name, source, remark)}" for name, source in added.items())


def _in_models_dir(models_dir: Path, table: OptionTable) -> dict[str, dict[str, str]]:
    """Maps the name that a router gives each model in `models_dir` to the preset options for that model's files."""
    models = {}
    for found in survey.in_folder(models_dir, depth=2):
        folder = found.files[0].parent
        if folder == models_dir:
            models[found.stem] = found.source
        else:
            models[folder.name] = found.source | _companions_in(folder, table)
    return models


def _companions_in(folder: Path, table: OptionTable) -> dict[str, str]:
    """Returns the preset options for the multimodal projector and the draft model in `folder`, if it has any.

    A router uses those files by itself when they lie in a model's own folder.
    """
    options = {}
    projectors = sorted(folder.glob("*mmproj*.gguf"))
    if projectors:
        options["mmproj"] = str(projectors[0])
    drafts = sorted(file for file in folder.glob("*.gguf") if file.name.startswith(_DRAFTS_IN_A_FOLDER))
    # Build 9222 takes no draft from a folder. It is recognised by not offering `draft-dspark` as a `spec-type`.
    if drafts and "spec-type" in table and "draft-dspark" in table["spec-type"].hint:
        options[table.canonical("model-draft")] = str(drafts[0])
    return options


def name_of_one_model(options: dict[str, str]) -> str:
    aliases = _aliases_in(options)
    if aliases:
        return aliases[0]
    return options.get("hf-repo") or Path(options["model"]).name


def for_one_model(options: dict[str, str]) -> str:
    """Returns the preset for a server that was given its model on the command line."""
    name = name_of_one_model(options)
    aliases = ",".join(_aliases_in(options)[1:])
    source = {key: value for key, value in options.items() if key != "alias"}
    return survey.section(name, source | ({"alias": aliases} if aliases else {}) | {"load-on-startup": "true"})


def _aliases_in(options: dict[str, str]) -> list[str]:
    names = (name.strip() for name in options.get("alias", "").split(","))
    return list(dict.fromkeys(filter(None, names)))
