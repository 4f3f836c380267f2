"""The body of a generated loop: forward, loss, backward and, when asked, the optimizers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from preflight._device.device import Device
from preflight._ranks.solo import alone
from preflight._step.backward import OwnWork
from preflight._step.events import Event, Kind, Observer, Recorder
from preflight._step.failures import Phase
from preflight._step.finite import require_finite
from preflight._step.job import Job
from preflight._step.optimizers import has_gradients, step_optimizer
from preflight._step.packed import set_training
from preflight._step.wiring import WiredStep, loss_in
from preflight._tensors.fields import map_leaves
from preflight._tensors.torch_internals import eagerly


class TrainingStep(Observer):
    """Does what the user's own step leaves out, and raises NotFinite for a loss or a gradient that is not finite."""

    kinds = frozenset({Kind.LOSS, Kind.BACKWARD})

    def __init__(self, job: Job, device: Device, precision: str, events: Recorder, has_values: bool = True) -> None:
        """Without `has_values` only the tensors' sizes mean anything, so that nothing is checked or scaled."""
        self.job, self._device, self.events = job, device, events
        self.parameters = job.named_parameters()
        self.loss: Any = None  # of the step that is running
        self.has_loss = self.scales_itself = self.calls_backward = False
        self.stepped_by_step: dict[int, Any] = {}  # the optimizers that the user's step has stepped, by id
        self.mode: str | None = None  # the split for which the modules' modes are set
        self._precision = "fp32" if job.framework.autocasts and precision == job.settings.precision else precision
        self._scaler = device.scaler(precision) if has_values and job.given_optimizers else None
        self._has_values = self.checks_values = has_values
        # A caller who has put some layers in eval mode on purpose wants them to stay there.
        on_purpose = list(job.models.values())[0 if job.borrowed and job.model.training else 1 :]
        self._kept_in_eval = [layer for model in on_purpose for layer in model.modules() if not layer.training]

    def before(self, event: Event) -> None:
        if event.kind is Kind.LOSS:
            self.loss = event.subject
            if not event.is_scaled:  # an overflow is how a scaler finds its scale
                self._require_finite("loss", event.subject)

    def after(self, event: Event) -> None:
        if event.kind is Kind.BACKWARD and not event.is_scaled:
            self._require_finite("gradient", [each.grad for each in self.parameters.values()])

    def guarded(self) -> contextlib.ExitStack:
        """Enter what must be around any call of the model."""
        stack = contextlib.ExitStack()
        stack.enter_context(self._device.active())
        stack.enter_context(eagerly())
        stack.enter_context(alone())
        return stack

    def set_mode(self, split: str) -> None:
        if split != self.mode:
            self.mode = split
            for module in self.job.modules:
                set_training(module, split == "train")
            for module in self._kept_in_eval:
                module.training = False

    def trains_on(self, split: str) -> bool:
        return split == "train" and self.job.settings.checks.backward

    @contextlib.contextmanager
    def observed(self, split: str, *observers: Observer) -> Iterator[None]:
        """Begin a step, of which `run` does the middle, and clear its gradients at the end."""
        self.loss = None
        with self.events.observing(self, *observers):
            self.set_mode(split)
            with torch.set_grad_enabled(self.trains_on(split)):
                yield
            if self.trains_on(split):
                with self.events.happening(Kind.ZERO_GRAD, self.job.model):
                    self.clear_gradients()
            else:
                self.clear_gradients()  # a validation step may turn them on for itself

    def run(self, split: str, batch: Any, update: bool) -> None:
        """Put a batch that is on its device through the step. With `update` the optimizers step too."""
        update = update and self.trains_on(split)
        spare = map_leaves(batch, lambda leaf: leaf) if update else None  # a step may pop its fields
        scaler = self._scaler if update else None
        is_scaled = self._forward_and_backward(split, batch, scaler)
        if update and self.loss is not None and not (is_scaled and self._has_values):
            self._update(scaler, functools.partial(self._forward_and_backward, split, spare, None))

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _require_finite(self, what: Phase, values: Any) -> None:
        if self.checks_values:
            require_finite(what, values, self._device)

    def _forward_and_backward(self, split: str, batch: Any, scaler: Any) -> bool:
        """Call the user's step, and backward if that leaves it out. Return whether it has a GradScaler of its own."""
        own = OwnWork()
        with self.events.observing(own), self._device.autocast(self._precision):
            result = self.job.steps[split](self.job.model, batch)
        is_scaled = self.events.is_scaled
        self.stepped_by_step |= {id(optimizer): optimizer for optimizer in own.stepped}
        self.scales_itself |= is_scaled
        self.calls_backward |= bool(own.losses)
        loss = self._loss_of(result, split)
        needs_backward = own.leaves_backward_of(loss)
        if needs_backward:
            self.events.take_loss(loss)
        else:
            self._require_finite("output" if loss is None else "loss", result if loss is None else loss)
        del result  # outputs that the graph does not need would add to the peak
        self.has_loss |= self.loss is not None and split == "train"
        if needs_backward and self.trains_on(split):
            (scaler.scale(loss) if scaler else loss).backward()
        elif scaler and own.losses:
            scaler.scale(self.loss)  # it steps only once it has scaled, and it must, to refuse what it would refuse
        return is_scaled

    def _loss_of(self, result: Any, split: str) -> Any:
        loss = result if isinstance(result, float) and split == "train" else loss_in(result)
        has_function = self.job.loss is not None or (split == "val" and self.job.val_loss is not None)
        is_output = isinstance(self.job.steps[split], WiredStep) and not has_function
        return None if is_output and isinstance(loss, torch.Tensor) and loss.ndim else loss

    def _update(self, scaler: Any, again: Callable[[], object]) -> None:
        """Step each given optimizer that has gradients, unless the step does that itself."""
        due = [each for each in self.job.given_optimizers if id(each) not in self.stepped_by_step]
        due = [each for each in due if has_gradients(each)]
        for optimizer in due:
            with self.events.happening(Kind.OPTIMIZER_STEP, optimizer):  # not every one has torch's hooks
                step_optimizer(optimizer, self._closure(optimizer, again), self.job.framework.gives_closure, scaler)
        if scaler and due:
            scaler.update()

    def _closure(self, optimizer: Any, again: Callable[[], object]) -> Callable[[], Any]:
        """Return what works out the loss and the gradients anew. Its first call has been made ahead."""
        calls = itertools.count()

        def closure() -> Any:
            # L-BFGS would fit this one batch to the end, which takes long and may diverge where training does not.
            is_known = next(calls) == 0 or isinstance(optimizer, torch.optim.LBFGS)
            if not is_known or not has_gradients(optimizer):
                optimizer.zero_grad()
                with torch.enable_grad():
                    again()
            return self.loss

        return closure
