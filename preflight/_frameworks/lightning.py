"""A LightningModule's steps and optimizer, outside the Trainer's loop."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
from collections.abc import Iterator
from typing import Any

from preflight._job import Job, Step
from preflight._journal import Journal
from preflight._patch import Patch, patched

# A module often makes, in one of these, the lists that its steps append to.
_OPENING_HOOKS = ("on_train_start", "on_train_epoch_start", "on_validation_start", "on_validation_epoch_start")


class Optimizers:
    """Those of a module that optimises by hand."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


class _Idle:
    """An optimizer or a scheduler whose step does nothing, so that the weights do not drift."""

    def __init__(self, real: Any) -> None:
        self.optimizer = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def step(self, closure: Any = None, **_: Any) -> Any:
        return closure() if callable(closure) else None

    def toggle_model(self, *_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def is_module(model: Any) -> bool:
    return _base_of(model) is not None


def steps_of(module: Any, with_val: bool = True) -> dict[str, Step]:
    steps = {"train": _step("training_step")}
    if with_val:
        overridden = type(module).validation_step is not _base_of(module).validation_step
        steps["val"] = _step("validation_step") if overridden else steps["train"]
    return steps


def takes_batches(module: Any) -> bool:
    return "dataloader_iter" not in inspect.signature(module.training_step).parameters


def adopt(job: Job, module: Any, own_step: bool, own_val_step: bool) -> None:
    """For a config's module, in a process that will be thrown away. A Trainer that never runs answers its questions."""
    package = importlib.import_module(_base_of(module).__module__.partition(".core")[0])
    logging.getLogger(package.__name__).setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module.trainer = package.Trainer(accelerator="cpu", devices=1, max_epochs=-1, max_steps=10_000, **quiet)
    module.trainer.strategy.connect(module)
    for owner, name, value in _stand_ins(module):
        setattr(owner, name, value)
    if own_step:
        job.steps |= steps_of(module, own_val_step)
        job.move_batch = lambda batch, device: module.on_after_batch_transfer(
            device.move(module.on_before_batch_transfer(batch, 0)), 0
        )
        module.setup("fit")
        module.configure_model()
        _open_epoch(module)


def optimizer_of(module: Any, journal: Journal) -> Any:
    try:
        configured = module.configure_optimizers()
    except AttributeError as error:
        if getattr(error, "obj", module) is not None:
            raise
        journal.skip("optimizer", "configure_optimizers needs a part of a real Trainer, such as its datamodule")
        return None
    found = list(_among(configured, "param_groups"))
    module.trainer.strategy.optimizers = found
    module.preflight_schedulers = list(_among(configured, "last_epoch"))
    return one_optimizer(found)


def one_optimizer(optimizers: list[Any]) -> Any:
    return Optimizers(optimizers) if len(optimizers) > 1 else next(iter(optimizers), None)


@contextlib.contextmanager
def unlogged(module: Any) -> Iterator[None]:
    """For the caller's module, inside a Snapshot."""
    with patched(_stand_ins(module)):
        _open_epoch(module)
        yield


def _stand_ins(module: Any) -> Iterator[Patch]:
    def nothing(*_: Any, **__: Any) -> None:
        return None

    def one_or_all(real: list[Any]) -> Any:
        return _Idle(real[0]) if len(real) == 1 else [_Idle(each) for each in real]

    def schedulers() -> Any:
        configured = [config.scheduler for config in module.trainer.lr_scheduler_configs]
        return one_or_all(configured or vars(module).get("preflight_schedulers", [])) or None

    for part in module.modules():
        if is_module(part):
            yield from ((part, name, nothing) for name in ("log", "log_dict", "print", "clip_gradients"))
    yield module, "optimizers", lambda *_, **__: one_or_all(module.trainer.optimizers)
    yield module, "lr_schedulers", schedulers
    yield module, "manual_backward", lambda loss, *args, **kwargs: loss.backward(*args, **kwargs)
    if (trainer := module._trainer) is not None:
        loggers = importlib.import_module(_base_of(module).__module__.partition(".core")[0] + ".loggers.logger")
        yield trainer, "_loggers", [loggers.DummyLogger()]


def _open_epoch(module: Any) -> None:
    for name in _OPENING_HOOKS:
        with contextlib.suppress(Exception):  # it may need more of a running Trainer than there is
            getattr(module, name)()


def _step(name: str) -> Step:
    def step(module: Any, batch: Any) -> Any:
        method = getattr(module, name)
        parameters = inspect.signature(method).parameters
        numbers = [0] * (min(3, sum(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters.values())) - 1)
        if module._trainer is None:
            return method(batch, *numbers)
        state = module.trainer.state
        stages = importlib.import_module(type(state).__module__).RunningStage
        stage = stages.TRAINING if name == "training_step" else stages.VALIDATING
        with patched([(state, "stage", stage)]), module.trainer.precision_plugin.forward_context():
            result = method(batch, *numbers)
        # Only an automatic training step's result is a loss: the others may return anything.
        return result if name == "training_step" and module.automatic_optimization else None

    return step


def _base_of(model: Any) -> Any:
    bases = (kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule")
    return next((kind for kind in bases if kind.__module__.startswith(("lightning", "pytorch_lightning"))), None)


def _among(configured: Any, attribute: str) -> Iterator[Any]:
    """configure_optimizers may return an optimizer, or lists and mappings of optimizers and schedulers."""
    if isinstance(configured, dict | list | tuple):
        for part in configured.values() if isinstance(configured, dict) else configured:
            yield from _among(part, attribute)
    elif hasattr(configured, attribute):
        yield configured
