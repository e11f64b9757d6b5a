"""The kernels as code: what NVIDIA's assembler makes of them, and what the emulator counts."""

import re
from dataclasses import replace

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.backends.gpu.findings import launches_at
from bitlathe.backends.gpu.gemm.cost import partitions, solve
from bitlathe.backends.gpu.program import device_of
from bitlathe.runtime import device as devices
from bitlathe.runtime.emulated import EmulatedDevice
from bitlathe.runtime.loader import ptx_of
from bitlathe.sim.ptx import EmulationError, Fault
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import GPUS
from tests.support import paged_attention
from tests.support.arrays import normal
from tests.support.dense_attention import attention_of
from tests.support.gpus import assemble, linear_launches, scheduled
from tests.support.lowering import groups_of
from tests.support.sampling import sweep_over

SHAPES = [(m, n, k) for m in (1, 16, 32, 128, 4096) for n, k in ((14336, 57344), (8192, 28672))]


def assert_assembles_well(some, gpu, folder, opcode):
    for launch in some:
        binary = ptx_of(launch.kernel, gpu)
        result = assemble(binary.code, gpu.architecture, folder)
        assert result.spilled_bytes == 0 and not re.search("C75|serializ|arning", result.log), result.log
        assert (binary.scratch_bytes + 1024) * launch.kernel.resident <= gpu.capacity(0)
        if b"setmaxnreg" in binary.code:  # With fewer at its start, a warp group would wait for ever for more.
            assert result.registers == 168
    assert re.search(opcode, result.sass)


@pytest.mark.sweep
@pytest.mark.parametrize("weights", ["int4_g128", "f16"])
@pytest.mark.parametrize("name", GPUS)
def test_the_benchmarks_kernels_assemble_with_no_spill_and_no_serial_wgmma(name, weights, tmp_path):
    for shape in SHAPES:
        found = linear_launches(*shape, weights, "f16", GPUS[name])
        assert_assembles_well(found[shape[0] > 1 :], GPUS[name], tmp_path, "HGMMA" if name == "sm_90a" else "HMMA")


@sweep_over(
    ("name", "m", "weights", "activations", "opcode"),
    [
        ("sm_80", 1, "int4_g128", "f32", "FFMA"),
        ("sm_80", 4096, "f32", "f32", "FFMA"),
        ("sm_80", 4096, "q4_k", "int8_g32", "IMMA"),
        ("sm_89", 128, "fp8_e4m3", "fp8_e4m3", "QMMA"),
        ("sm_90a", 4096, "nf4", "bf16", r"HGMMA\S*BF16"),
        ("sm_90a", 4096, "int3_g128", "f16", "HGMMA"),
        ("sm_90a", 16, "mxfp4", "f16", "HGMMA"),
        ("sm_90a", 4096, "f32", "tf32", r"HGMMA\S*TF32"),
        ("sm_90a", 4096, "int8", "int8", "IGMMA"),
        ("sm_90a", 4096, "fp8_e4m3", "fp8_e4m3", "QGMMA"),
        ("sm_86", 128, "q4_k", "bf16", "HMMA"),
        ("sm_100", 4096, "nvfp4", "bf16", "HMMA"),
        ("sm_120a", 4096, "mxfp4", "mxfp4", r"OMMA\.SF"),
        ("sm_120a", 4096, "mxfp8", "mxfp8", r"QMMA\.SF"),
        ("sm_120a", 1, "nvfp4", "nvfp4", r"OMMA\.SF\S*UE4M3"),
    ],
)
def test_other_formats_assemble_well_too(name, m, weights, activations, opcode, tmp_path):
    assert_assembles_well(
        linear_launches(m, 8192, 28672, weights, activations, GPUS[name]), GPUS[name], tmp_path, opcode
    )


