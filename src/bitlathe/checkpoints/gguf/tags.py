"""Choosing one model among the GGUF files of a folder or a repository, by a tag such as Q4_K_M."""

import re
from collections.abc import Iterable
from typing import Final

from bitlathe.checkpoints.gguf.parts import whole_name
from bitlathe.errors import ModelError

# What is published beside a model: its projector for images, its importance matrix, and drafters for speculation.
_COMPANION: Final = re.compile(r"(?i)(mmproj[^/]*|imatrix[^/-]*|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*)$")
_DYNAMIC: Final = "UD-"  # It is part of a tag: UD-Q4_K_M is another mixture than Q4_K_M.
_MOST_LISTED: Final = 40


def matching(files: Iterable[str], tag: str | None) -> list[str]:
    """A file of each model that has `tag` among the words of its path, in any case. With no tag, of every model."""
    # In this order a whole file comes last, and so wins over its parts, and the first part wins over the rest.
    ordered = sorted(files, key=lambda file: (file != whole_name(file), file), reverse=True)
    found = {whole_name(file): file for file in ordered if not _COMPANION.search(file)}
    if tag is None:
        return [*found.values()]
    word = rf"(?<![^-._/]){re.escape(tag)}(?![^-./])"
    patterns = (re.compile(pattern, re.IGNORECASE) for pattern in (f"(?<!{_DYNAMIC}){word}", word))
    return next(filter(None, ([file for name, file in found.items() if each.search(name)] for each in patterns)), [])


def choose(files: list[str], tag: str | None, owner: str) -> str:
    """A file of the one model that `tag` names, among the GGUF `files` of the folder or repository `owner`."""
    if len(found := matching(files, tag)) == 1:
        return found[0]
    if not (choices := found or matching(files, None)):
        raise ModelError(f"{owner} holds no GGUF language model. Check its name{', or leave the tag out' * bool(tag)}.")
    problem = f"{'several GGUF models' if found else 'no GGUF model'}{f' with the tag {tag}' if tag else ''}"
    raise ModelError(f"{owner} holds {problem}. Name one of these, by a tag or by its file: {listing(choices)}.")


def listing(files: list[str]) -> str:
    return ", ".join(sorted(files)[:_MOST_LISTED]) + ", and more" * (len(files) > _MOST_LISTED)
