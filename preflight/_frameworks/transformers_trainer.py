"""Check what a Transformers Trainer is about to run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from transformers import Trainer

from preflight._hook.arguments import ddp_of, job_of
from preflight._hook.session import check_here
from preflight._hook.traceless import process_restored
from preflight._journal import Journal
from preflight._patch import patched
from preflight._report.report import Report


def check_trainer(loader: Any, options: dict[str, Any]) -> Report:
    trainer = _calling_trainer()
    arguments = trainer.args

    def step(model: Any, batch: Any) -> Any:
        # The Trainer's own count gathers from the other ranks.
        counts = (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func) and "labels" in batch
        items = batch["labels"].ne(-100).sum() if counts and isinstance(batch["labels"], torch.Tensor) else None
        if type(trainer).training_step is not Trainer.training_step:
            return trainer.training_step(model, batch, items)
        with trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(model, batch, num_items_in_batch=items)
        return loss.mean() if arguments.n_gpu > 1 else loss

    def val_step(model: Any, batch: Any) -> Any:
        return trainer.prediction_step(model, batch, prediction_loss_only=True)[0]

    def move_batch(batch: Any, device: Any) -> Any:
        batch = trainer._prepare_inputs(batch)
        return device.move(batch) if device.simulated else batch

    @contextlib.contextmanager
    def unlogged(journal: Journal) -> Iterator[None]:
        # A Trainer of the user's own class may keep counts in compute_loss.
        before, backward = dict(vars(trainer)), lambda loss, **_: loss.backward()
        try:
            with patched([(trainer, "log", lambda *_, **__: None), (trainer.accelerator, "backward", backward)]):
                yield
        finally:
            vars(trainer).clear()
            vars(trainer).update(before)

    precision = "bf16-mixed" if arguments.bf16 else "fp16-mixed" if arguments.fp16 else "fp32"
    given = {"step": step, "val_step": val_step, "optimizer": trainer.optimizer, "precision": precision}
    given |= {"val_loader": _val_loader(trainer), "output_dir": arguments.output_dir}
    job = job_of(trainer.model, loader, given | options)
    job.move_batch = move_batch
    job.ddp = ddp_of(trainer.model_wrapped)
    if arguments.remove_unused_columns:
        job.advice = "The Trainer drops each column that forward() does not name: see remove_unused_columns."
    held = [value for name, value in vars(trainer).items() if isinstance(value, dict | list) and "dataset" not in name]
    return check_here(job, False, around=unlogged, others=held)


def _calling_trainer() -> Any:
    """A callback is given the Trainer's parts, but not the Trainer, whose `compute_loss` is the step."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
        frame = frame.f_back
    raise RuntimeError("the callback was not called by a Trainer")


def _val_loader(trainer: Any) -> Any:
    if (dataset := trainer.eval_dataset) is None or trainer.args.eval_strategy == "no":
        return None
    # The Trainer keeps the loaders that it makes, and saves their state in checkpoints.
    accelerator = trainer.accelerator
    kept = [(accelerator, "_dataloaders", list(accelerator._dataloaders)), (trainer, "_eval_dataloaders", {})]
    with patched(kept), process_restored():
        return trainer.get_eval_dataloader(next(iter(dataset)) if isinstance(dataset, dict) else None)
