"""From what a user calls a model to a folder: a path, or a name on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from bitlathe.checkpoints.tensors import INDEX_FILE, weight_files
from bitlathe.errors import ModelError
from bitlathe.progress import Progress, silent

_HUB_NAME: Final = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_NEEDED: Final = ("config.json", "tokenizer.json", "tokenizer_config.json")
_DESCRIPTION: Final = (*_NEEDED, "generation_config.json", "special_tokens_map.json", "chat_template.jinja", INDEX_FILE)


def locate(model: str | os.PathLike[str], accept: Callable[[Path], object], progress: Progress) -> Path:
    """A model that is already here is used with no network. `accept` can refuse one before its weights are fetched."""
    name = os.fspath(model)
    path = os.path.expanduser(name)  # Unlike pathlib, os.path raises nothing for a name that cannot be a path.
    if os.path.isdir(path):
        return Path(path)
    if os.path.isfile(path):
        raise ModelError(f"{name} is a file. Name a folder with config.json and safetensors weights, or a Hub model.")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ModelError(f"there is no folder {name!r:.200}. Name a model's folder, or a Hub model as owner/name.")

    progress(f"Finding {name}", 0, 0)
    if folder := _downloaded(name):
        return folder
    folder = _download(name, list(_DESCRIPTION), progress)
    accept(folder)
    return _download(name, [file.name for file in weight_files(folder)], progress)


def _downloaded(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and a folder needs none of it.

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a valid name, which the download will say.
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all(path.exists() for path in (*weight_files(folder), *map(folder.joinpath, _NEEDED))) else None


def _download(name: str, files: list[str], progress: Progress) -> Path:
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[misc]
        """Passes the Hub client's byte counts on, and draws nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self.counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.counts_bytes:
                progress(f"Downloading {name}", int(self.n), int(self.total or 0))

    try:  # If nobody listens to `progress`, the client draws its own bars.
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=None if progress is silent else Reporter))
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(f"unknown model {name!r}: it is neither a folder nor on the Hub. Check its name.") from error
    except Exception as error:  # The client passes on whatever its HTTP and storage libraries raise.
        cause = error.__cause__ or error
        response = cause.response if isinstance(cause, errors.HfHubHTTPError) else None
        reason = f"HTTP {response.status_code}" if response else str(cause).strip().partition("\n")[0]
        raise ModelError(
            f"model {name!r} is not a folder, and cannot be downloaded ({reason}). Check its name and the network."
        ) from error
