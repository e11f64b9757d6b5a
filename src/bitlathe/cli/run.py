"""The `run` command: one answer, or a chat."""

import io
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Final

import typer

from bitlathe.checkpoints.files import user_text
from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError, ContextError
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.replies import Reply
from bitlathe.llm.sampling import Sampling, stop_strings
from bitlathe.llm.speculation.sources import Drafting

_UNLIMITED: Final = sys.maxsize
_ANSWER_TOKENS: Final = 1024  # The room that a chat keeps for an answer with no limit.
_MOST_BYTES_PER_TOKEN: Final = 128  # Over a whole context. More input than that is refused unread.
_STDIN: Final = "standard input"


def run(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="A question, or with --raw a text to continue. Leave it out to chat.")
    ] = None,
    weights: options.Weights = None,
    head: options.Head = None,
    activations: options.Activations = None,
    method: options.Method = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate. Default: no limit.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that make up this share.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer before this text.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")] = False,
    target: options.TargetName = None,
    threads: options.Threads = None,
    cache: options.Cache = None,
    cache_bytes: options.CacheBytes = None,
    draft: options.Draft = None,
) -> None:
    """Answer a prompt, after any text that is piped in. With no prompt, each line of input is a turn of a chat."""
    most = _UNLIMITED if max_tokens is None else max_tokens
    sampling = Sampling(most, temperature, top_k, top_p, seed, stop=stop_strings(stop))
    with Status() as status:
        precision, limits = (
            options.precision_of(weights, head, activations, method, cache),
            Limits(options.cache_bytes_of(cache_bytes)),
        )
        engine = Engine(model, precision, target, threads, status, limits, Drafting(draft, remembers=True))
        chat = _Chat(engine, sampling, raw)
        if prompt is not None:
            parts = _piped_text(engine.geometry.context, status), prompt
            chat.show(chat.reply("\n\n".join(filter(None, parts))), status)
            return
        engine.load()
    _converse(chat)


def _piped_text(context: int, status: Status) -> str:
    """All of standard input, unless that is a terminal or is blank."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    status(f"Reading {_STDIN}", 0, 0)
    most = context * _MOST_BYTES_PER_TOKEN
    if len(raw := sys.stdin.buffer.read(most + 1)) > most:
        raise ContextError(
            f"{_STDIN} has over {most} bytes, but the model's context holds {context} tokens. Shorten it."
        )
    text = user_text(raw, _STDIN)
    return text.rstrip("\n") if text.strip() else ""


def _converse(chat: "_Chat") -> None:
    """Take a turn of the chat for each line of input. At a terminal, a mistake or an interrupt ends only its turn."""
    if sys.stdin is None:
        return
    is_terminal = sys.stdin.isatty()
    for line in _typed_lines() if is_terminal else (user_text(each, _STDIN) for each in sys.stdin.buffer):
        if not line.strip():
            continue
        try:
            reply = chat.reply(line.rstrip("\r\n"))
            with Status() as status:
                chat.show(reply, status)
        except (BitlatheError, KeyboardInterrupt) as error:
            if not is_terminal:
                raise
            print(f"error: {error}" if isinstance(error, BitlatheError) else "", file=sys.stderr)


class _Chat:
    """A conversation's history. With no chat template, each line is continued by itself."""

    def __init__(self, engine: Engine, sampling: Sampling, is_raw: bool) -> None:
        self._engine, self._sampling = engine, sampling
        self._is_raw = is_raw or not engine.tokenizer.template.exists
        self._messages: list[dict[str, str]] = []

    def reply(self, text: str) -> Reply:
        engine, messages = self._engine, [*self._messages, {"role": "user", "content": text}]
        ids = engine.tokenizer.encode(text) if self._is_raw else engine.tokenizer.encode_chat(messages)
        while not self._is_raw and len(messages) > 1 and len(ids) > self._room():
            messages = messages[2:]
            ids = engine.tokenizer.encode_chat(messages)
        (reply,) = engine.replies([ids], self._sampling)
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
                print(piece.text, end="", flush=True)
                self._messages[-1]["content"] += piece.text
        print(flush=True)
        if piece.finish_reason == "length":
            is_limit = len(times) - 1 == self._sampling.max_tokens
            cause = "it reached --max-tokens" if is_limit else "the context is full"
            print(f"note: the answer is cut short, because {cause}.", file=sys.stderr)
        print("; ".join(_rates(reply, times)) or "no tokens were asked for", file=sys.stderr)

    def _room(self) -> int:
        """The most tokens that a prompt may have, leaving some of the context to its answer."""
        context, most = self._engine.load().context, self._sampling.max_tokens
        return context - min(_ANSWER_TOKENS if most == _UNLIMITED else most, context // 2)


def _rates(reply: Reply, times: list[float]) -> Iterator[str]:
    reused = reply.sequence.reused or 0
    if times[1:]:
        read = reply.sequence.prompt_length - reused
        after = f" after {reused} from the cache" if reused else ""
        yield f"prompt: {read} tokens{after}, {read / (times[1] - times[0]):.1f} tokens/s"
    if times[2:]:  # The first token comes with the prompt.
        yield f"decode: {len(times) - 2} tokens, {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # The tokenizer refuses those, in plain words.
    with suppress(ImportError):
        import readline  # noqa: F401  # Gives `input` its editing keys.
    print("Ctrl-C cuts an answer short, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print(file=sys.stderr)
