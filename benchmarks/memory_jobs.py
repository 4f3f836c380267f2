"""Jobs as people run them, each with its plain loop, and the peak of that loop by the CPU allocator's own record.

python -m benchmarks.memory_jobs SHARDING RANK STORE WIDTH TOKENS  is one of two real ranks.
"""

import copy
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from preflight._core.settings import Settings
from preflight._device.device import Device
from preflight._device.footprint import Footprint
from preflight._device.sharding import Layout, on_each_rank
from preflight._stages.estimate import Estimator, Setup
from preflight._step.job import Framework, Job, by_name
from preflight._step.parts import with_steps_parts

RANKS = 2
# The profiler misses a buffer that a thread of gloo happens to free, which raises its count. So the least one is taken.
MEASUREMENTS = 5


@dataclass
class Training:
    model: nn.Module
    batch: Any
    step: Callable[[Any, Any], Any]
    optimizers: list[Any] = field(default_factory=list)  # none where the step has its own
    accumulation: int = 1  # by the loop
    batches: int = 2  # that make two updates of every optimizer

    def run(self) -> None:
        for number in range(1, self.batches * self.accumulation + 1):
            loss = self.step(self.model, self.batch)
            if self.optimizers:
                loss.backward()
            del loss
            for optimizer in self.optimizers if number % self.accumulation == 0 else ():
                optimizer.step()
                optimizer.zero_grad()

    def estimate(self, as_cuda: bool = False) -> Footprint:
        job = Job(
            Settings(),
            models={"model": self.model},
            optimizers=by_name("optimizer", self.optimizers),
            steps={"train": self.step},
            framework=Framework(accumulates=self.accumulation > 1),
        )
        estimator = Estimator(with_steps_parts(job), Device(), lambda *_: self.batch, as_cuda)
        return estimator.count(Setup("train", 0, "fp32"))


def real_peak(make: Callable[[], Training]) -> int:
    """By the profiler, which shares no code with the estimator and also sees each kernel's scratch memory."""
    gc.collect()  # or an earlier job would be freed in this profile, and lower its count
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        training = make()
        built_ns = time.time_ns()
        training.run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    held = itertools.accumulate(event.nbytes() for event in events)
    return max(count for count, event in zip(held, events, strict=True) if event.start_ns() > built_ns)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def network(width, depth=6):
    return nn.Sequential(
        nn.Embedding(4 * width, width), *(Block(width) for _ in range(depth)), nn.Linear(width, 4 * width)
    )


def predict(model, tokens):
    return F.cross_entropy(model(tokens), tokens)


def plain(width=512, tokens=512, accumulation=1, wrap=lambda model: model):
    model = wrap(network(width))
    return Training(model, torch.arange(tokens) % width, predict, [torch.optim.AdamW(model.parameters())], accumulation)


def accumulation_by_the_loop(width=512, tokens=512):
    return plain(width, tokens, accumulation=3)


def accumulation_by_the_step(width=512, tokens=512):
    job, seen = plain(width, tokens), [0]
    (optimizer,) = job.optimizers

    def step(model, batch):
        (loss := predict(model, batch)).backward()
        seen[0] += 1
        if seen[0] % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return Training(job.model, job.batch, step, batches=6)


def ema_teacher(width=512, tokens=512):
    job = plain(width, tokens)
    teacher = copy.deepcopy(job.model).requires_grad_(False)

    def step(model, batch):
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                average.data.mul_(0.99).add_(weight.data, alpha=0.01)
            target = teacher(batch)
        return F.mse_loss(model(batch), target)

    return Training(job.model, job.batch, step, job.optimizers)


def gan(width=512, tokens=512):
    """The critic learns from every batch, and the generator from every second one."""
    generator, critic = (nn.Sequential(*(Block(width) for _ in range(depth))) for depth in (4, 2))
    for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    seen = [0]

    def step(generator, real):
        made = generator(torch.randn_like(real))
        for_critic.zero_grad()
        (loss := F.softplus(critic(made.detach())).mean() + F.softplus(-critic(real)).mean()).backward()
        for_critic.step()
        seen[0] += 1
        if seen[0] % 2 == 0:
            for_generator.zero_grad()
            F.softplus(-critic(made)).mean().backward()
            for_generator.step()
        return loss.detach()

    return Training(generator, torch.randn(tokens, width), step, batches=4)


def lora_with_checkpointing(width=512, tokens=512):
    import peft
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8 * width, use_cache=False))
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    batch = (torch.arange(2 * tokens) % width).view(2, tokens)
    return Training(model, batch, lambda model, ids: model(input_ids=ids, labels=ids).loss, [optimizer])


def estimate_for_a_rank(sharding: str, width: int, tokens: int) -> int:
    job = plain(width, tokens)
    return on_each_rank(job.estimate(), Layout.of([job.model]), RANKS, sharding).peak


def real_peak_of_a_rank(shardings: list[str], width: int, tokens: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    __name__,
                    ",".join(shardings),
                    *map(str, (rank, Path(folder, "store"), width, tokens)),
                ],
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            )
            for rank in range(RANKS)
        ]
        try:
            peaks = [rank.communicate(timeout=600)[0].splitlines()[-1].split() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    return [max(map(int, each)) for each in zip(*peaks, strict=True)]


def _wrapped(model, sharding):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if sharding == "none":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model[1:-1]:
        fully_shard(block, mesh=mesh, reshard_after_forward=sharding == "fsdp")
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


if __name__ == "__main__":
    shardings, rank, store, width, tokens = sys.argv[1:]
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=RANKS)

    def peak(sharding: str) -> int:
        return real_peak(lambda: plain(int(width), int(tokens), wrap=lambda model: _wrapped(model, sharding)))

    print(*(min(peak(each) for _ in range(MEASUREMENTS)) for each in shardings.split(",")))
    torch.distributed.destroy_process_group()
