"""One run of a training loop: what happens at each batch, each call and each step."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from preflight._core import debug
from preflight._core.budget import OUT_OF_TIME
from preflight._core.errors import ConfigError
from preflight._core.settings import Machine, PassedOver
from preflight._device.device import Device
from preflight._device.sharding import OWN_SHARDING
from preflight._hollow.files import save_safetensors
from preflight._loop import captured, passing_over, replacing
from preflight._loop.call_costs import CallCosts
from preflight._loop.callback import LoopCallback
from preflight._loop.calls import Call, Calls
from preflight._loop.counters import StepCounter
from preflight._loop.crashes import Crashes, behind_an_exit
from preflight._loop.epochs import stated_limit, stated_steps
from preflight._loop.failing import result_of
from preflight._loop.gpu_memory import GpuMemory
from preflight._loop.history import History
from preflight._loop.hollow_saves import HollowSaves
from preflight._loop.jumps import Jump
from preflight._loop.loader_iterator import LoaderIterator, Opening, Source
from preflight._loop.loader_kinds import intercepting_loaders
from preflight._loop.networks import Networks
from preflight._loop.passes import Passes
from preflight._loop.replay_policy import ReplayPolicy, RunSpec
from preflight._loop.run_result import RunResult, Stop
from preflight._loop.steering import steered
from preflight._loop.updates import Updates
from preflight._loop.watch import Watch
from preflight._step.events import Kind, Recorder
from preflight._step.failures import NotFinite
from preflight._step.job import Job
from preflight._system.allocator import keep_freed_memory
from preflight._system.containment.stand_ins import wrap_on_import
from preflight._system.patch import Patch, patched
from preflight._system.watchdog import Overdue
from preflight._tensors.threads import use_one_thread
from preflight._tensors.torch_internals import eagerly, load_compiler, modes_across_inference, passing_higher_order

_RECENT_BATCHES = 4  # a wrapper may have fetched a few beyond the one that fails
_HALFWAY_ROUNDS = 5  # the evaluations after which a replayed model is half right. It then slows, and never stalls
_MOST_WATCHED_SITES = 64  # a script that makes its networks anew for each step would be watched for ever


class Run:
    def __init__(self, device: Device, spec: RunSpec, job: Job | None = None) -> None:
        """`job` is that of a generated loop, whose parts are known ahead. A script's show as it goes on."""
        self.device, self.is_generated = device, job is not None
        self.history, self.networks = History(), Networks()
        self.policy = ReplayPolicy(self.history, spec)
        self.passes, self._costs = Passes(self.history, self.policy), CallCosts(self.history, device.hollow)
        self.crashes = Crashes(self.is_following, self._thread_has_crashed)
        self.calls, self.watch = Calls(self), Watch(self)
        self.updates, self.saves = Updates(self), HollowSaves(self)
        self.memory = GpuMemory(self, device.residents) if device.residents and job is None else None
        self.callbacks: list[LoopCallback] = [self.memory] if self.memory else []
        self.take: Callable[[LoaderIterator], Any] = LoaderIterator.take  # gives a loader's next batch
        # Says how preflight may have caused an error, by what it has done since the given time.
        self.excuse: Callable[[BaseException, float], str | None] = lambda *_: None
        self.publish: Callable[[bool], None] = lambda _: None  # the files made so far. True: no later one is real
        self.progressed_at = time.monotonic()  # when it last took a batch or called a network
        self.settled: Callable[[RunResult], RunResult] = lambda result: (
            result
        )  # how the job ends, if this process ends so
        self.is_reported_by_rank_0 = False  # a process that it has started has reported on the training
        self.events = Recorder(job.schedulers.values() if job else ())
        self.events.is_on, self.events.around_observers = self.is_following, self.own_work
        self.watches_what_is_new = True
        self.watches_everything = False
        self.machine = Machine()  # that will train
        self.passed_over = PassedOver()
        self.least_progress = 0.0  # of a replayed evaluation towards a perfect score
        self.iterator: LoaderIterator | None = None  # that gave the last batch, until it ends
        self.batch: Any = None
        self.recent: deque[tuple[Source, Any]] = deque(maxlen=_RECENT_BATCHES)  # the last batches' indices
        self.beats = 0  # a count that moves for as long as the loop does
        self.is_paused = False
        self.result: RunResult | None = None
        self._thread, self._process = threading.get_ident(), os.getpid()
        self.is_reading = self.was_steered = self.evaluates_other_data = False
        self._sources: weakref.WeakKeyDictionary[DataLoader, Source] = weakref.WeakKeyDictionary()
        self._datasets: dict[int, int] = {}  # the place of each, by its id
        self._kept_batches = WeakIdKeyDictionary()
        self._logged: RunResult | None = None  # by an error that the script has caught, if no step follows it
        self._seen_sites: set[Hashable] = set()
        self._step_counter = StepCounter()
        self._sites_of_step: set[Hashable] = set()
        self._backwards_at_watch = 0
        if job:
            self._adopt(job)

    def _adopt(self, job: Job) -> None:
        networks = self.networks
        networks.models, networks.names, networks.parameters = job.models, job.module_names(), job.named_parameters()
        networks.takes_more, self.updates.has_optimizer = False, True
        for optimizer in job.optimizers.values():
            self.updates.adopt(optimizer)
        self.events.is_on = lambda: not self.is_paused  # an update in another thread must be undone too

    # What a Trace and a diagnosis ask.

    @property
    def names(self) -> dict[torch.nn.Module, str]:
        return self.networks.names

    @property
    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return self.networks.parameters

    @property
    def models(self) -> dict[str, torch.nn.Module]:
        return self.networks.models

    @property
    def last_loss(self) -> tuple[torch.Size | None, bool]:
        return self.updates.last_loss

    @property
    def sharding(self) -> str:
        return OWN_SHARDING if self.device.is_sharded else self.device.zero_sharding or self.machine.sharding

    # The run as a whole.

    def run(self, execute: Callable[[], None]) -> RunResult:
        """Run the script, and return how it ended."""
        load_compiler()
        wrap_on_import("safetensors.torch", {"save_file": self._save_tensors})
        for package in ("lightning.fabric", "lightning_fabric"):
            wrap_on_import(f"{package}.utilities.cloud_io", {"_atomic_save": self.saves.save_unbuffered})
        with (
            patched(passing_over.patches(self.passed_over)),
            self._following(),
            intercepting_loaders(self._new_iterator),
            patched(
                [*replacing.patches(self), *captured.patches(self), *self.crashes.patches(), *self.saves.patches()]
            ),
        ):
            try:
                execute()
                self._reach_the_end()
            except (KeyboardInterrupt, ConfigError):
                raise
            except BaseException as error:
                if isinstance(error, SystemExit) and not error.code:
                    self.crashes.note(error.__context__)
                    with contextlib.suppress(Stop):
                        self._reach_the_end()
                elif self.result is None:
                    self.result = result_of(self, behind_an_exit(error))
            finally:
                self.is_paused = True
                self.watch.end()
                use_one_thread(False)
                self.device.set_replaying(False)
        if os.getpid() != self._process:  # the script has forked, and this copy has come to its end
            os._exit(int(self.result is not None))
        return self.conclude(self.result or RunResult(self.history.now()))

    def attempt(self, execute: Callable[[], None]) -> RunResult | None:
        """Run one turn of a generated loop, and return its failure. The run can go on after that."""
        with self._following():
            try:
                execute()
            except (Exception, SystemExit, Overdue, Stop) as error:
                self.result = self.result or result_of(self, error)
            finally:
                self._end_watch()
        self.updates.abandon_step()
        self.crashes.forget()
        result, self.result, self.batch = self.result, None, None
        return result

    def _reach_the_end(self) -> None:
        if self.result is not None or os.getpid() != self._process:
            return
        if (error := self.crashes.given_up_for()) and (excuse := self.excuse(error, self.progressed_at)):
            self.stop(f"it ends early, because {excuse}")
        self._look_at_what_was_caught(not self.policy.has_started)
        with patched([(self, "is_paused", True)]):
            unseen = self.crashes.wait_for_threads()
        if unseen is not None:
            self._thread_has_crashed(unseen)
        if self.updates.has_optimizer or self.history.backwards or not self.policy.has_started:
            self.result = self.result or self._logged

    def _look_at_what_was_caught(self, has_never_begun: bool = False) -> None:
        if (error := self.crashes.take_fatal(has_never_begun)) is not None:
            self._logged = dataclasses.replace(result_of(self, error), escape="the script catches this")

    def _thread_has_crashed(self, error: BaseException) -> None:
        if self.result is None and os.getpid() == self._process:
            self.result = dataclasses.replace(result_of(self, error), escape="this is in another thread")

    def conclude(self, result: RunResult) -> RunResult:
        self.result, self.is_paused = result, True
        self.result = result = self.settled(result)
        for callback in self.callbacks:
            callback.run_ends(result)
        return result

    def stop(self, reason: str) -> NoReturn:
        self.result = self.result or RunResult(self.history.now(), reason)
        raise Stop

    def fail(self, error: Exception) -> NoReturn:
        """End the script for a fault that it would not have noticed itself."""
        self.result = self.result or result_of(self, error)
        raise Stop

    def own_work(self) -> contextlib.AbstractContextManager[None]:
        """Enclose preflight's own code in the middle of the script, whose failure is not the script's."""
        return _OwnWork(self)

    def adopt_process(self) -> None:
        """Go on with the run in a fork of its process."""
        self._process, self.is_paused = os.getpid(), False
        self.passes.undecided.clear()

    def is_following(self) -> bool:
        if self.is_paused or self.is_reading or threading.get_ident() != self._thread:
            return False
        return os.getpid() == self._process

    def is_watching(self) -> bool:
        return self.watch.trace is not None

    def unwatched(self) -> contextlib.AbstractContextManager[Any]:
        return self.memory.uncounted(self.watch.lifted()) if self.memory else self.watch.lifted()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Enclose preflight's own work in the middle of the script."""
        self.updates.discount_time()
        with patched([(self, "is_paused", True)]), self.unwatched():
            yield
        self.beats += 1

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        with (
            self.device.active(),
            self.device.fusing(),
            eagerly(),
            patched([modes_across_inference(), *self._hollow_patches()]),
            register_module_module_registration_hook(self.networks.forget_contents),
            register_module_parameter_registration_hook(self.networks.forget_contents),
            self.calls.intercepted(),
            self.updates.noting_what_is_built(),
            patched(patch for callback in self.callbacks for patch in callback.patches()),
            self.events.observing(*self.callbacks, self.updates),
        ):
            yield

    def _hollow_patches(self) -> list[Patch]:
        hollow = self.device.hollow
        if hollow.has_left_out and self.history.left_out_from is None:  # as the job was built
            self.history.left_out_from = 0
        return [
            (hollow, "is_following", self.is_following),
            (hollow, "is_in_model", lambda: self.calls.is_inside or self.updates.open_steps > 0),
            (hollow, "before_leaving_out", [*hollow.before_leaving_out, self._begin_leaving_out]),
            passing_higher_order(),
        ]

    def _begin_leaving_out(self) -> None:
        self.publish(True)
        self.history.left_out_from, self.history.step_s, self.history.compute_s = self.history.steps, None, None

    def _new_iterator(self, loader: DataLoader, opening: Opening) -> LoaderIterator | None:
        if self.is_paused or os.getpid() != self._process or (self.is_reading and self.is_own_thread()):
            return None
        if loader not in self._sources:
            source = self._sources[loader] = Source(loader, self._kept_batches)
            source.place = self._datasets.setdefault(id(loader.dataset), len(self._datasets))
            source.left_out = dict(self.passed_over.samples).get(source.place, frozenset())
        if self.is_own_thread():
            self.watch.end()  # or the workers would inherit it
        return LoaderIterator(loader, self._sources[loader], self, opening)

    def _tell(self, what: Callable[[LoopCallback], None]) -> None:
        with self.own_work():
            for callback in list(self.callbacks):
                what(callback)

    def _save_tensors(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.events.happening(Kind.SAVE, args[0] if args else None):
            return save_safetensors(save, *args, **kwargs)

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _beat(self) -> None:
        self._look_at_what_was_caught()
        if not self.policy.has_started:
            self.publish(False)
        self.beats, self.progressed_at = self.beats + 1, time.monotonic()
        self.policy.start()
        if self.result is not None:  # a bare `except` has swallowed the first Stop
            raise Stop
        if self.policy.is_out_of_time():
            self.stop(OUT_OF_TIME)

    # Batches.

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if not self.is_own_thread():
            yield
            return
        started, self.is_reading = time.monotonic(), True
        try:
            with self.unwatched():
                yield
        finally:
            self.is_reading = False
            self.updates.waited_s += time.monotonic() - started

    def batch_for(self, iterator: LoaderIterator) -> Any:
        if self.is_paused or os.getpid() != self._process:
            return iterator.take()
        is_own_thread = self.is_own_thread()
        if is_own_thread:
            self._beat()
            if self._sites_of_step:
                self._end_watch()
            self._decide_roles(iterator)
        if iterator.served == iterator.first:
            self._begin_pass(iterator)
        try:
            batch = self.take(iterator)
            if iterator.loader.pin_memory and not self.policy.is_replaying:
                self.device.pin(batch)
        except StopIteration:
            self._end_pass(iterator)
            raise
        except Exception as error:
            self.crashes.note(error)
            raise
        self.recent.append((iterator.source, iterator.indices))
        self.iterator, self.batch = iterator, batch
        self._tell(lambda callback: callback.batch_is_given(iterator, batch))
        if is_own_thread:
            self.events.take_batch(iterator)
            if self.watches_everything or (
                self.watches_what_is_new and iterator.source.role is None and iterator.served == 1
            ):
                self.watch.begin(batch)
        return batch

    def plan_jump(self, iterator: LoaderIterator, most: float) -> Jump:
        with self.own_work():
            return self.passes.plan_jump(iterator, most)

    def jumped(self, iterator: LoaderIterator, jump: Jump) -> None:
        """A jump of no batches has cut a stream."""
        history, batches = self.history, int(jump.batches)
        history.note_jump(0)
        history.jumped_batches += batches
        history.cut_streams += not batches
        self._tell(lambda callback: callback.batches_are_jumped(iterator, batches))
        history.note_jump(jump.steps)
        with self.own_work():
            jump.advance_counters()

    def _begin_pass(self, iterator: LoaderIterator) -> None:
        self.passes.begin(iterator, is_in_a_thread=not self.is_own_thread())
        self.updates.discount_time()
        if not self.policy.is_replaying and self.is_own_thread():
            self.publish(False)
        self._tell(lambda callback: callback.pass_begins(iterator))

    def _end_pass(self, iterator: LoaderIterator) -> None:
        iterator.has_ended = True
        if self.iterator is iterator and iterator.source.role is not None:
            self.iterator = self.batch = None

    def _decide_roles(self, asking: LoaderIterator | None) -> None:
        for iterator in self.passes.decide_roles(asking):
            self._end_watch()
            self._tell(operator.methodcaller("role_is_known", iterator))

    # Calls.

    def before_any_call(self) -> None:
        self._beat()
        if self.passes.undecided:
            self._decide_roles(None)
        self._consider_replay()

    def breaks_a_bound(self, arguments: list[Any]) -> bool:
        """Data that no loader gives is never scanned. So a replayed call's is held against the known bounds."""
        return not self._sources and self.watch.is_first_to_break_a_bound(arguments)

    def make_call(self, call: Call, make: Callable[[], Any]) -> Any:
        history = self.history
        history.calls += 1
        call.is_evaluation = self._is_evaluation(call)
        self.evaluates_other_data = call.is_evaluation and self.iterator is None and not self.is_generated
        if call.is_replayed and history.is_real:
            history.made_up_from = history.steps
        self._tell(lambda callback: callback.call_begins(call))
        self.device.set_replaying(call.is_replayed)
        use_one_thread(call.is_replayed or self.device.hollow.is_triggered)
        self._watch_if_new(call)
        try:
            output = make() if call.is_replayed else self._costs.compute(call, make, self.watch.trace)
        except Exception as error:
            self.crashes.note(error)
            raise
        self._tell(lambda callback: callback.call_ends(call, output))
        if call.is_evaluation:
            output = self._evaluated(call, output)
        return output

    def _consider_replay(self) -> None:
        if not self.policy.is_replaying and self.policy.should_replay():
            self.begin_replay()

    def begin_replay(self) -> None:
        if not self.policy.is_replaying:
            self.publish(True)
            self.policy.begin_replay()
            self.calls.begin_replay()
            keep_freed_memory()  # not before, since the real steps are timed

    def _watch_if_new(self, call: Call) -> None:
        if call.site in self._sites_of_step and self.watch.trace and not self.watches_everything:
            if self.history.backwards > self._backwards_at_watch or not torch.is_grad_enabled():
                self._end_watch()
        if self.watch.trace is None:
            is_new = call.site not in self._seen_sites and len(self._seen_sites) < _MOST_WATCHED_SITES
            is_new = is_new or (call.is_new and self.policy.is_replaying and not self.device.hollow.is_triggered)
            if self.watches_everything or (
                self.watches_what_is_new and (is_new or call.is_suspect) and not call.is_replayed
            ):
                self.watch.begin(self.batch if self.iterator else [*call.args, *call.kwargs.values()])
        if self.watch.trace is not None:
            if not self._sites_of_step:
                self._backwards_at_watch = self.history.backwards
            self._sites_of_step.add(call.site)
            self._seen_sites.add(call.site)

    def _end_watch(self) -> None:
        self.watch.end()
        self._sites_of_step.clear()

    def _is_evaluation(self, call: Call) -> bool:
        role = self.iterator.source.role if self.iterator else None
        if role == "val":
            return True
        is_idle = not torch.is_grad_enabled()
        if role == "train" and self.iterator and not self.iterator.has_ended:  # a teacher is called in every step
            return is_idle and not call.module.training and call.module in self._trained()
        return is_idle and (not call.module.training or self.iterator is not None) and self.history.backwards > 0

    def _trained(self) -> set[torch.nn.Module]:
        given = {name.rpartition(".")[0] for name in self.updates.given}
        parts = {".".join(name.split(".")[:length]) for name in given for length in range(name.count(".") + 2)}
        return {module for module, name in self.names.items() if name in parts}

    def _evaluated(self, call: Call, output: Any) -> Any:
        history = self.history
        self.updates.discount_time()
        history.evaluation_s += call.seconds
        if history.validations[-1:] != [history.steps]:
            history.validations.append(history.steps)
        if self.iterator is None and not self.watches_everything:
            self._end_watch()  # what follows may be an export, which must not be traced
        if history.made_up_from is None:
            return output
        rounds = len(history.validations)
        progress = self.least_progress + (1 - self.least_progress) * rounds / (rounds + _HALFWAY_ROUNDS)
        with debug.suppress(Exception), self.unwatched():
            batch, position = (self.batch, self.iterator.served) if self.iterator else (None, 0)
            output, has_moved = steered(output, batch, progress, position)
            self.was_steered |= has_moved
        return output

    # Steps.

    def differentiated(self) -> None:
        self.crashes.note_training()
        self.passes.note_backward(self.iterator)

    def stepped(self) -> None:
        if self.history.steps == 1 and not self.policy.is_lifted:
            limits = filter(None, (stated_limit(), self.policy.spec.max_steps))
            self.history.stated_steps, self.history.stated_limit = stated_steps(), min(limits, default=None)
        self._logged = None
        self.calls.end_step()
        # Without an optimizer this is inside backward, where no mode can be left.
        if self.updates.has_optimizer and not self.is_generated:
            self._end_watch()
        self._tell(lambda callback: callback.step_ends())
        if self.history.steps >= (self.policy.spec.max_steps or math.inf):
            self.result = self.result or RunResult(self.history.now(), is_at_max_steps=True)
            raise Stop
        self._consider_replay()
        if (
            self.policy.is_replaying
            and not self.history.epochs
            and not self.policy.spec.max_steps
            and self.policy.should_jump()
        ):
            if steps := self._step_counter.jump():
                self.history.note_jump(steps)


class _OwnWork(contextlib.AbstractContextManager[None]):
    def __init__(self, run: Run) -> None:
        self._run = run

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        # A GPU reports the fault of an earlier kernel, or that it is full, to whoever uses it next.
        if isinstance(error, Exception) and not isinstance(error, ConfigError | NotFinite) and "CUDA" not in str(error):
            run, trace = self._run, "".join(traceback.format_exception(error))
            run.result = run.result or RunResult(run.history.now(), "preflight itself failed", own_failure=trace)
            raise Stop from None
