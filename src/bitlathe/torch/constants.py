"""Keeping frozen weights prepared, until PyTorch counts a change to one."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any, Final

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from bitlathe.backends.compiled import Compiled
from bitlathe.backends.shared_constants import Origin

# Packs the weights, and returns any copies that it made of them, which the prepared program may go on reading.
Preparer = Callable[[Compiled, Sequence[torch.Tensor], Sequence[Origin]], Sequence[torch.Tensor]]

_version_of: Final = attrgetter("_version")


class _Era:
    """The time between two calls of `refresh`. Ending it reads nothing, so Dynamo traces that with no guard."""

    token: object = None

    def current(self) -> object:
        token = self.token = self.token or object()
        return token


_era: Final = _Era()


def refresh() -> None:
    """Have every model that was compiled with `freeze` or `weights` prepare its weights again, at its next call.

    Call it after changing a frozen weight in a way that PyTorch does not count: through `.data`, through NumPy, or in a
    parameter that was made in inference mode.
    """
    _era.token = None


@cache
def _watch_optimizers() -> None:
    """A fused optimiser changes its parameters without raising their versions."""
    register_optimizer_step_post_hook(lambda *_: refresh())


@dataclass(slots=True)
class _Instance:
    compiled: Compiled
    counted: list[bool]  # Whether each tensor has a version.
    storages: list[tuple[weakref.ref[Any], int]]  # Each tensor's storage, and its address when it was first met.
    stamp: object = None
    copies: Sequence[torch.Tensor] = ()

    @property
    def has_moved(self) -> bool:
        return any((storage := held()) is None or storage.data_ptr() != address for held, address in self.storages)


class Instances:
    """One compiled subgraph, prepared for each set of weights that it meets, until any of their memory is freed."""

    def __init__(self, compiled: Compiled, prepare: Preparer, is_always_stale: bool) -> None:
        self._compiled, self._prepare, self._is_always_stale = compiled, prepare, is_always_stale
        self._known: dict[tuple[int, ...], _Instance] = {}
        _watch_optimizers()

    def prepared(self, weights: Sequence[torch.Tensor]) -> Compiled:
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        instance = self._known.get(addresses) or self._met(weights, addresses)
        era = object() if self._is_always_stale else _era.current()
        stamp = (era, [*map(_version_of, compress(weights, instance.counted))]) if weights else ()
        if stamp != instance.stamp:
            instance.stamp = None  # In case this is interrupted.
            instance.copies = self._prepare(instance.compiled, weights, [_origin(weight, era) for weight in weights])
            instance.stamp = stamp
        return instance.compiled

    def _met(self, weights: Sequence[torch.Tensor], addresses: tuple[int, ...]) -> _Instance:
        known = self._known
        for key in [key for key, instance in list(known.items()) if instance.has_moved]:
            known.pop(key, None)
        storages = (weight.untyped_storage() for weight in weights)
        watched = [(weakref.ref(each, lambda _: known.pop(addresses, None)), each.data_ptr()) for each in storages]
        counted = [not weight.is_inference() for weight in weights]
        known[addresses] = instance = _Instance(self._compiled.fork(), counted, watched)
        return instance


def _origin(weight: torch.Tensor, era: object) -> Origin:
    """The storage is part of its identity, since another may come to have the same address."""
    identity = weakref.ref(weight.untyped_storage()), weight.data_ptr(), weight.stride()
    return Origin(identity, (era, None if weight.is_inference() else weight._version))
