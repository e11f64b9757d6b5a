"""Instructions for `replace`: a user's own, and those that a CPU's record has."""

import math
import re
from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any, Final

from bitlathe.errors import BitlatheError, KernelError, ScheduleError, TargetError
from bitlathe.frontends.kernels.tile import as_item
from bitlathe.frontends.kernels.values import as_values, describe
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Expr, Intrinsic, Load, Op, iota, unflatten
from bitlathe.ir.layout import spatial
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType, u32
from bitlathe.ir.walk import variables
from bitlathe.lang.trials import require_true
from bitlathe.schedule.primitives.replace import Meaning
from bitlathe.targets import instruction as records
from bitlathe.targets import ptx as assembly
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
        self._llvm, self._ptx = llvm, ptx
        self._meaning = Meaning(loops.name, operands, loops.body, cache(self._spelled))
        for text in filter(None, (llvm, ptx)):
            self._numbered(text, "{}", "")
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
        meaning = self._meaning
        if isinstance(target, Cpu) and target.emulator:
            return meaning.of
        if not (text := self._ptx if isinstance(target, Gpu) else self._llvm):
            kind = "ptx" if isinstance(target, Gpu) else "llvm"
            raise TargetError(f"{self} has no spelling for {target.name}. Give it one with {kind}=, or leave it out.")
        *operands, result = (*meaning.intrinsic.operands, meaning.intrinsic.result)
        if isinstance(target, Cpu):
            escaped = self._numbered(text, "\0{}\1", "out").replace("{", "{{").replace("}", "}}")
            spelling = escaped.replace("\0", "{").replace("\1", "}")
            call: Callable[..., Expr] = Intrinsic(meaning.name, tuple(operands), result, spelling, meaning.of)
        else:
            *words, word = map(self._in_registers, (*operands, result))
            inline = assembly.inline(" ".join(self._numbered(text, "#{}", "out").split()), *words, result=word)
            call = lambda *vectors: inline(*map(Expr.bitcast, vectors, words)).bitcast(result)  # noqa: E731
        require_true(meaning, call, target)
        return call

    def _numbered(self, text: str, form: str, result: str) -> str:
        names = {buffer.name: str(number) for number, buffer in enumerate(self._meaning.inputs)} | {_RESULT: result}
        used = set(_PLACEHOLDER.findall(text))
        if wrong := used - names.keys() or {_RESULT} - used:
            raise BitlatheError(
                f"the spelling of {self} is wrong about {{{min(wrong)}}}. It must define {{{_RESULT}}}, "
                f"and can use what the meaning reads: {', '.join(buffer.name for buffer in self._meaning.inputs)}."
            )
        return _PLACEHOLDER.sub(lambda found: form.format(names[found[1]]), text)

    def _in_registers(self, dtype: DType) -> DType:
        if dtype.nbytes % 4 or dtype.bits == 1 or (dtype.is_float and dtype.bits == 64):
            raise TargetError(f"{self} has an operand of {dtype}. For PTX, make each fill registers of 32 bits.")
        return dtype if dtype.bits >= 32 else u32.vector(dtype.nbytes // 4)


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
    own = (*cpu.family.instructions, *cpu.family.tall_instructions)
    return {each.name: each for each in own if not each.tiles and each.slots == 1 and each.saturation is None}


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
        if not isinstance(target, Cpu) or record not in _records(target).values():
            raise TargetError(f"{target.name} has no {record.name} of that width. Give `replace` this target.")
        return applied

    return Meaning(record.name, (sums, weights, activations), k.block(), spelled)
