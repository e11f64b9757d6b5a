"""The launches that carry out one group, at the sizes of one call."""

import math
from collections.abc import Callable

from bitlathe.dsl.compute import Compute
from bitlathe.ir.expr import Expr, lift
from bitlathe.ir.stmt import LoopKind
from bitlathe.kernels.contraction import Contraction
from bitlathe.kernels.custom import Custom, directly_nested, numbered
from bitlathe.kernels.encode import Encode
from bitlathe.kernels.fused import Fused
from bitlathe.kernels.gpu.attention import attention_launches
from bitlathe.kernels.gpu.contraction import contraction
from bitlathe.kernels.gpu.custom import custom_launch
from bitlathe.kernels.gpu.encode import encoding_steps
from bitlathe.kernels.gpu.launch import Launch
from bitlathe.kernels.gpu.product import Product
from bitlathe.kernels.gpu.rows import by_rows
from bitlathe.kernels.gpu.rules import by_rule
from bitlathe.kernels.paged_attention import PagedAttention
from bitlathe.kernels.rules import ByRule
from bitlathe.solver.gpu import solve
from bitlathe.targets.nvidia import Gpu


def launches_of(group: object, size: Callable[[Expr], int], gpu: Gpu) -> list[Launch]:
    def ruled(*definitions: Compute) -> list[Launch]:
        counts = ((each, math.prod(map(size, each.shape))) for each in definitions)
        return [by_rule(each, count, gpu) for each, count in counts if count]

    match group:
        case ByRule(definition):
            return ruled(definition)
        case Fused(rows):
            return [by_rows(group, count, gpu)] if (count := size(lift(rows))) else []
        case Custom():
            _, programs, _ = numbered(directly_nested(group.body, LoopKind.PARALLEL)[0])
            return [custom_launch(group, gpu)] if size(programs) else []
        case Encode():
            return ruled(*encoding_steps(group))
        case Contraction(view) if size(view.rows.size) and size(view.columns.size):
            product = Product.of(view, gpu)
            rows = size(product.view.rows.size)
            return [contraction(product, rows, *solve(product.problem(rows), gpu))]
        case PagedAttention(batch=batch) if tokens := size(group.output.shape[0]):
            sequences, pages = map(size, batch.block_table.shape)
            return attention_launches(group, tokens, sequences, pages, gpu)
    assert isinstance(group, Contraction | PagedAttention), f"a GPU has no kernel for a {type(group).__name__}"
    return []
