"""`quantize`: the linear and convolution layers of a model, with their weights rounded and packed."""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Final, TypeVar

from torch import nn

from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.errors import BitlatheError
from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.torch.calibration import measure
from bitlathe.torch.layers import QuantizedLayer, holder_of, quantized_class
from bitlathe.torch.untrainable import note_replaced
from bitlathe.torch.weights import QuantizedWeight, check_plain

ModelT = TypeVar("ModelT")

_ON_REQUEST: Final = nn.Embedding, nn.EmbeddingBag, nn.RNNBase
_MOST_SUGGESTED: Final = 4  # Patterns, in an error.


def quantize(
    model: ModelT,
    format: str | Format,
    *,
    activations: str | Format | None = None,
    skip: str | Collection[str] = (),
    also: Collection[type] = (),
    calibrate: Iterable[Any] | None = None,
) -> ModelT:
    """Round the weights of its `Linear`, `Conv1d`, `Conv2d` and experts' layers to `format`, in place, and return it.

    With `activations`, such as "int8_g32", those layers round their inputs too. A layer that is quantised already stays
    as it is, so parts of a model can have formats of their own. `skip` has the names of parameters to leave as floats,
    or patterns such as "*.experts.*". If most of the other weights cannot be quantised, that is an error. Embeddings
    and recurrent layers stay floats, unless `also` has their class or the model is just one of them.

    `calibrate` has examples of the model's inputs. Layers then round theirs to int8, with fixed scales from those.
    """
    formats = weight_format(format), activation_format("f32" if activations is None else activations)
    if not isinstance(model, nn.Module):
        raise BitlatheError(f"a {type(model).__name__} is no torch.nn.Module. For a matrix, use bitlathe.quantize.")
    if not isinstance(also, Collection) or not all(isinstance(each, type) for each in also):
        raise BitlatheError(f"also is {also!r:.60}. Give a list of classes, as in also=[torch.nn.LSTM].")
    modules = dict(model.named_modules())
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    # By identity, so that each float weight is freed as soon as its layers are done.
    tied: dict[tuple[int, tuple[int, ...]], list[tuple[str, Any, str, type[QuantizedLayer]]]] = {}
    for prefix, layer in modules.items():
        is_wanted = not isinstance(layer, _ON_REQUEST) or layer is model or isinstance(layer, tuple(also))
        if not (is_wanted and (kind := quantized_class(layer.__class__))):
            continue
        if getattr(layer, "max_norm", None) is not None:
            raise BitlatheError(f"{prefix or 'the table'} has a max_norm, so its calls change it. Name it in skip.")
        weights = {name: layer._parameters.get(name) for name in kind.orders(layer)}
        if all(weight is not None and id(weight) not in skipped for weight in weights.values()):
            for name, order in kind.orders(layer).items():
                check_plain(weights[name], key := f"{prefix}.{name}".lstrip("."))
                if all(weight.numel() for weight in weights.values()):
                    tied.setdefault((id(weights[name]), order), []).append((key, layer, name, kind))
    _check_coverage(modules, {identity for identity, _ in tied}, skipped)
    wanted = {
        at: [each[1] for each in layers] for at, layers in tied.items() if all(_takes_bytes(each[1]) for each in layers)
    }
    measured = {} if calibrate is None else measure(model, calibrate, wanted)
    for (identity, order), layers in tied.items():
        key, first, name, kind = layers[0]
        quantized = kind.weight_class(first._parameters[name], key, order, *formats)
        if inputs := measured.get((identity, order)):
            inputs.calibrate(quantized, first._parameters[name])
        note_replaced(first._parameters[name], key)
        for _, layer, name, new_class in layers:
            del layer._parameters[name]
            layer.__class__ = new_class
            layer.add_module(holder_of(name), quantized)
    for module in modules.values():
        _leave_fused_path(module)
    return model


def _takes_bytes(layer: Any) -> bool:
    """Whether it is a product whose channels fill the words of an integer instruction, as those of an image do not."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        return bool(layer.in_channels // layer.groups % BYTES_PER_LANE == 0)
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def _skipped(model: Any, patterns: Collection[str]) -> set[int]:
    """The identities of the parameters that the patterns name."""
    parameters, found = dict(model.named_parameters(remove_duplicate=False)), set[int]()
    for pattern in patterns:
        if not (names := [name for name in parameters if isinstance(pattern, str) and fnmatchcase(name, pattern)]):
            raise BitlatheError(f"skip has {pattern!r}, which names no parameter. See model.named_parameters().")
        found.update(id(parameters[name]) for name in names)
    return found


def _check_coverage(modules: Mapping[str, Any], chosen: Collection[int], skipped: Collection[int]) -> None:
    """Refuse a model most of whose matrices would stay floats. Embeddings do by default, so they get only a warning."""
    covered = sum(math.prod(module.shape) for module in modules.values() if isinstance(module, QuantizedWeight))
    tables, others, seen = dict[str, int](), dict[str, int](), set(skipped)
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if id(parameter) in seen or nn.parameter.is_lazy(parameter):
                continue
            if id(parameter) in chosen:
                covered += parameter.numel()
            elif sum(extent > 1 for extent in parameter.shape) > 1:
                (tables if isinstance(module, nn.Embedding | nn.EmbeddingBag) else others)[name] = parameter.numel()
            seen.add(id(parameter))

    def problem(left: Mapping[str, int]) -> str:
        share, names = sum(left.values()) / (covered + sum(left.values())), sorted(left, key=lambda name: -left[name])
        patterns = [*dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)][:_MOST_SUGGESTED]
        return (
            f"{share:.0%} of the weights, such as {names[0]}, are in no Linear, Conv1d or Conv2d layer, nor in "
            "transformers' experts, and cannot be quantised. To quantise the rest, name them in skip, as in "
            f"skip={patterns}. For embeddings and recurrent layers, name their classes in also."
        )

    if sum(others.values()) > covered:
        raise BitlatheError(problem(others))
    if sum((tables | others).values()) > covered:
        warnings.warn(problem(tables | others), stacklevel=3)


def _leave_fused_path(module: Any) -> None:
    """Turn off the fast paths that would pass float copies of the weights to one kernel."""
    if isinstance(module, nn.TransformerEncoderLayer) and isinstance(module.linear1, QuantizedLayer):
        module.activation_relu_or_gelu = 0  # Which activations that kernel has. Nothing else reads it.
    if isinstance(module, nn.RNNBase) and isinstance(module, QuantizedLayer):
        module.__dict__.pop("_flat_weights", None)  # It would keep the floats.
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
