"""What each way of containing writes has to offer."""

from __future__ import annotations

import os
import posix
from typing import Any


class Unavailable(Exception):
    """The method does not work here, and has left the process as it was. The text says why."""


class Method:
    """This base contains nothing, which is `allow`."""

    name = "allow"

    def for_children(self) -> dict[str, Any] | None:
        """Return the arguments of `redirect.install`, if a new Python process needs it to have the same view."""
        return None

    def changes(self) -> dict[str, str]:
        """Return, for each folder as the script knows it, the folder that holds the changes to it."""
        return {}

    def refresh(self) -> None:
        """Take note that files have been published, and so are now really there."""

    def real_stat(self, path: str) -> os.stat_result:
        """Return what `lstat` says of a path to everybody else."""
        return posix.lstat(path)

    def blame(self, error: BaseException) -> str | None:
        """Return how this method may have caused this very error."""
        return None
