"""A small server that leaves nothing behind, whatever its clients do.

prometheus-client's own looks its host's name up as it starts, polls while idle, and cannot end the
connections that are open when it stops.
"""

import os
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import Any
from weakref import WeakSet

MOST_CLIENTS = 8
PATIENCE_S = 10.0

_open: "WeakSet[Listener]" = WeakSet()


class Listener:
    """Calls `handler(connection, address, self)` on a thread for each connection."""

    def __init__(self, host: str, port: int, handler: Callable[..., Any]) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self._socket = socket.create_server(address, family=family)
        self._socket.setblocking(False)
        self._wake, self._woken = socket.socketpair()
        self._handler = handler
        self._clients: dict[threading.Thread, socket.socket] = {}
        self._thread = threading.Thread(target=self._accept, name="uplift-exporter", daemon=True)
        self._thread.start()
        _open.add(self)

    def close(self) -> None:
        if self not in _open:
            return
        _open.discard(self)
        self._wake.send(b"x")
        self._thread.join()
        for thread in list(self._clients):
            self._drop(thread)
        self._release()

    def _release(self) -> None:
        for one in (self._socket, self._wake, self._woken, *self._clients.values()):
            one.close()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while all(key.fileobj is not self._woken for key, _ in selector.select()):
                try:
                    self._admit(*self._socket.accept())
                except (OSError, RuntimeError):  # out of files or threads, which may pass
                    sleep(0.1)

    def _admit(self, connection: socket.socket, address: Any) -> None:
        """The oldest client makes room, so that silent ones cannot keep Prometheus out."""
        self._clients = {t: c for t, c in self._clients.items() if t.is_alive()}
        if len(self._clients) >= MOST_CLIENTS:
            self._drop(next(iter(self._clients)))
        thread = threading.Thread(
            target=self._serve, args=(connection, address), name="uplift-scrape", daemon=True
        )
        thread.start()
        self._clients[thread] = connection

    def _drop(self, thread: threading.Thread) -> None:
        with suppress(OSError):
            self._clients.pop(thread).shutdown(socket.SHUT_RDWR)
        thread.join(PATIENCE_S)

    def _serve(self, connection: socket.socket, address: Any) -> None:
        # A client that hangs up or talks nonsense is nothing to print into the user's training.
        with connection, suppress(Exception):
            connection.settimeout(PATIENCE_S)
            self._handler(connection, address, self)


def _forget_in_child() -> None:
    """A loader's worker would otherwise hold the port, and answer nobody."""
    for listener in list(_open):
        listener._release()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
