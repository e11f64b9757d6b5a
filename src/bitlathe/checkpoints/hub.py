"""Files from the Hugging Face Hub. Its client is slow to import, and a model on disk needs none of it."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError
from bitlathe.progress import Progress, silent


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    revision: str | None = None  # A branch, a tag or a commit.

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def downloaded(self, files: list[str]) -> Path | None:
        """The model's folder in the client's cache, if it has all of `files`."""
        from huggingface_hub import try_to_load_from_cache

        try:
            first = try_to_load_from_cache(self.name, files[0], revision=self.revision)
        except ValueError:  # Not a valid name, which the download will say.
            return None
        if not isinstance(first, str):
            return None
        folder = Path(first).parents[files[0].count("/")]
        return folder if all((folder / file).exists() for file in files) else None

    def known_files(self) -> list[str]:
        """Its files, with no network: those that it had at the last download, or else those in the client's cache."""
        from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

        try:
            return [file.path for file in get_cached_repo_tree(self.name, revision=self.revision)]
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            pass
        try:
            folder = Path(snapshot_download(self.name, revision=self.revision, local_files_only=True))
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return []
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def files(self) -> list[str]:
        """Its files as they are now or, if the Hub does not say, as they were."""
        from huggingface_hub import HfApi

        try:  # With no network, `list_repo_files` would go on trying for half a minute.
            return [file.rfilename for file in HfApi().model_info(self.name, revision=self.revision).siblings or ()]
        except Exception as error:
            if known := self.known_files():
                return known
            raise self._failure(error) from error

    def download(self, files: list[str], progress: Progress) -> Path:
        """The model's folder, with those of `files` that it has. The folder is named after its commit."""
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        name = self.name

        class Reporter(tqdm):  # type: ignore[misc]
            """Passes the Hub client's byte counts on, and draws nothing."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})
                self.counts_bytes = options.get("unit") == "B"

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self.counts_bytes:
                    progress(f"Downloading {name}", int(self.n), int(self.total or 0))

        bars = None if progress is silent else Reporter  # If nobody listens to `progress`, the client draws its own.
        patterns = [*map(glob.escape, files)]
        try:
            return Path(snapshot_download(name, revision=self.revision, allow_patterns=patterns, tqdm_class=bars))
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ModelError:
        """The message for an error of the client, which passes on whatever its HTTP and storage libraries raise."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return ModelError(f"{self.name} is gated. Accept its terms on the Hub, then run `hf auth login`.")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return ModelError(f"unknown model {self.name!r}: it is neither a folder nor on the Hub. Check its name.")
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelError(f"{self.name} has no revision {self.revision!r}. Name a branch, a tag or a commit of it.")
        causes = error, error.__cause__
        status = next((each.response.status_code for each in causes if isinstance(each, errors.HfHubHTTPError)), None)
        reason = f"HTTP {status}" if status else str(error.__cause__ or error).strip().partition("\n")[0]
        return ModelError(
            f"model {str(self)!r} is not a folder, and cannot be downloaded ({reason}). Check its name and the network."
        )
