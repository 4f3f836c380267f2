"""What the code around a loop says of its epochs."""

from __future__ import annotations

import ast
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

from preflight._core import debug
from preflight._core.failure import is_users
from preflight._loop.places import statements_at, users_frames, variables_of
from preflight._tensors.objects import attributes

_EPOCH_COUNT = re.compile(r"(n_?|num_?|nb_|max_?|total_)?(train_)?epochs", re.IGNORECASE)
_STEP_COUNT = re.compile(r"(n_?|num_?|max_?|total_)?(train_|training_)?(steps|iters|iterations)", re.IGNORECASE)
_STEP_LIMIT = re.compile(r"max_?(train_)?(steps|iters)", re.IGNORECASE)
_PROGRESS_BARS = ("tqdm", "track", "enumerate")
_HARMLESS_CALLS = ("int", "len", "min", "max")  # a range's bounds are worked out again only if they call no others
_TRAINERS = ("lightning.", "pytorch_lightning.", "transformers.")


def stated_epochs() -> int | None:
    """Return the length of the running `for` over a range that has the loop over the batches in it.

    Where there is none, as under a trainer, it is guessed from the names of variables.
    """
    loops = list(_running_loops())
    named = [
        count for loop, count in loops if "epoch" in f"{ast.unparse(loop.target)} {ast.unparse(loop.iter)}".lower()
    ]
    around_the_batches = [outer for (_, inner), (_, outer) in itertools.pairwise(loops) if inner is None]
    return next(filter(None, named + around_the_batches), None) or _stated(_EPOCH_COUNT)


def stated_steps() -> int | None:
    """Return the number of steps in the same way, for a loop that has no loader's epochs."""
    counts = [count for _, count in _running_loops()]
    return math.prod(filter(None, counts)) if counts and all(counts) else _stated(_STEP_COUNT)


def stated_limit() -> int | None:
    """Return the step at which a trainer, or the script, ends whatever its epochs are."""
    return _stated(_STEP_LIMIT)


def _running_loops() -> Iterator[tuple[ast.For, int | None]]:
    """Yield the user's `for` loops, the innermost first, each with its length if it is over a range."""
    for frame in users_frames():
        for loop in reversed(list(statements_at(frame, frame.f_lineno))):
            if isinstance(loop, ast.For):
                yield loop, _length_of(loop.iter, frame)


def _length_of(source: ast.expr, frame: FrameType) -> int | None:
    while isinstance(source, ast.Call) and ast.unparse(source.func).endswith(_PROGRESS_BARS) and source.args:
        source = source.args[0]
    if not isinstance(source, ast.Call) or not ast.unparse(source.func).endswith("range"):
        return None
    calls = (node for bound in source.args for node in ast.walk(bound) if isinstance(node, ast.Call | ast.NamedExpr))
    if all(isinstance(call, ast.Call) and ast.unparse(call.func) in _HARMLESS_CALLS for call in calls):
        with debug.suppress(Exception):
            variables = frame.f_globals | variables_of(frame)
            return len(range(*(eval(ast.unparse(bound), variables) for bound in source.args)))
    return None


def _stated(names: re.Pattern[str]) -> int | None:
    for frame in _frames():
        is_users_code = is_users(frame.f_code.co_filename)
        if not is_users_code and not str(frame.f_globals.get("__name__")).startswith(_TRAINERS):
            continue
        variables = {**(frame.f_globals if is_users_code else {}), **frame.f_locals}
        held = (value if type(value) is dict else attributes(value) for value in variables.values())
        for table in (variables, *held):
            for name, value in table.items():
                if type(value) is int and value > 0 and type(name) is str and names.fullmatch(name):
                    return value
    return None


def own_epoch(frames: Iterable[FrameType] | None = None) -> int | None:
    """Return the script's own variable `epoch`, from these frames or else the running ones."""
    values = (frame.f_locals.get("epoch") for frame in frames or _frames() if is_users(frame.f_code.co_filename))
    return next((value for value in values if type(value) is int), None)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
