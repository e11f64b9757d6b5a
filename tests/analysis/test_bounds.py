"""Lower bounds: answers worked out independently, certificates, and the simulator as a check on soundness."""

import math
import random
from dataclasses import replace
from fractions import Fraction as F

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.optimize import linprog

from bitlathe.analysis.certificate import Certificate
from bitlathe.analysis.convolution import split_filters
from bitlathe.analysis.footprint import footprint, footprint_bits, touched
from bitlathe.analysis.hbl import exponent, inequalities, systems
from bitlathe.analysis.lower_bounds import Argument, certified, compulsory_bits, least_bits, lower_bound
from bitlathe.analysis.simulator.memories import through_cache, through_scratchpad
from bitlathe.analysis.simulator.replay import replay
from bitlathe.analysis.subspaces import identity, intersection, kernel, lattice, span
from bitlathe.analysis.tiling import Cut, cuts_of
from bitlathe.targets.target import Level
from tests.support.nests import MATMUL, SKEW, WORD, convolution, nest_of, nests, schedules
from tests.support.sampling import for_all

HALVES = [F(1, 2)] * 3
MTTKRP = "O[i,r] += X[i,j,k] * B[j,r] * C[k,r]"
POINTWISE = "O[b,h,w,k] += I[b,h,w,c] * F[k,c]"
N_BODY = "F[i] += P[i] * Q[j]"
MATVEC = "y[i] += A[i,j] * x[j]"
SIX_LOOPS = "A[a,c,f] += B[a,b,d] * C[b,c,e] * D[c,d,f] * E[b,f] * G[a,d,e]"


@pytest.mark.parametrize(
    ("text", "sigma", "s"),
    [
        (MATMUL, F(3, 2), HALVES),
        ("C[b,i,j] += A[b,i,k] * B[b,k,j]", F(3, 2), HALVES),
        (MATVEC, 1, [0, 1, 0]),
        (N_BODY, 2, None),
        (POINTWISE, F(3, 2), HALVES),
        ("C[a,b,c,d] += A[a,e,b,f] * B[d,f,c,e]", F(3, 2), HALVES),
        (MTTKRP, F(5, 3), [F(1, 3), F(2, 3), F(1, 3), F(1, 3)]),
        ("O[i,r] += X[i,j,k,l] * B[j,r] * C[k,r] * D[l,r]", F(7, 4), [F(1, 4), F(3, 4), *[F(1, 4)] * 3]),
        (SIX_LOOPS, F(15, 7), [F(n, 7) for n in (2, 1, 3, 2, 3, 4)]),
        ("O[x] += I[x+r] * F[r]", 2, None),
        (convolution(1), 2, None),
        (convolution(2), 2, None),
        (SKEW, 2, None),  # The coordinate subspaces alone would give 3/2.
        (f"{MATMUL} * D[i-k,j-k]", F(3, 2), HALVES),
    ],
)
def test_exponents(text, sigma, s):
    nest = nest_of(text, 64)
    found = exponent(nest)
    assert found.sigma == sigma and (s is None or list(found.s) == s)
    assert Certificate(nest, found.system.accesses, found.s, (F(0),) * len(found.system.boxes)).is_valid()
    assert sum(y * len(row.subspace) for y, row in zip(found.duals, found.system.rows, strict=True)) == sigma


@pytest.mark.parametrize(
    ("text", "sides"),
    [
        (MATMUL, dict.fromkeys("ijk", F(1, 2))),
        (MTTKRP, {"r": F(2, 3)} | dict.fromkeys("ijk", F(1, 3))),
        (SIX_LOOPS, {loop: F(n, 7) for loop, n in zip("abcdef", (2, 3, 1, 2, 3, 4), strict=True)}),
    ],
)
def test_the_duals_are_the_tiles_exponents(text, sides):
    nest = nest_of(text, 64)
    found = exponent(nest)
    assert {nest.loops[row.loops[0]]: y for row, y in zip(found.system.rows, found.duals, strict=True)} == sides


