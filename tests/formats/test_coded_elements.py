"""Digits, several tables, codebooks, trellises, functions and rotations: their meanings, quantisers and errors."""

import itertools
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import torch

import bitlathe as bl
from bitlathe.errors import FormatError
from bitlathe.formats.built_in import ELEMENTS
from bitlathe.formats.codebooks import STREAM_ORDER
from bitlathe.formats.codec import decode, stored_values
from bitlathe.formats.declaration import from_json, to_json
from bitlathe.formats.format import F32
from bitlathe.formats.names import weight_format
from bitlathe.quantisers.columns import rounded_columns
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.spread import on_normal_values
from tests.support.arrays import normal
from tests.support.sampling import for_all
from tests.support.strategies import CODED, coded_formats, scrambled


def values_of(element, codes):
    return bl.from_codes(np.array([codes]), bl.Format(element), scale=np.ones(1)).dequantize()[0]


def rounded(element, values):
    return element.levels(
        rounded_columns(values, bl.Format(element), {"scale": np.ones((len(values), 1))}, None).result()
    )


def test_a_trellis_looks_through_a_window_on_one_integer():
    codes = np.random.default_rng(0).integers(8, size=32)
    stream = sum(int(codes[column]) << 3 * place for place, column in enumerate(STREAM_ORDER))
    assert [*STREAM_ORDER[6:10]] == [24, 28, 1, 5]
    windows = values_of(bl.Trellis(np.arange(128), 3), codes)
    assert windows[STREAM_ORDER].tolist() == [stream >> 3 * place & 127 for place in range(32)]


def test_a_codebooks_signs_follow_its_numbers():
    vectors = [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert values_of(bl.Codebook(vectors), [1, 0]).tolist() == [5, 6, 7, 8, 1, 2, 3, 4]
    assert values_of(bl.Codebook(vectors, signs="each"), [0b1001_1]).tolist() == [-5, 6, 7, -8]
    assert values_of(bl.Codebook(vectors, signs="even"), [0b0000010_0_1]).tolist() == [5, -6, 7, 8, 1, 2, 3, -4]


def test_a_function_computes_as_numpys_uint32_does():
    def decode(code):
        return [(7 - code) % 100, ~code >> 20, -code * 3, (code << 29 ^ 5) // 1001 | 1 << code % 4]

    codes = np.arange(32, dtype=np.uint32)
    expected = np.stack(decode(codes), axis=1).view(np.int32).ravel()
    np.testing.assert_array_equal(values_of(bl.Function(decode, 5), codes), expected)


def test_a_rotation_is_hadamards_with_signs_in_blocks_that_divide_a_row():
    w = normal(5, 576)
    encoded = encode(w, weight_format("int8_h128"))
    signs = [(-1) ** (i & i >> 1).bit_count() for i in range(64)]
    expected = (w.reshape(-1, 64) * signs) @ scipy.linalg.hadamard(64) / 8
    np.testing.assert_allclose(stored_values(encoded), expected.reshape(w.shape), atol=0.02)
    np.testing.assert_allclose(decode(encoded), w, atol=0.05)


def test_a_rotation_spreads_outliers_and_constant_rows():
    w = normal(32, 960) + 3
    w[:, ::100] *= 20
    plain, rotated = (np.linalg.norm(bl.quantize(w, name).dequantize() - w) for name in ("int4", "int4_h128"))
    assert rotated < 0.6 * plain


def test_viterbi_finds_the_best_of_all_streams():
    element, values = bl.Trellis(normal(8), 1), normal(16, 12, seed=1)
    codes = np.zeros((32, 32), np.uint8)  # A short row's padding is free too, but only its neighbours matter.
    order = [column for column in STREAM_ORDER if column < 12]
    ours = ((rounded(element, values)[:, :12] - values) ** 2).sum(axis=1)
    best = 0
    for part in (order[at : at + 3] for at in range(0, 12, 3)):  # Padding parts the stream into four.
        free = [*part, part[-1] + 4, part[-1] + 8]
        codes[:, free] = [*itertools.product((0, 1), repeat=5)]
        best += ((element.levels(codes)[:, part] - values[:, None, part]) ** 2).sum(axis=2).min(axis=1)
    np.testing.assert_allclose(ours, best, rtol=1e-5)


@pytest.mark.parametrize("name", ["eights", "signed pairs", "function of 4", "short function"])
def test_a_search_finds_the_nearest_of_all_codes(name):
    element = CODED[name]
    every = element.levels(np.arange(1 << element.bits)[:, None])
    values = normal(20, element.size) * every.std()
    least = ((values[:, None] - every) ** 2).sum(axis=2).min(axis=1)
    np.testing.assert_allclose(((rounded(element, values) - values) ** 2).sum(axis=1), least, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "best_table"), [("trellis2w4", 0.1175), ("trellis3w4", 0.0345), ("trellis4w5", 0.0095)]
)
def test_a_trellis_beats_lloyd_and_maxs_table(name, best_table):
    w = normal(64, 2048)
    error = np.mean((bl.quantize(w, name).dequantize() - w) ** 2)
    assert error < 0.85 * best_table and error == pytest.approx(on_normal_values(ELEMENTS[name]).error, rel=0.06)


def test_each_group_takes_the_table_that_suits_it():
    tables, random = np.array([[-8, -1, 1, 8], [-8, -6, 6, 8]]), np.random.default_rng(0)
    w = tables[random.integers(2, size=(9, 5, 1)), np.arange(16) % 4].reshape(9, 80) / 4
    np.testing.assert_array_equal(bl.quantize(w, bl.Format(bl.Tables(tables), 16)).dequantize(), w)


@for_all(coded_formats(), examples=8)
def test_any_of_them_is_nearer_than_zero_and_keeps_zeros_finite(format):
    w = normal(18, 104)
    w[3] = 0
    assert np.linalg.norm(bl.quantize(w, format).dequantize() - w) < 0.9 * np.linalg.norm(w)
    assert [bl.quantize(np.zeros(shape), format).shape for shape in ((0, 8), (3, 0))] == [(0, 8), (3, 0)]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64, np.int16])
