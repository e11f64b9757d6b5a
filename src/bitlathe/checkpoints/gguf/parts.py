"""A model that is split into `name-00001-of-00003.gguf` and so on. Only the first part has the model's metadata."""

import re
from pathlib import Path
from typing import Final

from bitlathe.checkpoints.gguf.file import File, read_file
from bitlathe.errors import ModelError

_PART: Final = re.compile(r"(.*-)[0-9]{5}(-of-([0-9]{5})[^/]*)", re.DOTALL)


def part_names(name: str) -> list[str]:
    """The file names of all the parts of a split model, given any one of them."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}{number:05}{match[2]}" for number in range(1, int(match[3]) + 1)] or [name]


def whole_name(name: str) -> str:
    """A part's file name without its number."""
    match = _PART.fullmatch(name)
    return match[1].removesuffix("-") + name[match.end(3) :] if match else name


def read_model(path: Path) -> File:
    """The file at `path` and its other parts, as one."""
    named = read_file(path)
    count = named.metadata.values.get("split.count") or 1  # Merging leaves a count of 0.
    if count == 1:
        return named
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count!r:.20} parts, but its name does not say which. "
            "Give the parts their names back, which end as in -00001-of-00003.gguf."
        )
    files = [named if each == path else read_file(each) for each in paths]
    for number, file in enumerate(files):
        if (file.metadata.values.get("split.no"), file.metadata.values.get("split.count")) != (number, count):
            raise ModelError(f"{paths[number]} is not part {number + 1} of {count}. Download the parts again.")
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    if not len(tensors) == sum(len(file.tensors) for file in files) == files[0].metadata.count("split.tensors.count"):
        raise ModelError(f"the parts of {path} do not hold each tensor once. Download them all again, from one place.")
    return File(files[0].metadata, tensors, tuple(part for file in files for part in file.parts))
