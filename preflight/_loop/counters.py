"""Find the variables in which a script counts its steps, and move them on by the steps that are jumped."""

from __future__ import annotations

import ast
import ctypes
import functools
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from preflight._core import debug
from preflight._loop.jumps import Counter, Counters
from preflight._loop.places import statements_at, tree_of_file, users_files, users_frames, variables_of
from preflight._loop.replay_policy import ReplayPolicy

_MARGIN = 3  # steps that run on either side of each one that matters
_TELLING_STEPS = 3  # in which a variable must rise with the steps or the batches, to be taken for their count
_LEAD = 2  # batches that are run past an interval: its count may start at 1, and a wrapper may fetch one ahead
_PLAIN = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.operator, ast.Load)  # these are safe to work out


class _Sighting(NamedTuple):
    value: int
    steps: int
    batches: int


class LoopCounters:
    """The counts that time the events of a script's own loop over one loader.

    An event is taken at its first value, since a limit such as `next_save` moves on for ever.
    """

    def __init__(self, policy: ReplayPolicy) -> None:
        self._policy = policy
        self._events: dict[ast.expr, int] = {}
        self._first_sightings: dict[ast.expr, _Sighting] = {}

    def find(self, steps: int, batches: int) -> Counters:
        """The loop has made so many steps, and its loader has given so many batches.

        No variable is moved among real ranks, which must all jump alike, since one rank may count by itself. An
        interval of a count that is not moved, such as that of `enumerate`, must be run up to.
        """
        counters, intervals = dict[str, Counter](), list[int]()
        for frame in users_frames():
            for variable, limits in () if self._policy.lockstep else _incremented_in(frame.f_code.co_filename):
                if counter := self._counter_in(variable, limits, frame, steps, batches):
                    counters.setdefault(ast.unparse(variable), counter)
            for count, interval in _intervals_around(frame.f_code.co_filename, frame.f_lineno):
                if not any(_mentions(count, name) for name in counters):
                    intervals.append(self._event_at(interval, frame))
        awaited = [each + _LEAD for each in intervals if 0 < each <= self._policy.most_whole_steps]
        return Counters([*counters.values(), Counter(batches, awaited, is_of_steps=False)])

    def _counter_in(
        self, variable: ast.expr, limits: list[ast.expr], frame: FrameType, steps: int, batches: int
    ) -> Counter | None:
        """A variable with no event ahead is left alone, since the script may hold it against what it has kept."""
        if (value := _value_of(variable, frame)) is None:
            return None
        events = [self._event_at(limit, frame) for limit in limits]
        if max(events) <= value:
            return None
        first = self._first_sightings.setdefault(variable, _Sighting(value, steps, batches))
        if steps < first.steps + _TELLING_STEPS:
            return Counter(steps, [first.steps + _TELLING_STEPS], is_of_steps=True)
        is_of_steps = value - first.value == steps - first.steps
        if is_of_steps or value - first.value == batches - first.batches:
            return Counter(value, events, is_of_steps, functools.partial(_move_on, variable, frame))
        return None

    def _event_at(self, limit: ast.expr, frame: FrameType) -> int:
        if not self._events.get(limit):
            self._events[limit] = _value_of(limit, frame) or 0
        return self._events[limit]


def has_own_intervals() -> bool:
    """Return whether the user's code tests a count against an interval anywhere, as a trainer's callback may."""
    return any(any(_intervals_in(tree_of_file(file))) for file in users_files())


@functools.lru_cache(maxsize=64)
def _incremented_in(file: str) -> list[tuple[ast.expr, list[ast.expr]]]:
    """List each variable with a `+= 1`, and the intervals and limits that the file holds it against."""
    tree, found = tree_of_file(file), []
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and ast.unparse(node.value) == "1":
            name = ast.unparse(node.target)
            limits = [interval for count, interval in _intervals_in(tree) if _mentions(count, name)]
            if limits := limits + list(_limits_in(tree, name)):
                found.append((ast.parse(name, mode="eval").body, limits))
    return found


@functools.lru_cache(maxsize=64)
def _intervals_around(file: str, line: int) -> list[tuple[ast.expr, ast.expr]]:
    loops = (each for each in ast.walk(tree_of_file(file)) if isinstance(each, ast.For | ast.While))
    outermost = next((each for each in loops if each.lineno <= line <= (each.end_lineno or 0)), None)
    return list(_intervals_in(outermost)) if outermost else []


def _intervals_in(code: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield both sides of each `count % interval` that is tested."""
    nodes = list(ast.walk(code))
    tests = [node for node in nodes if isinstance(node, ast.Compare)]
    branches = [node.test for node in nodes if isinstance(node, ast.If)]
    for node in dict.fromkeys(part for test in (*tests, *branches) for part in ast.walk(test)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            yield node.left, node.right


def _limits_in(code: ast.AST, name: str) -> Iterator[ast.expr]:
    """Yield the other side of each comparison in which a variable takes part."""
    for node in ast.walk(code):
        if isinstance(node, ast.Compare):
            for left, right in itertools.pairwise([node.left, *node.comparators]):
                if _mentions(left, name) != _mentions(right, name):
                    yield right if _mentions(left, name) else left


def _mentions(expression: ast.expr, name: str) -> bool:
    return name in (ast.unparse(node) for node in ast.walk(expression) if isinstance(node, ast.Name | ast.Attribute))


def _move_on(counter: ast.expr, frame: FrameType, count: int) -> None:
    _assign(counter, (_value_of(counter, frame) or 0) + count, frame)


class StepCounter:
    """The variable on which a `while` loop without a DataLoader ends, once it has been seen to rise with each step."""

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
    name = ast.unparse(counter)
    yield from (_value_of(limit, frame) or 0 for limit in _limits_in(loop, name))
    for count, every in _intervals_in(loop):
        if _mentions(count, name) and (interval := _value_of(every, frame)):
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
