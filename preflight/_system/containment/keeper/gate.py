"""Answer the kernel's questions, so that compiled code and other programs are held back as Python is."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import select
import socket
import struct
import sys
from pathlib import Path

from preflight._core import debug
from preflight._system.containment.holds import Hold, advice_to_open
from preflight._system.containment.keeper import seccomp
from preflight._system.containment.keeper.requests import Requests
from preflight._system.containment.keeper.seccomp import Call

_LONGEST_ADDRESS = 128
_GO_ON, _DONE, _REFUSED = None, 0, -errno.EACCES


def serve(listener: int, requests: Requests) -> None:
    """Return when the last filtered process has gone."""
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        if call := seccomp.receive(listener):
            result: int | None = _REFUSED
            with debug.suppress(Exception):  # its process has gone, or does not let its memory be read
                result = _result_of(call, requests)
            seccomp.answer(listener, call, result)


def _result_of(call: Call, requests: Requests) -> int | None:
    arguments = call.arguments
    if call.name == "reboot":
        requests.note(Hold("a reboot"))
        return _DONE
    if call.name in ("kill", "pidfd_send_signal"):
        target, number = ctypes.c_int(arguments[0]).value, ctypes.c_int(arguments[1]).value
        if call.name == "pidfd_send_signal":
            found = re.search(r"^Pid:\s*(\d+)", Path(f"/proc/{call.thread}/fdinfo/{target}").read_text(), re.MULTILINE)
            target = int(found[1]) if found else 0  # it has ended
        return _GO_ON if not number or requests.may_signal(target) else _DONE
    if call.name == "connect" and call.thread in requests.reading_threads:
        requests.reading_threads.remove(call.thread)
        return _GO_ON
    at, size = arguments[1:3] if call.name == "connect" else arguments[4:6]
    server = _closed_server(call.thread, seccomp.read_memory(call.thread, at, min(size, _LONGEST_ADDRESS)), requests)
    if server is None or requests.is_trusted(_process_of(call.thread)):
        return _GO_ON
    if call.name == "sendto":
        requests.note(Hold(f"a datagram to {server}", advice_to_open(server)))
        return arguments[2]
    # The C library connects datagram sockets only to learn a route, and does without.
    if not _protocol(call.thread, arguments[0]).startswith(b"UDP"):
        requests.note(Hold(f"a connection to {server}", advice_to_open(server), is_missed=True))
    return _REFUSED


def _closed_server(thread: int, address: bytes, requests: Requests) -> str | None:
    """Return the name of the server at a `struct sockaddr`, unless the script may talk to it."""
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_UNIX:
        is_abstract = address[2:3] == b"\0"
        path = os.fsdecode(b"@" + address[3:].rstrip(b"\0") if is_abstract else address[2:].partition(b"\0")[0])
        if not path.startswith(("/", "@")):
            folder, root = (os.readlink(f"/proc/{thread}/{name}") for name in ("cwd", "root"))
            path = os.path.normpath(os.path.join(folder.removeprefix(root.rstrip("/")) or "/", path))
        return None if requests.is_open_path(path) else path
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    (port,) = struct.unpack_from("!H", address, 2)
    host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24]).removeprefix("::ffff:")
    if requests.may_connect(host, port):
        return None
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _process_of(thread: int) -> int:
    return int(Path(f"/proc/{thread}/status").read_text().partition("\nTgid:")[2].split()[0])


def _protocol(thread: int, descriptor: int) -> bytes:
    return os.getxattr(f"/proc/{thread}/fd/{ctypes.c_int(descriptor).value}", "system.sockprotoname")
