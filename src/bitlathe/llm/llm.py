"""`LLM`, the public face of the engine."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from bitlathe.formats.format import Format
from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.constraints import Constraint
from bitlathe.llm.engine import Engine
from bitlathe.llm.infill import infill_prompt
from bitlathe.llm.limits import Limits
from bitlathe.llm.precision import Precision, WeightFormats
from bitlathe.llm.replies import Generation, joined
from bitlathe.llm.sampling import Sampling, stop_strings
from bitlathe.llm.speculation.sources import Draft, Drafting
from bitlathe.quantisers.encoder import Method

Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]


class LLM:
    """A language model, from a Hugging Face name, a folder or a GGUF file, compiled for this machine or its GPU.

    `weights` defaults to the checkpoint's own formats. It is one format, or one for each pattern of names, such as
    `{"*": "int4_g32", "down_proj": "int6_g32"}`. By default the embedding and the output head keep 8 bits or more;
    `head` sets their format. `activations` may go by patterns too. By default, quantised weights take integer
    activations on a CPU, and on a GPU every weight but f32 takes tensor cores, mostly in bf16. `cache` is the format of
    the KV cache, and `cache_bytes` bounds it.

    `draft` says how tokens are guessed ahead, so that a step can check several: "lookup" takes them from the context
    and earlier text, a smaller model with the same vocabulary adds its own guesses, and "none" turns that off. The
    default on a CPU is lookup, with any multi-token head that the checkpoint has. There, drafts never change a token.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        weights: WeightFormats = None,
        *,
        head: str | Format | None = None,
        activations: WeightFormats = None,
        method: Method | None = None,
        target: str | None = None,
        threads: int | None = None,
        cache: str | Format | None = None,
        cache_bytes: int | None = None,
        draft: Draft = None,
    ) -> None:
        precision = Precision.parse(weights, head, activations, method, cache)
        self._engine = Engine(
            model, precision, target, threads, limits=Limits(cache_bytes), drafting=Drafting(draft, remembers=True)
        )
        self._engine.load()

    @overload
    def generate(
        self, prompt: Prompt | Sequence[Prompt], *, stream: Literal[True], **options: Any
    ) -> Iterator[Generation]: ...
    @overload
    def generate(self, prompt: Prompt | Sequence[Prompt], *, n: int, **options: Any) -> list[Generation]: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[False] = False, **options: Any) -> Generation: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, stream: Literal[False] = False, **options: Any
    ) -> list[Generation]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        ignore_eos: bool = False,
        stop: str | Sequence[str] | None = None,
        logprobs: int | None = None,
        stream: bool = False,
        min_p: float = 0,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
        repetition_penalty: float = 1,
        repetition_window: int | None = None,
        logit_bias: Mapping[int, float] | None = None,
        n: int | None = None,
        echo: bool = False,
        suffix: str | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
    ) -> Generation | list[Generation] | Iterator[Generation]:
        """Continue a text or a list of token ids, or each of a list of those. A temperature of 0 is greedy.

        With a list, or with `n` replies to each prompt, the result is a list. A stream gives a `Generation` for each
        token as it comes, whose `index` is its reply's place in that list. One of `json_schema`, `regex` and `choices`
        may constrain the answer.
        """
        sampling = Sampling(
            *(max_tokens, temperature, top_k, top_p, seed, ignore_eos, stop_strings(stop), logprobs, min_p),
            *(frequency_penalty, presence_penalty, repetition_penalty, repetition_window, logit_bias or {}),
            echo=echo,
            n=1 if n is None else n,
        )
        is_list = isinstance(prompt, list | tuple) and len(prompt) > 0 and _is_prompt(prompt[0])
        prompts: Sequence[Any] = prompt if is_list else [prompt]
        if suffix is not None:
            prompts = [infill_prompt(self._engine.tokenizer, each, suffix) for each in prompts]
        replies = self._engine.replies(prompts, sampling, Constraint.of(json_schema, regex, choices))
        if stream:
            return self._engine.stream(replies)
        pieces: list[list[Generation]] = [[] for _ in replies]
        with closing(self._engine.stream(replies)) as running:
            for piece in running:
                pieces[piece.index].append(piece)
        return [*map(joined, pieces)] if is_list or n else joined(pieces[0])

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Iterator[Generation]: ...
    @overload
    def chat(self, messages: Messages, *, n: int, **options: Any) -> list[Generation]: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Any) -> Generation: ...
    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool = True,
        **options: Any,
    ) -> Any:
        """Answer messages such as `[{"role": "user", "content": "Hello"}]`, or continue a final one of the assistant's.

        Tools and their messages are as in OpenAI's interface. The other options are those of `generate`.
        """
        offered = Tools.of(tools, tool_choice, parallel_tool_calls)
        chat = ChatOptions.of(offered, chat_template_kwargs, reasoning_effort, continue_final_message)
        return self.generate(self._engine.tokenizer.encode_chat(messages, chat), **options)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary]: row i scores the token that follows token i."""
        return self._engine.logits(tokens)


def _is_prompt(value: object) -> bool:
    return isinstance(value, str | Sequence) or getattr(value, "ndim", 0) > 0
