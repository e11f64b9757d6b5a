"""Small kernels that are wrong in one way each, next to the same kernels put right."""

import numpy as np
import pytest

from bitlathe.sim.ptx import Fault, Memory, launch, parse, tensor_map
from tests.support.ptx import faults, kernel, run, upload

WRITE = "st.shared.b32 [%own], %t;"
READ_NEIGHBOUR = "xor.b32 %r0, %own, 4; ld.shared.b32 %r1, [%r0];"
READ_OTHER_WARP = "xor.b32 %r0, %own, 128; ld.shared.b32 %r1, [%r0];"
COPY = "cp.async.ca.shared.global [%own], [%mine], 4;"
MAKE_MBARRIER = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [pool+8192], {};"
WAIT = "{{ .reg .pred ok; again: mbarrier.try_wait.parity.shared.b64 ok, [{}], {}; @!ok bra again; }}"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0,%r1,%r2,%r3}, {%r4,%r5,%r6,%r7}, %d0, 1, 1, 1, 0;"
STAGE = f"{WRITE} fence.proxy.async; bar.sync 0; mov.b64 %d0, 0x80040; wgmma.fence.sync.aligned;"
FINISH = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


@pytest.mark.parametrize(
    ("body", "wrong", "right", "kind"),
    [
        ("ld.global.b32 %r0, [%mine+?];", "4", "0", Fault.OUT_OF_BOUNDS),
        ("st.global.b32 [%mine+?], %t;", "-4", "0", Fault.OUT_OF_BOUNDS),
        ("st.shared.b32 [%own+?], %t;", "15876", "15872", Fault.OUT_OF_BOUNDS),
        ("cvt.u64.u32 %d0, %own; ? st.b32 [%d0], %t;", "", "cvta.shared.u64 %d0, %d0;", Fault.OUT_OF_BOUNDS),
        (".local .align 4 .b8 depot[8]; st.local.b32 [depot+?], %t;", "8", "4", Fault.OUT_OF_BOUNDS),
        ("ld.global.v2.b32 {%r0, %r1}, [%data+?];", "4", "8", Fault.MISALIGNED),
        ("st.shared.b32 [%own+?], %t;", "2", "4", Fault.MISALIGNED),
        ("st.shared.b16 [%own], %t; ld.shared.? %r0, [%own];", "b32", "b16", Fault.UNINITIALISED),
        (f"{WRITE} ? {READ_NEIGHBOUR}", "", "bar.warp.sync -1;", Fault.RACE),
        (f"{WRITE} ? {READ_NEIGHBOUR}", "vote.sync.any.pred %p0, 1, -1;", "bar.warp.sync -1;", Fault.RACE),
        (f"{WRITE} ? {READ_OTHER_WARP}", "bar.warp.sync -1;", "bar.sync 0;", Fault.RACE),
        (f"{WRITE} bar.sync 0; {READ_OTHER_WARP} ? {WRITE}", "bar.warp.sync -1;", "bar.sync 0;", Fault.RACE),
        (
            f"{WRITE} bar.sync 0; {READ_NEIGHBOUR} ld.shared.b32 %r2, [%own]; ? {WRITE}",
            "",
            "bar.warp.sync -1;",
            Fault.RACE,
        ),
        (f"{WRITE} shr.u32 %r5, %t, ?; bar.sync %r5, 64; {READ_OTHER_WARP}", "5", "6", Fault.DEADLOCK),
        (
            f"{WRITE} shr.u32 %r5, %t, 6; bar.sync %r5, 64; xor.b32 %r0, %own, ?; ld.shared.b32 %r1, [%r0];",
            "256",
            "128",
            Fault.RACE,
        ),
        ("st.shared.b32 [pool], ?;", "%t", "7", Fault.RACE),
        (
            f"{WRITE} bar.sync 0; red.shared.add.u32 [pool], 1; ? ld.shared.b32 %r0, [pool];",
            "",
            "bar.sync 0;",
            Fault.RACE,
        ),
        (f"{COPY} ? ld.shared.b32 %r0, [%own];", "cp.async.wait_group 0;", "cp.async.wait_all;", Fault.MISSING_WAIT),
        (f"{COPY} cp.async.wait_all; ? {READ_OTHER_WARP}", "", "bar.sync 0;", Fault.RACE),
        (f"{COPY} ? {READ_OTHER_WARP}", "bar.sync 0; cp.async.wait_all;", "cp.async.wait_all; bar.sync 0;", Fault.RACE),
        (f"{MAKE_MBARRIER.format(128)} ? mbarrier.arrive.shared.b64 _, [pool+8192];", "", "bar.sync 0;", Fault.RACE),
        (f"{MAKE_MBARRIER.format(1)} bar.sync 0; st.shared.b32 [pool+?], 0;", "8196", "8200", Fault.UNDEFINED),
        (f"{MAKE_MBARRIER.format(1)} bar.sync 0; {WAIT.format('pool+8192', '?')}", "0", "1", Fault.DEADLOCK),
        (
            f"{MAKE_MBARRIER.format(128)} bar.sync 0; {COPY} ? [pool+8192]; "
            f"{WAIT.format('pool+8192', 0)} {READ_OTHER_WARP}",
            "mbarrier.arrive.shared.b64 _,",
            "cp.async.mbarrier.arrive.noinc.shared.b64",
            Fault.MISSING_WAIT,
        ),
        ("setp.lt.u32 %p0, %t, ?; @%p0 bra other; bar.sync 0; ret; other: bar.sync 0;", "16", "32", Fault.DEADLOCK),
        (
            "again: ld.volatile.global.b32 %r0, [%data]; setp.eq.u32 %p0, %r0, ?; @%p0 bra again;",
            "0",
            "1",
            Fault.DEADLOCK,
        ),
        ("setp.eq.u32 %p0, %t, ?; @%p0 trap;", "5", "500", Fault.TRAP),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, ?;", "0xFFFF", "-1", Fault.UNDEFINED),
        (f"{STAGE} add.u32 ?, %t, 1; {WGMMA} {FINISH}", "%r5", "%r8", Fault.MISSING_FENCE),
        (f"{STAGE} add.u32 %r9, %t, 1; mov.b32 %r5, ?; {WGMMA} {FINISH}", "%r9", "%t", Fault.MISSING_FENCE),
        (f"{STAGE} {WGMMA} mov.b32 ?, 0; {FINISH}", "%r5", "%r8", Fault.MISSING_WAIT),
        (f"{STAGE} {WGMMA} mov.b32 %r9, ?; {FINISH}", "%r2", "%r8", Fault.MISSING_WAIT),
        (f"{STAGE} {WGMMA} ? bar.sync 0; {WRITE} {FINISH}", "", FINISH, Fault.MISSING_WAIT),
        (f"{STAGE} mov.b64 %d0, ?; {WGMMA} {FINISH}", "0xC000000000000048", "0xC000000000000050", Fault.MISALIGNED),
        (f"{STAGE} cvt.u64.u32 %d1, ?; add.u64 %d0, %d0, %d1; {WGMMA} {FINISH}", "%t", "0", Fault.UNDEFINED),
    ],
)
def test_fault_and_its_cure(body, wrong, right, kind):
    run(body.replace("?", right), threads=128)
    with faults(kind):
        run(body.replace("?", wrong), threads=128)