@pytest.mark.parametrize(
    ("text", "members"),
    [("O[x] += I[x+r] * F[r]", 5), (convolution(1), 15), (SKEW, 6), (f"{MATMUL} * D[i-k,j-k]", None)],
)
def test_lattices(text, members):
    nest = nest_of(text, 8)
    size = len(nest.loops)
    found = lattice(frozenset(kernel(access.subscripts, size) for access in nest.accesses), size, 100)
    assert (found and len(found)) == members


def test_a_lattice_that_does_not_close_is_never_used():
    nest = nest_of(f"{MATMUL} * D[i-k,j-k]", 64)
    assert inequalities(nest, (0, 1, 2, 3)) is None
    assert [len(system.accesses) for system in systems(nest)] == [3] * 4
    assert not Certificate(nest, (0, 1, 2, 3), (F(1),) * 4, (F(1),)).is_valid()


def test_a_loop_that_no_subscript_sees_has_no_exponent_but_has_a_bound():
    nest = nest_of("X[i] += Y[i] * Z[j]", 64)
    nest = replace(nest, accesses=nest.accesses[:2])
    assert exponent(nest) is None
    assert lower_bound(nest, 8 * WORD).bits == 128 * WORD


@for_all(st.lists(st.lists(st.tuples(*[st.integers(-3, 3)] * 4), max_size=3), min_size=2, max_size=2))
def test_subspaces_agree_with_numpy(pair):
    def rank(vectors):
        return np.linalg.matrix_rank(np.array([*vectors, (0,) * 4]))

    a, b = map(span, pair)
    assert len(a) == rank(pair[0]) == rank([*pair[0], *a]) and span(reversed(pair[0])) == a
    assert len(kernel(a, 4)) == 4 - len(a) and all(np.dot(x, y) == 0 for x in a for y in kernel(a, 4))
    both = intersection(a, b, 4)
    assert len(both) == len(a) + len(b) - rank(a + b) and rank(a + both) == len(a) and rank(b + both) == len(b)
    assert span(a + kernel(a, 4)) == identity(4)


def log_volume(nest, memory):
    """The small-extent program over our inequalities, with all the memory given to each array."""
    split = split_filters(nest)
    nest = split.nest if split else nest
    (system,) = systems(nest)
    costs = [math.log2(memory / nest.accesses[j].bits) for j in system.accesses]
    costs += [sum(math.log2(nest.extents[loop]) for loop in box) for box in system.boxes]
    ranks, dimensions = system.arrays()
    return linprog(costs, A_ub=-ranks, b_ub=-dimensions).fun


@pytest.mark.parametrize(
    ("text", "sizes", "words", "volume"),
    [
        (MATMUL, 4096, 1024, 15),
        (MATMUL, (4096, 4096, 4), 1024, 12),
        (MATVEC, 4096, 1024, 10),
        (N_BODY, (65536, 64), 1024, 16),
        (POINTWISE, {"b": 1, "h": 64, "w": 64, "c": 8, "k": 256}, 1024, 13),
        (MTTKRP, 1024, 4096, 20),
        (MTTKRP, (1024, 16, 1024, 1024), 4096, 16),
        (convolution(1), (64, 256, 64, 64, 256, 4, 4), 1024, 17),
        (convolution(2), (64, 256, 64, 64, 256, 4, 4), 1024, 16),
        (convolution(1), (64, 256, 64, 64, 256, 32, 32), 256, 16),
        ("S[q,p] += Q[q,d] * K[p,d]", (4096, 4096, 64), 2**14, 20),
    ],
)
def test_the_largest_tile_for_finite_extents(text, sizes, words, volume):
    assert log_volume(nest_of(text, sizes), words * WORD) == pytest.approx(volume)


