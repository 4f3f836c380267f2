"""Which file a sample comes from: people fix files, not indices."""

from __future__ import annotations

import difflib
import os
import re
import sys
import traceback
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from preflight._core import budget, debug
from preflight._core.failure import is_users
from preflight._readers.context import DESCRIBING, WorkerContext
from preflight._system.images import EXTENSIONS
from preflight._tensors.fields import as_array, leaves
from preflight._tensors.objects import attributes

_PATH_IN_TEXT = re.compile(r"""['"]([^'"\n]+\.\w{1,6})['"]""")
_NOT_DATA = re.compile(r"^/(proc|sys|dev)/|\.(pyc?|so)(\.\d+)*$")
_MOST_READ_AGAIN = 100  # the files of further samples are chosen by their likeness to these
_MOST_SEARCHED_LETTERS = 2000  # of an error's text, which may hold a whole record
_MOST_WRAPPERS = 3  # datasets within datasets that are looked into
_MOST_ENTRY_PARTS = 32  # a row of a table names its files among its first columns
_LONGEST_NAME, _LONGEST_PATH = 1024, 4096  # a longer string is a text, and the system would refuse it
_MOST_MASK_LEVELS = 32  # one mask shows few classes, and even a dull photograph has more shades
_MOST_PIXELS = 4096  # enough to count those


def file_of_failure(context: WorkerContext, index: int, error: BaseException) -> str | None:
    opened = _opened(context, index)
    if named := _as_path(getattr(error, "filename", None), must_exist=False):
        return named
    quoted = (
        path
        for text in error.args
        if isinstance(text, str)
        for path in _PATH_IN_TEXT.findall(text[:_MOST_SEARCHED_LETTERS])
    )
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)]
    nearby = (value for frame in reversed(frames) for value in list(frame.f_locals.values()))
    return (
        next(filter(None, map(_as_path, quoted)), None)
        or (opened[-1] if opened else None)
        or next(filter(None, map(_as_path, nearby)), None)
    )


def files_of(
    context: WorkerContext, indices: list[int], field: str | None, unreadable: set[int], listed: bool
) -> dict[int, list[str]]:
    """Return the files that may be at fault, the likeliest first. `listed`: an index is a place in the dataset."""
    found: dict[int, list[str]] = {}
    deadline, model = budget.SHORT_PROBE.start(), None
    for number, index in enumerate(indices):
        paths, arrays = [], {}
        if index not in unreadable and number < _MOST_READ_AGAIN and not deadline.passed:
            with debug.suppress(Exception):
                sample = context.read(index)
                with context.phase(DESCRIBING, index):
                    arrays = {name: array for name, leaf in leaves(sample) if (array := as_array(leaf)) is not None}
            paths = _opened(context, index)
        with context.phase(DESCRIBING), debug.suppress(Exception):
            # A decoder that opens its file in C is not seen to.
            if listed and len(set(paths)) < max(1, sum(array.ndim > 1 for array in arrays.values())):
                opened = set(map(os.path.abspath, paths))
                paths += [
                    p for p in listed_files(context.loader_parts.dataset, index) if os.path.abspath(p) not in opened
                ]
        if not (paths := list({os.path.abspath(path): path for path in paths}.values())):
            continue
        if arrays or model is None:
            with context.phase(DESCRIBING, index):
                found[index] = _likeliest_first(paths, field, arrays)
            model = found[index][0]
        else:
            found[index] = _most_like(model, paths)
    return found


def _most_like(model: str, paths: list[str]) -> list[str]:
    """Orders the files of a sample that was not read again by their likeness to the one chosen for another."""
    return sorted(paths, key=lambda path: -difflib.SequenceMatcher(None, model, path).ratio())


def _likeliest_first(paths: list[str], field: str | None, arrays: dict[str, np.ndarray]) -> list[str]:
    """Orders a sample's files: the one whose name holds the field's, else by content, else in the fields' order."""
    shared = len(os.path.commonprefix([os.path.dirname(path) + os.sep for path in paths]).rpartition(os.sep)[0])
    named = [path for path in paths if field and field.isalpha() and field in path[shared:]]
    alike = paths
    if len(paths) > 1 and field in arrays and arrays[field].ndim > 1:
        is_mask = _has_few_levels(arrays[field])
        alike = [path for path in paths if _is_mask_file(path) in (is_mask, None)] or paths
    if len(named := [path for path in named if path in alike]) == 1:
        return named
    fields = list(arrays) if len(arrays) == len(paths) else [name for name in arrays if arrays[name].ndim]
    if field in fields and len(fields) == len(paths):
        paths.insert(0, paths.pop(fields.index(field)))
    return sorted(paths, key=lambda path: path not in alike)


def _has_few_levels(array: np.ndarray) -> bool:
    return len(np.unique(array.flat[:: max(1, array.size // _MOST_PIXELS)])) <= _MOST_MASK_LEVELS


def _is_mask_file(path: str) -> bool | None:
    """Return whether an image file has as few values as a mask. None if the dataset's libraries cannot say."""
    if not path.lower().endswith(EXTENSIONS):
        return None
    try:
        if pil := sys.modules.get("PIL.Image"):
            with pil.open(path) as image:
                return _has_few_levels(np.asarray(image))
        cv2 = sys.modules.get("cv2")
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED) if cv2 else None
    except Exception as error:  # it does not decode, so its content says nothing
        debug.record(error)
        return None
    return None if pixels is None else _has_few_levels(pixels)


def unwrapped(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset that really holds a sample, and the sample's index there."""
    if isinstance(dataset, Subset):
        return unwrapped(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = int(np.searchsorted(dataset.cumulative_sizes, index, side="right"))
        return unwrapped(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def listed_files(dataset: Any, index: int, depth: int = 0) -> list[str]:
    """Return the paths at `index` in those of the dataset's own lists that are as long as it is."""
    dataset, index = unwrapped(dataset, index)
    held = list(attributes(dataset).values())
    roots = ["", *(value for value in held if isinstance(value, str | os.PathLike) and os.path.isdir(value))]
    paths: list[str] = []
    for value in held:
        if not hasattr(type(value), "__len__") or isinstance(value, str) or not hasattr(type(value), "__getitem__"):
            continue
        if getattr(value, "ndim", 1) == 0 or len(value) != len(dataset):
            continue
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
            entry = value[index]
        elif hasattr(type(value), "iloc"):
            entry = value.iloc[index]
        else:
            paths += listed_files(value, index, depth + 1) if depth < _MOST_WRAPPERS else []
            continue
        parts = entry.values() if isinstance(entry, dict) else entry
        parts = [entry] if isinstance(entry, str) or not hasattr(entry, "__iter__") else list(parts)[:_MOST_ENTRY_PARTS]
        names = [part for part in parts if isinstance(part, str | os.PathLike) and 0 < len(str(part)) < _LONGEST_NAME]
        paths += filter(None, (_as_path(os.path.join(root, name)) for name in names for root in roots))
    return paths


def _opened(context: WorkerContext, index: int) -> list[str]:
    paths = (_as_path(path, must_exist=False) for path in context.opened) if context.opened_for == index else ()
    return [path for path in paths if path and not _NOT_DATA.search(path) and is_users(path)]


def _as_path(value: Any, must_exist: bool = True) -> str | None:
    if not isinstance(value, str | os.PathLike) or len(path := os.fsdecode(value)) > _LONGEST_PATH:
        return None
    return path if not must_exist or os.path.isfile(path) else None
