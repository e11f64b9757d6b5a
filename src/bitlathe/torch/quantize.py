"""`quantize`: the linear and convolution layers of a model, with their weights rounded and packed."""

from typing import Any, TypeVar

from torch import nn

from bitlathe.errors import BitlatheError
from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.torch.layers import QuantizedLayer, QuantizedWeight, check_plain, quantized_class

ModelT = TypeVar("ModelT")


def quantize(model: ModelT, format: str | Format, *, activations: str | Format | None = None) -> ModelT:
    """Round the weights of its `Linear`, `Conv1d` and `Conv2d` layers to `format`, in place, and return the model.

    With `activations`, such as "int8_g32", those layers round their inputs too. A layer that is quantised already stays
    as it is, so parts of a model can have formats of their own.
    """
    formats = weight_format(format), activation_format("f32" if activations is None else activations)
    modules = _modules(model)
    # By identity, so that each float weight is freed as soon as its layers are done.
    tied: dict[tuple[int, tuple[int, ...]], list[tuple[str, Any, type]]] = {}
    for name, layer in modules.items():
        kind, weight = quantized_class(layer.__class__), layer._parameters.get("weight")
        if kind and weight is not None:
            check_plain(weight, key := f"{name}.weight".lstrip("."))
            if weight.numel():
                tied.setdefault((id(weight), kind.order), []).append((key, layer, kind))
    for (_, order), layers in tied.items():
        key, first, _ = layers[0]
        quantized = QuantizedWeight(first.weight, key, order, *formats)
        for _, layer, new_class in layers:
            del layer.weight
            layer.__class__, layer.quantized = new_class, quantized
    for module in modules.values():
        _leave_fused_path(module)
    return model


def _modules(model: Any) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise BitlatheError(f"a {type(model).__name__} is no torch.nn.Module. For a matrix, use bitlathe.quantize.")
    return dict(model.named_modules())


def _leave_fused_path(module: Any) -> None:
    """PyTorch's encoder would pass float copies of its layers' weights to one kernel, and never call the layers."""
    if isinstance(module, nn.TransformerEncoderLayer) and isinstance(module.linear1, QuantizedLayer):
        module.activation_relu_or_gelu = 0  # Which activations that kernel has. Nothing else reads it.
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
