"""What a layer becomes when it is quantised: a subclass of its own class, whose weight is packed."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import nn

from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.formats.format import Format
from bitlathe.formats.stacked import stacked
from bitlathe.frontends.arrays import as_numpy
from bitlathe.frontends.weight import packed_bytes
from bitlathe.quantisers.encoder import encode
from bitlathe.torch import quantized_ops as ops
from bitlathe.torch import state
from bitlathe.torch.grouped_ops import grouped_linear
from bitlathe.torch.packed import Spec
from bitlathe.torch.read_only import ReadOnly, read_only_in_graph
from bitlathe.torch.untrainable import note_replaced, watch_optimizers


def check_plain(weight: Any, key: str) -> None:
    if type(weight) not in (torch.Tensor, nn.Parameter) or weight.is_meta or not weight.is_floating_point():
        kind = f"{type(weight).__name__} of {weight.dtype} on {weight.device}" if torch.is_tensor(weight) else "value"
        raise BitlatheError(f"{key} is a {kind}, so it cannot be quantised. Load a plain tensor of floats into it.")


class QuantizedWeight(nn.Module):  # type: ignore[misc]
    """A packed weight. It is a module, so that tied layers go on sharing it when moved, copied or loaded."""

    packed: torch.Tensor
    example: torch.Tensor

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

    def entries(self, key: str) -> dict[str, torch.Tensor]:
        return state.entries(key, self.packed, Spec.of(self.spec).packing)

    def take(self, key: str, entries: dict[str, Any]) -> None:
        """Load this weight from a state dict, and remove its entries."""
        if any(name.startswith(f"{key}.") for name in entries):
            self.packed = state.take(key, entries, Spec.of(self.spec).packing).to(self.example.device)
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
        return f"{spec.format}, activations={spec.activations}"

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Move the packed bytes to another device, but never cast them, as `Module.type` would."""
        self.example = function(self.example)
        is_cast = (moved := function(self.packed)).dtype != torch.uint8
        self.packed = self.packed.to(moved.device) if is_cast else moved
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
        return grouped_linear(_autocast(x), chosen, self.packed, self.spec, *self.ordered_shape[:2])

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


def holder_of(name: str) -> str:
    """The submodule of a quantised layer that holds the weight of this name."""
    return "quantized" if name == "weight" else f"quantized_{name}"


def _decoded(name: str) -> property:
    """The decoded weight, read-only, for code that does not call the layer. A compiler drops it if it is unused."""
    holder = holder_of(name)

    def weight(layer: nn.Module) -> torch.Tensor:
        own = getattr(layer, holder)
        if torch.compiler.is_compiling():
            return read_only_in_graph(own.dequantize(own.packed, own.example.dtype))
        watch_optimizers()
        return ReadOnly(own.shape, own.example, partial(own.dequantize, own.packed, own.example.dtype))

    return property(weight)


