"""The weights file: a header, then each constant, padded with zeros to the alignment.

The header is a mark of 8 bytes, the digest of the code as 16 characters, and the sum of all the words that follow it.
"""

from collections.abc import Iterable
from typing import BinaryIO, Final

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.runtime.memory import ALIGNMENT

MARK: Final = "BITLATHE"
HEADER_BYTES: Final = ALIGNMENT


def write_weights(file: BinaryIO, digest: str, constants: Iterable[Array]) -> None:
    total = 0
    file.seek(HEADER_BYTES)
    for constant in constants:
        raw = constant.reshape(-1).view(np.uint8)
        whole = len(raw) // ALIGNMENT * ALIGNMENT
        for part in (raw[:whole], np.pad(raw[whole:], (0, -len(raw) % ALIGNMENT))):
            file.write(part.data)
            total += int(part.view(np.uint64).sum(dtype=np.uint64))
    file.seek(0)
    file.write(((MARK + digest).encode() + (total % 2**64).to_bytes(8, "little")).ljust(HEADER_BYTES, b"\0"))
