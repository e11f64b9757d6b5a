"""Instructions for `replace`: a user's own, and those that a CPU's record has."""

import math
import re
from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any, Final

from bitlathe.backends.registry import backend_for
from bitlathe.errors import BitlatheError, KernelError, ScheduleError, TargetError
from bitlathe.frontends.kernels.tile import as_item
from bitlathe.frontends.kernels.values import as_values, describe
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Expr, Load, Op, iota, unflatten
from bitlathe.ir.layout import spatial
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import variables
from bitlathe.lang.trials import require_true
from bitlathe.schedule.primitives.replace import Meaning
from bitlathe.targets import instruction as records
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import describe_cpu
from bitlathe.targets.nvidia import Gpu

_RESULT: Final = "result"
_PLACEHOLDER: Final = re.compile(r"\{(\w+)\}")


class Instruction:
    """A user's own instruction. Give it to `replace`, or call it in a kernel on tiles of its operands' types."""

    def __init__(self, function: Callable[..., Any], loops: Kernel, llvm: str | None, ptx: str | None) -> None:
        operands = tuple(each for each in loops.parameters if isinstance(each, Buffer))
        if not loops.body or any(variables(*each.shape) or each.name == _RESULT for each in operands):
            raise BitlatheError(
                f"{loops.name} needs a body, and operands of fixed shapes, none of them named {_RESULT}."
            )
        self._meaning = Meaning(loops.name, operands, loops.body, cache(self._spelled))
        self._spellings = {kind: self._numbered(text) for kind, text in {"llvm": llvm, "ptx": ptx}.items() if text}
        update_wrapper(self, function)

    def __call__(self, *operands: Any) -> None:
        meaning, vectors = self._meaning, dict[Buffer, tuple[Load | None, Expr]]()
        if len(operands) != len(meaning.operands):
            raise KernelError(f"{self} takes {len(meaning.operands)} operands, not {len(operands)}.")
        for buffer, values in zip(meaning.operands, map(as_values, map(as_item, operands)), strict=True):
            if (values.dtype, values.shape) != (buffer.dtype, buffer.shape):
                raise KernelError(
                    f"{buffer.name} must be {buffer.dtype}{list(buffer.extents)}, not {describe(values)}."
                )
            point = unflatten(iota(count := math.prod(buffer.extents)), buffer.shape)
            place = None if values.place is None else simplify(values.at(point, values.place))
            vectors[buffer] = place, simplify(values.at(point, values.expr)).broadcast(count)
        if (place := vectors[meaning.output][0]) is None:
            raise KernelError(f"{self} writes {meaning.output.name}, so that must be memory. Pass a slice of an array.")
        writer().store(place, meaning.intrinsic(*(vectors[buffer][1] for buffer in meaning.inputs)))

    def __repr__(self) -> str:
        return self._meaning.name

    def _spelled(self, target: Cpu | Gpu) -> Callable[..., Expr]:
        backend = backend_for(target)
        if backend.runs_meanings:
            return self._meaning.of
        if (kind := backend.spelling) not in self._spellings:
            raise TargetError(f"{self} has no spelling for {target.name}. Give it one with {kind}=, or leave it out.")
        call = backend.spelled(self._meaning.intrinsic, self._spellings[kind])
        require_true(self._meaning, call, target)
        return call

    def _numbered(self, text: str) -> str:
        """A spelling with each operand's number in the place of its name."""
        names = {buffer.name: str(number) for number, buffer in enumerate(self._meaning.inputs)} | {_RESULT: "out"}
        used = set(_PLACEHOLDER.findall(text))
        if wrong := used - names.keys() or {_RESULT} - used:
            raise BitlatheError(
                f"the spelling of {self} is wrong about {{{min(wrong)}}}. It must define {{{_RESULT}}}, "
                f"and can use what the meaning reads: {', '.join(buffer.name for buffer in self._meaning.inputs)}."
            )
        return _PLACEHOLDER.sub(lambda found: f"{{{names[found[1]]}}}", text)


def meaning_of(given: Instruction | str, target: str | None) -> Meaning:
    if isinstance(given, Instruction):
        return given._meaning
    cpu = describe_cpu(target)
    if given not in (known := _records(cpu)):
        raise ScheduleError(
            f"{cpu.name} has no instruction {given!r}. Use one of {', '.join(known)}, name another target, "
            "or pass your own to `Schedule.from_json`."
        )
    return _meaning_of_record(known[given])


def _records(cpu: Cpu) -> dict[str, records.Instruction]:
    """A CPU's instructions that `replace` can take: those on vector registers whose sums do not saturate."""
    return {
        each.name: each for each in cpu.instructions if not each.tiles and each.slots == 1 and each.saturation is None
    }


@cache
def _meaning_of_record(record: records.Instruction) -> Meaning:
    k, parts = Builder(), (record.sums, record.weights, record.activations)
    shapes = (record.height, record.rows), (record.rows, record.depth), (record.height, record.depth)
    names = ("sums", "weights", "activations")
    sums, weights, activations = (array(n, p.element, *shape) for n, p, shape in zip(names, parts, shapes, strict=True))
    for m in k.serial(record.height):
        for n in k.serial(record.rows):
            for step in k.serial(record.depth):
                term = activations[m, step].cast(sums.dtype) * weights[n, step].cast(sums.dtype)
                k.store(sums[m, n], term, Op.ADD)

    def applied(*vectors: Expr) -> Expr:
        wide = (vector.broadcast(max(vector.lanes, 2)) for vector in vectors)
        operands = (part.arranged([x], spatial(*shape)) for part, x, shape in zip(parts, wide, shapes, strict=True))
        return record.sums.rows(record.apply(*operands))

    def spelled(target: Cpu | Gpu) -> Callable[..., Expr]:
        if record not in target.instructions:
            raise TargetError(f"{target.name} has no {record.name} of that width. Give `replace` this target.")
        return applied

    return Meaning(record.name, (sums, weights, activations), k.block(), spelled)
