"""The rules from ATen's operators to operations of a graph. Importing a file enters its rules in the table."""

from bitlathe.torch.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    bags,
    convolutions,
    dropout,
    elementwise,
    fills,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    scans,
    scatters,
    selection,
    shapes,
)
from bitlathe.torch.operators.table import RULES, Site

__all__ = ["RULES", "Site"]
