"""From what a user calls a model to a checkpoint: a folder, a GGUF file, or either on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Final

from bitlathe.checkpoints import hub
from bitlathe.checkpoints.adapted import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapted, adapter_settings, has_adapter
from bitlathe.checkpoints.byte_pairs import MERGES, VOCABULARY
from bitlathe.checkpoints.checkpoint import CONFIG, DESCRIPTION, TOKENIZER, TOKENIZER_CONFIG, Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.folder import GPTQ_CONFIG, Folder
from bitlathe.checkpoints.gguf.checkpoint import Gguf
from bitlathe.checkpoints.gguf.file import is_gguf
from bitlathe.checkpoints.gguf.parts import part_names
from bitlathe.checkpoints.shards import INDEX_FILE, weight_files
from bitlathe.errors import ModelError
from bitlathe.progress import Progress

_WORD: Final = r"\w[\w.-]{0,95}"
_HUB_NAME: Final = re.compile(rf"({_WORD}/)?{_WORD}")
_HUB_GGUF: Final = re.compile(rf"({_WORD}/{_WORD})/((?:{_WORD}/){{0,3}}\w[\w.+-]{{0,200}}\.gguf)")


def locate(model: str | os.PathLike[str], accept: Callable[[Checkpoint], object], progress: Progress) -> Checkpoint:
    """Open a model, with no network if it is on disk. `accept` can refuse one before its weights are fetched."""
    found = _locate(model, accept, progress)
    is_local = os.path.isdir(path := os.path.expanduser(model))
    folder = Path(path) if is_local else found.path
    if not has_adapter(folder):
        return found
    settings = adapter_settings(folder)
    has_weights = isinstance(found, Gguf) or (found.has(CONFIG) and any(map(Path.exists, weight_files(folder))))
    # As in transformers, an adapter on the Hub goes on the model that it names. Weights beside it may be merged.
    return Adapted(folder, settings, found if is_local and has_weights else _base(settings, accept, progress))


def _base(adapter: Config, accept: Callable[[Checkpoint], object], progress: Progress) -> Checkpoint:
    name = adapter.text("base_model_name_or_path")
    adapter.require("revision", None, "main")
    try:
        base = _locate(name, accept, progress)
    except ModelError as error:
        raise ModelError(f"cannot open the base model that {adapter.source} names: {error}") from error
    if has_adapter(base.path):
        raise adapter.invalid("base_model_name_or_path", "a model with weights, and with no adapter of its own")
    return base


def _locate(model: str | os.PathLike[str], accept: Callable[[Checkpoint], object], progress: Progress) -> Checkpoint:
    """The folder or file itself, with no adapter applied."""
    name = os.fspath(model)
    path = os.path.expanduser(name)  # Unlike pathlib, os.path raises nothing for a name that cannot be a path.
    if os.path.isdir(path):
        return _in_folder(Path(path))
    if os.path.isfile(path):
        if _seems_gguf(Path(path)):
            return Gguf(Path(path))
        raise ModelError(f"{name} is a file, and not GGUF. Name the folder with config.json and the weights.")
    if isinstance(model, str):
        if (match := _HUB_GGUF.fullmatch(name)) and not os.path.isdir(match[1]):
            return _gguf_on_hub(match[1], match[2], progress)
        if _HUB_NAME.fullmatch(name) and not name.endswith(".gguf"):
            return _folder_on_hub(name, accept, progress)
    raise ModelError(
        f"there is no folder or file {name!r:.200}. Name a model's folder or GGUF file, or one on the Hub as "
        "owner/name or owner/name/file.gguf."
    )


def _seems_gguf(path: Path) -> bool:
    """Whether a file has GGUF's suffix or magic. The suffix is enough, so that a damaged file is reported as such."""
    return path.suffix.lower() == ".gguf" or is_gguf(path)


def _in_folder(folder: Path) -> Checkpoint:
    files = [] if os.path.lexists(folder / CONFIG) else sorted(folder.glob("[!.]*"))
    models = {part_names(path.name)[0]: path for path in files if path.is_file() and _seems_gguf(path)}
    if len(models) > 1:
        raise ModelError(f"{folder} holds several GGUF models ({', '.join(models):.200}). Name one of the files.")
    return Gguf(*models.values()) if models else Folder(folder)


def _folder_on_hub(name: str, accept: Callable[[Checkpoint], object], progress: Progress) -> Checkpoint:
    progress(f"Finding {name}", 0, 0)
    if path := hub.downloaded(name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS, TOKENIZER_CONFIG, TOKENIZER]):
        return Folder(path)
    described = [CONFIG, TOKENIZER_CONFIG]
    path = hub.downloaded(name, [*described, TOKENIZER]) or hub.downloaded(name, [*described, VOCABULARY, MERGES])
    if path and not has_adapter(path) and all(file.exists() for file in weight_files(path)):
        return Folder(path)
    folder = Folder(hub.download(name, [*DESCRIPTION, GPTQ_CONFIG, INDEX_FILE, ADAPTER_CONFIG], progress))
    if has_adapter(folder.path):
        adapter_settings(folder.path)
        weights = [ADAPTER_WEIGHTS]
    elif folder.has(CONFIG):
        accept(folder)
        folder.method()
        weights = [file.name for file in weight_files(folder.path)]
    else:
        raise ModelError(f"{name} has no {CONFIG}. If it holds GGUF files, name one, as in {name}/file.gguf.")
    old_tokenizer = [] if (folder.path / TOKENIZER).exists() else [VOCABULARY, MERGES]
    return Folder(hub.download(name, [*old_tokenizer, *weights], progress))


def _gguf_on_hub(name: str, file: str, progress: Progress) -> Checkpoint:
    progress(f"Finding {name}", 0, 0)
    files = part_names(file)
    path = (hub.downloaded(name, files) or hub.download(name, files, progress)) / file
    if not path.exists():
        raise ModelError(f"{name} has no file {file}. Check its name on the Hub.")
    return Gguf(path)
