import io
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import warnings
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from support import RARE, Net, Samples, Stream, assert_clean, check_model, features, loader, only, rarely, row, skipped
from torch import nn

import preflight
from preflight._session import shield
from preflight._system import host

OPTIMIZERS = []  # where no snapshot looks


class Augmented(Samples):
    def __init__(self):
        super().__init__(count=50)
        self.private = np.random.default_rng(1)

    def __getitem__(self, index):
        return features(index) + torch.rand(8) + random.random() + np.random.rand() + self.private.random(), index % 3


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
        self.frozen = nn.BatchNorm1d(3).eval()
        self.calls, self.history, self.mean = 0, [], torch.zeros(3)

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        output = self.frozen(self.body(x))
        self.mean.lerp_(output.detach().mean(0).cpu(), 0.1)
        return (output + self.mean.to(x.device)) * (1 + self.calls / 100 + sum(self.history) / 1e4 + random.random())


def train(hook, workers=2, midway=False):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    options = {"num_workers": workers, "persistent_workers": workers > 0, "generator": torch.Generator().manual_seed(3)}
    data, model, loss = loader(Augmented(), **options), Stateful(), nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for epoch in range(3):
        if epoch == midway:
            hook(model, data, loss=loss, optimizer=optimizer)
        for number, (x, y) in enumerate(data):
            loss(model(x), y).backward()
            if number % 3 == 1:  # so that gradients are pending when the hook runs midway
                optimizer.step(), optimizer.zero_grad(), scheduler.step()
    return [*model.state_dict().values(), model.mean, torch.rand(1), torch.tensor([random.random(), np.random.rand()])]


def no_go(*args, **kwargs):
    with pytest.raises(preflight.PreflightError):
        preflight.check(*args, **kwargs | {"loss": nn.MSELoss()})


def interrupted(model, data, loss, optimizer):
    calls = iter(range(100))

    def step(model, batch):
        result = loss(model(batch[0]), batch[1])
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return result

    with pytest.raises(KeyboardInterrupt):
        preflight.check(model, data, step=step, optimizer=optimizer)


def simulated(*args, **kwargs):
    preflight.check(*args, **kwargs, device="cuda", simulate="always")


def in_this_process(*args, **kwargs):
    preflight.check(*args, **kwargs, workers=0)


def in_place(*args, **kwargs):
    with mock.patch.object(shield, "can_fork", return_value=False):
        preflight.check(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("midway", [False, True])
@pytest.mark.parametrize(
    ("hook", "workers"),
    [(preflight.check, 2), (no_go, 0), (interrupted, 0), (simulated, 0), (in_this_process, 0), (in_place, 2)],
)
def test_training_is_bit_for_bit_the_same(hook, workers, midway):
    plain, hooked = train(lambda *_, **__: None, workers, midway), train(hook, workers, midway)
    assert all(torch.equal(first, second) for first, second in zip(plain, hooked, strict=True))


def test_state_that_is_held_in_odd_places():
    class Counting(Net):
        calls = 0

    class Cached(Samples):
        def __getitem__(self, index):
            self.filled[index] = True
            return row(index)

    dataset, model = Cached(), Counting()
    dataset.filled = torch.zeros(160, dtype=torch.bool).share_memory_()
    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(160), 160)
    inner = torch.optim.Adam([model.fc.weight])
    model.fc.weight.register_post_accumulate_grad_hook(lambda _: OPTIMIZERS[0].step())

    def step(model, batch):
        Counting.calls += 1
        sampler.weights[0] += 1
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    OPTIMIZERS[:], before = [inner], sampler.weights.clone()
    assert_clean(check_model(model, loader(dataset, sampler=sampler), step=step))
    assert Counting.calls == 0 and torch.equal(sampler.weights, before) and not inner.state
    assert multiprocessing.active_children() or not dataset.filled.any()


@pytest.mark.parametrize("count", [16, 32])
def test_an_epoch_of_one_or_two_batches(count):
    report = check_model(data=Samples(count=count))
    assert not report.findings and report.to_dict()["throughput"]["samples_per_s"] > 0


