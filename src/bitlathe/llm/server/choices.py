"""Writing generations as the choices of OpenAI's completions."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import ClassVar, Final

from bitlathe.llm.replies import Generation, Reply, joined
from bitlathe.llm.server.bodies import Json
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.jobs import Event, Usage, Writer
from bitlathe.llm.tokenizer import Tokenizer

_LEAST_LOGPROB: Final = -9999.0  # JSON has no infinity.
_DONE: Final = Event("[DONE]")


class _ChoiceWriter(Writer):
    prefix: ClassVar[str]  # Of its ids.
    kinds: ClassVar[tuple[str, str]]  # Of a whole response, and of a chunk.

    def __init__(
        self, replies: Sequence[Reply], model: str, tokenizer: Tokenizer, streams: bool, streams_usage: bool
    ) -> None:
        super().__init__(replies, model, tokenizer)
        self._streams, self._streams_usage = streams, streams_usage
        self._head: Json = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[streams],
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if streams_usage else {})
        self._offsets = Counter[int]()  # Of each choice's next token, in its text.

    def whole(self, pieces: Sequence[Generation]) -> Json:
        own: list[list[Generation]] = [[] for _ in self.replies]
        for piece in pieces:
            own[piece.index].append(piece)
        return self._head | {"choices": [self._choice(joined(each)) for each in own], "usage": self._usage()}

    def opening(self) -> Iterator[Event]:
        return iter(())

    def events(self, piece: Generation) -> Iterator[Event]:
        if piece.text or piece.logprobs or piece.finish_reason:
            yield Event(self._head | {"choices": [self._choice(piece)]})

    def closing(self) -> Iterator[Event]:
        if self._streams_usage:
            yield Event(self._head | {"choices": [], "usage": self._usage()})
        yield _DONE

    def failing(self, error: ApiError) -> Iterator[Event]:
        return iter((Event(error.body), _DONE))

    @abstractmethod
    def _content(self, piece: Generation) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Generation, listed: list[dict[int, float]]) -> Json: ...

    def _choice(self, piece: Generation) -> Json:
        logprobs = None if piece.logprobs is None else self._logprobs(piece, piece.logprobs)
        return {
            "index": piece.index,
            **self._content(piece),
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _entry(self, token: int, logprob: float | None) -> Json:
        raw, bounded = self.tokenizer.token_bytes(token), logprob and max(logprob, _LEAST_LOGPROB)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": bounded, "bytes": [*raw]}

    def _usage(self) -> Json:
        prompt, cached, generated = Usage.of(self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class CompletionWriter(_ChoiceWriter):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _content(self, piece: Generation) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Generation, listed: list[dict[int, float]]) -> Json:
        """The first token of an echo has no log-probability."""
        chosen = [self._entry(token, own.get(token)) for token, own in zip(piece.tokens, listed, strict=True)]
        offsets, likeliest = [], []
        for entry, own in zip(chosen, listed, strict=True):
            offsets.append(self._offsets[piece.index])
            # Offsets are in characters, so UTF-8's continuation bytes do not count.
            self._offsets[piece.index] += sum(byte >> 6 != 0b10 for byte in entry["bytes"])
            entries = [self._entry(*each) for each in own.items()]
            likeliest.append({each["token"]: each["logprob"] for each in entries} or None)
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            "top_logprobs": likeliest,
            "text_offset": offsets,
        }


class ChatWriter(_ChoiceWriter):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> Iterator[Event]:
        for index in range(len(self.replies)):
            choice = {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            yield Event(self._head | {"choices": [choice]})

    def _content(self, piece: Generation) -> Json:
        message = piece.message
        if not self._streams:
            return {
                "message": message | {"content": piece.answer or (None if piece.tool_calls else ""), "refusal": None}
            }
        for index, call in enumerate(message.get("tool_calls", ())):
            call["index"] = index
        del message["role"]
        return {"delta": message}

    def _logprobs(self, piece: Generation, listed: list[dict[int, float]]) -> Json:
        count = self.replies[0].sequence.sampling.logprobs
        entries = (
            self._entry(token, own[token])
            | {"top_logprobs": [self._entry(*each) for each in islice(own.items(), count)]}
            for token, own in zip(piece.tokens, listed, strict=True)
        )
        return {"content": [*entries]}
