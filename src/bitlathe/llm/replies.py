"""Incremental detokenisation: a sequence's new tokens as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bitlathe.errors import ModelError
from bitlathe.llm.continuation import Continuation, FinishReason
from bitlathe.llm.reasoning import MarkStream
from bitlathe.llm.stops import StopStrings
from bitlathe.llm.tokenizer import TextStream, Tokenizer


@dataclass(frozen=True, slots=True)
class Generation:
    """All that follows a prompt, or in a stream what one token adds to it."""

    text: str  # Without special tokens, the ending token or a stop string. Empty if the model has no tokenizer.
    tokens: list[int]  # The new ones only, including one that ended the text.
    logprobs: list[dict[int, float]] | None = None  # For each token: the likeliest in order, and the token itself.
    finish_reason: FinishReason | None = None  # None if more is to come.
    index: int = field(default=0, compare=False)  # The prompt's place in its list.


def joined(pieces: Sequence[Generation]) -> Generation:
    """Join one prompt's streamed pieces into a whole generation."""
    last, tokens = pieces[-1], [token for piece in pieces for token in piece.tokens]
    logprobs = None if last.logprobs is None else [each for piece in pieces for each in piece.logprobs or ()]
    return Generation("".join(piece.text for piece in pieces), tokens, logprobs, last.finish_reason, last.index)


class Reply:
    """Turns a sequence's tokens into text while another thread may extend it, and cancels it at a stop string."""

    def __init__(self, sequence: Continuation, tokenizer: Tokenizer, index: int, is_midway: bool) -> None:
        self.sequence, self.is_finished = sequence, False
        self._index, self._position = index, sequence.prompt_length
        self._text = TextStream(tokenizer, is_midway) if tokenizer.exists else None
        self._marks = MarkStream({} if is_midway else tokenizer.reasoning_marks)
        self._tokenizer, self._stops = tokenizer, StopStrings(sequence.sampling.stop)

    def new_pieces(self) -> Iterator[Generation]:
        """A piece for each token that has come since the last call, or an empty one if none was asked for."""
        has_overflowed, end = self.sequence.has_overflowed, len(self.sequence.tokens)
        while not self.is_finished and (self._position < end or self.sequence.ending(end)):
            start, self._position = self._position, min(self._position + 1, end)
            yield self._piece(range(start, self._position))
        if has_overflowed and not self.is_finished:  # Steps may have run on past a stop string.
            raise ModelError("the model's logits are not finite: its values overflow. Try f32 weights.")

    def _piece(self, positions: range) -> Generation:
        sequence, ending = self.sequence, self.sequence.ending(positions.stop)
        tokens = [sequence.tokens[position] for position in positions]
        logprobs = None if sequence.sampling.logprobs is None else [sequence.logprobs[each] for each in positions]
        is_last, is_end_token = ending is not None, ending == "stop"
        shown = self._marks.add([] if is_end_token else tokens, is_last)
        text = self._text.add(shown, is_last) if self._text else ""
        if sequence.sampling.stop:
            hidden = (token for token in tokens if is_end_token or self._tokenizer.is_special(token))
            spelling = b"".join(map(self._tokenizer.token_bytes, hidden)).decode(errors="replace")
            text = self._stops.add(text, spelling, is_last)
            if self._stops.is_found:
                ending, sequence.is_cancelled = "stop", True
        self.is_finished = ending is not None
        return Generation(text, tokens, logprobs, ending, self._index)
