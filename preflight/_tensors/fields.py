"""Fields: the paths of keys, positions and attribute names that lead into a sample or a batch."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_NO_TENSORS = {int, float, bool, str, type(None)}
MOST_DEPTH = 16  # no sample nests deeper, unless it refers to itself


def join(field: str, key: object) -> str:
    return f"{field}.{key}" if field else str(key)


def children(value: Any) -> dict[Any, Any] | None:
    """Return the parts of a container by name, or None for a leaf."""
    if isinstance(value, torch.Tensor | np.ndarray | str | bytes | int | float | type):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    # A graph library's sample, or a plain object that holds tensors.
    parts = value.to_dict() if hasattr(type(value), "num_nodes") else getattr(value, "__dict__", {})
    public = {name: part for name, part in parts.items() if not str(name).startswith("_")}
    return public if any(isinstance(part, torch.Tensor | np.ndarray) for part in public.values()) else None


def pick(value: Any, field: str) -> Any:
    """Raises KeyError where the field does not exist."""
    if not field:
        return value
    if isinstance(value, list | tuple):
        head, _, rest = field.partition(".")
        if head == "*" and value:
            return pick(value[0], rest)
        if head.isdecimal() and int(head) < len(value):
            return pick(value[int(head)], rest)
    parts = {str(name): part for name, part in (children(value) or {}).items()}
    if field in parts:
        return parts[field]
    for name, part in parts.items():
        if field.startswith(name + "."):  # a key may itself hold dots
            return pick(part, field[len(name) + 1 :])
    raise KeyError(field)


def leaves(value: Any, field: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts = None if depth > MOST_DEPTH or is_number_list(value) else children(value)
    if parts is None:
        yield field, value
    else:
        for name, part in parts.items():
            yield from leaves(part, join(field, name), depth + 1)


def tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((field, leaf) for field, leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def is_number_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float) and len(value) > 2


def rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    """Make a container of the same type that holds other parts."""
    if isinstance(container, MutableMapping):
        result = copy.copy(container)
        for name, part in parts.items():
            result[name] = part
        return result
    if isinstance(container, Mapping):
        return type(container)(parts)  # type: ignore[call-arg]
    if isinstance(container, tuple) and hasattr(container, "_make"):
        return container._make(parts.values())
    if isinstance(container, list | tuple):
        return type(container)(parts.values())
    result = copy.copy(container)
    for name, part in parts.items():
        (object.__setattr__ if dataclasses.is_dataclass(result) else setattr)(result, name, part)
    return result


def map_leaves(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    if depth > MOST_DEPTH or (parts := children(value)) is None:
        return change(value)
    return rebuilt(value, {name: map_leaves(part, change, depth + 1) for name, part in parts.items()})


def as_array(leaf: Any) -> np.ndarray | None:
    """Return a leaf's numbers, without a copy where that is possible, or None if it has none that can be read."""
    if isinstance(leaf, torch.Tensor):
        try:
            return leaf.numpy()
        except (RuntimeError, TypeError):
            if leaf.is_meta or leaf.is_quantized or not is_plain(leaf):
                return None
            plain = leaf.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
            return (plain.float() if plain.is_floating_point() and plain.element_size() < 4 else plain).numpy()
    if isinstance(leaf, np.ndarray | np.generic | int | float | list) or is_image(leaf):
        try:
            array = np.asarray(leaf)
        except (ValueError, TypeError, RuntimeError):
            return None
        return array if array.dtype.kind in "biufc" else None
    return None


def stored_values(leaf: Any) -> np.ndarray | None:
    """Return a leaf's numbers as `as_array` does, and also the values that a sparse or a nested tensor stores."""
    if isinstance(leaf, torch.Tensor) and (leaf.is_nested or "sparse" in str(leaf.layout)):
        return as_array((leaf.coalesce() if leaf.is_sparse else leaf).values())
    return as_array(leaf)


def tensor_bytes(tensor: torch.Tensor) -> int:
    if "sparse" in str(tensor.layout) and (values := stored_values(tensor)) is not None:
        return values.nbytes + 8 * tensor.sparse_dim() * len(values)
    return tensor.numel() * tensor.element_size()


@functools.lru_cache(1024)
def stride_oddity(strides: tuple[int, ...], itemsize: int) -> str:
    """Why torch would refuse an array with these strides, even along an axis of length one."""
    if any(stride % max(1, itemsize) for stride in strides):
        return "uneven strides"
    return "negative strides" if min(strides, default=0) < 0 else ""


def is_image(value: Any) -> bool:
    """Return whether this is a Pillow image, without importing Pillow."""
    return hasattr(type(value), "getbands")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Quicker than `fields.tensors`, for an operation's arguments."""
    found: list[torch.Tensor] = []
    _gather((value,), found)
    return iter(found)


def _gather(items: Iterable[Any], found: list[torch.Tensor]) -> None:
    for item in items:
        if type(item) in _NO_TENSORS:
            continue
        if isinstance(item, (tuple, list)):
            _gather(item, found)
        elif isinstance(item, dict):
            _gather(item.values(), found)
        elif isinstance(item, torch.Tensor):
            found.append(item)


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return what this rank holds of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor  # type: ignore[attr-defined]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return local_part(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):  # sparse, nested and lazy tensors
        return None
