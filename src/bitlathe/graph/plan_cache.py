"""Plans on disk, so that a graph which was lowered before needs no passes.

An entry has the waves, the regions and the decoders. The groups are needed only to compile a kernel that the cache has
lost, and then the graph is lowered after all.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from bitlathe.codegen.dump import dump_folder
from bitlathe.decode.packing import Packing
from bitlathe.graph.backend import Backend
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Group
from bitlathe.graph.passes.constants import Stages
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.graph.plan import Plan
from bitlathe.ir.expr import Buffer, Size
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.stmt import Parameter
from bitlathe.runtime import cache as disk


def cached_plan(graph: Graph, backend: Backend, given: Lowering, name: str) -> Plan:
    """A plan that can be run, though not explained. Only one that has no early stage is kept."""
    assert given.constants is None and given.decoders is None and not given.unfrozen
    digest, parameters = (own := fingerprint(tuple(graph.operations))).digest, own.parameters
    outside = "".join("01"[each in graph.temporaries] for each in parameters)
    key = disk.cache_key("plan", digest, outside, repr(given), fingerprint(backend.target).digest)
    lowered = cache(partial(lower, graph, backend, given, name))
    if (entry := None if dump_folder() else disk.load(key)) is not None:
        plan: Plan = _Unpickler(entry.tobytes(), parameters, backend).load()
        return replace(plan, groups=_Groups([*plan.groups], lowered))
    plan = lowered()
    if not (plan.stages.early.operations or plan.stages.weights) and plan.weights.keys() <= {*parameters}:
        digests: dict[str, Any] = dict.fromkeys(plan.groups)
        kept = Plan(digests, plan.waves, plan.regions, [], plan.weights, Stages(Graph(), Graph(), set()), plan.repeats)
        _Pickler(file := io.BytesIO(), parameters).dump(kept)
        disk.save(key, file.tell(), lambda content: np.copyto(content, np.frombuffer(file.getvalue(), np.uint8)))
    return plan


class _Groups(Mapping[str, tuple[Group, tuple[Parameter, ...]]]):
    def __init__(self, digests: list[str], lowered: Callable[[], Plan]) -> None:
        self._digests, self._lowered = digests, lowered

    def __getitem__(self, digest: str) -> tuple[Group, tuple[Parameter, ...]]:
        return self._lowered().groups[digest]

    def __iter__(self) -> Iterator[str]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)


class _Pickler(pickle.Pickler):
    """The graph's own buffers and sizes go by their numbers, and a packing by its shape and a weight in its format."""

    def __init__(self, file: io.BytesIO, parameters: tuple[Parameter, ...]) -> None:
        super().__init__(file)
        self._numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self._formats = {each.format: number for each, number in self._numbers.items() if isinstance(each, Buffer)}

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, Packing):
            return *value.shape, self._formats[value.format]
        return self._numbers.get(value) if isinstance(value, Buffer | Size) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, parameters: tuple[Parameter, ...], backend: Backend) -> None:
        super().__init__(io.BytesIO(content))
        self._parameters, self._backend = parameters, backend

    def persistent_load(self, name: Any) -> object:
        if isinstance(name, int):
            return self._parameters[name]
        rows, columns, number = name
        weight = self._parameters[number]
        assert isinstance(weight, Buffer) and weight.format
        return self._backend.packing((rows, columns), weight.format)
