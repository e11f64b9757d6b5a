"""PTX's own instructions, as intrinsics. An address in shared memory is 32 bits wide."""

import math
import re
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Final

from bitlathe.ir.expr import Address, Expr, Intrinsic, Load, lift
from bitlathe.ir.types import DType, f32, i32, i64, llvm_type, u32, u64

COPY_BYTES: Final = 16  # What one thread copies at once, and the unit of the copy engine.
SWIZZLES: Final = 128, 64, 32  # The bytes in a row of a tile that the copy engine can swizzle, and `wgmma` read.
TILE_ALIGNMENT: Final = 1024  # Of a shared array this large, since a swizzle follows the bits of an address.
TENSOR_MAP_BYTES: Final = 128


def inline(
    text: str,
    *operands: DType,
    result: DType | None = None,
    updates: bool = False,
    by_lane: bool = False,
    changes_memory: bool = False,
    is_pure: bool = False,
) -> Intrinsic:
    """Inline PTX as an intrinsic. In `text`, #0 is the first operand and #out the result.

    A vector is a list of registers, unless `by_lane` repeats the text for each lane. If it `updates`
    its first operand, that is its result.
    """
    numbers, result = count(), operands[0] if updates else result
    names = {"out": [f"${next(numbers)}" for _ in range(result.lanes if result else 0)]}
    names |= {str(n): [f"${next(numbers)}" for _ in range(dtype.lanes)] for n, dtype in enumerate(operands)}

    def filled(lane: slice) -> str:
        return re.sub(r"#(\w+)", lambda found: ", ".join(names[found[1]][lane] or names[found[1]]), text)

    lanes = [slice(n, n + 1) for n in range(len(names["out"]))] if by_lane else [slice(None)]
    code = "\\0A\\09".join(map(filled, lanes)).replace("{", "{{").replace("}", "}}")
    letters = [f"={_letter(result)}"] * result.lanes if result else []
    for n, dtype in enumerate(operands):
        letters += map(str, range(dtype.lanes)) if updates and n == 0 else [_letter(dtype)] * dtype.lanes
    constraints = ",".join(letters + ["~{{memory}}"] * changes_memory)
    llvm = _spelling(f'asm sideeffect "{code}", "{constraints}"', operands, result)
    name = re.sub(r"\W+", "_", max((word for word in text.split() if "." in word), key=len, default="pin"))
    return Intrinsic(name, operands, result or i64, llvm, None, changes_memory=changes_memory, is_pure=is_pure)


def _letter(dtype: DType) -> str:
    return "f" if dtype.scalar == f32 else "l" if dtype.bits == 64 else "r"


def _spelling(callee: str, operands: Sequence[DType], result: DType | None) -> str:
    """LLVM that calls inline assembly, which takes and gives scalars, on vectors."""
    lines, arguments = list[str](), list[str]()
    for n, dtype in enumerate(operands):
        scalars = [f"{{out}}.{n}.{lane}" for lane in range(dtype.lanes)] if dtype.lanes > 1 else []
        lines += [f"{name} = extractelement {llvm_type(dtype)} {{{n}}}, i32 {at}" for at, name in enumerate(scalars)]
        arguments += [f"{llvm_type(dtype.scalar)} {name}" for name in scalars or [f"{{{n}}}"]]
    call = f"{callee}({', '.join(arguments)}) convergent"
    if not result or result.lanes == 1:
        return "\n".join([*lines, f"{{out}} = call {llvm_type(result)} {call}" if result else f"call void {call}"])
    scalar, vector = llvm_type(result.scalar), "poison"
    struct = f"{{{{{', '.join([scalar] * result.lanes)}}}}}"
    lines.append(f"{{out}}.all = call {struct} {call}")
    for lane in range(result.lanes):
        name = f"{{out}}.with{lane}" if lane < result.lanes - 1 else "{out}"
        lines.append(f"{{out}}.lane{lane} = extractvalue {struct} {{out}}.all, {lane}")
        lines.append(f"{name} = insertelement {llvm_type(result)} {vector}, {scalar} {{out}}.lane{lane}, i32 {lane}")
        vector = name
    return "\n".join(lines)


_ptx: Final = cache(inline)


def _shared(place: Load) -> Expr:
    return Address(place).cast(u32)


def permute_bytes(low: Expr | int, high: Expr | int, selector: Expr | int) -> Expr:
    """Each nibble of the selector's lower half takes one of the eight bytes."""
    types = (u32 if isinstance(operand, int) else operand.dtype for operand in (low, high, selector))
    result = next(operand.dtype for operand in (selector, low) if isinstance(operand, Expr))
    return _ptx("prmt.b32 #out, #0, #1, #2;", *types, result=result, by_lane=True)(low, high, selector)


def masked_or(x: Expr, mask: int, others: Expr | int) -> Expr:
    """`x & mask | others`. With two constants, ptxas would otherwise take two operations."""
    dtype = others.dtype if isinstance(others, Expr) else u32
    text = "lop3.b32 #out, #0, #1, #2, 0xEA;"
    return _ptx(text, x.dtype, u32, dtype, result=x.dtype, by_lane=True)(x, mask, others)


