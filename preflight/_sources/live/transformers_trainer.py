"""Make a Job of what a Transformers Trainer is about to run."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer

from preflight._core.failure import Failure
from preflight._device.device import Device
from preflight._sources.live.arguments import ddp_of, job_of
from preflight._step.job import CannotImitate, Framework, Job
from preflight._system.patch import Patch, patched
from preflight._tensors.process_state import process_restored

_MODULES = ("transformers.trainer", "trl.", "accelerate.", __name__)


def job_of_trainer(trainer: Any, loader: Any, options: dict[str, Any]) -> Job:
    arguments, steps = trainer.args, _Steps(trainer)
    precision = "bf16-mixed" if arguments.bf16 else "fp16-mixed" if arguments.fp16 else "fp32"
    given = {"val_loader": _val_loader(trainer), "output_dir": arguments.output_dir, "precision": precision}
    steppable = not getattr(trainer, "use_vllm", False)
    if steppable:
        given |= {"step": steps.train, "optimizer": trainer.optimizer}
        given |= {} if options.get("val_loss") else {"val_step": steps.validate}
    job = job_of(trainer.model if steppable else None, loader, given | options)
    framework = Framework(
        _MODULES,
        steps.move_batch,
        autocasts=job.settings.precision == precision,  # Accelerate has wrapped the model's forward
        accumulates=arguments.gradient_accumulation_steps > 1,
        shrinks_batch=arguments.auto_find_batch_size,
    )
    advice = "The Trainer drops each column that forward() does not name: see remove_unused_columns."
    return dataclasses.replace(
        job,
        schedulers={} if trainer.lr_scheduler is None else {"scheduler": trainer.lr_scheduler},
        why_no_step="a step would send its weights to vLLM, where they cannot be put back",
        ddp=ddp_of(trainer.model_wrapped),
        framework=framework,
        advice=advice if arguments.remove_unused_columns else "",
    )


def changeable_parts(trainer: Any) -> list[Any]:
    """List the Trainer's objects that a step may change."""
    return [value for name, value in vars(trainer).items() if isinstance(value, dict | list) and "dataset" not in name]


class _Steps:
    """The Trainer's own steps, each run as if it were the first of its loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_simulated = False

    def move_batch(self, batch: Any, device: Device, split: str) -> Any:
        """Does what Accelerate's loader does. `_prepare_inputs` is the step's to call: in GRPO it generates."""
        self._is_simulated = device.simulated
        return device.move(batch)

    def train(self, model: Any, batch: Any) -> Any:
        trainer = self._trainer
        # The loop passes the device from Transformers 4.50, whatever the signature of a subclass's method is.
        device = [self._device()] if "device" in inspect.signature(Trainer.get_batch_samples).parameters else []
        with self._as_in_loop():
            try:
                (batch,), items = trainer.get_batch_samples(iter([batch]), 1, *device)
            except Exception as error:
                raise CannotImitate(str(Failure.caught(error))) from error
            return trainer.training_step(trainer.model_wrapped, batch, items)

    def validate(self, model: Any, batch: Any) -> Any:
        wrapped = self._trainer.model_wrapped
        model = wrapped if isinstance(wrapped, torch.nn.DataParallel) else model
        with self._as_in_loop():
            return self._trainer.prediction_step(model, batch, prediction_loss_only=True)[0]

    def _device(self) -> Any:
        return torch.device("cuda", 0) if self._is_simulated else self._trainer.args.device

    @contextlib.contextmanager
    def _as_in_loop(self) -> Iterator[None]:
        """Sets what the loop sets, keeps the step from loggers and other ranks, and forgets what it stores."""
        trainer, before = self._trainer, dict(vars(self._trainer))
        patches: list[Patch] = [
            (trainer, "current_gradient_accumulation_steps", 1),
            (trainer.state, "epoch", trainer.state.epoch or 0),
            (trainer, "log", lambda *_, **__: None),
            (trainer.args, "report_to", []),
            (trainer.args, "average_tokens_across_devices", False),
            (trainer.accelerator, "backward", _backward),
        ]
        if self._is_simulated:
            device = self._device()
            patches += [(type(trainer.args), "device", device), (type(trainer.accelerator), "device", device)]
            # Without a GPU, Transformers 4 autocasts the whole of `compute_loss`, and not only the model.
            patches.append((trainer, "use_cpu_amp", False))
        try:
            with patched(patches):
                yield
        finally:
            # A trainer that keeps its generations for several steps would otherwise ignore the next batches.
            vars(trainer).clear()
            vars(trainer).update(before)


def _backward(loss: torch.Tensor, **_: Any) -> None:
    """Stands in for Accelerate's, which scales by the state of a whole run."""
    if torch.is_grad_enabled():  # `backward=False` turns it off
        loss.backward()


def _val_loader(trainer: Any) -> Any:
    if (dataset := trainer.eval_dataset) is None or trainer.args.eval_strategy == "no":
        return None
    # The Trainer keeps the loaders that it makes, and saves their state in checkpoints.
    accelerator = trainer.accelerator
    kept = [(accelerator, "_dataloaders", list(accelerator._dataloaders)), (trainer, "_eval_dataloaders", {})]
    with patched(kept), process_restored():
        return trainer.get_eval_dataloader(next(iter(dataset)) if isinstance(dataset, dict) else None)
