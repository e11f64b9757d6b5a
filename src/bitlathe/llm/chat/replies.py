"""What a chat's reply may consist of: its grammar, and the reader that takes it apart as it streams."""

from dataclasses import dataclass
from typing import NamedTuple

from bitlathe.llm.chat.calls import GENERIC, CallFormat
from bitlathe.llm.chat.reasoning import CLOSE, OPEN, PLAIN, Reasoning, Thinking
from bitlathe.llm.chat.tools import ToolCall, Tools
from bitlathe.llm.constraints import Constraint, Grammar
from bitlathe.llm.stops import partial_match


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """Any reasoning, then any answer, then any calls. The default is plain text."""

    thinking: Thinking = Thinking.OVER
    reasoning: Reasoning = PLAIN
    tools: Tools | None = None
    calls: CallFormat = GENERIC

    @property
    def constrains_calls(self) -> bool:
        return bool(self.tools and (self.tools.is_required or self.tools.is_strict))

    def rule(self, grammar: Grammar, constraint: Constraint | None) -> str:
        """Reasoning is free, and the `constraint` is on the answer alone."""
        tools, marks, trigger = self.tools, self.reasoning, self.calls.triggers[0]
        before = grammar.literal(marks.answers[0]) if marks.answers else ""
        if tools and tools.is_required:
            body = grammar.rule(self.calls.rule(grammar, tools))
        elif constraint:
            calls = [self.calls.rule(grammar, tools)] if tools else []
            body = grammar.rule(f"{before} {constraint.rule(grammar)}", *calls)
        else:
            assert tools, "without tools or a constraint there is no grammar"
            calls_later = f"{grammar.until(trigger)} {self.calls.rule(grammar, tools, is_triggered=True)}"
            body = grammar.rule(f"{before} {grammar.text(trigger)}", calls_later)
        if self.thinking is Thinking.OVER:
            return body
        thought = grammar.rule(rf"{grammar.until(marks.closing, CLOSE)} /\n{{1,2}}/?")
        if self.thinking is Thinking.BEGUN:
            return f"{thought} {body}"
        return f"({grammar.literal(marks.opening)} {thought})? {body}"


class Parts(NamedTuple):
    reasoning: str
    answer: str
    calls: list[ToolCall]


class ReplyReader:
    """Holds back only what may turn out to be a mark or the space around one, and calls until the reply ends."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._thinking, self._held = form, form.thinking, ""
        self._is_after_mark = form.thinking is Thinking.BEGUN  # Line breaks are then no part of the text.
        self._is_calling, self._gap = False, ""  # The space before what may be calls is text if they are none.

    def add(self, text: str, is_last: bool) -> Parts:
        self._held += text
        reasoning = answer = ""
        if self._thinking is Thinking.POSSIBLE:
            if (start := self._held.lstrip()).startswith(OPEN):
                self._thinking, self._held, self._is_after_mark = Thinking.BEGUN, start.removeprefix(OPEN), True
            elif is_last or not OPEN.startswith(start):
                self._thinking = Thinking.OVER
        if self._thinking is Thinking.BEGUN:
            reasoning, is_closed = self._take_until((CLOSE,), is_last)
            if is_closed:
                self._thinking, self._held, self._is_after_mark = Thinking.OVER, self._held.removeprefix(CLOSE), True
        tools = self._form.tools
        if self._thinking is Thinking.OVER and not self._is_calling:
            answer, self._is_calling = self._take_until(self._form.calls.triggers if tools else (), is_last)
        if not (is_last and self._is_calling and tools):
            return Parts(reasoning, answer, [])
        calls, rest = self._form.calls.read(self._gap + self._held, tools)
        return Parts(reasoning, answer + rest, calls)

    def _take_until(self, marks: tuple[str, ...], is_last: bool) -> tuple[str, bool]:
        """The text that is sure to come before the first of the marks, and whether one has come."""
        held = self._held.lstrip("\n") if self._is_after_mark else self._held
        found = [at for mark in marks if (at := held.find(mark)) >= 0]
        begun = [] if is_last else [at for mark in marks if (at := partial_match(held, mark)) >= 0]
        end = min(found or begun or [len(held)])
        text = held[:end].rstrip() if found or (marks and not is_last) else held[:end]
        self._held, self._gap = (held[end:], held[len(text) : end]) if found else (held[len(text) :], "")
        self._is_after_mark &= not text
        return text, bool(found)
