"""From what a user calls a model to a checkpoint: a folder, a GGUF file, or either on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Final

from bitlathe.checkpoints.adapted import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapted, adapter_settings, has_adapter
from bitlathe.checkpoints.byte_pairs import MERGES, VOCABULARY
from bitlathe.checkpoints.checkpoint import CONFIG, DESCRIPTION, TOKENIZER, TOKENIZER_CONFIG, Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.folder import GPTQ_CONFIG, Folder
from bitlathe.checkpoints.gguf import tags
from bitlathe.checkpoints.gguf.checkpoint import Gguf
from bitlathe.checkpoints.gguf.file import is_gguf
from bitlathe.checkpoints.gguf.parts import part_names
from bitlathe.checkpoints.hub import Repository
from bitlathe.checkpoints.shards import INDEX_FILE, weight_files
from bitlathe.errors import ModelError
from bitlathe.progress import Progress

_WORD: Final = r"\w[\w.-]{0,95}"
_TAG: Final = rf"(?::(?P<tag>{_WORD}))?"
_REVISION: Final = rf"(?:@(?P<revision>{_WORD}(?:/{_WORD}){{0,3}}))?"
_FILE: Final = rf"(?P<file>(?:{_WORD}/){{0,3}}\w[\w.+-]{{0,200}}\.gguf)"
_HUB_NAMES: Final = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<name>{_WORD}/{_WORD})/{_FILE}{_REVISION}",
        rf"(?P<name>{_WORD}/{_WORD})@(?P<revision>refs/pr/[0-9]+|{_WORD})/{_FILE}",  # As the Hub's own paths have it.
        rf"(?P<name>(?:{_WORD}/)?{_WORD})(?<!\.gguf){_TAG}{_REVISION}",
        rf"(?P<name>(?:{_WORD}/)?{_WORD})(?<!\.gguf){_REVISION}{_TAG}",
    )
]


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
    if "revision" in adapter and not os.path.exists(os.path.expanduser(name)):
        name += f"@{adapter.text('revision')}"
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
    folder, _, tag = path.rpartition(":")
    if os.path.isdir(folder) and re.fullmatch(_WORD, tag):
        return _in_folder(Path(folder), tag)
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _HUB_NAMES)), None)
    if match and isinstance(model, str) and (match["revision"] or not os.path.isdir(match["name"])):
        repository, parts = Repository(match["name"], match["revision"]), match.groupdict()
        progress(f"Finding {repository}", 0, 0)
        if "file" in parts:
            return _gguf_on_hub(repository, parts["file"], progress)
        return _on_hub(repository, parts["tag"], accept, progress)
    raise ModelError(
        f"there is no folder or file {name!r:.200}. Name a model's folder or GGUF file, or one on the Hub as "
        "owner/name, owner/name:Q4_K_M or owner/name/file.gguf, with @revision if need be."
    )


def _seems_gguf(path: Path) -> bool:
    """Whether a file has GGUF's suffix or magic. The suffix is enough, so that a damaged file is reported as such."""
    return path.suffix.lower() == ".gguf" or is_gguf(path)


def _is_transformers(files: list[str]) -> bool:
    """Whether some files are a model for transformers. A config is not enough, as GGUF files may come with one."""
    return CONFIG in files and any(file.endswith(".safetensors") and file != ADAPTER_WEIGHTS for file in files)


def _in_folder(folder: Path, tag: str | None = None) -> Checkpoint:
    paths = list(folder.glob("[!.]*"))
    if tag is None and _is_transformers([path.name for path in paths]):
        return Folder(folder)
    files = [path.name for path in paths if path.is_file() and _seems_gguf(path)]
    if tag is not None:  # Large models are published with a folder for each tag.
        files += (path.relative_to(folder).as_posix() for path in folder.glob("[!.]*/*.gguf"))
    return Gguf(folder / tags.choose(files, tag, str(folder))) if files or tag else Folder(folder)


def _on_hub(
    repository: Repository, tag: str | None, accept: Callable[[Checkpoint], object], progress: Progress
) -> Checkpoint:
    def ggufs(files: list[str]) -> list[str]:
        is_folder = tag is None and (ADAPTER_CONFIG in files or _is_transformers(files))
        return [] if is_folder else [file for file in files if file.endswith(".gguf")]

    if tag is None and (path := _downloaded_folder(repository)):
        return Folder(path)
    known = tags.matching(ggufs(repository.known_files()), tag)
    if len(known) == 1 and (path := repository.downloaded(part_names(known[0]))):
        return Gguf(path / known[0])
    if (files := ggufs(repository.files())) or tag:
        return _gguf_on_hub(repository, tags.choose(files, tag, str(repository)), progress)
    return _download_folder(repository, accept, progress)


def _downloaded_folder(repository: Repository) -> Path | None:
    if path := repository.downloaded([ADAPTER_CONFIG, ADAPTER_WEIGHTS, TOKENIZER_CONFIG, TOKENIZER]):
        return path
    described = [CONFIG, TOKENIZER_CONFIG]
    path = repository.downloaded([*described, TOKENIZER]) or repository.downloaded([*described, VOCABULARY, MERGES])
    return path if path and not has_adapter(path) and all(file.exists() for file in weight_files(path)) else None


def _download_folder(repository: Repository, accept: Callable[[Checkpoint], object], progress: Progress) -> Checkpoint:
    folder = Folder(repository.download([*DESCRIPTION, GPTQ_CONFIG, INDEX_FILE, ADAPTER_CONFIG], progress))
    if has_adapter(folder.path):
        adapter_settings(folder.path)
        weights = [ADAPTER_WEIGHTS]
    elif folder.has(CONFIG):
        accept(folder)
        folder.method()
        weights = [file.name for file in weight_files(folder.path)]
    else:
        raise ModelError(f"{repository} has neither {CONFIG} nor a GGUF file. Check its name.")
    old_tokenizer = [] if (folder.path / TOKENIZER).exists() else [VOCABULARY, MERGES]
    same_commit = Repository(repository.name, folder.path.name)  # The branch may have moved on meanwhile.
    return Folder(same_commit.download([*old_tokenizer, *weights], progress))


def _gguf_on_hub(repository: Repository, file: str, progress: Progress) -> Checkpoint:
    files = part_names(file)
    if path := repository.downloaded(files):
        return Gguf(path / file)
    listed = repository.files()
    if missing := [each for each in files if each not in listed]:
        choices = tags.listing(tags.matching((each for each in listed if each.endswith(".gguf")), None))
        raise ModelError(f"{repository} has no file {missing[0]}. Its GGUF models are: {choices or 'none'}.")
    return Gguf(repository.download(files, progress) / file)
