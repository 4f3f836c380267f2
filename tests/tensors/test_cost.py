import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from preflight._device.device import Device
from preflight._device.simulated import SimulatedGpu
from preflight._tensors import cost
from preflight._tensors.torch_internals import TorchDispatchMode


class CostCounter(TorchDispatchMode):
    cost = 0.0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.cost += cost.cost_of(operation, args, result)
        return result


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(1024, 1024), (1024, 1024)), (nn.Conv2d(256, 256, 3), (8, 256, 32, 32))],
    ids=["linear", "convolution"],
)
def test_the_cost_of_a_large_step_follows_torchs_count_of_its_arithmetic(layer, shape):
    inputs = torch.ones(shape, requires_grad=True)
    with CostCounter() as ours:
        layer(inputs).sum().backward()
    with FlopCounterMode(display=False) as torchs:
        layer(inputs).sum().backward()
    assert ours.cost == pytest.approx(torchs.get_total_flops() / 2 * cost._MULTIPLY_ADD, rel=0.15)


def test_a_lookup_does_not_cost_its_whole_table():
    def cost_with(rows):
        table = nn.Embedding(rows, 8)
        with CostCounter() as counter:
            table(torch.arange(4))
        return counter.cost

    assert cost_with(10) == cost_with(100_000) > 0


def test_the_simulated_gpu_does_not_make_arithmetic_cheaper():
    def cost_on(device):
        with device.active():
            matrix = torch.ones(256, 256, device=device.name)
            with CostCounter() as counter:
                matrix @ matrix
        return counter.cost

    assert cost_on(SimulatedGpu("cuda")) == cost_on(Device())
