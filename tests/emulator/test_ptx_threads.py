"""Threads that work together, and what the counters say of them."""

import numpy as np
import pytest

from bitlathe.sim.ptx import Memory, launch, parse
from tests.support.ptx import download, kernel, run

T = np.arange(64)
LANE = T % 32


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", T ^ 5),
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1;", np.where(LANE < 29, T + 3, T)),
        ("shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;", np.where(T % 8 >= 3, T - 3, T)),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x1C1F, -1;", T // 4 * 4 + 2),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1;", np.where(T < 32, 2**32 - 1, 7)),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;", T < 32),
        ("elect.sync %r1|%p0, -1; selp.u32 %r0, 1, 0, %p0;", LANE == 0),
        (
            "targets: .branchtargets two, one, none; rem.u32 %r1, %t, 3; mov.u32 %r0, 0; brx.idx %r1, targets;"
            "two: add.u32 %r0, %r0, 1; one: add.u32 %r0, %r0, 1; none:",
            2 - T % 3,
        ),
        ("redux.sync.max.u32 %r0, %t, -1;", T | 31),
        ("setp.lt.u32 %p0, %t, 35; bar.red.popc.u32 %r0, 0, %p0;", np.full(64, 35)),
        ("st.shared.b32 [pool], 0; bar.sync 0; atom.shared.add.u32 %r0, [pool], 2;", 2 * T),
        ("mov.u64 %d0, table; ld.global.u16 %r0, [%d0+2];", np.full(64, 513)),
        ("st.shared.b8 [%own], 200; ld.shared.s8 %r0, [%own];", np.full(64, 2**32 - 56)),
        (
            "st.global.b32 [%mine], -1; and.b32 %r1, %t, 3; cp.async.ca.shared.global [%own], [%mine], 4, %r1;"
            "cp.async.wait_all; ld.shared.b32 %r0, [%own];",
            256 ** (T % 4) - 1,
        ),
        (
            "setp.lt.u32 %p0, %t, 32; mov.u32 %r0, 0; @%p0 bar.sync 1, 64; @%p0 ld.shared.b32 %r0, [%own+128];"
            "@!%p0 st.shared.b32 [%own], %t; @!%p0 bar.arrive 1, 64;",
            np.where(T < 32, T + 32, 0),
        ),
    ],
)
def test_values(body, expected):
    table = ".global .align 2 .b8 table[6] = {9, 9, 1, 2};"
    np.testing.assert_array_equal(run(f"{body} st.global.b32 [%mine], %r0;", declarations=table)[0], expected)


def test_an_unwritten_register_holds_garbage():
    assert len(set(run("mov.b32 %r0, %r1; st.global.b32 [%mine], %r0;")[0])) == 64


def test_every_thread_of_a_ragged_grid_runs_once():
    body = "mov.u32 %r0, %ctaid.z;"
    for size, index in [("nctaid.y", "ctaid.y"), ("nctaid.x", "ctaid.x")] + [(f"ntid.{x}", f"tid.{x}") for x in "zyx"]:
        body += f"mov.u32 %r1, %{size}; mov.u32 %r2, %{index}; mad.lo.u32 %r0, %r0, %r1, %r2;"
    body += "bar.sync 0; mad.wide.u32 %d0, %r0, 4, %data; red.global.add.f32 [%d0], 0f3F800000;"
    memory, count = Memory(), 12 * 70
    address = memory.allocate(4 * count)
    memory.fill(address, 0, 4 * count)
    launch(parse(kernel(body)), "test", memory, (2, 3, 2), (7, 5, 2), [address])
    np.testing.assert_array_equal(download(memory, address, count, np.float32), 1)


def test_a_block_that_spins_lets_later_blocks_run():
    """Each block waits for the one after it."""
    body = """
        mov.u32 %r0, %ctaid.x; sub.u32 %r1, 4, %r0; setp.ne.u32 %p0, %t, 0; @%p0 bra joined;
        spin: nanosleep.u32 40; ld.acquire.gpu.global.b32 %r2, [%data]; setp.ne.u32 %p1, %r2, %r1; @%p1 bra spin;
        joined: bar.sync 0;
        ld.global.b32 %r3, [%data+4]; mad.lo.u32 %r3, %r3, 10, %r0; bar.sync 0;
        @!%p0 st.global.b32 [%data+4], %r3; fence.acq_rel.gpu; @!%p0 red.release.gpu.global.add.u32 [%data], 1;"""
    assert run(body, blocks=5)[0][:2].tolist() == [5, 43210]


