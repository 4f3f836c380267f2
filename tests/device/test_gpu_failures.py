"""What only a real GPU does, acted out by a device on the CPU: running out, asserting, and failing to start."""

import gc
import os
import weakref

import pytest
import torch
from scripts import check_script, loop
from support import Net, check_model, only, skipped, write
from torch.nn import functional as F

import preflight
from preflight._device.device import Device
from preflight._session import in_process
from preflight._stages import device as choice
from preflight._tensors.marks import is_hollow
from preflight._tensors.operations import IndexGuard


class SmallGpu(Device):
    needs_guard = True

    def capacity(self):
        return 2**30

    def peak(self, work):
        work()
        return 2**20


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(in_process, "choose_device", lambda *_: SmallGpu())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def running_out_above(most, error):
    def forward(net, x):
        if not is_hollow(net.fc.weight) and len(x) > most:
            raise error()
        return net.fc(x)

    return Net(forward)


CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def test_a_library_that_cannot_allocate_has_run_out_of_memory(gpu):
    report = check_model(running_out_above(11, lambda: RuntimeError(CUBLAS)))
    assert "batch_size to 11" in only(report, "device-memory").fix


def test_a_script_that_runs_out_is_told_so(tmp_path):
    report = check_script(tmp_path, loop(step="raise torch.OutOfMemoryError('CUDA out of memory')"))
    assert only(report, "device-memory").step == 1


def test_running_out_here_is_no_fault_where_a_larger_gpu_will_train(gpu):
    report = check_model(running_out_above(11, torch.OutOfMemoryError), machine={"gpu_memory_gib": 80})
    memory = report.to_dict()["memory"]
    assert report.ok and memory["verdict"] == "fits" and not memory["measured"]


def test_a_step_that_runs_out_lets_go_of_its_activations_without_the_collector(gpu):
    alive = weakref.WeakSet()

    def forward(net, x):
        gc.disable()  # in the fork that steps
        alive.add(held := x.clone())
        if sum(map(len, alive)) > 11:
            raise torch.OutOfMemoryError
        return net.fc(held)

    try:
        assert "batch_size to 11" in only(check_model(Net(forward)), "device-memory").fix
    finally:
        gc.enable()


def test_a_kernels_assertion_is_an_error_and_ends_the_steps(gpu):
    def forward(net, x):
        raise RuntimeError("CUDA error: device-side assert triggered")

    report = check_model(Net(forward))
    assert "in the batch of samples" in only(report, "index-range").message and "unusable" in skipped(report)["step"]


def at(value):
    return torch.tensor([value])


# Each takes a value, and comes with one that its kernel takes and one that it does not.
GUARDED = {
    "multinomial": (lambda v: torch.multinomial(at(v), 1), 0.5, 0.0),
    "bernoulli": (lambda v: torch.bernoulli(at(v)), 1.0, 1.5),
    "bernoulli_": (lambda v: torch.full((1,), 7.0).bernoulli_(at(v)), 0.0, -0.5),
    "poisson": (lambda v: torch.poisson(at(v)), 0.0, -1.0),
    "index_fill": (lambda v: torch.ones(3).index_fill(0, at(v), 0), -3, 3),
    "index_reduce": (lambda v: torch.ones(3).index_reduce(0, at(v), at(1.0), "prod"), 2, 3),
    "put": (lambda v: torch.ones(2, 2).put_(at(v), at(1.0)), -4, 4),
    "masked_scatter": (lambda v: torch.ones(2, 2).masked_scatter(at(True), torch.ones(v)), 4, 3),
    "max_unpool": (lambda v: F.max_unpool1d(torch.ones(1, 1), at(v)[None], 2), 1, 2),
    "max_norm": (lambda v: F.embedding(at(v), torch.ones(3, 2), max_norm=1), 2, 3),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", GUARDED)
def test_the_guard_refuses_a_value_before_its_kernel_can(name):
    call, good, bad = GUARDED[name]
    with pytest.raises((IndexError, RuntimeError)):
        call(bad)
    with IndexGuard():
        call(good)
        with pytest.raises((IndexError, RuntimeError), match=r"is outside -?\d+ to|^\w+ needs"):
            call(bad)


def test_the_time_of_a_step_leaves_out_the_search_for_nan(monkeypatch):
    clock = [0.0]

    def advance(*_):
        clock[0] += 0.001

    class Clocked(Device):
        def timed(self, work):
            started = clock[0]
            work()
            return clock[0] - started

    monkeypatch.setattr(in_process, "choose_device", lambda *_: Clocked())
    for module in ("_step.training_step", "_loop.updates"):
        monkeypatch.setattr(f"preflight.{module}.require_finite", advance)
    report = check_model(Net(lambda net, x: advance() or net.fc(x)))
    assert report.to_dict()["throughput"]["step_ms"] == pytest.approx(1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its kernels would run")
def test_a_gpu_that_starts_and_runs_no_kernel_is_unusable(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(choice, "_start_cuda", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", launch)
    assert "no kernel image" in only(check_model(device="cuda:0"), "environment").message


@pytest.mark.heavy
@pytest.mark.skipif(torch.cuda.is_available() or not torch.backends.cuda.is_built(), reason="needs a CUDA build alone")
def test_the_users_file_chooses_the_visible_gpus_before_cuda_starts(tmp_path, monkeypatch):
    write(tmp_path, tool_sh="#!/bin/sh\necho 'GPU 0: a stand-in'").rename(tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pipeline = """
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "3"
        def start():
            raise RuntimeError(f"started for GPU {os.environ['CUDA_VISIBLE_DEVICES']}")
        torch.cuda.init = start
        def data():
            return torch.utils.data.TensorDataset(torch.randn(64, 2))
        """
    config = write(tmp_path, pipeline_py=pipeline, job_yaml="{dataset: {_target_: 'pipeline.py:data'}, device: cuda}")
    assert "started for GPU 3" in only(preflight.run(config), "environment").message
