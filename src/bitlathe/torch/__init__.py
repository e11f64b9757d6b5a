"""Bitlathe for PyTorch. `torch.compile(model, backend="bitlathe")` itself needs no import."""

from bitlathe.torch.constants import refresh

__all__ = ["refresh"]
