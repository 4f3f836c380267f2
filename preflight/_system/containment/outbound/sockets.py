"""Hold back Python's connections, datagrams and signals. Where the kernel asks the keeper too, this adds the line."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper, without_signals
from preflight._system.containment.holds import HeldBack, advice_to_open, hold

_is_for_http = ContextVar("is_for_http", default=False)
_SIGNALS_OF_ROUTINE = (signal.SIGCHLD, signal.SIGALRM)  # a slow connection must stay open to the others


@contextlib.contextmanager
def for_http() -> Iterator[None]:
    """Enclose an HTTP client, whose connections are let through because each of its requests is judged."""
    token = _is_for_http.set(True)
    try:
        yield
    finally:
        _is_for_http.reset(token)


class _Muted(socket.socket):
    """A datagram socket that was connected to a closed server. Scripts do that to learn their own address, too."""

    __slots__ = ()

    def send(self, data: Any, flags: int = 0) -> int:
        return len(data)

    def sendall(self, data: Any, flags: int = 0) -> None:
        pass


def install(keeper: Keeper) -> None:
    calls = _Calls(keeper)
    stand_ins.wrap_on_import("socket", {"socket.connect": calls.connect, "socket.connect_ex": calls.connect_ex})
    stand_ins.wrap_on_import("socket", {"socket.sendto": calls.sendto, "getaddrinfo": calls.getaddrinfo})
    stand_ins.wrap_on_import("os", {"kill": calls.kill, "killpg": calls.killpg})


class _Calls:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._names: dict[str, str] = {}  # by address, as the script has looked them up

    def getaddrinfo(self, real: Any, /, host: Any, *args: Any, **kwargs: Any) -> Any:
        found = real(host, *args, **kwargs)
        if isinstance(host, str):
            self._names.update((entry[4][0], host) for entry in found)
        return found

    def connect(self, real: Any, /, sock: socket.socket, address: Any) -> Any:
        is_datagram = sock.type == socket.SOCK_DGRAM
        server = None if _is_for_http.get() else self._closed_server(sock, address)
        if server and not is_datagram:
            held = hold(self._keeper, f"a connection to {server}", advice_to_open(server), is_missed=True)
            raise HeldBack(errno.EACCES, str(held))
        if server:
            hold(self._keeper, f"datagrams to {server}", advice_to_open(server))
            sock.__class__ = _Muted
        if server or _is_for_http.get():
            self._keeper.ask("reads", threading.get_native_id())
        with without_signals(_SIGNALS_OF_ROUTINE):
            return real(sock, address)

    def connect_ex(self, real: Any, /, sock: socket.socket, address: Any) -> int:
        try:
            return int(self.connect(real, sock, address))
        except HeldBack:
            return errno.EACCES

    def sendto(self, real: Any, /, sock: socket.socket, data: Any, *rest: Any) -> int:
        if rest and (server := self._closed_server(sock, rest[-1])):
            hold(self._keeper, f"datagrams to {server}", advice_to_open(server))
            return len(data)
        return int(real(sock, data, *rest))

    def kill(self, real: Any, /, target: int, number: int) -> None:
        if not number or target == os.getpid() or self._keeper.ask("may_signal", target):
            with without_signals(_SIGNALS_OF_ROUTINE):
                real(target, number)

    def killpg(self, real: Any, /, group: int, number: int) -> None:
        self.kill(lambda *_: real(group, number), -group, number)

    def _closed_server(self, sock: socket.socket, address: Any) -> str | None:
        """Return the name of the server, unless the script may talk to it."""
        if sock.family == socket.AF_UNIX and isinstance(address, str | bytes):
            path = os.fsdecode(address)
            path = f"@{path[1:]}" if path.startswith("\0") else os.path.abspath(path)
            # A loader's workers connect for each tensor that they send.
            return None if path.startswith(self._keeper.scratch) or self._keeper.ask("is_open_path", path) else path
        if sock.family not in (socket.AF_INET, socket.AF_INET6) or not isinstance(address, tuple) or len(address) < 2:
            return None
        host, port = os.fsdecode(address[0]), int(address[1])
        if self._keeper.ask("may_connect", host, port):
            return None
        host = self._names.get(host, host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