def to_tf32(x: Expr) -> Expr:
    return _ptx("cvt.rna.tf32.f32 #out, #0;", x.dtype, result=u32.vector(x.lanes), by_lane=True)(x)


def quick_exp(x: Expr) -> Expr:
    """`exp` on the special-function unit. It is exact enough for a result that is rounded to 16 bits."""
    return _ptx("ex2.approx.ftz.f32 #out, #0;", x.dtype, result=x.dtype, by_lane=True)(x * math.log2(math.e))


def quick_tanh(x: Expr) -> Expr:
    """`tanh` on the special-function unit, to 11 bits."""
    return _ptx("tanh.approx.f32 #out, #0;", x.dtype, result=x.dtype, by_lane=True)(x)


def greater_number(a: Expr, b: Expr) -> Expr:
    """The maximum in one instruction. A NaN on either side gives the other."""
    return _ptx("max.f32 #out, #0, #1;", a.dtype, b.dtype, result=a.dtype, by_lane=True)(a, b)


def exchange(x: Expr, distance: int) -> Expr:
    """The value of the thread whose number differs from this one's in the bits of `distance`."""
    return _ptx(f"shfl.sync.bfly.b32 #out, #0, {distance}, 31, -1;", x.dtype, result=x.dtype, by_lane=True)(x)


def from_thread(x: Expr, threads: Expr) -> Expr:
    """For each lane of `threads`, the value of the thread that its low five bits name."""
    text, result = "shfl.sync.idx.b32 #out, #0, #1, 31, -1;", x.dtype.vector(threads.lanes)
    return _ptx(text, x.dtype, threads.dtype, result=result, by_lane=True)(x, threads)


def from_neighbour(x: Expr, neighbour: int, among: int) -> Expr:
    """The value of the thread whose number is `neighbour` in the bits of `among`, and this thread's in the others."""
    text = f"shfl.sync.idx.b32 #out, #0, {neighbour}, {(31 ^ among) << 8 | 31}, -1;"
    return _ptx(text, x.dtype, result=x.dtype, by_lane=True, is_pure=True)(x)


def uniform(x: Expr) -> Expr:
    """A value that a warp's threads share, in a form that tells ptxas so."""
    return from_thread(x.cast(u32), lift(0, u32))


def barrier(threads: int) -> Expr:
    """A barrier for the first so many threads of a block."""
    return _ptx(f"bar.sync 1, {threads};", changes_memory=True)()


def warp_barrier() -> Expr:
    return _ptx("bar.warp.sync -1;", changes_memory=True)()


def block_barrier() -> Expr:
    return _ptx("bar.sync 0;", changes_memory=True)()


def device_fence() -> Expr:
    return _ptx("fence.acq_rel.gpu;", changes_memory=True)()


def wait_for_previous_kernel() -> Expr:
    """Wait until the kernel ahead of this one has ended, and all that it wrote can be read."""
    return _ptx("griddepcontrol.wait;", changes_memory=True)()


def release_next_kernel() -> Expr:
    """Once every block has got here, the next kernel may start."""
    return _ptx("griddepcontrol.launch_dependents;")()


def take_ticket(counter: Load) -> Expr:
    """Add one to a counter atomically, and give what it held before."""
    return _ptx("atom.acq_rel.gpu.global.add.u32 #out, [#0], 1;", i64, result=i32, changes_memory=True)(
        Address(counter)
    )


def copy_16_bytes(destination: Load, source: Load, exists: Expr | None = None) -> Expr:
    """`cp.async` from global to shared memory. Unless the source `exists`, it gives zeros."""
    if exists is None:
        return _ptx("cp.async.cg.shared.global [#0], [#1], 16;", u32, i64)(_shared(destination), Address(source))
    copy = _ptx("cp.async.cg.shared.global [#0], [#1], 16, #2;", u32, i64, u32)
    return copy(_shared(destination), Address(source), exists.cast(u32) * 16)


def copy_few_bytes(destination: Load, source: Load, nbytes: int) -> Expr:
    """`cp.async` of 4, 8 or 16 bytes. The first cache keeps the rest of their sector for the next copy."""
    return _ptx(f"cp.async.ca.shared.global [#0], [#1], {nbytes};", u32, i64)(_shared(destination), Address(source))


def commit_copies() -> Expr:
    return _ptx("cp.async.commit_group;")()


def wait_for_copies(pending: int) -> Expr:
    return _ptx(f"cp.async.wait_group {pending};", changes_memory=True)()


def load_matrices(row: Load, matrices: int, transposed: bool = False) -> Expr:
    """`ldmatrix`. Each matrix is 8 rows of 16 bytes, and each thread names one row."""
    text = f"ldmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * transposed}.shared.b16 {{#out}}, [#0];"
    return _ptx(text, u32, result=u32.vector(matrices))(_shared(row))


