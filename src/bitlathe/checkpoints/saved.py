"""Saving a model in Bitlathe's own format."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np

from bitlathe.checkpoints import layout
from bitlathe.checkpoints.adapted import Adapted, has_adapter
from bitlathe.checkpoints.assemble import as_matrix
from bitlathe.checkpoints.atomic import keep_access, publish, staging
from bitlathe.checkpoints.checkpoint import CONFIG, DESCRIPTION, TOKENIZER, Checkpoint
from bitlathe.checkpoints.files import parse_json, read_text
from bitlathe.checkpoints.methods import QUANTIZATION_KEYS
from bitlathe.checkpoints.open_file import OpenFile
from bitlathe.checkpoints.shards import SINGLE_FILE, read_header
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import check_codes
from bitlathe.formats.format import F32
from bitlathe.locks import fork_safe_lock
from bitlathe.progress import Progress, side_by_side

_JOB_ELEMENTS: Final = 1 << 22  # Small enough that an interrupt does not wait for it.
_FILES_KEY: Final = "bitlathe.files"  # In the metadata: the digests of the description files that a save wrote.


def check_destination(folder: str | os.PathLike[str]) -> Path:
    """Refuse a folder that a model cannot or must not be saved to. Returns its real path."""
    name = os.fspath(folder)
    try:
        path = Path(os.path.realpath(os.path.expanduser(name)))
        cause = _obstacle(path) if name else "the name is empty"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    if cause:
        raise ModelError(f"cannot save a model to {name!r:.200}: {cause}. Name a new folder.")
    return path


def check_save(
    folder: str | os.PathLike[str], source: Checkpoint, tensors: Mapping[str, Stored], overwrite: bool = False
) -> set[str]:
    """Refuse a save that would lose something. Returns the user's description files, which it must leave alone.

    With `overwrite`, it may replace its own source, and a file of the user's for which the source has another text.
    """
    path, description = check_destination(folder), _description(source)
    if not overwrite and _holds_weights_of(path, source) and _is_lossy(tensors, source):
        raise ModelError(
            f"{path} is the model being read, and saving would replace it with a merged or less exact copy. "
            "Name another folder, or pass --overwrite."
        )
    users = _users_files(path)
    changed = {file for file, text in description.items() if not _has_text(path / file, text)}
    if not overwrite and (replaced := sorted(users & changed)):
        raise ModelError(
            f"saving would replace {path / replaced[0]}, which may be your own work. "
            "Move it, name another folder, or pass --overwrite."
        )
    if changed & {CONFIG, TOKENIZER} and (strays := sorted(users - description.keys())):
        raise ModelError(
            f"{path / strays[0]} may be your own work, and would apply to the different model that is being saved. "
            "Move it, or name another folder."
        )
    return users - changed


def save_checkpoint(
    folder: str | os.PathLike[str],
    source: Checkpoint,
    tensors: Mapping[str, Stored],
    progress: Progress,
    threads: int = 1,
    overwrite: bool = False,
) -> int:
    """Write `tensors` with the description of `source`, all or nothing, and return the bytes that they take.

    They are read and written some rows at a time, on so many `threads`. `overwrite` is as for `check_save`.
    """
    path, kept = check_destination(folder), check_save(folder, source, tensors, overwrite)
    source.tensors.check_unused(tensors)
    contents = {file: text.encode() for file, text in _description(source).items() if file not in kept}
    digests = {file: hashlib.sha256(content).hexdigest() for file, content in contents.items()}
    metadata = layout.metadata(tensors) | {_FILES_KEY: json.dumps(digests, separators=(",", ":"))}
    try:
        with staging(path) as staged:
            for file, content in contents.items():
                (staged / file).write_bytes(content)
                if (path / SINGLE_FILE).exists() and not (path / file).exists():  # It is as private as the model.
                    keep_access(path / SINGLE_FILE, staged / file)
            size = _write_weights(staged / SINGLE_FILE, tensors, metadata, progress, threads)
            if check_save(path, source, tensors, overwrite) != kept:  # A long time may have passed.
                raise ModelError(f"the files in {path} changed while a model was being saved there. Try again.")
            publish(staged, path, {*DESCRIPTION, SINGLE_FILE} - kept)
    except OSError as error:
        raise ModelError(f"cannot save a model to {path}: {error.strerror or error}. Try another folder.") from error
    return size


def _obstacle(path: Path) -> str | None:
    if os.path.lexists(path):
        if not path.is_dir():
            return "it is a file"
        is_empty = not any(path.iterdir())
        if not is_empty and layout.VERSION_KEY not in _metadata_in(path):
            return "it holds files, and is not a model that Bitlathe saved"
        if has_adapter(path):
            return "it holds an adapter, which would be merged into the saved model"
        if path.is_mount() or (is_empty and path.samefile(".")):
            return "it would be replaced, and it is a mount point or the current folder"
    parent = next(parent for parent in path.parents if parent.exists())
    if not parent.is_dir():
        return f"{parent} is a file"
    locked = [each for each in (parent, path) if each.exists() and not os.access(each, os.W_OK | os.X_OK)]
    return f"{locked[0]} is not writable" if locked else None


def _metadata_in(folder: Path) -> dict[str, str]:
    with suppress(ModelError):
        return read_header(OpenFile(folder / SINGLE_FILE))[0]
    return {}


def _holds_weights_of(folder: Path, source: Checkpoint) -> bool:
    """Whether `folder` holds the weights that `source` reads, under any name or through a symbolic link."""
    path = source.base.path if isinstance(source, Adapted) else source.path
    owners = path, Path(os.path.realpath(path / SINGLE_FILE)).parent
    return folder.exists() and any(owner.exists() and owner.samefile(folder) for owner in owners)


def _is_lossy(tensors: Mapping[str, Stored], source: Checkpoint) -> bool:
    """Whether the source's weights could not be recovered from `tensors`. Merging an adapter loses its base's."""
    rounded = (each.format not in (F32, source.tensors.find(name, each.shape).format) for name, each in tensors.items())
    return isinstance(source, Adapted) or any(rounded)


def _users_files(folder: Path) -> set[str]:
    """The description files in a folder that are not just as the last save wrote them."""
    written = parse_json(_metadata_in(folder).get(_FILES_KEY, "{}"), folder / SINGLE_FILE)

    def is_ours(file: Path) -> bool:
        with suppress(OSError):
            return not file.is_symlink() and hashlib.sha256(file.read_bytes()).hexdigest() == written.get(file.name)
        return False

    return {file for file in DESCRIPTION if os.path.lexists(folder / file) and not is_ours(folder / file)}


def _has_text(file: Path, text: str) -> bool:
    with suppress(ModelError):
        return read_text(file) == text
    return False


def _description(source: Checkpoint) -> dict[str, str]:
    config = {key: value for key, value in source.config.values.items() if key not in QUANTIZATION_KEYS}
    config[QUANTIZATION_KEYS[0]] = layout.QUANTIZATION_CONFIG
    texts = {file: source.text(file) for file in DESCRIPTION if source.has(file)}
    return texts | {CONFIG: json.dumps(config, indent=2) + "\n"}


def _write_weights(
    path: Path, tensors: Mapping[str, Stored], metadata: dict[str, str], progress: Progress, threads: int
) -> int:
    """Write a safetensors file in parallel, each range of rows at its offset. The library would hold all in memory."""
    planes = {name: plane for each, stored in tensors.items() for name, plane in layout.planes(each, stored)}
    header: dict[str, Any] = {"__metadata__": metadata}
    size = 0
    for name, plane in sorted(planes.items(), key=lambda entry: -entry[1].item_bytes):  # So that all are aligned.
        extent = [size, size := size + plane.rows * plane.row_bytes]
        header[name] = {"dtype": plane.dtype, "shape": [plane.items], "data_offsets": extent}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    jobs, lock = [(name, *rows) for name, stored in tensors.items() for rows in _row_ranges(stored)], fork_safe_lock()

    with path.open("wb") as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)

        def write(name: str, start: int, stop: int) -> None:
            encoded = check_codes(tensors[name].read(start, stop), name)
            assert (encoded.format, encoded.shape) == (tensors[name].format, (stop - start, tensors[name].shape[-1]))
            for each, row, items in layout.contents(name, tensors[name], start, encoded):
                with lock:
                    file.seek(data_start + header[each]["data_offsets"][0] + row * planes[each].row_bytes)
                    file.write(np.ascontiguousarray(items).view(np.uint8).data)

        side_by_side([partial(write, *job) for job in jobs], threads, "Saving", progress)
    return size


def _row_ranges(stored: Stored) -> Iterator[tuple[int, int]]:
    rows, columns = shape = as_matrix(stored.shape)
    together = stored.format.rows_together(shape)
    step = together * max(_JOB_ELEMENTS // (together * columns), 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
