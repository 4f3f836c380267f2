"""Each private name of torch that preflight uses, so that a new release fails here first."""

import multiprocessing

import torch
import torch.distributed as dist
from torch import nn

from preflight._system.patch import patched
from preflight._tensors import torch_internals as _torch


def in_a_fork(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    return process.exitcode


def test_become_worker():
    def work():
        _torch.become_worker(1, 3, 7, "data")
        info = torch.utils.data.get_worker_info()
        assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 3, 7, "data")

    assert in_a_fork(work) == 0


def test_a_fake_group_and_its_store():
    def work():
        _torch.start_fake_group(2, 4)
        assert (dist.get_rank(), dist.get_world_size(), _torch.default_store().add("count", 5)) == (2, 4, 5)

    assert in_a_fork(work) == 0


def test_version_restorer():
    tensor = torch.ones(1)
    restore = _torch.version_restorer(tensor)
    tensor.add_(1)
    restore()
    assert tensor._version == 0


def test_operations_and_their_schemas():
    operation, ones = torch.ops.aten.add_.Tensor, torch.ones(1)
    assert _torch.as_kernel(operation) and not _torch.as_kernel(torch.add)
    assert (_torch.operation_name(operation), _torch.written_arguments(operation)) == ("add_", ["self"])
    assert _torch.named_arguments(operation, (ones, ones), {}).keys() == {"self", "other", "alpha"}


def test_backward_passes_through_its_entry():
    calls = []
    with patched([(*_torch.BACKWARD_ENTRY, lambda *_, **__: calls.append(1))]):
        torch.ones(1, requires_grad=True).backward()
    assert calls == [1]


def test_foreach_by_default():
    def kernels_of_an_update():
        weight = nn.Parameter(torch.ones(1))
        weight.grad = torch.ones(1)
        with torch.profiler.profile() as profile:
            torch.optim.SGD([weight]).step()
        return {event.name for event in profile.events()}

    with patched(_torch.foreach_by_default()):
        assert "aten::_foreach_add_" in kernels_of_an_update()
    assert "aten::_foreach_add_" not in kernels_of_an_update()


def test_acts_on_its_gradient():
    parameter = nn.Parameter(torch.ones(1))
    with parameter.register_post_accumulate_grad_hook(print):
        assert _torch.acts_on_its_gradient(parameter)
    assert not _torch.acts_on_its_gradient(parameter)


def test_default_device():
    with torch.device("meta"):
        assert _torch.default_device() == torch.device("meta")
    assert _torch.default_device() is None


def test_a_modules_own_tensors_are_replaced():
    layer = nn.BatchNorm1d(2)
    _torch.replace_tensors(layer, lambda tensor: torch.full(tensor.shape, 7.0))
    assert all((tensor == 7).all() for tensor in layer.state_dict().values())
    assert isinstance(layer, _torch.BatchNorm) and isinstance(nn.MSELoss(), _torch.LossModule)


def test_compiled_modules_run_eagerly():
    compiled = torch.compile(nn.ReLU(), backend=lambda *_: 1 / 0)
    with _torch.eagerly():
        assert compiled(torch.ones(1)) == 1 and _torch.is_compiled(compiled) and not _torch.is_compiled(nn.ReLU())


def test_a_mode_may_end_inside_inference_mode():
    class Passing(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return operation(*args, **(kwargs or {}))

    def work():
        with patched([_torch.modes_across_inference()]):
            mode = Passing().__enter__()
            with torch.inference_mode():
                mode.__exit__(None, None, None)
        assert torch.ones(2).sum() == 2

    assert in_a_fork(work) == 0
