"""LLVM text for accesses to memory."""

from functools import lru_cache
from typing import Final, Protocol

from bitlathe.codegen.llvm_text import FunctionText, mangled
from bitlathe.ir import expr as e
from bitlathe.ir.affine import Sum, lane_stride, run_alignment, run_start
from bitlathe.ir.expr import Buffer, Expr, Memory
from bitlathe.ir.types import DType, boolean, i32, i64, llvm_type

_SHORT_STRIDES: Final = (-1, 2, 3)
ADDRESS_SPACES: Final = {Memory.GLOBAL: "ptr addrspace(1)", Memory.SHARED: "ptr addrspace(3)"}  # A GPU's.


class Values(Protocol):
    """Writes the expressions that an access holds: its index, its mask and its data."""

    def value(self, expr: Expr) -> str | int: ...
    def text(self, expr: Expr) -> str: ...
    def typed(self, expr: Expr, lanes: int) -> str: ...


class MemoryEmitter:
    def __init__(self, out: FunctionText, values: Values, on_gpu: bool) -> None:
        self.out, self._values, self._on_gpu = out, values, on_gpu
        self.pointers: dict[Buffer, str] = {}
        self._loaded: dict[Memory, dict[str, str]] = {}

    def may_differ(self) -> None:
        self._loaded = {}

    def load(self, place: e.Load, dtype: DType) -> str:
        type = llvm_type(dtype)
        if not self._on_gpu and (picked := _from_whole_vectors(place)) is not None:
            return self._values.text(picked)
        if elements := _strided_elements(place):
            vector = "poison"
            for lane, element in enumerate(elements):
                vector = self.out.pure(f"insertelement {type} {vector}, {self._values.typed(element, 1)}, i32 {lane}")
            return vector
        if not self._on_gpu and _may_be_index(place):
            pointer = self.address(place.buffer, place.indices[0], hoist=True)
            if index := self.out.invariant_load(f"load {type}, ptr {pointer}, align {self._alignment(place)}"):
                return index
        pointer, is_contiguous = self._pointer(place)
        if is_contiguous and place.mask is None:
            instruction = f"load {type}, {pointer}, align {self._alignment(place)}"
        elif is_contiguous and place.mask is not None and place.mask.lanes == 1 and not self._on_gpu:
            instruction = f"load {type}, ptr {self._or_zeros(pointer, place.mask, dtype)}, align 1"
        elif place.lanes == 1:  # LLVM masks only vectors.
            instruction = f"call <1 x {type}> {self._masked_call(place, pointer, 'load')}"
            return self.out.pure(f"extractelement <1 x {type}> {self.out.define(instruction)}, i32 0")
        else:
            instruction = f"call {type} {self._masked_call(place, pointer, 'load' if is_contiguous else 'gather')}"
        if place.buffer.memory is Memory.REGISTER:
            return self.out.define(instruction)
        loaded = self._loaded.setdefault(place.buffer.memory, {})
        if instruction not in loaded:
            loaded[instruction] = self.out.define(instruction)
        return loaded[instruction]

    def store(self, place: e.Load, value: Expr) -> None:
        self._write(place, value)
        self._loaded.pop(place.buffer.memory, None)  # Memories of different kinds never overlap.

    def _write(self, place: e.Load, value: Expr) -> None:
        data = self._values.typed(value, place.lanes)
        if elements := _strided_elements(place):
            for lane, element in enumerate(elements):
                scalar = self.out.pure(f"extractelement {data}, i32 {lane}")
                pointer, _ = self._pointer(element)
                self.out.line(f"store {llvm_type(element.dtype)} {scalar}, {pointer}, align {self._alignment(place)}")
            return
        pointer, is_contiguous = self._pointer(place)
        if is_contiguous and place.mask is None:
            self.out.line(f"store {data}, {pointer}, align {self._alignment(place)}")
        else:
            data = self._as_vector(value, place.lanes)
            self.out.line(
                f"call void {self._masked_call(place, pointer, 'store' if is_contiguous else 'scatter', data)}"
            )

    def address(self, buffer: Buffer, index: Expr, hoist: bool = False) -> str:
        """Terms are added from the outermost loop inwards. The constant comes last, and is free as a displacement."""
        total, pointer, element = Sum.of(index), self.pointers[buffer], llvm_type(buffer.dtype)
        displacement = total.constant
        offsets: dict[int, str] = {}
        for term, weight in total.terms.items():
            value = self._values.value(term)
            if isinstance(value, int):
                displacement += value * weight
                continue
            scaled = value if weight == 1 else self.out.pure(f"mul nsw i64 {value}, {weight}", hoist=True)
            if others := offsets.get(depth := self.out.depth(value)):
                scaled = self.out.pure(f"add nsw i64 {others}, {scaled}", hoist=True)
            offsets[depth] = scaled
        for depth in sorted(offsets):
            pointer = self.out.pure(f"getelementptr {element}, ptr {pointer}, i64 {offsets[depth]}", hoist=True)
        displaced = f"getelementptr {element}, ptr {pointer}, i64 {displacement}"
        return self.out.pure(displaced, hoist) if displacement else pointer

    def integer_address(self, element: e.Load) -> str:
        pointer = f"ptr {self.address(element.buffer, element.indices[0])}"
        if self._on_gpu and (space := ADDRESS_SPACES.get(element.buffer.memory)):
            pointer = f"{space} {self.out.pure(f'addrspacecast {pointer} to {space}')}"
        return self.out.pure(f"ptrtoint {pointer} to i64")

    def _pointer(self, place: e.Load) -> tuple[str, bool]:
        """One typed pointer if the lanes are contiguous, else a vector of them."""
        buffer, (index,) = place.buffer, place.indices
        if place.lanes == buffer.dtype.lanes:
            return f"ptr {self.address(buffer, index)}", True
        if (first := run_start(index)) is not None:
            return f"ptr {self.address(buffer, first)}", True
        offsets = self._values.typed(index, place.lanes)
        pointers = self.out.pure(f"getelementptr {llvm_type(buffer.dtype)}, ptr {self.pointers[buffer]}, {offsets}")
        return f"<{place.lanes} x ptr> {pointers}", False

    def _alignment(self, place: e.Load) -> int:
        return max(place.dtype.scalar.nbytes, _proven_alignment(place) if self._on_gpu else 1)

    def _masked_call(self, place: e.Load, pointer: str, name: str, data: str | None = None) -> str:
        pointer_type, _, address = pointer.rpartition(" ")
        mask = self._as_vector(e.lift(1, boolean) if place.mask is None else place.mask, place.lanes)
        arguments = f"{pointer_type} align {self._alignment(place)} {address}, {mask}"
        vector = f"<{place.lanes} x {llvm_type(place.dtype.scalar)}>"
        arguments = f"{data}, {arguments}" if data else f"{arguments}, {vector} zeroinitializer"
        suffix = "p0" if pointer_type == "ptr" else f"v{place.lanes}p0"
        return f"@llvm.masked.{name}.v{place.lanes}{mangled(place.dtype.scalar)}.{suffix}({arguments})"

    def _as_vector(self, value: Expr, lanes: int) -> str:
        typed, vector = self._values.typed(value, lanes), f"<1 x {llvm_type(value.dtype)}>"
        return typed if lanes > 1 else f"{vector} {self.out.pure(f'insertelement {vector} poison, {typed}, i32 0')}"

    def _or_zeros(self, pointer: str, condition: Expr, dtype: DType) -> str:
        """Where all lanes share one condition, choosing an address is cheaper than a branch or a masked load."""
        zeros = f"@zeros.{dtype.nbytes}"
        self.out.declarations[f"{zeros} = private constant [{dtype.nbytes} x i8] zeroinitializer, align 64"] = None
        return self.out.pure(f"select {self._values.typed(condition, 1)}, {pointer}, ptr {zeros}", hoist=True)


