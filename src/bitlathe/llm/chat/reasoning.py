"""The reasoning before an answer. Some models mark it with special tokens, which a text would leave out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, TypeAlias

Marks: TypeAlias = Mapping[tuple[int, ...], Sequence[int]]  # From a run of tokens to those that are shown for it.

OPEN, CLOSE = "<think>", "</think>"  # As most models write them.


class Thinking(Enum):
    """Where a prompt leaves its reply."""

    OVER = auto()
    POSSIBLE = auto()
    BEGUN = auto()


@dataclass(frozen=True, slots=True)
class Reasoning:
    """How a model marks its reasoning."""

    opening: str
    closing: str
    answers: tuple[str, ...] = ()  # What comes before an answer, if anything must. The first is the usual one.

    @property
    def shown(self) -> dict[str, str]:
        return {self.opening: OPEN, self.closing: CLOSE} | dict.fromkeys(self.answers, "")


PLAIN: Final = Reasoning(OPEN, CLOSE)
# Every mark of these starts with a special token.
SPECIAL: Final = (
    Reasoning(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    ),
    Reasoning("<|channel>thought", "<channel|>"),  # Gemma 4
    Reasoning("[THINK]", "[/THINK]"),  # Ministral 3
)


def without_reasoning(answer: str) -> str:
    return answer.split(CLOSE, 1)[-1] if answer.startswith(OPEN) else answer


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
