"""Ask the keeper. The guard of each program runs this file as a script, so it imports only the standard library."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import json
import os
import select
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any

SOCKET_NAME = "keeper.sock"
UNCONTAINED = "--uncontained"  # in the place of a program's path: it must not run, whatever it would do
_ALL_SIGNALS = tuple(_signal.valid_signals())
_INPUT_WAIT_S = 1.0  # for more of what is piped to a stand-in


class Keeper:
    def __init__(self, scratch: str) -> None:
        self.scratch = scratch

    def ask(self, question: str, *arguments: Any) -> Any:
        """Call the method of that name of the keeper's `Requests`."""
        with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as channel:  # not the class whose calls are guarded
            channel.settimeout(None)
            with without_signals():
                channel.connect(os.path.join(self.scratch, SOCKET_NAME))
            channel.sendall(json.dumps([question, arguments]).encode() + b"\n")
            answer = b""
            while not answer.endswith(b"\n"):
                if not (more := channel.recv(2**16)):
                    raise ConnectionError(f"preflight's keeper gave no answer to {question}")
                answer += more
        return json.loads(answer)


@contextlib.contextmanager
def without_signals(numbers: Iterable[int] = _ALL_SIGNALS) -> Iterator[None]:
    """Enclose a call that waits for the keeper. Python takes a `connect` that a signal has cut short for begun."""
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _guard(scratch: str, real: str, program: str, *arguments: str) -> None:
    """Become the real program, or stand in for it. `real` is empty for one that is not installed."""
    output = os.fstat(1)
    can_run = real != UNCONTAINED
    answer = Keeper(scratch).ask("start", os.getpid(), program, arguments, [output.st_dev, output.st_ino], can_run)
    if answer is not None:
        while stat.S_ISFIFO(os.fstat(0).st_mode) and select.select([0], [], [], _INPUT_WAIT_S)[0]:
            if not os.read(0, 2**16):
                break
        print(answer, end="")
        return
    if not real:
        print(f"{program}: command not found", file=sys.stderr)
        sys.exit(127)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        _signal.signal(number, _signal.SIG_DFL)
    os.execv(real, [real, *arguments])


if __name__ == "__main__":
    _guard(*sys.argv[1:])
