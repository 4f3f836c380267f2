"""Tell from their code a stream that never ends, and a loop that never leaves it."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from preflight._core.failure import Frame, is_users
from preflight._loop.places import is_an_exit, statements_at, tree_of_file, users_frames

_ENDLESS_ITERATORS = ("cycle", "count", "itertools.cycle", "itertools.count")
_PASSING_ON = ("enumerate", "tqdm", "tqdm.tqdm", "iter", "track")  # these end only when what they are given does


@dataclass
class EndlessPass(Exception):
    """The script waits for the end of a stream that has none."""

    dataset: str
    loop_line: str  # of the stream's own loop
    stated_batches: int | None
    batches: int  # that it has given

    def __reduce__(self) -> tuple[Any, ...]:
        return EndlessPass, dataclasses.astuple(self)


def endless_loop_of(dataset: Any) -> str | None:
    """Return the line of the loop from which a stream's `__iter__` never comes back, if it has one."""
    code = getattr(inspect.unwrap(type(dataset).__iter__), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return None
    for function in ast.walk(tree_of_file(code.co_filename)):
        if isinstance(function, ast.FunctionDef) and function.lineno == code.co_firstlineno:
            if any(isinstance(node, ast.Return) for node in ast.walk(function)):
                return None
            loop = next((each for each in function.body if _is_endless(each)), None)
            return Frame(code.co_filename, loop.lineno, "").place if loop else None
    return None


def waiting_loops() -> int:
    """Return how many loops the running script is in, or 0 unless the innermost is a `for` that takes every batch."""
    frame: Any = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        if not str(frame.f_globals.get("__name__")).startswith(("preflight.", "tqdm.", "rich.", "accelerate.")):
            return 0
        frame = frame.f_back
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return 0
    *_, loop = [None, *statements_at(frame, frame.f_lineno)]
    if not isinstance(loop, ast.For) or _can_leave(loop) or not _is_taken_whole(loop.iter, frame):
        return 0
    around = (each for outer in users_frames() for each in statements_at(outer, outer.f_lineno))
    return sum(isinstance(each, ast.For | ast.While) for each in around)


def _is_endless(loop: ast.stmt) -> bool:
    if isinstance(loop, ast.While):
        is_unbounded = isinstance(loop.test, ast.Constant) and bool(loop.test.value)
    else:
        call = loop.iter if isinstance(loop, ast.For) else None
        is_unbounded = isinstance(call, ast.Call) and ast.unparse(call.func) in _ENDLESS_ITERATORS
    return is_unbounded and not _can_leave(loop)


def _is_taken_whole(source: ast.expr, frame: Any) -> bool:
    while isinstance(source, ast.Call) and ast.unparse(source.func) in _PASSING_ON and source.args:
        source = source.args[0]
    if isinstance(source, ast.Name):  # it may hold an islice or a zip
        kind = type(frame.f_locals.get(source.id, frame.f_globals.get(source.id)))
        return kind.__module__ not in ("builtins", "itertools") or kind is enumerate
    return isinstance(source, ast.Attribute | ast.Subscript) or ast.unparse(source).startswith("DataLoader(")


def _can_leave(loop: ast.AST) -> bool:
    exits = (node for node in ast.walk(loop) if isinstance(node, ast.Return | ast.Raise) or is_an_exit(node))
    return any(exits) or any(_own_breaks(loop))


def _own_breaks(node: ast.AST) -> Iterator[ast.Break]:
    for part in ast.iter_child_nodes(node):
        if isinstance(part, ast.Break):
            yield part
        elif not isinstance(part, ast.For | ast.While):
            yield from _own_breaks(part)