def test_a_search_takes_weights_of_any_type(dtype):
    w = (normal(4, 64) * 300).astype(dtype)
    for format in ("trellis3w4", "trellis3w4_h64", bl.Format(CODED["two tables"], 32, minimum=F32)):
        np.testing.assert_array_equal(*(bl.quantize(x, format).dequantize() for x in (w, w.astype(np.float32))))


@for_all(coded_formats(), examples=60)
def test_a_declaration_is_data(format):
    for copy in (from_json(json.loads(json.dumps(to_json(format)))), pickle.loads(pickle.dumps(format))):
        assert (copy, hash(copy), str(copy)) == (format, hash(format), str(format))


def test_ternary_takes_at_most_1_7_bits():
    assert (
        weight_format("tq1_0").bits_per_element((4096, 4096)) < weight_format("tq1_0").bits_per_element((1, 256)) < 1.7
    )


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: bl.Radix([0, 1, 2, 3]), "base 4 save nothing"),
        (lambda: bl.Tables([[0, 1], [0, 1, 2]]), "all of one length"),
        (lambda: bl.Tables([[0, 1]]), "at least two"),
        (lambda: bl.Codebook([[1, 2, 3], [4, 5, 6]]), "of 2, 4 or 8"),
        (lambda: bl.Codebook([[1, np.nan], [4, 5]]), "finite"),
        (lambda: bl.Codebook([[1, 2], [4, 5]], signs=True), "Use 'each' or 'even'"),
        (lambda: bl.Codebook(normal(256, 2), signs="even"), "39 bits"),
        (lambda: bl.Trellis([1, 2, 3], 1), "Give 4, 8"),
        (lambda: bl.Trellis(range(8), 3), "wider window"),
        (lambda: bl.Trellis(CODED["function of 4"], 3), "Return one"),
        (lambda: bl.Function(lambda code: code / 2, 4), "Use only"),
        (lambda: bl.Function(lambda code: code * 0.5, 4), "A scale makes the result real"),
        (lambda: bl.Function(lambda code: code if code > 3 else 0, 4), "cannot compare, branch"),
        (lambda: bl.Function(lambda code: [3, 5][code], 1), "index by its code"),
        (lambda: bl.Function(lambda code: code << 24, 4), "within 2\\*\\*24"),
        (lambda: bl.Function(lambda code: code // 0, 4), "Divide by other"),
        (lambda: bl.Function(lambda code: 7, 4), "Make them differ"),
        (lambda: bl.Function(scrambled, 17), "1 to 16"),
        (lambda: bl.Format(bl.Int(4), rotation=96), "power of two"),
        (lambda: bl.Format(bl.Float(5, 10), rotation=64), "no group, scale or rotation"),
        (lambda: bl.Format(bl.Int(4), scale=bl.Format(CODED["eights"])), "a scale cannot be in"),
        (lambda: bl.linear(normal(1, 8), bl.quantize(normal(8, 8), "int4"), activations="int8_h8"), "Leave it out"),
        (lambda: from_json({"element": {"function": "__import__('os')", "results": [], "bits": 4}}), "Give steps"),
        (lambda: from_json({"element": {"function": [["$0", "+", 1]], "results": ["$0"], "bits": 4}}), "earlier step"),
        (lambda: from_json({"element": {"lattice": 8}}), "Use one of these sets"),
    ],
)
def test_a_bad_declaration_says_what_to_do(declare, message):
    with pytest.raises(FormatError, match=message):
        declare()


