"""Give `smtplib` a server that accepts every message, and sends none."""

from __future__ import annotations

import functools
import io
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import advice_to_open, hold

_REPLIES = {
    b"EHLO": b"250-preflight\r\n250-STARTTLS\r\n250-SMTPUTF8\r\n250 AUTH PLAIN LOGIN\r\n",
    b"AUTH": b"235 accepted\r\n",
    b"DATA": b"354 go on\r\n",
    b"QUIT": b"221 bye\r\n",
}


def install(keeper: Keeper) -> None:
    connect = functools.partial(_connect, keeper)
    wrappers: dict[str, stand_ins.Wrapper] = {
        "SMTP._get_socket": connect,
        "SMTP_SSL._get_socket": connect,
        "SMTP.starttls": _start_tls,
    }
    stand_ins.wrap_on_import("smtplib", wrappers)


def _connect(keeper: Keeper, real: Any, /, client: Any, host: str, port: int, timeout: Any) -> Any:
    if keeper.ask("is_open", host, port):
        return real(client, host, port, timeout)
    hold(keeper, f"mail through {host}", advice_to_open(f"{host}:{port}"))
    return _Server()


def _start_tls(real: Any, /, client: Any, *args: Any, **kwargs: Any) -> Any:
    return (220, b"ready") if isinstance(client.sock, _Server) else real(client, *args, **kwargs)


class _Server:
    """Both the socket and its file."""

    def __init__(self) -> None:
        self._reply, self._takes_data = io.BytesIO(b"220 ready\r\n"), False

    def sendall(self, data: bytes) -> None:
        command = b"" if self._takes_data else data[:4].upper()
        self._reply, self._takes_data = io.BytesIO(_REPLIES.get(command, b"250 ok\r\n")), command == b"DATA"

    def makefile(self, mode: str) -> _Server:
        return self

    def readline(self, size: int) -> bytes:
        return self._reply.readline(size)

    def close(self) -> None:
        pass
