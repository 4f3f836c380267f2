"""The servers that a script may send to: its own, those of `checks.connect`, and those that only answer questions."""

from __future__ import annotations

import contextlib
import functools
import glob
import ipaddress
import os
import re
import socket
import stat
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from preflight._system.containment.keeper.processes import Processes
from preflight._system.containment.places import is_within

_DNS_PORT = 53
# Where names of hosts and users are looked up, and where the GPU's driver listens.
_HARMLESS = (
    *("/run/nscd", "/run/nslcd", "/run/avahi-daemon", "/run/systemd/resolve", "/run/systemd/userdb"),
    *("/run/samba/winbindd", "/var/lib/sss/pipes", "/run/nvidia-persistenced", "/run/nvidia-fabricmanager"),
)
_OF_THE_DRIVER = re.compile(r"@(cuda-|/?nvidia)")
_USUAL_PORTS = {"http": 80, "https": 443}


class Servers:
    def __init__(self, opened: Sequence[str], scratch: str, processes: Processes) -> None:
        self._scratch, self._processes = scratch, processes
        self._hosts = [host for host in map(_host_and_port, opened) if host]
        paths = (*_HARMLESS, os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps", *opened)
        self._paths = [path if path.startswith("@") else os.path.realpath(os.path.expanduser(path)) for path in paths]

    def sockets(self) -> list[str]:
        """Return the files of the open servers, which must be reachable from inside an overlay."""
        found = (each for path in self._paths for each in (path, *_entries(path)))
        return [path for path in found if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode)]

    def is_open(self, host: str, port: int | None) -> bool:
        """Return whether what is sent there may arrive: the server is the script's own, or has been opened."""
        is_here = port is not None and _is_this_machine(host.lower())
        return (is_here and any(_listens(each, port) for each in self._own_sockets("inet"))) or self._is_opened(
            host, port
        )

    def may_connect(self, host: str, port: int) -> bool:
        """A port of this machine at which nobody listens counts too: the script's own server may still be starting."""
        if port == _DNS_PORT or self.is_open(host, port):
            return True
        if _is_this_machine(host.lower()):
            with contextlib.suppress(psutil.AccessDenied):  # macOS tells only root
                listeners = [each.pid for each in psutil.net_connections("inet") if _listens(each, port)]
                return all(pid is not None and self._processes.is_own(pid) for pid in listeners)
        return False

    def _is_opened(self, host: str, port: int | None) -> bool:
        """Return whether `checks.connect` has this name or address. Without a port, any of that host's will do."""
        host = host.lower()
        for name, opened_port in self._hosts:
            if opened_port in (None, port) or port is None:
                if name == host or _addresses(name) & _addresses(host):
                    return True
        return False

    def is_open_path(self, path: str) -> bool:
        """`path` is absolute, or starts with @ for an abstract socket."""
        if is_within(path, [self._scratch]) or _OF_THE_DRIVER.match(path):
            return True
        is_named = not path.startswith("@")
        if is_within(os.path.realpath(path) if is_named else path, self._paths):
            return True
        if is_named and not os.path.exists(path):  # then it is in the scratch layer, or the kernel refuses it
            return True
        return any(each.laddr and path.endswith(os.path.normpath(each.laddr)) for each in self._own_sockets("unix"))

    def _own_sockets(self, kind: str) -> Iterator[Any]:
        for process in self._processes.living():
            with contextlib.suppress(psutil.Error):
                yield from process.net_connections(kind)


def _listens(connection: Any, port: int | None) -> bool:
    return bool(connection.laddr) and connection.laddr.port == port and not connection.raddr


def _entries(folder: str) -> list[str]:
    return [path for pattern in ("*", ".*") for path in glob.glob(os.path.join(glob.escape(folder), pattern))]


def _host_and_port(entry: str) -> tuple[str, int | None] | None:
    """Read `db`, `db:5432`, `[::1]:5432` or a URL. A path is none of these."""
    if "://" not in entry and ("/" in entry or entry.startswith("@")):
        return None
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(entry)), None
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(entry if "://" in entry else f"//{entry}")
        return (url.hostname, url.port or _USUAL_PORTS.get(url.scheme)) if url.hostname else None
    return None


@functools.cache
def _addresses(host: str) -> frozenset[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return frozenset(str(each[4][0]).removeprefix("::ffff:") for each in socket.getaddrinfo(host, None))
    return frozenset()


@functools.cache
def _is_this_machine(host: str) -> bool:
    if host in ("", "localhost", socket.gethostname().lower()):
        return True
    with contextlib.suppress(ValueError):  # it is another name
        address = ipaddress.ip_address(host.removeprefix("::ffff:").partition("%")[0])
        own = {each.address.partition("%")[0] for cards in psutil.net_if_addrs().values() for each in cards}
        return address.is_loopback or address.is_unspecified or str(address) in own
    return False
