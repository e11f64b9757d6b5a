"""The small text files beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError


def read_text(path: Path) -> str:
    """Any line ends, and UTF-8 or UTF-16 with or without a byte-order mark, as editors save them."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. Download the whole model, or name its folder.") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is cut off or is not UTF-8 text ({error.reason}). Download it again.") from error
    return text.replace("\r\n", "\n")


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is cut off or is not JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Mend it, or download it again.")
    return content
