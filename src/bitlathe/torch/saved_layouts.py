"""Keeping the images that a backward pass needs with their channels last, as convolutions make them and want them."""

from typing import Any, Final

import torch
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node

from bitlathe.backends.cpu.passes.winograd import LEAST_PIXELS
from bitlathe.torch.operators.table import RULES, aten, is_view

_FEWEST_CHANNELS: Final = 16


def save_channels_last(forward: GraphModule, backward: GraphModule) -> None:
    """Change the strides of saved images in both graphs' examples. No other code sees those tensors."""
    if not backward.graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        return
    outputs = forward.graph.output_node().args[0]
    made = {node.name: node for node in outputs if isinstance(node, Node) and outputs.count(node) == 1}
    for argument in backward.graph.find_nodes(op="placeholder"):
        if (node := made.get(argument.name)) and _is_image(node):
            with detect_fake_mode([node.meta["val"]]):
                example = torch.empty_like(node.meta["val"], memory_format=torch.channels_last)
                if _can_read(node, example, may_return=True) and _can_read(argument, example):
                    node.meta["val"] = argument.meta["val"] = example


def _is_image(node: Node) -> bool:
    """Whether a rule makes a large image here, in its own memory. Small ones are faster with their channels first."""
    value, maker = node.meta.get("val"), node if node.target in RULES or not node.args else node.args[0]
    if not (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.dim() == 4
        and getattr(maker, "target", None) in RULES
    ):
        return False
    channels, pixels = value.shape[1], value.shape[2] * value.shape[3]
    is_large = (
        isinstance(channels, int)
        and channels >= _FEWEST_CHANNELS
        and (not isinstance(pixels, int) or pixels >= LEAST_PIXELS)
    )
    return is_large and not maker.target.is_view


def _can_read(node: Node, example: Any, may_return: bool = False) -> bool:
    """Whether only rules read it, and each view of it could still be taken if PyTorch had to run them."""

    def can_take(user: Node) -> bool:
        if user.op == "output" or user.target is aten.sym_size.int:
            return may_return or user.op != "output"
        if user.target not in RULES:
            return False
        if not is_view(user):
            return True
        try:
            view = user.target(example, *torch.fx.map_arg(user.args[1:], lambda each: each.meta["val"]), **user.kwargs)
        except (RuntimeError, ValueError):
            return False
        return isinstance(view, torch.Tensor) and _can_read(user, view)

    return all(map(can_take, node.users))