def test_the_largest_tile_of_fused_attention():
    """A score that is never stored must be summed at once, so a row of 64 is one element and one step."""
    nest = nest_of("O[q] += Q[q] * K[p] * V[p]", 4096, [64 * WORD] * 4)
    assert log_volume(nest, 2**14 * WORD) + math.log2(64) == pytest.approx(22)


def test_the_largest_tile_for_mixed_widths():
    assert log_volume(nest_of(MATMUL, 4096, (32, 8, 4)), 2**18) == pytest.approx(22)


def test_a_convolution_moves_the_largest_of_five_terms():
    draw, leaders = random.Random(0), set()
    for _ in range(100):
        b, c, k = (1 << draw.randrange(8) for _ in range(3))
        u, memory = 1 << draw.randrange(3), 1 << draw.randrange(2, 14)
        r = u << draw.randrange(4)
        w = r // u << draw.randrange(4)
        nest = nest_of(convolution(u), (b, k, w, w, c, r, r))
        g = nest.iterations
        terms = [b * k * w * w, u * u * b * c * w * w, c * k * r * r, g / memory, g * u / r / memory**0.5, memory]
        assert g * memory / 2 ** log_volume(nest, memory * WORD) == pytest.approx(max(terms))
        leaders.add(np.argmax(terms))
    assert leaders >= {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("sizes", "words", "bound", "tolerance"),
    [
        (1024, 4224, 33_033_672, 1e-7),
        (1024, 4096, 33_546_240, 1e-7),
        (1021, 4224, 32_744_113, 1e-7),
        ((4096, 4096, 4), 1024, 1.698e7, 5e-4),
        ((4096, 1, 4096), 1024, 16_785_408, 0),
        (8, 1024, 192, 0),
    ],
)
def test_matmul_bounds(sizes, words, bound, tolerance):
    assert lower_bound(nest_of(MATMUL, sizes), words * WORD).bits / WORD == pytest.approx(bound, rel=tolerance)


def test_a_bound_takes_each_arrays_width():
    assert lower_bound(nest_of(MATMUL, 4096, (32, 8, 4)), 2**18).bits == pytest.approx(8_589_410_304, rel=1e-9)


def test_without_the_extents_a_thin_matmuls_bound_is_far_weaker():
    nest = nest_of(MATMUL, (4096, 4096, 4), (1, 1, 1))
    large = Certificate(nest, (0, 1, 2), tuple(HALVES), (F(0),) * 3)
    assert large.stretch_bound(nest.iterations, 1024, 2048) == pytest.approx(4_192_256)


@pytest.mark.parametrize(("bits", "constant"), [((1, 1, 1), 9 / 4), ((16, 16, 8), 400), ((32, 8, 8), 512)])
def test_the_convolution_constant(bits, constant):
    nest, memory = nest_of(convolution(1), (64, 256, 1024, 1024, 256, 512, 512), bits), 512 * max(bits)
    assert lower_bound(nest, memory).bits == pytest.approx(constant * nest.iterations / memory - memory, rel=1e-5)


@pytest.mark.parametrize(("stride", "taps", "overlaps"), [(1, 3, 9), (2, 4, 4), (2, 3, 4), (3, 7, 9)])
def test_the_small_filter_bound_keeps_its_ceilings(stride, taps, overlaps):
    nest, memory = nest_of(convolution(stride), (256, 4096, 256, 256, 4096, taps, taps), (32, 8, 8)), 2**17
    expected = 2 * nest.iterations * math.sqrt(32 * 8 * 8 / (overlaps * memory)) - 2 * memory
    assert expected * (1 - 1e-6) <= lower_bound(nest, memory).bits <= expected * 1.02


