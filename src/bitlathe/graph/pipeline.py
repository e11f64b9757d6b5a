"""The one way from a graph to kernels. Running, `explain` and `export` all take it, for every front end."""

import gc
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from bitlathe.codegen.dump import Dump
from bitlathe.decode.decoder import Decoder
from bitlathe.formats.format import Format
from bitlathe.graph.backend import Backend
from bitlathe.graph.fusion.grouping import form_groups
from bitlathe.graph.fusion.kernel_calls import fuse_into_kernels
from bitlathe.graph.fusion.rows import fuse_rows
from bitlathe.graph.fusion.split_reductions import split_reductions
from bitlathe.graph.graph import Graph
from bitlathe.graph.passes.constants import Stages, fold_constants
from bitlathe.graph.passes.cse import eliminate_common_subexpressions
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.graph.passes.fold_scales import fold_scales
from bitlathe.graph.passes.halos import share_halos
from bitlathe.graph.passes.inline import inline
from bitlathe.graph.passes.merge_products import merge_products
from bitlathe.graph.passes.pack_weights import pack_weights
from bitlathe.graph.passes.reductions import hoist_reductions
from bitlathe.graph.passes.unrotate import unrotate_reads
from bitlathe.graph.plan import Plan, plan_groups
from bitlathe.ir.expr import Buffer


@dataclass(frozen=True, slots=True)
class Lowering:
    """What a front end knows of its graph, beyond the operations."""

    constants: Collection[Buffer] | None = None  # Inputs that are given once for all calls, if the front end can.
    unfrozen: Collection[Buffer] = ()  # Inputs that are weights, but may change between calls.
    weights: Format | None = None  # What layers round their constant factors to.
    activations: Format | None = None  # What layers round their inputs to.
    decoders: Mapping[Buffer, Decoder] | None = None  # Of weights that an earlier plan has packed.
    merges_weights: bool = False  # Whether the caller can pack a `MergedWeight` in the place of its own weights.
    folds_scales: bool = True  # As for batch norm. A scaled weight may overflow where the result would not.
    is_network: bool = False  # If so, a layer may take a method that rounds differently, such as Winograd's.
    is_cached: bool = False  # Whether the plan is worth keeping on disk, as a whole model's is.
    runs_once: bool = False  # It is itself an early stage, so nothing is worth preparing for it.


PLAIN: Final = Lowering()


def lower(graph: Graph, backend: Backend, given: Lowering = PLAIN, name: str = "graph") -> Plan:
    dump = Dump(f"graph-{name}")
    dump.write("built.txt", graph.__str__)
    with _without_collections():
        graph = eliminate_dead_code(backend.legalize(graph))
        graph = eliminate_common_subexpressions(graph)
        graph = share_halos(graph)
        if given.is_network and not (given.weights or given.activations):
            graph = backend.save_products(graph)

        stages = Stages(Graph(), graph, set()) if given.runs_once else fold_constants(graph, given.constants or ())
        stages.late = inline(hoist_reductions(stages.late))
        stages.late = backend.fuse(fuse_into_kernels(stages.late))
        dump.write("fused.txt", stages.late.__str__)
        if not given.runs_once:
            if given.folds_scales:
                fold_scales(stages)
            pack_weights(stages, backend.pack_layer, given.weights, given.activations)
            stages.late = merge_products(stages, backend, given.merges_weights)
        graph = stages.late = backend.lay_out(unrotate_reads(stages.late, backend), given.unfrozen)
        dump.write("laid-out.txt", graph.__str__)

        grouped = form_groups(graph, backend, given.decoders)
        if not given.runs_once:
            grouped = fuse_rows(split_reductions(grouped, backend), backend)
        plan = plan_groups(backend.finish(grouped, given.runs_once), stages)
    dump.write("waves.txt", plan.__str__)
    return plan


@contextmanager
def _without_collections() -> Iterator[None]:
    """A full collection walks every object of the caller's framework, and the passes make little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
