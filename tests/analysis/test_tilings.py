"""Tilings for scratchpads and hierarchies of them, against brute force, the bounds and the simulator."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.analysis.accelerator import boxes as search
from bitlathe.analysis.accelerator.hierarchy import AcceleratorSchedule, plan
from bitlathe.analysis.accelerator.mip import Stage, solve_mip
from bitlathe.analysis.accelerator.scratchpad import fits, orders, traffic_bits
from bitlathe.analysis.accelerator.skew import skew
from bitlathe.analysis.convolution import split_filters
from bitlathe.analysis.footprint import footprint, footprint_bits
from bitlathe.analysis.lower_bounds import lower_bound
from bitlathe.analysis.simulator.memories import LruCache, through_scratchpad
from bitlathe.analysis.simulator.replay import replay
from bitlathe.analysis.tiling import cuts_of
from bitlathe.targets.accelerators import GEMMINI
from bitlathe.targets.target import Level, Target
from tests.support.nests import MATMUL, SKEW, WORD, boxes, convolution, nest_of, nests, scratchpad
from tests.support.sampling import for_all, sweep_over


def exhaustive(nest, bits, every_order=True):
    """Every number of tiles along every loop."""
    choices = [sorted({-(-extent // count) for count in range(1, extent + 1)}) for extent in nest.extents]
    sides = [axis.ravel() for axis in np.meshgrid(*(np.array(some, float) for some in choices))]
    legal = footprint_bits(nest.accesses, sides) <= bits
    sides = [axis[legal] for axis in sides]
    tried = itertools.permutations(range(len(sides))) if every_order else orders(nest)
    return min(np.min(traffic_bits(nest, sides, order)) for order in tried)


def simulated(nest, chosen, level=1):
    return through_scratchpad(replay(nest, chosen.cuts(level), chosen.loops))


@for_all(nests(projective=True), st.data())
def test_the_model_is_exact_for_projective_nests(nest, data):
    sides, order = data.draw(boxes(nest))
    traffic = through_scratchpad(replay(nest, cuts_of(sides, order)))
    assert (traffic.bits, traffic.peak_bits) == (traffic_bits(nest, sides, order), footprint_bits(nest.accesses, sides))


@for_all(nests(), st.data())
def test_the_model_is_never_hopeful_for_any_nest(nest, data):
    sides, order = data.draw(boxes(nest))
    traffic = through_scratchpad(replay(nest, cuts_of(sides, order)))
    assert traffic.bits <= traffic_bits(nest, sides, order) and traffic.peak_bits <= footprint_bits(
        nest.accesses, sides
    )


@pytest.mark.parametrize(
    ("sizes", "bits", "nbytes", "best", "tile"),
    [
        (1024, None, 4224, 34_603_008 * WORD, (64, 64, 1)),
        (1024, None, 4096, 35_651_584 * WORD, (57, 69, 1)),
        (1021, None, 4224, 34_400_553 * WORD, (64, 64, 1)),
        ((4096, 4096, 4), None, 1024, 17_137_664 * WORD, (1, 196, 4)),
        ((4096, 1, 4096), None, 1024, 16_818_176 * WORD, (456, 1, 1)),
        (4096, (32, 8, 4), 2**15, 9_261_023_232, (57, 142, 1)),
        (8, None, 1024, 192 * WORD, (8, 8, 8)),
    ],
)
def test_matmuls_reach_the_known_optimum_and_come_near_the_bound(sizes, bits, nbytes, best, tile):
    nest = nest_of(MATMUL, sizes, bits)
    assert min(traffic_bits(nest, tile, order) for order in orders(nest)) == best
    chosen = plan(nest, scratchpad(nbytes))
    assert chosen.traffic(1) == best <= 1.15 * lower_bound(nest, 8 * nbytes).bits
    assert footprint_bits(nest.accesses, chosen.tile(0)) <= 8 * nbytes


@pytest.mark.parametrize(
    ("size", "tile", "words"),
    [(1024, (37, 37, 37), 59_768_832), (1024, (32, 64, 1), 51_380_224), (1021, (1, 1021, 1), 1_066_417_143)],
)
def test_cubes_and_divisors_move_more(size, tile, words):
    nest = nest_of(MATMUL, size)
    assert min(traffic_bits(nest, tile, order) for order in orders(nest)) == words * WORD


@for_all(nests(longest=40), st.integers(32, 2000), examples=60)
def test_a_few_orders_stand_for_all(nest, nbytes):
    assert exhaustive(nest, 8 * nbytes, every_order=False) == exhaustive(nest, 8 * nbytes)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("text", "longest"),
    [
        (MATMUL, 3000),
        ("C[b,i,j] += A[b,i,k] * B[b,k,j]", 300),
        ("O[i,r] += X[i,j,k] * B[j,r] * C[k,r]", 300),
        ("C[a,b,c,d] += A[a,e,b,f] * B[d,f,c,e]", 36),
        ("O[k,x,y] += I[c,x+r,y+s] * F[k,c,r,s]", 36),
    ],
)
def test_the_search_comes_within_two_per_cent_of_the_exhaustive_best(text, longest):
    draw = random.Random(0)
    for _ in range(4):
        sizes = tuple(draw.randint(longest // 2, longest) for _ in range(6))
        nest = nest_of(text, sizes)
        nest = replace(nest, accesses=tuple(replace(a, bits=draw.choice([4, 8, 16, 32])) for a in nest.accesses))
        level = Level("scratchpad", draw.randint(500, 30000), 1)
        found = search.best_box(nest, level, [1] * len(nest.loops))
        assert fits(nest, found.sides, level) and found.traffic <= 1.02 * exhaustive(nest, 8 * level.capacity, False)


def test_a_skewed_tile_has_the_known_footprints():
    skewed = skew(nest_of(SKEW, 256))
    columns = [tuple(map(abs, column)) for column in zip(*skewed.matrix, strict=True)]
    assert sorted(columns[:2]) == [(0, 1, 1), (1, 0, 0)]
    assert [footprint(access, (32, 32, 1)) for access in skewed.nest.accesses] == [63, 32, 32]


def test_skewed_tiles_beat_every_box():
    nest = nest_of(SKEW, 96)
    chosen = plan(nest, scratchpad(127))
    traffic = simulated(nest, chosen)
    assert traffic.peak_bits <= 127 * WORD and traffic.bits <= chosen.traffic(1)
    assert lower_bound(nest, 127 * WORD).bits <= traffic.bits < exhaustive(nest, 127 * WORD) / 3


@for_all(nests(), examples=60)
def test_new_loops_run_every_point_once(nest):
    for loops in filter(None, (skew(nest), split_filters(nest))):
        if loops.nest.iterations < 10**6:
            assert sorted(map(tuple, replay(nest, [], loops).points.T)) == [*np.ndindex(nest.extents)]


@for_all(*[st.sampled_from([1, 2, 3, 4, -2])] * 2, st.integers(1, 9), st.integers(1, 9))
def test_split_filters_name_the_same_elements(stride, dilation, width, taps):
    nest = nest_of(f"O[x] += I[{stride}*x + {dilation}*r] * F[r]", (width, taps))
    if split := split_filters(nest):
        new = replay(split.nest, [])
        for before, after in zip(nest.accesses, split.nest.accesses, strict=True):
            old = (np.array(before.subscripts) @ np.array(split.matrix) @ new.points)[0]
            assert (
                len(set(old)) == len(set(new.elements(after))) == len(set(zip(old, new.elements(after), strict=True)))
            )


def test_splitting_a_strided_filter_beats_every_plain_box():
    nest = nest_of("O[k,x] += I[c,4*x+r] * F[k,c,r]", {"k": 32, "x": 120, "c": 8, "r": 32})
    chosen = plan(nest, scratchpad(200))
    traffic = simulated(nest, chosen)
    assert "r%4" in chosen.loops.nest.loops and traffic.peak_bits <= 200 * WORD
    assert lower_bound(nest, 200 * WORD).bits <= traffic.bits <= chosen.traffic(1) < 0.8 * exhaustive(nest, 200 * WORD)


def test_the_integer_program_finds_the_known_optimum():
    nest = nest_of(MATMUL, (12, 10, 9))
    nest = replace(nest, accesses=tuple(replace(access, writes=False) for access in nest.accesses))  # Count loads.
    target = Target("tiny", [Level("scratchpad", 32, 100), Level("memory", None, 0.01)])
    _, outer = solve_mip(nest, target)
    assert traffic_bits(nest, outer.shared, outer.order) == 606 * WORD == exhaustive(nest, 32 * WORD)
    assert outer.own == (4, 5, 1)


def test_the_integer_program_matches_brute_force_on_two_levels_and_a_mesh():
    nest = nest_of(MATMUL, (8, 16, 8))
    levels = [Level("near", 24, 6, units=(2, 2)), Level("far", 100, 1.5), Level("memory", None, 0.75)]
    target, chosen = Target("deep", levels), plan(nest, Target("deep", levels))
    tiles = list(itertools.product(*([s for s in (1, 2, 4, 8, 16) if s <= extent] for extent in nest.extents)))
    meshes = [tile for tile in tiles if math.prod(tile) <= 4]
    near, far = ([tile for tile in tiles if fits(nest, tile, level)] for level in levels[:2])

    def cycles(*sides):
        best = [
            min(orders(nest), key=lambda order: traffic_bits(nest, inner, order, outer))
            for inner, outer in itertools.pairwise([*sides, nest.extents])
        ]
        return AcceleratorSchedule(target, chosen.loops, tuple(map(Stage, best, sides, [(1, 1, 1), *sides[1:]]))).cycles

    def inside(a, b):
        return all(x <= y for x, y in zip(a, b, strict=True))

    largest = [a for a in far if not any(inside(a, b) and a != b for b in far)]
    brute = min(cycles(m, a, b) for m in meshes for a in near for b in largest if inside(m, a) and inside(a, b))
    assert chosen.cycles <= 1.02 * brute
    for level in (1, 2):
        traffic = simulated(nest, chosen, level)
        assert traffic.bits <= chosen.traffic(level) and traffic.peak_bits <= 8 * levels[level - 1].capacity


@sweep_over(
    ("text", "sizes"),
    [(MATMUL, (160, 128, 192)), (MATMUL, (157, 131, 191)), (convolution(1), (1, 32, 16, 16, 32, 3, 3))],
)
def test_gemmini_is_kept_busy_and_its_tiles_fit(text, sizes):
    nest = nest_of(text, sizes, (32, 8, 8))
    chosen = plan(nest, GEMMINI)
    assert sorted(chosen.stages[0].shared)[-3] == 1 and max(chosen.stages[0].shared) <= 16
    assert chosen.compute_cycles < 1.15 * nest.iterations / 256
    held = [access.bits * footprint(access, chosen.tile(0)) / 8 for access in nest.accesses]
    assert held[0] <= 32 << 10 and held[1] + held[2] <= 128 << 10
    bound = lower_bound(nest, 8 * GEMMINI.capacity(0)).bits
    assert bound <= simulated(nest, chosen).bits <= chosen.traffic(1) < 1.5 * bound


def test_a_memory_too_small_for_one_tile_is_named():
    with pytest.raises(bl.BitlatheError, match=r"too small for one tile: it has 11 bytes for C, A, B, .* needs 12"):
        plan(nest_of(MATMUL, 8, (32, 32, 32)), scratchpad(11))


@pytest.mark.parametrize(("stride", "misses"), [(4096, 256), (4160, 0)])
def test_set_conflicts_depend_on_the_stride(stride, misses):
    cache = LruCache(Level("L1", 32 << 10, 1, granule=64, ways=8))
    rows = [(row * stride // 64 + line, False) for row in range(64) for line in range(4)]
    cache.touch(rows + rows)
    assert cache.misses - 256 == misses


@pytest.mark.parametrize("text", [MATMUL, convolution(1)])
def test_the_search_for_a_box_starts_from_the_hbl_tile(text, monkeypatch):
    nest, level = nest_of(text, 1000 if text == MATMUL else (4, 64, 30, 30, 64, 3, 3)), Level("scratchpad", 4096, 1)

    def traffic():
        return search.best_box(nest, level, [1] * len(nest.loops)).traffic

    refined = traffic()
    monkeypatch.setattr(search, "_MOST_SWEEPS", 0)
    assert refined <= traffic() < 2 * refined
    monkeypatch.setattr(search, "hbl_tiles", lambda nest, bits, limits: np.ones(np.shape(limits)))
    assert traffic() > 10 * refined
