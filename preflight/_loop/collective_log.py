"""What the ranks of a script tell each other. Each says which collective it has come to, before any enters it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from preflight._loop.replicas import Replica
from preflight._loop.run_result import RunResult
from preflight._ranks.shared_log import SharedLog
from preflight._system.lifeline import is_alive


@dataclass(frozen=True)
class Arrival:
    rank: int
    number: int  # of the collective
    what: str
    size: int | None  # in bytes, where all must give the same
    line: str | None
    batch_count: int | None  # of the pass that it is in
    wants_replay: bool
    wants_jump: bool
    wants_count: bool


@dataclass(frozen=True)
class Departure:
    rank: int
    result: RunResult
    replica: Replica
    is_own: bool  # and not because of another rank
    is_by_rank: bool  # it stands in a branch on its rank


@dataclass(frozen=True)
class Birth:
    rank: int
    pid: int


class CollectiveLog:
    def __init__(self, path: str) -> None:
        self._log = SharedLog(path)
        self.arrivals: defaultdict[int, dict[int, Arrival]] = defaultdict(dict)  # by number and rank, until all agree
        self.departures: dict[int, Departure] = {}  # by rank, in the order of time
        self.pids: dict[int, int] = {}

    def tell(self, entry: Arrival | Departure | Birth) -> None:
        self._log.append(entry)

    def listen(self) -> None:
        for entry in self._log.news():
            if isinstance(entry, Arrival):
                self.arrivals[entry.number][entry.rank] = entry
            elif isinstance(entry, Departure):
                self.departures[entry.rank] = entry
            else:
                self.pids[entry.rank] = entry.pid

    def first_cut(self) -> Departure | None:
        """Return the first rank that has failed, or been stopped, of itself."""
        return next((each for each in self.departures.values() if each.is_own and not each.result.is_finished), None)

    def lost(self) -> list[int]:
        """Return the ranks whose processes have gone without a word."""
        dead = [rank for rank, pid in self.pids.items() if not is_alive(pid)]
        self.listen()
        return [rank for rank in dead if rank not in self.departures]
