"""What a layer becomes when it is quantised: a subclass of its own class, whose weight is packed."""

from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import nn

from bitlathe.errors import BitlatheError
from bitlathe.torch import quantized_ops as ops
from bitlathe.torch import recurrent_ops
from bitlathe.torch.read_only import ReadOnly, read_only_in_graph
from bitlathe.torch.untrainable import note_replaced, watch_optimizers
from bitlathe.torch.weights import QuantizedStack, QuantizedWeight


def holder_of(name: str) -> str:
    """The submodule of a quantised layer that holds the weight of this name."""
    return "quantized" if name == "weight" else f"quantized_{name}"


def _decoded(name: str, layer: nn.Module) -> torch.Tensor:
    """The decoded weight, read-only, for code that does not call the layer. A compiler drops it if it is unused."""
    own = getattr(layer, holder_of(name))
    if torch.compiler.is_compiling():
        return read_only_in_graph(own.dequantize(own.packed, own.example.dtype))
    watch_optimizers()
    return ReadOnly(own.shape, own.example, partial(own.dequantize, own.packed, own.example.dtype))


def _decoding(name: str) -> property:
    return property(lambda layer: _decoded(name, layer))


class QuantizedLayer(nn.Module):  # type: ignore[misc]
    order: ClassVar[tuple[int, ...]]
    float_class: ClassVar[type]
    weight_class: ClassVar[type[QuantizedWeight]] = QuantizedWeight

    weight = _decoding("weight")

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
    if not torch._C._is_any_autocast_enabled():
        return input
    device = input.device.type
    is_eligible = input.is_floating_point() and input.dtype != torch.float64 and device in ("cpu", "cuda")
    return input.to(torch.get_autocast_dtype(device)) if is_eligible and torch.is_autocast_enabled(device) else input


class _Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        own = self.quantized
        return ops.linear(_autocast(input), own.packed, own.with_offsets(self.bias), own.spec)


