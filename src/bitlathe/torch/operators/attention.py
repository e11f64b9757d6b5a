"""Scaled dot-product attention, in each of the fused forms that PyTorch chooses among."""

from collections.abc import Callable, Iterable
from typing import Any, Final, TypeAlias

import torch
from torch.fx import Node
from torch.library import custom_op

from bitlathe.graph.ops.attention import dense_attention
from bitlathe.graph.ops.attention_gradient import attention_gradients
from bitlathe.ir.expr import Buffer, Const, lift
from bitlathe.torch.operators.products import check_factors
from bitlathe.torch.operators.table import RULES, Site, aten, rule
from bitlathe.torch.values import Unsupported

Tensor: TypeAlias = torch.Tensor

_CPU_BACKWARD: Final = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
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
        raise Unsupported("on a GPU, attention that is to be differentiated runs as PyTorch's own pair of kernels")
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


@custom_op("bitlathe::attention_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(
    slopes: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    is_causal: bool,
    bias: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's backward pass, without its argument `logsumexp`, which our forward pass does not keep."""
    options = {"attn_mask": bias, "scale": scale}
    _, logarithms = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, **options)
    gradients: tuple[Tensor, Tensor, Tensor] = _CPU_BACKWARD(slopes, q, k, v, y, logarithms, 0.0, is_causal, **options)
    return gradients


def _decomposed(*arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
    *tensors, _, dropout, is_causal = arguments
    if dropout or tensors[0].dtype == torch.float64:
        return NotImplemented
    return _backward(*tensors, is_causal, attn_mask, scale)


_backward.register_fake(_backward._init_fn)
GRADIENTS: Final = {_CPU_BACKWARD: _decomposed}


@rule(torch.ops.bitlathe.attention_backward.default)
def _gradients(site: Site, slopes: Buffer, q: Buffer, k: Buffer, v: Buffer, y: Buffer, *options: Any) -> list[Buffer]:
    is_causal, bias, scale = options
    if (
        not all(isinstance(x.shape[3], Const) for x in (q, v))
        or k.shape[:2] != v.shape[:2]
        or k.shape[0] is not q.shape[0]
    ):
        raise Unsupported("its heads' sizes are symbolic, or its keys are broadcast")
    return attention_gradients(site.g, slopes, q, k, v, y, scale, bias, is_causal)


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
