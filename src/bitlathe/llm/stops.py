"""Finding stop strings in a text that comes in pieces."""

from collections.abc import Callable, Sequence


class StopStrings:
    """Matches stop strings both in the visible text, and in that text with its special tokens spelled out."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.is_found, self._strings = False, strings
        self._held = ""  # The text that may turn out to start a stop string, hidden tokens included.
        self._visible: list[int] = []  # The positions in it that are not hidden.

    def add(self, text: str, hidden: str, is_last: bool) -> str:
        """Append `text` and then `hidden`. Returns the visible text that is now sure to come before any stop string."""
        self._visible += range(len(self._held), len(self._held) + len(text))
        self._held += text + hidden
        end = self._earliest(str.find)
        self.is_found = end < len(self._held)
        if not (self.is_found or is_last):
            end = self._earliest(_partial_match)
        sure = "".join(self._held[position] for position in self._visible if position < end)
        self._held, self._visible = self._held[end:], [position - end for position in self._visible if position >= end]
        return sure

    def _earliest(self, find: Callable[[str, str], int]) -> int:
        """The first position in the held text at which `find` finds a stop string, or else the text's length."""
        found = [len(self._held)]
        for positions in (range(len(self._held)), self._visible):
            text = "".join(self._held[position] for position in positions)
            found += (positions[start] for string in self._strings if (start := find(text, string)) >= 0)
        return min(found)


def _partial_match(text: str, string: str) -> int:
    """Where the longest suffix of `text` that begins `string` starts, or -1."""
    return next((start for start in range(len(text)) if string.startswith(text[start:])), -1)