def test_a_fault_says_where_it_is():
    guilty = "@%p0 st.global.b32 [%mine+4096], %t;"
    body = f"mov.u32 %r0, %ctaid.x; mul.lo.u32 %r0, %r0, %t; setp.eq.u32 %p0, %r0, 37;\n{guilty}"
    with faults(Fault.OUT_OF_BOUNDS) as caught:
        run(body, blocks=2)
    line = kernel(body).splitlines().index(guilty) + 1
    assert str(caught.value).startswith(f"out of bounds at line {line}, block (1, 0, 0), thread 37: ")
    assert str(caught.value).endswith(guilty)


def ring(release):
    """A producer warp sends six blocks of 512 bytes through two slots to four warps, which sum them."""
    return f"""
        setp.eq.u32 %p0, %t, 128;
        @%p0 mbarrier.init.shared.b64 [pool+1024], 1; @%p0 mbarrier.init.shared.b64 [pool+1032], 1;
        @%p0 mbarrier.init.shared.b64 [pool+1040], 4; @%p0 mbarrier.init.shared.b64 [pool+1048], 4;
        fence.mbarrier_init.release.cluster; bar.sync 0;
        setp.gt.u32 %p1, %t, 128; @%p1 ret;
        mov.u32 %r0, 0; mov.u32 %r9, 0;
        step: and.b32 %r1, %r0, 1; bfe.u32 %r2, %r0, 1, 1; mad.lo.u32 %r3, %r1, 8, %base;
        @!%p0 bra consume;
            xor.b32 %r2, %r2, 1; {WAIT.format("%r3+1040", "%r2")}
            mbarrier.arrive.expect_tx.shared.b64 _, [%r3+1024], 512;
            mad.lo.u32 %r4, %r1, 512, %base; mad.wide.u32 %d0, %r0, 512, %data;
            cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r4], [%d0], 512, [%r3+1024];
            bra next;
        consume: {WAIT.format("%r3+1024", "%r2")}
            mad.lo.u32 %r4, %r1, 512, %own;
            {release}
            add.u32 %r9, %r9, %r5;
        next: add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, 6; @%p2 bra step;
        @!%p0 st.global.b32 [%mine], %r9;"""


