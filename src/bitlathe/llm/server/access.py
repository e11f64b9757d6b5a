"""Who may use the server.

A web page can send a request to any address. It names its `Origin`, unless it has pointed its own domain at this
machine, and then that domain is the `Host`.
"""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Final
from urllib.parse import urlsplit

from bitlathe.errors import BitlatheError
from bitlathe.llm.server.errors import ApiError

_ANY: Final = "*"
_ORIGIN: Final = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+")


class Access:
    """The API key, and the host names and web origins that are allowed beside this machine's own names."""

    def __init__(self, key: str | None = None, hosts: Sequence[str] = (), origins: Sequence[str] = ()) -> None:
        if key is not None and (not key or key != key.strip()):
            raise BitlatheError("the API key is empty, or has a space at one end. Choose another, or leave it out.")
        if odd := [host for host in hosts if host != _ANY and (not _name(host) or {*"/*"} & {*host})]:
            raise BitlatheError(f"--allow-host is {odd[0]!r:.80}. Give a name such as llm.example.com, or '*'.")
        self._key, self._hosts = key, {*map(_name, (*hosts, "localhost", socket.gethostname()))}
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        if odd := [origin for origin in self.origins if not _ORIGIN.fullmatch(origin)]:
            raise BitlatheError(f"--allow-origin is {odd[0]!r:.80}. Give one such as http://localhost:3000, or '*'.")

    def check_sender(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not ({_ANY, _name(host)} & self._hosts or _is_address(_name(host))):
            message = f"the host {host!r:.80} is not allowed. Start the server with --allow-host to allow it."
            raise ApiError(message, "host_not_allowed", HTTPStatus.FORBIDDEN)
        if origin is not None and not {_ANY, origin} & {*self.origins}:
            message = f"the origin {origin!r:.80} is not allowed. Start the server with --allow-origin to allow it."
            raise ApiError(message, "origin_not_allowed", HTTPStatus.FORBIDDEN)

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        keys = given if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        is_right = (hmac.compare_digest(key.strip().encode("latin-1"), os.fsencode(self._key or "")) for key in keys)
        if self._key is not None and not any(is_right):
            message = "the API key is wrong or missing. Send it as `Authorization: Bearer KEY`, or as `X-Api-Key`."
            raise ApiError(message, "invalid_api_key", HTTPStatus.UNAUTHORIZED)


def _name(host: str) -> str:
    """A host's name in lower case and without its port, or "" if it has none."""
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""


def _is_address(name: str) -> bool:
    """Whether a host is an IP address. DNS rebinding needs a name, so every address is allowed."""
    with suppress(ValueError):
        return ipaddress.ip_address(name) is not None
    return False
