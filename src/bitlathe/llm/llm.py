"""`LLM`, the public face of the engine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe.formats.encoder import Method
from bitlathe.formats.format import Format
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision, WeightFormats
from bitlathe.llm.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Generation:
    text: str  # Without special tokens. Empty if the model has no tokenizer.
    tokens: list[int]  # The new ones only, including one that ended the text.


class LLM:
    """A language model, from a Hugging Face name, a folder or a GGUF file, compiled for this machine or its GPU.

    `weights` defaults to the checkpoint's own formats. It is one format, or one for each pattern of names, such as
    `{"*": "int4_g32", "down_proj": "int6_g32"}`. Below 8 bits, the embedding and the output head stay in int8_g32
    unless `head` says otherwise. Unless `activations` says otherwise, quantised weights take int8_g32 activations on a
    CPU, and f32 on a GPU, where f16 is faster.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        weights: WeightFormats = None,
        *,
        head: str | Format | None = None,
        activations: str | Format | None = None,
        method: Method | None = None,
        target: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._engine = Engine(model, Precision.parse(weights, head, activations, method), target, threads)
        self._engine.load()

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> Generation:
        """Continue a text, or a list of token ids. A temperature of 0 is greedy."""
        engine, sampling = self._engine, Sampling(max_tokens, temperature, top_k, top_p, seed, ignore_eos)
        tokens = list(engine.generate(engine.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, sampling))
        return Generation(engine.tokenizer.decode(tokens) if engine.tokenizer.exists else "", tokens)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Generation:
        """Answer messages such as `[{"role": "user", "content": "Hello"}]`. The options are those of `generate`."""
        return self.generate(self._engine.tokenizer.encode_chat(messages), **options)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary]: row i scores the token that follows token i."""
        return self._engine.logits(tokens)
