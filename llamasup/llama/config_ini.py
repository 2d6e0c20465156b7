"""Reads llama.cpp's own config.ini. Since 1.0 every llama.cpp program reads it, and no switch turns that off.

The file's options become defaults for every preset, so that the memory guard and `llamasup presets` see them. The
user's file is then hidden from llama.cpp. The system-wide file cannot be hidden, so an option that must not be set
there is overridden if possible, and is an error otherwise.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from llamasup.config.text import read_text
from llamasup.errors import ConfigError, Problem
from llamasup.llama.build import Build
from llamasup.llama.environment import MODEL_VARIABLES, SYSTEM_CONFIG_INI, user_config_folder
from llamasup.llama.ini import SHARED, UNNAMED, Entry, parse_ini
from llamasup.llama.options import Values
from llamasup.llama.settings import RESERVED, read_setting

# The system's config.ini may set these reserved options: a router's command line overrides them, or they do no harm.
_HARMLESS = frozenset(
    {"host", "port", "models-preset", "models-max", "models-autoload", "timeout", "offline", "slots", "hf-token"}
)


@dataclass
class Defaults:
    options: Values = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def read_defaults(build: Build) -> Defaults:
    """Returns the options that the system's and the user's config.ini set.

    The result has a warning for each option, which says whether the option applies to the presets or is ignored. It
    raises a ConfigError if the system's file sets an option that llamasup's routers cannot run with.
    """
    defaults = Defaults()
    for path in (SYSTEM_CONFIG_INI, user_config_folder(build.env) / "llama.cpp" / "config.ini"):
        if os.access(path, os.R_OK) and build.reads_config_ini:
            sections = parse_ini(path, read_text(path)).sections
            entries = [entry for name in (SHARED, UNNAMED) if name in sections for entry in sections[name].entries]
            for entry in entries:
                if entry.key in build.options:  # other keys are meant for llama.cpp's other programs
                    _add_default(defaults, path, entry, build)
    return defaults


def _add_default(defaults: Defaults, path: Path, entry: Entry, build: Build) -> None:
    """Adds `entry` to the defaults if it can be used. It always adds a warning that says whether the entry applies."""
    option = build.options[entry.key]
    if path == SYSTEM_CONFIG_INI and option.name in RESERVED - _HARMLESS:
        text = f"{entry.key}: llama.cpp would apply this to llamasup's routers. Move it to a user's own config.ini."
        raise ConfigError([Problem(path, entry.line, text)])
    if option.env in MODEL_VARIABLES or option.name in ("alias", "load-on-startup"):
        note = "ignored, because each preset names its own model"
    else:
        try:
            setting = read_setting(entry.key, entry.value, build, path.parent)
        except ValueError as error:
            note = f"ignored: {error}"
        else:
            note = setting.warning or "applies to every preset that does not set it"
            if setting.value is not None:
                defaults.options[setting.name] = setting.value
    defaults.problems.append(Problem(path, entry.line, f"{entry.key}: {note}", "warning"))
