"""The line of a JSON Lines file that a parser failed on. Its own message counts from the start of a block."""

from __future__ import annotations

import json

from preflight._core import budget
from preflight._core.failure import Failure


def broken_json_line(failure: Failure) -> str | None:
    """Returns the file and the number of its first line that does not parse, if those can be found."""
    if failure.json_file is None:
        return None
    try:
        number = _first_broken(failure.json_file)
    except OSError:  # it has gone since, or is another rank's
        return None
    if number is None or (number == 1 and failure.json_file.endswith(".json")):  # one document over many lines
        return None
    return f"{failure.json_file}:{number}"


def _first_broken(path: str) -> int | None:
    deadline = budget.LONG_PROBE.start()
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if deadline.passed:
                break
            try:
                json.loads(line.strip() or b"null")
            except (ValueError, RecursionError):
                return number
    return None
