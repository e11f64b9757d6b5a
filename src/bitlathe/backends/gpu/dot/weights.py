"""A packed weight as a factor of a `dot`: its planes are copied to shared memory, and warps decode them into a tile."""

import math
from collections.abc import Callable
from dataclasses import replace

from bitlathe.backends.gpu.dot.match import Dot, dots_in, narrow, program_threads
from bitlathe.backends.gpu.dot.tiles import Uses, transposed
from bitlathe.backends.gpu.gemm.fragments import Fragments
from bitlathe.backends.gpu.gemm.stages import StagedWeight
from bitlathe.decode.decoder import Decoder
from bitlathe.graph.fusion.contractions import match_matrices
from bitlathe.ir.affine import Sum
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.compute import Compute, axes_of
from bitlathe.ir.expr import Buffer, Expr, Load, Memory, Var, iota, lift, maximum, minimum, pick, select, static
from bitlathe.ir.layout import Axis
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, For, LoopKind, Stmt, Store
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, relocated, rewrite, substitute, variables
from bitlathe.schedule.loops import shared_out
from bitlathe.schedule.sweeps import definition_of, outermost, sweep_of, with_sweeps
from bitlathe.targets.nvidia import Gpu


def decode_factors(body: Block, decoder_of: Callable[[Buffer], Decoder], gpu: Gpu) -> Block:
    """A tile that does not cover whole fragments of its weight is left to be read an element at a time."""
    if not any(load.buffer.format for load in loads(*body)):
        return body
    body = _rounded(body, gpu)
    uses, threads, decoded, turned = Uses(body), program_threads(body, gpu), dict[For, Block](), dict[Buffer, Buffer]()
    for dot in dots_in(body, gpu).values():
        for tile in (factor.buffer for factor in dot.factors if isinstance(factor, Load)):
            if tile.memory is not Memory.SCRATCH or tile.dtype.bits != 16 or not (sweep := uses.fill_of(tile)):
                continue
            fill = definition_of(sweep)
            match [load for load in loads(fill.value) if load.indices]:
                case [weight] if weight.buffer.format and fill.place is tile[fill.axes] and len(fill.axes) == 2:
                    is_turned = fill.axes[0] in variables(weight.indices[1])
                    fill = transposed(fill) if is_turned else fill
                    if block := _decoded(fill, weight, decoder_of(weight.buffer), threads, gpu):
                        decoded[sweep] = tuple(stmt.written_at(sweep.source) for stmt in block)
                        turned |= {tile: replace(tile, shape=tile.shape[::-1])} if is_turned else {}
    return relocated(with_sweeps(body, lambda sweep: decoded.get(sweep, (sweep,))), turned, lambda at: at.indices[::-1])


def _rounded(body: Block, gpu: Gpu) -> Block:
    """As in `linear`, a quantised weight that meets 16-bit floats is rounded to their type."""
    uses, narrowed = Uses(body), dict[Buffer, Buffer]()
    for definition in map(definition_of, outermost(body, LoopKind.BLOCK)):
        found = match_matrices(definition)
        for x, w in ((found.x, found.w), (found.w, found.x)) if found else ():
            if not isinstance(w, Load) or w.buffer.memory is not Memory.SCRATCH or len(uses.readers[w.buffer]) > 1:
                continue
            source = definition_of(fill).value if (fill := uses.fill_of(w.buffer)) else None
            if isinstance(source, Load) and (format := source.buffer.format) and narrow(x).dtype.bits == 16:
                tile = replace(w.buffer, dtype=narrow(x).dtype)
                value = substitute(definition.value, {w: tile[w.indices].cast(f32)})
                dot = Dot.of(replace(definition, value=value), gpu)
                if dot and (format.is_scaled or format.element == dot.core.inputs):
                    narrowed[w.buffer] = tile

    def widened(expr: Expr) -> Expr:
        is_read = isinstance(expr, Load) and expr.buffer in narrowed and expr is not uses.writers[expr.buffer][0].place
        return relocated(expr, narrowed).cast(f32) if is_read else expr

    def stored(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and (tile := narrowed.get(stmt.place.buffer)):
            return replace(stmt, place=relocated(stmt.place, narrowed), value=stmt.value.cast(tile.dtype))
        return stmt

    return relocated(rewrite(body, widened, stored), narrowed)


def _decoded(fill: Compute, weight: Load, decoder: Decoder, threads: int, gpu: Gpu) -> Block | None:
    """`fill` runs along the weight's rows, and then its columns."""
    layout, (rows, depth), packing = gpu.fma.weights.layout, map(static, fill.shape), decoder.packing
    (height, run), padded = layout.shape, packing.tile.shape
    if rows % height or depth % run or padded[1] % depth or 0 in weight.buffer.extents:
        return None
    sides = zip(weight.indices, fill.axes, (height, depth), strict=True)
    first_strip, step = (_whole_steps(*side, fill.axes) for side in sides)
    if first_strip is None or step is None:
        return None

    def strip(own: Expr) -> Expr:
        """Past the weight's edge, where the load is masked, it repeats the nearest. So does the step."""
        return maximum(minimum(first_strip + own, padded[0] // height - 1), 0)

    k, strips, step = Builder(), rows // height, maximum(minimum(step, padded[1] // depth - 1), 0)
    staged = StagedWeight(k, decoder, 1, strips, height, depth)
    for plane in staged.planes:
        axes = axes_of(shape := plane.staged.shape[1:])
        k.add(sweep_of(Compute(axes, shape, plane.staged[0, *axes], plane.source(strip(axes[0]), step, axes[1]))))

    length = math.gcd(depth, math.lcm(packing.span, run))  # The runs of one block of codes are decoded together.
    lanes, columns = layout.fragment.shape
    for thread in k.loop(loop_variable("thread", threads), threads, LoopKind.THREADS):
        lane, current = thread % gpu.warp, k.let("step", step, below=padded[1] // depth)
        first_row, first_column = layout.coordinates({Axis.THREAD: lane})
        for task in shared_out(k, strips * depth // length, thread // gpu.warp, threads // gpu.warp):
            own = task % strips
            fragments = Fragments(decoder, gpu.fma, layout, k.let("strip", strip(own), padded[0] // height), lane)
            for turn in k.unrolled(length // run, "run"):
                start, factor = task // strips * length + turn * run, fragments.last_factor()
                values = staged.reading(tuple(fragments.values(current * depth + start)), lift(0), own, current)
                values = tuple(k.let("weights", each if factor is lift(1, f32) else each * factor) for each in values)
                for row in range(lanes):
                    point = own * height + first_row + row, start + first_column + iota(columns)
                    k.store(*_with_weights(fill, weight, pick(values, range(row, lanes * columns, lanes)), point))
    return k.block()


def _with_weights(fill: Compute, weight: Load, values: Expr, point: tuple[Expr, ...]) -> tuple[Load, Expr]:
    """The place and the value of `fill` at a point, where its `weight` has these values."""
    known = Var("known", f32)
    value = substitute(fill.value, {weight: known if weight.mask is None else select(weight.mask, known, 0)})
    return substitute((fill.place, value), {known: values, **dict(zip(fill.axes, point, strict=True))})


def _whole_steps(index: Expr, axis: Var, length: int, axes: tuple[Var, ...]) -> Expr | None:
    """`steps`, if the index is `steps * length + axis` and that is the same for the whole tile."""
    start = Sum.of(simplify(index - axis))
    if math.gcd(start.constant, *start.terms.values()) % length or not variables(*start.terms).isdisjoint(axes):
        return None
    return simplify(start.expression() // length)
