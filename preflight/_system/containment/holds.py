"""What was held back, and whether a failure may have come of it."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import json
import os
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from types import FrameType

from preflight._core.failure import is_users
from preflight._system.containment.client import Keeper

HELD_BACK = "preflight held back"
ALLOW_WRITES = "To let it write for real, set `checks.writes: allow`"
_LOG_NAME = "holds"


class HeldBack(PermissionError):
    """An `OSError`, so that a script which survives a broken network survives this too."""


@dataclass(frozen=True)
class Hold:
    what: str
    advice: str = ""  # what would let it through
    is_missed: bool = False  # the script may use the answer, which was a refusal or made up
    place: str | None = None  # the user's line, with the whole path
    at: float = field(default_factory=time.monotonic)  # that clock is the same in every process

    def __str__(self) -> str:
        return f"{HELD_BACK} {self.what}" + (f". {self.advice}" if self.advice else "")


def advice_to_open(name: str) -> str:
    entry = name if name.isprintable() and not set(name) & set(" ,[]{}#'\"@") else json.dumps(name)
    return f"To let it through, set `checks.connect: [{entry}]`"


def hold(keeper: Keeper, what: str, advice: str = "", is_missed: bool | None = False) -> Hold:
    """Note a call of this thread's. With None, it is missed if the user's line takes its result."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    if is_missed is None:
        is_missed = frame is not None and _takes_the_result(frame)
    held = Hold(what, advice, is_missed, frame and f"{frame.f_code.co_filename}:{frame.f_lineno}")
    keeper.ask("hold", *dataclasses.astuple(held))
    return held


def append(scratch: str, held: Hold) -> None:
    with open(os.path.join(scratch, _LOG_NAME), "a") as log:
        log.write(json.dumps(dataclasses.astuple(held)) + "\n")


def read(scratch: str, since: float = 0.0) -> list[Hold]:
    with contextlib.suppress(FileNotFoundError), open(os.path.join(scratch, _LOG_NAME)) as log:
        held = (Hold(*json.loads(line)) for line in log if line.endswith("\n"))
        return [each for each in held if each.at >= since]
    return []


def missed(scratch: str, since: float, places: Collection[str] = ()) -> Hold | None:
    """Return a recent hold whose answer the script may have needed, or that was made at one of these lines."""
    return next((each for each in reversed(read(scratch, since)) if each.is_missed or each.place in places), None)


def _takes_the_result(frame: FrameType) -> bool:
    following = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(following).opname != "POP_TOP"
