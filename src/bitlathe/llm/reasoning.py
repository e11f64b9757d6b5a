"""The reasoning before an answer. Some models mark it with special tokens, which a text would leave out."""

from collections.abc import Mapping, Sequence
from typing import Final, TypeAlias

Marks: TypeAlias = Mapping[tuple[int, ...], Sequence[int]]  # From a run of tokens to those that are shown for it.

_OPEN, _CLOSE = "<think>", "</think>"  # As most models write them.
# Each model's marks, and what is shown for them. Every mark starts with a special token.
SPELLINGS: Final = (
    {  # gpt-oss
        "<|channel|>analysis<|message|>": _OPEN,
        "<|end|><|start|>assistant<|channel|>final<|message|>": _CLOSE,
        "<|channel|>final<|message|>": "",
    },
    {"<|channel>thought": _OPEN, "<channel|>": _CLOSE},  # Gemma 4
    {"[THINK]": _OPEN, "[/THINK]": _CLOSE},  # Ministral 3
)


def without_reasoning(answer: str) -> str:
    return answer.split(_CLOSE, 1)[-1] if answer.startswith(_OPEN) else answer


class MarkStream:
    """Replaces the marks in tokens as they come, holding back those that may turn out to be one."""

    def __init__(self, marks: Marks) -> None:
        self._marks, self._held = marks, tuple[int, ...]()

    def add(self, tokens: Sequence[int], is_last: bool) -> list[int]:
        shown: list[int] = []
        for token in tokens:
            held = *self._held, token
            while held and not any(mark[: len(held)] == held for mark in self._marks):
                shown.append(held[0])
                held = held[1:]
            shown += self._marks.get(held, ())
            self._held = () if held in self._marks else held
        return [*shown, *self._held] if is_last else shown
