"""A conversation on the command line: its turns, its history and its answers."""

import io
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Final

from bitlathe.checkpoints.files import user_text
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.engine import Engine
from bitlathe.llm.infill import infill_prompt
from bitlathe.llm.replies import Generation, Reply
from bitlathe.llm.sampling import Sampling

UNLIMITED: Final = sys.maxsize
STDIN: Final = "standard input"

_ANSWER_TOKENS: Final = 1024  # The room that a chat keeps for an answer with no limit.
_QUOTES: Final = '"""'
_HELP: Final = (
    f"Put {_QUOTES} around several lines. /clear forgets the chat. Ctrl-C cuts an answer short, and /bye leaves."
)


@dataclass(frozen=True, slots=True)
class Settings:
    sampling: Sampling
    options: ChatOptions
    constraint: Constraint | None
    system: str | None
    suffix: str | None
    is_raw: bool


class Chat:
    """A conversation's history. With no chat template, each turn is continued by itself."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._is_raw = settings.is_raw or settings.suffix is not None or not engine.tokenizer.template.exists
        if self._is_raw and (settings.system is not None or settings.options.tools or settings.options.variables):
            raise BitlatheError(
                "a system message, tools and a template's options need a chat template. Leave them out."
            )
        self._system = [] if settings.system is None else [{"role": "system", "content": settings.system}]
        self._messages: list[dict[str, Any]] = []
        self._has_answered = False  # Whether the reply that is being shown has had any text.

    def clear(self) -> None:
        self._messages = []

    def reply(self, text: str) -> Reply:
        engine, settings = self._engine, self._settings
        messages = [*self._messages, {"role": "user", "content": text}]
        if settings.suffix is not None:
            ids: list[int] = infill_prompt(engine.tokenizer, text, settings.suffix)
        else:
            ids = engine.tokenizer.encode(text) if self._is_raw else self._encoded(messages)
        while not self._is_raw and len(messages) > 1 and len(ids) > self._room():
            ids = self._encoded(messages := messages[2:])
        (reply,) = engine.replies([ids], settings.sampling, settings.constraint)
        if len(messages) <= len(self._messages):
            print("note: the context is full, so the oldest turns are forgotten.", file=sys.stderr)
        self._messages = [*messages, {"role": "assistant", "content": ""}]
        return reply

    def show(self, reply: Reply, status: Status) -> None:
        times = [time.perf_counter()]
        with closing(self._engine.stream([reply], status)) as pieces:
            for piece in pieces:
                times += [time.perf_counter()] * len(piece.tokens)
                status.close()
                self._print(piece)
                self._messages[-1]["content"] += piece.text
        print(flush=True)
        if piece.finish_reason == "length":
            is_limit = len(times) - 1 == self._settings.sampling.max_tokens
            cause = "it reached --max-tokens" if is_limit else "the context is full"
            print(f"note: the answer is cut short, because {cause}.", file=sys.stderr)
        print("; ".join(_rates(reply, times)) or "no tokens were asked for", file=sys.stderr)

    def _print(self, piece: Generation) -> None:
        """Where a program is to read the output, reasoning goes to standard error, and each call is a line of JSON."""
        if not (self._settings.constraint or self._settings.options.tools):
            print(piece.text, end="", flush=True)
            return
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        calls = [json.dumps({"name": call.name, "arguments": call.arguments}) for call in piece.tool_calls]
        after_text = bool(calls) and self._has_answered
        print(piece.answer + "\n" * after_text + "\n".join(calls), end="", flush=True)
        self._has_answered = not piece.finish_reason and (self._has_answered or bool(piece.answer))

    def _encoded(self, messages: list[dict[str, Any]]) -> list[int]:
        return self._engine.tokenizer.encode_chat([*self._system, *messages], self._settings.options)

    def _room(self) -> int:
        """The most tokens that a prompt may have, leaving some of the context to its answer."""
        context, most = self._engine.load().context, self._settings.sampling.max_tokens
        return context - min(_ANSWER_TOKENS if most == UNLIMITED else most, context // 2)


def converse(chat: Chat, attached: str) -> None:
    """Take turns from standard input. At a terminal, a mistake or an interrupt ends only its turn.

    The `attached` text goes before the first turn, and again after the chat is cleared.
    """
    if sys.stdin is None:
        return
    is_terminal, pending = sys.stdin.isatty(), attached
    if is_terminal:
        _prepare_terminal()
    for turn in _turns(input if is_terminal else _piped):
        if turn.strip() == "/bye":
            return
        if turn.strip() == "/clear":
            chat.clear()
            pending = attached
            continue
        try:
            reply, pending = chat.reply("\n\n".join(filter(None, (pending, turn)))), ""
            with Status() as status:
                chat.show(reply, status)
        except (BitlatheError, KeyboardInterrupt) as error:
            if not is_terminal:
                raise
            print(f"error: {error}" if isinstance(error, BitlatheError) else "", file=sys.stderr)
    if is_terminal:
        print(file=sys.stderr)


def _turns(read: Callable[[str], str]) -> Iterator[str]:
    """A turn is a line that is not blank, or all that stands between triple quotes."""
    with suppress(EOFError):
        while True:
            if (turn := read("> ")).startswith(_QUOTES):
                turn = turn.removeprefix(_QUOTES)
                with suppress(EOFError):
                    while not turn.rstrip().endswith(_QUOTES):
                        turn += "\n" + read(". ")
                turn = turn.rstrip().removesuffix(_QUOTES).strip("\n")
            if turn.strip():
                yield turn


def _piped(prompt: str) -> str:
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return user_text(line, STDIN).rstrip("\r\n")


def _prepare_terminal() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # The tokenizer then refuses bad bytes, in plain words.
    with suppress(ImportError):
        import readline  # noqa: F401  # Gives `input` its editing keys, and a history that stays in memory.
    print(_HELP, file=sys.stderr)


def _rates(reply: Reply, times: list[float]) -> Iterator[str]:
    reused = reply.sequence.reused or 0
    if times[1:]:
        read = reply.sequence.prompt_length - reused
        after = f" after {reused} from the cache" if reused else ""
        yield f"prompt: {read} tokens{after}, {read / (times[1] - times[0]):.1f} tokens/s"
    if times[2:]:  # The first token comes with the prompt.
        yield f"decode: {len(times) - 2} tokens, {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
