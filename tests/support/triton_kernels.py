"""Kernels whose PTX comes from Triton, which is tested on real GPUs and so vouches for the emulator's layouts."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def pipelined(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, B_BY_ROWS: tl.constexpr):
    """A block's M rows of `a @ b`, in steps of K. Triton chooses the instructions, and pipelines with cp.async."""
    m, n, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, depth, K):
        x = tl.load(a + m[:, None] * depth + (start + k)[None, :], (start + k)[None, :] < depth, 0.0)
        if B_BY_ROWS:
            y = tl.load(b + (start + k)[:, None] * N + n[None, :], (start + k)[:, None] < depth, 0.0)
        else:
            y = tl.load(b + (start + k)[:, None] + n[None, :] * depth, (start + k)[:, None] < depth, 0.0)
        total = tl.dot(x, y, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m[:, None] * N + n[None, :], total)


@triton.jit
def described(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """`a @ b.T` from tensor maps, which Triton pipelines with TMA and mbarriers."""
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, depth, K):
        total = tl.dot(a.load([0, start]), b.load([0, start]).T, total, out_dtype=c.dtype.element_ty)
    tl.store(c + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :], total)


@triton.jit
def block_scaled(a, a_scales, b, b_scales, c, TYPE: tl.constexpr, BYTES: tl.constexpr, GROUPS: tl.constexpr):
    """`a @ b.T` for 32 rows of each, whose codes take so many bytes and have so many scales."""
    rows, k, groups = tl.arange(0, 32), tl.arange(0, BYTES), tl.arange(0, GROUPS)
    x, y = tl.load(a + rows[:, None] * BYTES + k[None, :]), tl.load(b + rows[None, :] * BYTES + k[:, None])
    places = rows[:, None] * GROUPS + groups[None, :]
    total = tl.dot_scaled(x, tl.load(a_scales + places), TYPE, y, tl.load(b_scales + places), TYPE)
    tl.store(c + rows[:, None] * 32 + rows[None, :], total)


@triton.jit
def softmax(x, y, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * width + columns, columns < width, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + tl.program_id(0) * width + columns, weights / tl.sum(weights), columns < width)


@gluon.jit
def _offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return rows[:, None] * COLUMNS + columns[None, :]


@gluon.constexpr_function
def _shared_layout(rows, columns, bits, swizzle, transposed):
    if swizzle:
        return gl.NVMMASharedLayout(swizzle, bits, transposed=transposed)
    # With no swizzle, wgmma wants dense tiles of 8 rows of 16 bytes.
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    inner, outer = (down, across) if transposed else (across, down)
    chunk = (128 // bits).bit_length() - 1
    return gl.SharedLinearLayout(inner[:chunk] + outer[:3] + inner[chunk:] + outer[3:])


@gluon.jit
def _stage(source, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWIZZLE: gl.constexpr, TRANSPOSED: gl.constexpr):
    bits: gl.constexpr = source.dtype.element_ty.primitive_bitwidth
    values = gl.load(source + _offsets(ROWS, COLUMNS, gl.BlockedLayout([1, 128 // bits], [8, 4], [4, 1], [1, 0])))
    layout: gl.constexpr = _shared_layout(ROWS, COLUMNS, bits, SWIZZLE, TRANSPOSED)
    return gl.allocate_shared_memory(source.dtype.element_ty, [ROWS, COLUMNS], layout, values)


@gluon.jit
def warpgroup(
    a,
    b,
    c,
    N: gl.constexpr,
    K: gl.constexpr,
    SWIZZLE: gl.constexpr,
    A_IN_REGISTERS: gl.constexpr,
    K_MAJOR: gl.constexpr,
):
    """`a @ b` for 64 rows, with wgmma in exactly the given form."""
    bits: gl.constexpr = a.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 256 // bits])
    if A_IN_REGISTERS:
        x = gl.load(a + _offsets(64, K, gl.DotOperandLayout(0, layout, 32 // bits)))
    else:
        x = _stage(a, 64, K, SWIZZLE, not K_MAJOR)
    y = _stage(b, K, N, SWIZZLE, K_MAJOR)
    hopper.fence_async_shared()
    gl.barrier()
    ignored = gl.full([64, N], 7, c.dtype.element_ty, layout)
    total = hopper.warpgroup_mma(x, y, ignored, use_acc=False, is_async=True)
    gl.store(c + _offsets(64, N, layout), hopper.warpgroup_mma_wait(0, [total]))


@gluon.jit
def restaged(a, c, TRANSPOSED: gl.constexpr):
    """Copy by way of shared memory, from the layout of an accumulator, for which Triton uses stmatrix."""
    values = gl.load(a + _offsets(64, 64, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])))
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], gl.NVMMASharedLayout(128, 16, transposed=TRANSPOSED), values)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    gl.store(c + _offsets(64, 64, layout), tile.load(layout))


def row_by_row(rank):
    outer = [1] * (rank - 1)
    return gl.BlockedLayout([*outer, 1], [*outer, 32], [4, *outer], list(range(rank))[::-1])


@gluon.jit
def box(source, out, corner, layout: gl.constexpr, RANK: gl.constexpr):
    """Copy out the box of a tensor map whose corner is at `corner`."""
    tile = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.expect(full, source.block_type.nbytes)
    at = ()
    for axis in gl.static_range(RANK):
        at += (gl.load(corner + axis),)
    tma.async_load(source, at, full, tile)
    mbarrier.wait(full, 0)
    mbarrier.invalidate(full)
    values = gl.reshape(tile.load(layout), [source.block_type.numel])
    gl.store(out + gl.arange(0, source.block_type.numel, values.type.layout), values)


@gluon.jit
def _produce(a, b, xs, ys, full, empty, steps):
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(empty.index(slot), (step // 2 & 1) ^ 1)
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [0, step * 64], full.index(slot), xs.index(slot))
        tma.async_load(b, [0, step * 64], full.index(slot), ys.index(slot))


@gluon.jit
def _consume(c, xs, ys, full, empty, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 & 1)
        x = xs.index(slot).load(gl.DotOperandLayout(0, layout, 2))
        pending = hopper.warpgroup_mma(x, ys.index(slot).permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, [pending])
        mbarrier.arrive(empty.index(slot))
    gl.store(c + _offsets(64, 64, layout), total)


@gluon.jit
def specialised(a, b, c, steps):
    """`a @ b.T`, with a producer warp that feeds a warp group through a ring of two slots."""
    xs = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    ys = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    full, empty = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 1)
    consumer, producer = (c, xs, ys, full, empty, steps), (a, b, xs, ys, full, empty, steps)
    gl.warp_specialize([(_consume, consumer), (_produce, producer)], [1], [24])
