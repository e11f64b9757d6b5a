"""The `run` command: one answer, or a chat."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Final

import typer

from bitlathe.checkpoints.files import read_user_text, user_text
from bitlathe.cli import options
from bitlathe.cli.chat import STDIN, UNLIMITED, Chat, Settings, converse
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError, ContextError
from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.sampling import Sampling, stop_strings
from bitlathe.llm.speculation.sources import Drafting

_MOST_BYTES_PER_TOKEN: Final = 128  # Over a whole context. More input than that is refused unread.
# Where neither the user nor the model sets any of these. Greedy decoding often falls into a loop.
_USUAL_SAMPLING: Final = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}

_Number = Annotated[float | None, typer.Option(help="Default: the model's own.")]


def run(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="A question, or with --raw a text to continue. Leave it out to chat.")
    ] = None,
    weights: options.Weights = None,
    head: options.Head = None,
    activations: options.Activations = None,
    method: options.Method = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    file: Annotated[
        list[Path] | None, typer.Option(help="A text to put before the prompt. It may be repeated.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate. Default: no limit.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample among the likeliest tokens that make up this share.")
    ] = None,
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest one's.")] = None,
    frequency_penalty: _Number = None,
    presence_penalty: _Number = None,
    repetition_penalty: _Number = None,
    repetition_window: Annotated[int | None, typer.Option(help="The last tokens that penalties count.")] = None,
    logit_bias: Annotated[list[str] | None, typer.Option(help="Such as 42=-100,7=2.5, by token ids.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer before this text.")] = None,
    json_schema: Annotated[str | None, typer.Option(help="A schema that the answer must fit: JSON, or a file.")] = None,
    regex: Annotated[str | None, typer.Option(help="A regular expression that the answer must match.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="One of the answers that are allowed. Repeat it.")] = None,
    tools: Annotated[str | None, typer.Option(help="A list of tools, as OpenAI writes them: JSON, or a file.")] = None,
    tool_choice: Annotated[str, typer.Option(help="auto, required, none, or a tool's name.")] = "auto",
    reasoning_effort: Annotated[str | None, typer.Option(help="Such as none, low or high.")] = None,
    chat_template_kwargs: Annotated[str | None, typer.Option(help="The template's variables: JSON, or a file.")] = None,
    suffix: Annotated[str | None, typer.Option(help="Fill in what lies between the prompt and this text.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")] = False,
    target: options.TargetName = None,
    threads: options.Threads = None,
    cache: options.Cache = None,
    cache_bytes: options.CacheBytes = None,
    draft: options.Draft = None,
) -> None:
    """Answer a prompt, after any text that is piped in. With no prompt, each line of input is a turn of a chat."""
    shaping = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    shaping |= {"frequency_penalty": frequency_penalty, "presence_penalty": presence_penalty}
    shaping |= {"repetition_penalty": repetition_penalty, "repetition_window": repetition_window}
    given: dict[str, Any] = {name: value for name, value in shaping.items() if value is not None}
    most = UNLIMITED if max_tokens is None else max_tokens
    sampling = Sampling(most, seed=seed, stop=stop_strings(stop), logit_bias=_biases(logit_bias), **given)
    constraint = Constraint.of(_json("--json-schema", json_schema), regex, choice or None)
    named = {"type": "function", "function": {"name": tool_choice}}
    offered = Tools.of(_json("--tools", tools), tool_choice if tool_choice in ("auto", "required", "none") else named)
    chat_options = ChatOptions.of(offered, _json("--chat-template-kwargs", chat_template_kwargs), reasoning_effort)
    with Status() as status:
        precision = options.precision_of(weights, head, activations, method, cache)
        limits, drafting = Limits(options.cache_bytes_of(cache_bytes)), Drafting(draft, remembers=True)
        engine = Engine(model, precision, target, threads, status, limits, drafting)
        sampling = replace(sampling, **(engine.suggested_sampling | given or _USUAL_SAMPLING))
        chat = Chat(engine, Settings(sampling, chat_options, constraint, system, suffix, raw))
        texts = [_file_text(path, engine.geometry.context) for path in file or ()]
        if prompt is not None:
            parts = *texts, _piped_text(engine.geometry.context, status), prompt
            chat.show(chat.reply("\n\n".join(filter(None, parts))), status)
            return
        engine.load()
    converse(chat, "\n\n".join(texts))


def _json(option: str, given: str | None) -> Any:
    """An option's value, which is JSON or the name of a file that holds some."""
    if given is None:
        return None
    is_inline = given.lstrip().startswith(("{", "["))
    text = given if is_inline else read_user_text(given)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BitlatheError(
            f"{option if is_inline else given} is not JSON that can be read ({error}). Mend it."
        ) from error


def _biases(texts: list[str] | None) -> dict[int, float]:
    pairs = options.assignments("--logit-bias", texts, example := "42=-100,7=2.5")
    try:
        return {int(token): float(bias) for token, bias in pairs.items()}
    except ValueError as error:
        raise BitlatheError(f"--logit-bias takes token ids and numbers. Write it as {example}.") from error


def _file_text(path: Path, context: int) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _bounded_text(file, str(path), context)
    except OSError as error:
        raise BitlatheError(f"cannot read {path}: {error.strerror}. Name a file of plain text.") from error


def _piped_text(context: int, status: Status) -> str:
    """All of standard input, unless that is a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    status(f"Reading {STDIN}", 0, 0)
    return _bounded_text(sys.stdin.buffer, STDIN, context)


def _bounded_text(file: BinaryIO, name: str, context: int) -> str:
    """A file's text, unless it is too long for the context. A blank one gives an empty string."""
    most = context * _MOST_BYTES_PER_TOKEN
    if len(raw := file.read(most + 1)) > most:
        raise ContextError(f"{name} has over {most} bytes, but the model's context holds {context} tokens. Shorten it.")
    text = user_text(raw, name)
    return text.rstrip("\n") if text.strip() else ""
