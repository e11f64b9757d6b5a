"""Exports, linked into C programs and run."""

import functools
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe import lang
from bitlathe.targets.host import host
from tests.support.arrays import normal
from tests.support.c_callers import CALLER, GENERATOR, called, caller
from tests.support.commands import bitlathe
from tests.support.paths import ROOT
from tests.support.sampling import sweep_over
from tests.support.toolchains import STRICT, toolchain


def exported(function, inputs, folder, target="generic"):
    """Each result from C, beside the function's own."""
    tools, files = toolchain(target), bl.export(function, inputs, folder / "net", target=target)
    expected, raw = function(*inputs), called(files, inputs, tools)
    pairs = []
    for own in map(np.asarray, expected if isinstance(expected, tuple) else (expected,)):
        dtype = np.float32 if own.dtype == np.float64 else own.dtype
        pairs.append((np.ndarray(own.shape, dtype, raw).astype(np.float32), own.astype(np.float32)))
        raw = raw[own.size * np.dtype(dtype).itemsize :]
    assert not raw
    return pairs


@pytest.mark.parametrize(("size", "input_size"), [(1e20, 1e-20), (1e-25, 1e30)])
def test_a_scale_after_a_product_does_not_take_its_weights_out_of_range(size, input_size, tmp_path):
    x, w, scale = normal(5, 24) * input_size, normal(24, 20, seed=1) * size, normal(20, seed=2) * size

    def scaled(x):
        return (x @ w) * scale

    ((from_c, expected),) = exported(scaled, [x], tmp_path)
    for actual in (from_c, lang.function(scaled)(x)):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def network(target):
    """A transformer block and a classifier, with a different format for each matrix."""
    shapes = {"int4_g32": (288, 96), "int8": (96, 96), "nf4": (200, 96), "int3_g32": (96, 200), "bf16": (10, 96)}
    qkv, out, up, down, head = (bl.quantize(normal(*shape) / 10, format) for format, shape in shapes.items())
    gain, bias = 1 + normal(96) / 10, normal(200)

    def normed(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain

    def net(x):
        heads = bl.linear(x, qkv, activations="int8_g32", target=target).reshape(len(x), 3, 4, 24).transpose(1, 2, 0, 3)
        scores = heads[0] @ heads[1].swapaxes(1, 2) / 24**0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = bl.einsum("hts,hsd->thd", weights / weights.sum(-1, keepdims=True), heads[2])
        x = x + bl.linear(mixed.reshape(len(x), -1), out)
        hidden = bl.linear(normed(x), up, bias)
        x = x + bl.linear(hidden / 2 * (1 + np.tanh(0.8 * (hidden + 0.045 * hidden**3))), down)
        return bl.linear(x.mean(0), head), x

    return net


@sweep_over("target", ["znver3", "neoverse-v1", "cortex-a72", "sapphirerapids"])
def test_a_c_program_gets_pythons_results_from_a_quantised_network(target, tmp_path):
    for actual, expected in exported(network(f"emulate:{target}"), [normal(37, 96, seed=1)], tmp_path, target):
        np.testing.assert_allclose(actual, expected, atol=3e-5)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """Exported for this machine, and built."""
    x, w, tools = normal(50, 300, seed=1), bl.quantize(normal(500, 300), "int4_g32"), toolchain("generic")
    files = bl.export(lambda x: bl.linear(x, w, activations="int8_g32"), x, tmp_path_factory.mktemp("layer") / "net.o")
    return files, tools, called(files, [x], tools), bl.linear(x, w, activations="int8_g32")


@pytest.mark.parametrize("threads", [0, 1, 2, 7])
def test_a_kernel_has_pythons_bits_on_any_number_of_threads(layer, threads):
    files, tools, _, expected = layer
    assert tools.run(files.header.parent, files.weights, threads).stdout == expected.tobytes()


def test_an_export_needs_only_the_c_library_and_defines_one_symbol(layer):
    listed = subprocess.run(["nm", "-g", layer[0].object], capture_output=True, text=True, check=True).stdout
    kinds = {name: kind for *_, kind, name in map(str.split, listed.splitlines())}
    assert [name[:10] for name, kind in kinds.items() if kind != "U"] == ["net_image_"]
    assert all(re.fullmatch("pthread_.*|sched_yield|mem(set|cpy)|_GLOBAL.*|net_image_.*", name) for name in kinds)


def test_it_leaks_nothing_and_stays_in_bounds(layer, tmp_path):
    files, tools, result, _ = layer
    (tmp_path / "input").write_bytes((files.header.parent / "input").read_bytes())
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{files.header.parent}")
    tools.build(tmp_path, caller(files.header), files.object, *flags)
    ran = tools.run(tmp_path, files.weights, 3)
    assert (ran.stdout, ran.stderr) == (result, b"no error")


def test_two_exports_go_into_one_cpp_program_or_library(layer, tmp_path):
    files, tools, *_ = layer
    other = bl.export(np.exp, normal(3), tmp_path / "2nd ñet-v1.2")
    assert other.weights.name == "2nd ñet-v1.2.weights"
    source = f'#include "{files.header}"\n#include "{other.header}"\n'
    source += "const void *both[] = {&%s, &%s};" % tuple(  # noqa: UP031
        re.search(r"\w+_image_\w+", header.read_text())[0] for header in (files.header, other.header)
    )
    (tmp_path / "both.cpp").write_text(source)
    command = [
        tools.compiler,
        *STRICT,
        "-shared",
        "-fPIC",
        "both.cpp",
        files.object,
        other.object,
        "-Wl,-z,defs,-z,text",
    ]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("change", "threads", "message"),
    [
        (None, 1, "cannot be read"),
        (lambda raw: raw[:-128], 1, "damaged"),
        (lambda raw: b"", 1, "damaged"),
        (lambda raw: raw[:5000] + bytes([raw[5000] ^ 1]) + raw[5001:], 1, "damaged"),
        (lambda raw: raw[:8] + b"0" * 16 + raw[24:], 1, "another export"),
        (lambda raw: raw, -1, "out of range"),
    ],
)
def test_opening_names_what_is_wrong(layer, change, threads, message, tmp_path):
    files, tools, *_ = layer
    if change:
        (tmp_path / "changed").write_bytes(change(files.weights.read_bytes()))
    result = tools.run(files.header.parent, tmp_path / "changed", threads)
    assert result.returncode > 0 and message in result.stderr.decode()


