"""A checkpoint's tensors under their Hugging Face names, whatever holds them."""

import math
import mmap
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Final, TypeAlias

from bitlathe.checkpoints.assemble import runnable
from bitlathe.checkpoints.files import Mapped
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.codec import Encoded, decode
from bitlathe.formats.format import Format

Openers: TypeAlias = Mapping[str, Callable[[], Stored]]

_RESIDENT_ELEMENTS: Final = 1 << 24  # After so many are read, the files' pages are given back.


class Tensors:
    """Errors name the weights' `source`, the `config` that they must fit, and a tensor as `spell` gives it."""

    def __init__(
        self,
        openers: Openers,
        identity: str,
        source: str,
        config: str,
        spell: Callable[[str], str] = str,
        *,
        files: Sequence[Mapped],
    ) -> None:
        self._openers, self._identity, self._residence = openers, identity, _Residence(files)
        self._source, self._config, self._spell = source, config, spell
        self._opened: dict[str, Stored] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._openers

    def identity(self) -> str:
        """Changes whenever a decoded value could, and costs nothing to compute."""
        return self._identity

    def main_format(self) -> Format | None:
        """The format that holds the most weights."""
        counts: Counter[Format] = Counter()
        for stored in (self._open(name) for name in self._openers if name.endswith(".weight")):
            counts[stored.format] += math.prod(stored.shape)
        return max(counts, key=counts.__getitem__, default=None)

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        """A tensor that must exist and have this shape. None of its codes are read yet."""
        if name not in self:
            raise ModelError(f"{self._source} has no tensor {self._spell(name)}. Its config and weights do not match.")
        stored = self._open(name)
        if stored.shape != shape:
            raise ModelError(
                f"{self._spell(name)} has shape {stored.shape}, but {self._config} implies {shape}. "
                "Use the config that was published with these weights."
            )
        return stored

    def check_unused(self, used: Collection[str]) -> None:
        """Refuse to leave out a tensor that could change the result.

        One outside the modules that run, such as a reward head, cannot. Nor can the biases of zeros that GPTQ's
        writers give to every layer.
        """
        roots = {name.partition(".")[0] for name in used}
        for name in sorted(self._openers.keys() - used):
            if name.partition(".")[0] in roots and not (name.endswith(".bias") and self._is_zero(name)):
                raise ModelError(
                    f"{self._source} has the tensor {self._spell(name)}, which the model in {self._config} does not "
                    "use. Use the config that was published with these weights, or a model without that tensor."
                )

    def _is_zero(self, name: str) -> bool:
        stored = self._open(name)
        return len(stored.shape) == 1 and not decode(stored.read(0, 1)).any()

    def _open(self, name: str) -> Stored:
        if name not in self._opened:
            try:
                stored = runnable(self._openers[name]())
            except FormatError as error:
                raise ModelError(f"cannot load {self._spell(name)} from {self._source}: {error}") from error
            self._opened[name] = replace(stored, read=partial(self._residence.read, stored))
        return self._opened[name]


class _Residence:
    """Keeps mapped files from filling the process's memory. A page that was given back returns when it is touched."""

    def __init__(self, files: Sequence[Mapped]) -> None:
        self._mappings = [file.content for file in files if isinstance(file.content, mmap.mmap)]
        self._elements = 0

    def read(self, stored: Stored, start: int, stop: int) -> Encoded:
        self._elements += (stop - start) * stored.shape[-1]
        if self._elements > _RESIDENT_ELEMENTS:
            self._elements = 0
            for mapping in self._mappings:
                with suppress(OSError):  # Locked pages stay.
                    mapping.madvise(mmap.MADV_DONTNEED)
        return stored.read(start, stop)
