"""The folder beside an output in which calibration keeps its work, so that an interrupted run can go on."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Final, TypeVar
from zipfile import BadZipFile

import numpy as np

from bitlathe.checkpoints import layout
from bitlathe.checkpoints.shards import Raw
from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.elements import bfloat16
from bitlathe.ir.expr import Buffer
from bitlathe.llm.calibration.stages import Pipeline, Values

T = TypeVar("T")

_SUFFIX: Final = ".unfinished"
_MARK: Final = "bitlathe-calibration"  # A file that says whose folder it is, and holds the key of the run.
_SECONDS_PER_BYTE: Final = 1e-7  # Streams are kept only so often, which costs about a fiftieth of the time.
_DAMAGE: Final = (OSError, ValueError, KeyError, EOFError, BadZipFile)


@contextmanager
def workspace_for(output: Path, key: str) -> Iterator["Workspace"]:
    """What an earlier run with the same key has left, or else an empty one. It is removed if the block succeeds."""
    folder = output.with_name(output.name + _SUFFIX)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _MARK).is_file():
            raise ModelError(f"{folder} is needed for work in progress, and holds other files. Move them.")
        with (folder / _MARK).open("a+") as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ModelError(f"another process is making {output}. Wait for it, or name another folder.") from None
            if (folder / _MARK).read_text() != key:
                for stale in folder.glob("*.npz*"):
                    stale.unlink()
                mark.truncate(0)
                print(key, end="", file=mark, flush=True)
            yield Workspace(folder)
            shutil.rmtree(folder)
    except OSError as error:
        raise ModelError(f"cannot keep work in {folder}: {error.strerror or error}. Try another folder.") from error


class Workspace:
    """Each file is whole or absent, and has checksums."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._kept_at = folder, time.monotonic()
        self._recent = lru_cache(maxsize=4)(self._read)

    def remembered(self, name: str, compute: Callable[[], T]) -> T:
        """A value that JSON can hold, which is computed only if no earlier run did."""
        with suppress(*_DAMAGE):
            kept: T = json.loads(self._read(name)["json"].tobytes())
            return kept
        value = compute()
        self._write(name, {"json": np.frombuffer(json.dumps(value).encode(), np.uint8)})
        return value

    def keep_matrix(self, name: str, stored: Stored) -> None:
        contents = layout.contents("", stored, 0, stored.read(0, stored.shape[0]))
        self._write(name, {f"plane{part}": np.ascontiguousarray(items).view(np.uint8) for part, _, items in contents})

    def matrix(self, name: str, like: Stored) -> Stored:
        """A matrix that was kept. Its codes stay on disk until they are read."""

        def read(start: int, stop: int) -> Encoded:
            arrays = self._planes(name)

            def raw(part: str, plane: layout.Plane) -> Raw:
                return Raw(plane.dtype, (plane.items,), arrays[f"plane{part}"].ravel())

            return layout.open_planes(raw, "", like.format, like.shape).read(start, stop)

        channels = self._planes(name).get("plane.channels")
        return replace(like, read=read, channels=None if channels is None else channels.view(np.float16).copy)

    def keep_streams(self, pipeline: Pipeline, stage: int, streams: Sequence[Sequence[Values]]) -> None:
        """The values at the start of a stage, unless others were kept too lately for it to be worth the time."""
        nbytes = sum(array.nbytes for stream in streams for values in stream for array in values.values())
        if stage and time.monotonic() - self._kept_at >= nbytes * _SECONDS_PER_BYTE:
            numbers = {buffer: number for number, buffer in enumerate(_buffers(pipeline))}
            arrays = {
                f"{which} {sequence} {numbers[buffer]}": array.view(np.uint16) if array.dtype == bfloat16() else array
                for which, stream in enumerate(streams)
                for sequence, values in enumerate(stream)
                for buffer, array in values.items()
            }
            self._write("streams", arrays | {"stage": np.array([stage, len(streams), len(streams[0])])})
            self._kept_at = time.monotonic()

    def resumed(self, pipeline: Pipeline) -> tuple[int, list[list[Values]]] | None:
        """The last stage whose streams were kept, with those."""
        with suppress(*_DAMAGE):
            arrays, buffers = self._read("streams"), _buffers(pipeline)
            stage, count, length = arrays.pop("stage").tolist()
            streams = [[Values() for _ in range(length)] for _ in range(count)]
            for key, array in arrays.items():
                which, sequence, number = map(int, key.split())
                streams[which][sequence][buffers[number]] = (
                    array.view(bfloat16()) if array.dtype == np.uint16 else array
                )
            return stage, streams
        return None

    def _planes(self, name: str) -> dict[str, Array]:
        """A matrix is read a piece at a time, so the last few stay in memory."""
        try:
            return self._recent(name)
        except _DAMAGE as error:
            raise ModelError(f"the work kept in {self._folder} is damaged. Remove that folder.") from error

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.npz"

    def _read(self, name: str) -> dict[str, Array]:
        with self._path(name).open("rb") as file:
            return dict(np.load(file))

    def _write(self, name: str, arrays: Mapping[str, Any]) -> None:
        unfinished = self._path(name).with_suffix(".npz-part")
        with unfinished.open("wb") as file:
            np.savez(file, **arrays)
        os.replace(unfinished, self._path(name))


def _buffers(pipeline: Pipeline) -> list[Buffer]:
    """The network's buffers, in an order that every run agrees on."""
    operations = pipeline.net.graph.operations
    return [*dict.fromkeys(buffer for each in operations for buffer in (*each.reads, *each.writes))]
