"""The emulator's fragments, descriptors and swizzles are right if Triton's PTX gives the right product in it."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest

from bitlathe.sim.ptx import Fault, Memory, launch, parse, tensor_map
from tests.support.ptx import download, faults, upload
from tests.support.sampling import sweep_over

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.experimental.gluon import GluonASTSource  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402

from tests.support import triton_kernels as kernels  # noqa: E402

TYPES = {  # Ours, then Triton's and NumPy's.
    "f16": ("fp16", np.float16),
    "bf16": ("bf16", ml_dtypes.bfloat16),
    "tf32": ("fp32", np.float32),
    "f32": ("fp32", np.float32),
    "s8": ("i8", np.int8),
    "s32": ("i32", np.int32),
    "e4m3": ("fp8e4nv", ml_dtypes.float8_e4m3fn),
    "e5m2": ("fp8e5", ml_dtypes.float8_e5m2),
}
INPUTS = ["f16", "bf16", "tf32", "s8", "e4m3", "e5m2"]


@pytest.fixture(scope="module", autouse=True)
def triton_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        yield


@functools.cache
def compiled(kernel, types, sm=90, warps=4, **constants):
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = [index for index, name in enumerate(types) if name[0] == "*" or kernel.arg_names[index] == "depth"]
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options={"num_warps": warps})


def execute(program, memory, arguments, blocks=1, edit=None):
    text, about = program.asm["ptx"], program.metadata
    module = parse(edit(text) if edit else text)
    scratch = [0, 0]
    return launch(module, about.name, memory, blocks, 32 * about.num_warps, arguments + scratch, about.shared)


def described(program, index, memory, array):
    """The arguments that Triton's launcher makes of a tensor descriptor."""
    about = program.metadata.tensordesc_meta[index]
    padded = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % 16)], constant_values=1)
    swizzle = [0, 32, 64, 128][about["swizzle"]]
    strides, box = padded.strides[-2::-1], about["block_size"][::-1]
    encoded = tensor_map(upload(memory, padded), array.itemsize, array.shape[::-1], strides, box, swizzle)
    return [encoded, *array.shape, *(stride // array.itemsize for stride in padded.strides)]


def factors(name, rows, columns, depth):
    """Small integers, which every type holds and sums exactly."""
    random = np.random.default_rng(0)
    return (random.integers(-4, 5, shape).astype(TYPES[name][1]) for shape in [(rows, depth), (depth, columns)])


def total_of(name):
    return "s32" if name == "s8" else "f32"


def pointers(*names):
    return tuple(f"*{TYPES[name][0]}" for name in names)


def descriptor(name, shape, swizzle=None):
    bits = 8 * np.dtype(TYPES[name][1]).itemsize
    layout = "" if swizzle is None else f",{gl.NVMMASharedLayout(swizzle, bits, rank=len(shape))!r}"
    return f"tensordesc<{TYPES[name][0]}{list(shape)}{layout}>"


def check_product(program, memory, inputs, extra, a, b, total, **options):
    shape, dtype = (len(a), b.shape[1]), TYPES[total][1]
    out = memory.allocate(np.empty(shape, dtype).nbytes)
    counters = execute(program, memory, [*inputs, out, *extra], **options)
    np.testing.assert_array_equal(download(memory, out, shape, dtype), a.astype(float) @ b.astype(float))
    return counters


def pipelined(name, sm, total=None, by_rows=False, tile=(64, 32, 64), warps=4, edit=None):
    total, depth, memory = total or total_of(name), 272, Memory()
    sizes = dict(zip("MNK", tile, strict=True))
    program = compiled(kernels.pipelined, (*pointers(name, name, total), "i32"), sm, warps, **sizes, B_BY_ROWS=by_rows)
    a, b = factors(name, 2 * tile[0], tile[1], depth)
    inputs = [upload(memory, a), upload(memory, b if by_rows else b.T)]
    return check_product(program, memory, inputs, [depth], a, b, total, blocks=2, edit=edit)


def warpgroup(name, swizzle, in_registers, columns=32, k_major=True, total=None, edit=None):
    total, depth, memory = total or total_of(name), 256 // np.dtype(TYPES[name][1]).itemsize, Memory()
    form = {"N": columns, "K": depth, "SWIZZLE": swizzle, "A_IN_REGISTERS": in_registers, "K_MAJOR": k_major}
    program = compiled(kernels.warpgroup, pointers(name, name, total), **form)
    a, b = factors(name, 64, columns, depth)
    return check_product(program, memory, [upload(memory, a), upload(memory, b)], [], a, b, total, edit=edit)


def with_tma(name="f16", swizzle=128, edit=None):
    step, memory = swizzle // np.dtype(TYPES[name][1]).itemsize, Memory()
    types = (descriptor(name, (64, step)), descriptor(name, (32, step)), *pointers(total_of(name)), "i32")
    program = compiled(kernels.described, types, M=64, N=32, K=step)
    assert program.metadata.tensordesc_meta[0]["swizzle"] == {32: 1, 64: 2, 128: 3}[swizzle]
    a, b = factors(name, 64, 32, 5 * step - 3)
    a[59:], b[:, 27:] = 0, 0  # These are cut off, so zero fill must supply them.
    inputs = described(program, 0, memory, a[:59]) + described(program, 1, memory, b.T[:27].copy())
    return check_product(program, memory, inputs, [5 * step], a, b, total_of(name), edit=edit)


def specialised(edit=None):
    program, memory = (
        compiled(kernels.specialised, (descriptor("f16", (64, 64), 128),) * 2 + ("*fp32", "i32")),
        Memory(),
    )
    a, b = factors("f16", 64, 64, 7 * 64)
    inputs = described(program, 0, memory, a) + described(program, 1, memory, b.T.copy())
    return check_product(program, memory, inputs, [7], a, b, "f32", edit=edit)


def ran(counters, *patterns):
    return all(any(re.search(pattern, line.text) for line in counters.lines.values()) for pattern in patterns)


@pytest.mark.parametrize(
    ("name", "sm", "depth"),
    [("f16", 80, 16), ("bf16", 80, 16), ("tf32", 80, 8), ("s8", 80, 32), ("e4m3", 89, 32), ("e5m2", 89, 32)],
)
def test_mma_with_cp_async_and_ldmatrix(name, sm, depth):
    assert ran(pipelined(name, sm), rf"mma.sync.*m16n8k{depth}.*\.{name}\.{name}", "cp.async.cg", "ldmatrix.*x4")


@sweep_over(("name", "group"), [("e2m1", 16), ("e2m1", 32), ("e4m3", 32), ("e5m2", 32)])
def test_block_scaled_mma(name, group):
    random, memory, depth = np.random.default_rng(0), Memory(), 128
    element, dtype = TYPES.get(name, ("u8", ml_dtypes.float4_e2m1fn))
    scale, scale_dtype = TYPES["e4m3"] if group == 16 else ("u8", ml_dtypes.float8_e8m0fnu)
    inputs, exact = [], []
    for _ in "ab":
        values = random.integers(-4, 5, (32, depth)).astype(dtype)
        scales = random.choice([0.5, 1, 2, 3, 4], (32, depth // group)).astype(scale_dtype)
        codes = values.view(np.uint8)
        codes = codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes
        inputs += upload(memory, codes), upload(memory, scales)
        exact.append(values.astype(float) * scales.astype(float).repeat(group, axis=1))
    types, form = (f"*{element}", f"*{scale}") * 2 + ("*fp32",), {"BYTES": codes.shape[1], "GROUPS": depth // group}
    program = compiled(kernels.block_scaled, types, 120, 1, TYPE=name, **form)
    counters = check_product(program, memory, inputs, [], exact[0], exact[1].T, "f32")
    assert ran(counters, rf"mma.*block_scale.*\.{name}\.{name}")


def test_mma_with_transposed_ldmatrix_and_f16_sums():
    assert ran(pipelined("f16", 80, "f16", by_rows=True), "ldmatrix.*trans", r"mma.*f16\.f16\.f16\.f16")


def test_triton_avoids_bank_conflicts_in_its_main_loop():
    counters = pipelined("f16", 80)
    loop = counters.matching("ldmatrix") + counters.matching("cp.async.cg")
    assert all(line.wavefronts == 4 * line.instructions for line in loop)


@pytest.mark.parametrize("name", ["f16", "s8"])
def test_wgmma_with_cp_async(name):
    assert ran(pipelined(name, 90), "wgmma.mma_async", "cp.async.cg")


def test_two_warp_groups():
    assert ran(pipelined("f16", 90, by_rows=True, tile=(128, 64, 32), warps=8), "wgmma.*m64n64")


def test_wgmma_with_f16_sums():
    def wait_at_once(text):  # Triton unpacks f16 sums before its wait, and leaves ptxas to move that.
        return re.sub("wgmma.commit_group.*;", r"\g<0> wgmma.wait_group.sync.aligned 0;", text)

    counters = pipelined("f16", 90, "f16", by_rows=True, tile=(64, 64, 32), edit=wait_at_once)
    assert ran(counters, r"wgmma.*f16\.f16\.f16")


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix(transposed):
    program, memory = compiled(kernels.restaged, pointers("f16", "f16"), TRANSPOSED=transposed), Memory()
    bits, out = np.arange(64 * 64, dtype=np.uint16), memory.allocate(2 * 64 * 64)
    assert ran(execute(program, memory, [upload(memory, bits), out]), "stmatrix.*x4" + ".trans" * transposed)
    np.testing.assert_array_equal(download(memory, out, bits.shape, bits.dtype), bits)


@pytest.mark.parametrize(("name", "k_major"), [("f16", True), ("s8", True), ("f16", False)])
def test_wgmma_with_no_swizzle(name, k_major):
    assert ran(warpgroup(name, 0, False, k_major=k_major), "wgmma.mma_async")


def test_mma_with_narrow_tiles():
    assert ran(pipelined("f16", 80, tile=(16, 8, 16), warps=1), "ldmatrix.*x2")


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@sweep_over("name", INPUTS)
def test_wgmma_with_a_in_registers(name, swizzle):
    assert ran(warpgroup(name, swizzle, True), rf"wgmma.*m64n32.*\.{name}\.{name}.*}}, ?{{")


@pytest.mark.parametrize(("name", "swizzle"), list(zip(INPUTS, [32, 64, 128, 128, 64, 32], strict=True)))
def test_wgmma_with_a_in_shared_memory(name, swizzle):
    assert ran(warpgroup(name, swizzle, False), rf"wgmma.*\.{name}\.{name}.*}}, %rd")


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_wgmma_with_both_transposed(swizzle):
    assert ran(warpgroup("f16", swizzle, False, columns=128, k_major=False), "wgmma.*m64n128.* 1, 1, 1, 1;")


@pytest.mark.parametrize("columns", [8, 16, 256])
def test_wgmma_widths(columns):
    assert ran(warpgroup("bf16", 128, True, columns), f"m64n{columns}k16")


@pytest.mark.parametrize(("name", "swizzle"), [("f16", 128), ("f16", 64), ("bf16", 32), ("s8", 128), ("e4m3", 64)])
def test_wgmma_with_tma_and_ragged_edges(name, swizzle):
    assert ran(with_tma(name, swizzle), "cp.async.bulk.tensor.2d", "wgmma.mma_async")


@pytest.mark.parametrize(
    ("name", "box", "swizzle"),
    [
        ("f32", (128,), 0),
        ("f16", (16, 16), 0),
        ("s8", (16, 32), 32),
        ("f32", (16, 16), 64),
        ("f16", (2, 8, 64), 128),
        ("f16", (2, 2, 8, 32), 64),
        ("f32", (2, 2, 2, 8, 8), 32),
    ],
)
def test_tma_boxes_that_overhang_every_side(name, box, swizzle):
    rank, dtype, memory = len(box), np.dtype(TYPES[name][1]), Memory()
    layout = kernels.row_by_row(rank)
    types = (descriptor(name, box, swizzle), *pointers(name, "s32"))
    program = compiled(kernels.box, types, layout=layout, RANK=rank)
    tensor = np.random.default_rng(0).integers(1, 100, [side + 1 for side in box]).astype(dtype)
    surrounded = np.pad(tensor, [(side, side) for side in box])
    step = 16 // dtype.itemsize
    for corner in ([-1] * (rank - 1) + [-step], [0] * rank, [side // 2 + 1 for side in box[:-1]] + [step]):
        out = memory.allocate(np.empty(box, dtype).nbytes)
        execute(program, memory, [*described(program, 0, memory, tensor), out, upload(memory, np.int32(corner))])
        window = tuple(slice(start + side, start + 2 * side) for start, side in zip(corner, box, strict=True))
        np.testing.assert_array_equal(download(memory, out, box, dtype), surrounded[window])


def test_producer_and_consumer_warps():
    assert ran(specialised(), "setmaxnreg.dec", "mbarrier.arrive.expect_tx", "ldmatrix", "wgmma.mma_async")


def test_softmax_with_shuffles():
    program, memory = compiled(kernels.softmax, ("*fp32", "*fp32", "i32"), WIDTH=512), Memory()
    x = np.random.default_rng(0).normal(size=(3, 300)).astype(np.float32)
    out = memory.allocate(x.nbytes)
    assert ran(execute(program, memory, [upload(memory, x), out, 300], blocks=3), "shfl.sync.bfly")
    np.testing.assert_allclose(download(memory, out, x.shape, x.dtype), np.exp(x) / np.exp(x).sum(1)[:, None], 1e-5)


def mma_loop(edit):
    return pipelined("f16", 80, edit=edit)


def wgmma_loop(edit):
    return pipelined("f16", 90, edit=edit)


def staged(edit):
    return warpgroup("f16", 128, True, edit=edit)


@pytest.mark.parametrize(
    ("kernel", "pattern", "replacement", "kind"),
    [
        (mma_loop, r"bar.sync\s+0;", "", Fault.RACE),
        (mma_loop, r"cp.async.wait_group\s+\d+;", "", Fault.MISSING_WAIT),
        (mma_loop, r"cp.async.wait_group\s+2;", "cp.async.wait_group 3;", Fault.MISSING_WAIT),
        (mma_loop, r"cp.async.commit_group;", "", Fault.MISSING_WAIT),
        (wgmma_loop, r"fence.proxy.async.*;", "", Fault.MISSING_FENCE),
        (wgmma_loop, r"wgmma.wait_group.sync.aligned 1;", "", Fault.MISSING_WAIT),
        (wgmma_loop, r"(?s)(wgmma.wait_group.sync.aligned 1;.*?)bar.sync\s+0;", r"\1", Fault.RACE),
        (staged, r"wgmma.fence.*;", "", Fault.MISSING_FENCE),
        (staged, r"fence.proxy.async.*;", "", Fault.MISSING_FENCE),
        (staged, r"bar.sync\s+0;", "", Fault.RACE),
        (staged, r"wgmma.commit_group.*;", "", Fault.MISSING_WAIT),
        (staged, r"wgmma.wait_group.*;", "", Fault.MISSING_WAIT),
        (with_tma, r"mbarrier.try_wait.*;", "mov.pred complete, 1;", Fault.MISSING_WAIT),
        (with_tma, r"(expect_tx.*), 12288;", r"\1, 12304;", Fault.DEADLOCK),
        (with_tma, r"(expect_tx.*), 12288;", r"\1, 8192;", Fault.MISSING_WAIT),
        (specialised, r"bar.sync\s+0, 128;", "", Fault.RACE),
        (specialised, r"@%p\d+ mbarrier.arrive.shared.*;", "", Fault.DEADLOCK),
    ],
)
def test_planted_faults_are_caught(kernel, pattern, replacement, kind):
    with faults(kind):
        kernel(edit=lambda text: re.sub(pattern, replacement, text))
