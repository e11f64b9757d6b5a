"""Scaled dot-product attention, in each of the fused forms that PyTorch chooses among."""

from collections.abc import Callable, Iterable
from typing import Any, Final

import torch
from torch.fx import Node

from bitlathe.graph.ops.attention import dense_attention
from bitlathe.ir.expr import Buffer, lift
from bitlathe.torch.operators.products import check_factors
from bitlathe.torch.operators.table import RULES, Site, aten, rule
from bitlathe.torch.values import Unsupported

_MOST_STEPS: Final = 16  # Between a softmax and each product of attention that is written out.
_LAYERS: Final = (aten.mm.default, aten.addmm.default, aten.convolution.default)


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(
    site: Site, q: Buffer, k: Buffer, v: Buffer, dropout: float, is_causal: bool, bias: Buffer | None, scale: Any
) -> list[Buffer | None]:
    check_factors(q, k, v)
    if dropout or lift(0) in k.shape:
        raise Unsupported("attention is implemented without dropout, and for at least one key")
    if any(site.results[1:]):
        raise Unsupported("attention that is to be differentiated runs as PyTorch's own pair of kernels")
    return [dense_attention(site.g, q, k, v, scale, bias, is_causal), *site.results[1:]]


@rule(aten._scaled_dot_product_flash_attention.default)
def _flash(
    site: Site, q: Buffer, k: Buffer, v: Buffer, dropout: float, is_causal: bool, _: bool, scale: Any
) -> list[Buffer | None]:
    if is_causal and q.shape[2] is not k.shape[2]:
        raise Unsupported("this kernel aligns a causal mask with the last key, and the lengths may differ")
    return _attention(site, q, k, v, dropout, is_causal, None, scale)


@rule(aten._scaled_dot_product_efficient_attention.default, aten._scaled_dot_product_cudnn_attention.default)
def _biased(
    site: Site,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    bias: Buffer | None,
    _: bool,
    dropout: float,
    is_causal: bool,
    *rest: Any,
) -> list[Buffer | None]:
    return _attention(site, q, k, v, dropout, is_causal, bias, rest[-1])


def fix_head_sizes(graph: torch.fx.Graph) -> None:
    """Specialise attention's head sizes, which the flash template needs constant. Reading a size adds a guard."""
    for node in graph.nodes:
        operands = []
        if node.op == "call_function" and RULES.get(node.target) in (_attention, _flash, _biased):
            operands = node.args[:3]
        elif node.target in (aten._softmax.default, aten._safe_softmax.default):
            first, second = _product_near(node, lambda n: n.all_input_nodes), _product_near(node, lambda n: n.users)
            operands = [first.args[-2], second] if first and second else []
        for operand in operands:
            int(operand.meta["val"].shape[-1])


def _product_near(softmax: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Node | None:
    """The nearest product of activations in one direction, short of any layer."""
    level = [softmax]
    for _ in range(_MOST_STEPS):
        level = [*dict.fromkeys(each for node in level for each in neighbours(node) if each.target not in _LAYERS)]
        if product := next((node for node in level if node.target in (aten.bmm.default, aten.baddbmm.default)), None):
            return product
    return None
