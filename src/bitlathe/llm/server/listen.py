"""The listening socket, and the uvicorn server on it."""

import asyncio
import errno
import socket
from typing import Final

import uvicorn

from bitlathe.errors import BitlatheError
from bitlathe.llm.server.access import Access
from bitlathe.llm.server.app import create_app
from bitlathe.llm.server.service import Service

_GRACE_SECONDS: Final = 1  # For clients that have stalled, when the server stops.
_UNREAD_SECONDS: Final = 60  # A client that takes nothing of its answer for so long loses its place in the queue.


def listen(host: str, port: int) -> socket.socket:
    """Bind a listening socket. Connections wait in its backlog until a server takes it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BitlatheError(f"port {port} of {host} is in use. Choose another with --port.") from error
        raise BitlatheError(f"cannot listen on {host}, port {port}: {error}. Check --host and --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it. Tokens are small writes.
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Only Linux has it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
    return listener


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access, body_bytes: int) -> None:
        app, self._service = create_app(service, access, body_bytes), service
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.close()  # Or else uvicorn would wait for every answer.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """Abort every connection, as if its client had left. Uvicorn's own timeout would log a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
