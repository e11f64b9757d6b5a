"""The tensors of a folder of safetensors files."""

import math
from pathlib import Path
from typing import Any, Final

from safetensors import SafetensorError, safe_open

from bitlathe.checkpoints.files import read_json
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Encoded
from bitlathe.formats.elements import bfloat16
from bitlathe.formats.format import BF16, F16, F32, Format

SINGLE_FILE: Final = "model.safetensors"
INDEX_FILE: Final = "model.safetensors.index.json"
_FORMATS: Final = {"F32": F32, "F16": F16, "BF16": BF16}


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise ModelError(f"{folder / INDEX_FILE} must map tensors to files in its own folder. Download it again.")
    return [folder / name for name in sorted(set(shards.values()))]


class Tensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = weight_files(folder)
        self._files: dict[str, Any] = {}
        for path in self._paths:
            file = _open(path)
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def main_format(self) -> Format | None:
        """The format of the largest tensor."""
        tensors = (file.get_slice(name) for name, file in self._files.items())
        largest = max(tensors, key=lambda tensor: math.prod(tensor.get_shape()), default=None)
        return None if largest is None else _FORMATS.get(largest.get_dtype())

    def identity(self) -> str:
        """Changes whenever the files do, and costs nothing to compute."""
        stats = ((path.resolve(), path.stat()) for path in self._paths)
        return repr([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for path, s in stats])

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        """A tensor that must exist and have this shape. None of its data is read yet."""
        if name not in self._files:
            raise ModelError(f"{self.folder} has no tensor {name}. Its config.json and its weights do not match.")
        tensor = self._files[name].get_slice(name)
        if tuple(tensor.get_shape()) != shape:
            raise ModelError(
                f"{name} has shape {tuple(tensor.get_shape())}, but {self.folder / 'config.json'} implies {shape}. "
                "Use the config that was published with these weights."
            )
        if tensor.get_dtype() not in _FORMATS:
            raise ModelError(f"{name} is stored as {tensor.get_dtype()}. Use a checkpoint in F32, F16 or BF16.")
        format = _FORMATS[tensor.get_dtype()]

        def read(start: int, stop: int) -> Encoded:
            bfloat16()  # Teaches NumPy the name by which safetensors asks for the type.
            return Encoded(format, tensor[start:stop] if len(shape) == 2 else tensor[:][None])

        return Stored(shape, format, read)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"{path} is missing. Download the whole model; its weights must be in safetensors files.")
    try:
        return safe_open(path, framework="np")
    except SafetensorError as error:
        raise ModelError(f"{path} is cut off or damaged ({error}). Delete it and download it again.") from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}.") from error
