"""The module that holds a quantised layer's packed weight."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.format import F32, Format
from bitlathe.formats.stacked import stacked
from bitlathe.frontends.arrays import as_numpy
from bitlathe.frontends.weight import packed_bytes
from bitlathe.graph.ops.fixed_point import FixedPoint
from bitlathe.quantisers.encoder import encode
from bitlathe.torch import quantized_ops as ops
from bitlathe.torch import state
from bitlathe.torch.grouped_ops import grouped_linear
from bitlathe.torch.packed import Spec
from bitlathe.torch.read_only import ReadOnly


def check_plain(weight: Any, key: str) -> None:
    if type(weight) not in (torch.Tensor, nn.Parameter) or weight.is_meta or not weight.is_floating_point():
        kind = f"{type(weight).__name__} of {weight.dtype} on {weight.device}" if torch.is_tensor(weight) else "value"
        raise BitlatheError(f"{key} is a {kind}, so it cannot be quantised. Load a plain tensor of floats into it.")


class QuantizedWeight(nn.Module):  # type: ignore[misc]
    """A packed weight. It is a module, so that tied layers go on sharing it when moved, copied or loaded."""

    packed: torch.Tensor
    example: torch.Tensor
    # Calibration's correction to each output's bias. It is not a buffer, so that casting the module leaves it f32.
    offsets: torch.Tensor | None = None

    def __init__(
        self, values: torch.Tensor, key: str, order: tuple[int, ...], format: Format, activations: Format
    ) -> None:
        """`order` puts the axes of the layer's own weight in the order of a `Spec`."""
        super().__init__()
        self.shape, self.order = tuple(values.shape), order
        self.spec = self._spec(format, activations).text
        self.register_buffer("example", values.detach().new_empty(0), persistent=False)  # Its type follows `to`.
        self.register_buffer("packed", None, persistent=False)
        self.assign(values, key)

    def assign(self, values: torch.Tensor, key: str) -> None:
        values = values.clone() if isinstance(values, ReadOnly) else values
        check_plain(values, key)
        if values.shape != self.shape:
            raise ShapeError(
                f"{key} has shape {tuple(values.shape)}, but this layer's is {self.shape}. Check the model."
            )
        spec = Spec.of(self.spec)
        matrix = as_numpy(self._as_matrix(values.detach().cpu().permute(self.order)), key)
        packed = packed_bytes(spec.packing, lambda start, stop: encode(matrix[start:stop], spec.format, name=key))
        self.packed = torch.from_numpy(packed).to(self.example.device)
        if fixed := spec.fixed_point:
            self.calibrate(fixed)

    def calibrate(self, fixed: FixedPoint, errors: torch.Tensor | float = 0) -> None:
        """Round inputs to this from now on. `errors` is what the rounded weight takes from each output, on average."""
        totals = ops.dequantize(self.packed, self.spec, torch.float64).sum(1)
        self._set_calibration(fixed, (errors - totals * fixed.zero * fixed.scale).float())

    def _set_calibration(self, fixed: FixedPoint, offsets: torch.Tensor) -> None:
        self.spec = replace(Spec.of(self.spec), activations=F32, fixed_point=fixed).text
        self.offsets = offsets.to(self.packed.device, copy=True)

    def with_offsets(self, bias: torch.Tensor | None) -> torch.Tensor | None:
        """A layer's bias, as its operator takes it."""
        return bias if self.offsets is None else self.offsets if bias is None else self.offsets + bias

    def entries(self, key: str) -> dict[str, torch.Tensor]:
        spec = Spec.of(self.spec)
        own = state.entries(key, self.packed, spec.packing)
        return own | state.calibration_entries(key, spec.fixed_point, self.offsets) if spec.fixed_point else own

    def take(self, key: str, entries: dict[str, Any]) -> None:
        """Load this weight from a state dict, and remove its entries."""
        if any(name.startswith(f"{key}.") for name in entries):
            spec = Spec.of(self.spec)
            calibration = state.take_calibration(key, entries, spec.matrix[0])
            self.packed = state.take(key, entries, spec.packing).to(self.example.device)
            if calibration:
                self._set_calibration(*calibration)
            elif spec.fixed_point:
                self.calibrate(spec.fixed_point)
        else:
            self.assign(entries.pop(key), key)

    def dequantize(self, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        axes = [*map(self.order.index, range(len(self.order)))]
        return self._from_matrix(ops.dequantize(packed, self.spec, dtype)).permute(axes).contiguous()

    @property
    def ordered_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    def _spec(self, format: Format, activations: Format) -> Spec:
        is_convolution = len(self.shape) > 2  # Its rows span several pixels, which are rounded one by one.
        return Spec(self.ordered_shape, replace(format, rotation=None) if is_convolution else format, activations)

    def _as_matrix(self, ordered: torch.Tensor) -> torch.Tensor:
        return ordered.flatten(1)

    def _from_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.view(self.ordered_shape)

    def extra_repr(self) -> str:
        spec = Spec.of(self.spec)
        return f"{spec.format}, activations={spec.fixed_point or spec.activations}"

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Move the packed bytes to another device, but never cast them, as `Module.type` would."""
        self.example = function(self.example)
        is_cast = (moved := function(self.packed)).dtype != torch.uint8
        self.packed = self.packed.to(moved.device) if is_cast else moved
        self.offsets = None if self.offsets is None else self.offsets.to(moved.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the portable entries of a state dict, and not the bytes that are packed for this machine."""
        return {**super().__getstate__(), "_buffers": {"example": self.example}, "entries": self.entries("weight")}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in saved.items() if name != "entries"})
        self.register_buffer("packed", None, persistent=False)
        self.take("weight", dict(saved["entries"]))


class QuantizedStack(QuantizedWeight):
    """A packed weight of [experts, outputs, inputs]. It is one matrix, in which no two experts share a scale."""

    def multiply(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return grouped_linear(x, chosen, self.packed, self.spec, *self.ordered_shape[:2])

    def _spec(self, format: Format, activations: Format) -> Spec:
        experts, rows, columns = self.ordered_shape
        format, interval = stacked(format, (rows, columns))
        return Spec((experts * interval, columns), format, activations)

    def _as_matrix(self, ordered: torch.Tensor) -> torch.Tensor:
        missing = Spec.of(self.spec).shape[0] // len(ordered) - ordered.shape[1]
        return (nn.functional.pad(ordered, (0, 0, 0, missing)) if missing else ordered).flatten(0, 1)

    def _from_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        experts, rows, columns = self.ordered_shape
        return matrix.view(experts, -1, columns)[:, :rows]
