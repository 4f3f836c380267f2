"""One sample, beside a typical one, with the value after each transform."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from preflight._cli.token_view import token_lines
from preflight._core import budget, debug
from preflight._core.deadline import Deadline
from preflight._core.errors import ConfigError
from preflight._core.event_sink import EventSink
from preflight._core.failure import Failure
from preflight._core.words import counted, printable, shortened
from preflight._data.chunks import stream_from
from preflight._data.columns import INFINITY, NAN
from preflight._data.describe import Description
from preflight._data.files import listed_files
from preflight._data.order import SpreadOrder
from preflight._data.split import Split
from preflight._data.transforms import watching_transforms
from preflight._device.device import Device
from preflight._engine.judge import Judge
from preflight._engine.report_builder import ReportBuilder
from preflight._engine.script_loader import with_loader
from preflight._loop.run import Run
from preflight._readers.context import DESCRIBING, OURS, WorkerContext
from preflight._readers.pool import Timeouts, call
from preflight._readers.reader import ReaderDied
from preflight._report import terminal
from preflight._report.files import write_whole
from preflight._sources.config.build import Builder, enter_folder
from preflight._sources.config.schema import Config
from preflight._stages import reading
from preflight._stages.script.launch import Launch
from preflight._stages.target_tracer import TargetTracer
from preflight._system.patch import patched
from preflight._targets.token_targets import TokenTargets
from preflight._tensors.fields import as_array, leaves
from preflight._tensors.pictures import as_picture, encoded
from preflight._tensors.seeds import seed_globals
from preflight._tensors.torch_internals import become_worker

_COMPARED = 15  # other samples, whose commonest form is the typical one
_MOST_LEAVES = 1000  # that are searched for texts to quote
_KEY_LETTERS, _TEXT_LETTERS, _FIELDS_PER_TRANSFORM, _MOST_PICTURES = 200, 40, 3, 8  # what fits on a screen
Fields = dict[str, tuple[str, str]]  # each field's type and shape, and its values


def show_sample(config: Config, name: str, index: int, image: Path | None, worker: int | None = None) -> bool:
    """Print one sample. Returns whether it could be read."""
    split = _built(config, name)
    was_read = split is not None and _show(split, index, image, worker)
    if was_read and image:
        _say("", f"Wrote {image}")
    return was_read


def show_scripts_sample(launch: Launch, name: str, index: int, image: Path | None, worker: int | None) -> bool:
    """Run a script to its loader, without letting it print, and then print one sample."""
    results, sink = [], EventSink(lambda _: None)
    with contextlib.ExitStack() as quiet:

        def show(loader: Any, run: Run) -> None:
            quiet.close()
            split = Split(name, loader, launch.settings, sink)
            reading.plan(split, budget.PLANNING.of(Deadline()))
            token_targets = next(
                each for each in run.callbacks if isinstance(each, TargetTracer)
            ).supervision.token_targets
            results.append(_show(split, index, image, worker, token_targets))
            sys.stdout.flush()
            quiet.enter_context(_silenced())

        quiet.enter_context(_silenced())
        with_loader(launch, name, sink, show, learns_targets=True)
    return results[0]


def _show(
    split: Split, index: int, image: Path | None, worker: int | None, token_targets: TokenTargets | None = None
) -> bool:
    name = split.name
    if worker is not None and not 0 <= worker < split.workers:
        raise ConfigError(f"--worker {worker}: the loader has {counted(split.workers, 'worker')}, numbered from 0")
    ids, keys = split.plan.ids, split.plan.keys
    length = len(keys) if keys else split.plan.length
    index += length if index < 0 and length and ids is None else 0
    if ids is not None and index not in ids:
        raise ConfigError(f"there is no sample {index:,}: the sampler asks for ids from {ids[0]:,} to {ids[-1]:,}")
    if ids is None and (index < 0 or (length is not None and index >= length)):
        raise ConfigError(f"there is no sample {index:,}" + (f": {name} has {length:,}" if length else ""))
    typical = _typical(split, index, worker)
    _say(f"{name} sample {index:,}" + (f" of {length:,}" if length and ids is None else ""))
    if keys:
        _say(f"key   {shortened(repr(keys[index]), _KEY_LETTERS)}")
    with debug.suppress(Exception):
        for path in listed_files(split.loader.dataset, index) if split.plan.is_positional else ():
            _say(f"file  {path}")
    steps: list[list[str]] = []
    faulthandler.enable()  # a read that crashes ends this process, so its stack is all that can be shown
    try:
        sample = _read(split, index, worker, steps)
        fields = fields_of(sample)
    except ConfigError:
        raise
    except Exception as error:
        failure = Failure.caught(error)
        _table(["transform", "gives"], steps)
        _say("", *(f"  {line}" for line in failure.stack), f"Reading it raises {failure}")
        return False
    _table(["transform", "gives"], steps)
    number, usual = typical or (None, {})
    rows = []
    for field in fields | usual:
        own, other = fields.get(field, ("missing", "")), usual.get(field, ("missing", ""))
        rows.append([field or "(sample)", " ".join(own)])
        rows[-1] += [" ".join(other), "<- differs" if own[0] != other[0] else ""] if typical else []
    _table(["field", "this sample", *([f"a typical one ({number:,})", ""] if typical else [])], rows)
    with debug.suppress(Exception):  # a collate function may refuse a batch of one
        for line in token_lines(split, sample, token_targets):
            _say(line)
    if image:
        _save(sample, image)
    return True


def fields_of(sample: Any) -> Fields:
    description, values = Description(), dict(itertools.islice(leaves(sample), _MOST_LEAVES))
    description.add([sample], np.zeros(1, np.int64))
    found = {}
    for (field, kind), (column,) in description.columns.items():
        if kind.category == "container" and column.dims.all():
            continue
        label, words = kind.label(None if kind.category == "text" else tuple(column.dims[0].tolist())), ""
        if kind.category == "text" and field in values:
            words = shortened(repr(values[field]), _TEXT_LETTERS)
        elif column.low is not None and column.high is not None and column.nonfinite is not None:
            ends = [f"{end[0]:.6g}" for end in (column.low, column.high) if not np.isnan(end[0])]
            flags = [flag for bit, flag in ((NAN, "NaN"), (INFINITY, "infinity")) if column.nonfinite[0] & bit]
            words = " and ".join(filter(None, [" to ".join(dict.fromkeys(ends)), *flags]))
        found[field] = label, words
    return found


def describe_others(context: WorkerContext, index: int, stream: bool) -> Fields:
    """Describe a sample, or give nothing if it cannot be read. Runs in a reader."""
    try:
        sample = list(stream_from(context, index, 1))[0] if stream else context.read(index)
        with context.phase(DESCRIBING):
            return fields_of(sample)
    except Exception as error:
        debug.record(error)
        return {}


def _built(config: Config, name: str) -> Split | None:
    os.environ["PREFLIGHT"] = "0"  # a training script that the config imports may itself call the hook
    enter_folder(config)
    report_builder = ReportBuilder(config.settings.checks)
    builder = Builder(config, Device(), sink := EventSink(report_builder.take))
    Judge(sink, config.settings.checks)
    builder.import_targets()
    if (loader := builder.loader(name)) is None:
        if not report_builder.report().findings:
            raise ConfigError("--split val: the config has no val_dataset")
        terminal.show(report_builder.report())
        return None
    split = Split(name, loader, config.settings, sink)
    reading.plan(split, budget.PLANNING.of(Deadline()))
    return split


def _typical(split: Split, index: int, worker: int | None) -> tuple[int, Fields] | None:
    """Find a typical sample, in a process that can be lost: the others may be worse than the one asked for."""
    others = range(_COMPARED) if split.is_stream else SpreadOrder(split.plan.indices, 0).take(_COMPARED)
    found: dict[int, Fields] = {}
    role = None if worker is None else (worker, split.workers)
    with (
        split.pools.helper(Timeouts(*budget.SHOW_READ_S), worker=role) as helper,
        _silenced(),
        contextlib.suppress(ReaderDied),
    ):
        for other in (other for other in others if other != index or split.is_stream):
            if fields := call(helper, describe_others, other, split.is_stream):
                found[other] = fields
    found.pop(index, None)
    kinds = {number: str([(field, label) for field, (label, _) in fields.items()]) for number, fields in found.items()}
    commonest = Counter(kinds.values()).most_common(1)
    return next(((number, found[number]) for number, kind in kinds.items() if kind == commonest[0][0]), None)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Silence the readers that are forked inside: their prints and breakpoints are not this sample's."""
    sys.stdout.flush()
    with open(os.devnull, "w") as nowhere, patched([(sys, "stdout", nowhere), (sys, "breakpointhook", lambda: None)]):
        yield


