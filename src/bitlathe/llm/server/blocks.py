"""A reply as a row of blocks, as both /v1/responses and /v1/messages write it: reasoning, text, and each call."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from bitlathe.llm.chat.tools import ToolCall
from bitlathe.llm.replies import FinishReason, Generation, Reply
from bitlathe.llm.server.bodies import Json
from bitlathe.llm.server.jobs import Event, Writer
from bitlathe.llm.tokenizer import Tokenizer

Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call: ToolCall | None
    text: str = ""  # So far. A call's is the JSON of its arguments.


class BlockWriter(Writer):
    def __init__(self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(replies, model, tokenizer)
        self.blocks: list[Block] = []
        self.finish_reason: FinishReason | None = None

    @abstractmethod
    def response(self) -> Json:
        """The whole response, with the blocks so far."""

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> Event: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Event]: ...

    def whole(self, pieces: Sequence[Generation]) -> Json:
        for piece in pieces:
            list(self.events(piece))
        return self.response()

    def events(self, piece: Generation) -> Iterator[Event]:
        parts: list[tuple[Kind, str, ToolCall | None]] = [
            ("reasoning", piece.reasoning, None),
            ("text", piece.answer, None),
        ]
        parts += [("call", call.as_json()["function"]["arguments"], call) for call in piece.tool_calls]
        self.finish_reason = piece.finish_reason
        for kind, text, call in (part for part in parts if part[1]):
            if call or not self.blocks or self.blocks[-1].kind != kind:
                yield from self.closed(self.blocks[-1]) if self.blocks else ()
                self.blocks.append(Block(kind, len(self.blocks), call))
                yield from self.opened(self.blocks[-1])
            self.blocks[-1].text += text
            yield self.added(self.blocks[-1], text)
        if piece.finish_reason and self.blocks:
            yield from self.closed(self.blocks[-1])
