"""Steps that are not one plain loss and one optimizer, and what the hook leaves where the script put it."""

import contextlib
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from support import Net, Samples, assert_clean, check_model, features, loader, only, row, skipped, write
from torch import nn
from torch.nn import functional as F

import preflight
from preflight._core.event_sink import EventSink
from preflight._core.settings import Settings
from preflight._device.device import Device
from preflight._device.real import RealGpu
from preflight._engine.generated import start_loop
from preflight._step.job import Job

SIMULATED = {"device": "cuda", "simulate": "always"}


def two_layers():
    return Net(lambda net, x: net.head(net.body(x)), body=nn.Linear(8, 8), head=nn.Linear(8, 3))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_several_optimizers_are_stepped_saved_and_estimated(tmp_path):
    def report_with(split):
        model = two_layers()
        optimizers = [torch.optim.Adam(part.parameters()) for part in (model.children() if split else [model])]
        return check_model(model, optimizer=optimizers, output_dir=tmp_path, machine={"gpu_memory_gib": 8})

    one, two = report_with(False), report_with(True)
    assert_clean(two)
    assert not {"optimizer", "checkpoint", "device-memory"} & skipped(two).keys()
    states = [report.to_dict()["memory"]["parts"]["optimizer_state"] for report in (one, two)]
    assert states[0] == states[1] > 0


def test_a_second_optimizer_that_cannot_step_is_found():
    model = two_layers()
    optimizers = [torch.optim.Adam(model.body.parameters()), torch.optim.SparseAdam(model.head.parameters())]
    assert "SparseAdam" in only(check_model(model, optimizer=optimizers), "backward-error").message


def test_a_list_that_holds_no_optimizer_is_refused():
    with pytest.raises(preflight.ConfigError, match="optimizer.*got a str"):
        check_model(optimizer=["adam"])


def test_validation_has_its_own_loss():
    val = loader(Samples(lambda i: (features(i + 500), features(i, 3)), 32), num_workers=0)
    assert_clean(check_model(val_loader=val, val_loss=nn.MSELoss()))
    assert not check_model(val_loader=val, val_loss=nn.NLLLoss()).ok
    with pytest.raises(preflight.ConfigError, match="val_loss"):
        check_model(val_loader=val, val_loss=nn.MSELoss(), val_step=loss_of)


@pytest.mark.heavy
def test_a_config_takes_optimizers_and_a_val_loss(tmp_path):
    pipeline = """
        import torch
        def data(soft):
            targets = torch.rand(32, 2) if soft else torch.arange(32) % 2
            return torch.utils.data.TensorDataset(torch.randn(32, 4), targets)
        def only(model, name):
            return torch.optim.Adam([getattr(model, name)])
        """
    config = """
        dataset: {_target_: 'pipeline.py:data', soft: false}
        val_dataset: {_target_: 'pipeline.py:data', soft: true}
        model: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
        loss: torch.nn.CrossEntropyLoss
        val_loss: torch.nn.MSELoss
        optimizer:
          - {_target_: 'pipeline.py:only', model: '${model}', name: weight}
          - {_target_: torch.optim.SparseAdam}
        device: cpu
        """
    report = preflight.run(write(tmp_path, pipeline_py=pipeline, job_yaml=config))
    assert "SparseAdam" in only(report, "backward-error").message
    assert report.to_dict()["coverage"]["val"]["stepped"] == 32


@pytest.mark.parametrize(
    "returned", [lambda a, b: a, lambda a, b: a + b, lambda a, b: (a - b).exp(), lambda a, b: a.item()]
)
def test_a_step_may_return_what_it_has_run_backward_on(returned):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(model, batch):
        first, second = loss_of(model, batch), loss_of(model, batch)
        (first / 2).backward()
        second.backward()
        optimizer.step()
        optimizer.zero_grad()
        return returned(first, second)

    assert_clean(check_model(model, step=step, optimizer=optimizer))


