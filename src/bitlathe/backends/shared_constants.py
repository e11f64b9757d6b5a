"""One copy of each prepared constant, such as a packed weight, for all the graphs that derive it in the same way."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from bitlathe.formats.codec import Array
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.operation import Operation
from bitlathe.runtime.device import DeviceArray
from bitlathe.runtime.program import Program


class Origin(NamedTuple):
    """Which of the caller's arrays a constant is, and the version of its contents."""

    identity: Hashable
    version: object


@dataclass(frozen=True, slots=True)
class Derivation:
    """How a prepared constant is computed from the `sources`. Equal derivations in two graphs have equal keys."""

    key: Hashable
    sources: tuple[Buffer, ...]


@dataclass(eq=False)
class Shared:
    """The memory of a prepared constant. It is freed with the last graph that holds it."""

    array: Array | DeviceArray
    versions: object = None  # Of the sources that it was last computed from, where that is too slow to repeat.


_in_use: Final = WeakValueDictionary[Hashable, Shared]()


def derivation_of(definition: Operation, producers: Mapping[Buffer, Operation], storage: Hashable) -> Derivation:
    """The derivation of a definition's result, through all the `producers` that it depends on.

    `storage` stands for whatever else its bytes depend on, such as the device.
    """
    operations, written = [definition], {*definition.writes}
    for operation in operations:  # It grows.
        for buffer in operation.reads:
            if buffer in producers and buffer not in written:
                written.add(buffer)
                operations.append(producers[buffer])
    found = fingerprint(tuple(operations))
    sources = (each for each in found.parameters if isinstance(each, Buffer) and each not in written)
    return Derivation((found.digest, storage), tuple(sources))


def producers_of(graph: Graph) -> dict[Buffer, Operation]:
    return {buffer: operation for operation in graph.operations for buffer in operation.writes}


def claim(
    program: Program, derivations: Mapping[Buffer, Derivation], origins: Mapping[Buffer, Origin]
) -> dict[Buffer, Shared]:
    """Bind each prepared constant to the memory that any graph has for it already, or else to new memory."""
    claimed = {}
    for buffer, derivation in derivations.items():
        key = derivation.key, *(origins[source].identity for source in derivation.sources)
        if (shared := _in_use.get(key)) is None:
            shared = _in_use[key] = Shared(program.reserve([buffer], huge_pages=True)[buffer])
        claimed[buffer] = shared
    program.bind({buffer: shared.array for buffer, shared in claimed.items()})
    return claimed
