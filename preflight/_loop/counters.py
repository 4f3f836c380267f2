"""Shorten a `while` loop that counts its own steps and has no DataLoader, by moving its counter on."""

from __future__ import annotations

import ast
import ctypes
import sys
from collections.abc import Iterator
from types import FrameType

from preflight._core import debug
from preflight._loop.places import statements_at, users_frames, variables_of

_MARGIN = 3  # steps that run on either side of each one that matters
_PLAIN = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.operator, ast.Load)  # these are safe to work out


class StepCounter:
    """The variable on which the running loop ends, once it has been seen to rise by one with each step."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._stops: list[int] | None = None  # the counts that are still to be visited
        self._rest = 0

    def jump(self) -> int:
        """Call this in each step. It moves on to the loop's next event or its end, and returns by how many steps."""
        self._rest -= 1
        if self._rest > 0 or self._stops == []:
            return 0
        last, self._last = self._last, {}
        for frame, loop in _running_while_loops():
            for counter, limit in _comparisons_that_end(loop):
                value, end, name = _value_of(counter, frame), _value_of(limit, frame), ast.unparse(counter)
                if value is None or end is None:
                    continue
                is_counting = last.get(name) == value - 1
                self._last[name] = value
                if is_counting and value < end:
                    return self._move(frame, loop, counter, value, end)
        return 0

    def _move(self, frame: FrameType, loop: ast.While, counter: ast.expr, value: int, end: int) -> int:
        if self._stops is None:
            self._stops = sorted(
                {end, *(each for each in _events_of(loop, counter, value, frame) if value < each < end)}
            )
        count = max(0, self._stops.pop(0) - _MARGIN - value)
        _assign(counter, value + count, frame)
        self._rest = 2 * _MARGIN
        self._last.clear()
        return count


def _running_while_loops() -> Iterator[tuple[FrameType, ast.While]]:
    for frame in users_frames():
        yield from ((frame, each) for each in statements_at(frame, frame.f_lineno) if isinstance(each, ast.While))


def _comparisons_that_end(loop: ast.While) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each variable that the loop's own test, or one that leaves it, compares with a limit."""
    branches = (each for each in ast.walk(loop) if isinstance(each, ast.If))
    tests = [each.test for each in branches if any(isinstance(part, ast.Break | ast.Return) for part in each.body)]
    for node in (node for test in (loop.test, *tests) for node in ast.walk(test)):
        if isinstance(node, ast.Compare) and isinstance(node.left, ast.Name | ast.Attribute):
            yield node.left, node.comparators[0]


def _events_of(loop: ast.While, counter: ast.expr, value: int, frame: FrameType) -> Iterator[int]:
    """Yield the counts that the loop compares with, and the next multiple of each interval that it keeps."""
    for node in ast.walk(loop):
        if isinstance(node, ast.Compare) and ast.unparse(node.left) == ast.unparse(counter):
            yield _value_of(node.comparators[0], frame) or 0
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            if ast.unparse(counter) in ast.unparse(node.left) and (interval := _value_of(node.right, frame)):
                yield (value // interval + 1) * interval


def _value_of(expression: ast.expr, frame: FrameType) -> int | None:
    value = None
    if all(isinstance(node, _PLAIN) for node in ast.walk(expression)):
        with debug.suppress(Exception):
            value = eval(ast.unparse(expression), frame.f_globals, variables_of(frame))
    return value if type(value) is int else None


def _assign(counter: ast.expr, value: int, frame: FrameType) -> None:
    if isinstance(counter, ast.Attribute):
        setattr(eval(ast.unparse(counter.value), frame.f_globals, variables_of(frame)), counter.attr, value)
    elif (name := ast.unparse(counter)) not in frame.f_locals:
        frame.f_globals[name] = value
    else:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # where that is only a copy of a function's variables
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
