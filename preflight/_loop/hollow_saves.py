"""Leave holes in checkpoints for hollow tensors and, later in a replayed run, for all large ones.

Such a file has its true size, keys and small values, and loads with zeros for weights that were made up anyway.
"""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from preflight._hollow.files import is_hole
from preflight._loop.kept import LARGE
from preflight._loop.places import current_line
from preflight._system.patch import Patch
from preflight._tensors.torch_internals import ARCHIVE_SAVING

if TYPE_CHECKING:
    from preflight._loop.run import Run

_WHOLE_SAVES = 2  # of a line, at so many steps, to see that saving works and what it costs
_MOST_WHOLE_BYTES = 2**30  # of all saves, which take a few seconds to write


class HollowSaves:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.leaves_replayed_out = False  # otherwise only a hollow tensor becomes a hole
        self._is_on, self.whole_bytes = False, 0

    def patches(self) -> list[Patch]:
        if not hasattr(*ARCHIVE_SAVING):
            return []
        real = getattr(*ARCHIVE_SAVING)

        @functools.wraps(real)
        def save(value: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
            if self._run.is_following() and not _is_called_by_torch():
                archive = _Archive(archive, self, is_hollow=self.leaves_replayed_out and self._is_due())
            return real(value, archive, *args, **kwargs)

        return [(*ARCHIVE_SAVING, save)]

    def save_unbuffered(self, save: Callable[..., Any], checkpoint: Any, filepath: Any) -> Any:
        """Stand in for Lightning's save, which may fill a buffer in memory first. A buffer has no holes."""
        if self._run.device.hollow.has_left_out and "://" not in str(filepath):
            return torch.save(checkpoint, os.fspath(filepath))
        return save(checkpoint, filepath)

    def _is_due(self) -> bool:
        history, line = self._run.history, current_line()
        if history.is_real or len({save.step for save in history.saves if save.line == line}) < _WHOLE_SAVES:
            return False
        self._is_on = self._is_on or self.whole_bytes > _MOST_WHOLE_BYTES or self._run.policy.should_jump()
        return self._is_on


def _is_called_by_torch() -> bool:
    """A distributed checkpoint holds many archives in one stream, which cannot skip a hole."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


class _Archive:
    def __init__(self, archive: Any, saves: HollowSaves, is_hollow: bool) -> None:
        self._archive, self._saves, self._is_hollow = archive, saves, is_hollow

    def write_record(self, name: str, data: Any, size: int) -> None:
        if is_hole(data) or (self._is_hollow and name.startswith("data/") and size >= 4 * LARGE):
            self._archive.write_record_metadata(name, size)
        else:
            self._archive.write_record(name, data, size)
            self._saves.whole_bytes += size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)
