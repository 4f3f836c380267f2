"""Give each run of a script what was piped to preflight."""

from __future__ import annotations

import io
import sys
from typing import Any

from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import hold


def install(keeper: Keeper) -> None:
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_Input(keeper)))


class _Input(io.RawIOBase):
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._position = keeper, 0
        self._path: str | None = None

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        self._path = self._path or self._keeper.ask("standard_input")
        with open(str(self._path), "rb") as file:
            file.seek(self._position)
            count = file.readinto(buffer)
        if not self._position and not count:
            hold(self._keeper, "a read of the keyboard", "Pipe the script's input to preflight", is_missed=True)
        self._position += count
        return count
