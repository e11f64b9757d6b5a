"""Python runs the body of a run-time loop or branch once, while compiling. So that body may not change Python's state.

Objects that the body makes itself are exempt, and so are changes that it undoes.
"""

from collections.abc import Mapping
from typing import Any

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.snapshots import Snapshot
from bitlathe.ir.stmt import Source


class Watch:
    """The state that a loop or a branch at `source` can reach from its `roots`, as it was before that statement."""

    def __init__(self, roots: Mapping[str, Any], source: Source | None) -> None:
        self._roots, self._source = roots, source
        self.before = Snapshot(roots).freeze()
        self._culprit: Source | None = None

    def note(self, statement: Source) -> None:
        """Record the statement of the body that has just been read, if it is the one that changed the state."""
        self._culprit = (self._culprit or statement) if self._change() else None

    def require_unchanged(self) -> None:
        if change := self._change():
            name, kind = change
            lines = "\n    ".join(str(line) for line in dict.fromkeys((self._source, self._culprit)) if line)
            raise KernelError(
                f"{name} is a {kind.__name__}, which cannot change as the kernel runs: Python would change it once, "
                "while compiling. Keep the value in a variable or in lang.registers, or loop over a tuple.",
                lines or None,
            )

    def _change(self) -> tuple[str, type] | None:
        return self.before.change(Snapshot(self._roots, earlier=self.before))
