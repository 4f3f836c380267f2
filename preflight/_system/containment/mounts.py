"""Give this process a mount namespace of its own, and read and change the mounts in it."""

from __future__ import annotations

import ctypes
import os
import re
import struct
from dataclasses import dataclass

# From linux/sched.h, linux/mount.h, linux/fcntl.h and linux/capability.h.
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_CAPABILITY_VERSION, _SYS_ADMIN = 0x20080522, 1 << 21

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Mount:
    kind: str
    is_read_only: bool


def table() -> dict[str, Mount]:
    """Return the topmost mount at each mount point."""
    found = {}
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            fields = line.split()
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), fields[4])
            kind = fields[fields.index(b"-") + 1]
            found[os.fsdecode(point)] = Mount(kind.decode(), b"ro" in fields[5].split(b","))
    return found


def is_privileged() -> bool:
    """Return whether this process may mount without a user namespace."""
    with open("/proc/self/status") as lines:
        return any(line.startswith("CapEff:") and int(line.split()[1], 16) & _SYS_ADMIN for line in lines)


def enter_namespace() -> bool:
    """Leave the shared mounts, as the same user. Return whether that took a user namespace too."""
    user, group = os.geteuid(), os.getegid()
    is_unprivileged = bool(_libc.unshare(_NEW_MOUNTS) != 0)
    if is_unprivileged:
        _check(_libc.unshare(_NEW_USERS | _NEW_MOUNTS), "a user namespace")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None), "private mounts")
    return is_unprivileged


def drop_capabilities() -> None:
    """Give up the powers that came with the user namespace, so that permissions hold as they did."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION, 0))
    _check(_libc.capset(header, bytes(24)), "capabilities")


def bind(source: str, target: str, with_mounts: bool = True) -> None:
    flags = _BIND | (_RECURSIVE if with_mounts else 0)
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None), source)


def tmpfs(target: str, size_bytes: int) -> None:
    options = f"size={size_bytes},mode=700".encode()
    _check(_libc.mount(b"tmpfs", os.fsencode(target), b"tmpfs", ctypes.c_ulong(0), options), target)


def make_read_only(target: str) -> None:
    """Make a mount read-only, with all that are under it."""
    attributes = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    _check(_libc.syscall(_MOUNT_SETATTR, _AT_CWD, os.fsencode(target), _AT_RECURSIVE, attributes, size), target)


def overlay(lower: str, upper: str, work: str, target: str, is_unprivileged: bool) -> None:
    """Mount an overlay. It is volatile: otherwise each fsync, and the end of the process, would wait for the disk."""
    folders = [os.open(folder, os.O_PATH) for folder in (lower, upper, work)]  # their names may hold commas
    try:
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*folders)
        options += ",volatile,index=off," + ("userxattr" if is_unprivileged else "redirect_dir=on,metacopy=off")
        _check(_libc.mount(b"overlay", os.fsencode(target), b"overlay", ctypes.c_ulong(0), options.encode()), lower)
    finally:
        for folder in folders:
            os.close(folder)


def _check(result: int, subject: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)
