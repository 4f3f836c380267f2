import runpy

import pytest
import torch
from gpu_snippets import ALLOWED, REFUSED, model_with
from support import Net, Samples, assert_clean, check_data, check_model, features, loader, only, skipped, write
from torch import nn

import preflight

SIMULATED = {"device": "cuda", "simulate": "always"}
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about machines without one")


@pytest.mark.parametrize("name", REFUSED)
def test_what_cuda_refuses(name):
    finding = only(check_model(model_with(REFUSED[name]), Samples(count=32), **SIMULATED), "device-mismatch")
    assert "gpu_snippets.py" in finding.source


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows(name):
    report = check_model(model_with(ALLOWED[name]), Samples(count=32), **SIMULATED)
    assert_clean(report)
    assert not skipped(report).keys() & {"step", "device-mismatch"} and "cuda (simulated)" in str(report)


@pytest.mark.heavy
def test_the_stray_tensor_is_named_with_where_it_was_made(tmp_path):
    pipeline = """\
        import torch
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        def data():
            return torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 4))
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 4, device=DEVICE)
                self.moved = torch.ones(4).to(DEVICE)
                self.scale = torch.ones(4)
            def forward(self, x):
                return super().forward(x) * self.moved * self.scale
        """
    config = """
        dataset: {_target_: pipeline.py:data}
        model: {_target_: pipeline.py:Net}
        loss: torch.nn.MSELoss
        device: cuda
        checks: {simulate: always}
        """
    finding = only(preflight.run(write(tmp_path, pipeline_py=pipeline, job_yaml=config)), "device-mismatch")
    assert finding.source == "pipeline.py:11" and "pipeline.py:9" in finding.message and "register scale" in finding.fix


def test_every_patch_is_undone():
    owners = torch, torch.cuda, torch.autocast, torch.autograd, torch.jit, torch.accelerator, torch.nn.functional
    check_model(**SIMULATED)  # some names appear with the first step's imports
    before = [dict(vars(owner)) for owner in owners]
    check_model(model_with(REFUSED["factory"]), **SIMULATED)
    check_model(**SIMULATED)
    assert all(
        vars(owner)[name] is value for owner, old in zip(owners, before, strict=True) for name, value in old.items()
    )
    assert torch.ones(1).device.type == "cpu" and not torch.overrides.has_torch_function((torch.ones(1),))


@needs_no_gpu
def test_what_cannot_be_simulated_is_skipped_and_no_finding():
    report = check_model(model_with(lambda y: torch.cuda.cudart()), **SIMULATED)
    assert_clean(report)
    assert "cannot run" in skipped(report)["step"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_uses_cuda(workers):
    report = check_data(Samples(lambda i: features(i).cuda()), SIMULATED, num_workers=workers)
    assert [f.code for f in report.findings if f.severity == "error"] == ["worker-unsafe"] * bool(workers)
    assert report.complete


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_recurrent_and_attention_layers_under_autocast(precision):
    layers = {"lstm": nn.LSTM(4, 8, batch_first=True), "fc": nn.Linear(8, 3)}
    layers["attend"] = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Net(lambda net, x: net.fc(net.attend(net.lstm(x)[0])[:, -1]), **layers)
    data, val = (loader(Samples(lambda i, k=k: (features(i + k, 5, 4), i % 3), 32), num_workers=0) for k in (0, 99))
    assert_clean(check_model(model, data, val_loader=val, precision=precision, **SIMULATED))


@needs_no_gpu
def test_no_gpu_is_an_error_only_where_simulation_is_forbidden():
    assert "never" in only(check_model(device="cuda", simulate="never"), "environment").message
    assert check_model(device="cuda").to_dict()["device"] == {"name": "cuda", "simulated": True}


@needs_no_gpu
def test_a_gpu_that_torch_cannot_use_is_never_quietly_simulated(tmp_path, monkeypatch):
    write(tmp_path, tool_sh="#!/bin/sh\necho 'GPU 0: a stand-in'").rename(tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    report = check_model(device="cuda")
    assert "cannot use it" in only(report, "environment").message and not report.to_dict()["device"]["simulated"]


@needs_no_gpu
def test_a_library_that_was_told_of_no_gpu_and_refuses_is_no_finding(tmp_path):
    library = write(
        tmp_path / "site-packages" / "kernels",
        fast_py="""
        import torch
        def scale(x):
            if not torch.cuda.is_available():
                raise ValueError("these kernels need a GPU")
        """,
    )
    scale = runpy.run_path(str(library), run_name="kernels.fast")["scale"]
    report = check_model(Net(lambda net, x: scale(x) or net.fc(x)), **SIMULATED)
    assert_clean(report)
    assert "need a GPU" in skipped(report)["step"]