@pytest.mark.parametrize(
    ("target", "older"),
    [
        ("haswell", "Nehalem"),
        ("sapphirerapids", "Haswell"),
        ("neoverse-v1", "neoverse-n1"),
        ("cortex-a76", "cortex-a72"),
    ],
)
def test_an_older_cpu_gets_an_error_and_no_illegal_instruction(target, older, tmp_path):
    tools, files = toolchain(target, older), bl.export(np.exp, normal(99), tmp_path / "net", target=target)
    (tmp_path / "input").write_bytes(bytes(396))
    tools.build(tmp_path, caller(files.header), files.object)
    result = tools.run(tmp_path, files.weights)
    assert result.returncode == 1 and f"code for {target} needs" in result.stderr.decode()


TABLE = normal(5, 7, seed=3)
FUNCTIONS = {
    "arithmetic": lambda a, b: (2 - a * b / 3, -abs(a) + TABLE, a**2 + abs(b) ** -0.5, np.clip(a, -0.5, b), 1 / a),
    "conditions": lambda a, b: (
        np.where((a > b) & ~(a >= 1) | (a != a), a, 0.5),
        a * (b < 0),
        (a > 0).sum(1) * a[:, 0],
    ),
    "reductions": lambda a, b: (a.sum(), np.max(a, (0, 2)), a.min(1, keepdims=True), np.mean(b), np.minimum(a, b)),
    "scans": lambda a, b: (abs(a).cumsum(1), np.cumsum(abs(a), -1), np.cumsum(b * b), (a > 0).cumsum(0) * a),
    "views": lambda a, b: (a[::-1, None, 1:4, -1], a[..., ::3].T, a.reshape(7, -1)[2], b, b, a[-1, -1, 2]),
    "joins": lambda a, b: (np.concatenate([a[0], TABLE, b[None]]), np.concatenate([a[..., 3:], -a[..., :3]], axis=-1)),
    "products": lambda a, b: (a @ b, TABLE.T @ a, b @ b, np.einsum("bij,bkj->bik", a, a)),
    "tanh": lambda a, b: (np.tanh(a * np.float32(10) ** -np.arange(7, dtype=np.float32)), np.tanh(a * 100)),
    "keywords": lambda a, b: (np.clip(a, a_min=0, a_max=1), np.concatenate([a, b], axis=None), (b > 0).min() * b),
    "long": lambda a, b: (np.concatenate([b * 2, b] * 100), functools.reduce(lambda x, _: x / 2 + b, range(400), b)),
    "rounded": lambda a, b: np.where(~np.concatenate([(b * 0 + 0.1).astype("f2") == 0.1, b < 0]), 1, b[0]),
    "choice_of_numbers": lambda a, b: np.where(np.maximum(b, 0).astype("f2"), 0.1, 1e5),
    "masks": lambda a, b: (np.where((a > 0) & (TABLE < 0), a, np.where(b > 0, 1, 2)), (a > 0).mean(), (a > 0) @ b),
    "functions": lambda a, b: (np.log(abs(a)), np.floor(a * 3) % 2, abs(b) ** b, np.where(np.isnan(a), 0, a)),
    "doubles": lambda a, b: (b @ np.eye(7), bl.einsum("i,i->i", b, np.ones(7)), b + np.arange(7), b.astype("f8")),
    "halves": lambda a, b: (a.astype(np.float16) * 3 + b.astype(np.float16), a.astype(ml_dtypes.bfloat16) + b),
}


