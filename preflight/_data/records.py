"""All that the scan found in one split."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from preflight._core.failure import Failure
from preflight._data.columns import MOST_KEYS, Column, Kind, Shape, merged
from preflight._data.sieve import Columns, Sieve

_MOST_BYTES = 192 * 2**20  # some five million samples, and little beside a training job
_MOST_COLUMNS = 4096  # where keys are data, such as ids, every sample brings new ones
_MOST_CAUSES = 50  # each is a finding, and nobody reads more
_MOST_TEXTS = 3  # enough to show whether the samples' errors say the same
_SAMPLES_PER_RARE_ROW = 10  # once the records are full, rare samples may add a tenth to them
_LEAST_SAVED, _MANY_SAVED_BYTES = 0.25, 2**26  # a part of the samples, or an amount, that no warm-up accounts for

_NEARLY_ALL = 0.95  # a quick read among the slow ones is not kept


@dataclass
class ReadFault:
    """The samples that fail in one way."""

    failure: Failure
    samples: list[int] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)
    texts: dict[int, str] = field(default_factory=dict)  # what the exceptions of the first few say
    # Where the causes are too many to keep apart: the exceptions' classes. `texts` then hold the class too.
    kinds: set[str] = field(default_factory=set)


@dataclass
class Variant:
    """The samples in which a field has one kind and one shape."""

    kind: Kind
    shape: Shape
    indices: np.ndarray


class Records:
    def __init__(self, most_bytes: int = 0, most_saved_bytes: int = 0) -> None:
        self._most_bytes = max(most_bytes, _MOST_BYTES)
        self._sieve: Sieve | None = None
        self._keys: set[tuple[str, Kind]] = set()
        self._pieces: dict[str, dict[Kind, list[Column]]] = {}
        self._held_bytes = 0
        self.faults: dict[object, ReadFault] = {}
        self.failed: set[int] = set()
        self.hiccups = 0  # reads that failed once, and then worked
        self.kept: dict[int, bytes] = {}  # notable samples as they were read: a second read may differ
        self.saved = 0  # how many more are kept there only because they are slow to read
        self.saved_bytes, self.most_saved_bytes = 0, most_saved_bytes
        self.described = 0
        self.sample_bytes = 0
        self.read_s = 0.0  # summed over the readers
        self.first_reads_s: list[float] = []  # one for each reader
        self.sifted_after = 0  # how many samples filled the records, if they are full
        self.has_every_field = True

    @property
    def scanned(self) -> int:
        return self.described + len(self.failed)

    @property
    def sample_s(self) -> float:
        """The mean read, without each reader's first, which also imports and opens what the later ones use."""
        first = self.first_reads_s if self.scanned > len(self.first_reads_s) else []
        return max(0.0, self.read_s - sum(first)) / max(1, self.scanned - len(first))

    @property
    def has_saved_reads(self) -> bool:
        """Whether reading is slow as a rule, and not only where a reader warms up."""
        return self.saved > _LEAST_SAVED * self.described or self.saved_bytes > _MANY_SAVED_BYTES

    @property
    def is_saving(self) -> bool:
        """Whether nearly every sample so far has been kept for the steps."""
        return self.saved > 0 and len(self.kept) > _NEARLY_ALL * self.described

    @property
    def has_long_lists(self) -> bool:
        """Of their items, only the first's kind and shape are recorded."""
        return any("*" in name for name in self._pieces)

    def add_columns(self, columns: Columns) -> None:
        admitted = {key: column for key, column in columns.items() if self._admits(key)}
        for (name, kind), column in (
            self._sifted(admitted) if self._held_bytes > self._most_bytes else admitted
        ).items():
            self._held_bytes += sum(array.nbytes for array in column.arrays().values())
            self._pieces.setdefault(name, {}).setdefault(kind, []).append(column)

    def add_failure(self, index: int, failure: Failure, file: str | None = None) -> None:
        if index in self.failed:
            return
        if failure.origin in self.faults or len(self.faults) < _MOST_CAUSES:
            self._add(self.faults.setdefault(failure.origin, ReadFault(failure)), index, failure.text_with_cause, file)
        else:
            self._add(self._rest(failure, {failure.what}), index, str(failure), file)

    def _rest(self, failure: Failure, kinds: set[str]) -> ReadFault:
        """Returns the fault that gathers the causes for which there is no room, with these kinds noted."""
        fault = self.faults.setdefault(failure.how, ReadFault(failure))
        fault.kinds |= kinds
        return fault

    def _add(self, fault: ReadFault, index: int, text: str, file: str | None) -> None:
        self.failed.add(index)
        fault.samples.append(index)
        if len(fault.texts) < _MOST_TEXTS or index < max(fault.texts):
            fault.texts = dict(sorted((fault.texts | {index: text}).items())[:_MOST_TEXTS])
        if file:
            fault.files[index] = file

    def forgive(self, indices: list[int]) -> None:
        """Forget that these samples failed."""
        self.failed.difference_update(indices)
        for key, fault in list(self.faults.items()):
            fault.samples = [index for index in fault.samples if index in self.failed]
            fault.files = {index: file for index, file in fault.files.items() if index in self.failed}
            fault.texts = {index: text for index, text in fault.texts.items() if index in self.failed}
            if not fault.samples:
                del self.faults[key]

    def absorb(self, other: Records) -> None:
        """Take in what another rank found in its part of the samples."""
        self.add_columns({(name, column.kind): column for name, column in other.all_columns()})
        for fault in other.faults.values():
            for index in sorted(fault.samples):
                text, file = fault.texts.get(index, ""), fault.files.get(index)
                if not fault.kinds:
                    self.add_failure(index, replace(fault.failure, text=text, cause=""), file)
                elif index not in self.failed:
                    self._add(self._rest(fault.failure, fault.kinds), index, text, file)
        self.kept |= other.kept
        self.saved += other.saved
        self.saved_bytes += other.saved_bytes
        self.described += other.described
        self.sample_bytes += other.sample_bytes
        self.read_s += other.read_s
        self.first_reads_s += other.first_reads_s
        self.sifted_after = self.sifted_after or other.sifted_after
        self.has_every_field &= other.has_every_field

    def save(self, samples: dict[int, bytes]) -> None:
        self.kept |= samples
        self.saved += len(samples)
        self.saved_bytes += sum(map(len, samples.values()))

    def renumber(self, new: Callable[[Any], Any]) -> None:
        """Give each sample another number. `new` takes one, or an array of them."""
        for _, column in self.all_columns():
            column.indices = new(column.indices.astype(np.int64))
        for fault in self.faults.values():
            fault.samples = [int(new(index)) for index in fault.samples]
            fault.files = {int(new(index)): file for index, file in fault.files.items()}
            fault.texts = {int(new(index)): text for index, text in fault.texts.items()}
        self.failed = {int(new(index)) for index in self.failed}
        self.kept = {int(new(index)): sample for index, sample in self.kept.items()}

    def fields(self) -> list[str]:
        return list(self._pieces)

    def columns(self, name: str) -> list[Column]:
        """Return a column for each kind that the field has, the commonest first."""
        for pieces in self._pieces.get(name, {}).values():
            pieces[:] = [merged(pieces)]
        columns = (pieces[0] for pieces in self._pieces.get(name, {}).values())
        return sorted(columns, key=lambda column: (-column.count, column.indices.min()))

    def all_columns(self) -> Iterator[tuple[str, Column]]:
        return ((name, column) for name in self.fields() for column in self.columns(name))

    def variants(self, name: str) -> list[Variant]:
        """List the field's variants, the commonest first. The length of a text is no part of its shape."""
        found = [
            Variant(column.kind, shape, indices)
            for column in self.columns(name)
            for shape, indices in ([((), column.indices)] if column.kind.category == "text" else column.shapes())
        ]
        return sorted(found, key=lambda variant: -len(variant.indices))

    def indices(self) -> np.ndarray:
        """Return the samples that were read without a failure."""
        return np.concatenate([column.indices for column in self.columns("")] or [np.empty(0, np.int64)])

    def _admits(self, key: tuple[str, Kind]) -> bool:
        if len(self._keys) < _MOST_COLUMNS:
            self._keys.add(key)
        self.has_every_field &= key in self._keys and len(key[1].keys) < MOST_KEYS
        return key in self._keys

    def _sifted(self, columns: Columns) -> Columns:
        """Return every field of the samples that the sieve passes. The others are only counted."""
        if self._sieve is None:
            held = {(name, column.kind): column for name, column in self.all_columns()}
            count = sum(column.count for column in self.columns(""))
            self._sieve, self.sifted_after = Sieve(held, count, room=count // _SAMPLES_PER_RARE_ROW), count
        wanted, sifted = self._sieve.sift(columns), {}
        for key, column in columns.items():
            kept = column.rows(np.isin(column.indices, wanted))
            if kept.count:
                sifted[key] = replace(kept, dropped=column.count - kept.count)
            else:
                self._pieces[key[0]][key[1]][-1].dropped += column.count
        return sifted
