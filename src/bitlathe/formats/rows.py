"""Making one quantised matrix from the rows of others, with every value unchanged."""

from collections.abc import Sequence

import numpy as np

from bitlathe.formats.codec import Array, Encoded, encoded_as
from bitlathe.formats.format import Format


def by_rows(format: Format) -> Format:
    """The format in which each row has its own copy of what `format` shares among rows, such as a tensor's scale."""
    parts = {role: by_rows(part) for role, part in format.parts.items()}
    return format.with_parts(format.group_width, parts) if parts else format


def take_rows(encoded: Encoded, rows: Array) -> Encoded:
    """Any of a matrix's rows, in any order. The result's format is `by_rows` of its own."""
    height = encoded.format.block(encoded.shape)[0]
    parts = {role: take_rows(part, rows // height) for role, part in encoded.parts.items()}
    return encoded_as(by_rows(encoded.format), encoded.codes[rows], parts, encoded.columns)


def concatenated(pieces: Sequence[Encoded]) -> Encoded:
    """Matrices of one format, whose rows share nothing, one below another."""
    parts = {role: concatenated([piece.parts[role] for piece in pieces]) for role in pieces[0].parts}
    return encoded_as(pieces[0].format, np.concatenate([piece.codes for piece in pieces]), parts, pieces[0].columns)
