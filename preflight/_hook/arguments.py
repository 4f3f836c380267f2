"""From the arguments of `check` to a Job. They are held to the same rules as a config's keys."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from preflight._config.mistakes import Mistakes
from preflight._config.schema import CHECKS, SETTINGS, WIRING, settings_of
from preflight._config.values import section
from preflight._frameworks import lightning
from preflight._hook.loaders import is_accelerated, plain_loader
from preflight._job import Job
from preflight._step.wiring import WiredStep

_OBJECTS = ("loss", "optimizer", "step", "val_step", "val_loader")


def job_of(model: Any, loader: Any, given: dict[str, Any]) -> Job:
    """Raises ConfigError."""
    mistakes = Mistakes("", subject="the arguments")
    objects = {name: given.get(name) for name in _OBJECTS}
    plain = {name: value for name, value in given.items() if name not in _OBJECTS}
    # Where the model already is, it can be: that may be a device which a config could not name.
    device = str(plain.get("device") or device_of(model))
    plain["device"] = None if device == device_of(model) else device
    parsers = {name: parser for name, parser in (SETTINGS | WIRING | CHECKS).items() if name != "checks"}
    clean: dict[str, Any] = {"device": device} | section(plain, (), parsers, mistakes)
    settings = settings_of(clean | {"checks": {name: clean[name] for name in CHECKS if name in clean}}, mistakes)
    _check_objects(model, objects, clean, mistakes)
    if mistakes:
        raise mistakes.error()
    loaders = {"train": plain_loader(loader, "loader")}
    if objects["val_loader"] is not None:
        loaders["val"] = plain_loader(objects["val_loader"], "val_loader")
    job = Job(settings, loaders, model, loss=objects["loss"], borrowed=True)
    job.divided_by = "framework" if is_accelerated(loader) else "user"
    if model is not None:
        inputs, optimizer = clean.get("inputs"), objects["optimizer"]
        step = objects["step"] or WiredStep(inputs, clean.get("targets"), job.loss, mistakes)
        job.steps = {"train": step, "val": objects["val_step"] or step}
        job.input_fields = list(inputs.values()) if isinstance(inputs, dict) else inputs
        job.make_optimizer = lambda: _innermost(optimizer)
        job.ddp = ddp_of(model)
        if lightning.is_module(model) and not (objects["step"] or job.loss or inputs):
            job.steps |= lightning.steps_of(model, with_val=not objects["val_step"])
    return job


def device_of(model: Any) -> str:
    held = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else iter(())
    return next((str(tensor.device) for tensor in held if not tensor.is_meta), "cpu")


def ddp_of(model: Any) -> str | None:
    wrapper = next((part for part in model.modules() if isinstance(part, DistributedDataParallel)), None)
    if wrapper is None:
        return None
    return "tolerant" if wrapper.find_unused_parameters or wrapper.static_graph else "strict"


def _innermost(optimizer: Any) -> Any:
    """Accelerate's and Fabric's wrappers step by the state of a whole run."""
    wrapped = type(optimizer).__name__ == "AcceleratedOptimizer" or type(optimizer).__name__.startswith("Fabric")
    return _innermost(optimizer.optimizer) if wrapped else optimizer


def _check_objects(model: Any, objects: dict[str, Any], clean: dict[str, Any], mistakes: Mistakes) -> None:
    if model is not None and not isinstance(model, torch.nn.Module):
        mistakes.add(("model",), f"must be a torch.nn.Module or None; got a {type(model).__name__}")
    for name in ("loss", "step", "val_step", "optimizer"):
        if (value := objects[name]) is None:
            continue
        if isinstance(value, type):
            mistakes.add((name,), f"is the class {value.__name__}: pass an instance of it")
        elif not (hasattr(value, "param_groups") if name == "optimizer" else callable(value)):
            wanted = "an optimizer" if name == "optimizer" else "something that can be called"
            mistakes.add((name,), f"must be {wanted}; got a {type(value).__name__}")
        elif model is None:
            mistakes.add((name,), "needs a model")
    for name in ("inputs", "targets") if objects["step"] is not None else ():
        if name in clean:
            mistakes.add((name,), "is not used with step, which takes the whole batch and returns the loss")