@pytest.mark.sweep
@sweep_over(
    ("name", "heads", "format", "options"),
    [
        *((name, (32, 8, 128), "bf16", {}) for name in GPUS),
        ("sm_90a", (32, 8, 128), "f16", {"may_round": False}),
        ("sm_90a", (32, 8, 128), "int8", {}),
        ("sm_80", (64, 8, 64), "fp8_e4m3", {"sinks": [0] * 64, "window": 128}),
        ("sm_120a", (8, 4, 256), "f16", {"softcap": 50.0, "window": 1024}),
        ("sm_89", (8, 2, 512), "f32", {"may_round": False}),
        ("sm_89", (128, 1, 576), "bf16", {"is_latent": True, "value_size": 512}),
    ],
)
def test_attention_assembles_well(name, heads, format, options, tmp_path):
    options = {"may_round": True, "target": f"emulate:{name}", **options}
    (attention,) = paged_attention.case([(1, 1)], *heads, 32, format, **options)[0].operations
    for tokens in (1, 512):
        launches = launches_at(attention, {"tokens": tokens, "sequences": 1}, GPUS[name])
        assert_assembles_well(launches, GPUS[name], tmp_path, "HMMA" if options["may_round"] else "FFMA")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tokens", "dtype", "is_masked"),
    [(1, np.float16, True), (512, np.float32, True), (512, np.float16, True), (512, np.float16, False)],
)
def test_dense_attention_assembles_well(tokens, dtype, is_masked, tmp_path):
    q, k, v = (np.empty((1, *shape, 128), dtype) for shape in ((32, tokens), (8, 512), (8, 512)))
    mask = np.empty((tokens, 512), bool) if is_masked else None
    (group,) = groups_of(attention_of(q, k, v, mask, not is_masked)[0], "emulate:sm_90a")
    opcode = "HMMA" if dtype == np.float16 else "FFMA"
    assert_assembles_well(launches_at(group, {}, GPUS["sm_90a"]), GPUS["sm_90a"], tmp_path, opcode)


@pytest.mark.sweep
@pytest.mark.parametrize(("sizes", "format"), [((3, 19, 45, 70), "f16"), ((1, 2048, 2048, 2048), "f32")], ids=str)
def test_products_of_plain_arrays_do_not_spill(sizes, format, tmp_path):
    formats = dict.fromkeys("XWY", format)
    explanation = bl.explain(
        "Y[b,m,n] += X[b,m,k] * W[b,k,n]", sizes=dict(zip("bmnk", sizes, strict=True)), formats=formats, target="sm_90a"
    )
    assert assemble(explanation.emit("asm").encode(), "sm_90a", tmp_path).spilled_bytes == 0


@sweep_over("m", [1, 4096])
def test_wgmma_stays_in_flight_from_one_step_to_the_next(m, tmp_path):
    gpu = GPUS["sm_90a"]
    kernel = linear_launches(m, 8192, 28672, "int4_g128", "bf16", gpu)[-1].kernel
    sass = assemble(ptx_of(kernel, gpu).code, gpu.architecture, tmp_path).sass
    step = sass[sass.index("HGMMA") : sass.index("BRA", sass.rindex("HGMMA"))]
    assert set(re.findall(r"DEPBAR.LE gsb0, (\w+)", step)) == {"0x2"}
    assert "SYNCS.ARRIVE" in step and not re.search("MEMBAR|FENCE", step)


def test_explain_names_the_instruction_the_decoder_and_the_deal(tiny):
    sizes, formats = {"m": 16, "n": 14336, "k": 57344}, {"X": "f16", "W": "int4_g128"}
    explanation = bl.explain("Y[m,n] += X[m,k] * W[n,k]", sizes=sizes, formats=formats, target="sm_90a")
    assert all(words in str(explanation) for words in ("wgmma.f32.f16.f16", "int4_g128 packed as", "stream-K", "TMA"))
    assert "wgmma.mma_async" in explanation.emit("asm") and "<svg" in explanation.to_html()
    assert "attention" in str(bl.explain(tiny, weights="nf4", target="sm_80"))


@sweep_over(("name", "weights"), [("sm_90a", "nf4"), ("sm_120a", "nvfp4")])
def test_the_assembly_of_a_whole_model_is_one_module(tiny, name, weights, tmp_path):
    explanation = bl.explain(tiny, weights=weights, activations="nvfp4" if weights == "nvfp4" else None, target=name)
    text, kernels = explanation.emit("asm"), explanation.to_dict()["kernels"]
    result = assemble(text.encode(), name, tmp_path)
    assert result.spilled_bytes == 0 and result.log.count("Compiling entry") == text.count(".entry") >= len(kernels) > 3
    assert all(f"// {kernel['name']}\n.visible .entry" in text for kernel in kernels)


