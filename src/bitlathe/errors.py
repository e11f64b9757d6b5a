"""A user's mistakes, kept apart from the compiler's own bugs."""


class BitlatheError(ValueError):
    """An input that Bitlathe cannot use. The message names the cause and the remedy."""


class FormatError(BitlatheError):
    """A number format is unknown or cannot hold the given values."""


class ShapeError(BitlatheError):
    """Arrays do not fit together."""


class ExpressionError(BitlatheError):
    """An index expression is malformed, or does not match its sizes."""


class TargetError(BitlatheError):
    """A target is unknown or cannot run here."""


class DeviceError(BitlatheError):
    """A GPU's driver refused a call, or arrays are not on the device that is to use them."""


class DeviceMemoryError(BitlatheError, MemoryError):
    """A GPU has no room for an allocation."""


class ModelError(BitlatheError):
    """A model is missing, damaged or of a kind that is not implemented."""


class ContextError(BitlatheError):
    """A prompt is too long for a model or for its KV cache."""


class ScheduleError(BitlatheError):
    """A scheduling step would change what a kernel computes."""


class KernelError(BitlatheError):
    """A user's kernel is wrong. The message ends with the line that is at fault, if that is known."""

    def __init__(self, reason: str, source: object = None) -> None:
        super().__init__(reason if source is None else f"{reason}\n    {source}")
        self.reason, self.source = reason, source


class InvalidIRError(Exception):
    """The compiler built IR that breaks its own rules."""
