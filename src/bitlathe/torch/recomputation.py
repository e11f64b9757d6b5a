"""Dividing a training graph into its forward and backward passes, so that both see the same random numbers."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from bitlathe.torch.saved_layouts import save_channels_last


def split_passes(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    """PyTorch's min-cut partition, with the generator's state restored for every random operator that is recomputed.

    PyTorch restores it only for operators that are marked as checkpointed, though a low memory budget recomputes others
    too. So those get the mark, and the graph is divided again.
    """
    while True:
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        repeated = _random_nodes(forward) & _random_nodes(backward)
        if not (unmarked := [n for n in joint.graph.nodes if n.name in repeated and not must_recompute(n)]):
            save_channels_last(forward, backward)
            return forward, backward
        for node in unmarked:
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE


def _random_nodes(module: GraphModule) -> set[str]:
    nodes = module.graph.nodes
    return {node.name for node in nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())}