def counted(name, weights, activations, m):
    x, w = normal(m, 2048), bl.quantize(normal(256, 2048), weights, method="nearest")
    bl.linear(x, w, activations=activations, target=f"emulate:{name}")
    kernel, counters = device_of(find_target(f"emulate:{name}")).history[-1]
    assert kernel == "contraction"
    return counters, w


@sweep_over(
    ("name", "weights", "activations", "m"),
    [
        ("sm_80", "int4_g128", "f16", 32),
        ("sm_80", "int4_g32", "f32", 1),
        ("sm_89", "f16", "f16", 8),
        ("sm_89", "int3_g32", "int8_g32", 16),
        ("sm_90a", "mxfp4", "f16", 32),
        ("sm_90a", "q4_k", "f16", 8),
        ("sm_120a", "nvfp4", "nvfp4", 40),
        ("sm_120a", "mxfp8", "mxfp8", 16),
        ("sm_100", "nvfp4", "bf16", 8),
    ],
)
def test_weights_move_16_bytes_at_a_time_and_no_bank_conflicts(name, weights, activations, m):
    counters, w = counted(name, weights, activations, m)
    copies = counters.matching("cp.async.bulk" if name == "sm_90a" else "cp.async.cg")
    assert (
        sum(line.global_bytes for line in copies) >= 0.98 * w.nbytes
    )  # q4_k's few outer scales come through the cache.
    assert name == "sm_90a" or {line.bytes_per_thread for line in copies if line.threads} == {16}
    assert counters.wavefronts and not counters.conflicted()


def test_elementwise_work_is_coalesced():
    bl.einsum("ij,ij->ij", normal(64, 96), normal(64, 96), target="emulate:sm_80")
    assert device_of(find_target("emulate:sm_80")).history[-1][1].sectors == 3 * 64 * 96 * 4 // 32


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "faults"),
    [
        ("sm_80", r"bar\.sync 0;", "", {Fault.RACE, Fault.MISSING_WAIT}),
        ("sm_80", r"cp\.async\.wait_group \d;", "", {Fault.MISSING_WAIT}),
        ("sm_90a", r"wgmma\.wait_group\S* 0;", "", {Fault.MISSING_WAIT}),
        ("sm_90a", r"wgmma\.wait_group\S* 2;", "", {Fault.MISSING_WAIT}),
        ("sm_90a", r"(wgmma\.wait_group\S*) 2;", r"\1 3;", {Fault.RACE}),  # A stage is freed too soon.
        ("sm_90a", r"wgmma\.fence\S*;", "", {Fault.MISSING_FENCE}),
        ("sm_90a", r"\{ \.reg \.pred ready;.*\}", "", {Fault.MISSING_WAIT, Fault.UNINITIALISED, Fault.UNDEFINED}),
    ],
)
def test_our_own_kernels_are_caught_without_their_synchronisation(name, pattern, replacement, faults, monkeypatch):
    def damaged(kernel, gpu):
        binary = ptx_of(kernel, gpu)
        return replace(binary, code=re.sub(pattern.encode(), replacement.encode(), binary.code))

    device = device_of(find_target(f"emulate:{name}"))
    assert isinstance(device, EmulatedDevice)
    monkeypatch.setattr(devices, "ptx_of", damaged)
    monkeypatch.setattr(device, "_functions", {})

    def choose(problem, gpu):  # One block goes round the ring of stages.
        tiling = replace(solve(problem, gpu)[0], stages=2)
        return tiling, next(partitions(problem, tiling, gpu))

    x, w = normal(9, 1024).astype(np.float16), bl.quantize(normal(len(pattern + replacement), 1024), "f16")
    with scheduled(choose), pytest.raises(EmulationError) as caught:
        bl.linear(x, w, target=f"emulate:{name}")
    assert caught.value.kind in faults
