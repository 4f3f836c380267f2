"""The odd item of a long list. The records know only a list's first item, so the samples themselves are compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from preflight._core import budget, debug
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._data.batches import Batches, samples_for
from preflight._data.columns import Kind, Shape
from preflight._data.describe import MOST_POSITIONS, Description
from preflight._readers.context import WorkerContext
from preflight._readers.pool import call
from preflight._readers.reader import ReaderDied
from preflight._search.bisector import Fault
from preflight._search.traits import Trait, aspect_between
from preflight._tensors.fields import children, join

_MOST_COMPARED = 8  # good samples, each of which is read again
_LEAST_AGREEING = 3  # a custom collate function may take items that vary, and fewer could agree by chance
_Form = tuple[Kind, Shape]
_Difference = tuple[str, str, _Form, _Form]  # the field, the path with its positions, the odd form and the usual


def odd_item(fault: Fault, batches: Batches) -> Trait | None:
    culprit = next(index for index in fault.batch if index in fault.samples)
    good = sorted(set(fault.batch) - fault.samples)
    least = 1 if batches.split.has_default_collate else _LEAST_AGREEING
    if len(good) < least or not batches.split.records.has_long_lists:
        return None
    with contextlib.suppress(BatchUnavailable, ReaderDied):
        arguments = batches.arguments([culprit, *good[:_MOST_COMPARED]], fault.seed)
        if found := call(batches.split.readers, first_difference, *arguments):
            field, path, (kind, shape), (usual, usual_shape) = found
            words = (
                f"has an odd item (in sample {culprit}, {path} is {kind.label(shape)} "
                f"where the others have {usual.label(usual_shape)})"
            )
            return Trait(field, aspect_between(kind, shape, usual, usual_shape), words, np.array([culprit]))
    return None


def first_difference(
    context: WorkerContext, indices: list[int], kept: dict[int, bytes], seed: int
) -> _Difference | None:
    """Find where the first sample differs from the others, and they do not among themselves. Runs in a reader."""
    with debug.suppress(Exception):  # this read differs from the trial's
        samples = [samples_for(context, [index], kept, seed)[0] for index in indices]
        return next(_differences(samples, "", "", budget.SHORT_PROBE.start()), None)
    return None


def _differences(values: list[Any], field: str, path: str, deadline: Deadline) -> Iterator[_Difference]:
    odd, *others = map(_form, values)
    if len(set(others)) == 1 and odd != others[0]:
        if field != path:  # outside long lists the records have had their say
            yield field, path, odd, others[0]
    elif odd[0].category == "container":
        parts = [children(value) or {} for value in values]
        is_long = bool(odd[1]) and odd[1][0] > MOST_POSITIONS
        for key in parts[0]:
            same_place = [each[key] for each in parts if key in each]
            if len(same_place) >= min(len(values), 1 + _LEAST_AGREEING) and not deadline.passed:
                yield from _differences(same_place, join(field, "*" if is_long else key), join(path, key), deadline)


def _form(value: Any) -> _Form:
    (description := Description()).add([value], np.zeros(1, np.int64))
    column = next(columns[0] for (field, _), columns in description.columns.items() if not field)
    return column.kind, () if column.kind.category == "text" else tuple(column.dims[0].tolist())
