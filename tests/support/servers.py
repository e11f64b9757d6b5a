"""A real server on loopback, in a thread of the test's own process."""

import threading
from contextlib import contextmanager

from bitlathe.llm.server.listen import Server, listen


@contextmanager
def serving(service, access, body_bytes):
    """Gives the port."""
    with listen("127.0.0.1", 0) as listener:
        server = Server(service, access, body_bytes)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
