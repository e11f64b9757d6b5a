"""The templates on every family of CPU, emulated and as real code, and the choice of one for the host."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.view import views_of
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.quantisers.encoder import encode
from bitlathe.targets import arm, features, host, x86
from bitlathe.targets.host import describe_target, find_target
from tests.support import paged_attention
from tests.support.arrays import normal
from tests.support.contractions import contraction_case
from tests.support.cpus import EVERY_FAMILY
from tests.support.kernels import run_interpreted, run_native
from tests.support.packed_products import check_product
from tests.support.sampling import for_all, sweep_over
from tests.support.strategies import OWN_3_BITS, formats, random_codes
from tests.support.toolchains import run_real

PAIRS = [
    ("f32", "f32"),
    ("bf16", "bf16"),
    ("int8", "int8"),
    ("int4_g32", "int8_g32"),
    ("nf4", "f32"),
    ("mxfp4", "int8_g32"),
    (OWN_3_BITS, "int8_g32"),
]
TALL = ["sapphirerapids", "neoverse-v1"]


@sweep_over(("weights", "activations"), PAIRS, ids=lambda format: str(format)[:8])
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_emulated_products_match_numpy(name, weights, activations):
    encoded = encode(normal(83, 250), weight_format(weights))
    check_product(encoded, activation_format(activations), find_target(f"emulate:{name}"), rows=(1, 3, 15, 49))


@sweep_over("shape", [(6, 2, 64, 64, F16), (2, 2, 6, 32, F32), (7, 1, 80, 64, BF16)], ids=str)
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_emulated_attention_matches_pytorch(name, shape):
    paged_attention.attend(f"emulate:{name}", [(1, 1), (70, 70), (9, 0), (65, 1), (200, 37)], *shape)


@for_all(
    formats(),
    st.sampled_from(["f32", "bf16", "int8", "int8_g32", "mxfp4"]),
    st.sampled_from(TALL),
    st.data(),
    examples=10,
)
def test_any_format_runs_on_the_tall_targets(format, activations, name, data):
    shape = data.draw(st.integers(1, 70)), data.draw(st.sampled_from([7, 64, 100, 531]))
    encoded = random_codes(format, shape, np.random.default_rng(0))
    check_product(encoded, activation_format(activations), find_target(f"emulate:{name}"))


@pytest.mark.parametrize(("weights", "activations"), [("bf16", "bf16"), ("uint4_g128", "int8_g128"), PAIRS[3]])
@pytest.mark.parametrize("name", TALL)
def test_a_rows_bits_do_not_depend_on_the_instruction_that_its_batch_takes(name, weights, activations):
    x, w = normal(70, 1500, seed=1), bl.quantize(normal(100, 1500), weights)
    whole = bl.linear(x, w, activations=activations, target=f"emulate:{name}")
    for rows in (slice(7, 8), slice(60, 63), slice(9, 24)):
        part = bl.linear(x[rows], w, activations=activations, target=f"emulate:{name}")
        np.testing.assert_array_equal(part, whole[rows])


def tall_kernel(case, cpu, draw):
    """Under any schedule that the tall instruction can have."""
    views = views_of(case.contraction.contraction, cpu)
    product, height = views[-1].product({}), views[-1].instruction.height
    rows = height * draw(st.integers(1, 2))
    schedule = Schedule(
        rows=rows,
        vectors=draw(st.integers(1, 2)),
        staged=draw(st.booleans()),
        holds_totals=not product.segment or (not product.instruction.tiles and draw(st.booleans())),
        task_rows=rows * draw(st.integers(1, 2)),
        panels=draw(st.integers(1, 2)),
        depth=math.lcm(64, product.unit) * draw(st.integers(1, 3)),
        stages_rows=True,
        view=len(views) - 1,
    )
    return case.contraction.instantiate((schedule,), cpu)


TALL_CASES = [(name, *pair) for name in TALL for pair in (*PAIRS[2:4], ("q4_k", "int8_g32"))] + [(TALL[0], *PAIRS[1])]


@for_all(st.sampled_from(TALL_CASES), st.integers(1, 50), st.data(), examples=14)
def test_no_schedule_of_a_tall_instruction_changes_a_bit(subject, m, data):
    cpu = find_target(f"emulate:{subject[0]}")
    case = contraction_case(m, 70, 300, *subject[1:], cpu)
    encoded = run_native(case.encode.build(cpu), case.arrays, cpu)
    solved = run_native(case.contraction.build(cpu), encoded, cpu)[case.y]
    np.testing.assert_allclose(solved, case.expected, atol=1e-3)
    np.testing.assert_array_equal(run_native(tall_kernel(case, cpu, data.draw), encoded, cpu)[case.y], solved)


@for_all(st.sampled_from(TALL), st.data(), examples=6)
def test_a_band_that_lacks_rows_reads_nothing_out_of_bounds(name, data):
    cpu = describe_target(name)
    case = contraction_case(5, 19, 43, "uint4_g32", "int8_g32", cpu)
    encoded = run_interpreted(case.encode.build(cpu), case.arrays)
    result = run_interpreted(tall_kernel(case, cpu, data.draw), encoded)[case.y]
    np.testing.assert_allclose(result, case.expected, atol=1e-4)


@sweep_over(("weights", "activations"), PAIRS[1:5])
@pytest.mark.parametrize("name", ["alderlake", "znver4", "sapphirerapids", "cortex-a72", "neoverse-n1", "neoverse-v1"])
def test_real_code_agrees_with_numpy(name, weights, activations, tmp_path):
    cpu = describe_target(name)
    case = contraction_case(37, 83, 250, weights, activations, cpu)
    encoded = run_real(case.encode.build(cpu), case.arrays, name, tmp_path)
    result = run_real(case.contraction.build(cpu), encoded, name, tmp_path)[case.y]
    np.testing.assert_allclose(result, case.expected, atol=1e-4)


def test_bf16_arrays_take_the_bf16_instruction_unasked():
    x, w = normal(5, 64).astype(ml_dtypes.bfloat16), bl.quantize(normal(19, 64), "bf16")
    expected = x.astype(np.float32) @ w.dequantize().T
    np.testing.assert_allclose(bl.linear(x, w, target="emulate:znver4").astype(np.float32), expected, rtol=2**-8)
    tiny = np.full((1, 64), 2.0**-130, ml_dtypes.bfloat16)  # Only that instruction flushes it.
    assert bl.linear(tiny, w, target="emulate:znver3").any() and not bl.linear(tiny, w, target="emulate:znver4").any()


@pytest.fixture
def pretend(monkeypatch):
    """Describe another machine, and get the target that Bitlathe makes of it."""
    caches = (host.host, host._own_families, features.host_features, features.host_triple)
    real = host.host()

    def describe(triple, reported=(), libc=None, name="generic"):
        monkeypatch.setattr(features.llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(features.llvm, "get_host_cpu_name", lambda: name)
        monkeypatch.setattr(features.llvm, "get_host_cpu_features", lambda: dict.fromkeys(reported, True))
        monkeypatch.setattr(features, "_libc", lambda: type("Libc", (), libc or {}))
        for cached in caches:
            cached.cache_clear()
        return host.host()

    yield describe
    monkeypatch.undo()
    for cached in caches:
        cached.cache_clear()
    assert host.host() == real


@pytest.mark.parametrize("family", x86.FAMILIES, ids=lambda family: family.name)
def test_an_unknown_cpu_gets_the_best_family_that_it_has(family, pretend):
    assert pretend("x86_64-linux", [*family.features, "sse3"], {"syscall": lambda *_: 0}).family is family
    for lost in family.features:
        chosen = pretend("x86_64-linux", set(family.features) - {lost}, {"syscall": lambda *_: 0}).family
        assert lost not in chosen.features and lost in features.X86_BITS


def test_amx_is_left_alone_if_the_system_refuses_it(pretend):
    assert (
        pretend("x86_64-linux", x86.AMX.features, {"syscall": lambda *_: -1}, "sapphirerapids").family
        is x86.AVX512_BF16
    )
    with pytest.raises(bl.BitlatheError, match=r"needs amx-tile, .* does not allow.* emulate:sapphirerapids"):
        find_target("sapphirerapids")


@pytest.mark.parametrize(
    ("words", "family"), [({}, arm.NEON), ({16: 1 << 20}, arm.DOTPROD), ({16: 1 << 20, 26: 1 << 13}, arm.I8MM)]
)
def test_arms_features_come_from_the_system(words, family, pretend):
    assert pretend("aarch64-linux", libc={"getauxval": lambda word: words.get(word.value, 0)}).family is family
    with pytest.raises(bl.BitlatheError, match="needs an x86_64 processor"):
        find_target("x86-64")


def test_another_architecture_gets_portable_vectors(pretend):
    assert pretend("riscv64-linux").family.name == "portable"


@pytest.mark.parametrize("name", ["emulate:", "emulate:z80", "emulate:gemmini", "emulate:emulate:znver3"])
def test_only_a_cpu_is_emulated(name):
    with pytest.raises(bl.BitlatheError, match="unknown target"):
        find_target(name)
