"""A GPU kernel's findings. Only a product has a model of its traffic and time; another's are those of its arrays."""

from dataclasses import replace
from functools import partial

from bitlathe.analysis.access_patterns import Sizes, at_sizes, needed_once, nest_of
from bitlathe.analysis.findings import KernelFindings, boundary, exponent_of, loops_of
from bitlathe.analysis.lower_bounds import lower_bound
from bitlathe.analysis.nest import Nest
from bitlathe.backends.gpu.gemm import cost as solver
from bitlathe.backends.gpu.gemm.product import Product
from bitlathe.backends.gpu.launch import Launch
from bitlathe.backends.gpu.launches import launches_of
from bitlathe.graph.attention import Attention, attention_nest
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.groups import Custom, Fused, Group
from bitlathe.graph.scan import Scan
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import ceil_div, lift
from bitlathe.targets.nvidia import REGISTERS, Gpu


def launches_at(group: Group, sizes: Sizes, gpu: Gpu) -> list[Launch]:
    pages = ceil_div(sizes.get("context", 1), group.heads.page_size) if isinstance(group, Attention) else 1
    return launches_of(group, partial(at_sizes, sizes={**sizes, "table_width": pages}), gpu)


def findings_of(group: Group, calls: int, sizes: Sizes, gpu: Gpu) -> KernelFindings:
    launches, nest, hertz = launches_at(group, sizes, gpu), _nest(group, sizes), 1e9 * gpu.gigahertz
    held = 8 * ((gpu.capacity(0) + 4 * REGISTERS) * gpu.multiprocessors)
    bounds = [lower_bound(nest, capacity, 1) for capacity in (held, held + 8 * gpu.capacity(1))]
    traffic, cycles = [bound.bits for bound in bounds], bounds[1].bits / 8 / gpu.levels[-1].bandwidth
    choices, decoder, rate = {"launches": str(len(launches))}, "read through its index map", gpu.fma.per_cycle
    if isinstance(group, Attention):
        decoder = f"keys and values in {group.stored_as}"
    if isinstance(group, Contraction):
        product = Product.of(group, gpu)
        problem, rate = product.problem(partial(at_sizes, sizes=sizes)), product.instruction.per_cycle
        tiling, partition = solver.solve(problem, gpu)
        modelled = 8 * solver.cache_bytes(problem, tiling, partition), 8 * solver.memory_bytes(problem)
        traffic, cycles = [*map(max, traffic, modelled)], solver.cycles(problem, tiling, partition, gpu)
        choices = {
            "pipeline": f"{tiling.stages} stages, filled by {'TMA' if tiling.by_warp_groups else 'every warp'}",
            "blocks": f"{partition.blocks}, {partition.kind}, {tiling.resident} to a multiprocessor",
            "moves, x": str(product.x_tile(tiling, problem.rows)),
            "moves, w": str(product.w_tile(tiling)),
        }
        decoder = group.w.decoder.description(product.instruction) if group.w.decoder else decoder
    capacities = gpu.capacity(0) * gpu.multiprocessors, gpu.capacity(1)
    levels = [boundary(gpu.levels[at].name, capacities[at], 1, traffic[at], bounds[at]) for at in range(2)]
    return KernelFindings(
        group.name, calls, launches[0].kernel.name, launches[0].instruction, decoder, loops_of(nest),
        dict(launches[0].tiles), choices, exponent_of(nest), levels, 2 * nest.iterations, levels[-1].traffic_bytes,
        2 * rate * gpu.multiprocessors * hertz, cycles / hertz,
    )  # fmt: skip


def _nest(group: Group, sizes: Sizes) -> Nest:
    match group:
        case Contraction():
            return group.nest(sizes, exact=True)
        case Fused(rows, members=(*_, last)):
            nest = _nest(last, sizes)
            return replace(nest, extents=(at_sizes(lift(rows), sizes), *nest.extents[1:]))
        case Custom() | Scan():
            return group.nest(sizes)
        case Attention():
            nest = attention_nest(group.heads, group.step(sizes))
            return replace(nest, accesses=needed_once(nest.accesses))
    assert isinstance(group, Compute)
    return nest_of(group, sizes, exact=True)
