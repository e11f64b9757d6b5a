"""The launches that carry out one group, at the sizes of one call."""

import math
from collections.abc import Callable

from bitlathe.backends.gpu.attention.template import attention_launch
from bitlathe.backends.gpu.custom import custom_launch
from bitlathe.backends.gpu.gemm.product import Product
from bitlathe.backends.gpu.gemm.template import product_launch
from bitlathe.backends.gpu.launch import Launch
from bitlathe.backends.gpu.loops import by_rule
from bitlathe.backends.gpu.rows import by_rows
from bitlathe.backends.gpu.scan import scan_launch
from bitlathe.backends.gpu.side_by_side import side_by_side
from bitlathe.graph.attention import Attention
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.groups import Custom, Fused, Group, SideBySide
from bitlathe.graph.scan import Scan
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Expr, lift
from bitlathe.targets.nvidia import Gpu


def launches_of(group: Group, size: Callable[[Expr], int], gpu: Gpu) -> list[Launch]:
    match group:
        case Compute():
            return [by_rule(group, count, gpu)] if (count := math.prod(map(size, group.shape))) else []
        case Fused(rows):
            return [by_rows(group, count, gpu)] if (count := size(lift(rows))) else []
        case SideBySide(members):
            return side_by_side(launch for member in members for launch in launches_of(member, size, gpu))
        case Custom():
            return [custom_launch(group, gpu)] if size(group.programs) else []
        case Contraction() if size(group.rows.size) and size(group.columns.size):
            return [product_launch(Product.of(group, gpu), size)]
        case Scan():
            return [scan_launch(group, gpu)] if math.prod(map(size, (*group.shape, group.steps))) else []
        case Attention():
            return [attention_launch(group, size, gpu)] if all(map(size, group.shape)) else []
    assert isinstance(group, Contraction), f"a GPU has no kernel for a {type(group).__name__}"
    return []
