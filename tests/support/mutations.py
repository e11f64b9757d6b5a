"""Seeded damage to valid inputs: to text, to bytes, and to the values that JSON can hold."""

import copy
import json
import math
import re

NUMBERS = [0, 1, -1, 2, 3, 7, 8, 33, 255, 256, 65536, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 2**64]
ODD_VALUES = [
    *NUMBERS,
    *(10**400, 0.0, 0.5, 1.0, 4.0, -1.5, 1e-300, 1e-40, 1e37, 1e300, math.inf, math.nan),
    *(None, True, False, "", " ", "x", "1", "\0", "\ud800", "é", "../x", "x" * 5000, [], {}, [[]], [None], {"": {}}),
]
ODD_TEXTS = [*"()[]{}<>,;:=*+-/.\\\"'%@!?_ \t\n\0é²٣İ\ud800\ufeff", "...", "->", "1e999", "0x", "9" * 5000]
_WORD = re.compile(r"[0-9]+|[^\W\d_]+|.", re.DOTALL)


def mutated_text(rng, samples):
    """One of the samples, with words lost, repeated, or taken from the others."""
    words, others = _WORD.findall(rng.choice(samples)), _WORD.findall(rng.choice(samples))
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        start, place = rng.randrange(len(words) + 1), rng.randrange(len(others))
        stop, borrowed = start + rng.choice((0, 1, 1, 1, 3)), others[place : place + rng.choice((1, 1, 4))]
        if rng.random() < 0.3 and (digits := [n for n, word in enumerate(words) if word.isdigit()]):
            words[rng.choice(digits)] = str(rng.choice(NUMBERS)) if rng.random() < 0.9 else ODD_TEXTS[-1]
        else:
            repeated = words[start:stop][:3] * rng.choice((2, 3, 40, 1500))
            words[start:stop] = rng.choice(([], borrowed, borrowed, repeated, [rng.choice(ODD_TEXTS)]))
    return "".join(words)


def mutated_bytes(rng, raw, end=None):
    """With bits flipped, numbers overwritten, and runs lost or repeated, all before `end`."""
    raw = bytearray(raw)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, width = rng.randrange(end or len(raw) + 1), rng.choice((1, 4, 8))
        run = raw[at : at + width]
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in run[:1]) + run[1:]
        number = (rng.choice(NUMBERS) % 256**width).to_bytes(width, "little")
        raw[at : at + width] = rng.choice((flipped, flipped, flipped, number, number, number, b"", run * 2))
    return bytes(raw[: rng.randrange(len(raw) + 1)] if rng.random() < 0.05 else raw)


def mutated_value(rng, samples):
    """One of the samples, with members lost, changed, or taken from the others."""
    root = [copy.deepcopy(rng.choice(samples))]
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        (parent, key), (donor, name) = _place(rng, root), _place(rng, [rng.choice(samples)])
        value, borrowed = parent[key], copy.deepcopy(donor[name])
        match rng.randrange(8), value:
            case 0, _ if parent is not root:
                del parent[key]
            case 1, _:
                parent[key] = rng.choice((borrowed, [value], {"x": value}))
            case 2, _ if isinstance(parent, dict) and isinstance(name, str):
                parent[name] = borrowed
            case 3 | 4, str() if value:
                parent[key] = mutated_text(rng, [value])
            case 3 | 4, int():
                parent[key] = rng.choice((value + 1, value - 1, value * 2, value // 2, *NUMBERS))
            case _:
                parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return root[0]


def mutated_json(rng, samples):
    """Usually it is still JSON."""
    if rng.random() < 0.1:
        return mutated_bytes(rng, json.dumps(rng.choice(samples)).encode())
    return json.dumps(mutated_value(rng, samples)).encode()


def _place(rng, parent):
    """A container and one of its keys. A long list is no likelier than its short neighbours."""
    key = rng.choice([*parent] if isinstance(parent, dict) else range(len(parent)))
    goes_on = isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9
    return _place(rng, parent[key]) if goes_on else (parent, key)