def test_a_damaged_codebook_is_noticed():
    declaration = to_json(bl.Format(CODED["eights"]))
    declaration["element"]["codebook"][17][3] += 1
    with pytest.raises(FormatError, match="codebook does not match its digest, so it is damaged"):
        from_json(declaration)


def test_your_own_codes_and_scales_are_kept_exactly():
    random = np.random.default_rng(0)
    codes, scale = random.integers(-8, 8, (5, 40)), normal(5, 2).astype(np.float16)
    ours = bl.from_codes(torch.from_numpy(codes), "int4_g32", scale=scale).dequantize()
    assert torch.equal(ours, torch.from_numpy(codes.astype("f4") * scale.astype("f4").repeat(32, 1)[:, :40]))

    fours, eights = (
        random.standard_normal(shape).astype(t)
        for shape, t in [((5, 32), ml_dtypes.float4_e2m1fn), ((5, 2), ml_dtypes.float8_e4m3fn)]
    )
    nested = {"codes": eights.view(np.uint8), "scale": np.float32([0.3])}
    expected = fours.astype("f4") * (eights.astype("f4") * np.float32(0.3)).repeat(16, 1)
    np.testing.assert_array_equal(bl.from_codes(fours.astype("f4"), "nvfp4", scale=nested).dequantize(), expected)
    assert bl.from_codes([[1, 0]], bl.Format(CODED["eights"]), scale=[1], columns=13).shape == (1, 13)


@pytest.mark.parametrize(
    ("codes", "format", "parts", "message"),
    [
        ([[8]], "int4", {"scale": [1]}, "has 8, which int4 cannot hold exactly"),
        ([[2.0]], "trits", {"scale": [1]}, "has 2.0, which trits cannot"),
        ([[3]], "ternary", {"scale": [1]}, "has 3, which ternary cannot"),
        ([[1]], "int4", {"scale": [0.1]}, "the scale of the weight has 0.1, which f16 cannot"),
        ([[1]], "int4", {"scale": [np.inf]}, "infinite"),
        ([[1]], "int4", {"scale": [1, 2]}, r"needs \(1, 1\)"),
        ([[1]], "uint4", {"scale": [1]}, "consists of codes, scale, zero"),
        ([[1.0]], bl.Format(CODED["eights"], scale=F32), {"scale": [1]}, "are integers"),
        ([1], "int4", {"scale": [1]}, "must be a matrix"),
    ],
)
def test_codes_that_would_change_are_refused(codes, format, parts, message):
    with pytest.raises(bl.BitlatheError, match=message):
        bl.from_codes(codes, format, **parts)
