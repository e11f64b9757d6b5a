"""The elements that are built in as data: GGUF's codebooks, and trellises for normally distributed values."""

import json
from importlib.resources import files
from typing import Any, Final

import numpy as np

from bitlathe.formats.codebooks import Codebook, Radix, Searched, Trellis
from bitlathe.formats.elements import TABLES, Element


def _named(name: str, entry: dict[str, Any]) -> Searched:
    """A codebook's vectors are written as digits, each of which picks one of its levels."""
    if "window" in entry:
        element: Searched = Trellis(entry["window"], entry["bits"])
    else:
        digits = np.frombuffer("".join(entry["vectors"]).replace(" ", "").encode(), np.uint8) - ord("0")
        vectors = np.take(entry["levels"], digits).reshape(-1, entry["length"])
        shifted = np.concatenate([vectors + shift for shift in entry.get("shifts", [0])])
        element = Codebook(shifted, signs=entry.get("signs"))
    element.name = name
    return element


_DATA: Final = json.loads(files(__package__).joinpath("built_in.json").read_bytes())

ELEMENTS: Final[dict[str, Element]] = {
    **TABLES,
    "trits": Radix(TABLES["ternary"].values),
    **{name: _named(name, _DATA.get(entry.get("like"), {}) | entry) for name, entry in _DATA.items()},
}
