"""`export`, and the writing of its three files."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bitlathe.checkpoints.atomic import is_of_another_kind, replace_files, staging
from bitlathe.errors import BitlatheError
from bitlathe.exporting import header, weights_file
from bitlathe.exporting.image import build_image
from bitlathe.exporting.subjects import Subject, of_function
from bitlathe.progress import Progress, silent
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import describe_cpu


class Files(NamedTuple):
    object: Path
    header: Path
    weights: Path


_SUFFIXES = (".o", ".h", ".weights")
_MARKS = ((b"\x7fELF", b"\xcf\xfa\xed\xfe"), (header.MARK.encode(),), (weights_file.MARK.encode(),))  # ELF or Mach-O.


def export(
    function: Callable[..., Any],
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    threads: int | None = None,
) -> Files:
    """Compile a function of arrays, or a PyTorch module, for a C program to call, and return the three files' paths.

    With a `path` of "build/net" they are build/net.o, build/net.h and build/net.weights. The function is called once,
    on stand-ins with the shapes and types of `example_inputs`. Any other array or weight that it uses is stored in the
    weights file. `target` is any CPU, and `threads` the number to schedule for; both default to this machine's.
    """
    if not isinstance(path, str | os.PathLike):
        raise BitlatheError(f"the path is of type {type(path).__name__}. Give a text such as 'build/net'.")
    cpu = cpu_for(target, threads)
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        from bitlathe.exporting.modules import of_module  # Nothing else needs PyTorch.

        return write_export(of_module(function, example_inputs), path, cpu, silent)
    return write_export(of_function(function, example_inputs), path, cpu, silent)


def cpu_for(target: str | None, threads: int | None) -> Cpu:
    return describe_cpu(target).with_cores(thread_count(threads))


def write_export(subject: Subject, path: str | os.PathLike[str], cpu: Cpu, progress: Progress) -> Files:
    """An earlier export stays as it is until all three of the new files are written."""
    stem = Path(os.path.expanduser(path))
    if os.fspath(path).endswith(os.sep) or os.path.isdir(stem):
        stem /= subject.name
    base = stem.stem if stem.suffix in _SUFFIXES else stem.name
    files, name = Files(*(stem.with_name(base + suffix) for suffix in _SUFFIXES)), header.prefix_for(base)
    with _replacing(files) as partial:
        image = build_image(subject, name, cpu, progress)
        partial.object.write_bytes(image.code)
        partial.header.write_text(header.header_text(subject, image, name, cpu), encoding="ascii")
        with partial.weights.open("wb") as file:
            weights_file.write_weights(file, image.digest, image.constants)
    return files


@contextmanager
def _replacing(files: Files) -> Iterator[Files]:
    try:
        foreign = [file for file, marks in zip(files, _MARKS, strict=True) if is_of_another_kind(file, marks)]
        if files.object.exists() and not (files.header.exists() and files.header.stat().st_size):
            foreign.append(files.object)
        if foreign:
            raise BitlatheError(f"{foreign[0]} exists, and is not from an export. Move it, or choose another name.")
        with staging(files.object) as staged:
            yield Files(*(staged / file.name for file in files))
            replace_files(staged, files[::-1])  # An object is known by its header, so it comes last.
    except OSError as error:
        raise BitlatheError(
            f"cannot write {files.object} and its files: {error.strerror}. Choose another path."
        ) from error
