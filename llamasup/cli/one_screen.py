"""Fits sections of rows into one screen. A last line counts the items that did not fit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from llamasup.cli.output import plain
from llamasup.config.units import show_count

LINES_OF_A_ROW = 2

_GAP = "  "
_INDENT = "  "
_CUT_MARK = " ..."


class Row(NamedTuple):
    cells: Sequence[object]  # the last is free text, and the others are aligned
    style: str = ""
    things: int = 1  # how many items, such as requests or models, this row represents


@dataclass(frozen=True, eq=False)
class ScreenSection:
    rows: Sequence[Row]  # the most important first
    noun: str
    plural: str | None = None
    headings: Sequence[str] = ()  # without them, each row is a sentence
    total: int | None = None  # the number of items, including any that have no row; None if the rows cover them all

    def describe_rest(self, shown: int) -> str | None:
        """Returns how many items the first `shown` rows leave out, as in `3 requests`, or None if they show all."""
        total = sum(row.things for row in self.rows) if self.total is None else self.total
        rest = total - sum(row.things for row in self.rows[:shown])
        return show_count(rest, self.noun, self.plural) if rest > 0 else None


class Screen:
    """Lays out a title and sections for a console. `pointer` is the sentence that says how to see everything."""

    def __init__(self, console: Console, title: str, sections: Sequence[ScreenSection], pointer: str) -> None:
        self._console = console
        self._title = title
        self._sections = sections
        self._pointer = pointer
        self._all_rows = {section: len(section.rows) for section in sections}

    def whole(self) -> list[Text]:
        """Returns the lines of every row, however many they are."""
        return self._lines(self._all_rows, is_spaced=True, may_cut=False)

    def within(self, height: int, claims: Iterable[tuple[ScreenSection, int | None]]) -> list[Text]:
        """Returns at most `height` lines.

        If not everything fits, `claims` decides which rows are shown. Each claim is a section and a number of rows, or
        None for all its rows. The claims are granted in order, as far as there is room.
        """
        whole = self.whole()
        if len(whole) <= height:
            return whole
        shown = dict.fromkeys(self._sections, 0)
        for section, most in claims:
            for count in range(shown[section] + 1, len(section.rows[:most]) + 1):
                if len(self._lines(shown | {section: count})) > height:
                    break
                shown[section] = count
        spaced = self._lines(shown, is_spaced=True)
        return spaced if len(spaced) <= height else self._lines(shown)[:height]

    def _lines(self, shown: dict[ScreenSection, int], *, is_spaced: bool = False, may_cut: bool = True) -> list[Text]:
        lines = self._wrapped(plain(self._title, "bold"))
        has_cut = False
        for section, count in shown.items():
            if count and is_spaced and section.headings:
                lines.append(Text())
            for text in self._texts(section, count):
                wrapped = self._wrapped(text)
                if may_cut and len(wrapped) > LINES_OF_A_ROW:
                    wrapped = self._cut(wrapped)
                    has_cut = True
                lines += wrapped
        rests = list(filter(None, (section.describe_rest(count) for section, count in shown.items())))
        sentences = [f"Not shown: {', '.join(rests)}."] if rests else []
        if has_cut or shown != self._all_rows:
            sentences.append(self._pointer)
        if sentences:
            lines += self._wrapped(plain(" ".join(sentences), "dim"))
        return lines

    def _texts(self, section: ScreenSection, count: int) -> Iterator[Text]:
        """Yields the section's headings and its first `count` rows, or nothing if there is no row to show.

        A first cell that is too wide to fit beside the other aligned columns is put on a line of its own, above the
        rest of its row.
        """
        rows = section.rows[:count]
        if not (rows and section.headings):
            yield from (plain(row.cells[0], row.style) for row in rows)
            return
        grid = [[plain(cell, row.style) for cell in row.cells] for row in (Row(section.headings, "bold"), *rows)]
        names, *figures, _ = zip(*grid, strict=True)
        widths = [max(cell.cell_len for cell in column) for column in figures]
        room = self._console.width - sum(len(_GAP) + width for width in widths)
        name_width = max((name.cell_len for name in names if name.cell_len <= room), default=0)
        for name, *cells in grid:
            if name.cell_len > name_width:
                yield name
                name = Text()
            for cell, width in zip([name, *cells[:-1]], [name_width, *widths], strict=True):
                cell.pad_right(width - cell.cell_len)
            yield Text(_GAP).join([name, *cells])

    def _wrapped(self, text: Text) -> list[Text]:
        text.rstrip()
        if text.cell_len <= self._console.width:
            return [text]
        first, *others = text.wrap(self._console, max(self._console.width - len(_INDENT), 1), overflow="fold")
        lines = [first, *(Text(_INDENT) + line for line in others)]
        for line in lines:
            line.rstrip()
        return lines

    def _cut(self, lines: list[Text]) -> list[Text]:
        """Shortens a wrapped row to `LINES_OF_A_ROW` lines, and marks the cut.

        The cut is made between words, since part of one name could be mistaken for another name.
        """
        *kept, last = lines[:LINES_OF_A_ROW]
        while last and last.cell_len + len(_CUT_MARK) > self._console.width:
            last = last[: max(last.plain.rfind(" "), 0)]
        return [*kept, last + _CUT_MARK]
