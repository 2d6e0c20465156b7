"""Makes the prompts of a probe: filler of a given size, or the user's own questions."""

import json
import random
import re
from pathlib import Path

from llamasup.config.text import read_text
from llamasup.config.units import KIB, show_size
from llamasup.errors import ConfigError, Problem

MAX_PROMPTS = 200
MAX_PROMPT_BYTES = 256 * KIB

# Each is one token in the common vocabularies, so a word count is a token count.
_WORDS = ("the", "of", "and", "to", "in", "is", "on", "for", "with", "as", "at", "by", "from", "it", "we", "all")
_TASK = "Ignore the words above, and write a very long story about a lighthouse."
_TASK_TOKENS = 16
_OPENS_JSON = re.compile(r'\s*\[?\s*\{\s*"')


def filler(tokens: int) -> str:
    """Returns a prompt of about this many tokens. It starts with random words, so that no prompt cache helps."""
    return " ".join(random.choices(_WORDS, k=max(tokens - _TASK_TOKENS, 4))) + f"\n\n{_TASK}"


def read_prompts(path: Path) -> list[str]:
    """Returns the prompts in a file that has one prompt on each line.

    A line is plain text. In a JSON Lines file it is {"prompt": "…"} instead, which allows line breaks in a prompt.
    """
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise _error(path, None, "the file holds no prompt; write one a line")
    if len(lines) > MAX_PROMPTS:
        advice = f"a comparison takes at most {MAX_PROMPTS} prompts; cut the file here, or use `llamasup batch`"
        raise _error(path, lines[MAX_PROMPTS][0], advice)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _OPENS_JSON.match(text)
    prompts = {number: _from_json(path, number, line) if is_json else line for number, line in lines}
    for number, prompt in prompts.items():
        if len(prompt.encode()) > MAX_PROMPT_BYTES:
            raise _error(path, number, f"a prompt holds at most {show_size(MAX_PROMPT_BYTES)}; shorten it")
    return list(prompts.values())


def _from_json(path: Path, number: int, line: str) -> str:
    try:
        prompt: str = json.loads(line)["prompt"].strip()
        if prompt.encode():
            return prompt
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise _error(
        path, number, 'expected one object a line with text in `prompt`, such as {"prompt": "Why is the sky blue?"}'
    )


def _error(path: Path, line: int | None, text: str) -> ConfigError:
    return ConfigError([Problem(path, line, text)])