def test_the_process_is_as_it_was():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)]
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        hooks = {name: len(held) for name, held in vars(nn.modules.module).items() if name.startswith("_global_for")}
        return handlers, list(warnings.filters), torch.get_num_threads(), os.getcwd(), dict(os.environ), hooks, children

    model = Net().eval()
    check_model()  # an optimizer's first use imports modules, which is not the hook's doing
    before = state()
    assert_clean(check_model(model, loader()))
    assert state() == before and not model.training and all(p.grad is None for p in model.parameters())


def test_no_go_raises_with_the_report_and_names_the_samples(capsys):
    with pytest.raises(preflight.PreflightError, match="17, 90, 151") as raised:
        preflight.check(Net(), loader(rarely(lambda i: (features(i), 3))), loss=nn.CrossEntropyLoss())
    assert pickle.loads(pickle.dumps(raised.value)).report.bad_samples() == RARE
    assert capsys.readouterr().out.startswith("NO-GO")


def test_it_can_be_turned_off(monkeypatch, capsys):
    monkeypatch.setenv("PREFLIGHT", "0")
    report = preflight.check(None, loader(Samples(lambda i: 1 / 0)))
    assert report.ok and not report.complete and not capsys.readouterr().out


def test_every_wrong_argument_is_named_at_once():
    with pytest.raises(preflight.ConfigError) as raised:
        preflight.check(Net(), loader(), loss=nn.MSELoss, precision="fp61-mixed", budgets=3)
    assert all(words in str(raised.value) for words in ("3 mistakes", "fp16-mixed?", "budget_s?", "an instance"))
    with pytest.raises(preflight.ConfigError, match="pass the DataLoader"):
        preflight.check(None, Samples())


def test_a_stream_that_can_be_read_once_is_left_whole():
    read_end, write_end = os.pipe()
    os.write(write_end, b"1\n2\n3\n")
    os.close(write_end)
    with open(read_end) as pipe:
        data = loader(Stream(lambda: map(float, pipe)), num_workers=0)
        with pytest.warns(UserWarning, match="inconclusive"):
            report = check_model(data=data)
        assert report.verdict == "inconclusive" and not report.complete and "only once" in skipped(report)["scan"]
        assert next(iter(data)).tolist() == [1, 2, 3]


def test_a_list_of_batches():
    batches = [(features(i, 4, 8), torch.full((4,), 3 if i == 5 else i % 3)) for i in range(9)]
    report = preflight.check(Net(), batches, loss=nn.CrossEntropyLoss(), raise_on_error=False)
    assert only(report, "index-range").samples == [5]


def test_without_room_for_a_copy_the_optimizer_does_not_step(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 100)
    model = Net()
    before = model.fc.weight.clone()
    assert "no room" in skipped(check_model(model))["optimizer"] and torch.equal(model.fc.weight, before)


def test_it_runs_off_the_main_thread():
    reports = []
    thread = threading.Thread(target=lambda: reports.append(check_model(data=rarely(lambda i: (features(i), 3)))))
    thread.start()
    thread.join()
    assert reports[0].bad_samples() == RARE


@pytest.mark.heavy
def test_classes_that_have_no_file_as_in_a_notebook():
    cell = """if True:
        import torch, preflight
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 50
            __getitem__ = lambda self, i: torch.rand(3 + (i == 7))
        rows = torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="fork")
        report = preflight.check(None, rows, raise_on_error=False)
        assert report.bad_samples() == [7] and report._repr_html_().startswith("<iframe")
    """
    assert subprocess.run([sys.executable, "-"], input=cell, text=True).returncode == 0


def test_a_disk_with_no_room(tmp_path, monkeypatch):
    usage = psutil.disk_usage(str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=10))
    assert "free" in only(check_model(output_dir=tmp_path), "environment").message


@pytest.mark.parametrize(("extra", "severity"), [(lambda: 0, "error"), (io.StringIO(), "warning")])
def test_state_that_does_not_survive_a_checkpoint(tmp_path, extra, severity):
    class WithExtra(Net):
        def get_extra_state(self):
            return extra

        def set_extra_state(self, state):
            pass

    assert "model's state" in only(check_model(WithExtra(), output_dir=tmp_path), "environment", severity).message