READ_SLOT, FREE_SLOT = "ld.shared.b32 %r5, [%r4];", "@%p3 mbarrier.arrive.shared.b64 _, [%r3+1040];"
ELECT = "elect.sync _|%p3, -1;"


def test_a_ring_in_which_one_lane_of_each_warp_frees_the_slot():
    data = np.arange(6 * 128, dtype=np.uint32).reshape(6, 128)
    np.testing.assert_array_equal(run(ring(READ_SLOT + ELECT + FREE_SLOT), 160, data)[0][0], data.sum(0))


@pytest.mark.parametrize("release", [ELECT + FREE_SLOT + READ_SLOT, ELECT + READ_SLOT + FREE_SLOT])
def test_a_slot_freed_before_every_lane_has_read_it(release):
    with faults(Fault.RACE):
        run(ring(release), 160, np.zeros((6, 128), np.uint32))


def test_a_slot_that_wgmma_reads_is_free_only_after_the_wait():
    multiply = """
        shr.u32 %r6, %base, 4; mad.lo.u32 %r6, %r1, 32, %r6; or.b32 %r6, %r6, 0x80000; cvt.u64.u32 %d1, %r6;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%r10,%r11,%r12,%r13}, {%t,%t,%t,%t}, %d1, 1;"""
    data = np.zeros((6, 128), np.uint32)
    run(ring(multiply + FINISH + ELECT + FREE_SLOT), 160, data)
    with faults(Fault.RACE, "after the wgmma"):
        run(ring(multiply + ELECT + FREE_SLOT + FINISH), 160, data)


def test_an_endless_loop_is_stopped():
    with faults(Fault.DEADLOCK, "step_limit"):
        launch(parse(kernel("again: bra again;")), "test", Memory(), 1, 32, [0], step_limit=100)


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        ("frobnicate.b32 %r0;", "sm_90a", "opcode frobnicate.b32"),
        ("call.uni f, ();", "sm_90a", "opcode call"),
        ("add.quickly.u32 %r0, %t, 1;", "sm_90a", "modifier .quickly"),
        ("add.u32 %r0, %t;", "sm_90a", "missing"),
        ("add.u32 %r0, %t, 1, 2;", "sm_90a", "one too many"),
        ("add.u32 %r0, %d0, 1;", "sm_90a", "wrong size"),
        ("add.u32 %r160, %t, 1;", "sm_90a", "not a declared register"),
        ("{ inner: ret; } bra inner;", "sm_90a", "label inner"),
        ("cp.async.cg.shared.global [%own], [%mine], 8;", "sm_80", "operand 8"),
        (WGMMA, "sm_80", "needs sm_90a"),
        (WGMMA, "sm_90", "needs sm_90a"),
        (WGMMA.replace("n8k16.f32.f16.f16", "n40k32.s32.s8.s8"), "sm_90a", "only with one of"),
        ("cvt.rn.f16x2.e4m3x2 %r0, %h0;", "sm_80", "needs sm_89"),
        ("mul.rn.bf16x2 %r0, %t, %t;", "sm_89", "needs sm_90"),
    ],
)
def test_refusals_name_the_line(body, target, message):
    with faults(Fault.REFUSED, message) as caught:
        parse(kernel(body, target))
    assert body in kernel(body).splitlines()[caught.value.line - 1]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"grid": (1, 70000)},
        {"block": (64, 32)},
        {"arguments": []},
        {"arguments": [b"1234"]},
        {"arguments": [1.5]},
        {"shared_bytes": 100 << 10},
    ],
)
def test_bad_launches(change):
    good = {"name": "test", "memory": Memory(), "grid": 1, "block": 32, "arguments": [0], "shared_bytes": 99 << 10}
    module = parse(kernel("", "sm_89"))
    launch(module, **good)
    with faults(Fault.LAUNCH):
        launch(module, **good | change)


