"""A step gives the same events whoever makes its calls."""

import io
import linecache

import pytest
import torch
from support import Net, features, loader
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from preflight._core.event_sink import EventSink
from preflight._device.device import Device
from preflight._loop.generated import GeneratedLoop
from preflight._loop.trial import TrialSpec
from preflight._sources.live.arguments import job_of
from preflight._step.events import Kind, Observer, Recorder

BATCH = features(0, 4, 8), torch.tensor([0, 1, 2, 0])


class Log(Observer):
    """Keeps each event's kind and the text of its line."""

    def __init__(self):
        self.seen = []

    def before(self, event):
        file, _, number = (event.line or ":0").rpartition(":")
        self.seen.append((event.kind, linecache.getline(file, int(number)).strip()))


def events_of(model, **given):
    loop, log = GeneratedLoop(job_of(model, loader(), given), Device(), EventSink(lambda entry: None)), Log()
    with loop.step.events.observing(log):
        assert loop.try_batch(BATCH, TrialSpec("train", 0, updates=True)).result is None
    return log.seen


def test_a_wired_step():
    model = Net()
    assert events_of(model, loss=nn.CrossEntropyLoss(), optimizer=torch.optim.Adam(model.parameters()))[1:] == [
        (Kind.MODE, ""),  # the loss's
        (Kind.BATCH, ""),
        (Kind.LOSS, ""),
        (Kind.BACKWARD, ""),
        (Kind.OPTIMIZER_STEP, ""),
        (Kind.ZERO_GRAD, ""),
    ]


def test_a_step_that_trains_two_networks():
    generator, critic = Net(), nn.Sequential(nn.Linear(3, 1))
    for_generator, for_critic = (torch.optim.Adam(each.parameters()) for each in (generator, critic))

    def step(model, batch):
        fake = model(batch[0])
        for_critic.zero_grad()
        critic(fake.detach()).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        loss = -critic(fake).mean()
        loss.backward()
        for_generator.step()
        return loss

    assert events_of(generator, step=step, optimizer=for_generator) == [
        (Kind.MODE, ""),
        (Kind.MODE, ""),
        (Kind.BATCH, ""),
        (Kind.ZERO_GRAD, "for_critic.zero_grad()"),
        (Kind.LOSS, "critic(fake.detach()).mean().backward()"),
        (Kind.BACKWARD, "critic(fake.detach()).mean().backward()"),
        (Kind.OPTIMIZER_STEP, "for_critic.step()"),
        (Kind.ZERO_GRAD, "for_generator.zero_grad()"),
        (Kind.LOSS, "loss.backward()"),
        (Kind.BACKWARD, "loss.backward()"),
        (Kind.OPTIMIZER_STEP, "for_generator.step()"),
        (Kind.ZERO_GRAD, ""),
    ]


def test_a_step_with_a_scheduler_clipping_a_change_of_mode_and_a_save():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedules = torch.optim.lr_scheduler
    schedule = schedules.ChainedScheduler([schedules.StepLR(optimizer, 2), schedules.ExponentialLR(optimizer, 0.9)])

    def step(model, batch):
        loss = F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        assert model.fc.weight.grad.abs().max() <= 1e-3
        optimizer.step()
        schedule.step()
        model.fc.eval()
        torch.save(model.state_dict(), io.BytesIO())

    assert [(kind, line.partition("(")[0]) for kind, line in events_of(model, step=step)] == [
        (Kind.MODE, ""),
        (Kind.BATCH, ""),
        (Kind.LOSS, "loss.backward"),
        (Kind.BACKWARD, "loss.backward"),
        (Kind.CLIP, "clip_grad_norm_"),
        (Kind.CLIP, "nn.utils.clip_grad_value_"),
        (Kind.OPTIMIZER_STEP, "optimizer.step"),
        (Kind.SCHEDULER_STEP, "schedule.step"),
        (Kind.MODE, "model.fc.eval"),
        (Kind.SAVE, "torch.save"),
        (Kind.ZERO_GRAD, ""),
    ]


def test_a_loop_of_its_own_is_recorded_past_a_failed_call_and_torch_is_left_as_it_was():
    def entries():
        return nn.Module.train, torch.optim.Optimizer.zero_grad, torch.optim.lr_scheduler.LRScheduler.step

    model, log, before = Net(), Log(), entries()
    recorder = Recorder()
    with recorder.observing(log):
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        for _ in range(2):
            recorder.take_batch(None)
            model(BATCH[0]).sum().backward()
    model(BATCH[0]).sum().backward()
    one_step = [Kind.BATCH, Kind.LOSS, Kind.BACKWARD]
    assert [kind for kind, _ in log.seen] == [*one_step, *one_step]
    assert entries() == before
