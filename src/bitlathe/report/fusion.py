"""A chain's findings: the fusion that each level's capacity favours, and each such choice's traffic at any size."""

import math
from collections.abc import Sequence
from typing import Final

from bitlathe.analysis.fusion import Chain, Sharing
from bitlathe.analysis.lower_bounds import compulsory_bits
from bitlathe.report.findings import Choice, Curve, Fusion, Group
from bitlathe.targets.target import Target

_MOST_CURVES: Final = 8
_SMALLEST_BYTES: Final = 256
_POINTS_PER_DOUBLING: Final = 2


def fusion_findings(chain: Chain, names: Sequence[str], target: Target) -> Fusion:
    def described(group: Sharing) -> Group:
        first = chain.nests[group.operators.start]
        return Group(
            [names[at] for at in group.operators], {first.loops[ls[0]]: side for ls, side in group.tile.items()}
        )

    apart = tuple(range(at, at + 1) for at in range(len(names)))
    choices, partitions = [], [apart]
    for index, level in enumerate(target.levels[:-1]):
        capacity = target.capacity(index)
        best, unfused = chain.partition(8 * capacity), chain.traffic(apart, 8 * capacity)
        if best and unfused and len(names) > 1:
            traffic = sum(group.traffic for group in best)
            choices.append(Choice(level.name, capacity, [*map(described, best)], _bytes(traffic), _bytes(unfused)))
            partitions.append(tuple(group.operators for group in best))

    sizes = [target.capacity(index) for index in range(len(target.levels) - 1)]
    low = math.floor(math.log2(min(_SMALLEST_BYTES, *sizes)))
    high = math.ceil(math.log2(max(*sizes, *(compulsory_bits(nest) / 8 for nest in chain.nests)))) + 1
    steps = range(low * _POINTS_PER_DOUBLING, high * _POINTS_PER_DOUBLING + 1)
    capacities = sorted({round(2 ** (step / _POINTS_PER_DOUBLING)) for step in steps})
    winners = (tuple(group.operators for group in chain.partition(8 * capacity) or ()) for capacity in capacities)
    partitions += [(range(len(names)),), *filter(None, winners)]
    curves = []
    for groups in sorted([*dict.fromkeys(partitions)][:_MOST_CURVES], key=len, reverse=True):
        moved = (chain.traffic(groups, 8 * capacity) for capacity in capacities)
        labels = [[names[at] for at in operators] for operators in groups]
        curves.append(Curve(labels, [None if bits is None else _bytes(bits) for bits in moved]))
    return Fusion(choices, capacities, curves)


def _bytes(bits: float) -> int:
    return math.ceil(bits / 8)
