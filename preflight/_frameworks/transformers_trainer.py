"""Check what a Transformers Trainer is about to run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from transformers import Trainer

from preflight._hook.arguments import job_of
from preflight._hook.session import check_here
from preflight._hook.traceless import process_restored
from preflight._journal import Journal
from preflight._patch import patched
from preflight._report.report import Report


def check_trainer(loader: Any, options: dict[str, Any]) -> Report:
    trainer = _calling_trainer()
    arguments = trainer.args

    def step(model: Any, batch: Any) -> Any:
        with trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(model, batch)
        return loss.mean() if arguments.n_gpu > 1 else loss

    def val_step(model: Any, batch: Any) -> Any:
        return trainer.prediction_step(model, batch, prediction_loss_only=True)[0]

    def move_batch(batch: Any, device: Any) -> Any:
        batch = trainer._prepare_inputs(batch)
        return device.move(batch) if device.simulated else batch

    @contextlib.contextmanager
    def unlogged(journal: Journal) -> Iterator[None]:
        with patched([(trainer, "log", lambda *_, **__: None)]):
            yield

    precision = "bf16-mixed" if arguments.bf16 else "fp16-mixed" if arguments.fp16 else "fp32"
    given = {"step": step, "val_step": val_step, "optimizer": trainer.optimizer, "precision": precision}
    given |= {"val_loader": _val_loader(trainer), "output_dir": arguments.output_dir}
    job = job_of(trainer.model, loader, given | options)
    job.move_batch = move_batch
    job.tolerates_unused = bool(getattr(trainer.model_wrapped, "find_unused_parameters", False))
    # A Trainer of the user's own class may keep counts in compute_loss.
    own = {name: value for name, value in vars(trainer).items() if "dataset" not in name}
    with patched((trainer, name, value) for name, value in own.items()):
        counts = [value for value in own.values() if isinstance(value, dict | list)]
        return check_here(job, False, around=unlogged, others=counts)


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
