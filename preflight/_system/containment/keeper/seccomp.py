"""Have the kernel ask before a process, or any that it starts, connects, sends a datagram or signals."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
import sys
from dataclasses import dataclass

# From linux/audit.h and each architecture's table of system calls.
_ARCHITECTURES = {
    "x86_64": (0xC000003E, {"seccomp": 317, "connect": 42, "sendto": 44, "kill": 62, "reboot": 169}),
    "aarch64": (0xC00000B7, {"seccomp": 277, "connect": 203, "sendto": 206, "kill": 129, "reboot": 142}),
}
_ARCHITECTURE, _OWN_NUMBERS = _ARCHITECTURES.get(platform.machine(), (0, {}))
_NUMBERS = _OWN_NUMBERS | {"pidfd_send_signal": 424}
_NAMES = {number: name for name, number in _NUMBERS.items()}
_FIRST_KERNEL = (5, 5)  # in which the listener can let a call go on

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER = 38, 1, 4, 8
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NUMBER_AT, _ARCHITECTURE_AT, _FIFTH_ARGUMENT_AT = 0, 4, 48
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")


@dataclass(frozen=True)
class Call:
    token: int
    thread: int
    name: str
    arguments: tuple[int, ...]


def install() -> int | None:
    """Filter this process for good. Return the descriptor on which its calls are asked about, if the kernel can."""
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if sys.platform != "linux" or not _ARCHITECTURE or release < _FIRST_KERNEL:
        return None
    instructions = _instructions()
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener = int(libc.syscall(_NUMBERS["seccomp"], _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER, program))
    return listener if listener >= 0 else None


def receive(listener: int) -> Call | None:
    """Return the next call, or None if its thread has stopped waiting."""
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):
        return None
    token, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
    return Call(token, thread, _NAMES[number], tuple(arguments))


def answer(listener: int, call: Call, result: int | None) -> None:
    """Let the call go on if `result` is None. Otherwise it returns that, which is an error number if negative."""
    parts = (0, 0, _CONTINUE) if result is None else (max(result, 0), min(result, 0), 0)
    try:
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call.token, *parts))
    except OSError as error:
        if error.errno != errno.ENOENT:  # its thread has stopped waiting
            raise


def read_memory(thread: int, address: int, size: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _instructions() -> list[tuple[int, int, int, int]]:
    """Each is an operation, how many to skip if its test holds and if not, and an operand."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    found = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURE), allow, (_LOAD, 0, 0, _NUMBER_AT)]
    for name in ("connect", "kill", "pidfd_send_signal", "reboot"):
        found += [(_JUMP_IF_EQUAL, 0, 1, _NUMBERS[name]), notify]
    found += [(_JUMP_IF_EQUAL, 1, 0, _NUMBERS["sendto"]), allow]
    for half in (_FIFTH_ARGUMENT_AT, _FIFTH_ARGUMENT_AT + 4):  # without an address, it is a plain `send`
        found += [(_LOAD, 0, 0, half), (_JUMP_IF_EQUAL, 1, 0, 0), notify]
    return [*found, allow]
