"""Run the code that a config names, and make a Job of the results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from preflight._core import budget, debug
from preflight._core.errors import ConfigError
from preflight._core.event_sink import Activity, EventSink
from preflight._core.failure import Failure, is_users
from preflight._device import pretrained
from preflight._device.device import Device
from preflight._ranks import launch
from preflight._sources import lightning
from preflight._sources.config.resolve import Call
from preflight._sources.config.schema import Config
from preflight._sources.config.signatures import check_arguments
from preflight._sources.config.targets import NoSuchTarget, locate
from preflight._stages import evidence
from preflight._step.job import Job
from preflight._step.parts import with_steps_parts
from preflight._step.wiring import WiredStep
from preflight._system.patch import patched
from preflight._tensors.seeds import seed_globals

_TRAINING_ONLY = ("shuffle", "sampler", "batch_sampler", "drop_last")
# Where a config does not say. With two workers, what goes wrong between workers can show.
_DEFAULT_WORKERS, _DEFAULT_BATCH_SIZE = 2, 32


class _Unbuilt(Exception):
    """A part has failed, and that has been reported."""


def enter_folder(config: Config) -> None:
    os.chdir(config.folder)
    sys.path.insert(0, str(config.folder))


class Builder:
    """Builds each part that can be built, so that a broken model does not hide the faults of the data."""

    def __init__(self, config: Config, device: Device, sink: EventSink) -> None:
        self._config, self._parts = config, config.parts
        self.device, self._sink = device, sink
        self._callables: dict[Call, Any] = {}
        self._built: dict[Call, Any] = {}
        self._failed: set[Call] = set()
        self._has_imported = False

    def job(self, splits: tuple[str, ...] = ("train", "val")) -> Job:
        if not self._has_imported:
            self.import_targets()
        options = self._parts["loader"]
        names_no_sampler = isinstance(options, dict) and not options.keys() & {"sampler", "batch_sampler"}
        job = Job(
            self._config.settings,
            loaders={split: loader for split in splits if (loader := self.loader(split)) is not None},
            divided_by="unsaid" if names_no_sampler else "user",
            rebuild_loader=functools.partial(_rebuild_loader, pickle.dumps(self._config)),
        )
        if "model" not in self._parts:
            return job
        if not self.device.usable:
            return job.without_model("there is no usable GPU")
        try:
            return self._with_model(job)
        except _Unbuilt:
            return job.without_model("the model or the loss could not be built")

    def import_targets(self) -> None:
        """Import everything and bind every argument before anything slow is built."""
        seed_globals(self._config.settings.seed)
        pretrained.install()  # a target may be `from_pretrained` itself
        self._has_imported, broken = True, set[str]()
        for call in self._config.calls():
            if (place := call.target.partition(":")[0]) in broken:
                continue
            try:
                with self._running(f"importing {call.target}"):
                    self._callables[call] = locate(call.target, self._config.folder)
            except NoSuchTarget as missing:
                self._config.mistakes.add(call.key if call.bare else (*call.key, "_target_"), str(missing))
            except _Unbuilt:
                broken.add(place)
            else:
                with contextlib.suppress(ValueError, TypeError):  # some callables written in C have no signature
                    # A decorator may add arguments, or fill them in, so only the outermost signature binds.
                    signature = inspect.signature(self._callables[call], follow_wrapped=False)
                    check_arguments(call, signature, self._config)
        if self._config.mistakes:
            raise self._config.mistakes.error()
        seed_globals(self._config.settings.seed)

    def loader(self, split: str) -> DataLoader | None:
        with contextlib.suppress(_Unbuilt):
            return self._loader(split)
        return None

    def _loader(self, split: str) -> DataLoader | None:
        prefix = "val_" if split == "val" else ""
        node = self._parts[prefix + "loader"]
        if not isinstance(node, Call) and prefix + "dataset" not in self._parts:
            return None
        dataset = self._value(self._parts.get(prefix + "dataset"))
        if isinstance(node, Call):
            return self._expect(node, DataLoader, "a DataLoader")
        if not hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            raise self._mistake(self._parts[prefix + "dataset"], "a Dataset or an IterableDataset", dataset)
        with self._running(f"building {prefix}loader"):
            if not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__") and _is_empty(dataset):
                empty = Failure("error", "an empty dataset")
                self._sink.observe(
                    evidence.BuildFailed("building the loader", empty, None, split, type(dataset).__name__)
                )
                return None
            return DataLoader(dataset, **self._loader_options(split, node, dataset))

    def _loader_options(self, split: str, given: dict[str, Any], dataset: Any) -> dict[str, Any]:
        if split == "val":
            training = self._parts["loader"]
            if isinstance(training, Call):
                loader = self._value(training)
                training = {name: getattr(loader, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
                training |= {} if loader.batch_sampler and not loader.batch_size else {"batch_size": loader.batch_size}
            dropped = (*_TRAINING_ONLY, "batch_size") if "batch_sampler" in given else _TRAINING_ONLY
            given = {name: value for name, value in training.items() if name not in dropped} | given
        options = {"num_workers": _DEFAULT_WORKERS} | self._value(given)
        if "batch_sampler" not in options:
            options.setdefault("batch_size", _DEFAULT_BATCH_SIZE)
            if split == "train" and "sampler" not in options and not isinstance(dataset, IterableDataset):
                options.setdefault("shuffle", True)
        return options

    def _with_model(self, job: Job) -> Job:
        model, loss, val_loss, step, val_step = self._networks()
        inputs, targets = self._parts.get("inputs"), self._parts.get("targets")
        wired = step or WiredStep(inputs, targets, loss, self._config.mistakes)
        if val_step is None and val_loss is not None:
            val_step = WiredStep(inputs, targets, val_loss, self._config.mistakes)
        job = dataclasses.replace(
            job,
            models={"model": model},
            steps={"train": wired, "val": val_step or wired},
            loss=loss,
            val_loss=val_loss,
            input_fields=list(inputs.values()) if isinstance(inputs, dict) else inputs,
            build_optimizers=functools.partial(self._optimizers, model, loss),
        )
        if lightning.is_module(model):
            with self._running("setting up the LightningModule"):
                own_step = not (step or loss or inputs)
                job = lightning.adopt(job, self._sink, own_step=own_step, own_val_step=not val_step)
            if "optimizer" not in self._parts:
                job = dataclasses.replace(job, build_optimizers=functools.partial(self._lightning_optimizers, model))
        return with_steps_parts(job)

    def _networks(self) -> list[Any]:
        """Build the model, the losses and the steps. Any of them may hold a network too large for this machine."""
        self.device.allow_hollow(budget.scale_of(self._config.settings))
        with patched([(self.device.hollow, "is_following", lambda: True)]), pretrained.weighing(self.device.hollow):
            model = self._expect(self._parts["model"], torch.nn.Module, "a torch.nn.Module")
            return [model, *map(self._function, ("loss", "val_loss", "step", "val_step"))]

    def _lightning_optimizers(self, model: Any) -> tuple[list[Any], list[Any]]:
        with contextlib.suppress(_Unbuilt), self._running("calling configure_optimizers"):
            return lightning.optimizers_of(model, self._sink)
        return [], []

    def _function(self, name: str) -> Callable[..., Any] | None:
        if (call := self._parts.get(name)) is None:
            return None
        if call.bare and inspect.isclass(self._callables.get(call)):
            call.bare = False  # `loss: torch.nn.MSELoss` can only mean an instance
        if not callable(value := self._value(call)):
            raise self._mistake(call, "something that can be called", value)
        return value  # type: ignore[no-any-return]

    def _optimizers(self, model: Any, loss: Any) -> tuple[list[Any], list[Any]]:
        """Build all of the config's optimizers, or none. A config has no schedulers."""
        trained = [part for part in (model, loss) if isinstance(part, torch.nn.Module)]
        built = [self._optimizer(call, trained) for call in self._config.optimizers]
        return [] if None in built else built, []

    def _optimizer(self, call: Call, trained: list[torch.nn.Module]) -> torch.optim.Optimizer | None:
        if self._config.gives_parameters_to(call):
            call.args.insert(0, torch.nn.ModuleList(trained).parameters())
        call.partial = False  # a Hydra config leaves the optimizer partial for the parameters, which it now has
        try:
            optimizer = self._value(call)
        except _Unbuilt:
            return None
        if not hasattr(optimizer, "param_groups"):
            raise self._mistake(call, "an optimizer", optimizer)
        return optimizer  # type: ignore[no-any-return]

    def _value(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {name: self._value(item) for name, item in node.items()}
        if isinstance(node, list):
            return [self._value(item) for item in node]
        if not isinstance(node, Call):
            return node
        if node not in self._built:
            if node in self._failed or node not in self._callables:
                raise _Unbuilt
            self._failed.add(node)
            self._built[node] = self._call(node)
        return self._built[node]

    def _call(self, call: Call) -> Any:
        target = self._callables[call]
        if call.bare:
            return target
        bound = functools.partial(target, *self._value(call.args), **self._value(call.kwargs))
        if call.partial:
            return bound
        with self._running(_building(call), _split_of(call), call.kwargs):
            return bound()

    def _expect(self, call: Call, kind: type, words: str) -> Any:
        if not isinstance(value := self._value(call), kind):
            raise self._mistake(call, words, value)
        return value

    def _mistake(self, call: Call, wanted: str, got: Any) -> ConfigError:
        self._config.mistakes.add(call.key, f"must give {wanted}, and {call.target} gave a {type(got).__name__}")
        return self._config.mistakes.error()

    def _longest_wait_s(self, what: str) -> float | None:
        """Return how long a build may show no work. One rank may rightly wait while another prepares the data."""
        settings = self._config.settings
        if settings.full or launch.is_launched():
            return None
        least_s = budget.IMPORT_WAIT_S if what.startswith("importing") else 0
        return max(settings.checks.hang_s, settings.checks.budget_s, least_s)

    @contextlib.contextmanager
    def _running(self, what: str, split: str | None = None, arguments: Any = None) -> Iterator[None]:
        try:
            with (
                self._sink.doing(Activity("build-failed", what, self._longest_wait_s(what), may_work_on=True)),
                self.device.active(),
            ):
                yield
        except (_Unbuilt, NoSuchTarget):
            raise
        except (Exception, SystemExit) as error:
            if self.device.needs_real_gpu(failure := Failure.caught(error)):
                self._sink.skip(what, f"it needs a real GPU ({failure})")
            else:
                empty = None if (dataset := _empty_dataset_in(error)) is None else type(dataset).__name__
                key = ("empty", split) if empty else what
                self._sink.observe(evidence.BuildFailed(what, failure, arguments, split, empty, key=key))
            raise _Unbuilt from None


def _rebuild_loader(pickled: bytes) -> DataLoader | Failure | None:
    """Build the loader in a fork that plays another rank, importing the user's modules anew: they may read the rank."""
    config = pickle.loads(pickled)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_users(file) and file.startswith(str(config.folder)):
            del sys.modules[name]
    sink, failures = EventSink(lambda _: None), list[evidence.BuildFailed]()
    sink.observe = failures.append
    builder = Builder(config, Device(), sink)
    builder.import_targets()
    loader = builder.loader("train")
    return failures[0].failure if loader is None and failures else loader


def _building(call: Call) -> str:
    return f"building {'.'.join(call.key)} ({call.target})"


def _split_of(call: Call) -> str:
    return "val" if call.key[0].startswith("val_") else "train"


def _is_empty(dataset: Any) -> bool:
    with debug.suppress(Exception):  # the dataset-length rule reports a broken __len__
        return len(dataset) == 0
    return False


def _empty_dataset_in(error: BaseException) -> Any:
    """Return the empty dataset that a random sampler refused: its message speaks only of `num_samples`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        sampler = frame.f_locals.get("self")
        if isinstance(sampler, torch.utils.data.Sampler) and _is_empty(data := frame.f_locals.get("data_source")):
            return data
    return None