@pytest.mark.parametrize(
    "change",
    [
        {"address": 264},
        {"element_bytes": 3},
        {"sizes": [0, 9]},
        {"strides_in_bytes": [200]},
        {"strides_in_bytes": [2, 256]},
        {"box": [64, 257]},
        {"box": [4, 8]},
        {"swizzle_bytes": 64},
        {"swizzle_bytes": 256},
    ],
)
def test_bad_tensor_maps(change):
    good = {"address": 256, "element_bytes": 2, "sizes": [99, 9], "strides_in_bytes": [208], "box": [64, 8]}
    good["swizzle_bytes"] = 128
    assert len(tensor_map(**good)) == 128
    with faults(Fault.TENSOR_MAP):
        tensor_map(**good | change)


@pytest.mark.parametrize(("to", "column"), [(128, 0), (0, 4)])
def test_misaligned_boxes_of_a_map_in_global_memory(to, column):
    memory = Memory()
    encoded = tensor_map(upload(memory, np.zeros((8, 64), np.float16)), 2, [64, 8], [128], [64, 8], 128)

    def copy(to, column):
        body = f"""{MAKE_MBARRIER.format(1)} @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.tile\
.mbarrier::complete_tx::bytes [pool+{to}], [%data, {{{column}, 0}}], [pool+8192];"""
        launch(parse(kernel(body)), "test", memory, 1, 32, [upload(memory, np.frombuffer(encoded, np.uint8))], 16384)

    copy(1024, 8)
    with faults(Fault.MISALIGNED):
        copy(to, column)


def test_global_memory_knows_what_was_written_and_freed():
    memory, module = Memory(), parse(kernel("ld.global.b32 %r0, [%mine];"))
    address = memory.allocate(1 << 30)
    memory.fill(address, 7, 127)
    assert address % 256 == 0
    assert memory.read(address + 1, 126).tolist() == [7] * 126
    with faults(Fault.UNINITIALISED):
        memory.read(address, 128)
    with faults(Fault.UNINITIALISED, "thread 31"):
        launch(module, "test", memory, 1, 32, [address])
    memory.free(address)
    with faults(Fault.OUT_OF_BOUNDS):
        launch(module, "test", memory, 1, 32, [address])


@pytest.mark.parametrize(
    "access",
    [
        "ld.global.b32 %r0, [%mine];",
        "st.b32 [%mine], %t;",
        "red.global.add.u32 [%mine], 1;",
        f"{COPY} cp.async.wait_all;",
    ],
)
def test_a_dependent_launch_waits_in_each_thread_that_touches_global_memory(access):
    wait = "griddepcontrol.wait;"
    run(f"{WRITE} griddepcontrol.launch_dependents; {wait} {access}", overlaps=True)
    run(access)
    for early in (f"{access} {wait}", f"setp.lt.u32 %p0, %t, 32; @%p0 {wait} {access}"):
        with faults(Fault.MISSING_WAIT, "before griddepcontrol.wait"):
            run(early, overlaps=True)


def test_a_dependent_launch_cannot_end_before_the_kernel_ahead():
    with faults(Fault.MISSING_WAIT, "ends with no griddepcontrol.wait"):
        run(f"{WRITE} ret;", overlaps=True)
