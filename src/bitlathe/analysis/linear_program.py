"""A small modelling layer over SciPy's HiGHS."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Final, TypeVar

import numpy as np

T = TypeVar("T")

_TANGENT_RATIO: Final = 1.25  # Between neighbouring tangents, an exponential is under by at most 0.7 per cent.
_GAP: Final = 2e-3
_MOST_NODES: Final = 300  # A limit on work and not on time, so that every machine gives the same answer.


@dataclass(frozen=True, slots=True)
class Linear:
    weights: Mapping[int, float]  # By variable.
    constant: float = 0

    def __add__(self, other: "Linear | float") -> "Linear":
        return weighted([(1, self), (1, other if isinstance(other, Linear) else Linear({}, other))])

    def __sub__(self, other: "Linear | float") -> "Linear":
        return self + (weighted([(-1, other)]) if isinstance(other, Linear) else -other)


def weighted(terms: Iterable[tuple[float, Linear]]) -> Linear:
    weights: dict[int, float] = {}
    constant = 0.0
    for factor, term in terms:
        constant += factor * term.constant
        for variable, weight in term.weights.items():
            weights[variable] = weights.get(variable, 0) + factor * weight
    return Linear(weights, constant)


class LinearProgram:
    def __init__(self) -> None:
        self.objective = Linear({})
        self._is_binary: list[bool] = []
        self._lowest: list[float] = []
        self._rows: list[tuple[Linear, float, float]] = []
        self._solution = np.zeros(0)

    def continuous(self, lowest: float = 0) -> Linear:
        return self._variable(False, lowest)

    def one_hot(self, count: int) -> list[Linear]:
        choices = [self._variable(True, 0) for _ in range(count)]
        self._rows.append((weighted((1, choice) for choice in choices), 1, 1))
        return choices

    def at_most(self, value: Linear, limit: float) -> None:
        self._rows.append((value, -math.inf, limit))

    def exponential(self, exponent: Linear, low: float, high: float) -> Linear:
        """A variable that is at least `exp(exponent)`, nearly, wherever that lies between `low` and `high`."""
        value, named = self.continuous(), self.continuous(-math.inf)  # A name keeps the tangents' rows short.
        self._rows.append((named - exponent, 0, 0))
        count = 2 + int(math.log(max(high / low, 1), _TANGENT_RATIO))
        between = np.linspace(math.log10(low), math.log10(high), count)[1:-1]
        # Not `geomspace`: the last bit of NumPy's powers depends on the CPU, and can break a tie between answers.
        for point in (low, *(math.pow(10, power) for power in between), high):
            self.tangent(value, named, point)
        return value

    def tangent(self, value: Linear, exponent: Linear, point: float) -> None:
        self.at_most(weighted([(point, exponent + 1 - math.log(point)), (-1, value)]), 0)

    def solve(self) -> bool:
        """Minimise the objective. False if no answer was found."""
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import coo_array

        count = len(self._is_binary)
        entries = [(r, v, w) for r, (row, _, _) in enumerate(self._rows) for v, w in row.weights.items()]
        rows, columns, weights = zip(*entries, strict=True)
        lows, highs = zip(*((low - row.constant, high - row.constant) for row, low, high in self._rows), strict=True)
        result = milp(
            np.array([self.objective.weights.get(variable, 0) for variable in range(count)]),
            integrality=np.array(self._is_binary, int),
            bounds=Bounds(np.array(self._lowest), np.where(self._is_binary, 1, np.inf)),
            constraints=LinearConstraint(coo_array((weights, (rows, columns)), (len(self._rows), count)), lows, highs),
            options={"mip_rel_gap": _GAP, "node_limit": _MOST_NODES},
        )
        if result.x is None:
            return False
        self._solution = result.x
        return True

    def chosen(self, choices: Mapping[T, Linear]) -> T:
        """The key whose variables the answer set to one."""
        return max(choices, key=lambda key: sum(self._solution[variable] for variable in choices[key].weights))

    def _variable(self, is_binary: bool, lowest: float) -> Linear:
        self._is_binary.append(is_binary)
        self._lowest.append(lowest)
        return Linear({len(self._is_binary) - 1: 1})