def test_threads_meet_again_after_a_loop_and_a_block_that_is_out_of_line():
    body = """
        and.b32 %r0, %t, 3;
        loop: setp.eq.u32 %p0, %r0, 2; @%p0 bra rare;
        back: sub.u32 %r0, %r0, 1;
        setp.lt.s32 %p1, %r0, 0; @%p1 bra after; bra latch;
        after: not.b32 %r1, %t;
        ret;
        rare: bra back;
        latch: bra loop;"""
    counters = run(body)[1]
    (inside,), (after,) = counters.matching("sub.u32"), counters.matching("not.b32")
    assert (inside.instructions, inside.threads, after.instructions) == (2 * 4, 16 * (1 + 2 + 3 + 4), 2)


@pytest.mark.parametrize(
    ("access", "stride", "wavefronts", "conflicts"),
    [
        ("ld.shared.b32 %r1, [%r0]", 4, 1, 0),
        ("ld.shared.b32 %r1, [%r0]", 0, 1, 0),
        ("ld.shared.b32 %r1, [%r0]", 8, 2, 1),
        ("ld.shared.b32 %r1, [%r0]", 128, 32, 31),
        ("ld.shared.b32 %r1, [%r0]", 132, 1, 0),
        ("st.shared.b8 [%r0], %t", 1, 1, 0),
        ("st.shared.b64 [%r0], %data", 8, 2, 0),
        ("st.shared.b64 [%r0], %data", 16, 4, 2),
        ("ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r0]", 16, 4, 0),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r2, %r3, %r4}, [%r0]", 128, 32, 28),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r0]", 144, 2, 0),
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r0], {%r1}", 64, 4, 3),
        ("cp.async.cg.shared.global [%r0], [%data], 16", 32, 8, 4),
    ],
)
def test_bank_conflicts(access, stride, wavefronts, conflicts):
    fill = "".join(f"st.shared.b32 [%own+{offset}], %t;" for offset in range(0, 10240, 256))
    counters = run(f"{fill} bar.sync 0; mad.lo.u32 %r0, %t, {stride}, %base;\n{access};")[1]
    (line,) = counters.matching(access)
    assert (line.instructions, line.wavefronts, line.bank_conflicts) == (2, 2 * wavefronts, 2 * conflicts)
    assert counters.conflicted() == [line] * (conflicts > 0)


@pytest.mark.parametrize(("stride", "offset", "sectors"), [(4, 0, 4), (4, 4, 5), (0, 0, 1), (8, 0, 8), (64, 0, 32)])
def test_sectors(stride, offset, sectors):
    body = f"mad.wide.u32 %d0, %t, {stride}, %data; ld.global.nc.L1::no_allocate.b32 %r0, [%d0+{offset}];"
    counters = run(body, data=np.zeros(1024, np.uint32))[1]
    assert (counters.sectors, counters.global_bytes) == (2 * sectors, 256)
    assert counters.matching("ld.global")[0].bytes_per_thread == 4


@pytest.mark.parametrize(
    ("multiply", "expected"),
    [
        ("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {D}, {{%r20, %r20}}, {{%r20}}, {D}", 16 * 188 * -68 // 2 + 5),
        ("wgmma.mma_async.sync.aligned.m64n24k32.s32.s8.u8 {WIDE}, {A}, 0x80040, 1", 32 * -68 * 188 // 2 + 5),
        ("wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 {WIDE}, {A}, 0x80040, 0, -1, 1, 0", 0xC1800000),
    ],
)
def test_tensor_core_forms_that_triton_does_not_emit(multiply, expected):
    """Every input is -1.0 as f16, which is the bytes 0 and 188, or 0 and -68. Every accumulator starts as 5."""
    vectors = {"D": range(4), "WIDE": range(12), "A": [20] * 4}
    operands = {name: "{" + ", ".join(f"%r{i}" for i in numbers) + "}" for name, numbers in vectors.items()}
    body = f"""
        mov.b32 %r20, 0xBC00BC00; {"".join(f"mov.b32 %r{i}, 5;" for i in range(12))}
        st.shared.b32 [%own], %r20; fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;
        {multiply.format(**operands)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.b32 [%mine], %r3;"""
    np.testing.assert_array_equal(run(body, 128)[0], expected % 2**32)