def mma(depth: int, types: str, sums: Expr, a: Expr, b: Expr) -> Expr:
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{types}.{types[:3]} {{#out}}, {{#1}}, {{#2}}, {{#0}};"
    return _ptx(text, sums.dtype, a.dtype, b.dtype, updates=True)(sums, a, b)


def scaled_mma(depth: int, form: str, sums: Expr, a: Expr, b: Expr, a_scales: Expr, b_scales: Expr) -> Expr:
    """Scales are the first bytes of a word, from the first threads of each four."""
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.{form} {{#out}}, {{#1}}, {{#2}}, {{#0}}, #3, {{0, 0}}, #4, {{0, 0}};"
    )
    return _ptx(text, sums.dtype, a.dtype, b.dtype, u32, u32, updates=True)(sums, a, b, a_scales, b_scales)


def initialise_barrier(barrier: Load, arrivals: int) -> Expr:
    return _ptx(f"mbarrier.init.shared::cta.b64 [#0], {arrivals};", u32)(_shared(barrier))


def fence_copy_engine() -> Expr:
    """Orders this thread's ordinary accesses to shared memory before the engine's."""
    return _ptx("fence.proxy.async.shared::cta;", changes_memory=True)()


def arrive(barrier: Load, expected_bytes: int = 0) -> Expr:
    kind, more = (".expect_tx", f", {expected_bytes}") if expected_bytes else ("", "")
    return _ptx(f"mbarrier.arrive{kind}.shared::cta.b64 _, [#0]{more};", u32, changes_memory=True)(_shared(barrier))


def wait_for_phase(barrier: Load, parity: Expr) -> Expr:
    """Wait until the mbarrier's phase of that parity has ended. The braces keep the label to this one copy."""
    text = "{ .reg .pred ready; WAIT: mbarrier.try_wait.parity.shared::cta.b64 ready, [#0], #1; @!ready bra WAIT; }"
    return _ptx(text, u32, u32, changes_memory=True)(_shared(barrier), parity.cast(u32))


def copy_bytes(destination: Load, source: Load, nbytes: int, barrier: Load) -> Expr:
    text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [#0], [#1], {nbytes}, [#2];"
    return _ptx(text, u32, i64, u32)(_shared(destination), Address(source), _shared(barrier))


def copy_box(destination: Load, tensor_map: Load, row: Expr, column: Expr, barrier: Load) -> Expr:
    text = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [#0], [#1, {#2, #3}], [#4];"
    corner = column.cast(i32), row.cast(i32)
    return _ptx(text, u32, i64, i32, i32, u32)(_shared(destination), Address(tensor_map), *corner, _shared(barrier))


def keep_registers(count: int, is_more: bool) -> Expr:
    return _ptx(f"setmaxnreg.{'inc' if is_more else 'dec'}.sync.aligned.u32 {count};")()


def pinned(x: Expr) -> Expr:
    """`x`, computed before this point and read only after it. LLVM does not know when `wgmma` uses its registers."""
    return _ptx("", x.dtype, updates=True)(x)


def begin_products() -> Expr:
    return _ptx("wgmma.fence.sync.aligned;")()


def describe_tile(first: Load, skipped_bytes: Expr, swizzle_bytes: int, slab_bytes: int = 0) -> Expr:
    """The `wgmma` descriptor of a tile that starts `skipped_bytes` after `first`.

    Its rows have one swizzle's width, and its groups of 8 rows follow each other. A transposed tile may be wider,
    in slabs that lie `slab_bytes` apart.
    """
    start = (_shared(first) >> 4 & 0x3FFF) + (skipped_bytes // 16).cast(u32)
    strides = 8 * swizzle_bytes >> 4 << 32 | slab_bytes >> 4 << 16
    return start.cast(u64) | (1 + SWIZZLES.index(swizzle_bytes) << 62 | strides)


def wgmma(
    depth: int, types: str, sums: Expr, a: Expr, descriptor: Expr, adds: Expr, transposed: Sequence[bool] = (False,)
) -> Expr:
    """`a` is registers, or a descriptor too. Unless it `adds`, the product replaces the sums.

    `transposed` has a flag for each descriptor. Only tiles of 16 bits can be.
    """
    flags = "".join(f", {int(flag)}" for flag in transposed) if depth == 16 else ""
    first, options = "#1" if a.dtype == u64 else "{#1}", "" if sums.dtype.is_integer else f", 1, 1{flags}"
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * sums.lanes}k{depth}.{types} {{#out}}, {first}, #2, adds{options};"
    text = f"{{ .reg .pred adds; setp.ne.b32 adds, #3, 0; {product} }}"
    return _ptx(text, sums.dtype, a.dtype, u64, u32, updates=True)(sums, a, descriptor, adds.cast(u32))


def commit_products() -> Expr:
    return _ptx("wgmma.commit_group.sync.aligned;")()


def wait_for_products(pending: int) -> Expr:
    return _ptx(f"wgmma.wait_group.sync.aligned {pending};")()
