"""Finding stop strings in a text that comes in pieces."""

from collections.abc import Callable, Sequence


class StopStrings:
    """Matches stop strings both in the visible text, and in that text with its special tokens spelled out."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.found: str | None = None
        self._held = ""  # The text that may turn out to start a stop string, hidden tokens included.
        self._visible: list[int] = []  # The positions in it that are not hidden.

    def add(self, text: str, hidden: str, is_last: bool) -> str:
        """Append `text` and then `hidden`. Returns the visible text that is now sure to come before any stop string."""
        self._visible += range(len(self._held), len(self._held) + len(text))
        self._held += text + hidden
        end, self.found = self._earliest(str.find)
        if not (self.found or is_last):
            end, _ = self._earliest(partial_match)
        sure = "".join(self._held[position] for position in self._visible if position < end)
        self._held, self._visible = self._held[end:], [position - end for position in self._visible if position >= end]
        return sure

    def _earliest(self, find: Callable[[str, str], int]) -> tuple[int, str | None]:
        """The first position in the held text at which `find` finds a stop string, and which. Or else its length."""
        found: list[tuple[int, str | None]] = [(len(self._held), None)]
        for positions in (range(len(self._held)), self._visible):
            text = "".join(self._held[position] for position in positions)
            found += ((positions[start], string) for string in self._strings if (start := find(text, string)) >= 0)
        return min(found)


def partial_match(text: str, string: str) -> int:
    """Where the longest suffix of `text` that begins `string` starts, or -1."""
    starts = range(max(len(text) - len(string), 0), len(text))
    return next((start for start in starts if string.startswith(text[start:])), -1)
