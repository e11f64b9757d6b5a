"""Writing generations as OpenAI's JSON."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Final, TypeAlias

from bitlathe.llm.replies import Generation, Reply, joined
from bitlathe.llm.server.protocol import ApiRequest, ChatRequest
from bitlathe.llm.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]

_LEAST_LOGPROB: Final = -9999.0  # JSON has no infinity.


class ResponseBuilder:
    """The JSON for one request: either `whole`, or a stream of `opening`, each piece's `chunks`, and `closing`."""

    def __init__(self, request: ApiRequest, replies: Sequence[Reply], model: str, tokenizer: Tokenizer) -> None:
        self._request, self._replies, self._tokenizer = request, replies, tokenizer
        is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if request.stream_options.include_usage else {})
        self._tokens = 0
        self._offsets = Counter[int]()  # Of each choice's next token, in its text.

    def whole(self, pieces: Sequence[Generation]) -> Json:
        own: list[list[Generation]] = [[] for _ in self._replies]
        for piece in pieces:
            own[piece.index].append(piece)
            self._tokens += len(piece.tokens)
        return self._head | {"choices": [self._choice(joined(each)) for each in own], "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        if isinstance(self._request, ChatRequest):
            delta = {"role": "assistant", "content": ""}
            yield self._head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}]}

    def chunks(self, piece: Generation) -> Iterator[Json]:
        self._tokens += len(piece.tokens)
        if piece.text or piece.logprobs or piece.finish_reason:
            yield self._head | {"choices": [self._choice(piece)]}

    def closing(self) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _choice(self, piece: Generation) -> Json:
        if not isinstance(self._request, ChatRequest):
            text: Json = {"text": piece.text}
        elif self._request.stream:
            text = {"delta": {"content": piece.text}}
        else:
            text = {"message": {"role": "assistant", "content": piece.text, "refusal": None}}
        return {"index": piece.index, **text, "logprobs": self._logprobs(piece), "finish_reason": piece.finish_reason}

    def _logprobs(self, piece: Generation) -> Json | None:
        if piece.logprobs is None:
            return None
        listed = [{token: self._entry(token, value) for token, value in each.items()} for each in piece.logprobs]
        chosen = [entries[token] for token, entries in zip(piece.tokens, listed, strict=True)]
        if isinstance(self._request, ChatRequest):
            likeliest = ([*islice(entries.values(), self._request.top_logprobs or 0)] for entries in listed)
            return {"content": [own | {"top_logprobs": top} for own, top in zip(chosen, likeliest, strict=True)]}
        offsets = []
        for entry in chosen:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += sum(byte >> 6 != 0b10 for byte in entry["bytes"])  # Those that start one.
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in entries.values()} for entries in listed],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": [*raw],
        }

    def _usage(self) -> Json:
        prompt = sum(reply.sequence.prompt_length for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.sequence.reused or 0 for reply in self._replies)},
        }
