"""The HBL program for a memory of a given size. One solution gives both the best tile and a limit on every tile.

    primal   maximise a tile's iterations, while its arrays' footprints together fit the memory
    dual     minimise the iterations that exponents allow, while they meet the HBL inequalities

Every default compile solves it, so the method is written here: importing SciPy's would take longer than compiling.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import ArrayLike

from bitlathe.analysis.certificate import narrowest_bits
from bitlathe.analysis.footprint import footprint_bits
from bitlathe.analysis.hbl import Inequalities, systems
from bitlathe.analysis.nest import Nest

_LARGEST_EXPONENT: Final = 4  # Keeps the program bounded where not even one iteration fits.
_MOST_STEPS: Final = 60
_CENTERING: Final = 0.1  # Each step aims at this share of the duality gap.
_SHRINKING: Final = np.linspace(1, 0, 33)  # The powers of a tile's sides that are tried until it fits.


@dataclass(frozen=True, slots=True)
class Solution:
    """Each field has a row for each memory that was solved for."""

    sides: np.ndarray  # By loop, of the box around the best tile. They are not whole numbers.
    exponents: np.ndarray  # The accesses', then the boxes'. They meet the inequalities, however early the solver stops.
    iterations: np.ndarray  # No set of iterations whose data fits is larger.


def solve_hbl(
    nest: Nest, system: Inequalities, bits: ArrayLike, limits: ArrayLike | None = None, gap: float = 0.1
) -> Solution:
    """Solve for memories of so many `bits`. `limits` has the longest sides in each, by default the nest's extents.

    The method is primal-dual interior-point, on the dual. It stops once `log(iterations)` is within about `gap`.
    """
    names = [nest.accesses[j].array for j in system.accesses]
    widths = {array: width for array, width in narrowest_bits(nest).items() if array in names}
    member = np.array([[name == array for name in names] + [False] * len(system.boxes) for array in widths], float)
    in_box = np.array([[loop in box for loop in range(len(nest.loops))] for box in system.boxes], float)
    longest = np.array(nest.extents if limits is None else limits, float)
    costs = np.log(np.reshape(bits, (-1, 1)) / [*widths.values()]) @ member
    costs[:, len(names) :] = np.log(longest) @ in_box.T

    ranks, dimensions = system.arrays()
    identity, is_access = np.eye(costs.shape[1]), member.sum(axis=0)
    rows = np.concatenate([ranks, identity, -identity])  # The constraints are `rows @ exponents >= floors`.
    floors = np.concatenate([dimensions, np.repeat([0, -_LARGEST_EXPONENT], len(identity))])
    exponents, multipliers = np.full_like(costs, 1.1), np.ones((len(costs), len(rows)))
    for step in range(_MOST_STEPS + 1):
        # A tile is largest when each array's share of the memory is its share of the exponents.
        shares = exponents @ member.T
        sigma = shares.sum(axis=1, keepdims=True)
        gradient, slack = costs + np.log(shares / sigma) @ member, exponents @ rows.T - floors
        gaps = (multipliers * slack).sum(axis=1, keepdims=True)
        if gaps.max() < gap or step == _MOST_STEPS:
            break
        barrier = _CENTERING * np.maximum(gaps, gap) / len(rows) / slack
        hessian = member.T / shares[:, None] @ member - np.outer(is_access, is_access) / sigma[:, None]
        hessian += rows.T * (multipliers / slack)[:, None] @ rows
        hessian *= 1 + 1e-13 * identity  # Where the optimum is not unique, rounding could make it singular.
        move = np.linalg.solve(hessian, (barrier @ rows - gradient)[..., None])[..., 0]
        stretch = move @ rows.T / slack
        growth = barrier / multipliers - 1 - stretch
        length = 1 / np.maximum(-np.minimum(stretch, growth).min(axis=1, keepdims=True) / 0.98, 1)  # Stays inside.
        exponents, multipliers = exponents + length * move, multipliers * (1 + length * growth)

    # The multiplier of a subspace's row is the logarithm of the tile's side along that subspace.
    log_sides = multipliers[:, : len(ranks)] @ ranks[:, len(names) :] / in_box.sum(axis=1) @ in_box
    sides = np.exp(np.minimum(log_sides, np.log(longest)))
    return Solution(sides, exponents, np.exp((gradient * exponents).sum(axis=1)))


def hbl_tiles(nest: Nest, bits: ArrayLike, limits: ArrayLike) -> np.ndarray:
    """For each memory, the sides of the best tile, shrunk to fit the halos and strides that the program ignores."""
    sides = solve_hbl(nest, next(systems(nest)), bits, limits).sides
    shrunk = sides.T[..., None] ** _SHRINKING
    held = footprint_bits([access for access in nest.accesses if not access.once], [*shrunk])
    is_too_large = held * np.ones(shrunk.shape[1:]) > np.reshape(bits, (-1, 1))
    return np.asarray(sides ** _SHRINKING[is_too_large[:, :-1].sum(axis=1), None])
