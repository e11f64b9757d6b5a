"""The theory is in charge of a contraction's schedule: HBL shapes the candidates, and the lower bound prunes them."""

from dataclasses import replace

import numpy as np
import pytest

from bitlathe.analysis import hbl_program
from bitlathe.backends.cpu.gemm import cost, search
from bitlathe.backends.cpu.gemm.view import views_of
from bitlathe.schedule import policy
from bitlathe.targets.host import describe_cpu
from tests.support.contractions import contraction_case, einsum_contraction
from tests.support.processes import run_script
from tests.support.sampling import sweep_over

CONTRACTIONS = {
    "dense": ("ik,kj", (900, 3000), (3000, 1500)),
    "thin": ("ik,jk", (5, 2048), (3000, 2048)),
    "batched": ("bik,bjk->bij", (12, 100, 64), (12, 130, 64)),
    "convolution": ("bc(x+r)(y+s),kcrs->bkxy", (2, 256, 30, 30), (256, 256, 3, 3)),
    "strided": ("b(2x+r)(2y+s)c,rsck->bxyk", (4, 29, 29, 128), (3, 3, 128, 256)),
}
CPUS = {"znver5": 2, "haswell": 1, "sapphirerapids": 32, "neoverse-v1": 8}
EVERYWHERE = [(name, cpu) for name in (*CONTRACTIONS, "quantised") for cpu in CPUS]


def problem(name, cpu_name="znver5"):
    cpu = describe_cpu(cpu_name).with_cores(CPUS[cpu_name])
    if name == "quantised":
        contraction = contraction_case(1, 512, 1024, "int4_g32", "int8_g32", cpu).contraction
    else:
        subscripts, *shapes = CONTRACTIONS[name]
        contraction, _, _ = einsum_contraction(subscripts, [np.empty(shape, np.float32) for shape in shapes], cpu)
    return tuple(view.product({"rows": 200}) for view in views_of(contraction.contraction, cpu)), cpu


def cycles(product, table, cpu):
    return policy.predict(cost.candidates(product, table, cpu), cpu).cycles


def search_afresh(products, cpu):
    return search.search.__wrapped__(products, cpu)


def with_granule(cpu, index, granule):
    return replace(cpu, levels=[replace(x, granule=granule) if at == index else x for at, x in enumerate(cpu.levels)])


@pytest.mark.parametrize("name", ["dense", "strided"])
def test_another_hbl_solution_gives_other_candidates_and_a_worse_schedule(name, monkeypatch):
    def depths():
        return {*search.space(products[0], [next(search.register_tiles(products[0], cpu))[0]], cpu)[:, 6]}

    def of_tiny_tiles(*arguments, solve=hbl_program.solve_hbl):
        solution = solve(*arguments)
        return replace(solution, sides=solution.sides**0.2)

    products, cpu = problem(name)
    proper_depths, (proper_cycles, proper) = depths(), search_afresh(products, cpu)
    monkeypatch.setattr(hbl_program, "solve_hbl", of_tiny_tiles)
    spoilt_cycles, spoilt = search_afresh(products, cpu)
    assert max(depths()) < max(proper_depths) / 4
    assert spoilt.depth < proper.depth and spoilt_cycles > 1.05 * proper_cycles


@sweep_over(("name", "cpu_name"), EVERYWHERE)
def test_no_legal_schedule_is_predicted_to_beat_its_floor(name, cpu_name):
    products, cpu = problem(name, cpu_name)
    floor = policy.cycles_floor(products[0].nest, cpu)
    for product in products:
        for tile, compute in search.register_tiles(product, cpu):
            assert floor(compute) <= cycles(product, search.legal(product, tile), cpu).min()


@sweep_over(("name", "cpu_name"), EVERYWHERE)
def test_the_candidates_are_nearly_as_good_as_tasks_of_every_size(name, cpu_name, monkeypatch):
    products, cpu = problem(name, cpu_name)
    shaped, _ = search_afresh(products, cpu)
    monkeypatch.setattr(search, "_next_to", lambda wanted, sides: sides)
    assert shaped <= 1.1 * search_afresh(products, cpu)[0]