class QuantizedLayer(nn.Module):  # type: ignore[misc]
    order: ClassVar[tuple[int, ...]]
    float_class: ClassVar[type]
    weight_class: ClassVar[type[QuantizedWeight]] = QuantizedWeight

    weight = _decoded("weight")

    @classmethod
    def orders(cls, layer: nn.Module) -> dict[str, tuple[int, ...]]:
        """The weights of such a layer, quantised yet or not, each with the order that a `Spec` has its axes in."""
        return {"weight": cls.order}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.orders(self):
            getattr(self, holder_of(name)).assign(value, "the new weight")
            note_replaced(value, "a layer's weight")
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self.orders(self):
            destination.update(getattr(self, holder_of(name)).entries(prefix + name))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, entries: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        for name in self.orders(self):
            if (key := prefix + name) in entries:
                getattr(self, holder_of(name)).take(key, entries)
            else:
                missing.append(key)
        super()._load_from_state_dict(entries, prefix, metadata, strict, missing, *others)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle by way of the float class, since this one is made at run time and cannot be imported."""
        return new_layer, (self.float_class,), self.__getstate__()


def _autocast(input: torch.Tensor) -> torch.Tensor:
    """The input as autocast would give it to the float layer. The result then has its type."""
    device = input.device.type
    is_eligible = input.is_floating_point() and input.dtype != torch.float64 and device in ("cpu", "cuda")
    return input.to(torch.get_autocast_dtype(device)) if is_eligible and torch.is_autocast_enabled(device) else input


class _Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return ops.linear(_autocast(input), self.quantized.packed, self.bias, self.quantized.spec)


def _convolve(layer: Any, input: torch.Tensor) -> torch.Tensor:
    if input.dim() == len(layer.order) - 1:
        return _convolve(layer, input[None])[0]
    padding, own = layer.padding, layer.quantized
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        input, padding = nn.functional.pad(input, layer._reversed_padding_repeated_twice, mode), [0] * len(layer.stride)
    return ops.convolution(
        _autocast(input), own.packed, layer.bias, own.spec, layer.stride, padding, layer.dilation, layer.groups
    )


class _Conv1d(nn.Conv1d):  # type: ignore[misc]
    forward = _convolve


class _Conv2d(nn.Conv2d):  # type: ignore[misc]
    forward = _convolve


class _Transposed:
    """For the `Conv1D` of transformers, which is a linear layer with a weight of [inputs, outputs]."""

    forward = _Linear.forward


class _Experts(QuantizedLayer):
    """For the experts of transformers' models, which say by their attributes how they lay out their 3-D weights."""

    weight_class = QuantizedStack
    gate_up_proj, up_proj, down_proj = map(_decoded, ("gate_up_proj", "up_proj", "down_proj"))

    @classmethod
    def orders(cls, layer: nn.Module) -> dict[str, tuple[int, ...]]:
        names = "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
        return dict.fromkeys(names, (0, 2, 1) if layer.is_transposed else (0, 1, 2))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        def project(name: str, x: torch.Tensor) -> torch.Tensor:
            y = getattr(self, holder_of(name)).multiply(x, top_k_index).flatten(0, 1)
            return y + getattr(self, f"{name}_bias")[top_k_index.flatten()] if self.has_bias else y

        first, last = self.orders(self)
        hidden = (self._apply_gate if self.has_gate else self.act_fn)(project(first, hidden_states[:, None]))
        y = project(last, hidden.unflatten(0, top_k_index.shape))
        y = self._apply_post_expert_norm(y, top_k_index.flatten()) if getattr(self, "has_post_expert_norm", 0) else y
        return (y.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


@cache
def quantized_class(original: type) -> type[QuantizedLayer] | None:
    """The quantised subclass of a layer's class, if it has one. A user's `forward` reaches ours through `super`."""
    if issubclass(original, QuantizedLayer):
        return None

    def derived(order: tuple[int, ...], *bases: type) -> type[QuantizedLayer]:
        attributes = {"order": order, "float_class": original, "__module__": __name__}
        bases = bases if _Experts in bases else (QuantizedLayer, *bases)
        return type(f"Quantized{original.__name__}", bases, attributes)

    if original.__name__ == "Conv1D" and original.__module__.startswith("transformers."):
        return derived((1, 0), _Transposed, original)
    if original.__module__.startswith("transformers.models.") and hasattr(original, "_apply_gate"):
        return derived((), _Experts, original)
    for ours, order in ((_Linear, (0, 1)), (_Conv1d, (0, 2, 1)), (_Conv2d, (0, 2, 3, 1))):
        if issubclass(original, ours.__bases__):
            return derived(order, ours) if original in ours.__bases__ else derived(order, original, ours)
    return None


def new_layer(original: type) -> Any:
    """An empty quantised layer, for unpickling. Pickles name this function, so it must not move."""
    return object.__new__(quantized_class(original) or original)