@sweep_over("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_traced_functions_follow_numpy(name, tmp_path):
    a, b = normal(3, 5, 7, seed=1), normal(7, seed=2)
    a[1, 2, 3], a[2, 0, 0] = np.nan, -np.inf
    for actual, expected in exported(FUNCTIONS[name], [a, b], tmp_path, host().name if name == "tanh" else "generic"):
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-6 * (name in ("products", "arithmetic")))


def test_weights_tensors_and_half_precision_can_be_examples(tmp_path):
    x, w = torch.from_numpy(normal(2, 3, 40)).half(), bl.quantize(normal(19, 40), "q8_0")
    files = bl.export(bl.linear, (x, w), tmp_path)
    assert files.header == tmp_path / "linear.h" and "in_x: f16[2, 3, 40]" in files.header.read_text()
    files = bl.export(bl.linear, (x, w), tmp_path / "net")
    assert called(files, [x.numpy()], toolchain("generic")) == bl.linear(x, w).numpy().tobytes()


def test_the_manuals_example_works(tmp_path, monkeypatch):
    manual, tools = (ROOT / "docs/export.md").read_text(), toolchain("generic")
    python, c = (re.search(f"```{language}\n(.*?)```", manual, re.DOTALL)[1] for language in ("python", "c"))
    monkeypatch.chdir(tmp_path)
    exec(python, {})
    tools.build(tmp_path, c, "build/net.o")
    assert tools.run(tmp_path).stdout == b"no error\n"


