"""A digest of a value's structure, blind to names, so that kernels which differ only in their arguments share code."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bitlathe.ir.expr import Buffer, Memory, Node, Size, Var
from bitlathe.ir.stmt import Parameter


class Composite:
    """Marks a dataclass that holds IR, which a fingerprint must look inside."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Fingerprint:
    digest: str
    parameters: tuple[Parameter, ...]  # Every global buffer and symbolic size, in an order that equal structures share.


def fingerprint(root: object) -> Fingerprint:
    """Digest `root`, which is made of IR, composites, tuples, and hashable values that `repr` describes in full."""
    words: list[str] = []
    numbers: dict[Any, int] = {}
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        if type(item) is tuple:
            parts = item
        elif isinstance(item, (Node, Buffer)) and item in numbers:
            words.append(f"#{numbers[item]}")
            continue
        elif isinstance(item, (Node, Buffer, Composite)):
            parts = item.fields if isinstance(item, Node) else tuple([getattr(item, n) for n in item.__match_args__])  # type: ignore[union-attr]
            if not isinstance(item, Composite):
                numbers[item] = len(numbers)
        else:
            words.append(repr(item) if isinstance(item, float) else _describe(item))  # -0.0 equals 0.0.
            continue
        words.append(f"{type(item).__name__}/{len(parts)}")
        pending += parts[:0:-1] if isinstance(item, (Var, Buffer)) else parts[::-1]  # Without their names.
    parameters = tuple(
        p for p in numbers if isinstance(p, Size) or (isinstance(p, Buffer) and p.memory is Memory.GLOBAL)
    )
    return Fingerprint(_digest(" ".join(words)), parameters)


@lru_cache(maxsize=1024, typed=True)
def _describe(value: object) -> str:
    text = repr(value)
    assert "Buffer(" not in text, f"{type(value).__name__} holds buffers, so it must be a Composite"
    return _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
