"""Decompositions of the fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` use."""

import math
from collections.abc import Callable
from typing import Any, Final, TypeAlias

import torch
from torch.nn import functional

Tensor: TypeAlias = torch.Tensor

_OF_KEYS: Final = 1  # The type of a mask of [batch, keys]. The others broadcast as they are.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """Multi-head attention. As in PyTorch's kernel, a nonzero mask hides, and a row that sees nothing is NaN."""
    if query.is_nested:
        return NotImplemented
    projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _OF_KEYS else mask) != 0, -math.inf)
    probabilities = scores.softmax(-1)
    result = functional.linear((probabilities @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, probabilities.mean(1) if average_attn_weights else probabilities


def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any, **masking: Any) -> Any:
    if x.is_nested:
        return NotImplemented
    projections, (use_gelu, norm_first, epsilon), norms, layers = others[:4], others[4:7], others[7:11], others[11:15]
    masking |= zip(("mask", "mask_type"), others[15:], strict=False)

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, width, heads, *projections, **masking)[0]

    def feed_forward(y: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *layers[:2])), *layers[2:])

    for block, (gain, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = block(functional.layer_norm(x, (width,), gain, bias, epsilon)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), gain, bias, epsilon)
    return x


FUSED_LAYERS: Final[dict[torch._ops.OpOverload, Callable[..., Any]]] = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