@sweep_over(("name", "cpu_name"), EVERYWHERE)
def test_pruning_never_removes_the_winner(name, cpu_name, monkeypatch):
    products, cpu = problem(name, cpu_name)
    pruned, _ = search_afresh(products, cpu)
    monkeypatch.setattr(search, "cycles_floor", lambda nest, cpu: lambda compute: 1e-9 * compute)
    assert pruned == search_afresh(products, cpu)[0]


def test_the_lower_bound_prunes_tiles_that_arithmetic_alone_does_not(monkeypatch):
    def tiles_tried():
        tried = []
        monkeypatch.setattr(
            search, "space", lambda product, batch, cpu: tried.extend(batch) or space(product, batch, cpu)
        )
        return [search_afresh(*each) for each in problems], len(tried)

    problems, space = [problem(*each) for each in EVERYWHERE], search.space
    best, with_bound = tiles_tried()
    monkeypatch.setattr(policy, "least_bits", lambda nest, memories, processors: 0 * memories)
    same, without = tiles_tried()
    assert same == best and with_bound < without


def test_the_first_levels_granule_sets_the_unit_task():
    def unit(cpu):
        return next((tile.panels, tile.depth) for tile, _ in search.register_tiles(product, cpu) if tile.vectors == 1)

    (product,), cpu = problem("quantised")
    assert (unit(cpu), unit(with_granule(cpu, 0, 256))) == ((1, 64), (4, 256))


def test_each_level_counts_traffic_in_its_own_granule():
    def traffic(cpu):
        return np.ravel(policy.predict(cost.candidates(product, narrow, cpu), cpu).traffic)

    (product, _), cpu = problem("dense")
    narrow = cost.table_of([cost.Schedule(6, 1, False, True, 6, 1, 3000)])
    (first, second, _), (same_first, wider_second, _) = traffic(cpu), traffic(with_granule(cpu, 1, 512))
    assert same_first == first and wider_second > 2 * second


def test_a_default_compile_does_not_import_scipy(tmp_path):
    script = """
import sys, numpy as np, bitlathe as bl
bl.einsum("c(x+r),kcr->kx", np.ones((8, 40), "f4"), np.ones((16, 8, 3), "f4"))
print("bitlathe.analysis.hbl_program" in sys.modules, "scipy" in sys.modules)
"""
    assert run_script(script, tmp_path).split() == ["True", "False"]


@pytest.mark.parametrize("columns", [192, 320, 448])
def test_cores_get_equal_shares_of_a_few_panels(columns):
    cpu, operands = describe_cpu("znver5").with_cores(2), [np.empty((n, 1412), np.float32) for n in (160, columns)]
    views = views_of(einsum_contraction("ik,jk", operands, cpu)[0].contraction, cpu)
    chosen = search.solve(products := tuple(view.product({}) for view in views), cpu)
    product = products[chosen.view]
    panels, row_blocks = -(-product.strips // chosen.vectors), -(-product.extent(product.rows) // chosen.task_rows)
    assert (panels * row_blocks) % 2 == 0 or panels * row_blocks > 10


@sweep_over(("weights", "activations"), [("f16", "f32"), ("int4_g32", "int8_g32"), ("bf16", "bf16")])
@pytest.mark.parametrize(("name", "cores"), [("znver3", 2), ("znver5", 8)])
def test_no_number_of_rows_leaves_a_core_without_a_task(name, cores, weights, activations):
    cpu = describe_cpu(name).with_cores(cores)
    contraction = contraction_case(1, 944, 3328, weights, activations, cpu).contraction
    schedules = contraction.schedules(cpu)
    for rows in range(1, 300):
        s = next(each for each in schedules if each.up_to is None or rows <= each.up_to)
        assert -(-rows // s.task_rows) * -(-944 // (s.panels * s.vectors * cpu.lanes)) >= cores, rows
