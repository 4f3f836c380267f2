"""Training scripts to check, written from one healthy loop."""

import functools
import os
import tempfile
import textwrap
from pathlib import Path

import preflight

HEAD = """
import copy, os, sys, time
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_num_threads(1)
x, y = torch.randn(250, 8), torch.randint(3, (250,))
x[torch.arange(250), y] += 3
train = DataLoader(TensorDataset(x[:200], y[:200]), 16, shuffle=True)
val = DataLoader(TensorDataset(x[200:], y[200:]), 16)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
"""
LOOP = """
# before
for epoch in range(4):
    model.train()
    # epoch
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        # step
    model.eval()
    with torch.no_grad():
        right = sum((model(inputs).argmax(1) == targets).sum().item() for inputs, targets in val)
    # validated
# after
"""
STEPS = 4 * 13


def loop(*changes, **additions):
    """Return the healthy script, with pairs of old and new text, and with code at the places that it marks."""
    lines = []
    for line in (HEAD + LOOP).splitlines():
        indent, _, place = line.partition("# ")
        lines += [textwrap.indent(textwrap.dedent(additions.pop(place, "")).strip(), indent)] if place else [line]
    assert not additions
    text = "\n".join(lines) + "\n"
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def check_script(folder, text, name="train.py", **config):
    """Write a script, and return the report on it. `config` may have any key, and those of `checks` directly."""
    Path(folder, name).write_text(textwrap.dedent(text))
    tops = {key: config.pop(key) for key in ("args", "resume_args", "device", "machine") if key in config}
    Path(folder, "preflight.yaml").write_text(repr({"script": name, "checks": config, **tops}))
    return preflight.run(Path(folder, "preflight.yaml"))


def contained_by():
    """Return the setting for the way of containment that the fixture `each_containment` has chosen."""
    return f"checks.writes={os.environ['TEST_CONTAINMENT']}"


def line_of(folder, text, name="train.py"):
    lines = Path(folder, name).read_text().splitlines()
    return f"{name}:{next(number for number, line in enumerate(lines, 1) if text in line)}"


@functools.cache
def healthy():
    """Return the report on the healthy script."""
    with tempfile.TemporaryDirectory() as folder:
        return check_script(folder, loop())
