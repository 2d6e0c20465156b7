"""Why policy decided what it did. Logs, status and errors all show the same sentence."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reason:
    code: str
    text: str

    def __str__(self) -> str:
        return self.text


def backoff_seconds(failures: int, first: float, longest: float) -> float:
    """Doubles with each failure in a row, from `first` up to `longest`."""
    return min(longest, first * 2.0 ** min(failures - 1, 30)) if failures > 0 else 0
