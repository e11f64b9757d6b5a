"""The model of LRU caches that schedules are chosen by, against the simulator."""

from dataclasses import replace

import pytest

from bitlathe.analysis.simulator.memories import through_cache
from bitlathe.analysis.simulator.replay import replay
from bitlathe.analysis.tiling import Cut
from bitlathe.schedule.caches import CacheModel
from bitlathe.targets.target import Level
from tests.support.nests import MATMUL, nest_of

CACHE = Level("L1", 8192, 1, granule=64, ways=8)
I, J, K = (0,), (1,), (2,)  # noqa: E741


def modelled_and_simulated(size, row, cuts):
    """Bytes, for square f32 matrices whose rows are `row` elements apart."""
    nest = nest_of(MATMUL, size, [32] * 3)
    steps = [(row, 1, 0), (row, 0, 1), (0, 1, row)]
    nest = replace(nest, accesses=tuple(replace(a, steps=s) for a, s in zip(nest.accesses, steps, strict=True)))
    cuts = [Cut(axis, side) for axis, side in cuts]
    return sum(CacheModel(nest, cuts, {}, 64).traffic(CACHE)), through_cache(replay(nest, cuts), CACHE).bits / 8


@pytest.mark.parametrize(
    "cuts",
    [
        [(I, 1), (K, 1), (J, 16)],
        [(I, 16), (J, 16), (K, 16), (I, 1), (K, 1)],
        [(K, 16), (J, 16), (I, 4), (K, 1)],
        [(K, 40), (J, 16), (I, 4), (K, 1)],
        [(I, 4), (J, 16), (K, 1)],
    ],
)
def test_the_model_follows_the_simulator(cuts):
    modelled, simulated = modelled_and_simulated(80, 80, cuts)
    assert modelled == pytest.approx(simulated, rel=0.1)


def test_the_model_is_wary_of_a_block_that_nearly_fills_the_cache():
    """A real cache is not quite LRU, and is shared with code and the stack."""
    modelled, simulated = modelled_and_simulated(80, 80, [(J, 16), (I, 4), (K, 1)])
    assert simulated < modelled < 1.5 * simulated


def test_both_see_rows_a_power_of_two_apart_conflict():
    cuts = [(K, 32), (J, 16), (I, 4), (K, 1)]
    padded, aligned = modelled_and_simulated(64, 272, cuts), modelled_and_simulated(64, 256, cuts)
    assert aligned[0] > 1.5 * padded[0] and aligned[1] > 1.5 * padded[1]
