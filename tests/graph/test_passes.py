"""Single passes, on graphs that are never compiled."""

from bitlathe.graph.fusion import kernel_calls
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.reductions import hoist_reductions
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.compute import reduce, scatter
from bitlathe.ir.expr import Op
from bitlathe.ir.types import f32


def normalised(g, x):
    return g.compute("normalised", x.shape, lambda i: x[i] / reduce(Op.ADD, 8, lambda j: x[j]))


def test_a_kernel_examines_only_its_neighbours_for_fusion(monkeypatch):
    g, x, layers = Graph(), array("x", f32, 8), 20
    for _ in range(layers):
        k, y = Builder(), array("y", f32, 8)
        for i in k.serial(8):
            k.store(y[i], x[7 - i])
        x = normalised(g, nn.elementwise(g, "doubled", lambda v: v * 2, g.create(KernelCall("reverse", k.block()))))
    g.output(x)
    examined, is_plain = [], kernel_calls._is_plain
    monkeypatch.setattr(kernel_calls, "_is_plain", lambda each: examined.append(each) or is_plain(each))
    fused = kernel_calls.fuse_into_kernels(g)
    assert [each.name for each in fused.operations] == ["reverse", "normalised"] * layers
    assert len(examined) <= 4 * layers


def test_a_hoisted_reduction_is_shared_until_its_source_is_written():
    g, x = Graph(), array("x", f32, 8)
    normalised(g, x)
    normalised(g, x)
    g.update(scatter([1], lambda i: x[i], lambda i: x[i] + 1))
    normalised(g, x)
    names = [each.name for each in hoist_reductions(g).operations]
    assert names == ["add", "normalised", "normalised", "x", "add", "normalised"]