def in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.arcsin, "np.arcsin cannot be traced. Use"),
        (np.median, "np.median cannot be traced"),
        (torch.relu, "PyTorch's relu .* cannot be traced"),
        (lambda x: x if x.sum() > 0 else -x, "needs the values of an array"),
        (lambda x: x[[0, 1]], "indexing by an array"),
        (lambda x: x.var(ddof=1), "var with ddof cannot"),
        (lambda x: np.where(x > 0), "np.where with these arguments"),
        (lambda x: x[:0], "is empty"),
        (lambda x: (x > 0) * (x > 1), "np.multiply of conditions alone"),
        (lambda x: x + normal(5), r"the shapes \[3, 4\] and \[5\] do not broadcast"),
        (lambda x: x > 0, "Return an array of floats"),
        (lambda x: 1.0, "returned 1.0"),
        (lambda x, y: x, "cannot take 1 examples"),
        (lambda x: bl.linear(x, bl.quantize(normal(4, 5), "int8")), "takes 5 features"),
        (in_place, "Write `x = x \\+ y`"),
        ("model", "no function"),
    ],
)
def test_mistakes_are_named_and_write_nothing(function, message, tmp_path):
    with pytest.raises(bl.BitlatheError, match=message):
        bl.export(function, normal(3, 4), tmp_path / "net")
    assert not any(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced(tmp_path):
    first = bl.export(np.exp, normal(3), tmp_path / "new" / "net").header.read_text()
    files = bl.export(np.exp, normal(4), tmp_path / "new" / "net")
    assert files.header.read_text() != first and len([*files.header.parent.iterdir()]) == 3
    files.header.write_text("int mine;")
    with pytest.raises(bl.BitlatheError, match="is not from an export"):
        bl.export(np.exp, normal(3), tmp_path / "new" / "net")
    with pytest.raises(bl.BitlatheError, match="cannot write"):
        bl.export(np.exp, normal(3), files.header / "net")
    assert files.header.read_text() == "int mine;"
    files.header.unlink()
    with pytest.raises(bl.BitlatheError, match=r"net\.o exists"):
        bl.export(np.exp, normal(3), files.object)
    assert "BITLATHE_X_OK" in bl.export(np.exp, normal(3), tmp_path / "x").header.read_text()


def test_the_command_exports_an_expression(tmp_path):
    x, w, tools = normal(5, 64), normal(24, 64, seed=1), toolchain("generic")
    np.save(tmp_path / "w.npy", w)
    options = ["--sizes", "i=5,j=24,k=64", "--formats", "A=int8_g32,B=nf4", "--output", tmp_path / "net"]
    assert "Give --values B=" in bitlathe("export", "C[i,j] += A[i,k] * B[j,k]", *options).stderr
    assert bitlathe("export", "C[i,j] += A[i,k] * B[j,k]", *options, "--values", f"B={tmp_path}/w.npy").returncode == 0
    files = type("Files", (), {"header": tmp_path / "net.h", "object": "net.o", "weights": "net.weights"})
    assert called(files, [x], tools) == bl.linear(x, bl.quantize(w, "nf4"), activations="int8_g32").tobytes()


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["znver3", "neoverse-v1", "sapphirerapids"])
def test_an_exported_language_model_has_pythons_logits(target, tiny, tmp_path):
    tools, ids = toolchain(target), np.random.default_rng(0).integers(258, size=80)
    options = ["--weights", "int4_g32,down_proj=nf4", "--sizes", "context=100", "--target", target]
    assert bitlathe("export", tiny, "--output", tmp_path / "net", *options).returncode == 0
    (tmp_path / "input").write_bytes(ids.tobytes())
    tools.build(tmp_path, CALLER % GENERATOR, "net.o")
    result = tools.run(tmp_path, "net.weights", 3)
    assert result.returncode == 0, result.stderr
    expected = bl.LLM(tiny, {"*": "int4_g32", "down_proj": "nf4"}, target=f"emulate:{target}").logits(ids)[76:]
    np.testing.assert_array_equal(np.frombuffer(result.stdout, np.float32).reshape(4, -1), expected)
