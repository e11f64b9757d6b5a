"""An asyncio interface to the engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Final, TypeVar

from bitlathe.errors import ContextError, ModelError
from bitlathe.llm.engine import Engine
from bitlathe.llm.infill import infill_prompt
from bitlathe.llm.replies import Generation, Reply
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.jobs import Chat, GenerationRequest, Job
from bitlathe.llm.tokenizer import Prompt

T = TypeVar("T")

_GRAMMAR_THREADS: Final = 4
_PIECE_CHARACTERS: Final = 1 << 14
_TOKENS_PER_CUT: Final = 256  # Far more than cutting a text in two can add to its tokens.


class Service:
    """Admits requests and runs the engine's steps on a thread. After each, every request reads its own sequences."""

    def __init__(self, engine: Engine, name: str, queue: int) -> None:
        self.engine, self.name, self._batcher = engine, name, engine.load()
        self._capacity, self._admitted = self._batcher.scheduler.most_running + queue, 0
        self._thread = ThreadPoolExecutor(1, "bitlathe-steps")
        self._tokenising = ThreadPoolExecutor(1, "bitlathe-prompts")  # One prompt at a time, which bounds the memory.
        self._compiling = ThreadPoolExecutor(_GRAMMAR_THREADS, "bitlathe-grammars")
        self._defaults = engine.suggested_sampling
        self._driver: asyncio.Task[None] | None = None
        self._stepped = asyncio.Event()
        self._failure: ApiError | None = None  # The latest. It ends the requests that began before it.
        self._is_closed = False

    def health(self) -> dict[str, int]:
        batcher, scheduler = self._batcher, self._batcher.scheduler
        running = len(scheduler.running)
        return {
            "running": running,
            "waiting": max(self._admitted - running, 0),
            "blocks": sum(pool.total for pool in scheduler.pools),
            "free_blocks": sum(pool.free for pool in scheduler.pools),
            "preemptions": scheduler.preemptions,
            "drafted_tokens": batcher.drafted,
            "accepted_tokens": batcher.accepted,
        }

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"there is no model {name!r:.80} here. Use {self.name!r}."
            raise ApiError(message, "model_not_found", HTTPStatus.NOT_FOUND, "model")

    @contextmanager
    def admitting(self, request: GenerationRequest) -> Iterator[None]:
        self.check_model(request.model)
        count = request.count
        if self._is_closed:
            raise _closing()
        if count > self._capacity:
            message = (
                f"there are {count} replies to make, but the server holds {self._capacity}. Ask for fewer at a time."
            )
            raise ApiError(message, "invalid_value", parameter="n" if getattr(request, "n", 1) > 1 else "prompt")
        if self._admitted + count > self._capacity:
            raise ApiError("the queue is full. Try again shortly.", "queue_full", HTTPStatus.TOO_MANY_REQUESTS)
        self._admitted += count
        try:
            yield
        finally:
            self._admitted -= count

    async def replies(self, request: GenerationRequest) -> list[Reply]:
        """Made on threads, since neither a long text nor a hard schema may hold up other requests."""
        job, prompts = await self.tokenising(partial(self._prompts, request))
        make = partial(self.engine.replies, prompts, job.sampling, job.constraint)
        needs_grammar = job.constraint or any(
            p.form.constrains_calls for p in prompts if isinstance(p, Prompt) and p.form
        )
        return await asyncio.get_running_loop().run_in_executor(
            self._compiling if needs_grammar else self._tokenising, make
        )

    async def count_tokens(self, request: GenerationRequest) -> int:
        """The number of tokens in a request's prompts."""
        return sum(map(len, (await self.tokenising(partial(self._prompts, request)))[1]))

    async def tokenising(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._tokenising, work)

    def _prompts(self, request: GenerationRequest) -> tuple[Job, list[list[int]]]:
        job, tokenizer = request.job(self._defaults), self.engine.tokenizer
        if isinstance(chat := job.prompts, Chat):
            return job, [tokenizer.encode_chat(chat.messages, chat.options, self._refuse_overlong)]
        for text in (each for each in (*chat, job.suffix) if isinstance(each, str)):
            self._refuse_overlong(text)
        if job.suffix is not None:
            return job, [infill_prompt(tokenizer, prompt, job.suffix) for prompt in chat]
        return job, [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in chat]

    def _refuse_overlong(self, text: str) -> None:
        """Refuse a text that cannot fit, counting it in pieces, since tokenising takes a hundred times its size."""
        context, least_tokens = self._batcher.context, 0
        if len(text) <= max(context, _PIECE_CHARACTERS):
            return
        for start in range(0, len(text), _PIECE_CHARACTERS):
            least_tokens += len(self.engine.tokenizer.encode(text[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT
            if least_tokens > context:
                raise ContextError(f"the prompt has over {least_tokens} tokens, but only {context} fit. Shorten it.")

    async def pieces(self, replies: Sequence[Reply]) -> AsyncGenerator[Generation, None]:
        """Generate the replies, and yield their pieces. Closing the generator frees their blocks at the next step."""
        earlier_failure = self._failure
        with self._batcher.serving(reply.sequence for reply in replies):
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
            while True:
                stepped = self._stepped  # Taken first, since steps go on while a slow client takes its pieces.
                try:
                    new_pieces = [piece for reply in replies for piece in reply.new_pieces()]
                except ModelError as error:
                    raise ApiError.failure(error) from error
                for piece in new_pieces:
                    yield piece
                if all(reply.is_finished for reply in replies):
                    return
                if self._is_closed:
                    raise _closing()
                if self._failure and self._failure is not earlier_failure:
                    raise self._failure
                await stepped.wait()

    def close(self) -> None:
        """End every request now."""
        self._is_closed = True
        self._wake()

    async def _drive(self) -> None:
        sequences = self._batcher.scheduler.sequences
        while sequences and not self._is_closed:
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._batcher.step)
            except Exception as error:  # Such as no memory. The server outlives the requests that were open.
                self._failure = ApiError.failure(error)
                for sequence in sequences:
                    sequence.is_cancelled = True
            self._wake()

    def _wake(self) -> None:
        self._stepped.set()
        self._stepped = asyncio.Event()


def _closing() -> ApiError:
    return ApiError("the server is stopping.", "server_stopping", HTTPStatus.SERVICE_UNAVAILABLE)
