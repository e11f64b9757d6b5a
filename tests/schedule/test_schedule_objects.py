"""Procedures, schedules as values, their generators, and instructions."""

import json

import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.lang import Schedule, f32, i16, i32
from bitlathe.targets.host import host
from tests.support.arrays import guarded
from tests.support.gpus import NEWEST
from tests.support.paths import DATA

FIRST, SAVED = ((DATA / f"schedule_v{version}.json").read_text() for version in (1, 2))
needs_avx2 = pytest.mark.skipif("avx2" not in host().family.features, reason="it is spelled for AVX2")


def whole(*shape, dtype=np.float32):
    return guarded(np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype))


@lang.kernel
def matmul(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            c[i, j] = 0
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


@lang.kernel
def smooth(x):
    for i in range(1, 7):
        for j in range(7):
            x[i, j] = x[i - 1, j + 1] + x[i, j]


@lang.function
def convolve(image, filters):
    (channels, width), (count, _, taps) = image.shape, filters.shape
    shape = count, (width - taps) // 2 + 1
    return lang.compute(
        shape, lambda k, x: lang.sum((channels, taps), lambda c, r: image[c, 2 * x + r] * filters[k, c, r])
    )


def check_product(schedule, target=None, m=13, n=21, k=17):
    a, b, c = whole(m, k), whole(k, n), whole(m, n)
    p = matmul.procedure(a, b, c)
    (scheduled := p.apply(schedule(p)))(a, b, c, target=target)
    np.testing.assert_array_equal(c, a @ b)
    return scheduled


@pytest.mark.parametrize("target", [None, NEWEST])
def test_a_saved_schedule_opens_and_runs(target):
    schedule = Schedule.from_json(FIRST)
    assert check_product(lambda p: schedule, target).schedule == schedule == eval(repr(schedule))
    assert schedule.to_json() == SAVED
    assert Schedule.from_json(SAVED) == schedule


def test_the_order_of_keys_means_nothing():
    schedule = Schedule().tile({"j": 4, "i": 8}) + Schedule.from_json(SAVED)
    backwards = json.loads(schedule.to_json(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    for text in (json.dumps(backwards), json.dumps(backwards, sort_keys=True)):
        assert Schedule.from_json(text) == schedule


def test_version_1_gives_a_tiles_loops_in_the_order_of_its_text():
    text = '{"bitlathe_schedule": 1, "steps": [{"step": "tile", "sides": {"j": 4, "i": 8}}]}'
    assert Schedule.from_json(text) == Schedule().tile({"j": 4, "i": 8}) != Schedule().tile({"i": 8, "j": 4})


def test_schedules_compose_and_can_be_edited():
    tiles, order = Schedule().split("i", 4), Schedule().reorder("ii", "io")
    both = tiles + order
    assert (len(both), both[0], both[1:], [*both]) == (2, tiles, order, [tiles, order])
    assert both.edited(-2, factor=3, tail="guard") == Schedule().split("i", 3) + order
    assert check_product(lambda p: both.edited(0, factor=3)).loops == ["ii", "io", "j", "k"]
    assert tiles == Schedule().split("i", 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schedule.json", "not JSON"),
        ("[]", "no schedule"),
        ('{"bitlathe_schedule": 3, "steps": []}', "version 3. Upgrade"),
        (SAVED.replace('"fission"', '"to_json"'), "no step 'to_json'"),
        (SAVED.replace('"factor": 5', '"factor": 0'), "0 is no count"),
        (SAVED.replace('"factor"', '"by"'), "split takes loop, factor, names, tail, not"),
        (SAVED.replace('["j", 8]', '["i", 8]'), "Give each loop once"),
        (SAVED.replace('["j", 8]', "8"), "Give them by loop"),
        (SAVED.replace('["k"]', '"k"'), "no list of names"),
    ],
)
def test_a_damaged_schedule_is_refused(text, message):
    with pytest.raises(bl.BitlatheError, match=message):
        Schedule.from_json(text)


def test_a_refusal_gives_the_statement_and_the_reason():
    p, product = smooth.procedure(f32[8, 8]), matmul.procedure(f32[6, 6], f32[6, 6], f32[6, 6])
    with pytest.raises(bl.BitlatheError) as caught:
        p.reorder("j", "i")
    reason, line = str(caught.value).splitlines()
    assert reason.startswith("cannot reorder j, i: x[1 + i, j] is updated at i=")
    assert reason.endswith("which are the same element. Their order would change.")
    assert line.endswith(": x[i, j] = x[i - 1, j + 1] + x[i, j]")
    for step, message in [
        (lambda: p.parallel("i"), "Its iterations would race"),
        (lambda: p.parallel("j"), "not the outermost loop"),
        (lambda: p.split("j", 2, tail="perfect"), "2 does not always divide 7"),
        (lambda: p.split("j", 2, names=("i", "x")), "two of the name 'i'"),
        (lambda: p.vectorize("j"), "not a constant power of two"),
        (lambda: p.unroll("k"), "no loop 'k'. Use one of i, j"),
        (lambda: p.pipeline("i"), "must fill buffers"),
        (lambda: p.stage("x", at="i").pipeline("i"), "the same element"),
        (lambda: product.reorder("k", "j"), "hold the next and nothing else"),
        (lambda: product.stage("c", at="j").lift("c_tile", "i").parallel("i"), "would race"),
        (lambda: product.parallel("i").stage("c", at="j").lift("c_tile", "i"), "i would have a race"),
        (lambda: product.stage("c", at="j").fission("j"), "both parts use c_tile"),
        (lambda: product.replace("k", "fma"), "the loops write 1 elements"),
    ]:
        with pytest.raises(bl.BitlatheError, match=message):
            step()


def test_the_automatic_schedule_can_be_edited_and_run():
    fast = check_product(Schedule.automatic, m=50, n=70, k=33)
    assert all(word in str(fast) for word in ("parallel(", "reduce_add("))
    assert "fmuladd" in fast.emit("llvm")
    assert "threads(" in str(check_product(lambda p: Schedule.automatic(p, NEWEST), NEWEST))
    assert "parallel(" not in str((p := smooth.procedure(f32[8, 8])).apply(Schedule.automatic(p)))
    position = next(n for n, step in enumerate(fast.schedule) if repr(step).startswith("Schedule().split('k'"))
    edited = check_product(lambda p: Schedule.automatic(p).edited(position, factor=7), m=50, n=70, k=33)
    assert "for k < 7" in str(edited)


def test_hbl_tiles_are_those_that_explain_bounds():
    sizes = {"i": 40, "j": 50, "k": 30}
    tile = bl.explain("C[i,j] += A[i,k] * B[k,j]", sizes=sizes, memory=1024).to_dict()["tile"]
    p = check_product(lambda p: Schedule.hbl(p, 1024), m=40, n=50, k=30)
    splits = [f"split('{name}', {side}," for name, side in tile.items() if 1 < side < sizes[name]]
    assert splits
    assert all(split in repr(p.schedule) for split in splits)


def test_a_convolution_is_tiled_by_the_phases_of_its_filter():
    image, filters = whole(5, 40), whole(6, 5, 5)
    p = convolve.procedure(image, filters)
    tiled = p.apply(Schedule.convolution(p, 256))
    windows = np.lib.stride_tricks.sliding_window_view(image, 5, axis=1)[:, ::2]
    np.testing.assert_array_equal(tiled(image, filters), np.einsum("cxr,kcr->kx", windows, filters))
    assert "r_phase" in tiled.loops
    assert len(tiled.loops) > len(p.loops) + 3


def test_the_mixed_integer_program_tiles_every_level_and_deals_out_the_units():
    levels = [bl.Level("near", 256, 16), bl.Level("far", 2048, 8), bl.Level("memory", None, 4, units=2)]
    p = check_product(lambda p: Schedule.mip(p, bl.Target("two units", levels)), m=24, n=24, k=12)
    assert "parallel(2)" in str(p)
    assert len(p.loops) > 7


@lang.kernel
def integer_product(w, x, y):
    for n in range(w.shape[0]):
        for k in range(w.shape[1]):
            y[n] += i32(w[n, k]) * i32(x[k])


def tiled_product(lanes, depth, w_type, x_type):
    w, x, y = (
        np.abs(whole(2 * lanes, 3 * depth)).astype(w_type),
        whole(3 * depth, dtype=x_type),
        np.ones(2 * lanes, np.int32),
    )
    return integer_product.procedure(w, x, y).tile({"n": lanes, "k": depth}), (w, x, y), 1 + w.astype(np.int32) @ x


@pytest.mark.parametrize(
    ("target", "name", "shape", "types"),
    [("sapphirerapids", "vpdpbusd", (16, 4), ("u1", "i1")), ("neoverse-v1", "sdot", (4, 4), ("i1", "i1"))],
)
def test_loops_become_a_targets_own_instruction(target, name, shape, types):
    p, arrays, expected = tiled_product(*shape, *types)
    p = p.apply(Schedule.from_json(Schedule().replace("ni", name, target=target).to_json()))
    p(*arrays, target=f"emulate:{target}")
    np.testing.assert_array_equal(arrays[2], expected)
    assert name in p.emit(target=target)
    with pytest.raises(bl.BitlatheError, match=f"znver3 has no {name}"):
        p.emit(target="znver3")


def pairs(w: i16[8, 2], x: i16[2], y: i32[8]):
    for n in range(8):
        y[n] += i32(x[0]) * i32(w[n, 0]) + i32(x[1]) * i32(w[n, 1])


PMADDWD = """
    {result}.x = shufflevector <2 x i16> {x}, <2 x i16> poison, <16 x i32> <REPEATED>
    {result}.sums = call <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16> {w}, <16 x i16> {result}.x)
    {result} = add <8 x i32> {y}, {result}.sums
""".replace("REPEATED", ", ".join(["i32 0, i32 1"] * 8))


@needs_avx2
def test_a_users_instruction_is_saved_by_name_and_called_in_a_kernel():
    own = lang.instruction(llvm=PMADDWD)(pairs)
    p, arrays, expected = tiled_product(8, 2, "i2", "i2")
    p = p.apply(Schedule.from_json(Schedule().replace("ni", own).to_json(), [own]))
    p(*arrays)
    np.testing.assert_array_equal(arrays[2], expected)
    assert "vpmaddwd" in p.emit()

    @lang.kernel
    def called(w, x, y):
        for k in range(0, 6, 2):
            own(w[:8, k : k + 2], x[k : k + 2], y[:8])

    called(*arrays[:2], y := np.ones(16, np.int32))
    np.testing.assert_array_equal(y[:8], expected[:8])
    with pytest.raises(bl.BitlatheError, match=r"it means y\[0\] = .* but the loops make"):
        tiled_product(8, 2, "i2", "i1")[0].replace("ni", own)


@needs_avx2
@pytest.mark.parametrize(
    ("spelling", "target", "message"),
    [
        (PMADDWD.replace("= add", "= sub"), None, "does not do what it says"),
        (PMADDWD.replace("= add", "= plus"), None, "does not work on"),
        (PMADDWD, "generic", "does not work on generic"),
        (PMADDWD, NEWEST, "no spelling for"),
    ],
    ids=["untrue", "misspelled", "a missing feature", "on a GPU"],
)
def test_a_wrong_instruction_is_an_error_and_never_a_crash(spelling, target, message):
    p, arrays, expected = tiled_product(8, 2, "i2", "i2")
    p = p.replace("ni", lang.instruction(llvm=spelling)(pairs))
    with pytest.raises(bl.BitlatheError, match=message):
        p(*arrays, target=target)
    p(*arrays, target="emulate:generic")
    np.testing.assert_array_equal(arrays[2], expected)