def test_another_loss_that_the_step_returns_gets_its_backward():
    def step(model, batch):
        output = model(batch[0])
        F.cross_entropy(output, batch[1]).backward()
        return output.square().mean()

    assert "second time" in only(check_model(step=step), "backward-error").message


def test_gradients_are_checked_before_the_step_clears_them():
    def step(model, batch):
        loss = loss_of(model, batch) + (model.fc.bias * 0).sqrt().sum()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    assert "gradient" in only(check_model(step=step), "loss-nonfinite").message


def test_an_unused_layer_is_found_where_the_step_calls_backward():
    model = Net(fc=nn.Linear(8, 3), spare=nn.Linear(3, 3))
    report = check_model(model, step=lambda model, batch: loss_of(model, batch).backward())
    assert [finding.module for finding in report.findings if finding.code == "unused-parameters"] == ["spare"]


def test_a_steps_own_scaler_may_overflow():
    scaler = torch.amp.GradScaler("cpu", init_scale=3e38)

    def step(model, batch):
        loss = 100 * loss_of(model, batch)
        scaler.scale(loss).backward()
        return loss

    assert_clean(check_model(step=step))


def test_an_optimizer_that_must_be_put_in_train_mode():
    class ScheduleFree(torch.optim.SGD):
        def train(self):
            self.param_groups[0]["train_mode"] = True

        def step(self):
            assert self.param_groups[0].get("train_mode")

    model = Net()
    assert_clean(check_model(model, optimizer=ScheduleFree(model.parameters())))


def test_only_a_step_that_needs_its_lengths_on_the_cpu_gets_them_there():
    def forward(net, x, lengths):
        return net.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]

    def report_of(move):
        def step(model, batch):
            return F.cross_entropy(model(batch[0].cuda(), move(batch[1])), batch[2].cuda())

        data = Samples(lambda i: (features(i, 4, 2), 2 + i % 3, i % 3), 32)
        return check_model(Net(forward, gru=nn.GRU(2, 3, batch_first=True)), data, step=step, **SIMULATED)

    assert_clean(report_of(lambda lengths: lengths))
    only(report_of(lambda lengths: lengths.cuda()), "device-mismatch")


def test_the_hook_moves_neither_the_model_nor_the_loss(monkeypatch):
    def place(self, module):
        raise RuntimeError("it was moved")

    monkeypatch.setattr(Device, "place", place)
    assert_clean(check_model())
    assert_clean(check_model(device="cpu"))


def test_a_failed_step_frees_its_activations_without_the_collector():
    made = []

    def step(model, batch):
        if any(earlier() is not None for earlier in made):
            raise MemoryError
        hidden = model(batch[0])
        if 5 in batch[2]:
            made.append(weakref.ref(hidden))
            raise ValueError("unlucky")
        return F.cross_entropy(hidden, batch[1])

    gc.disable()
    try:
        report = check_model(data=Samples(lambda i: (*row(i), i)), step=step)
    finally:
        gc.enable()
    assert only(report, "forward-error").samples == [5]


@pytest.mark.heavy
def test_importing_and_the_first_call_leave_pythons_generator_alone():
    script = """if True:
        import random, torch
        state = random.getstate()
        import preflight
        preflight.check(None, [torch.ones(2), torch.zeros(2)], raise_on_error=False)
        assert random.getstate() == state
        """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def test_a_steps_own_backward_on_many_values_is_a_backward_error():
    only(check_model(step=lambda model, batch: model(batch[0]).backward()), "backward-error")


@pytest.mark.parametrize("is_placed", [True, False])
def test_the_current_gpu_is_set_only_where_preflight_placed_the_model(monkeypatch, is_placed):
    entered = []
    monkeypatch.setattr(torch.cuda, "device", lambda index: entered.append(index) or contextlib.nullcontext())
    device, job = RealGpu("cpu", 1), Job(Settings(), models={"model": Net()}, is_placed=is_placed)
    with start_loop(job, device, EventSink(lambda event: None)).step.guarded():
        assert set(entered) == (set() if is_placed else {1})
