"""Have every kind of loader that torch and torchdata offer give a `LoaderIterator` in place of its iterator."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from preflight._loop.loader_iterator import LoaderIterator, Opening
from preflight._system.containment.stand_ins import on_import
from preflight._system.patch import patched
from preflight._tensors.torch_internals import LOADER_ITERATOR

# Takes the loader and how its pass opens. It gives None where the real iterator is wanted.
NewIterator = Callable[[DataLoader, Opening], LoaderIterator | None]


@contextlib.contextmanager
def intercepting_loaders(new_iterator: NewIterator) -> Iterator[None]:
    def plain_iterator(real: Any, loader: DataLoader) -> Any:
        return new_iterator(loader, Opening(real)) or real(loader)

    def stateful_iterator(real: Any, loader: Any) -> Any:
        if (iterator := new_iterator(loader, _resumed(real, loader))) is None:
            return real(loader)
        loader.next_iter_state = None
        return iterator

    def nodes_iterator(real: Any, loader: Any) -> Any:
        if loader not in streams:
            streams[loader] = DataLoader(_Nodes(loader), batch_size=None, collate_fn=_unchanged)
        return new_iterator(streams[loader], Opening(lambda _: real(loader))) or real(loader)

    def patch(owner: type, name: str, stand_in: Callable[..., Any]) -> None:
        stack.enter_context(patched([(owner, name, functools.partialmethod(_call, stand_in, getattr(owner, name)))]))

    def patch_stateful(module: types.ModuleType) -> None:
        patch(module.StatefulDataLoader, "_get_iterator", stateful_iterator)

    streams: weakref.WeakKeyDictionary[Any, DataLoader] = weakref.WeakKeyDictionary()
    with contextlib.ExitStack() as stack:
        patch(*LOADER_ITERATOR, plain_iterator)
        on_import("torchdata.stateful_dataloader", patch_stateful)
        on_import("torchdata.nodes", lambda module: patch(module.Loader, "__iter__", nodes_iterator))
        yield


def _call(loader: Any, stand_in: Callable[..., Any], real: Callable[..., Any]) -> Any:
    return stand_in(real, loader)


def _resumed(real: Any, loader: Any) -> Opening:
    """Take up a pass of a StatefulDataLoader where its state says. A stream is given its own state back."""
    state = loader.next_iter_state
    if state is None:
        return Opening(real, has_state=True)
    own_count = state.get("_snapshot", {}).get("_snapshot_step", 0) + state.get("_steps_since_snapshot", 0)
    served = state.get(LoaderIterator.SERVED) or state.get("_num_yielded", own_count)

    def make(loader: Any) -> Any:
        if not isinstance(loader.dataset, IterableDataset):
            loader.next_iter_state = None
        return real(loader)

    return Opening(make, has_state=True, served=served, has_ended=bool(state.get(LoaderIterator.FINISHED)))


class _Nodes(IterableDataset):
    """The batches of a `torchdata.nodes.Loader`, from copies of its nodes, which the script's own reads leave alone."""

    def __init__(self, loader: Any) -> None:
        base = next(kind for kind in type(loader.root).__mro__ if kind.__name__ == "BaseNode")
        unread, kind = _copied(loader.root, base), type(loader)
        self._new_loader = lambda: kind(_copied(unread, base))

    def __iter__(self) -> Iterator[Any]:
        loader = self._new_loader()
        loader.root.reset()
        yield from loader.root


def _copied(value: Any, base: type) -> Any:
    """Copy a tree of nodes, and share the data and the functions that they hold."""
    if type(value) is dict and any(isinstance(part, base) for part in value.values()):
        return {name: _copied(part, base) for name, part in value.items()}
    if not isinstance(value, base):
        return value
    node = copy.copy(value)
    vars(node).update({name: _copied(part, base) for name, part in vars(value).items()})
    return node


def _unchanged(batch: Any) -> Any:
    return batch
