"""Parses llama.cpp's preset files as llama.cpp does, but also accepts some harmless things that llama.cpp refuses."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llamasup.errors import Problem

SHARED = "*"
UNNAMED = "default"  # llama.cpp's name for the keys above the first section

_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_PAIR = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)\s*=(.*)", re.ASCII)
_COMMENT = re.compile(r"[;#]")


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    line: int


@dataclass
class IniSection:
    name: str
    line: int
    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


@dataclass
class IniFile:
    path: Path
    sections: dict[str, IniSection] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def report(
        self, section: IniSection, line: int, message: str, severity: Literal["error", "warning"] = "error"
    ) -> None:
        """Records a problem, both for its section and for the file."""
        problem = Problem(self.path, line, message, severity)
        section.problems.append(problem)
        self.problems.append(problem)


def parse_ini(path: Path, text: str) -> IniFile:
    file = IniFile(path)
    section = IniSection(UNNAMED, line=0)
    file.sections[UNNAMED] = section
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if line.startswith("["):
            section = _open_section(file, line, number)
        elif line and not _COMMENT.match(line):
            _add_entry(file, section, line, number)
    if not (file.sections[UNNAMED].entries or file.sections[UNNAMED].line):
        del file.sections[UNNAMED]
    return file


def _open_section(file: IniFile, line: str, number: int) -> IniSection:
    header = _HEADER.fullmatch(line)
    name = header[1].strip() if header else line[1:].partition("]")[0].strip()
    section = IniSection(name, number)
    if not header or not name or not name.isprintable():
        file.report(section, number, "a section starts with a name in brackets, alone on its line: [name]")
    earlier = file.sections.get(name)
    if earlier and (earlier.line or earlier.entries):
        message = f"[{name}] replaces all of the section on line {earlier.line or 1}; merge them, or rename one"
        file.report(section, number, message, "warning")
    if name:
        file.sections[name] = section
    return section


def _add_entry(file: IniFile, section: IniSection, line: str, number: int) -> None:
    pair = _PAIR.fullmatch(re.sub(r"^([^=\s]+)\s+=", r"\1=", line))
    if not pair:
        key, *rest = re.split(r"[\s:]+", _COMMENT.split(line)[0].strip(), maxsplit=1)
        fix = f"{key.lstrip('-')[:40]} = {''.join(rest)[:40] or 'true'}"
        file.report(section, number, f"expected `key = value`, such as `{fix}`")
        return
    key = pair[1]
    value, *comment = _COMMENT.split(pair[2], maxsplit=1)
    if comment and comment[0].strip() and _looks_cut(value):
        message = f"{key}: ';' and '#' start a comment, so the value is only '{value.strip()}'"
        file.report(section, number, message, "warning")
    if value.rstrip().endswith(" \\"):
        file.report(section, number, f"{key}: a value cannot go on over several lines; join them")
    elif key != "version":  # reserved by llama.cpp, and without meaning
        section.entries.append(Entry(key, value.strip(), number))


def _looks_cut(value: str) -> bool:
    """Tells whether a `;` or `#` seems to have cut `value` short, and was not meant to start a comment.

    That is likely if no space comes before the `;` or `#`, or if `value` leaves a double quote or a brace open.
    """
    return not value[-1:].isspace() or value.count('"') % 2 == 1 or value.count("{") != value.count("}")
