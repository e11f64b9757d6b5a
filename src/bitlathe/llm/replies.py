"""A sequence's new tokens as text, and for a chat as reasoning, an answer and tool calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from bitlathe.llm.chat.reasoning import CLOSE, OPEN, MarkStream
from bitlathe.llm.chat.replies import ReplyForm, ReplyReader
from bitlathe.llm.chat.tools import ToolCall
from bitlathe.llm.continuation import Continuation
from bitlathe.llm.stops import StopStrings
from bitlathe.llm.text_stream import TextStream
from bitlathe.llm.tokenizer import Tokenizer

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Generation:
    """All that follows a prompt, or in a stream what one token adds to it."""

    text: str  # Without special tokens, the ending token or a stop string. Empty if the model has no tokenizer.
    tokens: list[int]  # The new ones only, including one that ended the text.
    logprobs: list[dict[int, float]] | None = None  # For each token: the likeliest in order, and the token itself.
    finish_reason: FinishReason | None = None  # None if more is to come.
    index: int = field(default=0, compare=False)  # The reply's place in its list.
    # The parts of `text`.
    reasoning: str = field(default="", repr=False)
    answer: str = field(default="", repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to be added to a chat."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": [call.as_json() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.answer} | {key: each for key, each in optional.items() if each}


def joined(pieces: Sequence[Generation]) -> Generation:
    """Join one reply's streamed pieces into a whole generation."""
    last, tokens = pieces[-1], [token for piece in pieces for token in piece.tokens]
    logprobs = None if last.logprobs is None else [each for piece in pieces for each in piece.logprobs or ()]
    text, reasoning, answer = map("".join, zip(*((p.text, p.reasoning, p.answer) for p in pieces), strict=True))
    return Generation(text, tokens, logprobs, last.finish_reason, last.index, reasoning, answer, last.tool_calls)


class Reply:
    """Turns a sequence's tokens into text while another thread may extend it, and cancels it at a stop string."""

    def __init__(
        self, sequence: Continuation, tokenizer: Tokenizer, index: int, is_midway: bool, form: ReplyForm | None
    ) -> None:
        """A chat's reply has a `form`."""
        self.sequence, self.is_finished, self.stops = sequence, False, StopStrings(sequence.sampling.stop)
        self._index, self._position, self._echoes = index, sequence.prompt_length, sequence.sampling.echo
        # A constraint counts a leading space, so it must not be dropped.
        self._text = TextStream(tokenizer, is_midway or bool(sequence.guide)) if tokenizer.exists else None
        self._marks = MarkStream(tokenizer.reasoning_marks if form else {})
        self._tokenizer, self._reader = tokenizer, ReplyReader(form or ReplyForm())
        self.reasoned = 0  # Its tokens up to the last of its reasoning.
        self._markers = OPEN + CLOSE + (form.calls.spelled if form.tools else "") if form else ""

    @property
    def generated(self) -> int:
        """The new tokens that its pieces have had."""
        return self._position - self.sequence.prompt_length

    def new_pieces(self) -> Iterator[Generation]:
        """A piece for an echo, and for each token that has come since the last call. If none can, one is empty."""
        sequence = self.sequence
        failure, is_scored, end = sequence.failure, sequence.scored == sequence.prompt_length, len(sequence.tokens)
        if self._echoes and is_scored:
            self._echoes, prompt = False, sequence.tokens[: sequence.prompt_length]
            text = self._tokenizer.decode(prompt, spells_special=True) if self._text else ""
            yield Generation(text, prompt, self._logprobs(range(len(prompt))), None, self._index, answer=text)
        while is_scored and not self.is_finished and (self._position < end or sequence.ending(end)):
            start, self._position = self._position, min(self._position + 1, end)
            yield self._piece(range(start, self._position))
        if failure and not self.is_finished:  # Steps may have run on past a stop string.
            raise failure

    def _logprobs(self, positions: range) -> list[dict[int, float]] | None:
        return None if self.sequence.sampling.logprobs is None else [self.sequence.logprobs[at] for at in positions]

    def _piece(self, positions: range) -> Generation:
        sequence, tokenizer = self.sequence, self._tokenizer
        ending: FinishReason | None = sequence.ending(positions.stop)
        tokens, is_end_token = (
            sequence.tokens[positions.start : positions.stop],
            any(map(sequence.is_end_token, positions)),
        )
        text = self._shown(self._marks.add([] if is_end_token else tokens, bool(ending)), bool(ending))
        if sequence.sampling.stop:
            hidden = (t for t in tokens if is_end_token or (tokenizer.is_special(t) and not self._marker(t)))
            spelling = b"".join(map(tokenizer.token_bytes, hidden)).decode(errors="replace")
            text = self.stops.add(text, spelling, bool(ending))
            if self.stops.found:
                ending, sequence.is_cancelled = "stop", True
        self.is_finished = ending is not None
        reasoning, answer, calls = self._reader.add(text, self.is_finished)
        self.reasoned = self.generated if reasoning else self.reasoned
        ending = "tool_calls" if calls and ending == "stop" else ending
        return Generation(text, tokens, self._logprobs(positions), ending, self._index, reasoning, answer, calls)

    def _shown(self, tokens: list[int], is_last: bool) -> str:
        if not self._text:
            return ""
        pieces = (self._marker(token) or self._text.add([token]) for token in tokens)
        return "".join(pieces) + (self._text.add([], is_last) if is_last else "")

    def _marker(self, token: int) -> str:
        """The spelling of a special token that marks reasoning or calls. Such a one is shown."""
        if not (self._markers and self._tokenizer.is_special(token)):
            return ""
        spelling = self._tokenizer.decode([token], spells_special=True)
        return spelling if spelling in self._markers else ""
