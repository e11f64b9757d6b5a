"""A model of a given size: the matrices whose formats are free, and the formats that the allocation gives them."""

import math
from collections.abc import Mapping
from dataclasses import replace

from bitlathe.checkpoints.assemble import as_matrix
from bitlathe.checkpoints.stored import Stored
from bitlathe.graph.backend import Backend
from bitlathe.llm.calibration.allocation import PROBED, Choice, allocate, palette
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import in_format, wanted_tensors


class Sizing:
    """Making one refuses a size that cannot be reached. Formats that `precision` names are kept, as are routers'."""

    def __init__(self, engine: Engine, precision: Precision, bits: float, backend: Backend) -> None:
        self._net = net = engine.network(replace(precision, weights=PROBED))[0]
        self.tensors = wanted_tensors(net)
        experts = {member: stack.members for stack in net.stacks.values() for member in stack.members}
        free = (m for m, role in net.roles.items() if not precision.names(m.name, role))
        self._members = {some[0].name: some for some in (experts.get(matrix, (matrix,)) for matrix in free)}
        self.choices = {
            name: Choice([as_matrix(m.extents) for m in some], some[0] in net.inputs and some[0] not in net.gathered)
            for name, some in self._members.items()
        }
        chosen = {matrix.name for some in self._members.values() for matrix in some}
        fixed = sum(_bits(each) for name, each in self.tensors.items() if name not in chosen)
        weights = sum(math.prod(each.shape) for each in self.tensors.values())
        self._formats = palette(backend, [*self.choices.values()], fixed, weights, bits)
        self._spare = bits * weights - fixed

    def allocated(self, divergences: Mapping[str, float]) -> dict[str, Stored]:
        """Every tensor in its format, given the divergence of each of the `choices`."""
        tensors = dict(self.tensors)
        for name, format in allocate(self.choices, divergences, self._formats, self._spare).items():
            for matrix in self._members[name]:
                tensors[matrix.name] = in_format(matrix.name, self._net.matrices[matrix], format, "nearest")
        return tensors


def _bits(stored: Stored) -> int:
    """A tensor's bits, with any channel scales that it has, or that calibration may give it."""
    has_channels = bool(stored.channels or stored.format.rotation)
    return Choice([as_matrix(stored.shape)], has_channels).bits(stored.format)
