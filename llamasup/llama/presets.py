"""Works out what a preset file means to one build of llama.cpp: its models, their options, and its problems."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from llamasup.config.text import read_text
from llamasup.errors import Problem, errors_in
from llamasup.llama.build import Build
from llamasup.llama.ini import SHARED, UNNAMED, Entry, IniFile, IniSection, parse_ini
from llamasup.llama.options import Values
from llamasup.llama.other_builds import merge_layers
from llamasup.llama.settings import RESERVED, read_setting
from llamasup.llama.values import is_path

__all__ = ["RESERVED", "Preset", "PresetFile", "drifted_name", "read_presets", "render_presets"]

_ACT_WHEN_PARSED = frozenset({"rpc"})


@dataclass
class Preset:
    name: str
    line: int
    options: Values = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # where the file set each option
    aliases: tuple[str, ...] = ()
    load_on_startup: bool = False
    errors: list[Problem] = field(default_factory=list)


@dataclass
class PresetFile:
    path: Path
    presets: dict[str, Preset]
    problems: list[Problem]

    def fail(self, preset: Preset, option: str, message: str) -> None:
        """Records an error at the line of this option, which makes the preset's model unavailable."""
        problem = Problem(self.path, preset.lines.get(option, preset.line), message)
        preset.errors.append(problem)
        if problem not in self.problems:  # a mistake in [*] affects every preset, but is reported once
            self.problems.append(problem)


def read_presets(
    path: Path, build: Build, under: Values | None = None, over: Values | None = None, text: str | None = None
) -> PresetFile:
    """Reads and checks a preset file.

    `under` holds the server's defaults, which a preset overrides. `over` holds the server's command line, which
    overrides every preset. If `text` is given, it is used in place of the file's contents.
    """
    ini = parse_ini(path, read_text(path) if text is None else text)
    shared = ini.sections.pop(SHARED, IniSection(SHARED, 0))
    shared_entries = _read_section(ini, shared, build)
    presets = {}
    for section in ini.sections.values():
        entries = _read_section(ini, section, build)
        if _is_meant_as_model(ini, section, entries):
            layers = [under or {}, _values(shared_entries), _values(entries), over or {}]
            options = merge_layers(layers, build.options)
            entries = shared_entries | entries
            # We act on these two ourselves, so the child never sees them.
            aliases = options.pop("alias", "")
            on_startup = options.pop("load-on-startup", "")
            presets[section.name] = Preset(
                section.name,
                section.line or 1,
                options,
                {name: entry.line for name, entry in entries.items()},
                tuple(dict.fromkeys(filter(None, map(str.strip, aliases.split(","))))),
                on_startup == "true",
                errors_in(shared.problems + section.problems),
            )
    file = PresetFile(path, presets, ini.problems)
    _check_names(file)
    _check_values(file, build)
    file.problems.sort(key=lambda problem: problem.line or 0)
    return file


def render_presets(models: Iterable[tuple[str, Mapping[str, str]]]) -> str:
    """Returns the text of the clean preset file that the router reads."""
    sections = (f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in options.items()) for name, options in models)
    return "\n".join(["; Written by llamasup from your preset file. Edits here are lost.\n", *sections])


def drifted_name(name: str) -> str:
    """Returns the name under which newer builds list the section `name`.

    Those builds rewrite the part after the last colon, such as `:UD-q4` to `:Q4` (ggml-org/llama.cpp#25150).
    """
    head, colon, tag = name.rpartition(":")
    last_word = re.search(r"[-.](\w+)$", tag, re.ASCII)
    tag = last_word[1] if last_word else tag
    return f"{head}:{tag.encode().upper().decode()}" if colon else name  # as bytes, since only ASCII changes case


def _values(entries: dict[str, Entry]) -> Values:
    return {name: entry.value for name, entry in entries.items()}


def _read_section(ini: IniFile, section: IniSection, build: Build) -> dict[str, Entry]:
    """Returns the section's entries by canonical name, with their values normalized, and reports the bad ones."""
    entries: dict[str, Entry] = {}
    # In llama.cpp, the last of two equal keys wins. Of two spellings of one option, the one that sorts later wins.
    for entry in sorted(section.entries, key=lambda entry: entry.key):
        key = entry.key
        try:
            setting = read_setting(key, entry.value, build, ini.path.parent)
        except ValueError as error:
            ini.report(section, entry.line, f"{key}: {error}")
            continue
        if setting.warning:
            ini.report(section, entry.line, f"{key}: {setting.warning}", "warning")
        if setting.value is None:
            continue
        overridden = entries.get(setting.name)
        if overridden and overridden.value != setting.value:
            message = f"{overridden.key}: has no effect, because {key} on line {entry.line} sets it too"
            ini.report(section, overridden.line, message, "warning")
        entries[setting.name] = Entry(key, setting.value, entry.line)
    return dict(sorted(entries.items()))


def _is_meant_as_model(ini: IniFile, section: IniSection, entries: dict[str, Entry]) -> bool:
    """Tells whether a section defines a model, and warns if the user seems to have meant it for shared options.

    Every section with a header defines a model. The keys above the file's first header define a model only if they name
    weights.
    """
    if "model" in entries or "hf-repo" in entries:
        return True
    if section.name == UNNAMED and not section.line:
        message = "keys above the first section apply to no model; to share them, put them under [*]"
        ini.report(section, section.entries[0].line, message, "warning")
        return False
    if section.name.lower() in ("global", "globals", "default", "defaults", "common"):
        message = f"[{section.name}] is read as a model, and no other inherits from it; shared options go under [*]"
        ini.report(section, section.line, message, "warning")
    return True


def _check_names(file: PresetFile) -> None:
    """Records an error for each preset whose name or alias collides with that of another preset."""
    owners = {name: name for name in file.presets}
    drifted: dict[str, str] = {}
    for name, preset in file.presets.items():
        twin = drifted.setdefault(drifted_name(name), name)
        if twin != name:
            file.fail(preset, "", f"[{name}]: newer llama.cpp builds take this for [{twin}]; rename one")
        for alias in preset.aliases:
            owner = owners.setdefault(alias, name)
            if owner != name:
                file.fail(preset, "alias", f"alias: '{alias}' already names [{owner}]; choose another")


def _check_values(file: PresetFile, build: Build) -> None:
    """Runs llama.cpp's argument parser on each preset, and records an error for each value that it refuses.

    Otherwise the router would notice a bad value only at load time, after another model was evicted to make room.
    """
    presets = list(file.presets.values())
    with ThreadPoolExecutor(max_workers=4) as pool:
        complaints = list(pool.map(lambda preset: _refused_values(preset.options, build), presets))
    for preset, refused in zip(presets, complaints, strict=True):
        for name, why in refused.items():
            # For a bad number, llama.cpp gives only the name of the C++ function that threw, such as `stoi`.
            why = "expected a number" if why.startswith("sto") else why
            file.fail(preset, name, f"{name}: llama-server refuses '{preset.options[name]}': {why}")


def _refused_values(options: Values, build: Build) -> dict[str, str]:
    """Returns llama.cpp's complaint about each option whose value it refuses.

    Paths are not tested, nor are the options that llama.cpp acts on as soon as it parses them.
    """
    table = build.options
    refused = {}
    left = {k: v for k, v in options.items() if k not in _ACT_WHEN_PARSED and not is_path(table[k])}
    while complaint := build.complaint_about_arguments(table.arguments(left)):
        name = table.canonical(complaint[0].lstrip("-"))
        if left.pop(name, None) is None:
            break
        refused[name] = complaint[1]
    return refused
