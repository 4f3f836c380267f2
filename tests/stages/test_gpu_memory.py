import pytest
import torch
from support import RARE, Net, Samples, assert_clean, check_model, features, loader, only, rarely, write
from torch import nn

import preflight
from preflight._device.device import Device
from preflight._device.memory_counter import CountingKernels, MemoryCounter
from preflight._session import in_process as session

pytestmark = pytest.mark.heavy

WIDTH = 2**14


def wide(forward=lambda net, x: net.fc(net.up(x).relu())):
    return Net(forward, up=nn.Linear(8, WIDTH), fc=nn.Linear(WIDTH, 3))


def estimate(model, gib, batch_size=160, data=None, **options):
    options |= {"device": "cuda", "simulate": "always", "machine": {"gpu_memory_gib": gib}}
    data = data or loader(batch_size=batch_size, num_workers=0)
    return check_model(model, data, optimizer=torch.optim.Adam(model.parameters()), **options)


def test_the_parts_of_the_peak():
    report = estimate(model := wide(), 1)
    memory, weights = report.to_dict()["memory"], sum(p.nbytes for p in model.parameters())
    assert_clean(report)
    assert memory["verdict"] == "fits" and not memory["measured"] and memory["bf16_peak_bytes"] < memory["peak_bytes"]
    assert sum(memory["parts"].values()) == memory["peak_bytes"]
    assert memory["parts"]["parameters"] == pytest.approx(weights, rel=0.01)
    assert memory["parts"]["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    # The activation, its gradient, and the gradient before the ReLU.
    assert memory["parts"]["activations"] == pytest.approx(3 * 160 * WIDTH * 4, rel=0.02)


def test_the_largest_batch_that_fits_does_fit_and_the_next_does_not():
    report = estimate(wide(), 0.02)
    most = report.to_dict()["memory"]["max_batch_size"]
    assert only(report, "device-memory").severity == "error"
    verdicts = [estimate(wide(), 0.02, size).to_dict()["memory"]["verdict"] for size in (most, most + 1)]
    assert verdicts == ["fits", "too close to call"]


def test_a_step_that_fake_tensors_cannot_run_is_extrapolated():
    branching = wide(lambda net, x: net.fc(net.up(x).relu()) if x.isfinite().all() else None)
    peaks = [estimate(model, 1).to_dict()["memory"]["peak_bytes"] for model in (wide(), branching)]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.02)


def test_the_longest_sample_sets_the_peak():
    def pad(samples):
        return nn.utils.rnn.pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([0] * len(samples))

    def peak(longest):
        dataset = rarely(lambda i: (features(i, longest, 8), 0), lambda i: (features(i, 2, 8), 0))
        model = wide(lambda net, x: net.fc(net.up(x).relu()).mean(1))
        return estimate(model, 1, data=loader(dataset, collate_fn=pad, num_workers=0)).to_dict()["memory"]["peak_bytes"]

    assert peak(20) > 5 * peak(2)


def test_a_model_too_large_for_this_machine_is_estimated_without_its_weights(tmp_path):
    pipeline = """
        import torch
        def data():
            return torch.utils.data.TensorDataset(torch.randn(8, 2**14), torch.randn(8, 2**14))
        def model():
            return torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(256)))
        """
    config = """
        dataset: {_target_: pipeline.py:data}
        model: {_target_: pipeline.py:model}
        loss: torch.nn.MSELoss
        device: cuda
        machine: {gpu_memory_gib: 80}
        checks: {simulate: always, backward: false}
        """
    report = preflight.run(write(tmp_path, pipeline_py=pipeline, job_yaml=config))
    assert "fsdp over 4 GPUs" in (fix := only(report, "device-memory").fix) and "leave out gradients" in fix
    assert report.to_dict()["memory"]["parts"]["parameters"] == 2**38 and report.to_dict()["device"]["hollow"]


class SmallDevice(Device):
    """Stands for a real GPU behind the same interface, so that the stages that measure one run here."""

    needs_guard = True

    def capacity(self):
        return 2**30

    def peak(self, work):
        with CountingKernels(counter := MemoryCounter()):
            work()
        return counter.take_footprint().peak


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr(session, "choose_device", lambda *_: SmallDevice())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def test_a_measured_peak(small_device):
    report = check_model(wide()).to_dict()
    assert report["memory"]["measured"] and report["memory"]["max_batch_size"] > 16
    assert report["memory"]["peak_bytes"] > 16 * WIDTH * 4 and report["throughput"]["transfer_ms"] is not None


def test_running_out_of_memory_gives_the_size_that_fits_and_the_other_checks_go_on(small_device):
    def forward(net, x):
        if len(x) > 11:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return net.fc(x)

    assert "batch_size to 11" in only(check_model(Net(forward), Samples()), "device-memory").fix
    report = check_model(Net(forward), rarely(lambda i: (features(i), 3)))
    assert {f.code for f in report.findings} == {"device-memory", "index-range"} and report.bad_samples() == RARE
