"""Run the code that a config names, and make a Job of the results."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from preflight._config.resolve import Call
from preflight._config.schema import Config
from preflight._config.signatures import check_arguments
from preflight._config.targets import NoSuchTarget, locate
from preflight._errors import ConfigError
from preflight._failure import Failure
from preflight._gpu.device import Device
from preflight._job import Job
from preflight._journal import Activity, Journal
from preflight._rules import setup
from preflight._seeds import seed_globals
from preflight._step.wiring import WiredStep

_TRAINING_ONLY = ("shuffle", "sampler", "batch_sampler", "drop_last")


class _Unbuilt(Exception):
    """A part has failed, and that has been reported."""


def enter_folder(config: Config) -> None:
    os.chdir(config.folder)
    sys.path.insert(0, str(config.folder))


class Builder:
    """Builds each part that can be built, so that a broken model does not hide the faults of the data."""

    def __init__(self, config: Config, device: Device, journal: Journal) -> None:
        self._config, self._parts = config, config.parts
        self._device, self._journal = device, journal
        self._callables: dict[Call, Any] = {}
        self._built: dict[Call, Any] = {}
        self._failed: set[Call] = set()

    def job(self) -> Job:
        job = Job(self._config.settings)
        self.import_targets()
        for split in ("train", "val"):
            with contextlib.suppress(_Unbuilt):
                if (loader := self.loader(split)) is not None:
                    job.loaders[split] = loader
        if "model" in self._parts:
            with contextlib.suppress(_Unbuilt):
                self._add_model(job)
        return job

    def import_targets(self) -> None:
        """Import everything and bind every argument before anything slow is built."""
        seed_globals(self._config.settings.seed)
        broken: set[str] = set()
        for call in self._config.calls():
            if (place := call.target.partition(":")[0]) in broken:
                continue
            try:
                with self._device.active(), self._running(f"importing {call.target}", NoSuchTarget):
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
                self._journal.finding(setup.empty_dataset(split, type(dataset).__name__))
                raise _Unbuilt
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
        options = {"num_workers": 2} | self._value(given)
        if "batch_sampler" not in options:
            options.setdefault("batch_size", 32)
            if split == "train" and "sampler" not in options and not isinstance(dataset, IterableDataset):
                options.setdefault("shuffle", True)
        return options

    def _add_model(self, job: Job) -> None:
        with self._device.building():
            model = self._expect(self._parts["model"], torch.nn.Module, "a torch.nn.Module")
            loss, step, val_step = (self._function(name) for name in ("loss", "step", "val_step"))
        inputs, targets = self._parts.get("inputs"), self._parts.get("targets")
        step = step or WiredStep(inputs, targets, loss, self._config.mistakes)
        job.model, job.loss, job.steps = model, loss, {"train": step, "val": val_step or step}
        job.input_fields = list(inputs.values()) if isinstance(inputs, dict) else inputs
        job.make_optimizer = functools.partial(self._optimizer, job)

    def _function(self, name: str) -> Callable[..., Any] | None:
        if (call := self._parts.get(name)) is None:
            return None
        if call.bare and inspect.isclass(self._callables.get(call)):
            call.bare = False  # `loss: torch.nn.MSELoss` can only mean an instance
        if not callable(value := self._value(call)):
            raise self._mistake(call, "something that can be called", value)
        return value  # type: ignore[no-any-return]

    def _optimizer(self, job: Job) -> torch.optim.Optimizer | None:
        if (call := self._parts.get("optimizer")) is None:
            return None
        if self._config.gives_parameters_to(call):
            modules = [part for part in (job.model, job.loss) if isinstance(part, torch.nn.Module)]
            call.args.insert(0, torch.nn.ModuleList(modules).parameters())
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
        with self._running(f"building {'.'.join(call.key)} ({call.target})", split=_split_of(call)):
            return bound()

    def _expect(self, call: Call, kind: type, words: str) -> Any:
        if not isinstance(value := self._value(call), kind):
            raise self._mistake(call, words, value)
        return value

    def _mistake(self, call: Call, wanted: str, got: Any) -> ConfigError:
        self._config.mistakes.add(call.key, f"must give {wanted}, and {call.target} gave a {type(got).__name__}")
        return self._config.mistakes.error()

    @contextlib.contextmanager
    def _running(self, what: str, *passing: type[Exception], split: str | None = None) -> Iterator[None]:
        try:
            with self._journal.doing(Activity("build-failed", what)):
                yield
        except (_Unbuilt, *passing):
            raise
        except (Exception, SystemExit) as error:
            if (empty := _empty_dataset_in(error)) is not None:
                self._journal.finding(setup.empty_dataset(split or "train", type(empty).__name__), ("empty", split))
            else:
                self._journal.finding(setup.build_failed(what, Failure.caught(error)))
            raise _Unbuilt from None


def _split_of(call: Call) -> str:
    return "val" if call.key[0].startswith("val_") else "train"


def _is_empty(dataset: Any) -> bool:
    try:
        return len(dataset) == 0
    except Exception:  # the dataset-length rule reports a broken __len__
        return False


def _empty_dataset_in(error: BaseException) -> Any:
    """torch's random samplers refuse an empty dataset with a message about `num_samples`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        sampler = frame.f_locals.get("self")
        if isinstance(sampler, torch.utils.data.Sampler) and _is_empty(data := frame.f_locals.get("data_source")):
            return data
    return None
