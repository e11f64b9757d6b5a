"""Trains the built-in trellises on normal values, and prints their entries for formats/built_in.json.

Viterbi's algorithm alternates with moving each level to the mean of its values, from the best of many starts. The
levels then become integers from -32 to 31, so that 16-bit sums of their products last 32 columns.
"""

import json
import sys

import numpy as np
from scipy.special import ndtri

import bitlathe as bl
from bitlathe.formats.codec import Array
from bitlathe.quantisers.columns import rounded_columns

KINDS = [(1, 4), (2, 4), (2, 5), (3, 4), (3, 5), (4, 5), (4, 6), (5, 6)]  # Bits, and the window's.
PEAK = 32
MIRRORED = (4, 32)
random = np.random.default_rng(0)


def mirrored(levels: Array) -> Array:
    """With two states of 16 levels, the second's are the first's negated, which a CPU decodes sooner."""
    own = (levels[:16] - levels[16:]) / 2
    return np.concatenate([own, -own])


def step(levels: Array, bits: int, values: Array) -> tuple[Array, float]:
    """The mean of the values that each level is chosen for, and the mean squared error."""
    format = bl.Format(bl.Trellis(levels, bits))
    columns = rounded_columns(values, format, {"scale": np.ones((len(values), 1))}, None)
    windows = bl.Trellis(np.arange(len(levels)), bits).levels(columns.result()).astype(int).ravel()
    sums, counts = (np.bincount(windows, each, len(levels)) for each in (values.ravel(), None))
    return (sums + levels) / (counts + 1), float(columns.squared_errors().mean())


def trained(levels: Array, bits: int, values: Array, steps: int) -> tuple[float, Array]:
    for _ in range(steps):
        means, error = step(levels, bits, values)
        means = mirrored(means) if (bits, len(levels)) == MIRRORED else means
        levels = levels + 1.7 * (means - levels)  # Overshooting halves the steps.
    return error, levels


def start(bits: int, window: int) -> Array:
    """The branches that leave a state cover the whole range, and lie between those of the other states."""
    states, branches = 1 << window - bits, 1 << bits
    quantiles = 1.35 * ndtri((np.arange(1 << window) + 0.5) / (1 << window)).reshape(branches, states)
    table = np.empty((states, branches))
    for state, offset in enumerate(random.permutation(states)):
        order = np.arange(branches).reshape(-1, min(states, branches))[:, random.permutation(min(states, branches))]
        table[state, order.ravel()] = quantiles[:, offset]
    if (bits, 1 << window) == MIRRORED:
        table[1] = -table[0]
    return table.ravel()


def train(bits: int, window: int) -> tuple[float, Array]:
    few, many, unseen = (random.standard_normal((rows, 512), np.float32) for rows in (32, 512, 1024))
    tried = sorted((trained(start(bits, window), bits, few, 12) for _ in range(60)), key=lambda each: each[0])
    _, levels = min((trained(each, bits, many, 40) for _, each in tried[:3]), key=lambda each: each[0])
    candidates = []
    for unit in np.abs(levels).max() / PEAK * np.linspace(0.75, 1.1, 8):
        whole = np.rint(levels / unit).clip(-PEAK, PEAK - 1)
        for _ in range(3):
            means, error = step(whole * unit, bits, many)
            whole = np.rint(means / unit).clip(-PEAK, PEAK - 1)
        candidates.append((error, whole, unit))
    _, whole, unit = min(candidates, key=lambda each: each[0])
    if (bits, len(levels)) == MIRRORED:  # In two's complement, about -1/2.
        unit = np.abs(levels).max() / (PEAK - 0.5)
        whole = np.floor(levels / unit)
    print(f"unrounded: {step(levels, bits, unseen)[1]:.5f}", end=", ", file=sys.stderr)
    return step(whole * unit, bits, unseen)[1], whole.astype(int)


if __name__ == "__main__":
    entries = {}
    for bits, window in KINDS:
        error, levels = train(bits, window)
        entries[name := f"trellis{bits}w{window}"] = {"bits": bits, "window": levels.tolist()}
        print(f"{name}: {error:.5f}", file=sys.stderr)
    print(json.dumps(entries))
