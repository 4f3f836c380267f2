"""What is checked: the one thing that a config and the hook both produce."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from preflight._core.failure import Failure
from preflight._core.settings import Settings
from preflight._device.device import Device
from preflight._ranks.group import Group

Step = Callable[[Any, Any], Any]
Ddp = Literal["strict", "tolerant"]  # of unused parameters
DividedBy = Literal["user", "framework", "unsaid"]  # "unsaid" where a config names no sampler


class NoBatch(Exception):
    """The loader's wrapper gave nothing for this batch, so the model would never see it."""


class CannotImitate(Exception):
    """Preflight's own imitation of a framework has failed. That is a skipped check, never the job's fault."""


@dataclass(frozen=True)
class Framework:
    """How the framework that runs the job differs from a plain loop."""

    # Its modules, by prefix. Something found unset in them is what its running loop would have set.
    modules: tuple[str, ...] = ()
    move_batch: Callable[[Any, Device, str], Any] | None = None  # takes the split too
    autocasts: bool = False  # the step does, where the framework has it
    gives_closure: bool = False  # to every optimizer
    accumulates: bool = False  # the gradients of several batches, for each update
    shrinks_batch: bool = False  # after running out of memory, it tries again


@dataclass(frozen=True)
class Job:
    settings: Settings
    loaders: dict[str, DataLoader] = field(default_factory=dict)  # by split
    # "model" is first, and is what the steps are given. The others are networks that the step trains beside it.
    models: dict[str, torch.nn.Module] = field(default_factory=dict)
    optimizers: dict[str, Any] = field(default_factory=dict)
    schedulers: dict[str, Any] = field(default_factory=dict)
    left_to_step: frozenset[str] = frozenset()  # the optimizers that were only found in the step, and not given
    # Gives a config's optimizers and schedulers, which cannot be built until the model is on its device.
    build_optimizers: Callable[[], tuple[list[Any], list[Any]]] | None = None
    steps: dict[str, Step] = field(default_factory=dict)  # by split
    loss: Any = None
    val_loss: Any = None
    # By split: what the script's wrapper around the DataLoader makes of a batch. Raises NoBatch.
    wrappers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    framework: Framework = Framework()
    input_fields: list[str] | None = None
    # The objects are the caller's, who goes on to train them, and this process cannot be thrown away.
    borrowed: bool = False
    is_script: bool = False  # its own loop is run, and its parts show only as that goes on
    is_placed: bool = False  # the script has put the model and the loss where they will train
    why_no_step: str = "no model"
    advice: str = ""  # a framework's usual cause, for a step that fails on every batch
    ddp: Ddp | None = None  # where DDP wraps the model
    group: Group = field(default_factory=Group)
    divided_by: DividedBy = "user"  # who gives each rank its part of the data
    rebuild_loader: Callable[[], DataLoader | Failure | None] | None = None  # as another rank; it can be pickled

    @property
    def model(self) -> Any:
        """Return the model that the steps are given, or None."""
        return self.models.get("model")

    @property
    def modules(self) -> list[torch.nn.Module]:
        """List the models, and the losses that are modules."""
        parts = (*self.models.values(), self.loss, self.val_loss)
        return list({id(part): part for part in parts if isinstance(part, torch.nn.Module)}.values())

    @property
    def given_optimizers(self) -> list[Any]:
        """List the optimizers that preflight steps, where the step does not."""
        return [optimizer for name, optimizer in self.optimizers.items() if name not in self.left_to_step]

    def with_optimizers(self) -> Job:
        """Return the job with a config's optimizers built. Call it once the model is on its device."""
        if self.build_optimizers is None:
            return self
        optimizers, schedulers = self.build_optimizers()
        found = {f"step.{name}": each for name, each in self.optimizers.items() if each not in optimizers}
        return dataclasses.replace(
            self,
            optimizers=by_name("optimizer", optimizers) | found,
            schedulers=self.schedulers | by_name("scheduler", schedulers),
            left_to_step=frozenset(found),
            build_optimizers=None,
        )

    def without_model(self, why: str) -> Job:
        """Return the job with only its data left to check."""
        parts: dict[str, Any] = {"models": {}, "optimizers": {}, "schedulers": {}, "steps": {}}
        return dataclasses.replace(self, **parts, loss=None, val_loss=None, why_no_step=why)

    def module_names(self) -> dict[torch.nn.Module, str]:
        """Name every layer as findings do: the model's by their path in it, and the others' after their network."""
        names: dict[torch.nn.Module, str] = {}
        for prefix, model in self._prefixed_models():
            names |= {module: name for name, module in model.named_modules(prefix=prefix) if module not in names}
        return names

    def named_parameters(self) -> dict[str, torch.nn.Parameter]:
        """Name the parameters of every model, and of the loss, as `module_names` does their layers."""
        owners = self._prefixed_models()
        if isinstance(self.loss, torch.nn.Module):
            owners.append(("loss", self.loss))
        first_names: dict[torch.nn.Parameter, str] = {}
        for prefix, owner in owners:
            for name, parameter in owner.named_parameters(prefix):
                first_names.setdefault(parameter, name)
        return {name: parameter for parameter, name in first_names.items()}

    def _prefixed_models(self) -> list[tuple[str, torch.nn.Module]]:
        return [("" if name == "model" else name, model) for name, model in self.models.items()]

    def as_wrapped(self, split: str, batch: Any) -> Any:
        """Returns the batch as the script's loop would get it."""
        return self.wrappers[split](batch) if split in self.wrappers else batch

    @property
    def ranks(self) -> int:
        """Return how many processes will train."""
        return self.settings.machine.world_size or self.group.size


def by_name(kind: str, parts: Sequence[Any]) -> dict[str, Any]:
    """Name one part `kind`, and several by their place in the list."""
    return {kind if len(parts) == 1 else f"{kind}[{number}]": part for number, part in enumerate(parts)}
