"""Lines that a step might hold, and whether CUDA takes them. The simulated and the real GPU are held to one list."""

import io

import numpy as np
import torch
from support import Net
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint


def scripted(source):
    return torch.jit.CompilationUnit(source + "\n").f


def accumulate(y):
    total = torch.tensor(0.0)
    total += y.sum()
    return total


def write_rows(y, rows):
    y = y.clone()
    y[:2] = rows
    return y


def under_autocast(work, **options):
    with torch.autocast("cuda", **options):
        return work()


def reloaded(y):
    torch.save(y.detach(), file := io.BytesIO())
    file.seek(0)
    return y + torch.load(file)


def copies_in_inference(y):
    with torch.inference_mode():
        wide = y.byte().to(torch.float32).sub_(y) + y.T.reshape(16, 3) + y.T.contiguous().view(16, 3)
    return y + wide.clone()


def default_device(y):
    with torch.device("cuda"):
        return y + torch.ones(3)


# `y` is float32[16, 3] on the GPU.
REFUSED = {
    "factory": lambda y: y + torch.ones(3),
    "like": lambda y: y + torch.ones_like(y.cpu()),
    "from_numpy": lambda y: y + torch.from_numpy(np.ones(3, np.float32)),
    "legacy constructor": lambda y: y + torch.FloatTensor(3).zero_(),
    "legacy type": lambda y: y + y.type(torch.FloatTensor),
    "result of to dropped": lambda y: y + [t := torch.ones(3), t.to(y.device)][0],
    "cat": lambda y: torch.cat([torch.zeros(1, 3), y]),
    "stack of scalars": lambda y: torch.stack([torch.tensor(0.0), y.sum()]),
    "sum in place": accumulate,
    "host indexed by gpu": lambda y: torch.ones(3)[y.argmax(1)],
    "gather": lambda y: y.gather(1, torch.zeros(16, 1, dtype=torch.long)),
    "mask": lambda y: y.masked_fill(torch.ones(16, 3, dtype=torch.bool), 0),
    "numpy": lambda y: y.detach().numpy(),
    "asarray": lambda y: np.asarray(y.detach()),
    "new layer": lambda y: nn.Linear(3, 3)(y),
    "host generator": lambda y: torch.rand(3, device=y.device, generator=torch.Generator()),
    "integer product": lambda y: y.long() @ y.long().T,
    "integer pooling": lambda y: F.max_pool2d(y.long()[None], 2),
    "histogram": lambda y: torch.histogram(y.detach(), 4),
    "lengths": lambda y: pack_padded_sequence(y[..., None], torch.full((16,), 3, device=y.device), True),
    "torchscript": lambda y: scripted("def f(y):\n  return y + torch.ones(3)")(y),
    "grad_outputs": lambda y: torch.autograd.grad(y * 2, y, torch.ones(16, 3)),
    "bce": lambda y: under_autocast(lambda: F.binary_cross_entropy(y.sigmoid(), torch.ones_like(y))),
}
ALLOWED = {
    "copies in inference mode": copies_in_inference,
    "device=": lambda y: y + torch.ones(3, device=y.device) + torch.tensor([1.0], device="cuda"),
    "moves": lambda y: (
        y + torch.ones(3).cuda() + torch.ones(3).to("cuda:0") + torch.ones(3).to(y) + torch.ones(3).to(0)
    ),
    "type_as": lambda y: y + torch.ones(3).type_as(y) + torch.ones(3).type(y.type()),
    "new": lambda y: y + y.new_ones(3) + y.new_tensor([1.0]) + y.new(3).zero_() + torch.rand_like(y),
    "legacy": lambda y: y + torch.cuda.FloatTensor(3).zero_() + torch.ones(3).type(torch.cuda.FloatTensor),
    "available": lambda y: y + torch.ones(3).to("cuda" if torch.cuda.is_available() else "cpu"),
    "default device": default_device,
    "scalars": lambda y: torch.where(y > 0, y * torch.tensor(2.0), torch.tensor(0.0)).masked_fill(
        y > 1, torch.tensor(1.0)
    ),
    "indices": lambda y: y[torch.arange(4)][[0, 1]][np.array([0])][torch.tensor([True])],
    "copy": lambda y: write_rows(y, torch.ones(2, 3)),
    "to the host": lambda y: (y.detach().cpu().numpy(), y.tolist(), y.sum().item(), y.numpy(force=True), str(y)),
    "host arithmetic": lambda y: y.cpu() + torch.ones(3) + y.to("cpu") + torch.tensor(y.tolist()),
    "generator": lambda y: y + torch.rand(3, device=y.device, generator=torch.Generator(y.device).manual_seed(0)),
    "packing": lambda y: pad_packed_sequence(pack_padded_sequence(y[..., None], [3] * 16, True, False))[1].numpy(),
    "distributions": lambda y: torch.distributions.Normal(y, 1.0).rsample() + y + F.gumbel_softmax(y, hard=True),
    "functional": lambda y: F.interpolate(y[None], scale_factor=2.0).sum() + F.one_hot(y.argmax(1), 3) * y,
    "checkpoint": lambda y: checkpoint(lambda t: t.sin() * torch.ones(3).cuda(), y, use_reentrant=False),
    "reentrant checkpoint": lambda y: checkpoint(lambda t: t.sin() * torch.ones(3).cuda(), y, use_reentrant=True),
    "torchscript": lambda y: scripted("def f(y):\n  return y + torch.ones(3, device=y.device)")(y),
    "autocast": lambda y: 1 / (under_autocast(lambda: (y @ y.T).dtype) == torch.float16),
    "autocast widens": lambda y: 1 / (under_autocast(lambda: (y @ y.T).exp().dtype) == torch.float32),
    "half fft": lambda y: torch.fft.rfft(y.detach().half(), dim=0),
    "saved and loaded": reloaded,
    "housekeeping": lambda y: (torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.ones(3).pin_memory().cuda()),
}


def model_with(snippet):
    def forward(net, x):
        result = snippet(y := net.fc(x))
        is_part = isinstance(result, torch.Tensor) and result.requires_grad
        return y + 0 * result.sum().to(y.device) if is_part else y

    return Net(forward)
