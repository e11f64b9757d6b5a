import itertools
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from bitlathe.ir.layout import Axis, Digit, Layout, repeat, replicate, spatial
from tests.support.sampling import for_all

AXES = [Axis.STEP, Axis.LANE, Axis.SLOT]
digits = st.builds(Digit, st.sampled_from(AXES), st.integers(0, 1), st.integers(2, 3))
layouts = st.lists(digits, max_size=3).map(lambda items: Layout(2, tuple(items)))


def positions(layout):
    ranges = (range(layout.extent(axis)) for axis in AXES)
    return [dict(zip(AXES, values, strict=True)) for values in itertools.product(*ranges)]


@for_all(layouts)
def test_every_element_has_one_position_and_locate_finds_it(layout):
    elements = [layout.coordinates(position) for position in positions(layout)]
    assert sorted(elements) == list(np.ndindex(layout.shape))
    for position, element in zip(positions(layout), elements, strict=True):
        assert position.items() <= layout.locate(element).items()


@for_all(layouts, layouts)
def test_a_product_puts_an_inner_tile_at_each_outer_element(outer, inner):
    product = outer * inner
    for position in positions(product):
        block = outer.coordinates({axis: at // inner.extent(axis) for axis, at in position.items()})
        within = inner.coordinates({axis: at % inner.extent(axis) for axis, at in position.items()})
        assert product.coordinates(position) == tuple(np.multiply(block, inner.shape) + within)


def test_a_task_mapping_deals_a_tile_to_workers():
    mapping = repeat(4, 1).spatial(16, 8)
    assert mapping.shape == (64, 8) and mapping.extent(Axis.LANE) == 128
    tasks = [mapping.coordinates({Axis.LANE: 9, Axis.STEP: step}) for step in range(4)]
    assert tasks == [(1, 1), (17, 1), (33, 1), (49, 1)]


def test_replication_gives_every_lane_the_same_element():
    layout = replicate(2, 8) * spatial(1, 4, axis=Axis.SLOT)
    assert layout.shape == (1, 4)
    assert {layout.coordinates({Axis.LANE: lane, Axis.SLOT: 2}) for lane in range(8)} == {(0, 2)}


@for_all(layouts)
def test_a_swizzle_permutes_the_elements_and_locate_undoes_it(layout):
    swizzled = replace(layout, is_swizzled=True)
    assert sorted(swizzled.coordinates(position) for position in positions(layout)) == list(np.ndindex(layout.shape))
    assert (swizzled.offset(swizzled.contents()) == np.arange(layout.length)).all()


def test_a_swizzle_spreads_a_column_over_all_lanes():
    layout = replace(repeat(16, 1).spatial(1, 8), is_swizzled=True)
    assert [layout.locate((row, 5))[Axis.LANE] for row in range(16)] == [5, 4, 7, 6, 1, 0, 3, 2] * 2


def test_a_fragment_is_one_threads_elements():
    layout = spatial(2, 1).spatial(8, 4, axis=Axis.THREAD).spatial(1, 2, axis=Axis.SLOT)
    assert layout.fragment.shape == (2, 2)
    assert [layout.held_by(6, own) for own in np.ndindex(2, 2)] == [(1, 4), (1, 5), (9, 4), (9, 5)]
