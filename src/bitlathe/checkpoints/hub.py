"""Files from the Hugging Face Hub. Its client is slow to import, and a model on disk needs none of it."""

from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError
from bitlathe.progress import Progress, silent


def downloaded(name: str, files: list[str]) -> Path | None:
    """The model's folder in the client's cache, if it has all of `files`."""
    from huggingface_hub import try_to_load_from_cache

    try:
        first = try_to_load_from_cache(name, files[0])
    except ValueError:  # Not a valid name, which the download will say.
        return None
    if not isinstance(first, str):
        return None
    folder = Path(first).parents[files[0].count("/")]
    return folder if all((folder / file).exists() for file in files) else None


def download(name: str, files: list[str], progress: Progress) -> Path:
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
