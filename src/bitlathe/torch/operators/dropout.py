"""Dropout. PyTorch's generator draws its mask just before the native call, so a seed gives what it does eagerly."""

from bitlathe.ir.expr import Buffer
from bitlathe.torch.operators.scalars import Number, number, wide
from bitlathe.torch.operators.table import Draw, Site, aten, rule
from bitlathe.torch.values import Unsupported


@rule(aten.native_dropout.default)
def _dropout(site: Site, x: Buffer, rate: Number, is_training: bool | None) -> tuple[Buffer, Buffer]:
    if site.on_gpu:
        raise Unsupported("on a GPU, PyTorch draws the numbers inside its own kernel")
    if is_training is False or not isinstance(rate, float) or not x.dtype.is_float:
        raise Unsupported("dropout is implemented for floats, in training, at a constant rate")
    mask = site.symbols.buffer("mask", example := site.node.meta["val"][1])
    site.draws[mask] = Draw(example, 1 - rate)
    return _masked(site, x, mask, 1 / (1 - rate) if rate < 1 else 0), site.g.compute(
        "mask", x.shape, lambda *i: mask[i]
    )


@rule(aten.native_dropout_backward.default)
def _masked(site: Site, x: Buffer, mask: Buffer, scale: Number) -> Buffer:
    return site.map(lambda value, kept: value * kept * number(scale, wide(site.dtype)), x, mask)
