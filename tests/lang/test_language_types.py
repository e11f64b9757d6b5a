"""A function keeps f64 and integer operands in their own types, and mixes types as NumPy does."""

import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from tests.support.gpus import NEWEST

LARGE = {"f8": 1.7e9 + 1 / 3, "i8": 2**40 + 1, "i4": 2**24 + 1, "i2": 2**14 + 1, "u1": 201, "f4": 1.1}


def operand(dtype):
    return np.array([LARGE[dtype], 3, 7], dtype)


@lang.function
def elementwise(function, a, b):
    return lang.compute(a.shape, lambda i: function(a[i], b[i], i, lang))


def mixed(a, b, i, library):
    return a + b


@pytest.mark.parametrize(
    ("function", "types"),
    [
        *((mixed, types) for types in ("f8 f8", "f8 f4", "i8 i4", "i8 f4", "i4 f4", "i2 f4", "u1 u1")),
        (lambda a, b, i, library: a / b, "i8 u1"),
        (lambda a, b, i, library: a * 0.1 - b, "i4 i4"),
        (lambda a, b, i, library: library.sqrt(a), "i8 i8"),
        (lambda a, b, i, library: library.sqrt(a), "i2 i2"),
        (lambda a, b, i, library: a * (i / 3) + library.where(b > 3, 0.1, 0.2) * library.sqrt(2), "f8 f8"),
    ],
)
def test_an_element_has_numpys_type_and_value(function, types):
    a, b = map(operand, types.split())
    np.testing.assert_array_equal(elementwise(function, a, b), function(a, b, np.arange(3), np), strict=True)


def test_an_index_does_not_widen_a_float():
    x = operand("f4")
    assert elementwise(lambda a, b, i, _: lang.exp(a * i + i / 3), x, x).dtype == np.float32


@pytest.mark.parametrize("target", [None, NEWEST])
@pytest.mark.parametrize("dtype", ["f8", "i8", "i4", "u1"])
def test_a_sum_is_as_wide_as_numpys(dtype, target):
    total = lang.function(lambda x: lang.compute(1, lambda _: lang.sum(len(x), lambda i: x[i])))
    x = np.full(256, np.floor(LARGE[dtype]), dtype)
    np.testing.assert_array_equal(total(x, target=target), x.sum(keepdims=True), strict=True)


@pytest.mark.parametrize("function", [lambda a, b, i, _: lang.exp(a), lambda a, b, i, _: a**b])
@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_what_exists_only_in_f32_is_refused(function, dtype):
    with pytest.raises(bl.BitlatheError, match="not implemented for f64"):
        elementwise(function, operand(dtype), operand(dtype))


OPERATORS = {
    "sum and product": lambda a, b: a + b * 2 - 1,
    "quotient": lambda a, b: a / b + 0.1,
    "powers": lambda a, b: -(b**2) + abs(a) ** 0.5,
    "choices": lambda a, b: np.where(a - 1 < a, np.maximum(a, b), np.concatenate([b[:1], a[1:]])),
    "captured array": lambda a, b: a + np.full(3, 0.1),
    "sum": lambda a, b: a.sum(keepdims=True),
    "count": lambda a, b: (a > b).sum(keepdims=True),
    "mean": lambda a, b: a.mean(keepdims=True),
    "extremes": lambda a, b: a.max(keepdims=True) - b.min(keepdims=True),
    "conversion": lambda a, b: a.astype(np.float64).astype(np.int64),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("types", ["f8 f4", "i8 i4", "i4 f4", "u1 i2"])
def test_numpys_operators_keep_their_types(name, types):
    a, b = map(operand, types.split())
    found, expected = lang.function(OPERATORS[name])(a, b), OPERATORS[name](a, b)
    assert found.dtype == expected.dtype
    np.testing.assert_array_almost_equal_nulp(found.astype(float), expected.astype(float), 2)


def test_a_product_with_a_weight_is_f32_and_exp_refuses_f64():
    weight = bl.quantize(np.eye(3) / 2, "f32")
    found = lang.function(lambda x: bl.linear(x, weight))(operand("u1"))
    np.testing.assert_array_equal(found, operand("u1") / np.float32(2), strict=True)
    with pytest.raises(bl.BitlatheError, match="not implemented for f64"):
        lang.function(lambda x: np.exp(x))(operand("f8"))


def test_integers_compare_exactly_where_no_type_holds_both():
    def comparisons(a, b):
        pairs = (a, b), (b, a), (a, -1), (-1, a), (b, 2**63), (2**63, b), (b, -(2**63) - 1)
        return [compare(x, y) for x, y in pairs for compare in (np.less, np.greater_equal, np.equal, np.not_equal)]

    a, b = np.array([2**63 + 1, 5, 2**62 + 1, 7, 2**64 - 1], "u8"), np.array([2**63 - 1, -1, 2**62, 7, -1])
    np.testing.assert_array_equal(lang.function(comparisons)(a, b), comparisons(a, b), strict=True)


def test_pythons_float_keeps_an_f64_in_a_kernel():
    @lang.kernel
    def offset(x):
        x[0] = float(x[0]) - 1.7e9

    offset(x := np.array([1.7e9 + 1]))
    assert x[0] == 1
