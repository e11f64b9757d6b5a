"""From a user's `draft` to a drafter: which networks there are to guess with, and whether they suit the model."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Final, TypeAlias

from bitlathe.backends.registry import backend_for
from bitlathe.checkpoints.checkpoint import Checkpoint
from bitlathe.checkpoints.locate import locate
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer
from bitlathe.ir.types import f32
from bitlathe.llm.limits import Limits
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.models.decoder import Family
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.llm.runner import Runner
from bitlathe.llm.speculation.cost import StepCost
from bitlathe.llm.speculation.drafter import Drafter
from bitlathe.llm.speculation.predictors import DraftModel, MultiTokenHead
from bitlathe.llm.tokenizer import Tokenizer
from bitlathe.progress import Progress
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Draft: TypeAlias = str | os.PathLike[str] | None

LOOKUP, NONE = "lookup", "none"
# With fewer bits, a draft model's misses cost more than its speed saves.
_OF_DRAFT_MODEL: Final = Precision.parse("int6_g32", head="int6_g32")


@dataclass(frozen=True, slots=True)
class Drafting:
    """`draft` is "lookup", "none", a smaller model, or None for the default."""

    draft: Draft = NONE
    remembers: bool = False  # Whether lookup reads earlier sequences. Their text would show in another's timing.


PLAIN_DECODING: Final = Drafting()


@dataclass(frozen=True, slots=True)
class _Head:
    net: Network
    hidden: Buffer  # Its input.
    logits: Buffer


class DraftSources:
    """What a model will draft with. A draft model is found and checked at once, and compiled by `drafter`."""

    def __init__(
        self,
        drafting: Drafting,
        checkpoint: Checkpoint,
        architecture: Family,
        tokenizer: Tokenizer,
        progress: Progress,
    ) -> None:
        self._drafting, self._checkpoint, self._architecture = drafting, checkpoint, architecture
        self._model: Checkpoint | None = None
        if (draft := drafting.draft) not in (None, LOOKUP, NONE):
            if not isinstance(draft, str | os.PathLike) or _is_misspelt(draft):
                raise BitlatheError(f"draft is {draft!r:.80}. Use 'lookup', 'none', or a smaller model's name or path.")
            self._model = locate(draft, read_architecture, progress)
            _check_vocabulary(self._model, os.fspath(draft), architecture, tokenizer)

    def head(self, precision: Precision, target: Cpu | Gpu) -> _Head | None:
        """The graph of the checkpoint's own multi-token head, if it has one and nothing else was asked for."""
        family, tensors = self._architecture, self._checkpoint.tensors
        if self._drafting.draft is not None or not _is_exact(target) or not (names := family.head_names(tensors)):
            return None
        net = Network(family.geometry, tensors, precision, target)
        hidden = array("hidden", f32, *net.tokens.shape, family.width)
        try:
            return _Head(net, hidden, family.head_logits(net, names, hidden))
        except ModelError as error:  # The model itself is whole without it.
            warnings.warn(f"the model's multi-token head is not used, because {error}", stacklevel=1)
            return None

    def drafter(self, runner: Runner, head: _Head | None, limits: Limits, progress: Progress) -> Drafter | None:
        draft, target, model = self._drafting.draft, runner.net.target, None
        if draft == NONE or (draft is None and not _is_exact(target)):
            return None
        if self._model:
            stored = self._model.tensors.main_format()
            precision = Precision() if stored and stored.is_scaled else _OF_DRAFT_MODEL
            net, logits = build_network(read_architecture(self._model), self._model.tensors, precision, target)
            model = DraftModel(Runner(net, [logits], runner.threads, limits, progress), limits)
        elif head:
            assert head.net.hidden
            own = Runner(head.net, [head.logits, head.net.hidden], runner.threads, limits, progress, lender=runner)
            model = MultiTokenHead(own, limits, head.hidden)
        return Drafter(StepCost(runner.net), runner.geometry.vocabulary, model, self._drafting.remembers)


def _is_exact(target: Cpu | Gpu) -> bool:
    """Whether a row's logits are the same beside a draft as alone. Only then is drafting the default."""
    return backend_for(target).keeps_sum_order


def _is_misspelt(draft: str | os.PathLike[str]) -> bool:
    return isinstance(draft, str) and "/" not in draft and not (draft and Path(draft).exists())


def _check_vocabulary(draft: Checkpoint, name: str, architecture: Family, tokenizer: Tokenizer) -> None:
    """Padding and added tokens may differ, as they do within a family."""
    own, sizes = Tokenizer(draft), (read_architecture(draft).geometry.vocabulary, architecture.geometry.vocabulary)
    remedy = "Use a smaller model of the same family, or draft='lookup' (--draft lookup)."
    if not (own.exists and tokenizer.exists):
        if sizes[0] != sizes[1]:
            raise ModelError(f"the draft model {name} has {sizes[0]} tokens, but the model has {sizes[1]}. {remedy}")
        return
    theirs, ours = own.spellings(), tokenizer.spellings()
    if odd := [token for token in theirs.keys() | ours.keys() if theirs.get(token) != ours.get(token)]:
        token = min(odd)
        raise ModelError(
            f"the draft model {name} has another vocabulary: its token {token} is {theirs.get(token)!r}, "
            f"but the model's is {ours.get(token)!r}. {remedy}"
        )
