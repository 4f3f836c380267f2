"""The plain values that may change a network's path: its attributes, its config, its globals and its numeric arguments.

A flag or a word counts as it is. A number may differ at every step, so it counts by its place among the numbers that
the network's own code compares with.
"""

from __future__ import annotations

import ast
import bisect
import dataclasses
import functools
import inspect
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from preflight._core.failure import is_users
from preflight._loop.places import tree_of_file
from preflight._tensors.objects import attributes

_NUMBERS = (int, float, np.integer, np.floating)
_WORDS = (bool, np.bool_, str, type(None))
_SEQUENCES = (list, tuple)
_MOST_ENTRIES = 256  # of a config. A larger mapping is a vocabulary or a cache
_MOST_ITEMS = 16  # of a list of settings, such as the stages that are on
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class Switches:
    def __init__(self, layers: list[torch.nn.Module]) -> None:
        functions = [each for kind in set(map(type, layers)) for each in _users_functions(kind)]
        tables = {id(vars(layer)): vars(layer) for layer in layers}
        slots = [(each.__globals__, name) for each in functions for name in _globals_read_by(each)]
        held = [value for table in tables.values() for name, value in table.items() if name not in _OF_EVERY_MODULE]
        for value in (*held, *(table[name] for table, name in slots)):
            if (config := _as_config(value)) is not None:
                tables[id(config)] = config
        slots += [(table, name) for table in tables.values() for name in table if name not in _OF_EVERY_MODULE]
        slots = [(table, name) for table, name in slots if _is_plain(table[name])]
        self._tables, self._size = list(tables.values()), sum(map(len, tables.values()))
        self._owners, self._names = [table for table, _ in slots], [name for _, name in slots]
        self._lists = [value for table, name in slots if type(value := table[name]) is list]
        compared, self._has_modulo = _compared_in(functions)
        values = (*compared, *(table[name] for table, name in slots if name in compared))
        items = (item for value in values for item in (value if type(value) in _SEQUENCES else [value]))
        self._thresholds = sorted({0, *(item for item in items if _is_number(item) and item == item)})
        self._last: tuple[object, ...] = ()
        self._kept_alive: list[Any] = []  # or a new value might get the id of the old
        self._state: tuple[Hashable, Hashable] = None, None

    @property
    def is_outdated(self) -> bool:
        """Whether an attribute has been added or removed."""
        return sum(map(len, self._tables)) != self._size

    def state(self) -> tuple[Hashable, Hashable]:
        """Return what decides the path, and the exact numbers."""
        values = list(map(dict.get, self._owners, self._names))
        if (identities := (*map(id, values), *(tuple(map(id, each)) for each in self._lists))) != self._last:
            self._last, self._kept_alive = identities, [value for value in values if _is_plain(value)]
            self._state = hash(tuple(map(self._kind_of, values))), hash(tuple(filter(_is_number, values)))
        return self._state

    def place_of(self, number: float) -> Hashable:
        """Return what two numbers share if the network's comparisons cannot tell them apart."""
        thresholds = self._thresholds
        multiples = tuple(each for each in thresholds if each > 1 and not number % each) if self._has_modulo else ()
        return bisect.bisect_left(thresholds, number), bisect.bisect_right(thresholds, number), multiples

    def _kind_of(self, value: Any) -> Hashable:
        if type(value) in _SEQUENCES:
            return tuple(map(self._kind_of, value[:_MOST_ITEMS]))
        if _is_number(value):
            return self.place_of(value)
        return (id(type(value)), value) if type(value) in _WORDS else id(type(value))


def _is_number(value: Any) -> bool:
    return issubclass(type(value), _NUMBERS) and type(value) is not bool


def _is_plain(value: Any) -> bool:
    if type(value) in _SEQUENCES:
        return 0 < len(value) <= _MOST_ITEMS and all(type(item) in _WORDS or _is_number(item) for item in value)
    return type(value) in _WORDS or _is_number(value)


def _as_config(value: Any) -> dict[Any, Any] | None:
    """Return the table of a mapping or of an object that only holds settings."""
    kind = type(value)
    is_config = dataclasses.is_dataclass(kind) or any(word in kind.__name__ for word in ("Namespace", "Config", "Arg"))
    table = value if issubclass(kind, dict) else getattr(value, "__dict__", None) if is_config else None
    return table if isinstance(table, dict) and 0 < dict.__len__(table) <= _MOST_ENTRIES else None


def _users_functions(kind: type) -> Iterator[types.FunctionType]:
    for name, value in (item for base in kind.__mro__ for item in vars(base).items()):
        if isinstance(value, types.FunctionType) and name != "__init__":
            if isinstance(function := inspect.unwrap(value), types.FunctionType):
                yield from [function] if is_users(function.__code__.co_filename) else ()


def _globals_read_by(function: types.FunctionType) -> list[str]:
    names = (node.id for node in _nodes_of(function.__code__) if isinstance(node, ast.Name))
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    return [name for name in dict.fromkeys(names) if name in function.__globals__ and name not in own]


def _compared_in(functions: list[types.FunctionType]) -> tuple[set[Any], bool]:
    """Return the constants and the names that stand in comparisons, and whether one of those takes a remainder."""
    comparisons = (node for each in functions for node in _nodes_of(each.__code__) if isinstance(node, ast.Compare))
    parts = [part for comparison in comparisons for part in ast.walk(comparison)]
    found = {attributes(part).get(field) for part in parts for field in ("id", "attr")}
    found |= {part.value for part in parts if isinstance(part, ast.Constant)}
    return found, any(isinstance(part, ast.Mod) for part in parts)


@functools.lru_cache(maxsize=1024)
def _nodes_of(code: types.CodeType) -> list[ast.AST]:
    for node in ast.walk(tree_of_file(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno == min([node.lineno, *(each.lineno for each in node.decorator_list)]):
                return list(ast.walk(node))
    return []
