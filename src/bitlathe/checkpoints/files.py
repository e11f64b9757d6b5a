"""Reading a model's files and a user's texts, with errors that name them."""

import json
import os
from pathlib import Path
from typing import Any

from bitlathe.errors import BitlatheError, ModelError


def read_text(path: Path) -> str:
    try:
        return _decode_text(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is cut off or is not UTF-8 text ({error.reason}). Download it again.") from error


def read_user_text(path: str | os.PathLike[str]) -> str:
    """A file that is no part of a model, so that no download would mend it."""
    try:
        return _decode_text(Path(os.path.expanduser(path)).read_bytes())
    except OSError as error:
        raise BitlatheError(f"cannot read {path}: {error.strerror}. Name a file of plain text.") from error
    except UnicodeDecodeError as error:
        raise BitlatheError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is cut off or is not JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{source} must hold a JSON object. Mend it, or download it again.")
    return content


def _decode_text(raw: bytes) -> str:
    """Any line ends, and UTF-8 or UTF-16 with or without a byte-order mark, as editors save them."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")


def unreadable(path: Path, error: OSError) -> ModelError:
    if isinstance(error, FileNotFoundError):
        return ModelError(f"{path} is missing. Download the whole model, or name its folder.")
    return ModelError(f"cannot read {path}: {error.strerror}.")
