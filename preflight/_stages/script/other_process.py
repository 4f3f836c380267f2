"""Read a script's first samples in further runs, of which one has another hash seed and another order of files."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from preflight._core import debug
from preflight._core.deadline import Deadline
from preflight._core.failure import Frame
from preflight._loop.callback import LoopCallback
from preflight._loop.calls import Call
from preflight._loop.loader_iterator import LoaderIterator
from preflight._loop.places import tree_of_file, users_files, users_frames, variables_of
from preflight._loop.run_result import RunResult
from preflight._stages.readings import Reading, Sample, Suspect
from preflight._stages.script.launch import Launch
from preflight._system.containment.places import copy_layer
from preflight._system.hash_seeds import is_in_a_sets_order
from preflight._system.patch import Patch
from preflight._tensors.digests import array_digest
from preflight._tensors.fields import as_array, leaves
from preflight._tensors.objects import reachable
from preflight._tensors.seeds import seed_globals

_MOST_SAMPLES, _LEAST_SAMPLES, _READING_S = 3000, 32, 2.0
_MOST_INTEGERS = 512  # of a field, that are kept
_SMALL_SET = 4  # strings. Five keep their order under one seed in 120
_LISTINGS = ("listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir")
_ORDERLESS = ("sorted", "len", "min", "max", "sum", "any", "all", "natsorted")
_IS_PINNED = os.environ.get("PYTHONHASHSEED", "random") != "random"  # a script that sets it does so too late


def suspects() -> list[Suspect]:
    """List the user's lines whose order another process may not share. Without one, no such process is started."""
    found = []
    for file in users_files():
        nodes = list(ast.walk(tree_of_file(file)))
        calls = (each for each in nodes if isinstance(each, ast.Call) and _name_of(each) in _ORDERLESS)
        tests = (part for each in nodes if isinstance(each, ast.Compare) for part in each.comparators)
        harmless = {id(part) for whole in (*calls, *tests) for part in ast.walk(whole)}
        for node in (each for each in nodes if id(each) not in harmless):
            name = _name_of(node) if isinstance(node, ast.Call) else "set" if isinstance(node, ast.SetComp) else ""
            if name in (*_LISTINGS, "set", "frozenset", "hash"):
                found.append(Suspect(Frame(file, getattr(node, "lineno", 0), "").place, name in _LISTINGS))
    return found


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def read_elsewhere(
    launch: Launch, more_args: tuple[str, ...], layer: str | None, unlike: Reading | None = None
) -> Reading | None:
    """Start from a copy of that layer's files, in a process like the first, or else `unlike` one. Raises ForkLost."""
    script, name = launch.script, os.path.basename(tempfile.mkdtemp(prefix="other-", dir=launch.containment.scratch))
    if layer:
        copy_layer(
            os.path.join(launch.containment.scratch, launch.layer_named(layer)),
            files := os.path.join(launch.containment.scratch, name, "files"),
        )
        script = dataclasses.replace(script, files=files)
    is_pinned = "PYTHONHASHSEED" in dict(script.variables) or _IS_PINNED
    reordered = unlike.small_sets if unlike and not is_pinned else None
    spec = launch.spec(real_steps=1)
    reading: Reading | None = launch.answer_of(
        name, _Read(more_args, unlike is not None), spec, script=script, reordered=reordered
    )
    return reading


@dataclass
class _Read(LoopCallback):
    more_args: tuple[str, ...]
    is_other: bool

    def __call__(self, launch: Launch, connection: Connection) -> None:
        self._run, self._connection = launch.new_run(launch.spec(real_steps=1)), connection
        self._run.callbacks.append(self)
        launch.run(self._run, self.more_args)

    def patches(self) -> list[Patch]:
        list_folder, scan_folder = os.listdir, os.scandir

        def listdir(*args: Any, **kwargs: Any) -> Any:
            return list_folder(*args, **kwargs)[::-1]

        def scandir(*args: Any, **kwargs: Any) -> _Entries:
            with scan_folder(*args, **kwargs) as entries:
                return _Entries(reversed(list(entries)))

        return [(os, "listdir", listdir), (os, "scandir", scandir)] if self.is_other else []

    def pass_begins(self, iterator: LoaderIterator) -> None:
        if not iterator.source.is_stream:
            dataset: Any = iterator.loader.dataset
            self._tell((_read(dataset, index) for index in range(len(dataset))), len(dataset))

    def call_begins(self, call: Call) -> None:
        if torch.is_grad_enabled() and not self._run.history.passes:
            self._tell(iter([(call.args, call.kwargs)]), None)

    def step_ends(self) -> None:
        self._run.stop("it has only a stream")

    def run_ends(self, result: RunResult) -> None:
        self._connection.send(None)
        os._exit(0)

    def _tell(self, samples: Iterator[Any], count: int | None) -> None:
        read, small_sets, deadline = list[Sample](), list[tuple[str, ...]](), Deadline(_READING_S)
        with debug.suppress(Exception), self._run.paused():
            for sample in itertools.islice(samples, _MOST_SAMPLES):
                read.append(_summary_of(sample))
                if deadline.passed and len(read) >= _LEAST_SAMPLES:
                    break
            small_sets = [] if self.is_other else _small_sets()
        self._connection.send(Reading(read, len(read) == count, small_sets))
        os._exit(0)


class _Entries(contextlib.nullcontext):  # type: ignore[type-arg]
    """In the place of what `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        super().__init__(self)
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self) -> None:
        """The real one is closed already."""


def _small_sets() -> list[tuple[str, ...]]:
    """A larger set comes in another order under nearly any seed."""
    variables = {str(depth): variables_of(frame) for depth, frame in enumerate(users_frames())}
    found = []
    for _, value in reachable(variables, code=False):
        if type(value) in (list, tuple, set, frozenset, dict) and 1 < len(value) <= _SMALL_SET:
            items = [*value, *value.values()] if type(value) is dict else value  # which may number them, either way
            names = tuple(item for item in items if type(item) is not int)
            if len(names) == len(value) and all(type(name) is str for name in names) and is_in_a_sets_order(names):
                found.append(names)
    return list(dict.fromkeys(found))


def _read(dataset: Any, index: int) -> Any:
    seed_globals(0)  # the same for all, so that a sample is the same in any place
    return dataset[index]


def _summary_of(sample: Any) -> Sample:
    summary: Sample = {}
    for name, leaf in leaves(sample):
        if (array := as_array(leaf)) is not None:
            is_of_ids = np.issubdtype(array.dtype, np.integer) and array.dtype != np.uint8
            summary[name] = tuple(array.reshape(-1)[:_MOST_INTEGERS].tolist()) if is_of_ids else array_digest(array)
        elif isinstance(leaf, str):
            summary[name] = array_digest(np.frombuffer(leaf.encode(errors="replace"), np.uint8))
    return summary
