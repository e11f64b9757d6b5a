"""What a graph is made of. Passes know an operation only through this interface, so a new kind is one class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Self

from bitlathe.ir.expr import Buffer, Expr, Load, Var
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Block
from bitlathe.ir.walk import loads, rewrite
from bitlathe.locks import cached_property


class Operation(Composite, ABC):
    """Something that reads buffers and writes others."""

    @property
    @abstractmethod
    def writes(self) -> tuple[Buffer, ...]: ...

    @property
    def name(self) -> str:
        return self.writes[0].name

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        """The buffers that it reads in its own way. Passes leave these stored as they are."""
        return ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """The index expressions through which it reads all other buffers. Passes may rewrite these.

        Elementwise producers are fused into the first, as a prologue.
        """
        return ()

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        assert not expressions, f"{type(self).__name__} has expressions, so it must say how to replace them"
        return self

    @property
    def domain(self) -> Mapping[Var, Expr]:
        """The extent of each loop that its `expressions` are evaluated over."""
        return {}

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing reads what it writes."""
        return False

    def loops(self) -> Block | None:
        """Its meaning as plain loops, which any back end can run. None if the back ends have a template for it."""
        return None

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """Each buffer that it reads, once."""
        return tuple(dict.fromkeys([*(load.buffer for load in loads(*self.expressions)), *self.pinned]))

    def with_loads(self, function: Callable[[Load], Expr]) -> Self:
        """With `function` of each load in its `expressions`."""
        return self.with_expressions(rewrite(self.expressions, lambda e: function(e) if isinstance(e, Load) else e))
