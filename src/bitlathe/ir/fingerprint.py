"""A digest of a value's structure, blind to names, so that kernels which differ only in their arguments share code."""

import hashlib
from dataclasses import dataclass, is_dataclass
from typing import Any

from bitlathe.ir.expr import Buffer, Expr, Intrinsic, Size, Var
from bitlathe.ir.stmt import Parameter
from bitlathe.ir.walk import fields


@dataclass(frozen=True, slots=True)
class Fingerprint:
    digest: str
    parameters: tuple[Parameter, ...]  # Every buffer and symbolic size, in an order that equal structures share.


def fingerprint(root: object) -> Fingerprint:
    """`root` is made of IR, dataclasses, tuples, and values that their `repr` describes in full."""
    words: list[str] = []
    numbers: dict[Expr | Buffer, int] = {}

    def visit(item: Any) -> None:
        if isinstance(item, Expr | Buffer):
            if item in numbers:
                words.append(f"#{numbers[item]}")
                return
            numbers[item] = len(numbers)
        if isinstance(item, Intrinsic):
            words.append(item.llvm)
        elif isinstance(item, tuple) or is_dataclass(item):
            parts = item if isinstance(item, tuple) else fields(item)
            words.append(f"{type(item).__name__}/{len(parts)}")
            for part in parts[1:] if isinstance(item, Var | Buffer) else parts:
                visit(part)
        else:
            words.append(repr(item))

    visit(root)
    parameters = tuple(item for item in numbers if isinstance(item, Buffer | Size))
    return Fingerprint(hashlib.sha256(" ".join(words).encode()).hexdigest(), parameters)
