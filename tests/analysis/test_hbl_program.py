"""The solver of the HBL program, against known tiles and against SciPy."""

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.optimize import minimize

from bitlathe.analysis.footprint import footprint_bits
from bitlathe.analysis.hbl import systems
from bitlathe.analysis.hbl_program import hbl_tiles, solve_hbl
from tests.support.nests import MATMUL, convolution, nest_of, nests
from tests.support.sampling import for_all


def solved(nest, bits, limits=None):
    return solve_hbl(nest, next(systems(nest)), bits, limits, gap=1e-8)


@pytest.mark.parametrize(
    ("bits", "limits", "memory", "sides"),
    [
        ((8, 8, 8), (4096, 4096, 4096), 3 * 8 * 32**2, (32, 32, 32)),
        ((32, 8, 4), (4096, 4096, 4096), 3 * 2**18, (64, 128, 512)),  # Each array takes a third.
        ((32, 8, 4), (4096, 4096, 1), 32 * 50 * 100 + 800, (50, 100, 1)),  # The operands take equal room.
        ((8, 8, 8), (6, 16, 4096), 8 * (96 + 22 * 300), (6, 16, 300)),
        ((8, 8, 8), (5, 6, 7), 10**6, (5, 6, 7)),
    ],
)
def test_known_tiles(bits, limits, memory, sides):
    solution = solved(nest_of(MATMUL, 4096, bits), memory, limits)
    assert solution.sides[0] == pytest.approx(sides, rel=1e-4)
    assert solution.iterations[0] == pytest.approx(np.prod(sides), rel=1e-6)


@for_all(nests(projective=True, longest=500), st.integers(200, 10**6), examples=30)
def test_the_tile_is_as_large_as_the_one_that_scipy_finds(nest, bits):
    logs = np.log(nest.extents)
    room = {"type": "ineq", "fun": lambda x: np.log(bits / footprint_bits(nest.accesses, np.exp(x)))}
    largest = np.exp(-minimize(lambda x: -x.sum(), 0 * logs, bounds=[(0, x) for x in logs], constraints=room).fun)
    solution = solved(nest, bits)
    assert [solution.sides.prod(), solution.iterations[0]] == pytest.approx([largest] * 2, rel=1e-3)


@for_all(nests(longest=500), st.integers(200, 10**6), examples=30)
def test_the_tile_of_any_nest_fits(nest, bits):
    (sides,) = hbl_tiles(nest, bits, nest.extents)
    assert footprint_bits(nest.accesses, sides) <= bits and all(sides >= 1) and all(sides <= np.add(nest.extents, 1e-6))


def test_a_convolutions_tile_takes_whole_filters_and_fills_the_memory():
    nest = nest_of(convolution(1), (8, 256, 56, 56, 256, 3, 3))
    (sides,) = hbl_tiles(nest, 2**18, nest.extents)
    assert all(sides[-2:] > 2.7) and 2**17 < footprint_bits(nest.accesses, sides) <= 2**18
