"""The exceptions that cross the parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from preflight._core.settings import Script


class ConfigError(ValueError):
    """The config, or an argument, is wrong. The message lists every mistake."""


class Restart(BaseException):
    """A script executes itself, or another of this Python. That is run in its process, with what it has imported."""

    def __init__(self, script: Script) -> None:
        self.script = script


class BatchUnavailable(Exception):
    """The batch could not be tried, so nothing follows about its samples."""
