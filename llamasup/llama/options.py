"""Finds out which options a llama.cpp program takes, by parsing its `--help`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

# Option values by canonical name. A flag's value is "true" or "false".
Values = dict[str, str]

_ENTRY = re.compile(r"((?:--?\w[\w.-]*,\s+)*--?\w[\w.-]*)(?: (\S.*?))?(?:\s{2,}.*)?")
_DEFAULT = re.compile(r"\(default: (\d+)\)")
_ENV = re.compile(r"\(env: (\w+)\)")
_PICKS_A_MODEL = re.compile(r"can\s+download\s+weights")


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    negative_flags: tuple[str, ...] = ()
    hint: str = ""  # the placeholder for the value, such as N or FNAME; a flag has none
    env: str | None = None
    preset_only: bool = False
    default: str = ""  # set only if the help gives the default as a number
    picks_a_model: bool = False  # whether it is a shortcut for a model and its settings, such as --gpt-oss-20b-default

    @property
    def name(self) -> str:
        return self.flags[-1].lstrip("-")

    @property
    def is_flag(self) -> bool:
        return not self.hint

    @property
    def takes_two_values(self) -> bool:
        return bool(re.fullmatch(r"[A-Z_]+ [A-Z_]+", self.hint))

    def spellings(self) -> Iterator[tuple[str, bool]]:
        """Yields each key that a preset may use for this option, and whether that key negates it."""
        yield from ((flag.lstrip("-"), False) for flag in self.flags)
        yield from ((flag.lstrip("-"), True) for flag in self.negative_flags)
        if self.env:
            yield self.env, False
            if self.negative_flags:
                yield self.env.replace("LLAMA_ARG_", "LLAMA_ARG_NO_"), True

    def arguments(self, value: str) -> list[str]:
        """Returns the command-line words that give the option this value.

        There are none for an option that only presets take, or for a false flag that has no negative form.
        """
        if self.preset_only:
            return []
        if not self.is_flag:
            return [self.flags[-1], value]
        return [self.flags[-1]] if value == "true" else list(self.negative_flags[-1:])


class OptionTable:
    """Finds an option by any of its spellings."""

    def __init__(self, options: Iterable[Option]) -> None:
        self._by_key: dict[str, tuple[Option, bool]] = {}
        for option in options:
            self.add(option)

    def add(self, option: Option) -> None:
        self._by_key |= {key: (option, negated) for key, negated in option.spellings()}

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def __getitem__(self, key: str) -> Option:
        return self._by_key[key][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def negates(self, key: str) -> bool:
        return self._by_key[key][1]

    def canonical(self, key: str) -> str:
        """Returns this build's name for an option, or `key` itself if the build lacks the option.

        Builds rename options, and keep the old name as a spelling.
        """
        return self[key].name if key in self else key

    def arguments(self, values: Mapping[str, str]) -> list[str]:
        return [word for name, value in values.items() if name in self for word in self[name].arguments(value)]


def parse_help(text: str) -> OptionTable:
    options = []
    for block in re.split(r"\n(?=-)", text):
        entry = _ENTRY.fullmatch(block.partition("\n")[0].rstrip())
        if not entry:
            continue
        flags = re.split(r",\s+", entry[1])
        hint = entry[2] or ""
        # Negative flags follow the last long positive flag, as in `--repack, -nr, --no-repack`. A flag with no positive
        # form, such as `--no-host`, does not count as negative.
        positives = [n for n, flag in enumerate(flags) if flag.startswith("--") and not flag.startswith("--no-")]
        split = positives[-1] + 1 if positives and not hint and flags[-1].startswith("--no-") else len(flags)
        env = _ENV.search(block)
        default = _DEFAULT.search(block)
        option = Option(
            flags=tuple(flags[:split]),
            negative_flags=tuple(flags[split:]),
            hint=hint,
            env=env[1] if env else None,
            default=default[1] if default else "",
            picks_a_model=not hint and bool(_PICKS_A_MODEL.search(block)),
        )
        options.append(option)
    return OptionTable(options)
