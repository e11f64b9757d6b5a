"""NumPy, a traced function and a kernel give one result for one program."""

import random

import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.frontends.kernels.ufuncs import UFUNCS

# Each takes two arrays that broadcast, and an axis of the first. On small whole numbers every one is exact.
STEPS = [
    lambda x, y, axis: x + y,
    lambda x, y, axis: 3 - x,
    lambda x, y, axis: np.clip(x * y, -9, 9),
    lambda x, y, axis: x + y / 4,
    lambda x, y, axis: np.minimum(abs(-x) ** 2, 5),
    lambda x, y, axis: np.floor(x * 0.5),
    lambda x, y, axis: np.maximum(x, y),
    lambda x, y, axis: np.clip(x, -1, y),
    lambda x, y, axis: np.where((x > y) ^ ~(y <= 1), x, 2),
    lambda x, y, axis: np.where(np.logical_and(x, y != 1), y, x),
    lambda x, y, axis: x * (x >= y).max(axis, keepdims=True),
    lambda x, y, axis: (x == y).sum(-1, keepdims=True) - x,
    lambda x, y, axis: x.sum(axis, keepdims=x.ndim == 1),
    lambda x, y, axis: x - np.max(x, axis, keepdims=True),
    lambda x, y, axis: x.min() + y,
    lambda x, y, axis: x.T,
    lambda x, y, axis: np.swapaxes(x, axis, -1),
    lambda x, y, axis: x.reshape(-1, x.shape[axis]),
    lambda x, y, axis: x.flatten()[1::2] if x.size > 1 else x,
    lambda x, y, axis: x[::-1, None],
    lambda x, y, axis: x[..., -1, None],
]
ENDINGS = [lambda x: x, lambda x: x > 0, lambda x: x.mean(0), lambda x: x.var(), lambda x: np.sqrt(abs(x))]


def evaluate(program, a, b):
    steps, ending = program
    arrays = [a, b]
    for step, other, axis in steps:
        arrays.append(STEPS[step](arrays[-1], arrays[other], axis))
    return ENDINGS[ending](arrays[-1])


def random_case(seed):
    draw, values = random.Random(seed), np.random.default_rng(seed)
    shapes = draw.choice([((3, 4), (2, 3, 4)), ((5,), (4, 5)), ((2, 1, 6), (2, 3, 1))])
    arrays = [
        values.integers(-3, 4, shape).astype(draw.choice(["f2", "f4", "f8", "i2", "i4", "i8"])) for shape in shapes
    ]
    steps = []
    while len(steps) < 6:
        x, step, other = arrays[-1], draw.randrange(len(STEPS)), draw.randrange(len(arrays))
        if all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], arrays[other].shape[::-1], strict=False)):
            steps.append((step, other, draw.randrange(-x.ndim, x.ndim)))
            arrays.append(STEPS[step](x, arrays[other], steps[-1][2]))
    return (tuple(steps), draw.randrange(len(ENDINGS))), *arrays[:2]


traced = lang.function(evaluate)


@lang.kernel
def kernel(program, a, b, out):
    out[...] = evaluate(program, a, b)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_has_numpys_result(seed):
    program, a, b = random_case(seed)
    expected = np.asarray(evaluate(program, a, b))
    found, stored = traced(program, a, b), np.zeros_like(expected)
    kernel(program, a, b, stored)
    for result in (found, stored):
        rtol = 4e-3 if expected.dtype == np.float16 else 2e-6
        np.testing.assert_allclose(np.asarray(result), expected, rtol=rtol, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@np.errstate(all="ignore")
def test_every_elementwise_function_is_numpys(dtype):
    a, b = np.array([[-2.5, 0, 1.5, 3, 7], [2, 1, 3, 3, 1]]).astype(dtype)
    left_out = (np.power, np.reciprocal) if dtype == "i2" else ()
    takes_them = (ufunc for ufunc in UFUNCS if dtype == "i2" or any(each[0] == "f" for each in ufunc.types))
    ufuncs = [ufunc for ufunc in takes_them if ufunc not in left_out]

    def results(a, b):
        return [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs]

    for ufunc, found, expected in zip(ufuncs, lang.function(results).interpret(a, b), results(a, b), strict=True):
        assert found.dtype.kind == expected.dtype.kind, ufunc
        np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=str(ufunc))


BYTES, FLOATS = np.array([200, 3, 0], "u1"), np.array([0.1, -2, 3], "f4")


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * np.int64(2), BYTES),
        (lambda x: x * np.float32(0.5), BYTES),
        (lambda x: (x > -1) & (x < 300), BYTES),
        (lambda x: np.where(x > 0, 2**24 + 1, 0), FLOATS),
        (lambda x: (x > 0) & np.array([True, True, False]), FLOATS),
        (lambda x: (x > 0)[:, None] @ (x > 1)[None], FLOATS),
        (lambda x: (x == 0.1) | (x * 3 > 8), FLOATS.astype("f2")),
        (lambda x: x**4 + x**-2, FLOATS.astype("f8")),
    ],
)
def test_a_traced_function_has_numpys_type(function, x):
    np.testing.assert_allclose(lang.function(function)(x), function(x), rtol=1e-15, strict=True)


def test_a_compute_keeps_the_type_of_a_numpy_scalar_beside_integers():
    doubled = lang.function(lambda x: lang.compute(3, lambda i: x[i] * np.int64(2)))
    np.testing.assert_array_equal(doubled(BYTES), BYTES * np.int64(2), strict=True)


def test_a_choice_of_pythons_integers_does_not_widen_a_float():
    found = lang.function(lambda x: np.exp(x * np.where(x > 0, -1, 1)[::1]))(FLOATS)
    np.testing.assert_allclose(found, np.exp(-abs(FLOATS)), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: (x > 0) + (x > 1), "np.add of conditions alone"),
        (lambda x: np.reciprocal(x), "takes floats"),
        (lambda x: x.reshape(2), "cannot reshape"),
        (lambda x: x[3], "outside an extent"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(function, error):
    with pytest.raises(bl.BitlatheError, match=error):
        lang.function(function)(BYTES)
