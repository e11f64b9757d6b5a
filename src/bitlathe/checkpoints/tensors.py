"""A checkpoint's tensors under their Hugging Face names, whatever holds them."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from bitlathe.checkpoints.assemble import runnable
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codec import decode
from bitlathe.formats.format import Format

Openers: TypeAlias = Mapping[str, Callable[[], Stored]]


@dataclass(eq=False)
class Tensors:
    """A model's tensors, opened lazily. Errors name the `source`, the `config`, and a tensor as `spell` gives it."""

    openers: Openers
    identity: str  # Changes whenever a decoded value could, and costs nothing to compute.
    source: str
    config: str
    spell: Callable[[str], str] = str
    _opened: dict[str, Stored] = field(default_factory=dict, init=False)
    _waived: set[str] = field(default_factory=set, init=False)

    def __contains__(self, name: str) -> bool:
        return name in self.openers

    def main_format(self) -> Format | None:
        """The format that holds the most weights."""
        counts: Counter[Format] = Counter()
        for stored in (self.open(name) for name in self.openers if name.endswith(".weight")):
            counts[stored.format] += math.prod(stored.shape)
        return max(counts, key=counts.__getitem__, default=None)

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The named tensor, which must have this shape. None of its codes are read yet."""
        if name not in self:
            raise ModelError(f"{self.source} has no tensor {self.spell(name)}. Its config and weights do not match.")
        stored = self.open(name)
        if stored.shape != shape:
            raise ModelError(
                f"{self.spell(name)} has shape {stored.shape}, but {self.config} implies {shape}. "
                "Use the config that was published with these weights."
            )
        return stored

    def waive(self, *prefixes: str) -> None:
        """Allow tensors whose names start so to go unused. The model is known not to depend on them."""
        self._waived.update(prefixes)

    def check_unused(self, used: Collection[str]) -> None:
        """Refuse to leave out a tensor that could change the result.

        One outside the modules that run, such as a reward head, cannot. Nor can the biases of zeros that GPTQ's
        writers give to every layer.
        """
        roots = {name.partition(".")[0] for name in used}
        for name in sorted(each for each in self.openers.keys() - used if not each.startswith((*self._waived,))):
            if name.partition(".")[0] in roots and not (name.endswith(".bias") and self._is_zero(name)):
                raise ModelError(
                    f"{self.source} has the tensor {self.spell(name)}, which the model in {self.config} does not "
                    "use. Use the config that was published with these weights, or a model without that tensor."
                )

    def _is_zero(self, name: str) -> bool:
        stored = self.open(name)
        return len(stored.shape) == 1 and not decode(stored.read(0, 1)).any()

    def open(self, name: str) -> Stored:
        if name not in self._opened:
            try:
                self._opened[name] = runnable(self.openers[name](), name)
            except FormatError as error:
                raise ModelError(f"cannot load {self.spell(name)} from {self.source}: {error}") from error
        return self._opened[name]