def _convolve(layer: Any, input: torch.Tensor) -> torch.Tensor:
    if input.dim() == len(layer.order) - 1:
        return _convolve(layer, input[None])[0]
    padding, own = layer.padding, layer.quantized
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        input, padding = nn.functional.pad(input, layer._reversed_padding_repeated_twice, mode), [0] * len(layer.stride)
    return ops.convolution(
        _autocast(input),
        own.packed,
        own.with_offsets(layer.bias),
        own.spec,
        layer.stride,
        padding,
        layer.dilation,
        layer.groups,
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
    gate_up_proj, up_proj, down_proj = map(_decoding, ("gate_up_proj", "up_proj", "down_proj"))

    @classmethod
    def orders(cls, layer: nn.Module) -> dict[str, tuple[int, ...]]:
        names = "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
        return dict.fromkeys(names, (0, 2, 1) if layer.is_transposed else (0, 1, 2))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        def project(name: str, x: torch.Tensor) -> torch.Tensor:
            y = getattr(self, holder_of(name)).multiply(_autocast(x), top_k_index).flatten(0, 1)
            return y + getattr(self, f"{name}_bias")[top_k_index.flatten()] if self.has_bias else y

        first, last = self.orders(self)
        hidden = (self._apply_gate if self.has_gate else self.act_fn)(project(first, hidden_states[:, None]))
        y = project(last, hidden.unflatten(0, top_k_index.shape))
        y = self._apply_post_expert_norm(y, top_k_index.flatten()) if getattr(self, "has_post_expert_norm", 0) else y
        return (y.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _rows(table: Any, indices: torch.Tensor) -> torch.Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise BitlatheError(f"the indices are of {indices.dtype}. Convert them to int64.")
    own = table.quantized
    return ops.take_rows(own.packed, own.spec, indices.flatten()).to(own.example.dtype)


class _Embedding(nn.Embedding):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _rows(self, input).view(*input.shape, self.embedding_dim)


class _EmbeddingBag(nn.EmbeddingBag):  # type: ignore[misc]
    def forward(self, input: torch.Tensor, offsets: Any = None, per_sample_weights: Any = None) -> torch.Tensor:
        """Bags of the decoded rows. Compiled, each is decoded as it is added."""
        places = torch.arange(input.numel(), dtype=input.dtype, device=input.device).view(input.shape)
        options = {
            "mode": self.mode,
            "per_sample_weights": per_sample_weights,
            "include_last_offset": self.include_last_offset,
        }
        if self.padding_idx is not None:  # Row 0 is added to stand for the padding.
            places, options["padding_idx"] = torch.where(input == self.padding_idx, 0, places + 1), 0
            input = nn.functional.pad(input.flatten(), (1, 0))
        return nn.functional.embedding_bag(places, _rows(self, input), offsets, **options)


class _Recurrent(QuantizedLayer):
    """For LSTM, GRU and RNN. A call that is not native, as in training, decodes the weights for PyTorch."""

    _flat_weights = property(lambda self: [getattr(self, name) for name in self._flat_weights_names], lambda *_: None)
    _init_flat_weights = _update_flat_weights = flatten_parameters = lambda self: None

    @classmethod
    def orders(cls, layer: nn.Module) -> dict[str, tuple[int, ...]]:
        return {name: (0, 1) for name in layer._flat_weights_names if name.startswith("weight")}

    def __getattr__(self, name: str) -> Any:
        return _decoded(name, self) if holder_of(name) in self._modules else super().__getattr__(name)

    def forward(self, input: Any, hx: Any = None) -> Any:
        names, holders = self._flat_weights_names, self._modules
        parameters = [
            recurrent_ops.Parameter(holders[holder_of(name)].packed, holders[holder_of(name)].spec)
            if name.startswith("weight")
            else recurrent_ops.Parameter(getattr(self, name))
            for name in names
        ]
        given = [] if hx is None else [*hx] if self.mode == "LSTM" else [hx]
        others = [*given, *(each.tensor for each in parameters)]
        if not recurrent_ops.is_native(input, others, self.dropout > 0 and self.training) or input.dim() not in (2, 3):
            return super().forward(input, hx)
        is_batched, directions = input.dim() == 3, 1 + self.bidirectional
        x = input[:, None] if not is_batched else input.transpose(0, 1) if self.batch_first else input
        widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + (self.mode == "LSTM")]
        shapes = [(self.num_layers * directions, x.shape[1], width) for width in widths]
        initial = [each if is_batched else each[:, None] for each in given] or [x.new_zeros(shape) for shape in shapes]
        if [each.shape for each in initial] != shapes:
            return super().forward(input, hx)  # It says what is wrong.
        y, *last = recurrent_ops.layers(self.mode, x, initial, parameters, self.bias, directions)
        if not is_batched:
            y, last = y[:, 0], [each[:, 0] for each in last]
        return y.transpose(0, 1) if is_batched and self.batch_first else y, tuple(last) if last[1:] else last[0]


@cache
def quantized_class(original: type) -> type[QuantizedLayer] | None:
    """The quantised subclass of a layer's class, if it has one. A user's `forward` reaches ours through `super`."""
    if issubclass(original, QuantizedLayer):
        return None

    def derived(order: tuple[int, ...], *bases: type) -> type[QuantizedLayer]:
        attributes = {"order": order, "float_class": original, "__module__": __name__}
        bases = bases if issubclass(bases[0], QuantizedLayer) else (QuantizedLayer, *bases)
        return type(f"Quantized{original.__name__}", bases, attributes)

    if original.__name__ == "Conv1D" and original.__module__.startswith("transformers."):
        return derived((1, 0), _Transposed, original)
    if original.__module__.startswith("transformers.models.") and hasattr(original, "_apply_gate"):
        return derived((), _Experts, original)
    if original in (nn.LSTM, nn.GRU, nn.RNN):
        return derived((), _Recurrent, original)
    matrices = ((ours, (0, 1)) for ours in (_Linear, _Embedding, _EmbeddingBag))
    for ours, order in (*matrices, (_Conv1d, (0, 2, 1)), (_Conv2d, (0, 2, 3, 1))):
        if issubclass(original, ours.__bases__):
            return derived(order, ours) if original in ours.__bases__ else derived(order, original, ours)
    return None


def new_layer(original: type) -> Any:
    """An empty quantised layer, for unpickling. Pickles name this function, so it must not move."""
    return object.__new__(quantized_class(original) or original)
