"""Split the keeper off. It is the parent of the script's process, and ends only after all that descend from it."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import select
import signal
import socket
import socketserver
import threading
from collections.abc import Sequence
from typing import NoReturn

from preflight._core import debug
from preflight._system.containment.client import SOCKET_NAME
from preflight._system.containment.keeper import gate, seccomp
from preflight._system.containment.keeper.requests import Requests

_PASSED_ON = (signal.SIGINT, signal.SIGUSR1)
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_LOOK_S = 0.25  # between looks for new processes, where orphans are not adopted


def start(scratch: str, keep: Sequence[str], connect: Sequence[str], lifeline: int | None = None) -> None:
    """Return in a new child, which has no standard input. The caller must have one thread, and never comes back.

    It ends as that child does, or when the other end of the pipe `lifeline` closes.
    """
    scratch = os.path.realpath(scratch)
    requests = Requests(scratch, keep, connect)
    server = _Server(os.path.join(scratch, SOCKET_NAME), requests)
    ours, theirs = socket.socketpair()
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, (*_PASSED_ON, *_ENDING, signal.SIGCHLD))
    if child := os.fork():
        theirs.close()
        _keep(child, ours, server, lifeline)
    signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    ours.close()
    server.socket.close()
    os.setpgid(0, 0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    with theirs:
        if theirs.recv(1) and (listener := seccomp.install()) is not None:
            socket.send_fds(theirs, [b"l"], [listener])
            os.close(listener)


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads, block_on_close, request_queue_size = True, False, socket.SOMAXCONN

    def __init__(self, path: str, requests: Requests) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        super().__init__(path, _Handler)
        self.requests = requests


class _Handler(socketserver.StreamRequestHandler):
    server: _Server

    def handle(self) -> None:
        with debug.suppress(ConnectionError):  # the process that asked has been ended
            if (line := self.rfile.readline()).endswith(b"\n"):
                question, arguments = json.loads(line)
                self.wfile.write(json.dumps(getattr(self.server.requests, question)(*arguments)).encode() + b"\n")


def _keep(child: int, channel: socket.socket, server: _Server, lifeline: int | None) -> NoReturn:
    code, requests = 1, server.requests
    try:
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        if (listener := _listener_of(child, channel)) is not None:
            threading.Thread(target=gate.serve, args=(listener, requests), daemon=True).start()
        code = _wait_for(child, lifeline, requests)
    except BaseException as error:  # whoever waits for this process reports its loss
        debug.record(error)
    finally:
        requests.processes.end_all()
        requests.publishing.acquire()  # a copy that is under way is finished first
        requests.publisher.take_back_changed()
        _reap(child)
        _end_with(code)


def _listener_of(child: int, channel: socket.socket) -> int | None:
    """Have the child filter itself, if the addresses that it passes to the kernel can be read from here."""
    with channel, debug.suppress(OSError):
        open(f"/proc/{child}/mem", "rb").close()
        channel.send(b"y")
        return next(iter(socket.recv_fds(channel, 1, 1)[1]), None)
    return None


def _wait_for(child: int, lifeline: int | None, requests: Requests) -> int:
    """Return the child's exit code, which is negative for a signal."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (*_PASSED_ON, *_ENDING, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    pipes, processes = [signals] if lifeline is None else [signals, lifeline], requests.processes
    while (code := _reap(child)) is None:
        ready = select.select(pipes, [], [], None if processes.adopts_orphans else _LOOK_S)[0]
        received = os.read(signals, 256) if signals in ready else b""
        if lifeline in ready or any(each in _ENDING for each in received):
            return -signal.SIGKILL
        for each in received:
            if each in _PASSED_ON:
                os.kill(child, each)
        if not processes.adopts_orphans:
            processes.living()
    return code


def _reap(child: int) -> int | None:
    """Collect every child that has ended. Return the exit code of this one, if it is among them."""
    code = None
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1]) if ended[0] == child else code
    return code


def _end_with(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
