"""The batch that takes the most memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from preflight._core import budget
from preflight._data.batches import Batches
from preflight._search.edge_cases import typical_samples

_TIMES_THE_USUAL, _NEARLY_ALL = 4, 0.99  # a tail of ordinary lengths stays under this


class LargestBatch:
    """A split's largest batch, at any size."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._samples = batches, _largest_samples(batches)
        self.varies = any(column.shape_varies for _, column in batches.split.records.all_columns())
        self.split, self.size = batches.split.name, len(self._samples)

    def outliers(self) -> list[int]:
        """List the samples that are far larger than nearly all others."""
        split, found = self._batches.split, set[int]()
        for _, column in split.records.all_columns():
            if column.shape_varies:
                sizes = column.sizes()
                found.update(
                    column.indices[sizes > _TIMES_THE_USUAL * np.quantile(sizes, _NEARLY_ALL, method="lower")].tolist()
                )
        return sorted(found - split.excluded)

    def batch(self, size: int) -> Any:
        return self._batches.form(np.resize(self._samples, size).tolist(), 0)


def _largest_samples(batches: Batches) -> list[int]:
    """A batch that can occur and is padded furthest: the longest sample along each axis, among ordinary ones."""
    split, plan, longest = batches.split, batches.split.plan, []
    for _, column in split.records.all_columns():
        usable = column.rows(~np.isin(column.indices, list(split.excluded)) & plan.reaches(column.indices))
        if usable.count and usable.shape_varies:
            longest += usable.indices[[usable.sizes().argmax(), *usable.dims.argmax(axis=0)]].tolist()
    batches.fetch(longest, budget.LONG_PROBE.start())
    longest = batches.at_hand(np.array(list(dict.fromkeys(longest)), np.int64)).tolist()
    if plan.order == "drawn" and (real := plan.batch_of(longest[0] if longest else int(plan.flat[0]))):
        return [index for index in real if index not in split.excluded]
    return (
        np.resize([*longest, *typical_samples(batches)[: plan.batch_size].tolist()], plan.batch_size)
        .astype(int)
        .tolist()
    )