@pytest.mark.parametrize(
    ("processors", "words", "grid"),
    [(3, 11_040_000, (3, 1, 1)), (36, 1_600_000, (12, 3, 1)), (512, 270_000, (32, 8, 2))],
)
def test_the_bound_for_several_processors_is_attained(processors, words, grid):
    nest = nest_of(MATMUL, (9600, 2400, 600))
    bound = lower_bound(nest, 1e12, processors)
    assert bound.argument is Argument.FOOTPRINT and bound.bits / WORD == pytest.approx(words, rel=1e-5)
    assert footprint_bits(nest.accesses, np.divide(nest.extents, grid)) == words * WORD


def test_a_certificate_is_checked_without_a_solver(monkeypatch):
    nest = nest_of(SKEW, 4096)
    bound = lower_bound(nest, 128 * WORD)
    monkeypatch.delattr("scipy.optimize.linprog")
    monkeypatch.delattr("numpy.linalg.solve")
    certificate = bound.certificate
    assert certificate.is_valid()
    assert certificate.stretch_bound(nest.iterations, 128 * WORD, bound.stretch) == bound.bits
    assert not replace(certificate, s=tuple(HALVES), z=(F(0),) * len(certificate.z)).is_valid()
    assert not replace(certificate, s=tuple(s * F(999, 1000) for s in certificate.s)).is_valid()


def test_an_optimiser_that_stops_anywhere_still_gives_a_valid_certificate():
    nest = nest_of(convolution(1), 16)
    for value in (0, 0.3, np.nan):
        assert certified(nest, next(systems(nest)), np.full(10, value)).is_valid()


@for_all(nests())
def test_footprints_agree_with_counting(nest):
    trace = replay(nest, [])
    for access in nest.accesses:
        assert touched(access, nest) == len(set(trace.elements(access))) <= footprint(access, nest.extents)


def test_references_to_one_array_count_once():
    assert compulsory_bits(nest_of("C[i,j] += A[i,k] * A[j,k]", (8, 8, 100))) == (64 + 800) * WORD


@for_all(st.data(), examples=200)
def test_no_simulated_schedule_moves_less_than_the_bound(data):
    known = [MATMUL, SKEW, MTTKRP, N_BODY, "O[k,x] += I[c,2*x+r] * F[k,c,r]", "C[i,j] += A[i,k] * A[j,k]"]
    named = st.builds(nest_of, st.sampled_from(known), st.tuples(*[st.integers(4, 14)] * 4))
    nest = data.draw(st.one_of(nests(), named))
    trace = replay(nest, data.draw(schedules(nest)))
    traffic = through_scratchpad(trace)
    assert traffic.bits >= lower_bound(nest, traffic.peak_bits).bits * (1 - 1e-9)
    assert traffic.bits >= least_bits(nest, np.array([traffic.peak_bits]), 1) * (1 - 1e-9)
    cache = Level("cache", data.draw(st.sampled_from([32, 64, 128])), 1, granule=4, ways=8)
    assert through_cache(trace, cache).bits >= lower_bound(nest, 8 * cache.capacity).bits * (1 - 1e-9)


@for_all(st.tuples(*[st.integers(2, 12)] * 3), st.tuples(*[st.integers(1, 4)] * 3), st.data(), examples=40)
def test_the_busiest_of_several_processors_moves_no_less_than_its_bound(sizes, grid, data):
    nest = nest_of(MATMUL, sizes)
    shares = [-(-extent // count) for extent, count in zip(sizes, grid, strict=True)]
    traffic = through_scratchpad(replay(nest, [*cuts_of(shares, range(3), True), *data.draw(schedules(nest))]))
    assert traffic.bits >= lower_bound(nest, traffic.peak_bits, math.prod(grid)).bits * (1 - 1e-9)


def test_the_bound_is_near_enough_to_be_worth_testing():
    nest = nest_of(MATMUL, 96)
    traffic = through_scratchpad(replay(nest, [Cut((0,), 16), Cut((1,), 16), Cut((2,), 1)]))
    bound = lower_bound(nest, traffic.peak_bits)
    assert bound.argument is Argument.STRETCHES and 1 < traffic.bits / bound.bits < 1.16
