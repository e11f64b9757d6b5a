"""Bitlathe for PyTorch. `torch.compile(model, backend="bitlathe")` itself needs no import."""

from bitlathe.torch.constants import refresh
from bitlathe.torch.quantize import quantize

__all__ = ["quantize", "refresh"]