def _may_be_index(place: e.Load) -> bool:
    return place.dtype in (i32, i64) and place.mask is None and place.buffer.memory is Memory.GLOBAL


@lru_cache(maxsize=1 << 10)
def _strided_elements(place: e.Load) -> tuple[e.Load, ...]:
    """Lanes a constant apart are cheaper one by one, each at a displacement, than by a vector of addresses."""
    form = lane_stride(place.indices[0]) if place.mask is None and place.indices[0].lanes > 1 else None
    if form is None or form[1] == 1:
        return ()
    return tuple(place.buffer[form[0] + lane * form[1]] for lane in range(place.lanes))


@lru_cache(maxsize=1 << 10)
def _from_whole_vectors(place: e.Load) -> Expr | None:
    """Lanes that lie close together are picked from the vectors that cover them. The last ends at the last lane."""
    lanes, form = place.lanes, lane_stride(place.indices[0])
    if form is None or form[1] not in _SHORT_STRIDES or place.mask is not None or lanes < 4:
        return None
    base, stride = form
    wanted = [lane * stride for lane in range(lanes)]
    last = max(wanted) - lanes + 1
    starts = [*range(min(wanted), last, lanes), last]
    covered = [start + lane for start in starts for lane in range(lanes)]
    return e.pick([place.buffer[base + start + e.iota(lanes)] for start in starts], map(covered.index, wanted))


@lru_cache(maxsize=1 << 10)
def _proven_alignment(place: e.Load) -> int:
    """A GPU reads a vector in one piece only if it is aligned."""
    return run_alignment(place.buffer, place.indices[0])