def _read(split: Split, index: int, worker: int | None, steps: list[list[str]]) -> Any:
    def watch(name: str, run: Callable[[], Any]) -> Any:
        steps.append([name, "FAILS"])
        result = run()
        steps[-1][1] = ", ".join(
            " ".join(parts) for parts in itertools.islice(fields_of(result).values(), _FIELDS_PER_TRANSFORM)
        )
        return result

    context = WorkerContext(split.pools.loader_parts, [0, -1, OURS])
    seed_globals(split.settings.seed)
    if worker is not None:
        become_worker(worker, split.workers, split.settings.seed, split.pools.loader_parts.dataset)
        if split.pools.loader_parts.worker_init_fn:
            split.pools.loader_parts.worker_init_fn(worker)
    with watching_transforms(split.loader.dataset, watch):
        if not split.is_stream:
            return context.read(index)
        for position, sample in enumerate(stream_from(context, 0, index + 1)):
            if position == index:
                return sample
            steps.clear()
    raise ConfigError(f"there is no sample {index:,}: the stream ends before it")


def _save(sample: Any, path: Path) -> None:
    pictures = [picture for _, leaf in leaves(sample) if (picture := as_picture(as_array(leaf))) is not None][
        :_MOST_PICTURES
    ]
    if not pictures:
        raise ConfigError("--image: no field of this sample looks like an image")
    height = max(len(picture) for picture in pictures)
    padded = [np.pad(p.repeat(3 // p.shape[2], 2), ((0, height - len(p)), (0, 0), (0, 0))) for p in pictures]
    write_whole(path, encoded(np.concatenate(padded, axis=1), path.suffix.lower()))


def _table(head: list[str], rows: list[list[str]]) -> None:
    if rows:
        cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (head, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        _say("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _say(*lines: str) -> None:
    text = printable("\n".join(lines))
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
