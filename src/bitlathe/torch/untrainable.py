"""Refusing an optimiser's step on a quantised weight, which would otherwise do nothing."""

from functools import cache
from typing import Any, Final

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from bitlathe.errors import BitlatheError
from bitlathe.torch.read_only import TRAINING_REFUSAL, ReadOnly

_replaced: Final = WeakIdKeyDictionary()  # The key of each float parameter that a quantised weight was made from.


def note_replaced(parameter: torch.Tensor, key: str) -> None:
    """Remember a parameter that was quantised: an optimiser may still hold it, though no gradient will reach it."""
    if isinstance(parameter, torch.nn.Parameter):
        _replaced[parameter] = key
        watch_optimizers()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, ReadOnly):
                raise BitlatheError(f"{TRAINING_REFUSAL} Or leave it out of the optimiser.")
            # One that has a gradient is still in use elsewhere, as a tied embedding is.
            if parameter.requires_grad and parameter.grad is None and parameter in _replaced:
                raise BitlatheError(
                    f"the optimiser holds the floats that {_replaced[parameter]} was quantised from, but "
                    f"{TRAINING_REFUSAL} Or make the optimiser from the quantised model's parameters."
                )
