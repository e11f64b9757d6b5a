"""What is timed on a GPU, and the speeds that Bitlathe aims for on an H100."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

OURS: Final = "Bitlathe"
CUBLAS: Final = "cuBLAS f16"
SHAPES: Final = ((14336, 57344), (8192, 28672))  # N and K. Even in 3 bits, neither fits in an H100's L2 cache.
_EVERY_M: Final = (1, 16, 32, 128, 4096)
MAIN_FORMATS: Final = ("int4_g128", "f16")
OTHER_FORMATS: Final = ("nf4", "mxfp4", "fp8_e4m3", "int3_g128")
ROWS: Final = dict.fromkeys(MAIN_FORMATS, _EVERY_M) | dict.fromkeys(OTHER_FORMATS, (1, 16))

# A format, its values of M, and the least ratio to the speed of cuBLAS.
_GOALS: Final = (
    ("int4_g128", (1, 16), 3.0),
    ("int4_g128", (32,), 2.0),
    ("int4_g128", (4096,), 0.8),
    ("f16", _EVERY_M, 0.85),
)


def verdicts(times: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A goal must be met at each of its shapes. "met" is None if none fell short but some have no time."""
    ratios = {(each["format"], each["m"], each["n"], each["k"]): each["ratios"].get(CUBLAS) for each in times}
    results = []
    for format, rows, goal in _GOALS:
        found = [ratios.get((format, m, n, k)) for m in rows for n, k in SHAPES]
        worst = min((ratio for ratio in found if ratio is not None), default=None)
        met = False if worst is not None and worst < goal else None if None in found else True
        results.append({"format": format, "m": rows, "goal": goal, "worst": worst, "met": met})
    return results
