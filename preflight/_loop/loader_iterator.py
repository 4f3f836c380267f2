"""Stand between a DataLoader and whoever iterates it, below `__iter__`, so that wrappers and subclasses still work."""

from __future__ import annotations

import contextlib
import itertools
import math
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol

from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from preflight._core import debug
from preflight._loop.endless import EndlessPass, endless_loop_of, waiting_loops
from preflight._loop.jumps import Jump
from preflight._loop.kept import Kept, form_of
from preflight._loop.replay_policy import ReplayPolicy
from preflight._tensors.torch_internals import index_sampler_of, make_iterator

Role = Literal["train", "val"]

_MOST_KEPT_BYTES = 2**28  # of one loader's batches. Past it, only their small fields are kept
_LEAST_BATCHES = 2  # of a shortened epoch, before its last


@dataclass(frozen=True)
class Opening:
    """How a pass over a loader begins."""

    make: Callable[[DataLoader], Any]  # gives the real iterator
    has_state: bool = False  # the loader asks its iterator for a `state_dict`
    served: int = 0  # of a pass that is resumed
    has_ended: bool = False


class Source:
    """What outlasts one pass over a loader."""

    def __init__(self, loader: DataLoader, kept_batches: Any = None) -> None:
        """`kept_batches` has those of earlier loaders by their dataset, since a script may make one for each epoch."""
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.role: Role | None = None
        self.place = 0  # of its dataset, among those that the script iterates
        self.left_out = frozenset[int]()  # samples that an earlier round has named
        self.is_counted = False
        self.given = 0  # batches, over all passes and with those that were jumped
        self.batch_count = self.stated_count = _length_of(loader)
        self.endless_loop = endless_loop_of(loader.dataset) if self.is_stream else None
        self.has_ended = False  # once, for real. Until then a stream's length is only what it says
        self.by_size: dict[int | None, Kept] = {}  # a stream's is under None
        is_plain = type(loader.collate_fn) is types.FunctionType and not loader.collate_fn.__closure__
        if kept_batches is not None and is_plain and isinstance(loader.dataset, Dataset) and not self.is_stream:
            self.by_size = kept_batches.setdefault(loader.dataset, {}).setdefault(loader.collate_fn.__code__, {})
        self.by_position: dict[int, Kept] = {}  # of a loader that validates, whose batches may each count
        self.state: dict[str, Any] = {}  # the latest of a StatefulDataLoader's real iterator
        self._kept_bytes = 0
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        sampler = getattr(getattr(loader.batch_sampler, "batch_sampler", None), "sampler", sampler)  # Accelerate's
        is_fixed = isinstance(sampler, SequentialSampler) or getattr(sampler, "shuffle", None) is False
        self._is_in_order = self.is_stream or is_fixed

    @property
    def keeps_each_batch(self) -> bool:
        return self._is_in_order and self.role != "train"

    def keep_at(self, position: int, size: int | None, batch: Any) -> None:
        like = self.by_size.get(size) if self._kept_bytes > _MOST_KEPT_BYTES else None
        self.by_position[position] = Kept(batch, like)
        self._kept_bytes += self.by_position[position].bytes


class Host(Protocol):
    """The run that an iterator belongs to."""

    policy: ReplayPolicy

    def batch_for(self, iterator: LoaderIterator) -> Any: ...

    def reading(self) -> contextlib.AbstractContextManager[None]: ...

    def plan_jump(self, iterator: LoaderIterator, most: float) -> Jump: ...

    def jumped(self, iterator: LoaderIterator, jump: Jump) -> None: ...

    def stop(self, reason: str) -> NoReturn: ...

    def fail(self, error: Exception) -> NoReturn: ...


