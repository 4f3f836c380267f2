"""What the contained processes ask of the keeper, each by a method's name."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Sequence

from preflight._system.containment import holds, places
from preflight._system.containment.holds import ALLOW_WRITES, Hold, advice_to_open
from preflight._system.containment.keeper import programs
from preflight._system.containment.keeper.processes import Processes
from preflight._system.containment.keeper.publisher import Changes, Publisher
from preflight._system.containment.keeper.servers import Servers

_INPUT_WAIT_S = 3.0  # a pipe that is silent for so long is one that a CI runner or ssh has left open
_MOST_INPUT_BYTES = 2**30


class Requests:
    def __init__(self, scratch: str, keep: Sequence[str], connect: Sequence[str]) -> None:
        self.scratch, self._opened = scratch, connect
        self.processes = Processes()
        self.servers = Servers(connect, scratch, self.processes)
        self._kept, self._caches = places.real_paths(keep), places.caches()
        self.publisher = Publisher([*self._caches, *self._kept], scratch)
        self.reading_threads: set[int] = set()  # whose next connection is for a request that has been judged
        self.trusted: set[int] = set()  # processes that may connect anywhere, as may those that they start
        self.publishing, self._reading_input = threading.Lock(), threading.Lock()
        self._is_sealed = False  # a made-up value exists

    def surroundings(self) -> tuple[list[str], list[str], list[str]]:
        """Return the kept folders, the caches, and the sockets of the open servers."""
        return self._kept, self._caches, self.servers.sockets()

    # Servers, signals and programs.

    def hold(self, *values: object) -> None:
        self.note(Hold(*values))  # type: ignore[arg-type]

    def note(self, held: Hold) -> None:
        self._is_sealed |= held.is_missed
        holds.append(self.scratch, held)

    def is_open(self, host: str, port: int | None) -> bool:
        return self.servers.is_open(host, port)

    def may_connect(self, host: str, port: int) -> bool:
        return self.servers.may_connect(host, port)

    def is_open_path(self, path: str) -> bool:
        return self.servers.is_open_path(path)

    def reads(self, thread: int) -> None:
        self.reading_threads.add(thread)

    def trust(self, pid: int) -> None:
        self.trusted.add(pid)

    def is_trusted(self, pid: int) -> bool:
        return bool(self.trusted) and not self.trusted.isdisjoint(self.processes.line_of(pid))

    def may_signal(self, target: int) -> bool:
        if stranger := self.processes.stranger_behind(target):
            self.note(Hold(f"a signal to {stranger}"))
        return stranger is None

    def start(self, pid: int, program: str, arguments: list[str], output: list[int], can_run: bool) -> str | None:
        """Return what a stand-in prints, or None if the program may run. `output` is the identity of its stdout."""
        remote, changes = programs.remote_in(arguments), programs.changes_something(program, arguments)
        is_transport = program == "ssh" and self._is_started_by_a_reader(pid)
        if not changes or is_transport or program in self._opened or (remote and self.servers.is_open(*remote)):
            if can_run:
                self.trusted.add(pid)
                return None
            self.note(Hold(f"{program}, whose writes cannot be contained here", ALLOW_WRITES, is_missed=True))
            return ""
        printed, own = programs.usual_output(program, arguments), os.fstat(1)
        is_missed = printed is None and output != [own.st_dev, own.st_ino]
        # These wait for a command, whose files may be wanted.
        is_missed |= program in ("srun", "sudo", "docker", "podman") or not {"--wait", "-W"}.isdisjoint(arguments)
        self.note(Hold(f"{program} {remote[0]}" if remote else program, advice_to_open(program), is_missed))
        return printed or ""

    def _is_started_by_a_reader(self, pid: int) -> bool:
        return not self.trusted.isdisjoint(self.processes.line_of(pid)[1:3])  # there may be a shell between

    # Files.

    def publish(self, changes: Changes, seals: bool, with_kept_folders: bool) -> int:
        """Publish the finished files, unless that is over. Return how many stand in kept folders."""
        with self.publishing:
            if self._is_sealed:
                self.publisher.take_back_changed()
            else:
                folders = [*self._caches, *self._kept * with_kept_folders]
                self.publisher.publish_finished(folders, changes, self.processes.files_being_written)
            self._is_sealed |= seals
            return self.publisher.published_under(self._kept)

    def publish_download(self, changes: Changes, place: str) -> None:
        with self.publishing:
            self.publisher.publish_download(changes, place)

    def standard_input(self) -> str:
        """Return a file with all that was piped to preflight. It is read only now, as the script would have."""
        path = os.path.join(self.scratch, "stdin")
        with self._reading_input:
            if not os.path.exists(path):
                with open(path, "wb") as file:
                    while not os.isatty(0) and select.select([0], [], [], _INPUT_WAIT_S)[0]:
                        if file.tell() > _MOST_INPUT_BYTES or not file.write(os.read(0, 2**20)):
                            break
        return path
