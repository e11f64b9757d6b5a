"""A model found, compiled and ready to generate."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint
from bitlathe.checkpoints.locate import locate
from bitlathe.errors import BitlatheError, ContextError
from bitlathe.frontends.arrays import as_numpy
from bitlathe.ir.expr import Buffer
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.chat.replies import ReplyForm
from bitlathe.llm.constraints import Constraint, Guide, Guides
from bitlathe.llm.limits import DEFAULT_LIMITS, Limits
from bitlathe.llm.models import build_network, media_tokens, read_architecture
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.llm.replies import Generation, Reply
from bitlathe.llm.runner import Runner
from bitlathe.llm.sampling import Sampling, suggested_sampling
from bitlathe.llm.speculation.sources import PLAIN_DECODING, Drafting, DraftSources
from bitlathe.llm.tokenizer import Prompt, Tokenizer
from bitlathe.locks import cached_property
from bitlathe.progress import Progress, silent
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import find_target
from bitlathe.targets.target import Target


class Engine:
    """A model, its tokenizer and its batcher. Compiling is left to `load`, so that a bad prompt is refused at once."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        precision: Precision,
        target: str | Target | None = None,
        threads: int | None = None,
        progress: Progress = silent,
        limits: Limits = DEFAULT_LIMITS,
        drafting: Drafting = PLAIN_DECODING,
    ) -> None:
        self.target, self.threads = find_target(target), thread_count(threads)
        self.limits, self._precision, self._progress = limits, precision, progress
        self.checkpoint = locate(model, read_architecture, progress)
        self._architecture = read_architecture(self.checkpoint)
        self.geometry = self._architecture.geometry
        self.tokenizer = Tokenizer(self.checkpoint)
        self._end_tokens = _end_tokens(self.checkpoint)
        self._media_tokens = media_tokens(self.checkpoint.config)
        self._drafts = DraftSources(drafting, self.checkpoint, self._architecture, self.tokenizer, progress)
        self._batcher: Batcher | None = None

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._end_tokens | self.tokenizer.end_tokens

    @property
    def suggested_sampling(self) -> dict[str, Any]:
        return suggested_sampling(self.checkpoint.settings(GENERATION_CONFIG, optional=True).values)

    def load(self) -> Batcher:
        """Compile the model and pack its weights, unless that is done already."""
        if self._batcher is None:
            self._batcher = self.batcher(self._precision)
        return self._batcher

    def batcher(self, precision: Precision) -> Batcher:
        head, tensors = self._drafts.head(precision, self.target), self.checkpoint.tensors
        net, logits = build_network(self._architecture, tensors, precision, self.target, keeps_hidden=bool(head))
        runner = Runner(
            net, [logits, net.hidden] if net.hidden else [logits], self.threads, self.limits, self._progress
        )
        return Batcher(runner, self.limits, self._drafts.drafter(runner, head, self.limits, self._progress))

    def network(self, precision: Precision, context: int | None = None) -> tuple[Network, Buffer]:
        return build_network(self._architecture, self.checkpoint.tensors, precision, self.target, context)

    def checked_tokens(self, tokens: Any) -> list[int]:
        if isinstance(tokens, str | bytes):
            raise BitlatheError(f"token ids are needed here, not {type(tokens).__name__}. Pass a list of them.")
        ids = as_numpy(tokens, "the prompt")
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise BitlatheError(f"the prompt is {ids.dtype} of shape {ids.shape}. Pass one flat list of token ids.")
        if len(ids) > self.geometry.context:
            raise ContextError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {self.geometry.context}. Shorten it."
            )
        for token, medium in self._media_tokens.items():
            if token in ids:
                raise BitlatheError(
                    f"the prompt has token {token}, which stands for {medium} input. Only this model's text part "
                    f"is implemented, so leave the {medium} out."
                )
        return self.known_tokens(ids.tolist())

    def known_tokens(self, ids: Iterable[int], start: str = "") -> list[int]:
        tokens, count = [*map(int, ids)], self.geometry.vocabulary
        if unknown := [token for token in tokens if not 0 <= token < count]:
            raise BitlatheError(
                f"{start}token id {unknown[0]} is outside the model's vocabulary of {count}. Use its own tokenizer."
            )
        return tokens

    def logits(self, tokens: Any) -> NDArray[np.float32]:
        ids = self.checked_tokens(tokens)
        return self.load().logits(ids)

    def replies(self, prompts: Sequence[Any], sampling: Sampling, constraint: Constraint | None = None) -> list[Reply]:
        """Check texts or lists of token ids, and make `n` replies for each. Nothing runs until they are served."""
        if (sampling.stop or constraint) and not self.tokenizer.exists:
            raise BitlatheError(
                "stop strings and constraints need a tokenizer, and this model has none. Leave them out."
            )
        checked = [self.checked_tokens(self.tokenizer.encode(p) if isinstance(p, str) else p) for p in prompts]
        if not all(checked):
            raise BitlatheError("the prompt is empty. Give at least one token.")
        self.known_tokens(sampling.logit_bias, "logit_bias is wrong: ")
        replies, guide_for = list[Reply](), cache(self._guide)
        for given, tokens in zip(prompts, checked, strict=True):
            prompt = given if isinstance(given, Prompt) else Prompt(())
            guide, ends = (
                guide_for(self._grammar(prompt.form or ReplyForm(), constraint)),
                self.end_tokens | prompt.ends,
            )
            for sample in range(sampling.n):
                sequence = self.load().continuation(tokens, sampling, ends, True, guide and guide.copy(), sample)
                replies.append(Reply(sequence, self.tokenizer, len(replies), prompt.is_midway, prompt.form))
        return replies

    @cached_property
    def _guides(self) -> Guides:
        return self.tokenizer.guides(self.geometry.vocabulary, self.end_tokens)

    def _grammar(self, form: ReplyForm, constraint: Constraint | None) -> str | None:
        if not (constraint or form.constrains_calls):
            return None
        grammar = self._guides.grammar()
        return grammar.source(form.rule(grammar, constraint))

    def _guide(self, grammar: str | None) -> Guide | None:
        return self._guides.guide(grammar) if grammar else None

    def stream(self, replies: Sequence[Reply], progress: Progress = silent) -> Generator[Generation, None, None]:
        """Generate the replies, and yield their pieces interleaved. Closing the generator cancels what is left."""
        batcher, unfinished = self.load(), deque(replies)
        with batcher.serving(reply.sequence for reply in replies):
            while True:
                # They run in order, so a long list of those that wait need not be looked at.
                first = [unfinished.popleft() for _ in range(min(len(unfinished), batcher.scheduler.most_running))]
                for reply in first:
                    yield from reply.new_pieces()
                unfinished.extendleft(reply for reply in reversed(first) if not reply.is_finished)
                if not unfinished:
                    return
                oldest = unfinished[0].sequence
                progress("Reading the prompt", oldest.computed, len(oldest.tokens))
                batcher.step()


def _end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    """The tokens that any config says end a text. A fine-tune often updates only one of them."""
    tokens: set[int] = set()
    generation, config = (checkpoint.settings(file, optional=True) for file in (GENERATION_CONFIG, CONFIG))
    for settings in (generation, config, config.section("text_config")):
        if (value := settings.values.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(token, int) for token in ids):
                raise settings.invalid("eos_token_id", "a token id or a list of them")
            tokens.update(ids)
    return frozenset(tokens)
