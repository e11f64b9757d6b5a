"""`linear`, `einsum` and users' functions and kernels in our own graphs, where they fuse with their neighbours."""

import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Final

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from bitlathe.frontends.arrays import like
from bitlathe.frontends.operators import in_order
from bitlathe.frontends.recording import Recording
from bitlathe.frontends.under_torch import KNOWN
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import writers_of
from bitlathe.graph.ops import nn
from bitlathe.graph.splice import splice
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, lift
from bitlathe.ir.types import i32
from bitlathe.torch.operators.fills import EMPTY
from bitlathe.torch.operators.table import Site, rule
from bitlathe.torch.values import Unsupported

_CALL: Final = torch.ops.bitlathe.call.default
_LAUNCH: Final = torch.ops.bitlathe.launch.default
_in_place: Final = partial(auto_functionalized_v2_dense, _only_clone_these_bases=())
_in_place.__name__ = "launch_in_place"  # type: ignore[attr-defined]


def is_our_call(node: Node) -> bool:
    """Whether it is native code, even if it runs by itself."""
    return _CALL is node.target or _LAUNCH in (node.target, *node.args[:1])


def functionalize_launches(module: GraphModule) -> None:
    """In Dynamo's graph, make each kernel that writes only intermediate tensors a call with results, which can fuse."""
    graph = module.graph
    inputs = [x for node in graph.find_nodes(op="placeholder") if torch.is_tensor(x := node.meta.get("example_value"))]
    for node in [node for node in graph.nodes if node.target in (_LAUNCH, _LAUNCH.overloadpacket)]:
        read, written, key = node.args
        if not any(torch._C._is_alias_of(each.meta["example_value"], x) for each in written for x in inputs):
            with graph.inserting_before(node):
                results = graph.call_function(_CALL, (in_order(KNOWN[key], read, written), key))
                for at, each in enumerate(written):
                    graph.call_method("copy_", (each, graph.call_function(operator.getitem, (results, at))))
            graph.erase_node(node)
    module.recompile()


def launch_in_place(module: GraphModule, updated: Collection[Node]) -> None:
    """A kernel that writes inputs, which are `updated` afterwards, needs no copies if nothing else reads them."""
    for node in module.graph.find_nodes(op="call_function", target=auto_functionalized_v2):
        is_private = (len(x.users) == 1 and (x in updated or _is_launched(x)) for x in node.kwargs["_all_bases"])
        if is_our_call(node) and all(is_private):
            node.target = _in_place


def _is_launched(node: Node) -> bool:
    return node.target is operator.getitem and node.args[0].target is _in_place


def pass_captured(module: GraphModule) -> None:
    """Give each call the arrays and the weights that its function captures, as literals after its own operands."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_CALL):
        inputs, key = node.args
        for at, value in enumerate(KNOWN[key].trace.captured.values()):
            with unset_fake_temporarily():
                tensor = value._tensor if isinstance(value, Weight) else like(torch.empty(0), value)
            module.register_buffer(name := f"_{node.name}_captured{at}", tensor, persistent=False)
            with graph.inserting_before(node):
                inputs = [*inputs, literal := graph.get_attr(name)]
            literal.meta["val"] = tensor
        node.args = inputs, key


@rule(_CALL)
def _call(site: Site, operands: Sequence[Buffer], key: str) -> list[Any]:
    recording: Recording = KNOWN[key]
    trace, g, given = recording.trace, site.g, dict[Buffer, Buffer]()
    if site.on_gpu and any(buffer.format for buffer in (*recording.inputs, *trace.captured)):
        raise Unsupported("its weights are on the host")
    for own, operand in zip((*recording.inputs, *trace.captured), operands, strict=True):
        weight = own.format and nn.weight(operand.name, (own.extents[0], own.extents[1]), own.format)
        given[own] = site.weights.setdefault(operand, weight) if weight else operand
    flags = {check.flag: g.compute("strayed", (), lambda: lift(0, i32)) for check in trace.checks}
    # What a kernel leaves unwritten of an empty tensor may be anything, so it need not start from a copy.
    blank = {own for own, node in zip(recording.inputs, site.node.args[0], strict=False) if node.target in EMPTY}
    writers = writers_of(trace.graph)
    operations = [
        each
        for each in trace.graph.operations
        if not (
            isinstance(each, Compute) and len(writers[each.output]) > 1 and each.reads and blank.issuperset(each.reads)
        )
    ]
    renamed = splice(g, operations, given | flags)
    for flag in flags.values():
        site.forbid((), lambda flag=flag: flag[()] > 0)
    return [*map(renamed, recording.results)]
