"""Copy what a script has put into a cache or a kept folder to the real one. Nothing that was there is changed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from preflight._core import debug
from preflight._system.containment.places import files_in, is_within

Changes = dict[str, str]  # for each folder as the script knows it, the folder that holds the changes to it
Stamp = tuple[int, int, int]

# The names that libraries give a lock, or a file or folder that is still being filled.
_UNFINISHED = re.compile(r"(\.(lock|locks|incomplete|partial|part|tmp)|/tmp[a-z0-9_]{8})(/|$)")
# In the Hub's cache a download is a blob, a link to one, or a note of what the Hub has.
_OF_THE_HUB = re.compile(r"--[^/]+/(blobs|refs|trees|\.no_exist)/|/CACHEDIR\.TAG$")


@dataclass(frozen=True)
class _Published:
    source: str
    source_stamp: Stamp | None
    stamp: Stamp | None


class Publisher:
    def __init__(self, folders: Sequence[str], scratch: str) -> None:
        self._folders, self._scratch = folders, scratch
        self._published: dict[str, _Published] = {}  # that may have to be taken back. Downloads never are
        self._made_folders: set[str] = set()

    def published_under(self, folders: Sequence[str]) -> int:
        return sum(is_within(path, folders) for path in self._published)

    def publish_finished(self, folders: Sequence[str], changes: Changes, being_written: Callable[[], set[str]]) -> None:
        """Publish each file that no process is writing."""
        self.take_back_changed()
        written = (each for folder in folders for each in _written_under(folder, changes))
        new = [(path, source, _stamp(source)) for path, source in written if not os.path.lexists(path)]
        busy = being_written() if new else set()
        for path, source, stamp in new:
            if not any(each.endswith(path) for each in busy) and self._copy(source, stamp, path):
                self._published[path] = _Published(source, stamp, _stamp(path))

    def publish_download(self, changes: Changes, place: str) -> None:
        """`place` is a file that has just been downloaded, or the Hub's cache."""
        if is_within(place, self._folders):
            for path, source in _written_under(place, changes):
                if path == place or _OF_THE_HUB.search(path) or os.path.islink(source):
                    self._copy(source, _stamp(source), path)

    def take_back_changed(self) -> None:
        """Remove the files that the script has since changed or deleted: they were not finished after all."""
        for path, published in list(self._published.items()):
            if _stamp(published.source) != published.source_stamp:
                del self._published[path]
                with debug.suppress(OSError):
                    if _stamp(path) == published.stamp:
                        os.unlink(path)
                    self._remove_empty(os.path.dirname(path))

    def _copy(self, source: str, stamp: Stamp | None, path: str) -> bool:
        """Make a new file at `path`, all at once, unless its source no longer has that stamp."""
        folder = os.path.dirname(path)
        if os.path.lexists(path) or os.path.realpath(folder) != folder:
            return False
        draft = os.path.join(folder, f".preflight-{os.getpid()}.partial")
        with debug.suppress(OSError):  # the real run then makes that file itself
            if os.path.islink(source) and is_within(os.readlink(source), [self._scratch]):
                return False
            self._make(folder)
            shutil.copy2(source, draft, follow_symlinks=False)
            if _stamp(source) == stamp and not os.path.lexists(path):
                os.rename(draft, path)
                return True
        with debug.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
            self._remove_empty(folder)
        return False

    def _make(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make(os.path.dirname(folder))
            os.mkdir(folder)
            self._made_folders.add(folder)

    def _remove_empty(self, folder: str) -> None:
        while folder in self._made_folders and not os.listdir(folder):
            os.rmdir(folder)
            self._made_folders.remove(folder)
            folder = os.path.dirname(folder)


def _written_under(place: str, changes: Changes) -> Iterator[tuple[str, str]]:
    """Yield the files and links that the script has written there: each one's real path, and that in the layer."""
    for top, upper in changes.items():
        if not (is_within(place, [top]) or is_within(top, [place])):
            continue
        inner = max(place, top, key=len)
        start = os.path.normpath(os.path.join(upper, os.path.relpath(inner, top)))
        is_a_file = _stamp(start) is not None and stat.S_ISREG(os.lstat(start).st_mode)
        for source in [start] if is_a_file else (file for file, _ in files_in(start, with_links=True)):
            if not _UNFINISHED.search(source[len(start) :]):
                yield inner + source[len(start) :], source


def _stamp(path: str) -> Stamp | None:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