class LoaderIterator:
    """A DataLoader's iterator. It gives real batches, and during replay kept ones, with the true count and sizes."""

    SERVED, FINISHED = "preflight_served", "_iterator_finished"  # keys of its state

    def __init__(self, loader: DataLoader, source: Source, host: Host, opening: Opening) -> None:
        self.loader, self.source, self._host, self._opening = loader, source, host, opening
        self._tap = _Tap(index_sampler_of(loader), source.left_out)
        self._real: Any = None
        self._reset(loader, opening.served)
        self.has_ended = opening.has_ended

    @property
    def _finished(self) -> bool:
        """A StatefulDataLoader asks this, by this name."""
        return self.has_ended

    def state_dict(self) -> dict[str, Any]:
        """Return the real iterator's last state, with the position that replay has come to."""
        self._note_state()
        return self.source.state | {self.SERVED: self.served, self.FINISHED: self.has_ended}

    def _note_state(self) -> None:
        if self._opening.has_state and self._real is not None:
            with self._host.reading():
                self.source.state = self._real.state_dict()

    def _reset(self, loader: DataLoader, served: int = 0) -> None:
        """Begin a pass. A loader with persistent workers calls this, by this name, for each after the first."""
        self.served = self.first = served
        self._tap.first = 0 if self.source.is_stream else served
        self.indices: Any = None  # of the last batch
        self.has_ended = self.is_counted = self.is_unread = False
        policy = self._host.policy
        if policy.is_replaying and self.source.by_size and not (policy.should_renew() or self._must_be_read()):
            self._real, self.is_unread = None, True
            iter(self._tap)
            return
        with self._host.reading(), policy.renewals.timing() if policy.is_replaying else contextlib.nullcontext():
            if self._real is None:
                self._real = make_iterator(loader, None if self.source.is_stream else self._tap, self._opening.make)
            else:
                self._real._reset(loader)

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        return self._host.batch_for(self)

    def __bool__(self) -> bool:
        return True  # or `__len__` would be asked, which a stream lacks

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def take(self) -> Any:
        """Return the next batch, or raise StopIteration."""
        policy = self._host.policy
        if not policy.is_replaying:
            batch = self._read()
        elif self._real is not None and self._must_be_read():
            with policy.validation.timing():
                batch = self._read()
                self._keep(batch)
                self.source.keep_at(self.served, self._size, batch)
        elif self._real is not None and (not self.served or not self.source.by_size):
            batch = self._renewed()
        elif self._real is not None and self._must_be_counted():
            with policy.counting.timing():
                self._read()
            batch = self.source.by_size[None].give()
        else:
            batch = self._replayed()
        self.served, self.source.given = self.served + 1, self.source.given + 1
        if self.source.is_stream and self.served > (self.source.batch_count or self.served):
            self.source.batch_count = None  # it goes on past its length
            self._require_an_end()
        return batch

    def _require_an_end(self) -> bool:
        """Raise if the script waits for the end of a stream that has none. Return whether it is only to be stopped."""
        source = self.source
        if not source.endless_loop or not (loops := waiting_loops()):
            return False
        if self._host.policy.spec.max_steps is None and (loops > 1 or source.stated_count):
            name = type(self.loader.dataset).__name__
            self._host.fail(EndlessPass(name, source.endless_loop, source.stated_count, self.served))
        return True

    def leave_workers(self) -> None:
        """Go on without the real iterator, in a fork of the process that its workers belong to."""
        self._inherited, self._real = self._real, None  # freeing it would wait for them

    def take_without_workers(self) -> Any:
        if self.source.is_stream and not self.source.by_size:
            self._keep(next(self._alone(None, 0)))
        return self._replayed(workers=0)

    @property
    def _size(self) -> int | None:
        return len(self.indices) if isinstance(self.indices, list | tuple) else None

    def _must_be_read(self) -> bool:
        source = self.source
        return (
            source.keeps_each_batch
            and self.served not in source.by_position
            and self._host.policy.validation.has_left()
        )

    def _must_be_counted(self) -> bool:
        """Return whether a stream is read on during replay, only to learn where it ends."""
        source, policy = self.source, self._host.policy
        is_unknown = source.is_stream and not (source.has_ended or source.endless_loop) and source.role != "val"
        return is_unknown and policy.should_count() and not policy.should_jump()

    def _read(self) -> Any:
        with self._host.reading():
            try:
                batch = next(self._real)
            except StopIteration:
                self.source.batch_count, self.source.has_ended = self.served, True
                raise
        self.indices = self._tap.pending.popleft() if self._tap.pending else None
        return batch

    def _renewed(self) -> Any:
        """Read one real batch, since a dataset may change between epochs. Others like it are replayed."""
        with self._host.policy.renewals.timing():
            batch = self._read()
            if (known := self.source.by_position.get(0)) and not self.served:
                if known.form == form_of(batch):
                    return known.give()
                self.source.by_position.clear()
            self._keep(batch, replaces=True)
        return batch

    def _keep(self, batch: Any, replaces: bool = False) -> None:
        if replaces or self._size not in self.source.by_size:
            self.source.by_size[self._size] = Kept(batch)

    def _replayed(self, workers: int = 1) -> Any:
        source, policy = self.source, self._host.policy
        if self._real is not None:
            self._note_state()
            with self._host.reading(), policy.renewals.timing():
                self._real = None  # this ends its workers
        if self.served >= _LEAST_BATCHES and source.role and policy.should_jump():
            self._jump()
        if not source.is_stream:
            self.indices = self._tap.draw()
        elif self._is_at_the_streams_end():
            raise StopIteration
        # Each new shape costs a real call.
        if (kept := source.by_position.get(self.served)) and source.role != "train":
            if policy.renewals.has_left() or kept.form == source.by_size[self._size].form:
                return kept.give()
        if self._size not in source.by_size:
            with policy.renewals.timing():
                self._keep(next(self._alone([self.indices], workers)))
        return source.by_size[self._size].give()

    def _is_at_the_streams_end(self) -> bool:
        source = self.source
        if source.batch_count:
            return self.served >= source.batch_count and not source.endless_loop
        return source.role == "val" and not self._require_an_end()

    def _alone(self, batches: list[Any] | None, workers: int) -> Iterator[Any]:
        """Read chosen batches, or a stream's first, as the loader would."""
        loader, workers = self.loader, min(workers, self.loader.num_workers)
        options: dict[str, Any] = {"batch_size": loader.batch_size}
        if batches is not None:
            options = {"batch_sampler": batches} if loader.batch_sampler else {"sampler": batches, "batch_size": None}
        if workers:
            options |= {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
        with self._host.reading():
            copy = DataLoader(loader.dataset, collate_fn=loader.collate_fn, num_workers=workers, **options)
            batch = next(make_iterator(copy, None))
        yield batch

    def _jump(self) -> None:
        """Leave out the batches before the loop's next event, or else all but the last of the pass."""
        source, host = self.source, self._host
        most: float = (source.batch_count or 0) - self.served - 1 - host.policy.spare_batches
        if source.batch_count is None and source.is_stream and source.role == "train":
            if not host.policy.should_cut() or self._require_an_end():
                return
            if source.stated_count and waiting_loops():
                host.stop(f"its stream goes on past its length of {source.stated_count:,} batches")
            most = math.inf
        if most <= 0 or (source.role == "val" and not host.policy.should_jump_in_validation()):
            return
        jump = host.plan_jump(self, most)
        if math.isinf(jump.batches):
            host.jumped(self, Jump(0))
            raise StopIteration
        if (count := int(jump.batches)) > 0:
            if not source.is_stream:
                self._tap.skip(count)
            self.served, source.given = self.served + count, source.given + count
            host.jumped(self, jump)


class _Tap:
    """A loader's sampler of batches, which notes what has been drawn for the workers and not yet delivered."""

    def __init__(self, sampler: Any, left_out: frozenset[int]) -> None:
        self._sampler, self._left_out = sampler, left_out
        self._drawing: Iterator[Any] = iter(())
        self.pending: deque[Any] = deque()
        self.first = 0  # the batches that a resumed pass has behind it

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> _Tap:
        self._drawing = map(self._mended, self._sampler) if self._left_out else iter(self._sampler)
        self.pending.clear()
        self.skip(self.first)
        return self

    def __next__(self) -> Any:
        self.pending.append(indices := next(self._drawing))
        return indices

    def _mended(self, indices: Any) -> Any:
        """Put the nearest good sample in the place of one that is left out, so that all counts stay."""
        if isinstance(indices, list | tuple):
            return [self._mended(index) for index in indices]
        if indices not in self._left_out:
            return indices
        nearest = itertools.chain(range(indices, -1, -1), itertools.count(indices))
        return next(index for index in nearest if index not in self._left_out)

    def draw(self) -> Any:
        return self.pending.popleft() if self.pending else next(self._drawing)

    def skip(self, count: int) -> None:
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                self.draw()


def _length_of(loader: DataLoader) -> int | None:
    """Return the batches that one iterator gives. A subclass's own `__len__` may be of something else."""
    with debug.suppress(Exception):
        return DataLoader.__len__(loader)
    return None
