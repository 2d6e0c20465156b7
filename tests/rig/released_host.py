"""A host's config and state folder as a release left them, stored as text that names no machine and no time."""

import re
import sqlite3
import time
from contextlib import closing

from tests.rig.hub import put_in_cache
from tests.rig.parts import TINY, llama_server
from tests.rig.surface import RELEASED

FOLDER = RELEASED / "host"
KEY = "the-key-of-the-release"
REPOSITORY = "org/m"
_DAY = 86400
_PRAGMAS = ("auto_vacuum", "journal_mode", "user_version")


def fill_hub(daemon):
    put_in_cache(daemon.folder / "hub", REPOSITORY, {"m-Q8_0.gguf": TINY})


def store(daemon, upstream):
    """Copies a stopped daemon's files. A link becomes a .link file, and a database its SQL."""
    ours = [daemon.config_file, daemon.folder / "keys", *daemon.folder.glob("*.ini"), *daemon.state.rglob("*")]
    now = int(time.time())

    def as_offset(found):
        return f"@NOW{int(found[0]) - now:+}@" if abs(int(found[0]) - now) < 400 * _DAY else found[0]

    for path in ours:
        if path.is_dir() or path.name == "lock":
            continue
        suffix, text = _as_text(path)
        for placeholder, value in _placeholders(daemon, upstream).items():
            text = text.replace(value, placeholder)
        copy = FOLDER / f"{path.relative_to(daemon.folder)}{suffix}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"(?<![\w.])\d{10}\b", as_offset, text))


def restore(daemon, upstream):
    """Puts the stored files in a daemon's folder, as if the release had stopped a moment ago."""
    fill_hub(daemon)
    now = int(time.time())
    for copy in FOLDER.rglob("*"):
        if copy.is_dir():
            continue
        text = re.sub(r"@NOW([+-]\d+)@", lambda found: str(now + int(found[1])), copy.read_text())
        for placeholder, value in _placeholders(daemon, upstream).items():
            text = text.replace(placeholder, value)
        path = daemon.folder / copy.relative_to(FOLDER)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".link":
            path.with_suffix("").symlink_to(text)
        elif path.suffix == ".sql":
            with closing(sqlite3.connect(path.with_suffix(""))) as sql:
                sql.executescript(text)
        else:
            path.write_text(text)


def _placeholders(daemon, upstream):
    return {
        "@FOLDER@": str(daemon.folder),
        "@LLAMA_SERVER@": str(llama_server()),
        "@TINY@": str(TINY),
        "@UPSTREAM@": upstream.url,
        "@LISTEN@": f"127.0.0.1:{daemon.port}",
    }


def _as_text(path):
    """Returns the suffix that the copy gets, and its text."""
    if path.is_symlink():
        return ".link", str(path.readlink())
    if path.suffix == ".slot":
        return "", "This stands in for megabytes that only llama.cpp reads.\n"
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as sql:
            pragmas = [f"PRAGMA {name} = {sql.execute(f'PRAGMA {name}').fetchone()[0]};" for name in _PRAGMAS]
            return ".sql", "\n".join([*pragmas, *sql.iterdump(), ""])
    return "", path.read_text()
