"""Measuring the inputs of layers on examples, to give each a fixed scale."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import nn

from bitlathe.errors import BitlatheError
from bitlathe.graph.ops.fixed_point import FixedPoint
from bitlathe.torch.examples import arguments_of
from bitlathe.torch.weights import QuantizedWeight

_BINS: Final = 2048
_SHARES: Final = [0.97**step for step in range(76)]  # The fractions of the range to try, down to a tenth.


@dataclass(slots=True)
class Inputs:
    """What the layers that share a weight have been given."""

    low: float = 0
    high: float = 0
    counts: Any = 0  # In equal bins from `low` to `high`.
    sums: Any = 0  # For each channel.
    rows: int = 0

    def fixed_point(self) -> FixedPoint:
        """The int8 grid with the least squared error. Clipping a few values leaves finer steps for the rest."""
        values = self.low + (torch.arange(_BINS, dtype=torch.float64) + 0.5) * (self.high - self.low) / _BINS

        def error(fixed: FixedPoint) -> float:
            clipped = values - values.clamp((-128 - fixed.zero) * fixed.scale, (127 - fixed.zero) * fixed.scale)
            return float((self.counts * (clipped**2 + fixed.scale**2 / 12)).sum())

        return min((FixedPoint.covering(self.low * share, self.high * share) for share in _SHARES), key=error)

    def calibrate(self, weight: QuantizedWeight, floats: torch.Tensor) -> None:
        """Fix the scale of a weight's inputs, and correct each output for its rounding error on the mean input."""
        errors = (floats.detach().float() - weight.dequantize(weight.packed, torch.float32)).permute(weight.order)
        means = (self.sums / self.rows).view(-1, 1, errors.shape[-1])  # By group.
        by_channel = errors.reshape(len(means), len(errors) // len(means), -1, errors.shape[-1]).sum(2)
        weight.calibrate(self.fixed_point(), (by_channel * means).sum(-1).flatten())


def measure(model: nn.Module, examples: Iterable[Any], layers: Mapping[Any, Sequence[Any]]) -> dict[Any, Inputs]:
    """Run the model twice on the examples, in eval mode. A group of `layers` that gets only zeros has no result."""
    is_list = isinstance(examples, Iterable) and not torch.is_tensor(examples)
    calls, found = [*map(arguments_of, examples if is_list else ())], dict[Any, Inputs]()
    if not calls:
        raise BitlatheError(
            "calibrate needs a list of examples. Each is the model's input, or a tuple or a dict of them."
        )

    def widen(own: Inputs, x: torch.Tensor) -> None:
        low, high = map(float, x.aminmax())
        if not torch.isfinite(torch.tensor(high - low)):
            raise BitlatheError("an example gives a layer an input that is not finite. Leave that example out.")
        own.low, own.high = min(own.low, low), max(own.high, high)
        own.sums, own.rows = own.sums + x.reshape(-1, x.shape[-1]).sum(0).double(), own.rows + x.numel() // x.shape[-1]

    def count(own: Inputs, x: torch.Tensor) -> None:
        own.counts = own.counts + x[x != 0].histc(_BINS, own.low, own.high).cpu().double()  # Zeros are exact.

    def hook(key: Any, observe: Callable[[Inputs, torch.Tensor], None]) -> Callable[..., None]:
        def before(layer: Any, args: Any, kwargs: Any) -> None:
            if (x := (*args, *kwargs.values())[0]).numel():
                observe(found.setdefault(key, Inputs()), x.float().movedim(1 - layer.weight.dim(), -1))

        return before

    for observe in (widen, count):
        with ExitStack() as ending, torch.no_grad():
            for module in model.modules():
                ending.callback(setattr, module, "training", module.training)
                module.training = False
            for key, some in layers.items():
                for layer in some:
                    ending.enter_context(layer.register_forward_pre_hook(hook(key, observe), with_kwargs=True))
            for args, kwargs in calls:
                model(*args, **kwargs)
    return {key: own for key, own in found.items() if own.low < own.high}
