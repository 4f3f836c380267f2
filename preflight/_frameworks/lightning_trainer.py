"""Check what a Lightning Trainer is about to run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from preflight._frameworks import lightning
from preflight._hook.arguments import ddp_of, job_of
from preflight._hook.session import check_here
from preflight._journal import Journal
from preflight._report.report import Report

_PRECISIONS = {"bf16-mixed": "bf16-mixed", "16-mixed": "fp16-mixed"}


def check_trainer(trainer: Any, module: Any, options: dict[str, Any]) -> Report:
    loaders, val_loaders = _flattened(trainer.train_dataloader), _flattened(trainer.val_dataloaders)
    steppable = not isinstance(trainer.train_dataloader, dict | list | tuple) and lightning.takes_batches(module)
    given = {"val_loader": next(iter(val_loaders), None), "precision": _PRECISIONS.get(trainer.precision, "fp32")}
    if steppable:
        given["optimizer"] = lightning.one_optimizer(list(trainer.optimizers))
    job = job_of(module if steppable else None, loaders[0], given | options)
    job.why_no_step = "training_step takes an iterator, or the batches of several loaders"
    job.ddp = ddp_of(trainer.strategy.model)

    def move_batch(batch: Any, device: Any) -> Any:
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        return device.move(batch) if device.simulated else batch

    @contextlib.contextmanager
    def noting(journal: Journal) -> Iterator[None]:
        if len(loaders) > 1 or len(val_loaders) > 1:
            journal.stop("only the first loader of each split was checked", early=False)
        yield

    job.move_batch = move_batch
    others = [trainer.datamodule, *trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    return check_here(job, False, around=noting, others=[*others, *lightning.users_callbacks(trainer)])


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict | list | tuple):
        parts = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for part in parts for loader in _flattened(part)]
    return [] if loaders is None else [loaders]
