"""Which registers belong to a warp group's unfinished wgmma operations, and which still need a wgmma.fence."""

from dataclasses import dataclass

from bitlathe.emulator.faults import EmulationError, Fault


@dataclass(frozen=True, slots=True)
class Wgmma:
    line: int
    shape: str
    accumulators: frozenset[int]
    inputs: frozenset[int]


@dataclass(frozen=True, slots=True)
class RegisterAccess:
    """What an instruction other than wgmma does to registers."""

    line: int
    registers: frozenset[int]
    results: frozenset[int]
    copied_from: int | None


class WarpGroup:
    def __init__(self) -> None:
        self._in_flight: dict[Wgmma, int] = {}  # When each was last issued.
        self._ever_fenced = False
        # Since the last fence:
        self._touched: dict[int, int] = {}  # Registers, and the lines that touched them.
        self._computed: set[int] = set()
        self._issued: set[Wgmma] = set()

    def touch(self, access: RegisterAccess) -> None:
        registers = access.registers
        for operation in self._in_flight:
            if not (registers.isdisjoint(operation.accumulators) and registers.isdisjoint(operation.inputs)):
                raise _still_in_use(operation)
        # LLVM copies tied operands just before the wgmma, even in Triton's kernels, and ptxas coalesces the copies.
        # So what matters is when the value was computed.
        if access.copied_from is None or access.copied_from in self._computed:
            self._touched.update(dict.fromkeys(registers, access.line))
            self._computed |= access.results

    def fence(self) -> None:
        self._ever_fenced = True
        self._touched.clear()
        self._computed.clear()
        self._issued.clear()

    def issue(self, new: Wgmma, time: int) -> None:
        if not self._ever_fenced:
            raise EmulationError(Fault.MISSING_FENCE, "a wgmma.fence must come before the first wgmma.")
        if self._touched and (touched := (new.accumulators | new.inputs).intersection(self._touched)):
            raise _unfenced(self._touched[min(touched)])
        for old in self._issued:
            if old.shape != new.shape and not old.accumulators.isdisjoint(new.accumulators):
                raise _unfenced(old.line)
        for old in self._in_flight:
            if not (old.accumulators.isdisjoint(new.inputs) and old.inputs.isdisjoint(new.accumulators)):
                raise _still_in_use(old)
        self._issued.add(new)
        self._in_flight[new] = time

    def retire(self, until: int) -> None:
        self._in_flight = {operation: time for operation, time in self._in_flight.items() if time > until}


def _still_in_use(operation: Wgmma) -> EmulationError:
    detail = f"this touches a register of the wgmma at line {operation.line}, which no wgmma.wait_group has covered."
    return EmulationError(Fault.MISSING_WAIT, detail)


def _unfenced(line: int) -> EmulationError:
    detail = f"line {line} touches a register of this wgmma, and no wgmma.fence comes between them."
    return EmulationError(Fault.MISSING_FENCE, detail)
