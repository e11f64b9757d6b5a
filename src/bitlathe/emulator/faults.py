"""What can go wrong in an emulated kernel."""

from enum import StrEnum

from bitlathe.emulator.types import Array
from bitlathe.errors import BitlatheError


class Fault(StrEnum):
    REFUSED = "refused"  # The text is malformed, or uses something that the emulator or the target lacks.
    LAUNCH = "bad launch"
    TENSOR_MAP = "bad tensor map"
    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned"
    UNINITIALISED = "uninitialised"
    RACE = "race"
    MISSING_WAIT = "missing wait"
    MISSING_FENCE = "missing fence"
    DEADLOCK = "deadlock"
    UNDEFINED = "undefined behaviour"
    TRAP = "trap"


class EmulationError(BitlatheError):
    """A fault. Whoever finds it knows the thread; the line and the block are added on the way out."""

    def __init__(self, kind: Fault, detail: str, thread: int | None = None) -> None:
        super().__init__(kind, detail, thread)
        self.kind = kind
        self.detail = detail
        self.thread = thread
        self.block: tuple[int, ...] | None = None
        self.line: int | None = None
        self.text = ""

    def locate(self, line: int, text: str) -> None:
        self.line, self.text = line, text

    def __str__(self) -> str:
        places = {"line": self.line, "block": self.block, "thread": self.thread}
        where = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
        return f"{self.kind}{where and ' at '}{where}: {self.detail}" + (self.text and f"\n    {self.text}")


def refusal(detail: str) -> EmulationError:
    return EmulationError(Fault.REFUSED, detail)


def check_addresses(wrong: Array, kind: Fault, threads: Array, addresses: Array, problem: str) -> None:
    """Blame the first thread whose address is `wrong`."""
    if wrong.any():
        first = wrong.argmax()
        raise EmulationError(kind, f"address {int(addresses[first]):#x} {problem}.", int(threads[first]))


def check_alignment(threads: Array, addresses: Array, alignment: int) -> None:
    wrong = addresses & (alignment - 1) != 0
    check_addresses(wrong, Fault.MISALIGNED, threads, addresses, f"is not a multiple of {alignment}")
