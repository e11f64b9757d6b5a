"""Keeping prepared weights for as long as they are right."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, Final

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from bitlathe.graph.staged import Staged

_SAMPLED_BYTES: Final = 64
_version_of: Final = attrgetter("_version")


class _Era:
    """Weights prepared in an earlier one are stale. Ending it reads nothing, so Dynamo traces that with no guard."""

    token: object = None

    def current(self) -> object:
        token = self.token = self.token or object()
        return token


_era: Final = _Era()


def refresh() -> None:
    """Have every compiled model prepare its weights again, at its next call.

    Call it after changing part of a weight in a way that PyTorch does not count: through `.data`, through NumPy, or in
    a tensor that was made in inference mode.
    """
    _era.token = None


@cache
def _watch_optimizers() -> None:
    """A fused optimiser changes its parameters without raising their versions."""
    register_optimizer_step_post_hook(lambda *_: refresh())


@dataclass(slots=True)
class _Instance:
    staged: Staged
    counted: list[int]  # Which tensors have a version.
    samples: list[memoryview]
    watchers: list[weakref.ref[Any]]
    stamp: object = None
    copies: Sequence[torch.Tensor] = field(default_factory=list)


class Instances:
    """One compiled stretch, prepared for each set of weights that it meets, until any of their memory is freed."""

    def __init__(self, staged: Staged, prepare: Callable[[Staged, Sequence[torch.Tensor]], Sequence[torch.Tensor]]):
        """`prepare` returns any copies that it made, which must live as long as its work is used."""
        self._staged, self._prepare = staged, prepare
        self._known: dict[tuple[int, ...], _Instance] = {}
        _watch_optimizers()

    def prepared(self, weights: Sequence[torch.Tensor], is_stale: bool) -> Staged:
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        instance = self._known.get(addresses) or self._met(weights, addresses)
        versions = [*map(_version_of, map(weights.__getitem__, instance.counted))]
        stamp = _era.current(), versions, b"".join(instance.samples)
        if is_stale or stamp != instance.stamp:
            instance.stamp = None  # In case this is interrupted.
            instance.copies = self._prepare(instance.staged, weights)
            instance.stamp = stamp
        return instance.staged

    def _met(self, weights: Sequence[torch.Tensor], addresses: tuple[int, ...]) -> _Instance:
        known = self._known
        watchers = [weakref.ref(w.untyped_storage(), lambda _: known.pop(addresses, None)) for w in weights]
        counted = [position for position, weight in enumerate(weights) if not weight.is_inference()]
        known[addresses] = instance = _Instance(self._staged.fork(), counted, [*map(_sample, weights)], watchers)
        return instance


def _sample(weight: torch.Tensor) -> memoryview:
    """Its first bytes. They give away most writes that raise no version, such as batch norm's to its statistics."""
    address, storage = weight.data_ptr(), weight.untyped_storage()
    if not (weight.is_cpu and address):
        return memoryview(b"")
    length = min(_SAMPLED_BYTES, weight.nbytes, storage.data_ptr() + storage.nbytes() - address)
    return memoryview((ctypes.c_char * length).from_address(address))
