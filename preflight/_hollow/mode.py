"""The dispatch mode that computes small work, and leaves large work out.

A job is computed in full until its model's work passes a limit. From then on, each large operation of the model gives
a hollow tensor. So does each large operation on made-up values. The user's data is never made hollow.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from preflight._core import debug
from preflight._hollow import values
from preflight._hollow.kernels import Kernel, Outline, Plan, has_mask, kernel_of, map_result, plan_of
from preflight._system import host
from preflight._system.patch import patched
from preflight._tensors.fields import is_plain, storage_of, tensors_in
from preflight._tensors.marks import COMPUTED, Mark, is_hollow, is_made_up, mark_of, marks, set_mark, unbacked
from preflight._tensors.operations import enforce, limits_of
from preflight._tensors.storage_map import StorageMap
from preflight._tensors.threads import use_one_thread
from preflight._tensors.torch_internals import (
    TorchDispatchMode,
    decomposed,
    is_distributed,
    is_faking,
    is_in_backward,
    push_beneath,
    remove_mode,
    with_tensors,
    without_function_modes,
)

# Limits at the default budget. Costs are in the units of `_tensors/cost.py`.
_MOST_CALL_COST = 2.0  # of one call of a network. With its backward and its update, three steps then take half a minute
_MOST_BYTES = 2 * 2**30  # of weights, activations and states, beside the gigabyte that torch itself takes
_MOST_TIMES_THE_BYTES = 4  # that a larger budget may hold
_WIDENED = 5  # times its result, that a kernel in half precision holds: the CPU computes it in float32
_SMALL_COST = 6e-5  # to leave less out would save nothing
_SMALL_SIZES = 2**17  # the product of a kernel's sizes, up to which it is not worth a look
_FEW_VALUES = 2**14  # a left-out result of so few has memory, since a script may read it past the dispatcher
_MANY_VALUES = 2**20  # a hollow operand of more is never read whole
_LARGE_BYTES = 2**20
_HUGE_BYTES = 2**28  # even a mask or a tensor of zeros of this size gets no memory
_MOST_READ_VALUES = 2**27  # of hollow operands, for a kernel that cannot be left out
_META = torch.device("meta")
_COPIES = ("clone", "_to_copy", "copy_")
CANNOT_LEAVE_OUT = "is too large to compute, and cannot be left out"
LEFT_OUT_COST = 4e-4  # of an operation that is left out, which is all Python

Compute = Callable[[Any, Any, Any], Any]  # takes an operation, its arguments and its keywords


class Hollow(TorchDispatchMode):
    def __init__(self, compute: Compute = lambda operation, args, kwargs: operation(*args, **kwargs)) -> None:
        super().__init__()
        self._compute = compute
        self.is_enabled = self.stands_for_gpu = False
        self.is_triggered = False  # the model's work has proved too large
        self.has_hollow_weights = False
        self.resizes = False  # the job frees and refills its storages, as FSDP does
        self.count = 0  # of the operations that have been left out
        self.kernels: dict[str, None] = {}  # those that only a GPU can run
        self.unchecked: dict[str, None] = {}  # what else was not looked at, in words
        self.has_steered = False  # in this call of a network, a made-up value has decided on a branch or a shape
        self.keeps_gradient = False  # of the loss: it is computed, as far back as the first product
        self.before_leaving_out: list[Callable[[], None]] = []
        self.is_following: Callable[[], bool] = lambda: False  # the running code is the job's, and not its data's
        self.is_in_model: Callable[[], bool] = lambda: False  # in a network, a backward or an optimizer
        self.scale, self.most_call_cost, self.most_bytes = 1.0, _MOST_CALL_COST, float(_MOST_BYTES)
        self.held_bytes = 0
        self._spent = 0.0
        self.is_computing = False
        self._unwritten: StorageMap[bool] = StorageMap()  # integers from `empty`

    def enable(self, scale: float) -> None:
        """`scale` is that of the budget. Only for a process that is thrown away."""
        self.is_enabled, self.most_call_cost = True, _MOST_CALL_COST * scale
        self.scale = min(scale, _MOST_TIMES_THE_BYTES, max(1.0, host.total_memory() / 2 / _MOST_BYTES))
        self.most_bytes = _MOST_BYTES * self.scale

    @property
    def has_left_out(self) -> bool:
        return self.count > 0

    @contextlib.contextmanager
    def engaged(self) -> Iterator[None]:
        """Put the mode beneath all others. It stays there for good once there are hollow tensors to guard."""
        is_pushed = push_beneath(self)
        try:
            yield
        finally:
            if is_pushed and not (self.is_enabled and self.has_left_out):
                remove_mode(self)

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        """Leave out all large work inside, and afterwards be as before. Whatever it has made must be dropped."""
        settings: dict[str, Any] = {"is_enabled": True, "is_triggered": True, "count": self.count + 1}
        settings |= dict.fromkeys(("is_following", "is_in_model"), lambda: True)
        is_pushed = push_beneath(self)
        try:
            with patched([(self, *setting) for setting in settings.items()]):
                yield
        finally:
            if is_pushed:
                remove_mode(self)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Have everything computed, for a probe on a few rows. Hollow weights are read as random ones."""
        use_one_thread(False)
        return patched([(self, "is_computing", True)])

    @property
    def probe_saving(self) -> float:
        """How many times less a probe costs than its operations say."""
        return values.THIN_SAVING if self.has_hollow_weights else 1

    def may_leave_out(self, name: str, given: list[torch.Tensor]) -> bool:
        """Return whether a call on these tensors concerns this mode."""
        if not self.is_enabled or any(map(is_made_up, given)):
            return self.is_enabled
        is_blank = self.is_triggered and ("empty" in name or "zeros" in name)
        return self.is_following() and (is_blank or self.is_in_model() or any(each.requires_grad for each in given))

    def begin_call(self) -> None:
        self._spent, self.has_steered = 0.0, False

    def hold(self, owner: object, count: int) -> None:
        """Count bytes for as long as their owner lives."""
        self.held_bytes += count
        weakref.finalize(owner, self._release, count).atexit = False

    def make_up(self, tensor: torch.Tensor, mark: Mark | None = None) -> None:
        """Have a tensor be read as made-up values from now on."""
        for prepare in () if self.count else self.before_leaving_out:
            prepare()
        self.count += 1
        set_mark(tensor, mark or Mark(seed=self.count))

    def leave_out_launch(self, name: str, operands: Iterable[torch.Tensor]) -> None:
        """Stand in for a kernel that only a GPU can run. It may have written to any floats but the weights."""
        self._note_kernel(name)
        for tensor in operands:
            is_output = tensor.is_floating_point() or storage_of(tensor) in self._unwritten
            if is_output and not isinstance(tensor, torch.nn.Parameter):
                self.make_up(tensor)

    def after_higher_order(self, result: Any) -> None:
        for tensor in tensors_in(result) if self.has_left_out else ():
            set_mark(tensor, COMPUTED)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_distributed(types):
            return NotImplemented  # its own dispatch comes first, and this mode then sees the rank's part
        kernel, kwargs = kernel_of(operation), kwargs or {}
        if is_faking() or operation.namespace == "c10d" or kwargs.get("device") == _META:
            return operation(*args, **kwargs)
        if kernel.is_alias and not kernel.is_composite:
            return operation(*args, **kwargs)
        if not self.is_enabled or any(kind is not torch.Tensor for kind in types):
            return self._compute(operation, args, kwargs)
        with without_function_modes():
            given = list(tensors_in((args, kwargs)))
            is_tainted = bool(marks) and any(map(is_made_up, given))
            if not is_tainted and _sizes_of(given, args) < _SMALL_SIZES:
                return self._compute_true(kernel, args, kwargs)
            if kernel.is_composite:
                return decomposed(operation, args, kwargs, self)
            if not all(is_plain(each) and each.is_cpu for each in given):
                return (
                    self._compute_tainted(kernel, args, kwargs, given)
                    if is_tainted
                    else self._compute(operation, args, kwargs)
                )
            if self.is_computing and self.has_hollow_weights and _multiplies_by_weights(kernel, args, kwargs):
                return self._multiply_thinly(*args)
            return (self._run_tainted if is_tainted else self._run_true)(kernel, args, kwargs, given)

    def _run_true(self, kernel: Kernel, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        """Run a kernel that may be large, on true values."""
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        is_models = self.is_following() and not self.is_computing and (has_graph or self.is_in_model())
        if not (is_models or kernel.is_blank) or not (plan := self._plan(kernel, args, kwargs, given)):
            return self._compute_true(kernel, args, kwargs)
        if is_models:
            is_too_long = self._spent + plan.cost > self.most_call_cost
            is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in given)
            needed = plan.new_bytes * (_WIDENED if is_half else 1)
            self.is_triggered |= is_too_long or self.held_bytes + needed > self.most_bytes
            if self.is_triggered and plan.cost > _SMALL_COST and (plan.has_floats or plan.new_bytes > _HUGE_BYTES):
                return self._leave_out(kernel, args, kwargs, given, plan)
            self._spent += plan.cost * (torch.is_grad_enabled() or not is_in_backward())
        elif plan.new_bytes > (_LARGE_BYTES if self.is_triggered else _HUGE_BYTES) and not kernel.written:
            return unbacked(
                plan.result.shape, plan.result.stride, plan.result.dtype, self.resizes and "empty" in kernel.name
            )
        result = self._compute_true(kernel, args, kwargs)
        if is_models and plan.new_bytes > _LARGE_BYTES:
            self.hold(next(tensors_in(result)).untyped_storage(), plan.new_bytes)
        return result

    def _run_tainted(self, kernel: Kernel, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        """Run a kernel of which some operand is made up."""
        targets = kernel.targets(args, kwargs)
        if kernel.name == "copy_" and _restores(*args[:2]):
            set_mark(args[0], None)
            return self._compute(kernel.operation, args, kwargs)
        is_hollow_work = any(is_hollow(each) or isinstance(each, torch.nn.Parameter) for each in targets)
        if self.is_computing and not is_hollow_work:
            return self._compute_tainted(kernel, args, kwargs, given)
        if has_mask(kernel, args):
            args, given = self._without_masks(args)
        is_due = is_hollow_work or kernel.is_particular
        plan = self._plan(kernel, args, kwargs, given) if is_due or _sizes_of(given, args) >= _SMALL_SIZES else None
        if plan and self.keeps_gradient and not (is_due or plan.has_products or plan.new_bytes > _HUGE_BYTES):
            return self._compute_tainted(kernel, args, kwargs, given)
        if plan and (is_due or plan.cost > _SMALL_COST or any(_is_large_and_hollow(each) for each in given)):
            return self._leave_out(kernel, args, kwargs, given, plan)
        if sum(each.numel() for each in given if is_hollow(each)) > _MOST_READ_VALUES and kernel.name != "equal":
            raise NotImplementedError(f"{kernel.name} {CANNOT_LEAVE_OUT}")
        return self._compute_tainted(kernel, args, kwargs, given)

    def _plan(self, kernel: Kernel, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Plan | None:
        """Return None for operands that are refused, unless they are huge: the real kernel has the error to raise."""
        try:
            plan = plan_of(kernel, args, kwargs)
        except Exception as error:
            if sum(each.numel() for each in given) > _MOST_READ_VALUES and kernel.operation.namespace == "aten":
                raise
            debug.record(error)
            return None
        if plan and plan.has_mixed_factors:
            types = " and ".join(sorted({str(each.dtype) for each in given}))
            raise RuntimeError(f"{kernel.name} takes factors of one type, and gets {types}")
        return plan

    def _compute_true(self, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        result = self._compute_or_leave_out(kernel, args, kwargs)
        if kernel.is_blank and "empty" in kernel.name and not result.is_floating_point():
            if (storage := storage_of(result)) is not None:
                self._unwritten[storage] = True
        return result

    def _compute_or_leave_out(self, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        """A library's kernel that has no form for the CPU is left out, if it has a fake one."""
        try:
            return self._compute(kernel.operation, args, kwargs)
        except NotImplementedError:
            if (
                not self.stands_for_gpu
                or kernel.operation.namespace == "aten"
                or not (plan := plan_of(kernel, args, kwargs))
            ):
                raise
        self._note_kernel(f"the operator {kernel.operation.name()}")
        return self._leave_out(kernel, args, kwargs, list(tensors_in((args, kwargs))), plan)

    def _compute_tainted(self, kernel: Kernel, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        if not kernel.reads:
            return self._compute_true(kernel, args, kwargs)
        self.has_steered |= kernel.follows_values
        targets = kernel.targets(args, kwargs)
        if any(map(is_hollow, given)):
            operands = [each if any(each is target for target in targets) else self._values_of(each) for each in given]
            args, kwargs = with_tensors((args, kwargs), operands)
        result = self._compute_or_leave_out(kernel, args, kwargs)
        for tensor in (*tensors_in(result), *targets):
            if not is_hollow(tensor):
                set_mark(tensor, COMPUTED)
                if not tensor.ndim and tensor.is_cpu and tensor.is_floating_point() and not self.is_computing:
                    values.keep_finite(tensor)
        return result

    def _multiply_thinly(self, *operands: torch.Tensor) -> torch.Tensor:
        *bias, rows, weights = operands
        result = sum(map(self._values_of, bias), values.thin_product(self._values_of(rows), weights))
        set_mark(result, COMPUTED)
        return result

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        mark = mark_of(tensor)
        if mark is None or not mark.is_hollow or (self.is_computing and mark.has_weights):
            return tensor
        is_view = tensor.numel() > _MANY_VALUES and not self.keeps_gradient
        return (values.read if is_view else values.read_whole)(tensor, mark, self.is_computing)

    def _without_masks(self, args: Any) -> tuple[Any, list[torch.Tensor]]:
        """Turn masks into indices, from which the shape of the result follows."""
        indices: list[torch.Tensor | None] = []
        for index in args[1]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                indices.append(index)
                continue
            if index.shape != args[0].shape[len(indices) : len(indices) + index.ndim]:
                raise IndexError(f"a mask of {list(index.shape)} does not fit a tensor of {list(args[0].shape)}")
            with self.engaged():
                indices += index.nonzero().unbind(1)
        return (args[0], indices), [args[0], *tensors_in(indices)]

    def _leave_out(self, kernel: Kernel, args: Any, kwargs: Any, given: list[torch.Tensor], plan: Plan) -> Any:
        for limit in limits_of(kernel.operation, args, kwargs):
            enforce(limit)
        self.keeps_gradient = False
        source = mark_of(given[-1]) if kernel.name in _COPIES else None

        def mark_for(dtype: torch.dtype) -> Mark:
            if source and source.is_hollow:
                return Mark(seed=source.seed, constant=source.constant)
            return Mark(seed=self.count, constant=values.constant_of(kernel, args, kwargs, dtype))

        def output(outline: Outline) -> torch.Tensor:
            if outline.operand is not None:
                if (tensor := given[outline.operand]).shape != outline.shape:  # an `out` that is resized
                    tensor.set_(unbacked(*outline[:3]).untyped_storage(), 0, outline.shape, outline.stride)
                    self.make_up(tensor)
                return tensor
            if math.prod(outline.shape) > _FEW_VALUES:
                self.make_up(tensor := unbacked(*outline[:3], is_resizable=self.resizes), mark_for(outline.dtype))
                return tensor
            tensor = torch.empty_strided(outline.shape, outline.stride, dtype=outline.dtype, device="cpu")
            self.make_up(tensor.copy_(values.read(tensor, mark_for(outline.dtype))), COMPUTED)
            return tensor

        for target in kernel.targets(args, kwargs):
            before, mark = mark_of(target), mark_for(target.dtype)
            has_weights = before is None or not before.is_hollow or before.has_weights
            constant = mark.constant if _is_whole(target) else None
            self.make_up(target, Mark(True, mark.seed, constant, has_weights))
        return map_result(plan.result, Outline, output)

    def _note_kernel(self, name: str) -> None:
        if self.is_computing:
            raise NotImplementedError(f"{name} needs a GPU")
        self.kernels[name] = None

    def _release(self, count: int) -> None:
        self.held_bytes -= count


def _sizes_of(given: list[torch.Tensor], args: Any) -> float:
    """Return a quick upper bound on a kernel's work: the product of its two largest operands and its lists of sizes."""
    counts = sorted(each.numel() for each in given)
    product: float = max(sum(counts), math.prod(counts[-2:]))
    for value in args:
        if isinstance(value, list | tuple):
            product *= math.prod(abs(size) or 1 for size in value if type(size) is int)
        elif not given and type(value) is int:
            product *= abs(value) or 1
    return product


def _is_large_and_hollow(tensor: torch.Tensor) -> bool:
    return tensor.numel() > _MANY_VALUES and is_hollow(tensor)


def _multiplies_by_weights(kernel: Kernel, args: Any, kwargs: Any) -> bool:
    is_product = kernel.name in ("mm", "addmm") and not kwargs and isinstance(args[-1], torch.Tensor)
    return is_product and args[-1].numel() >= _MANY_VALUES and mark_of(args[-1]) is not COMPUTED


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()


def _restores(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Return whether a copy puts true values into the whole of a tensor that has the memory for them."""
    mark = mark_of(target)
    return (
        mark is not None and (mark.has_weights or not mark.is_hollow) and _is_whole(target) and not is_made_up(source)
    )
