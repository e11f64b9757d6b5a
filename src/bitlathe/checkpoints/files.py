"""Reading a model's files and a user's texts, with errors that name them."""

import json
import os
from pathlib import Path
from typing import Any

from bitlathe.errors import BitlatheError, ModelError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_text(path: Path) -> str:
    return model_text(read_bytes(path), path)


def model_text(raw: bytes, path: Path) -> str:
    """The text of one of a model's files."""
    try:
        return _decode_text(raw)
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is cut off or is not UTF-8 text ({error.reason}). Download it again.") from error


def read_user_text(path: str | os.PathLike[str]) -> str:
    try:
        return user_text(Path(os.path.expanduser(path)).read_bytes(), path)
    except OSError as error:
        raise BitlatheError(f"cannot read {path}: {error.strerror}. Name a file of plain text.") from error


def user_text(raw: bytes, source: object) -> str:
    """Decode a user's prompt or corpus. Unlike a model's file, a bad one is not mended by downloading it again."""
    try:
        text = _decode_text(raw)
    except UnicodeDecodeError as error:
        raise BitlatheError(f"{source} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if "\0" in text or "\u0a00" in text:  # Neither is a letter. They are what misread UTF-16 has for its line ends.
        raise BitlatheError(f"{source} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is cut off or is not JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{source} must hold a JSON object. Mend it, or download it again.")
    return content


def _decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and turn CRLF into LF."""
    return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is cut off or damaged: {cause}. Delete it and download it again.")


def unreadable(path: Path, error: OSError) -> ModelError:
    if isinstance(error, FileNotFoundError):
        return ModelError(f"{path} is missing. Download the whole model, or name its folder.")
    return ModelError(f"cannot read {path}: {error.strerror}.")
